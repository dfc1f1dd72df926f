"""Against drift: filters on a candidate's length and repetition, and whether length alone tells which is chosen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import regex

from cplcore.preference.records import CandidateSet, Pair
from cplcore.settings import SelectSettings

_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー、-〿！-／：-？]"
)
_REPEATED_BYTES = 12  # of UTF-8: about two words, whether of Latin letters or of Chinese characters
_FALSE_ALARMS = 0.001
_TELLING_SHARE = 2 / 3  # with many sentences, a harmless lean is significant too


def count_words(text: str) -> float:
    """Words between white space; in scripts written without spaces, two characters are one word."""
    spaced, unspaced_characters = _UNSPACED.subn(" ", text)
    return len(spaced.split()) + unspaced_characters / 2


def repetition(text: str) -> float:
    """The share of its stretches that have stood earlier in it: near 0.5 for a text said twice, and 1 for a loop."""
    data = " ".join(text.casefold().split()).encode(errors="replace")
    stretches = [data[start : start + _REPEATED_BYTES] for start in range(len(data) - _REPEATED_BYTES + 1)]
    return 1 - len(set(stretches)) / len(stretches) if stretches else 0.0


def guard_against(text: str, sentence: CandidateSet, settings: SelectSettings) -> str | None:
    """Why the optional filters remove a candidate, if they do. Without a reference, the source is the measure."""
    measure = sentence.ref if sentence.ref.strip() else sentence.src
    if settings.max_repetition is not None and repetition(text) - repetition(measure) > settings.max_repetition:
        return "repetitive"
    if settings.min_length_ratio and count_words(text) < settings.min_length_ratio * count_words(measure):
        return "length ratio too low"
    if settings.max_length_ratio and count_words(text) > settings.max_length_ratio * count_words(measure):
        return "length ratio too high"
    return None


def sign_test(wins: int, losses: int) -> float:
    """The chance that a fair coin gives so uneven a count, either way."""
    total = wins + losses
    scale = math.lgamma(total + 1) - total * math.log(2)
    tail = (math.exp(scale - math.lgamma(k + 1) - math.lgamma(total - k + 1)) for k in range(min(wins, losses) + 1))
    return min(1.0, 2 * math.fsum(tail))


@dataclass
class PairLengths:
    """A sentence's pairs share their texts, so they are no independent trials: each sentence has one vote."""

    chosen_characters: int = 0
    rejected_characters: int = 0
    prefer_longer: int = 0
    prefer_shorter: int = 0

    def add_sentence(self, pairs: Sequence[Pair]) -> None:
        chosen, rejected = sum(len(pair.chosen) for pair in pairs), sum(len(pair.rejected) for pair in pairs)
        self.chosen_characters += chosen
        self.rejected_characters += rejected
        self.prefer_longer += chosen > rejected
        self.prefer_shorter += chosen < rejected

    def __str__(self) -> str:
        excess = self.chosen_characters / max(1, self.rejected_characters) - 1
        return (
            f"the chosen are {abs(excess):.1%} {'shorter' if excess < 0 else 'longer'} than the rejected"
            f", in characters; longer in {self.prefer_longer} sentences and shorter in {self.prefer_shorter}"
        )

    def warning(self) -> str | None:
        votes = self.prefer_longer, self.prefer_shorter
        if max(votes) < _TELLING_SHARE * sum(votes) or sign_test(*votes) >= _FALSE_ALARMS:
            return None
        side, remedy = ("longer", "--max-length-ratio") if votes[0] > votes[1] else ("shorter", "--min-length-ratio")
        return (
            f"length alone predicts the choice: the {side} text is chosen in {max(votes)} of {sum(votes)} sentences, "
            f"so training may only teach {side} outputs; try {remedy} or another --metric"
        )
