"""How fast, lean and exact is the fused LM head, beside eager PyTorch, torch.compile, Liger and Cut Cross-Entropy?

    python -m benchmarks.kernels

It also times `gather_logprobs` and `preference_loss`, and plots the result if matplotlib is installed.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor
from torch.autograd import DeviceType

from benchmarks.support import harness
from cpl_kernels import gather_logprobs, linear_logprobs, preference_loss

# Vocabulary and hidden size.
HEADS = {
    "Qwen3-4B": (151_936, 2560),
    "Qwen3-8B": (151_936, 4096),
    "Llama-3-8B": (128_256, 4096),
    "SmolLM2-135M": (49_152, 576),
    "tiny": (300, 16),
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "cuda": {"heads": ["Qwen3-4B", "Qwen3-8B", "Llama-3-8B"], "rows": [512, 2048, 8192, 16384], "dtype": "bfloat16"},
    "cpu": {"heads": ["SmolLM2-135M"], "rows": [512, 2048], "dtype": "float32"},
}
OURS = "cpl_kernels"
FLOOR = "two bare products"
_ROWS_CHECKED = 128
_PAIRS = 128

# From hidden states, a head and targets to each token's loss, which is minus its log-probability.
TokenLosses = Callable[[Tensor, Tensor, Tensor], Tensor]


def eager(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Compute as transformers does: the logits in the model's dtype, and the softmax in at least float32."""
    logits = F.linear(hidden, weight)
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), targets, reduction="none")


