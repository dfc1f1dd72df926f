"""Do other model families train as fast as Llama? Time and count a step of each, beside a Llama of the same sizes.

python -m benchmarks.families
"""

from statistics import median
from typing import Any

import torch
from tabulate import tabulate

from benchmarks import counts
from benchmarks.support import harness, models, workload
from benchmarks.support.steps import add_lora, make_trainer, our_step
from cplcore.model.backends import Workload, choose_kernels
from cplcore.model.costs import MAX_MICRO_BATCH_TOKENS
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
    """Return the family's config and the Llama's, under their keys in the result."""
    return {"own": shape, "llama": shape | {"model_type": "llama"}}


def shrunk(shape: dict[str, Any], times: int) -> dict[str, Any]:
    """Return a config that is `times` narrower, with one layer of each type. The head keeps its share of the work."""
    narrow = {key: max(1, shape[key] // times) for key in _SIZES[2:-1]}
    vocab_size = 2 * shape["vocab_size"] // shape["num_hidden_layers"] // times // 64 * 64
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    return shape | narrow | layers | {"vocab_size": vocab_size}


def time_steps(shape: dict[str, Any], ranks: Ranks, pairs: int, repeats: int) -> dict[str, Any]:
    groups = workload.typical_slice(workload.built_in(500, shape["vocab_size"]), pairs)
    dtype, steps, flops = pick_dtype("auto", ranks.device), {}, {}
    for name, config in with_its_llama(shape).items():
        model = models.random_model(config, ranks.device, dtype)
        model.kernels = choose_kernels("auto", Workload(model.config, dtype), ranks).kernels
        add_lora(model)
        trainer = make_trainer(model, ranks, MAX_MICRO_BATCH_TOKENS)
        flops[name] = sum(model.useful_flops(batch.packed) for batch in trainer.prepare(groups).batches)
        steps[name] = our_step(trainer, groups)
        steps[name]()  # the warm-up
    seconds = harness.time_side_by_side(steps, ranks.device, repeats)
    rates = {name: [flops[name] / duration / 1e9 for duration in seconds[name]] for name in steps}
    ratios = [family / llama for family, llama in zip(*rates.values(), strict=True)]
    return {
        "tokens": sum(group.tokens for group in groups),
        "gflops": {name: median(rates[name]) for name in steps},
        "ratio": median(ratios),
        "ratios": ratios,
    }


def count_steps(shape: dict[str, Any]) -> dict[str, Any]:
    """Count what a GPU does in a step of the paper's 16 pairs."""
    groups = workload.typical_slice(workload.built_in(500, shape["vocab_size"]), 16)
    steps = {
        name: counts.count_step(counts.meta_model(models.shape_config(config)), groups)
        for name, config in with_its_llama(shape).items()
    }
    return {
        "launches": {name: step.launches.total() for name, step in steps.items()},
        "gb_outside_base_products": {name: step.outside_base_products / 1e9 for name, step in steps.items()},
    }


def main() -> None:
    device, parser = harness.default_device(), harness.make_parser(__doc__, "runs/benchmarks/families.json")
    add, on_cpu = parser.add_argument, device.type == "cpu"
    add("--models", nargs="+", default=list(MODELS), choices=MODELS)
    add("--shrink", type=int, default=2 if on_cpu else 0, help="time two layers, this many times narrower; 0: all")
    add("--batch-size", type=int, default=4 if on_cpu else 16, help="pairs a step (%(default)s)")
    add("--repeats", type=int, default=7)
    arguments, results = parser.parse_args(), {}
    for name in arguments.models:
        shape = shrunk(MODELS[name], arguments.shrink) if arguments.shrink else MODELS[name]
        timings = time_steps(shape, Ranks(device.type), arguments.batch_size, arguments.repeats)
        results[name] = timings | count_steps(MODELS[name])
        torch.cuda.empty_cache()
    machine = harness.describe_machine(device)
    harness.write_result(arguments.out, machine | {"shrink": arguments.shrink, "models": results})
    paired = ("gflops", "launches", "gb_outside_base_products")
    rows = [[name, row["ratio"], *(n for key in paired for n in row[key].values())] for name, row in results.items()]
    headers = ["model", "of Llama's rate", "GFLOP/s", "Llama's", "GPU launches", "Llama's", "GB moved", "Llama's"]
    print(tabulate(rows, headers, floatfmt=["", ".2f", *[".0f"] * 6]))


if __name__ == "__main__":
    main()
