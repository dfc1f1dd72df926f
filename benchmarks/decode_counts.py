"""Count a decode step's launches, its reads of the cache and the logits, and the ranks' balance. Needs no GPU."""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import harness, models
from benchmarks.counting import Count, counting
from benchmarks.counts import DTYPE, META, meta_model
from benchmarks.generation import engine_for
from cpl_kernels.decode.reference import SlotTable, tile_queries
from cplcore.decoding.batch import Batch
from cplcore.decoding.cache import KeyValueCache
from cplcore.decoding.engine import GPU_PACE, Pace
from cplcore.decoding.outputs import Lanes, Request
from cplcore.decoding.sampler import UNIFORMS_PER_TOKEN, Sampling, draw
from cplcore.decoding.tasks import LENGTH_ALLOWANCE, Task, expected_rows
from cplcore.model.config import DecoderConfig
from cplcore.model.hub import SMALL_FILES, local_folder
from cplcore.model.kv_cache import DecoderKVCache
from cplcore.model.lora import adapter_cast_once, inject_lora
from cplcore.preference.records import CandidateSet
from cplcore.prompts.chat import ChatTokenizer
from cplcore.runtime.journal import equal_stretches
from cplcore.runtime.text import read_records

_LANES = 256
SAMPLINGS = {
    "temperature": Sampling(0.7),
    "top-k 50": Sampling(0.7, top_k=50),
    "top-p 0.9": Sampling(0.7, top_p=0.9),
    "both": Sampling(0.7, top_k=50, top_p=0.9),
}


@torch.no_grad()
def count_step(config: DecoderConfig, with_adapter: bool) -> Count:
    """All that a graph would hold."""
    model = meta_model(config)
    if not with_adapter:
        inject_lora(model, None)
    cache, request = KeyValueCache(model, 64), Request(np.arange(9, dtype=np.int32), 4, [1, 2])
    batch = Batch(model, engine_for(model, 0).sampler, cache, _LANES, len(request.seeds), GPU_PACE.burst)
    batch.load([Lanes(0, request, cache, GPU_PACE.burst)], _LANES)
    with adapter_cast_once(model):
        for _ in range(2):  # the first also moves RoPE's frequencies to the device
            with counting(weight for weight, _ in model.checkpoint_layout()) as count:
                batch.step(_LANES)
    return count


def launches(config: DecoderConfig) -> dict[str, float]:
    deeper = replace(config, num_hidden_layers=config.num_hidden_layers + 1)
    figures: dict[str, float] = {}
    for name, with_adapter in (("without_an_adapter", False), ("with_an_adapter", True)):
        total, longer = (count_step(own, with_adapter).launches.total() for own in (config, deeper))
        figures |= {f"launches_{name}": total, f"launches_a_layer_{name}": longer - total}
    return figures


def passes_over_logits(vocabulary: int, sampling: Sampling) -> float:
    """All the bytes that a draw moves, over those of its logits."""
    logits = torch.empty(_LANES, vocabulary, dtype=DTYPE, device=META)
    uniforms = logits.new_empty(_LANES, UNIFORMS_PER_TOKEN, dtype=torch.float64)
    with counting([]) as count:
        draw(logits, uniforms, sampling, "triton")
    return count.moved.total() / logits.nbytes


def rows_read(listing: SlotTable, group: int) -> int:
    """By the kernel, for one key head: each tile of lanes reads the shared rows and its own."""
    tile = tile_queries(group, listing.max_sequences) // group
    prefix = listing.prefix_lengths
    return int((prefix * (listing.sequence_indices % tile == 0) + listing.positions - prefix + 1).sum())


