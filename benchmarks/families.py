"""A training step of each family, side by side with a Llama of the same sizes."""

import argparse
from pathlib import Path
from statistics import median
from typing import Any

import torch
from tabulate import tabulate

from benchmarks import counts, harness, models
from benchmarks.training import workload
from benchmarks.training.ours import LORA, make_trainer, our_step
from cplcore.model.backends import Workload, choose_kernels
from cplcore.model.costs import MOST_TOKENS
from cplcore.model.lora import initialise_lora, inject_lora
from cplcore.runtime.devices import pick_dtype
from cplcore.runtime.ranks import Ranks

_SIZES = (
    *("vocab_size", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
_PUBLISHED = {
    "Gemma 2 2B": ("gemma2", 256_000, 26, 2304, 9216, 8, 4, 256),
    "Gemma 3 4B": ("gemma3_text", 262_208, 34, 2560, 10_240, 8, 4, 256),
    "Aya Expanse 8B": ("cohere", 256_000, 32, 4096, 14_336, 32, 8, 128),
    "Tiny Aya": ("cohere2", 262_144, 36, 2048, 11_008, 16, 4, 128),
    "Hunyuan-MT 7B": ("hunyuan_v1_dense", 128_256, 32, 4096, 14_336, 32, 8, 128),
}
MODELS: dict[str, dict[str, Any]] = {
    name: dict(zip(("model_type", *_SIZES), row, strict=True)) | {"rope_theta": 1e4, "tie_word_embeddings": True}
    for name, row in _PUBLISHED.items()
}


def with_its_llama(shape: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {"own": shape, "llama": shape | {"model_type": "llama"}}


def shrunk(shape: dict[str, Any], times: int) -> dict[str, Any]:
    """Two layers, one of each kind, and `times` narrower. The head keeps its share of the products."""
    narrow = {key: max(1, shape[key] // times) for key in _SIZES[2:-1]}
    vocabulary = 2 * shape["vocab_size"] // shape["num_hidden_layers"] // times // 64 * 64
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    return shape | narrow | layers | {"vocab_size": vocabulary}


def timed(shape: dict[str, Any], ranks: Ranks, pairs: int, repeats: int) -> dict[str, Any]:
    groups = workload.typical_slice(workload.built_in(500, shape["vocab_size"]), pairs)
    dtype, steps, flops = pick_dtype("auto", ranks.device), {}, {}
    for name, own in with_its_llama(shape).items():
        model = models.random_model(own, ranks.device, dtype)
        model.kernels = choose_kernels("auto", Workload(model.config, dtype), ranks).kernels
        inject_lora(model, LORA)
        initialise_lora(model, 0)
        trainer = make_trainer(model, ranks, MOST_TOKENS)
        flops[name] = sum(model.useful_flops(batch.packed) for batch in trainer.prepare(groups).batches)
        steps[name] = our_step(trainer, groups)
        steps[name]()
    seconds = harness.time_side_by_side(steps, ranks.device, repeats)
    rates = {name: [flops[name] / own / 1e9 for own in seconds[name]] for name in steps}
    ratios = [own / llama for own, llama in zip(rates["own"], rates["llama"], strict=True)]
    gflops = {name: median(own) for name, own in rates.items()}
    return {
        "tokens": sum(group.tokens for group in groups),
        "gflops": gflops,
        "ratio": median(ratios),
        "ratios": ratios,
    }


def counted(shape: dict[str, Any]) -> dict[str, Any]:
    """On the GPU's path, for the paper's 16 pairs."""
    groups = workload.typical_slice(workload.built_in(500, shape["vocab_size"]), 16)
    steps = {
        name: counts.count_step(counts.meta_model(models.shape_config(own)), groups)
        for name, own in with_its_llama(shape).items()
    }
    return {
        "launches": {name: step.launches.total() for name, step in steps.items()},
        "gb_outside_base_products": {name: step.outside_base_products / 1e9 for name, step in steps.items()},
    }


def main() -> None:
    device, parser = harness.default_device(), argparse.ArgumentParser(description=__doc__)
    add, on_cpu = parser.add_argument, device.type == "cpu"
    add("--models", nargs="+", default=list(MODELS), choices=MODELS)
    add("--shrink", type=int, default=2 * on_cpu, help="time two layers, this many times narrower; 0: the whole model")
    add("--batch-size", type=int, default=4 if on_cpu else 16, help="pairs a step (%(default)s)")
    add("--repeats", type=int, default=7)
    add("--out", type=Path, default="runs/benchmarks/families.json")
    arguments, results = parser.parse_args(), {}
    for name in arguments.models:
        shape = shrunk(MODELS[name], arguments.shrink) if arguments.shrink else MODELS[name]
        results[name] = timed(shape, Ranks(device.type), arguments.batch_size, arguments.repeats) | counted(
            MODELS[name]
        )
        torch.cuda.empty_cache()
    harness.write_json(
        arguments.out, harness.describe_machine(device) | {"shrink": arguments.shrink, "models": results}
    )
    paired = ("gflops", "launches", "gb_outside_base_products")
    rows = [[name, own["ratio"], *(n for key in paired for n in own[key].values())] for name, own in results.items()]
    headers = ["model", "of Llama's rate", "GFLOP/s", "Llama's", "GPU launches", "Llama's", "GB moved", "Llama's"]
    print(tabulate(rows, headers, floatfmt=["", ".2f", *[".0f"] * 6]))


if __name__ == "__main__":
    main()
