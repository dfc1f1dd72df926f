"""What work does a GPU do in decoding? Count launches, memory traffic and the ranks' balance, without a GPU.

python -m benchmarks.decode_counts --candidates CANDIDATES
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.counts import DTYPE, META, meta_model
from benchmarks.generation import engine_for
from benchmarks.support import harness, models, workload
from benchmarks.support.counting import Count, counting
from cpl_kernels.decode.reference import SlotTable, tile_queries
from cplcore.decoding.batch import Batch
from cplcore.decoding.generator import LENGTH_ALLOWANCE, Task, expected_tokens
from cplcore.decoding.sampler import UNIFORMS_PER_TOKEN, Sampling, draw
from cplcore.decoding.scheduler import GPU_LIMITS, BatchLimits, Request, SequenceGroup
from cplcore.model.config import DecoderConfig
from cplcore.model.kv_cache import DecoderKVCache
from cplcore.model.lora import adapter_cast_once, inject_lora
from cplcore.preference.records import CandidateSet
from cplcore.prompts.chat import ChatTokenizer
from cplcore.runtime.journal import equal_cost_shards
from cplcore.runtime.text import read_records

_SEQUENCES = 256
SAMPLINGS = {
    "temperature": Sampling(0.7),
    "top-k 50": Sampling(0.7, top_k=50),
    "top-p 0.9": Sampling(0.7, top_p=0.9),
    "both": Sampling(0.7, top_k=50, top_p=0.9),
}


@torch.no_grad()
def count_step(config: DecoderConfig, with_adapter: bool) -> Count:
    """Count one decoding step, which is all that a CUDA graph holds."""
    model = meta_model(config)
    if not with_adapter:
        inject_lora(model, None)
    request = Request(np.arange(9, dtype=np.int32), 4, [1, 2])
    batch = Batch(model, engine_for(model, 0).sampler, 64, _SEQUENCES, len(request.seeds), GPU_LIMITS.steps_per_sync)
    batch.load([SequenceGroup(0, request, batch.allocator, GPU_LIMITS.steps_per_sync)], _SEQUENCES)
    with adapter_cast_once(model):
        for _ in range(2):  # the first also moves RoPE's frequencies to the device
            with counting(weight for weight, _ in model.checkpoint_layout()) as count:
                batch.step(_SEQUENCES)
    return count


def launches(config: DecoderConfig) -> dict[str, float]:
    deeper = replace(config, num_hidden_layers=config.num_hidden_layers + 1)
    counts: dict[str, float] = {}
    for name, with_adapter in (("without_an_adapter", False), ("with_an_adapter", True)):
        total = count_step(config, with_adapter).launches.total()
        per_layer = count_step(deeper, with_adapter).launches.total() - total
        counts |= {f"launches_{name}": total, f"launches_a_layer_{name}": per_layer}
    return counts


def passes_over_logits(vocab_size: int, sampling: Sampling) -> float:
    """Return the bytes that the sampler moves, as a multiple of the logits' size."""
    logits = torch.empty(_SEQUENCES, vocab_size, dtype=DTYPE, device=META)
    uniforms = logits.new_empty(_SEQUENCES, UNIFORMS_PER_TOKEN, dtype=torch.float64)
    with counting([]) as count:
        draw(logits, uniforms, sampling, "triton")
    return count.moved.total() / logits.nbytes


def rows_read(table: SlotTable, group: int) -> int:
    """Count the KV slots read for one key head: each sequence's, and its prompt's once for each tile of sequences."""
    tile = tile_queries(group, table.max_sequences) // group
    prefix = table.prefix_lengths
    return int((prefix * (table.sequence_indices % tile == 0) + table.positions - prefix + 1).sum())


