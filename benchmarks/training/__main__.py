"""How fast does CPL train? Time one step, and print its tokens per second and MFU.

torchrun --nproc-per-node 8 -m benchmarks.training    # Qwen3-8B on 8 GPUs, and how well it scales
python -m benchmarks.training                         # one device, beside transformers + peft and TRL if installed
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from tabulate import tabulate

from benchmarks.support import harness, models, steps, workload
from benchmarks.support.steps import StepFunction, make_trainer, our_step
from cplcore import join_ranks
from cplcore.model.lora import lora_modules
from cplcore.runtime.devices import peak_tflops
from cplcore.runtime.ranks import Ranks
from cplcore.training.examples import Group, count_examples
from cplcore.training.logs import profiler_for, top_operators
from cplcore.training.trainer import Trainer

TRL_DEFAULTS = "TRL, default settings"


@dataclass
class System:
    """One way to take the step, and what has been measured of it."""

    step: StepFunction
    result: dict[str, Any] = field(default_factory=dict)

    def warm_up(self, device: torch.device) -> None:
        """Take the first step, and record its loss and memory."""
        extra = harness.peak_extra_bytes(lambda: self.result.update(loss=self.step()), device)
        self.result["extra_memory_gb"] = extra and extra / 1e9


def parse_arguments() -> argparse.Namespace:
    parser = harness.make_parser(__doc__, "runs/benchmarks/training.json")
    models.add_argument(parser)
    workload.add_arguments(parser)
    add = parser.add_argument
    add("--micro-batch-tokens", type=int)
    add("--peer-batch-sizes", type=int, nargs="*", default=[1, 2, 4, 8, 16], help="none leaves the peers out")
    add("--repeats", type=int, default=3)
    add("--compile", action="store_true", help="also measure with torch.compile")
    add("--ablation", action="store_true", help="also measure without packing and without the fused kernels")
    add("--libraries", action="store_true", help="on a CPU, also measure with each library of matrix products")
    add("--profile", action="store_true", help="print the top operators, and write a trace beside --out")
    add("--peak-tflops", type=float, help="of one device, for MFU (default: known for A100, H100 and H200)")
    return parser.parse_args()


def our_variants(arguments: argparse.Namespace, trainer: Trainer, groups: list[Group]) -> dict[str, System]:
    variants = {}
    if arguments.compile:
        variants["ours, compiled"] = our_step(trainer, groups, compiled=True)
    if arguments.ablation:
        variants["ours, not fused"] = our_step(trainer, groups, fused=False)
        variants["ours, not packed"] = our_step(trainer, groups, packed=False)
        variants["ours, neither"] = our_step(trainer, groups, packed=False, fused=False)
    if arguments.libraries:
        prefers_onednn = "cpl_kernels._common.matmul.prefers_onednn"
        variants["ours, default library"] = patch(prefers_onednn, lambda: False)(our_step(trainer, groups))
        variants["ours, oneDNN"] = patch(prefers_onednn, lambda: True)(our_step(trainer, groups))
    return {name: System(step) for name, step in variants.items()}


def at_best_batch_size(step_at: Callable[[int], StepFunction], sizes: list[int], device: torch.device) -> System:
    losses: dict[int, float] = {}

    def seconds_at(size: int) -> float:
        step = step_at(size)
        if device.type == "cuda":
            step()
        return harness.seconds(lambda: losses.update({size: step()}), device)

    search = harness.search_batch_size(seconds_at, sizes)
    return System(step_at(search["batch_size"]), search | {"loss_by_batch_size": losses})


def peers(peer: Any, trainer: Trainer, groups: list[Group], sizes: list[int]) -> dict[str, System]:
    """Return the peers' steps. TRL can train only on intra pairs, so it is compared with our step on those."""
    device, intra = trainer.device, workload.intra_pairs(groups)
    systems = {"transformers + peft": at_best_batch_size(partial(steps.pairwise_step, peer, groups), sizes, device)}
    if not find_spec("trl"):
        print("TRL is not installed, so it is not measured")
        return systems
    on_intra_pairs = {
        "ours, intra pairs": System(our_step(trainer, intra)),
        "TRL": at_best_batch_size(partial(steps.trl_step, peer, intra), sizes, device),
        TRL_DEFAULTS: System(steps.trl_step(peer, intra, None)),
    }
    for system in on_intra_pairs.values():
        system.result |= {"pairs": count_examples(intra), "against": "ours, intra pairs"}
    return systems | on_intra_pairs


def check_losses(results: dict[str, dict[str, Any]], dtype: torch.dtype) -> None:
    """Exit unless every system computes our loss."""
    for name, result in results.items():
        # TRL pools the NLL over a batch's tokens, so it computes our loss only with one pair in a batch.
        loss = result.get("loss_by_batch_size", {}).get(1) if name.startswith("TRL") else result["loss"]
        if loss is not None:
            result["loss_error"] = abs(loss / results[result.get("against", "ours")]["loss"] - 1)
            if result["loss_error"] > (1e-4 if dtype == torch.float32 else 2e-2):
                raise SystemExit(f"{name} computes another loss than ours: off by {result['loss_error']:.2g}")


