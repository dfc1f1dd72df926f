"""Time a CPL step. Alone it runs beside the peers that are installed; under torchrun it measures scaling."""

import argparse
import statistics
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from benchmarks import harness, models
from benchmarks.training import peers, workload
from benchmarks.training.ours import LORA, make_trainer, our_step, profile, with_library
from cplcore.api import join_ranks
from cplcore.model.backends import planned_kernels
from cplcore.model.lora import initialise_lora, inject_lora, lora_modules
from cplcore.runtime.devices import peak_tflops, pick_dtype
from cplcore.runtime.ranks import Ranks
from cplcore.training.examples import Group, count_examples
from cplcore.training.trainer import Trainer

Runs = dict[str, Callable[[], float]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help=f"one of {', '.join(models.SHAPES)} with random weights, or a checkpoint")
    workload.add_arguments(parser)
    add("--micro-batch-tokens", type=int)
    add("--peer-batch-sizes", type=int, nargs="*", help="the sizes to try for each peer; none leaves the peers out")
    add("--repeats", type=int, default=3)
    add("--compile", action="store_true", help="also measure with torch.compile")
    add("--ablation", action="store_true", help="also measure without packing and without the fused kernels")
    add("--libraries", action="store_true", help="on a CPU, also measure with each library of matrix products")
    add("--profile", action="store_true", help="print the top operators, and write a trace beside --out")
    add("--peak-tflops", type=float, help="of one device, for MFU (default: known for A100, H100 and H200)")
    add("--out", type=Path, default="runs/benchmarks/training.json")
    return parser.parse_args()


def first_run(run: Callable[[], float], device: torch.device) -> dict[str, Any]:
    """The warm-up, which also gives the loss and the memory."""
    losses: list[float] = []
    extra = harness.peak_extra_bytes(lambda: losses.append(run()), device)
    return {"loss": losses[0], "extra_memory_gb": extra and extra / 1e9}


def best_batch_size(
    step_at: Callable[[int], Callable[[], float]], sizes: list[int], device: torch.device
) -> tuple[Callable[[], float], dict[str, Any]]:
    losses: dict[int, float] = {}

    def seconds_at(size: int) -> float:
        run = step_at(size)
        if device.type == "cuda":
            run()
        return harness.seconds(lambda: losses.update({size: run()}), device)

    tried = harness.seconds_by_batch_size(seconds_at, sizes)
    best = min(tried, key=tried.__getitem__)
    return step_at(best), {"batch_size": best, "seconds_by_batch_size": tried, "loss_by_batch_size": losses}


def add_peers(
    runs: Runs, rows: dict[str, dict[str, Any]], twin: Any, trainer: Trainer, groups: list[Group], sizes: list[int]
) -> None:
    device, intra = trainer.device, workload.intra_pairs(groups)
    name = "transformers + peft"
    runs[name], rows[name] = best_batch_size(lambda size: peers.pairwise_step(twin, groups, size), sizes, device)
    if not find_spec("trl"):
        print("TRL is not installed, so it is not measured")
        return
    runs["ours, intra pairs"] = our_step(trainer, intra)
    runs["TRL"], rows["TRL"] = best_batch_size(lambda size: peers.trl_step(twin, intra, size), sizes, device)
    runs["TRL, default settings"] = peers.trl_step(twin, intra, None)
    for name in ("ours, intra pairs", "TRL", "TRL, default settings"):
        rows[name] = rows.get(name, {}) | {"pairs": count_examples(intra), "against": "ours, intra pairs"}


def check_losses(rows: dict[str, dict[str, Any]], dtype: torch.dtype) -> None:
    """TRL pools the NLL over a batch's tokens, so it computes our loss only at one pair a batch."""
    for name, row in rows.items():
        loss = row.get("loss_by_batch_size", {}).get(1) if name.startswith("TRL") else row["loss"]
        if loss is not None:
            row["loss_error"] = abs(loss / rows[row.get("against", "ours")]["loss"] - 1)
            if row["loss_error"] > (1e-4 if dtype == torch.float32 else 2e-2):
                raise SystemExit(f"{name} computes another loss than ours: off by {row['loss_error']:.2g}")


def efficiency(trainer: Trainer, groups: list[Group], seconds: float, peak: float | None) -> dict[str, Any]:
    ranks, batches = trainer.ranks, trainer.prepare(groups).batches
    tokens = ranks.gather(sum(batch.packed.size for batch in batches))
    flops = sum(ranks.gather(sum(trainer.packed_pass.network.useful_flops(batch.packed) for batch in batches)))
    peak = peak or peak_tflops(ranks.device, trainer.packed_pass.network.head.dtype)
    tflops = flops / seconds / ranks.size / 1e12
    figures = {
        "packed_tokens_by_rank": tokens,
        "micro_batches": len(batches),
        "tokens_per_second": sum(tokens) / seconds,
    }
    return figures | {"tflops_a_device": tflops, "mfu": peak and tflops / peak}