def count_work(requests: list[Request], group: int = 1, pace: Pace = GPU_PACE) -> Counter[str]:
    """The engine's own passes, with nothing computed in them. Each output runs to its limit."""
    shape = models.SHAPES["tiny"] | {"num_hidden_layers": 1, "vocab_size": 2}
    model, counted = models.random_model(shape, torch.device("cpu"), torch.float32), Counter[str]()
    engine = engine_for(model, 2**30)
    engine.pace = pace

    def forward(tokens: torch.Tensor, _: torch.Tensor, __: Any, rows: torch.Tensor | None = None) -> torch.Tensor:
        counted["steps" if rows is None else "prefill"] += len(tokens)
        return torch.zeros(len(tokens) if rows is None else 0, model.config.hidden_size)

    def extending(_: DecoderKVCache, listing: SlotTable) -> None:
        counted["read"] += rows_read(listing, group)

    with patch.object(model, "forward", forward), patch.object(DecoderKVCache, "_extending", extending):
        for number, outputs in engine.generate(requests):
            shared, steps = len(requests[number].prompt) - 1, len(outputs[0].tokens)
            counted["live"] += shared * steps + len(outputs) * steps * (steps + 1) // 2
    return counted


def measure_work(tasks: list[Task], lengths: list[int], group: int, ranks: int) -> dict[str, float]:
    """The ranks are balanced without knowing the outputs' `lengths`."""
    numbers = list(range(len(tasks)))
    forced = [task.request._replace(limit=length) for task, length in zip(tasks, lengths, strict=True)]

    def slowest(shares: list[list[int]]) -> float:
        counts = [count_work([forced[number] for number in share]) for share in shares]
        rows = [own["prefill"] + own["steps"] for own in counts]
        return max(rows) * ranks / sum(rows)

    whole = count_work(forced, group)
    return {
        "cache_reads_over_live_rows": whole["read"] / whole["live"],
        "slowest_rank_over_mean": slowest(equal_stretches(numbers, expected_rows(tasks, numbers), ranks)),
        "slowest_rank_if_taken_in_turn": slowest([numbers[rank::ranks] for rank in range(ranks)]),
    }


def read_tasks(candidates: Path, tokenizer: ChatTokenizer, seeds: list[int | None]) -> tuple[list[Task], list[int]]:
    """In the order of `cpl sample`, and the lengths of their references."""
    tasks, lengths = [], []
    for row in read_records(candidates, CandidateSet):
        (source,), (reference,) = tokenizer.encode_texts([row.src]), tokenizer.encode_answers([row.ref])
        for text in row.prompts.values():
            request = Request(tokenizer.encode_prompts([text])[0], 3 * len(source) + LENGTH_ALLOWANCE, seeds)
            tasks.append(Task(text, request, len(source)))
            lengths.append(len(reference))
    return tasks, lengths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="Qwen3-8B", choices=models.SHAPES)
    add("--candidates", type=Path, help="a candidates file, for its prompts and references (default: launches alone)")
    add("--tokenizer", default="Qwen/Qwen3-8B", help="the checkpoint whose tokenizer reads --candidates")
    add("--samples", type=int, nargs="+", default=[2, 8, 0], help="samples a prompt in each count; 0 is greedy")
    add("--ranks", type=int, default=8)
    add("--out", type=Path, default="runs/benchmarks/decode-counts.json")
    arguments = parser.parse_args()
    config = models.shape_config(models.SHAPES[arguments.model])
    passes = {name: passes_over_logits(config.vocab_size, sampling) for name, sampling in SAMPLINGS.items()}
    results = {"step": launches(config), "passes over the logits": passes}
    if arguments.candidates:
        tokenizer = ChatTokenizer(local_folder(arguments.tokenizer, SMALL_FILES))
        for samples in arguments.samples:
            tasks, lengths = read_tasks(arguments.candidates, tokenizer, [*range(samples)] or [None])
            group = config.num_attention_heads // config.num_key_value_heads
            name = f"{samples} samples" if samples else "greedy"
            results[name] = measure_work(tasks, lengths, group, arguments.ranks)
    about = {"versions": harness.describe_machine(META)["versions"], "model": arguments.model}
    harness.write_json(arguments.out, about | results)
    print(*(f"{part}, {name}: {value:.4g}" for part, own in results.items() for name, value in own.items()), sep="\n")


if __name__ == "__main__":
    main()
