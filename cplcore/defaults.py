"""Defaults that follow the model, the metric and the data. docs/defaults.md gives the same rules in words.

The paper's values are for a decoder-only model, COMET and a corpus of its size. They hold there, and wherever a preset
is named. The functions here return what suits other cases.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from cplcore.runtime.errors import flag

# From this many sentences on, data counts as the paper's size. Its ablations keep pairs for only a part of its 5,600.
SFT_SENTENCES, PREFERENCE_SENTENCES = 10_000, 1_000


def as_flags(values: Mapping[str, Any]) -> str:
    """Spell out chosen defaults, for the line in which a command reports them."""
    flags = (f"no {flag(name)}" if math.isinf(value) else f"{flag(name)} {value:g}" for name, value in values.items())
    return ", ".join(flags)


# ---- Training ----

ENCODER_DECODER_WINDOW = {"source_before": 1}  # such a model has yet to learn where a context ends
GRPO_BATCH_SIZE = 16  # sentences
_PAPER_LR, _MIN_STEPS_PER_EPOCH = 5e-5, 100


def paper_batch_size(on_pairs: bool) -> int:
    return 128 if on_pairs else 256


def training_defaults(
    on_pairs: bool, sentences: int, examples: int, is_decoder: bool, width: int, with_lora: bool
) -> dict[str, Any]:
    """Return a batch size that gives an epoch enough steps, and for LoRA a rate that rises as the model narrows."""
    if is_decoder and sentences >= (PREFERENCE_SENTENCES if on_pairs else SFT_SENTENCES):
        return {}
    batch_size, smallest = paper_batch_size(on_pairs), 16 if on_pairs else 8
    while batch_size > smallest and examples < _MIN_STEPS_PER_EPOCH * batch_size:
        batch_size //= 2
    lr = (0.05 if on_pairs else 0.5) / width if with_lora else 0
    return {"batch_size": batch_size, "lr": max(_PAPER_LR, float(f"{lr:.0e}"))}  # rounded to one digit


# ---- Selecting pairs ----


def filter_defaults(is_comet: bool, is_built_in: bool, sentences: int, has_reference: bool) -> dict[str, Any]:
    """Return the filters that must differ from the paper's, whose score floor and margins are on COMET's scale."""
    filters: dict[str, Any] = {}
    if not is_comet or sentences < PREFERENCE_SENTENCES:  # a small corpus cannot spare its short sentences
        filters["min_words"] = 1
    if not is_comet:
        filters["min_score"] = -math.inf
    if not is_comet or has_reference:  # as a candidate, the reference is scored against itself and wins by any margin
        filters["max_margin"] = math.inf
    if not is_built_in:  # a user's metric may have any scale, so only ties are dropped
        filters["min_margin"] = 1e-8
    return filters


# ---- Splitting a corpus ----

PAPER_SPLIT = {"sft": 20_000, "preference": 150, "test": 150}  # sentences, documents and documents
DOCUMENT_SENTENCES = 38  # in the paper's corpus, on average
SPLIT_OPTIONS = {
    "sft": "sft_sentences",
    "preference": "preference_docs",
    "test": "test_docs",
    "validation": "validation_docs",
}


def split_sizes(lengths: Sequence[int], given: Mapping[str, int], has_documents: bool) -> dict[str, int]:
    """Return the `given` sizes, and for the other splits the paper's, or its proportions if the corpus is too small.

    `lengths` has each document's number of sentences. Without documents, each sentence counts as one.
    """
    ends, unset = [0, *accumulate(lengths)], [name for name in ("preference", "test") if name not in given]
    sizes = PAPER_SPLIT | {name: PAPER_SPLIT[name] * (1 if has_documents else DOCUMENT_SENTENCES) for name in unset}
    sizes |= given
    available = len(lengths) - sum(size for name, size in given.items() if name != "sft")  # documents
    sft_docs = bisect_left(ends, sizes["sft"])
    if sft_docs + sum(sizes[name] for name in unset) <= available:
        return sizes
    if "sft" not in given:
        held_out = len(unset) * PAPER_SPLIT["test"] * DOCUMENT_SENTENCES
        sft_docs = min(sft_docs, round(available * sizes["sft"] / (sizes["sft"] + held_out)), available - len(unset))
    sizes |= {name: max(1, min(sizes[name], (available - sft_docs) // len(unset))) for name in unset}
    if "sft" not in given:
        sizes["sft"] = max(1, min(sizes["sft"], ends[max(0, available - sum(sizes[name] for name in unset))]))
    return sizes
