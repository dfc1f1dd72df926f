"""Two outputs for the same sentences: which to keep, and how far apart they are."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from cplcore.corpus.corpus import Sentence


def defect(text: str, src: str, ref: str | None) -> str | None:
    """Why an output is no translation at all, if it is none."""
    if not text.strip():
        return "empty"
    if text.strip() == src.strip() != (ref or "").strip():
        return "copied"
    return None


def rerank(sentences: Sequence[Sentence], texts: Sequence[Sequence[str]], scores: Sequence[ArrayLike]) -> list[bool]:
    """Where the second scores higher. But an empty output or a copy of the source, which can score highly, loses."""
    choices = np.greater(scores[1], scores[0]).tolist()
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
