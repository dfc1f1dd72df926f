"""What a score can hide: outputs that are empty, copy the source, have the wrong length or another Unicode form."""

import math
import unicodedata
from collections import Counter
from collections.abc import Sequence

import regex

from cplcore.corpus.corpus import Sentence


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def translation_fault(text: str, src: str, ref: str | None) -> str | None:
    """Return "empty" or "copied" for an output that is no translation at all, and otherwise None."""
    if not text.strip():
        return "empty"
    if _nfc(text).strip() == _nfc(src).strip() != _nfc(ref or "").strip():
        return "copied"
    return None


def count_faults(
    texts: Sequence[str], sources: Sequence[str], references: Sequence[str | None], has_sources: bool
) -> Counter[str | None]:
    """Count the outputs by their fault, and the sound ones under None. Outputs for a blank source are left out."""
    rows = zip(texts, sources, references, strict=True)
    return Counter(translation_fault(text, src, ref) for text, src, ref in rows if src.strip() or not has_sources)


def differs_in_unicode_form(text: str, ref: str) -> bool:
    """Return whether the text has a letter of the reference in other code points, such as é as e and an accent."""
    if any(unicodedata.is_normalized(form, text + " " + ref) for form in ("NFC", "NFD")):
        return False
    letters, ref_letters = set(regex.findall(r"\X", text)), set(regex.findall(r"\X", ref))
    return not set(map(_nfc, letters - ref_letters)).isdisjoint(map(_nfc, ref_letters))


def _length(text: str | None) -> int:
    """Count the characters except white space, which some scripts lack and tokenised text has more of."""
    return sum(map(len, _nfc(text or "").split()))


def relative_length(
    texts: Sequence[str], sources: Sequence[str], references: Sequence[str | None]
) -> tuple[float, str]:
    """Return the outputs' length ratio, and what it is relative to: the "references" if any, or else the "sources"."""
    relative_to, lengths = "references", list(map(_length, references))
    if not any(lengths):
        relative_to, lengths = "sources", list(map(_length, sources))
    total = sum(_length(text) for text, length in zip(texts, lengths, strict=True) if length)
    return total / sum(lengths) if any(lengths) else math.nan, relative_to


def length_ratio(texts: Sequence[str], sentences: Sequence[Sentence]) -> float:
    return relative_length(texts, [s.src for s in sentences], [s.ref for s in sentences])[0]
