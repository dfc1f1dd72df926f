"""Selecting the pairs of many sentences by the rules in `method.py`, with a record of what was left out."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from cplcore.corpus.formats.rows import DirectionFilter
from cplcore.defaults import PREFERENCE_SENTENCES, as_flags, filter_defaults
from cplcore.evaluation.comparison import defect
from cplcore.method import KINDS, PairFilters, ProposedPair, propose_pairs, reason_to_drop
from cplcore.metrics import COMET_FAMILY, METRICS
from cplcore.metrics.consensus import consensus_name
from cplcore.metrics.loading import MetricChoice, metric_name
from cplcore.preference.candidate_scores import with_scores_of
from cplcore.preference.guards import PairLengths, count_words, guard_against
from cplcore.preference.records import (
    CANDIDATES_FILE,
    FROM_MODEL,
    FROM_REFERENCE,
    PAIRS_FILE,
    Candidate,
    CandidateSet,
    Pair,
    Records,
    keep_records,
)
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import StrPath
from cplcore.runtime.run_folder import RunFolder
from cplcore.settings import DEFAULT_RANKING, MetricModels, SelectSettings


@dataclass
class SelectionCounts:
    """Each sentence adds one to `pairs` or `dropped_pairs` for each of the four kinds."""

    sentences: int = 0
    removed_candidates: Counter[str] = field(default_factory=Counter)
    pairs: Counter[str] = field(default_factory=Counter)
    dropped_pairs: Counter[str] = field(default_factory=Counter)
    chosen_origins: Counter[str] = field(default_factory=Counter)
    rejected_origins: Counter[str] = field(default_factory=Counter)


def sentence_pairs(sentence: CandidateSet, settings: SelectSettings, counts: SelectionCounts) -> list[Pair]:
    """Return at most four pairs from one sentence's scored candidates, and count what was left out."""
    filters = PairFilters._make(getattr(settings, name) for name in PairFilters._fields)

    def propose(candidates: list[Candidate]) -> list[ProposedPair[Candidate]]:
        return list(propose_pairs(candidates, sentence.prompts, settings.cross_losers))

    def passing(proposals: list[ProposedPair[Candidate]]) -> list[ProposedPair[Candidate]]:
        return [pair for pair in proposals if not reason_to_drop(pair, filters, count_words)]

    counts.sentences += 1
    usable = []
    for candidate in sentence.candidates:
        text = candidate.text
        if fault := defect(text, sentence.src, sentence.ref) or guard_against(text, sentence, settings):
            counts.removed_candidates[fault] += 1
        else:
            usable.append(candidate)

    proposals = propose(usable)
    if len(others := [candidate for candidate in usable if candidate.origin != FROM_REFERENCE]) < len(usable):
        # Where the filters drop a pair with the reference, the pair that it displaced may stand.
        by_kind = {pair.kind: pair for pair in (*proposals, *passing(propose(others)), *passing(proposals))}
        proposals = [by_kind[kind] for kind in KINDS if kind in by_kind]
    counts.dropped_pairs.update(["no candidate to reject"] * (len(KINDS) - len(proposals)))
    pairs = []
    for proposal in proposals:
        kind, condition, chosen, rejected = proposal.kind, proposal.condition, proposal.chosen, proposal.rejected
        if reason := reason_to_drop(proposal, filters, count_words):
            counts.dropped_pairs[reason] += 1
            continue
        counts.pairs[kind] += 1
        counts.chosen_origins[chosen.origin] += 1
        counts.rejected_origins[rejected.origin] += 1
        pairs.append(
            Pair(
                doc=sentence.doc,
                index=sentence.index,
                kind=kind,
                chosen_prompt=sentence.prompts[condition],
                chosen=chosen.text,
                chosen_score=chosen.score,
                chosen_origin=chosen.origin,
                rejected_prompt=sentence.prompts[rejected.condition or condition],
                rejected=rejected.text,
                rejected_score=rejected.score,
                rejected_origin=rejected.origin,
                rejected_cut_off=rejected.cut_off,
            )
        )
    return pairs


ALL_DIRECTIONS: dict[str, Any] = {"src_lang": None, "tgt_lang": None}  # as options of `select`


def listed_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(counts).most_common() if count) or "none"


def _no_pairs(counts: SelectionCounts, path: Path | None) -> UserError:
    advice = f"select again with --candidates {path} and looser filters" if path else "select again with looser filters"
    if "cut off" in counts.dropped_pairs:
        advice += ", or sample with a higher --length-ratio or --max-new-tokens"
    return UserError(
        f"no pair survives from {counts.sentences} sentences (removed candidates: "
        f"{listed_counts(counts.removed_candidates)}; dropped pairs: {listed_counts(counts.dropped_pairs)}); {advice}"
    )


def _may_be_a_mix(records: Records[CandidateSet]) -> bool:
    """Only then do the pairs name their directions. A pipe cannot be read twice to tell."""
    if records.path and not records.path.is_file():
        return True
    directions = ((record.src_lang, record.tgt_lang) for record in records)
    first = next(directions, None)
    return any(direction != first for direction in directions)


