"""How fast are encoder-decoders? Time a CPL step beside transformers + peft, and sampling beside `generate`.

python -m benchmarks.encoder_decoder
"""

import argparse
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks import generation
from benchmarks.support import harness, steps, workload
from cplcore.model.backends import Workload, choose_kernels
from cplcore.model.checkpoint import Checkpoint
from cplcore.model.model import open_checkpoint
from cplcore.model.network import Network
from cplcore.model.packing import Completion, packed_tokens
from cplcore.runtime.devices import pick_dtype
from cplcore.runtime.ranks import Ranks
from cplcore.seq2seq.prompts import split_prompt
from cplcore.settings import PromptSettings
from cplcore.training.examples import Group, count_examples

SAMPLES = 8
# T5s with random weights, which need no download. transformers' default sizes are those of t5-small.
SHAPES: dict[str, dict[str, Any]] = {
    "random-t5-small": {},
    "tiny": {"vocab_size": 200, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2},
}

Run = Callable[[], object]


def load_pairs(checkpoint: Checkpoint, pairs: Path | None) -> list[Group]:
    if pairs:
        prompter = checkpoint.prompter(PromptSettings.checked({}), checkpoint.tokenizer(False))
        return workload.tokenize_pairs(pairs, prompter)
    groups = []
    for group in workload.built_in(500, checkpoint.config.vocab_size):
        # An encoder-decoder's prompt is minus the source's length, the source, and the decoder's first token.
        framed = [Completion(np.array([-len(p), *p, 0], np.int32), answer) for p, answer in group.completions]
        groups.append(replace(group, completions=framed, tokens=packed_tokens(framed)))
    return groups


def _padded(rows: list[Any], padding: int, device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(row).long() for row in rows], True, padding).to(device)


def _sources(completions: list[Completion], device: torch.device) -> dict[str, Tensor]:
    ids = _padded([split_prompt(prompt)[0] for prompt, _ in completions], -1, device)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


def pairwise_step(peer: Any, groups: list[Group], batch_size: int) -> steps.StepFunction:
    """Return transformers' training step, in which each answer is a padded row with its source."""

    def collate(pairs: list[steps.CompletionPair]) -> tuple[dict[str, Tensor], Tensor]:
        sides = [pair[side] for side in (0, 1) for pair in pairs]
        return _sources(sides, peer.device), _padded([answer for _, answer in sides], -100, peer.device)

    def loss(batch: tuple[dict[str, Tensor], Tensor]) -> Tensor:
        sources, targets = batch
        starts = peer.prepare_decoder_input_ids_from_labels(targets)
        return steps.cpo_loss(peer(**sources, decoder_input_ids=starts, use_cache=False).logits, targets)

    return steps.accumulating_step(peer, groups, batch_size, collate, loss)


def sample_with_transformers(peer: Any, work: list[Completion], batch_size: int) -> None:
    """Sample in padded batches. Each lasts as long as its longest output."""
    options = generation.sampling_options(SAMPLES)
    for start in range(0, len(work), batch_size):
        batch = work[start : start + batch_size]
        longest = max(len(answer) for _, answer in batch)
        if peer.generate(**_sources(batch, peer.device), max_new_tokens=longest, **options).shape[1] != 1 + longest:
            raise SystemExit("transformers stopped early")


def compare(ours: Run, peer_at: Callable[[int], Run], arguments: argparse.Namespace) -> dict[str, Any]:
    """Time our run beside the peer's, which takes its fastest batch size."""
    device, sizes = harness.default_device(), arguments.peer_batch_sizes
    ours()  # the warm-ups
    peer_at(sizes[0])()
    search = harness.search_batch_size(lambda size: harness.seconds(peer_at(size), device), sizes)
    runs = {"ours": ours, "transformers": peer_at(search["batch_size"])}
    seconds = harness.time_side_by_side(runs, device, arguments.repeats)
    return search | {"seconds": seconds, "ours_is_faster_by": harness.speedup(seconds, "ours", over="transformers")}