def measure(arguments: argparse.Namespace, ranks: Ranks) -> dict[str, Any]:
    device, dtype = ranks.device, pick_dtype("auto", ranks.device)
    name = arguments.model or models.default_model(device)
    model, raw_config = models.build_model(name, device, dtype)
    model.kernels = planned_kernels("auto", device, compiled=False)  # by name, so that no fallback is timed
    inject_lora(model, LORA)
    initialise_lora(model, seed=0)
    for lora in lora_modules(model):
        lora.b.data.copy_(lora.a.flatten()[: LORA.rank] / 10)  # so that the adapter has a say in the losses
    everything = workload.from_arguments(arguments, name, model.config.vocab_size, ranks.size)
    groups = workload.typical_slice(everything, arguments.batch_size * ranks.size)
    result = {
        "model": name,
        "dtype": str(dtype),
        "ranks": ranks.size,
        "pairs_file": arguments.pairs and arguments.pairs.name,
    }
    result |= {"workload": workload.describe(everything), "step": workload.describe(groups)}

    if ranks.size > 1:  # every rank at once, so that they share the machine as they will in the joint step
        own = workload.typical_slice(everything, arguments.batch_size)
        alone = our_step(make_trainer(model, Ranks(device.type), arguments.micro_batch_tokens), own)
        alone()
        result["pairs_per_second_alone"] = count_examples(own) / harness.seconds(alone, device, arguments.repeats)
    trainer = make_trainer(model, ranks, arguments.micro_batch_tokens)
    runs: Runs = {"ours": our_step(trainer, groups)}
    rows = {"ours": first_run(runs["ours"], device)}
    if device.type == "cuda":
        result["peak_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9
    if arguments.compile:
        runs["ours, compiled"] = our_step(trainer, groups, compiled=True)
    if arguments.ablation:
        runs["ours, not fused"] = our_step(trainer, groups, fused=False)
        runs["ours, not packed"] = our_step(trainer, groups, packed=False)
        runs["ours, neither"] = our_step(trainer, groups, packed=False, fused=False)
    if arguments.libraries:
        runs["ours, default library"], runs["ours, oneDNN"] = (with_library(runs["ours"], on) for on in (False, True))
    sizes = [1, 2, 4, 8, 16] if arguments.peer_batch_sizes is None else arguments.peer_batch_sizes
    if sizes and ranks.size == 1:
        if find_spec("peft"):
            add_peers(runs, rows, peers.peft_twin(model, raw_config, LORA.rank, LORA.alpha), trainer, groups, sizes)
        else:
            print("transformers and peft are not installed, so no peer is measured")

    for system, run in list(runs.items())[1:]:
        rows[system] = rows.get(system, {}) | first_run(run, device)
    check_losses(rows, dtype)
    far_behind = {system: run for system, run in runs.items() if system == "TRL, default settings"}
    timings = harness.time_side_by_side(
        {s: r for s, r in runs.items() if s not in far_behind}, device, arguments.repeats
    )
    for system, samples in (timings | harness.time_side_by_side(far_behind, device, 1)).items():
        pairs = rows[system].setdefault("pairs", count_examples(groups))
        rows[system] |= {"seconds": samples, "pairs_per_second": pairs / statistics.median(samples)}
    for row in rows.values():
        row["ours_is_faster_by"] = rows[row.get("against", "ours")]["pairs_per_second"] / row["pairs_per_second"]
    for system in {"ours", "ours, compiled"}.intersection(rows) if ranks.size == 1 else ["ours"]:
        rows[system] |= efficiency(trainer, groups, statistics.median(rows[system]["seconds"]), arguments.peak_tflops)
    if ranks.size > 1:
        result["scaling"] = rows["ours"]["pairs_per_second"] / sum(ranks.gather(result["pairs_per_second_alone"]))
    if arguments.profile:
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        table = profile(runs["ours"], device, str(arguments.out.with_suffix(f".rank{ranks.rank}.trace.json")))
        ranks.on_main(lambda: print(table))
    return result | {"systems": {system: rows[system] for system in runs}}


def main() -> None:
    arguments = parse_arguments()
    with join_ranks("auto") as ranks:
        result = measure(arguments, ranks)
        if ranks.is_main:
            machine = harness.describe_machine(ranks.device, ["transformers", "peft", "trl"])
            harness.write_json(arguments.out, machine | result)
            columns = ["batch_size", "pairs_per_second", "ours_is_faster_by", "tokens_per_second", "mfu"]
            columns += ["extra_memory_gb", "loss_error"]
            table = [[name, *map(row.get, columns)] for name, row in result.pop("systems").items()]
            print(*(f"{key}: {value}" for key, value in result.items()), sep="\n")
            print(tabulate(table, ["system", *columns], floatfmt=".3g"))


if __name__ == "__main__":
    main()