def _chosen_filters(first: list[CandidateSet], settings: SelectSettings) -> dict[str, Any]:
    """For the metric that ranked a file's first sentences. Scores that name none are taken for the paper's."""
    candidates = [candidate for sentence in first for candidate in sentence.candidates]
    stored = candidates[0].scores if candidates else ()
    names = (name for name in stored if all(own.scores.get(name) == own.score for own in candidates))
    metric = next(names, "").removesuffix(consensus_name(""))
    if "preset" in (given := settings.model_fields_set):
        return {}
    has_reference = any(candidate.origin == FROM_REFERENCE for candidate in candidates)
    suited = filter_defaults(metric in COMET_FAMILY, metric in METRICS, len(first), has_reference) if metric else {}
    chosen = {name: value for name, value in suited.items() if name not in given}
    values = dict(settings) | chosen
    for low, high in (("min_margin", "max_margin"), ("min_words", "max_words")):
        if values[low] > values[high]:  # a default gives way to the other bound
            chosen |= {low: 0} if high in given else {high: math.inf}
    if chosen:
        log.info("for %s and these sentences, chose %s", metric or "these scores", as_flags(chosen))
    return chosen


def _record_origin(folder: RunFolder, metric: MetricChoice | None, consensus: bool) -> None:
    """Selecting again in the same folder replaces run.json, which must still say how the candidates were sampled."""
    folder.record["settings"] |= {
        "metric": "score" if metric is None else metric_name(metric),
        "consensus": consensus,
    }
    sampled_with = folder.previous.get("sampled_with", folder.previous.get("settings", {}))
    if sampled_with.get("model") and folder.on_main(lambda path: (path / CANDIDATES_FILE).is_file()):
        folder.record["sampled_with"] = sampled_with


def select_pairs(
    candidates: StrPath | Iterable[Any],
    settings: SelectSettings,
    folder: RunFolder,
    metric: MetricChoice | None = None,
    consensus: bool = False,
) -> list[Pair] | Records[Pair]:
    """Return the candidates' pairs, and write them to the folder. Without a `metric`, their stored scores count."""
    if consensus and metric is None:
        metric = DEFAULT_RANKING
    records, counts, lengths = Records(CandidateSet, candidates), SelectionCounts(), PairLengths()
    unread = iter(records if metric is None else with_scores_of(metric, consensus, records, settings, folder))
    first = list(islice(unread, PREFERENCE_SENTENCES))
    sentences, settings = chain(first, unread), settings.model_copy(update=_chosen_filters(first, settings))
    at_limits = Counter(folder.record.get("counts", {}).get("candidates"))  # what the metric has counted

    def all_pairs() -> Iterator[Pair]:
        is_mix = _may_be_a_mix(records)
        directions = DirectionFilter(records.source, settings.direction, and_its_reverse=False)
        for sentence in sentences:
            if is_mix and directions.keep(sentence.src_lang or "", sentence.tgt_lang or "") is None:
                continue
            at_limits["cut off"] += sum(candidate.cut_off for candidate in sentence.candidates)
            languages = {"src_lang": sentence.src_lang, "tgt_lang": sentence.tgt_lang} if is_mix else {}
            lengths.add_sentence(own := sentence_pairs(sentence, settings, counts))
            yield from (pair.model_copy(update=languages) for pair in own)
        directions.require_some()
        directions.report()
        if not counts.pairs:
            raise _no_pairs(counts, records.path)
        if warning := lengths.warning():
            log.warning("%s", warning)

    folder.claim([PAIRS_FILE])
    pairs = keep_records(Pair, all_pairs(), folder, PAIRS_FILE)
    if not folder.is_recorded:  # as it has where the command line has just sampled into it
        _record_origin(folder, metric, consensus)
    filters = {name: value for name, value in settings if name not in MetricModels.model_fields}
    filters |= {name: None for name, value in filters.items() if value in (-math.inf, math.inf)}  # JSON has none
    folder.save_record(filters, counts=vars(counts) | {"candidates": at_limits}, lengths=vars(lengths))
    return pairs


def describe_selection(record: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that `cpl sample` prints, from the record that `select_pairs` made."""
    counts = record["counts"]
    yield f"{counts['pairs'].total()} pairs from {counts['sentences']} sentences: {listed_counts(counts['pairs'])}"
    if {*counts["chosen_origins"], *counts["rejected_origins"]} != {FROM_MODEL}:
        yield f"chosen from: {listed_counts(counts['chosen_origins'])}"
        yield f"rejected from: {listed_counts(counts['rejected_origins'])}"
    yield str(PairLengths(**record["lengths"]))
    yield f"removed candidates: {listed_counts(counts['removed_candidates'])}"
    yield f"dropped pairs: {listed_counts(counts['dropped_pairs'])}"
    if counts["candidates"].total():
        yield f"candidates at a length limit: {listed_counts(counts['candidates'])}"
