"""What work does a GPU do in a training step? Count its launches, bytes and attention scores, without a GPU.

python -m benchmarks.counts
"""

from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

from benchmarks.support import harness, models, workload
from benchmarks.support.counting import Count, counting
from benchmarks.support.steps import LORA, make_trainer
from cpl_kernels._common.backends import Kernels
from cpl_kernels.attention import Tree
from cplcore.model.config import DecoderConfig
from cplcore.model.costs import MAX_MICRO_BATCH_TOKENS, footprint
from cplcore.model.decoder import Decoder
from cplcore.model.lora import adapter_parameters, inject_lora
from cplcore.model.packing import Completion
from cplcore.runtime.ranks import Ranks
from cplcore.training.examples import Example, Group

META, DTYPE = torch.device("meta"), torch.bfloat16
PASS_TOKENS = 2048  # at which the memory is counted


def meta_model(config: DecoderConfig, quantized: bool = False) -> Decoder:
    model = Decoder.empty(config, DTYPE, quantized)
    inject_lora(model, LORA)
    model.kernels = Kernels.all_on("triton")
    return model


def count_step(model: Decoder, groups: list[Group]) -> Count:
    """Count the second step, from packing to the update: the first also allocates the optimizer's state.

    A meta tensor has no values, so this also shows that the host reads none in a step.
    """
    trainer = make_trainer(model, Ranks("meta"), MAX_MICRO_BATCH_TOKENS)
    for _ in range(2):
        with counting(weight for weight, _ in model.checkpoint_layout()) as count:
            trainer.launch(trainer.prepare(groups), lr=0.0)
    return count


def query_tile_scores(tree: Tree, group: int, queries: int, keys: int) -> list[int]:
    """Count the scores that each Triton program of one key head computes, by the bounds of its loop over keys."""
    rows = len(tree.tokens)
    tiles = [(q // group, min((q + queries - 1) // group, rows - 1)) for q in range(0, rows * group, queries)]
    return [-(-(int(tree.positions[first]) + last - first + 1) // keys) * queries * keys for first, last in tiles]


def key_tile_scores(tree: Tree, group: int, queries: int, keys: int) -> list[int]:
    """Count the same for the key gradient, which loops over queries. A program that finds no keys gives 0."""
    from cpl_kernels.attention.triton_kernels import Spans

    rows, (span, later, slots) = len(tree.tokens), Spans.from_positions(tree.positions)
    ends = tree.ends.minimum((torch.arange(rows) // span + 2) * span)
    reaches = [int(ends[first : first + keys].max()) - first for first in range(0, rows, keys)]
    for first in range(2 * span, (later + 2) * span, span):
        ancestors = tree.path_rows[tree.path_starts[first] :][: min(slots, int(tree.positions[first]))]
        distant_ends = tree.ends[ancestors[ancestors < first - span]].clamp(max=first + span).tolist()
        reaches += [max(distant_ends[slot : slot + keys], default=first) - first for slot in range(0, slots, keys)]
    return [-(-group * reach // queries) * queries * keys for reach in reaches]


def scores_by_program(tree: Tree, config: DecoderConfig) -> dict[str, list[list[int]]]:
    """Count the scores of each attention kernel's programs, at each of the tile sizes that a GPU may choose."""
    from cpl_kernels.attention import triton_kernels as attention

    group = config.num_attention_heads // config.num_key_value_heads
    kernels = {
        attention.attention_kernel: query_tile_scores,
        attention.query_gradient_kernel: query_tile_scores,
        attention.key_gradient_kernel: key_tile_scores,
    }
    return {
        kernel.fn.__name__.removesuffix("_kernel"): [
            scores(tree, group, tiles["QUERIES"], tiles["KEYS"])
            for tiles in attention.tile_choices(kernel, config.head_dim, DTYPE)
        ]
        for kernel, scores in kernels.items()
    }


def measure(config: DecoderConfig, groups: list[Group]) -> dict[str, Any]:
    step = count_step(meta_model(config), groups)
    deeper_step = count_step(meta_model(replace(config, num_hidden_layers=config.num_hidden_layers + 1)), groups)
    tree = workload.packed_tree(groups)
    visible = config.num_attention_heads // config.num_key_value_heads * int((tree.positions + 1).sum())
    scores = scores_by_program(tree, config)
    ratios = {kernel: [sum(programs) / visible for programs in choices] for kernel, choices in scores.items()}
    return {
        "packed_tokens": len(tree.tokens),
        "launches": step.launches.total(),
        "launches_a_layer": deeper_step.launches.total() - step.launches.total(),
        "gb_outside_base_products": step.outside_base_products / 1e9,
        "gb_kept_for_backward": sum(step.kept.values()) / 1e9,
        "gb_allocated_at_peak": step.peak / 1e9,
        "most_scores_over_visible": max(map(max, ratios.values())),
        "key_gradient_most_work_over_mean": max(max(work) / fmean(work) for work in scores["key_gradient"]),
        "scores_over_visible": ratios,
        "by_cause": {cause: {"launches": step.launches[cause], "gb": n / 1e9} for cause, n in step.moved.most_common()},
    }


def measure_memory(config: DecoderConfig, groups: list[Group], quantized: bool) -> dict[str, float]:
    """Count all the traffic of a step, and the tensors that a rank holds at the peak of one checkpointed pass."""
    model = meta_model(config, quantized)
    moved = count_step(model, groups).moved.total()
    model.activation_checkpointing = True
    moved_with_checkpointing = count_step(model, groups).moved.total()
    # One prompt and two answers, so that nearly every token goes through the head.
    answers = [Completion(np.zeros(2, np.int32), np.full(PASS_TOKENS // 2, token, np.int32)) for token in (1, 2)]
    step = count_step(model, [Group("", answers, [Example("sent", (0, 1), 0.1)], PASS_TOKENS)])
    weights = sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))
    state = 3 * sum(weight.nbytes for weight in adapter_parameters(model))  # gradients, and AdamW's two moments
    sizes = {
        "gb_moved": moved,
        "gb_moved_with_checkpointing": moved_with_checkpointing,
        "gb_of_weights": weights,
        "gb_held_at_peak": weights + state + step.peak,
        "gb_planned": footprint(model, DTYPE, torch.device("cuda"), 1).at(PASS_TOKENS),
    }
    return {name: size / 1e9 for name, size in sizes.items()}


def main() -> None:
    parser = harness.make_parser(__doc__, "runs/benchmarks/counts.json")
    parser.add_argument("--model", default="Qwen3-8B", choices=models.SHAPES)
    workload.add_arguments(parser)
    arguments = parser.parse_args()
    config = models.shape_config(models.SHAPES[arguments.model])
    groups = workload.typical_slice(workload.from_arguments(arguments, config.vocab_size), arguments.batch_size)
    result = measure(config, groups)
    memory = {name: measure_memory(config, groups, name == "nf4") for name in ("bfloat16", "nf4")}
    about = {"model": arguments.model, "pairs_file": arguments.pairs and arguments.pairs.name}
    harness.write_result(
        arguments.out, {"versions": harness.describe_machine(META)["versions"]} | about | result | memory
    )
    rows = [[cause, *totals.values()] for cause, totals in result.pop("by_cause").items()]
    print(tabulate(rows, ["cause", "launches", "GB moved"], floatfmt=".1f"), end="\n\n")
    print(tabulate([{"weights": name} | row for name, row in memory.items()], "keys", floatfmt=".1f"), end="\n\n")
    print(*(f"{name}: {value:.4g}" for name, value in result.items() if not isinstance(value, dict)), sep="\n")


if __name__ == "__main__":
    main()