def _ours(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -linear_logprobs(hidden, weight, targets)


def _compiled(device: torch.device) -> TokenLosses:
    torch.compiler.reset()  # past its limit of recompilations it would run eagerly
    return torch.compile(eager, fullgraph=True, dynamic=False)


def _pytorch_chunked(device: torch.device, rows: int | None = None) -> TokenLosses:
    chunking = {} if rows is None else {"batch_chunk_size": rows, "chunking_method": None}
    options = torch.nn.LinearCrossEntropyOptions(**chunking)  # type: ignore[arg-type]
    return partial(F.linear_cross_entropy, reduction="none", options=options)


def _liger(device: torch.device) -> TokenLosses:
    _require_gpu(device)
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss(reduction="none")
    return lambda hidden, weight, targets: loss(weight, hidden, targets)


def _liger_scaled(device: torch.device) -> TokenLosses:
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import LigerFusedLinearScaledCrossEntropyFunction

    return LigerFusedLinearScaledCrossEntropyFunction.apply


def _cut_cross_entropy(device: torch.device, **options: None) -> TokenLosses:
    _require_gpu(device)
    from cut_cross_entropy import linear_cross_entropy

    return partial(linear_cross_entropy, reduction="none", **options)


def _require_gpu(device: torch.device) -> None:
    if device.type != "cuda":
        raise RuntimeError("needs a GPU")


# Each entry loads its function, and raises if this machine lacks it.
CONTENDERS: dict[str, Callable[[torch.device], TokenLosses]] = {
    OURS: lambda device: _ours,
    "eager": lambda device: eager,
    "torch.compile": _compiled,
    "F.linear_cross_entropy": _pytorch_chunked,
    # Its default chunks are a few dozen rows, so it also gets a size that multiplies well.
    "F.linear_cross_entropy, 512 rows": partial(_pytorch_chunked, rows=512),
    "Liger": _liger,
    "Liger, scaled": _liger_scaled,
    "Cut Cross-Entropy, exact": partial(_cut_cross_entropy, filter_eps=None),
    "Cut Cross-Entropy, approximate": _cut_cross_entropy,
}


@dataclass(frozen=True)
class Problem:
    """The inputs of one forward and backward pass through a head."""

    hidden: Tensor
    weight: Tensor
    targets: Tensor
    grad_output: Tensor

    @classmethod
    def random(cls, head: str, rows: int, dtype: torch.dtype, device: torch.device, trainable: bool) -> "Problem":
        """Draw logits of deviation 2 and targets from unlikely to near certain, which approximate peers depend on."""
        vocab, width = HEADS[head]
        torch.manual_seed(0)
        weight = torch.randn(vocab, width, device=device).mul_(2 / width**0.5)
        targets = torch.randint(vocab, (rows,), device=device)
        hidden = torch.randn(rows, width, device=device) + 5 * torch.rand(rows, 1, device=device) * weight[targets]
        grad_output = torch.randn(rows, device=device)
        return cls(hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(trainable), targets, grad_output)

    def step(self, token_losses: TokenLosses) -> tuple[Tensor, ...]:
        """Return the losses, then the gradient of the hidden states, then that of a trainable head."""
        losses = token_losses(self.hidden, self.weight, self.targets)
        leaves = [tensor for tensor in (self.hidden, self.weight) if tensor.requires_grad]
        return losses.detach(), *torch.autograd.grad(losses, leaves, self.grad_output.to(losses.dtype))

    def first_rows_in_float64(self) -> "Problem":
        rows = slice(_ROWS_CHECKED)
        hidden = self.hidden[rows].detach().double().requires_grad_()
        return Problem(hidden, self.weight.detach().double(), self.targets[rows], self.grad_output[rows])


def compare_heads(problem: Problem, repeats: int) -> dict[str, dict[str, Any]]:
    """Return a record for each contender, and for the floor. A peer that cannot run has the reason as `skipped`."""
    device = problem.hidden.device
    exact = problem.first_rows_in_float64().step(eager)
    records: dict[str, dict[str, Any]] = {}
    runs: dict[str, Callable[[], object]] = {}
    for name, load in CONTENDERS.items():
        try:
            run = partial(problem.step, load(device))
            records[name] = _error_and_memory(run, exact, device)
            runs[name] = run
        except Exception as error:  # a peer may be missing, run out of memory, or refuse the device or dtype
            if name == OURS:
                raise
            records[name] = {"skipped": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
    runs[FLOOR], records[FLOOR] = _floor(problem), {}
    runs[FLOOR]()
    for name, samples in harness.time_side_by_side(runs, device, repeats).items():
        records[name] |= {"seconds": median(samples), "samples": samples}
    return records


def _error_and_memory(
    run: Callable[[], tuple[Tensor, ...]], exact: tuple[Tensor, ...], device: torch.device
) -> dict[str, Any]:
    outputs = run()  # also the warm-up
    loss_error, gradient_error = (
        float((output[:_ROWS_CHECKED].double() - reference).norm() / reference.norm())
        for output, reference in zip(outputs[:2], exact, strict=True)
    )
    output_bytes = sum(output.nbytes for output in outputs)
    del outputs
    peak = harness.peak_extra_bytes(run, device)
    extra = None if peak is None else max(0, peak - output_bytes)
    return {"extra_bytes": extra, "logprob_error": loss_error, "gradient_error": gradient_error}


def _floor(problem: Problem) -> Callable[[], object]:
    """Return the two matmuls that any frozen head needs, unchunked and into memory that is already allocated."""
    hidden, weight = problem.hidden.detach(), problem.weight.detach()
    logits = hidden.new_empty(len(hidden), len(weight))
    return lambda: torch.mm(hidden, weight.T, out=logits) @ weight


def time_gather(rows: int, vocab: int, dtype: torch.dtype, device: torch.device, repeats: int) -> dict[str, Any]:
    """Time `gather_logprobs`, which moves the logits three times in all, beside a copy, which moves them twice."""
    logits = torch.randn(rows, vocab, dtype=dtype, device=device, requires_grad=True)
    targets, grad_output = torch.randint(vocab, (rows,), device=device), torch.randn(rows, device=device)
    copy = torch.empty_like(logits)
    runs: dict[str, Callable[[], object]] = {
        OURS: lambda: torch.autograd.grad(gather_logprobs(logits, targets), logits, grad_output),
        "eager": lambda: torch.autograd.grad(
            F.cross_entropy(logits.float(), targets, reduction="none"), logits, grad_output
        ),
        "copy": lambda: copy.copy_(logits.detach()),
    }
    seconds = _median_seconds(runs, device, repeats, calls=10 if device.type == "cuda" else 1)
    ours, copying = 3 * logits.nbytes / seconds[OURS], 2 * logits.nbytes / seconds["copy"]
    return {
        "rows": rows,
        "vocab": vocab,
        "seconds": seconds,
        "copy_bytes_per_second": copying,
        "share_of_copy_bandwidth": ours / copying,
    }


def time_preference_loss(pairs: int, device: torch.device, repeats: int) -> dict[str, Any]:
    logprobs = torch.randn(pairs, device=device, requires_grad=True)
    chosen, rejected = torch.randint(pairs, (2, pairs), device=device)
    weights, grad_output = torch.rand(2, pairs, device=device)
    runs: dict[str, Callable[[], object]] = {
        OURS: lambda: torch.autograd.grad(
            preference_loss(logprobs, chosen, rejected, weights=weights), logprobs, grad_output
        ),
        "eager": lambda: torch.autograd.grad(
            -weights * F.logsigmoid(0.1 * (logprobs[chosen] - logprobs[rejected])), logprobs, grad_output
        ),
    }
    seconds = _median_seconds(runs, device, repeats, calls=50)
    launches = {name: gpu_launches(run) for name, run in runs.items()} if device.type == "cuda" else None
    return {"pairs": pairs, "seconds": seconds, "launches": launches}


def gpu_launches(run: Callable[[], object]) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return sum(event.device_type == DeviceType.CUDA for event in profile.events())


def _median_seconds(
    runs: dict[str, Callable[[], object]], device: torch.device, repeats: int, calls: int
) -> dict[str, float]:
    for run in runs.values():
        run()
    samples = harness.time_side_by_side(runs, device, repeats, calls)
    return {name: median(times) for name, times in samples.items()}


def plot(result_file: Path) -> Path:
    """Draw time, memory and error against the number of rows, into a picture beside the result."""
    from matplotlib.figure import Figure

    panels = (  # a record's key, its factor and its axis label
        ("seconds", 1e3, "forward + backward, ms"),
        ("extra_bytes", 1e-6, "memory beyond inputs and outputs, MB"),
        ("gradient_error", 1.0, "gradient's relative error against float64"),
    )
    result = json.loads(result_file.read_text(encoding="utf-8"))
    heads = list(dict.fromkeys(case["head"] for case in result["linear_logprobs"]))
    figure = Figure(figsize=(13, 3.6 * len(heads) + 1), layout="constrained")
    grid = figure.subplots(len(heads), len(panels), squeeze=False)
    for head, row in zip(heads, grid, strict=True):
        cases = {case["rows"]: case["contenders"] for case in result["linear_logprobs"] if case["head"] == head}
        for axes, (key, factor, label) in zip(row, panels, strict=True):
            for index, name in enumerate([*CONTENDERS, FLOOR]):
                points = {
                    rows: records[name][key] * factor for rows, records in cases.items() if records[name].get(key)
                }
                if points:
                    axes.loglog(points.keys(), points.values(), "k--." if name == FLOOR else f"C{index}-o", label=name)
            axes.set(title=head, xlabel="rows", ylabel=label)
            axes.set_xticks(list(cases), [f"{rows:,}" for rows in cases])
            axes.set_xticks([], minor=True)
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    hardware = result["hardware"]
    machine = hardware.get("gpu") or f"{hardware['cpu']}, {hardware['threads']} threads"
    head_kind = "trainable" if result["trainable_head"] else "frozen"
    figure.suptitle(f"{machine}; {result['dtype']}; {head_kind} head; torch {result['versions']['torch']}")
    picture = result_file.with_suffix(".png")
    figure.savefig(picture, dpi=80)
    return picture


def _print_table(title: str, records: dict[str, dict[str, Any]]) -> None:
    rows = []
    for name, record in records.items():
        if "skipped" not in record:
            seconds, extra = record["seconds"], record.get("extra_bytes")
            times = 1e3 * seconds, seconds / records[OURS]["seconds"], seconds / records[FLOOR]["seconds"]
            rows.append([name, *times, extra and extra / 1e6, *map(record.get, ("logprob_error", "gradient_error"))])
    headers = [title, "ms", "/ ours", "/ floor", "extra MB", "logprob error", "grad error"]
    table = tabulate(rows, headers, floatfmt=["", ".1f", ".2f", ".2f", ".0f", ".1e", ".1e"])
    skipped = [f"{name} skipped: {record['skipped']}" for name, record in records.items() if "skipped" in record]
    print("", table, *skipped, sep="\n", flush=True)


def parse_arguments(device: torch.device) -> argparse.Namespace:
    parser = harness.make_parser(__doc__, "runs/benchmarks/kernels.json")
    add = parser.add_argument
    add("--heads", nargs="+", choices=HEADS, help="the models whose head shapes to use (%(default)s)")
    add("--rows", nargs="+", type=int, help="numbers of scored tokens (%(default)s)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="of the hidden states and head (%(default)s)")
    add("--trainable-head", action="store_true", help="also compute the head's gradient")
    add("--repeats", type=int, default=5, help="timed runs, of which the median counts (%(default)s)")
    add("--plot", type=Path, metavar="FILE", help="measure nothing, and plot this earlier result")
    parser.set_defaults(**_DEFAULTS[device.type])
    arguments = parser.parse_args()
    if min(arguments.repeats, *arguments.rows) < 1:
        parser.error("--rows and --repeats must be at least 1")
    return arguments


def main() -> None:
    device = harness.default_device()
    arguments = parse_arguments(device)
    if arguments.plot:
        print(plot(arguments.plot))
        return
    dtype, repeats, out = getattr(torch, arguments.dtype), arguments.repeats, arguments.out
    result = harness.describe_machine(device, ["liger-kernel", "cut-cross-entropy"])
    result |= {"dtype": arguments.dtype, "trainable_head": arguments.trainable_head, "linear_logprobs": []}
    for head in arguments.heads:
        for rows in arguments.rows:
            records = compare_heads(Problem.random(head, rows, dtype, device, arguments.trainable_head), repeats)
            result["linear_logprobs"].append({"head": head, "rows": rows, "contenders": records})
            _print_table(f"{head}, {rows:,} rows, {arguments.dtype}", records)
            harness.write_result(out, result)  # a later case may run out of memory or time

    vocab, _ = HEADS[arguments.heads[0]]
    result["gather_logprobs"] = time_gather(min(8192, max(arguments.rows)), vocab, dtype, device, repeats)
    result["preference_loss"] = time_preference_loss(_PAIRS, device, repeats)
    harness.write_result(out, result)
    print(f"\ngather_logprobs: {result['gather_logprobs']}\npreference_loss: {result['preference_loss']}")
    if find_spec("matplotlib"):
        print(f"Wrote {out} and {plot(out)}")
    else:
        print(f"Wrote {out}. With matplotlib, `python -m benchmarks.kernels --plot {out}` plots it.")


if __name__ == "__main__":
    main()
