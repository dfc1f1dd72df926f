"""What does `share_prompts` do for TRL? Time its unchanged trainers with and without that line, on `ctx` prompts.

python -m benchmarks.shared_prompts
"""

import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from tabulate import tabulate

from benchmarks.support import harness, models, steps, workload
from benchmarks.support.steps import CompletionPair
from benchmarks.support.trl_trainers import TrlRun, run_dpo, run_grpo
from cpl_kernels import share_prompts
from cpl_kernels.attention.shared_prompts import _BackboneForward

SAMPLES = 8

Job = Callable[[Any, int], TrlRun]  # takes a model and the size of a pass


def dpo_job(pairs: list[CompletionPair]) -> Job:
    return lambda model, size: run_dpo(model, pairs, size, len(pairs), precompute_ref_log_probs=True)


def grpo_job(pairs: list[CompletionPair], vocab_size: int) -> Job:
    """An update for each prompt. Its samples are random tokens, in turn as long as the pair's two answers."""
    rng, prompts = np.random.default_rng(0), [chosen.prompt for chosen, _ in pairs]
    answers = [
        [rng.integers(0, vocab_size, len(pair[n % 2].answer), np.int32) for n in range(SAMPLES)] for pair in pairs
    ]
    return lambda model, size: run_grpo(
        model, prompts, answers, lambda _, ids: sum(ids), size, SAMPLES, num_generations=SAMPLES
    )


def plain_job(pairs: list[CompletionPair]) -> Job:
    """A plain loop, on sequences that have nothing to share and no padding to skip."""
    length = round(np.mean([len(chosen.prompt) + len(chosen.answer) for chosen, _ in pairs]))

    def run(model: Any, batch_size: int) -> TrlRun:
        ids = (torch.arange(len(pairs))[:, None] + torch.arange(length)).to(model.device) % model.config.vocab_size
        started, total = time.perf_counter(), torch.zeros((), device=model.device)
        for batch in ids.split(batch_size):
            with torch.autocast(model.device.type, torch.bfloat16, enabled=model.dtype == torch.bfloat16):
                loss = model(batch, labels=batch, use_cache=False).loss * len(batch) / len(ids)
            loss.backward()
            total += loss.detach()
        lines = [{"loss": total.item()}]  # waits for the device
        return TrlRun(time.perf_counter() - started, lines)

    return run


def compare(
    job: Job, sizes: dict[str, list[int]], new_model: Callable[[], Any], device: torch.device, repeats: int
) -> dict[str, Any]:
    """Time the job with and without the line, each at the fastest of its sizes."""
    packing: list[float] = []
    pack = _BackboneForward._pack

    def timed_pack(*arguments: Any) -> Any:
        started, packed = time.perf_counter(), pack(*arguments)
        packing.append(time.perf_counter() - started)
        return packed

    def run(name: str, size: int) -> TrlRun:
        return job(share_prompts(new_model()) if name == "with" else new_model(), size)

    def seconds_at(name: str, size: int) -> float:
        return run(name, size).seconds

    results = {name: harness.search_batch_size(partial(seconds_at, name), sizes[name]) for name in sizes}
    runs = {name: partial(run, name, result["batch_size"]) for name, result in results.items()}
    with patch.object(_BackboneForward, "_pack", timed_pack):
        turns = [{name: run() for name, run in runs.items()} for _ in range(repeats)]
    for name, result in results.items():
        result |= {"seconds": [turn[name].seconds for turn in turns], "losses": turns[0][name].losses}
        result["extra_bytes"] = harness.peak_extra_bytes(runs[name], device)
    same_size = partial(run, "without", results["with"]["batch_size"])
    is_same = results["with"]["batch_size"] == results["without"]["batch_size"]
    try:
        unshared_bytes = results["without"]["extra_bytes"] if is_same else harness.peak_extra_bytes(same_size, device)
    except torch.OutOfMemoryError:
        unshared_bytes = None
    return results | {
        "faster_by": harness.speedup({name: result["seconds"] for name, result in results.items()}, "with", "without"),
        "packing_share": sum(packing) / sum(results["with"]["seconds"]),
        "extra_bytes_without_at_the_same_size": unshared_bytes,
    }


def main() -> None:
    device, parser = harness.default_device(), harness.make_parser(__doc__, "runs/benchmarks/shared-prompts.json")
    models.add_argument(parser)
    workload.add_arguments(parser)
    add = parser.add_argument
    add("--peer-batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8], help="to try, in pairs or samples a pass")
    add("--repeats", type=int, default=3)
    add(
        "--head-on-answers", action="store_true", help="on a CPU, have TRL's head skip the prompts, as it does on a GPU"
    )
    arguments = parser.parse_args()

    model, raw_config = models.model_to_time(arguments.model, device)
    steps.add_lora(model)
    vocab_size, sizes = model.config.vocab_size, arguments.peer_batch_sizes
    groups = workload.intra_pairs(workload.from_arguments(arguments, vocab_size), ["ctx"])
    pairs = steps.completion_pairs(workload.typical_slice(groups, arguments.batch_size))
    pair_sizes = {name: [size for size in sizes if size <= len(pairs)] for name in ("without", "with")}
    jobs = {} if arguments.head_on_answers else {"Nothing shared": (plain_job(pairs), pair_sizes)}
    if arguments.head_on_answers:  # in that module, this decides only which rows the head gets
        patch("trl.trainer.utils._use_triton", lambda device: True).start()
    if find_spec("trl"):
        jobs["DPO"] = dpo_job(pairs), pair_sizes
        jobs["GRPO's update"] = (
            grpo_job(pairs[: max(1, len(pairs) // 2)], vocab_size),
            {"without": sizes, "with": [SAMPLES]},
        )
    else:
        print("TRL is not installed, so its trainers are left out; see `make peers`")

    new_model, results, rows = partial(steps.as_peft, model, raw_config), {}, []
    for shares in (share_prompts, lambda peer: peer):  # the warm-ups
        plain_job(pairs[:1])(shares(new_model()), 1)
    for name, (job, choices) in jobs.items():
        result = results[name] = compare(job, choices, new_model, device, arguments.repeats)
        seconds = [median(result[side]["seconds"]) for side in choices]
        gigabytes = [(result[side]["extra_bytes"] or 0) / 1e9 for side in choices]
        rows.append([name, *seconds, result["faster_by"], *gigabytes, 100 * result["packing_share"]])
    summary = {
        "model": arguments.model,
        "pairs": len(pairs),
        "head_on_answers": arguments.head_on_answers,
        "jobs": results,
    }
    harness.write_result(arguments.out, harness.describe_machine(device, ["transformers", "peft", "trl"]) | summary)
    print(
        tabulate(rows, ["", "s without", "s with", "faster by", "GB without", "GB with", "packing, %"], floatfmt=".3g")
    )


if __name__ == "__main__":
    main()
