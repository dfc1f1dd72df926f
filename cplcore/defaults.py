"""Defaults that follow the model, the metric and the data. docs/defaults.md gives the same rule in words.

The paper's values are for a decoder-only model, COMET and a corpus of its size. They hold there, and wherever a preset
is named. Each function here returns what differs elsewhere.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from cplcore.runtime.errors import flag

# From this many sentences on, data counts as the paper's. Its ablations keep pairs for only a part of its 5,600.
SFT_SENTENCES, PREFERENCE_SENTENCES = 10_000, 1_000
PAPER_SPLIT = {"sft": 20_000, "preference": 150, "test": 150}  # sentences, documents and documents
DOCUMENT_SENTENCES = 38  # in the paper's corpus, on average
_PAPER_RATE, _STEPS_AN_EPOCH = 5e-5, 100
ENCODER_DECODER_WINDOW = {"source_before": 1}  # such a model has yet to learn where a context ends


def paper_batch_size(on_pairs: bool) -> int:
    return 128 if on_pairs else 256


def training_defaults(
    on_pairs: bool, sentences: int, examples: int, is_decoder: bool, width: int, with_lora: bool
) -> dict[str, Any]:
    """A batch that gives an epoch enough steps, and for LoRA a rate that rises as the model narrows."""
    if is_decoder and sentences >= (PREFERENCE_SENTENCES if on_pairs else SFT_SENTENCES):
        return {}
    batch_size, smallest = paper_batch_size(on_pairs), 16 if on_pairs else 8
    while batch_size > smallest and examples < _STEPS_AN_EPOCH * batch_size:
        batch_size //= 2
    rate = (0.05 if on_pairs else 0.5) / width if with_lora else 0
    return {"batch_size": batch_size, "lr": max(_PAPER_RATE, float(f"{rate:.0e}"))}


def filter_defaults(is_comet: bool, is_ours: bool, sentences: int, has_reference: bool) -> dict[str, Any]:
    """The paper's floor and margins are on COMET's scale, and a small corpus cannot spare its short sentences."""
    filters: dict[str, Any] = {} if is_comet and sentences >= PREFERENCE_SENTENCES else {"min_words": 1}
    if not is_comet:
        filters["min_score"] = -math.inf
    if not is_comet or has_reference:  # which wins by any margin, where it is scored against itself
        filters["max_margin"] = math.inf
    if not is_ours:  # a user's metric may have any scale, so only ties go
        filters["min_margin"] = 1e-8
    return filters


def split_sizes(lengths: Sequence[int], given: Mapping[str, int], has_documents: bool) -> dict[str, int]:
    """The `given` sizes, and for the others the paper's, or its proportions where the corpus is too small for those.

    `lengths` are the documents' sentences. Without documents, each sentence is one.
    """
    ends, free = [0, *accumulate(lengths)], [name for name in ("preference", "test") if name not in given]
    sizes = PAPER_SPLIT | {name: PAPER_SPLIT[name] * (1 if has_documents else DOCUMENT_SENTENCES) for name in free}
    sizes |= given
    left = len(lengths) - sum(size for name, size in given.items() if name != "sft")
    for_sft = bisect_left(ends, sizes["sft"])
    if for_sft + sum(sizes[name] for name in free) <= left:
        return sizes
    if "sft" not in given:
        held_out = len(free) * PAPER_SPLIT["test"] * DOCUMENT_SENTENCES
        for_sft = min(for_sft, round(left * sizes["sft"] / (sizes["sft"] + held_out)), left - len(free))
    sizes |= {name: max(1, min(sizes[name], (left - for_sft) // len(free))) for name in free}
    if "sft" not in given:
        sizes["sft"] = max(1, min(sizes["sft"], ends[max(0, left - sum(sizes[name] for name in free))]))
    return sizes


def as_flags(values: Mapping[str, Any]) -> str:
    """For the line in which a command says what it chose."""
    return ", ".join(f"no {flag(name)}" if math.isinf(own) else f"{flag(name)} {own:g}" for name, own in values.items())


SPLIT_OPTIONS = {
    "sft": "sft_sentences",
    "preference": "preference_docs",
    "test": "test_docs",
    "validation": "validation_docs",
}
