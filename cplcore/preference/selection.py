"""From a sentence's scored candidates to at most four preference pairs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import regex

from cplcore.evaluation.comparison import defect
from cplcore.evaluation.metrics.loading import MetricChoice, metric_name
from cplcore.evaluation.settings import MetricModels
from cplcore.preference.candidate_scores import ranked_by
from cplcore.preference.records import (
    CANDIDATES_FILE,
    KINDS,
    PAIRS_FILE,
    Candidate,
    CandidateSet,
    Kind,
    Pair,
    Records,
    stored,
)
from cplcore.preference.settings import SelectSettings
from cplcore.prompts.settings import CONDITIONS
from cplcore.runtime.errors import UserError
from cplcore.runtime.out_folder import Out, OutFolder
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.settings import StrPath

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


def listed_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(counts).most_common() if count) or "none"


def _provenance(folder: OutFolder) -> dict[str, Any]:
    """Selecting again in the same folder replaces run.json, which must still say how the candidates were sampled."""
    settings = folder.earlier.get("sampled_with", folder.earlier.get("settings", {}))
    is_there = folder.on_main(lambda path: (path / CANDIDATES_FILE).is_file())
    return {"sampled_with": settings} if is_there and settings.get("model") else {}


def select(
    candidates: StrPath | Iterable[Any],
    *,
    metric: MetricChoice | None = None,
    ranks: Ranks | None = None,
    out: Out = None,
    **options: Any,
) -> list[Pair] | Records[Pair]:
    """The pairs of what `sample` gave, or of a candidates file: by their own scores, unless `metric` is given."""
    settings, records, counts = SelectSettings.checked(options), Records(CandidateSet, candidates), SelectionCounts()
    with OutFolder.of(out, "sample", ranks or Ranks()) as folder:
        sentences = records if metric is None else ranked_by(metric, records, settings, folder)
        at_limits = Counter(folder.recorded.get("counts", {}).get("candidates"))

        def all_pairs() -> Iterator[Pair]:
            for sentence in sentences:
                at_limits["cut off"] += sum(candidate.cut_off for candidate in sentence.candidates)
                yield from select_pairs(sentence, settings, counts)
            if not counts.pairs:
                longer = ", or sample with a higher --length-ratio or --max-new-tokens"
                raise UserError(
                    f"no pair survives from {counts.sentences} sentences (removed candidates: "
                    f"{listed_counts(counts.removed_candidates)}; dropped pairs: "
                    f"{listed_counts(counts.dropped_pairs)}); "
                    f"select again with {f'--candidates {records.path} and ' if records.path else ''}looser filters"
                    + longer
                    * ("cut off" in counts.dropped_pairs)
                )

        folder.claim([PAIRS_FILE])
        pairs = stored(Pair, all_pairs(), folder, PAIRS_FILE)
        filters = {name: value for name, value in settings if name not in MetricModels.model_fields}
        if "kernels" not in folder.recorded:  # nothing was sampled here, so no default metric had a part in this
            filters["metric"] = "score" if metric is None else metric_name(metric)
            folder.recorded |= _provenance(folder)
        folder.record(filters, counts=vars(counts) | {"candidates": at_limits})
        return pairs
