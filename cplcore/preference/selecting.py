"""Selecting the pairs of many sentences, with a record of what was left out."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from cplcore.corpus.formats.rows import DirectionFilter
from cplcore.metrics import COMET_FAMILY, METRICS
from cplcore.metrics.consensus import consensus_name
from cplcore.metrics.loading import MetricChoice, metric_name
from cplcore.evaluation.settings import MetricModels
from cplcore.preference.candidate_scores import with_scores_of
from cplcore.preference.guards import PairLengths
from cplcore.preference.records import (
    CANDIDATES_FILE,
    FROM_REFERENCE,
    PAIRS_FILE,
    CandidateSet,
    Pair,
    Records,
    keep_records,
)
from cplcore.preference.selection import SelectionCounts, select_pairs
from cplcore.preference.settings import DEFAULT_RANKING, SelectSettings
from cplcore.runtime.defaults import PREFERENCE_SENTENCES, as_flags, filter_defaults
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.out_folder import Out, OutFolder
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.settings import StrPath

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


def _record_origin(folder: OutFolder, metric: MetricChoice | None, consensus: bool) -> None:
    """Selecting again in the same folder replaces run.json, which must still say how the candidates were sampled."""
    folder.recorded["settings"] |= {
        "metric": "score" if metric is None else metric_name(metric),
        "consensus": consensus,
    }
    sampled_with = folder.earlier.get("sampled_with", folder.earlier.get("settings", {}))
    if sampled_with.get("model") and folder.on_main(lambda path: (path / CANDIDATES_FILE).is_file()):
        folder.recorded["sampled_with"] = sampled_with


def select(
    candidates: StrPath | Iterable[Any],
    *,
    metric: MetricChoice | None = None,
    consensus: bool = False,
    ranks: Ranks | None = None,
    out: Out = None,
    **options: Any,
) -> list[Pair] | Records[Pair]:
    """The pairs of what `sample` gave, or of a candidates file: by their own scores, unless `metric` is given.

    With `consensus`, the metric scores each candidate against the others.
    """
    settings = SelectSettings.checked(options)
    if consensus and metric is None:
        metric = DEFAULT_RANKING
    records, counts, lengths = Records(CandidateSet, candidates), SelectionCounts(), PairLengths()
    with OutFolder.of(out, "sample", ranks or Ranks()) as folder:
        unread = iter(records if metric is None else with_scores_of(metric, consensus, records, settings, folder))
        first = list(islice(unread, PREFERENCE_SENTENCES))
        sentences, settings = chain(first, unread), settings.model_copy(update=_chosen_filters(first, settings))
        at_limits = Counter(folder.recorded.get("counts", {}).get("candidates"))  # what the metric has counted

        def all_pairs() -> Iterator[Pair]:
            is_mix = _may_be_a_mix(records)
            directions = DirectionFilter(records.source, settings.direction, and_its_reverse=False)
            for sentence in sentences:
                if is_mix and directions.keep(sentence.src_lang or "", sentence.tgt_lang or "") is None:
                    continue
                at_limits["cut off"] += sum(candidate.cut_off for candidate in sentence.candidates)
                languages = {"src_lang": sentence.src_lang, "tgt_lang": sentence.tgt_lang} if is_mix else {}
                lengths.add_sentence(own := select_pairs(sentence, settings, counts))
                yield from (pair.model_copy(update=languages) for pair in own)
            directions.require_some()
            directions.report()
            if not counts.pairs:
                raise _no_pairs(counts, records.path)
            if warning := lengths.warning():
                log.warning("%s", warning)

        folder.claim([PAIRS_FILE])
        pairs = keep_records(Pair, all_pairs(), folder, PAIRS_FILE)
        if not folder.has_recorded:  # as it has where the command line has just sampled into it
            _record_origin(folder, metric, consensus)
        filters = {name: value for name, value in settings if name not in MetricModels.model_fields}
        filters |= {name: None for name, value in filters.items() if value in (-math.inf, math.inf)}  # JSON has none
        folder.record(filters, counts=vars(counts) | {"candidates": at_limits}, lengths=vars(lengths))
        return pairs
