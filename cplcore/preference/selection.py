"""From a sentence's scored candidates to at most four preference pairs."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

import regex

from cplcore.evaluation.comparison import defect
from cplcore.preference.records import KINDS, Candidate, CandidateSet, Kind, Pair
from cplcore.preference.settings import SelectSettings
from cplcore.prompts.settings import CONDITIONS

MARGIN_TOLERANCE = 1e-9
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー、-〿！-／：-？]"
)
_score = attrgetter("score")


@dataclass
class SelectionCounts:
    """Each sentence adds one to `pairs` or `dropped_pairs` for each of the four kinds."""

    sentences: int = 0
    removed_candidates: Counter[str] = field(default_factory=Counter)
    pairs: Counter[str] = field(default_factory=Counter)
    dropped_pairs: Counter[str] = field(default_factory=Counter)


def count_words(text: str) -> float:
    """Words between white space; in scripts written without spaces, two characters are one word."""
    spaced, unspaced_characters = _UNSPACED.subn(" ", text)
    return len(spaced.split()) + unspaced_characters / 2


def _merit(candidate: Candidate) -> tuple[bool, float]:
    """To be chosen, any whole candidate goes before one that was cut off."""
    return not candidate.cut_off, candidate.score


def _proposals(candidates: list[Candidate], settings: SelectSettings) -> Iterator[tuple[Kind, Candidate, Candidate]]:
    # max and min return the first of equals, which is the rule for ties.
    pools = {condition: [c for c in candidates if c.condition == condition] for condition in CONDITIONS}
    for condition, pool in pools.items():
        if pool:
            yield condition, max(pool, key=_merit), min(pool, key=_score)
    if not candidates:
        return
    winner = max(pools["sent"] + pools["ctx"], key=_merit)
    losers = pools["ctx" if winner.condition == "sent" else "sent"]
    if settings.cross_losers == "below":
        losers = [loser for loser in losers if loser.score < winner.score]
    if losers:
        best, worst = max(losers, key=_score), min(losers, key=_score)
        yield "cross-best", winner, best
        if worst.text != best.text:
            yield "cross-worst", winner, worst


def _reason_to_drop(chosen: Candidate, rejected: Candidate, settings: SelectSettings) -> str | None:
    lengths = count_words(chosen.text), count_words(rejected.text)
    margin = chosen.score - rejected.score
    reasons = {
        "cut off": chosen.cut_off,
        "same text": chosen.text == rejected.text,
        "too short": min(lengths) < settings.min_words,
        "too long": max(lengths) > settings.max_words,
        "score too low": (rejected if settings.floor_on == "both" else chosen).score <= settings.min_score,
        "margin too small": margin < settings.min_margin - MARGIN_TOLERANCE,
        "margin too large": margin > settings.max_margin + MARGIN_TOLERANCE,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def select_pairs(sentence: CandidateSet, settings: SelectSettings, counts: SelectionCounts) -> list[Pair]:
    counts.sentences += 1
    usable = []
    for candidate in sentence.candidates:
        if fault := defect(candidate.text, sentence.src, sentence.ref):
            counts.removed_candidates[fault] += 1
        else:
            usable.append(candidate)

    proposals = list(_proposals(usable, settings))
    counts.dropped_pairs.update(["no candidate to reject"] * (len(KINDS) - len(proposals)))
    pairs = []
    for kind, chosen, rejected in proposals:
        if reason := _reason_to_drop(chosen, rejected, settings):
            counts.dropped_pairs[reason] += 1
            continue
        counts.pairs[kind] += 1
        pairs.append(
            Pair(
                doc=sentence.doc,
                index=sentence.index,
                kind=kind,
                chosen_prompt=sentence.prompts[chosen.condition],
                chosen=chosen.text,
                chosen_score=chosen.score,
                rejected_prompt=sentence.prompts[rejected.condition],
                rejected=rejected.text,
                rejected_score=rejected.score,
                rejected_cut_off=rejected.cut_off,
            )
        )
    return pairs