def time_sampling(model: Network, peer: Any, groups: list[Group], arguments: argparse.Namespace) -> dict[str, Any]:
    # A sentence's shorter prompt is that of the sent condition.
    by_length = (sorted(group.completions, key=lambda completion: len(completion.prompt)) for group in groups)
    both = [(ordered[0], ordered[-1]) for ordered in by_length if len(ordered[0].prompt) < len(ordered[-1].prompt)]
    sent, ctx = zip(*generation.evenly_spaced(both, arguments.sentences), strict=True)

    def time_prompts(prompts: Iterable[Completion]) -> dict[str, Any]:
        work = sorted(prompts, key=lambda completion: len(completion.answer))  # to spare transformers padding
        ours = partial(generation.with_ours, model, work, SAMPLES)
        return compare(ours, lambda size: partial(sample_with_transformers, peer, work, size), arguments)

    return {f"{SAMPLES} samples, sent": time_prompts(sent), f"{SAMPLES} samples, ctx": time_prompts(ctx)}


def time_training(model: Network, peer: Any, groups: list[Group], arguments: argparse.Namespace) -> dict[str, Any]:
    steps.add_lora(model)
    peer_at = partial(pairwise_step, steps.add_peft_lora(peer, "SEQ_2_SEQ_LM"), groups)
    ours = steps.our_step(steps.make_trainer(model, Ranks(model.head.device.type), None), groups)
    losses = {"ours": ours(), "transformers": peer_at(1)()}
    if abs(losses["ours"] / losses["transformers"] - 1) > (1e-4 if peer.dtype == torch.float32 else 0.05):
        raise SystemExit(f"the two steps have different losses: {losses}")
    return compare(ours, peer_at, arguments) | {"pairs": count_examples(groups), "loss": losses}


def measure(name: str, arguments: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    from transformers import AutoModelForSeq2SeqLM

    checkpoint, dtype = open_checkpoint(name), pick_dtype("auto", device)
    model, groups = checkpoint.new_network(device, dtype), load_pairs(checkpoint, arguments.pairs)
    model.kernels = choose_kernels("auto", Workload(checkpoint.config, dtype), Ranks(device.type)).kernels
    peer = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=dtype, dropout_rate=0.0).to(device)
    peer.generation_config.eos_token_id = None
    results = time_sampling(model, peer, groups, arguments)  # first, while neither model has an adapter
    results["CPL step"] = time_training(model, peer, workload.typical_slice(groups, arguments.batch_size), arguments)
    return results


def main() -> None:
    device, parser = harness.default_device(), harness.make_parser(__doc__, "runs/benchmarks/encoder-decoder.json")
    add = parser.add_argument
    add("--model", default="google-t5/t5-small", help=f"a T5, or one of {', '.join(SHAPES)}")
    add("--pairs", type=Path, help=workload.PAIRS_HELP)
    add("--batch-size", type=int, default=16, help="pairs in the step")
    add("--sentences", type=int, default=128 if device.type == "cuda" else 16, help="to sample for")
    add("--peer-batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    add("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        if arguments.model in SHAPES:
            from transformers import T5Config, T5ForConditionalGeneration

            config = T5Config(decoder_start_token_id=0, **SHAPES[arguments.model])
            T5ForConditionalGeneration(config).save_pretrained(folder)
        results = measure(folder if arguments.model in SHAPES else arguments.model, arguments, device)
    pairs_file = arguments.pairs and arguments.pairs.name
    about = {"model": arguments.model, "pairs": pairs_file, "sentences": arguments.sentences}
    harness.write_result(arguments.out, harness.describe_machine(device, ["transformers", "peft"]) | about | results)
    rows = [
        [name, *map(median, row["seconds"].values()), row["batch_size"], row["ours_is_faster_by"]]
        for name, row in results.items()
    ]
    print(tabulate(rows, ["", "ours, s", "transformers, s", "its batch size", "ours is faster by"], floatfmt=".3g"))


if __name__ == "__main__":
    main()