def time_systems(systems: dict[str, System], pairs: int, device: torch.device, repeats: int) -> None:
    runs = {name: system.step for name, system in systems.items() if name != TRL_DEFAULTS}
    seconds = harness.time_side_by_side(runs, device, repeats)
    if TRL_DEFAULTS in systems:  # so slow that one run is enough
        seconds[TRL_DEFAULTS] = [harness.seconds(systems[TRL_DEFAULTS].step, device)]
    for name, system in systems.items():
        result = system.result
        result.setdefault("pairs", pairs)
        result |= {"seconds": seconds[name], "pairs_per_second": result["pairs"] / median(seconds[name])}
        result["ours_is_faster_by"] = harness.speedup(seconds, result.get("against", "ours"), over=name)


def throughput(trainer: Trainer, groups: list[Group], seconds: float, peak: float | None) -> dict[str, Any]:
    ranks, batches = trainer.ranks, trainer.prepare(groups).batches
    tokens = ranks.gather(sum(batch.packed.size for batch in batches))
    flops = sum(ranks.gather(sum(trainer.network.useful_flops(batch.packed) for batch in batches)))
    peak = peak or peak_tflops(ranks.device, trainer.network.head.dtype)
    tflops = flops / seconds / ranks.size / 1e12
    return {
        "packed_tokens_by_rank": tokens,
        "micro_batches": len(batches),
        "tokens_per_second": sum(tokens) / seconds,
        "tflops_a_device": tflops,
        "mfu": peak and tflops / peak,
    }


def profile(step: StepFunction, ranks: Ranks, out: Path) -> None:
    """Write each rank's Chrome trace of one step beside `out`, and print the top operators."""
    with profiler_for(ranks.device) as profiler:
        step()
    out.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(out.with_suffix(f".rank{ranks.rank}.trace.json")))
    ranks.on_main(lambda: print(top_operators(profiler, ranks.device)))


def measure(arguments: argparse.Namespace, ranks: Ranks) -> dict[str, Any]:
    device = ranks.device
    model, raw_config = models.model_to_time(arguments.model, device)
    steps.add_lora(model)
    for lora in lora_modules(model):
        lora.b.data.copy_(lora.a.flatten()[: steps.LORA.rank] / 10)  # so that the adapter changes the losses
    all_groups = workload.from_arguments(arguments, model.config.vocab_size, ranks.size)
    groups = workload.typical_slice(all_groups, arguments.batch_size * ranks.size)
    summary = {
        "model": arguments.model,
        "dtype": str(model.head.dtype),
        "ranks": ranks.size,
        "pairs_file": arguments.pairs and arguments.pairs.name,
        "workload": workload.describe(all_groups),
        "step": workload.describe(groups),
    }

    if ranks.size > 1:  # all ranks train alone at once, so that they share the machine as in the joint step
        shard = workload.typical_slice(all_groups, arguments.batch_size)
        alone = our_step(make_trainer(model, Ranks(device.type), arguments.micro_batch_tokens), shard)
        alone()
        summary["pairs_per_second_alone"] = count_examples(shard) / harness.seconds(alone, device, arguments.repeats)
    trainer = make_trainer(model, ranks, arguments.micro_batch_tokens)
    ours = System(our_step(trainer, groups))
    ours.warm_up(device)
    if device.type == "cuda":
        summary["peak_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9

    others = our_variants(arguments, trainer, groups)
    if arguments.peer_batch_sizes and ranks.size == 1:
        if find_spec("peft"):
            others |= peers(steps.as_peft(model, raw_config), trainer, groups, arguments.peer_batch_sizes)
        else:
            print("transformers and peft are not installed, so no peer is measured")
    for system in others.values():
        system.warm_up(device)
    systems = {"ours": ours} | others
    results = {name: system.result for name, system in systems.items()}
    check_losses(results, model.head.dtype)

    time_systems(systems, count_examples(groups), device, arguments.repeats)
    for name in ["ours", "ours, compiled"] if arguments.compile and ranks.size == 1 else ["ours"]:
        results[name] |= throughput(trainer, groups, median(results[name]["seconds"]), arguments.peak_tflops)
    if ranks.size > 1:
        summary["scaling"] = ours.result["pairs_per_second"] / sum(ranks.gather(summary["pairs_per_second_alone"]))
    if arguments.profile:
        profile(ours.step, ranks, arguments.out)
    return summary | {"systems": results}


def main() -> None:
    arguments = parse_arguments()
    with join_ranks("auto") as ranks:
        result = measure(arguments, ranks)
        if ranks.is_main:
            machine = harness.describe_machine(ranks.device, ["transformers", "peft", "trl"])
            harness.write_result(arguments.out, machine | result)
            columns = ["batch_size", "pairs_per_second", "ours_is_faster_by", "tokens_per_second", "mfu"]
            columns += ["extra_memory_gb", "loss_error"]
            table = [[name, *map(row.get, columns)] for name, row in result.pop("systems").items()]
            print(*(f"{key}: {value}" for key, value in result.items()), sep="\n")
            print(tabulate(table, ["system", *columns], floatfmt=".3g"))


if __name__ == "__main__":
    main()