def count_work(requests: list[Request], group: int = 1, batch_limits: BatchLimits = GPU_LIMITS) -> Counter[str]:
    """Run the engine with a model that computes nothing, until each output reaches its limit.

    Count the tokens fed in `prefill` and in decoding `steps`, the KV slots `read`, and how many were `live`.
    """
    shape = models.SHAPES["tiny"] | {"num_hidden_layers": 1, "vocab_size": 2}
    model, counted = models.random_model(shape, harness.CPU, torch.float32), Counter[str]()
    engine = engine_for(model, 2**30)
    engine.limits = batch_limits

    def forward(tokens: torch.Tensor, _: torch.Tensor, __: Any, rows: torch.Tensor | None = None) -> torch.Tensor:
        counted["steps" if rows is None else "prefill"] += len(tokens)
        return torch.zeros(len(tokens) if rows is None else 0, model.config.hidden_size)

    def count_reads(_: DecoderKVCache, table: SlotTable) -> None:
        counted["read"] += rows_read(table, group)

    with patch.object(model, "forward", forward), patch.object(DecoderKVCache, "_step_attend", count_reads):
        for number, outputs in engine.generate(requests):
            shared, steps = len(requests[number].prompt) - 1, len(outputs[0].tokens)
            counted["live"] += shared * steps + len(outputs) * steps * (steps + 1) // 2
    return counted


def measure_work(tasks: list[Task], lengths: list[int], group: int, ranks: int) -> dict[str, float]:
    """Count the work of outputs with these `lengths`. The ranks are balanced without knowing them."""
    numbers = list(range(len(tasks)))
    forced = [task.request._replace(limit=length) for task, length in zip(tasks, lengths, strict=True)]

    def slowest(shards: list[list[int]]) -> float:
        counts = [count_work([forced[number] for number in shard]) for shard in shards]
        tokens = [count["prefill"] + count["steps"] for count in counts]
        return max(tokens) * ranks / sum(tokens)

    total = count_work(forced, group)
    return {
        "cache_reads_over_live_rows": total["read"] / total["live"],
        "slowest_rank_over_mean": slowest(equal_cost_shards(numbers, expected_tokens(tasks, numbers), ranks)),
        "slowest_rank_if_taken_in_turn": slowest([numbers[rank::ranks] for rank in range(ranks)]),
    }


def read_tasks(candidates: Path, tokenizer: ChatTokenizer, seeds: list[int | None]) -> tuple[list[Task], list[int]]:
    """Return the prompts as tasks, in the order of `cpl sample`, and the lengths of their references."""
    tasks, lengths = [], []
    for row in read_records(candidates, CandidateSet):
        (source,), (reference,) = tokenizer.encode_texts([row.src]), tokenizer.encode_answers([row.ref])
        for text in row.prompts.values():
            request = Request(tokenizer.encode_prompts([text])[0], 3 * len(source) + LENGTH_ALLOWANCE, seeds)
            tasks.append(Task(text, request, len(source)))
            lengths.append(len(reference))
    return tasks, lengths


def main() -> None:
    parser = harness.make_parser(__doc__, "runs/benchmarks/decode-counts.json")
    add = parser.add_argument
    add("--model", default="Qwen3-8B", choices=models.SHAPES)
    add("--candidates", type=Path, help="a candidates file, for its prompts and references (default: launches alone)")
    add("--tokenizer", default="Qwen/Qwen3-8B", help="the checkpoint whose tokenizer reads --candidates")
    add("--samples", type=int, nargs="+", default=[2, 8, 0], help="samples a prompt in each count; 0 is greedy")
    add("--ranks", type=int, default=8)
    arguments = parser.parse_args()
    config = models.shape_config(models.SHAPES[arguments.model])
    passes = {name: passes_over_logits(config.vocab_size, sampling) for name, sampling in SAMPLINGS.items()}
    results = {"step": launches(config), "passes over the logits": passes}
    if arguments.candidates:
        tokenizer = workload.load_tokenizer(arguments.tokenizer)
        for samples in arguments.samples:
            tasks, lengths = read_tasks(arguments.candidates, tokenizer, [*range(samples)] or [None])
            group = config.num_attention_heads // config.num_key_value_heads
            name = f"{samples} samples" if samples else "greedy"
            results[name] = measure_work(tasks, lengths, group, arguments.ranks)
    about = {"versions": harness.describe_machine(META)["versions"], "model": arguments.model}
    harness.write_result(arguments.out, about | results)
    for part, counts in results.items():
        print(*(f"{part}, {name}: {value:.4g}" for name, value in counts.items()), sep="\n")


if __name__ == "__main__":
    main()
