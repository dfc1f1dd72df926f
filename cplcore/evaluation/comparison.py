"""Two outputs for the same sentences: which to keep, and how far apart they are."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from cplcore.corpus.corpus import Sentence

_T = TypeVar("_T")


def defect(text: str, src: str | None, ref: str | None) -> str | None:
    """Why an output is no translation at all, if it is none."""
    if not text.strip():
        return "empty"
    if src is not None and text.strip() == src.strip() != (ref or "").strip():
        return "copied"
    return None


def prefers_second(first: ArrayLike, second: ArrayLike) -> list[bool]:
    """By score, where higher is better. A tie goes to the first."""
    return np.greater(second, first).tolist()


def chosen(first: Sequence[_T], second: Sequence[_T], choices: Sequence[bool]) -> list[_T]:
    return [b if choice else a for a, b, choice in zip(first, second, choices, strict=True)]


def rerank(sentences: Sequence[Sentence], texts: Sequence[Sequence[str]], scores: Sequence[ArrayLike]) -> list[bool]:
    """As `prefers_second`, but an empty output or a copy of the source, which models can rate highly, loses."""
    choices = prefers_second(*scores)
    for number, sentence in enumerate(sentences):
        first_is_bad, second_is_bad = (bool(defect(own[number], sentence.src, None)) for own in texts)
        if first_is_bad != second_is_bad:
            choices[number] = first_is_bad
    return choices


def five_bins(gains: ArrayLike) -> dict[str, int]:
    """The paper's Figure 3. A gain is in points of the metric; NaN is in no bin."""
    gain = np.asarray(gains, np.float64).round(9)
    members = {
        "clearly better": gain >= 1,
        "better": (gain >= 0.5) & (gain < 1),
        "on par": np.abs(gain) < 0.5,
        "worse": (gain <= -0.5) & (gain > -1),
        "clearly worse": gain <= -1,
    }
    return {name: int(inside.sum()) for name, inside in members.items()}
