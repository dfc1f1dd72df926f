"""A metric's scores of candidates: computed over the ranks, or taken from their file."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cplcore.corpus.corpus import place_in_documents
from cplcore.corpus.formats.segment import Segment
from cplcore.metrics import COMET_WITH_CONTEXT
from cplcore.metrics.consensus import consensus_name
from cplcore.metrics.loading import MetricChoice, metric_version
from cplcore.metrics.ranking import ranking_metric, score_sentences, try_metric
from cplcore.preference.records import CANDIDATES_FILE, PAIRS_FILE, CandidateSet, Records, keep_records
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import digest
from cplcore.runtime.run_folder import RunFolder
from cplcore.settings import Direction, MetricModels

WITHOUT_REFERENCES = "to go without, add --consensus, or use a --metric that needs none, such as cometkiwi"


def _stored_as(name: str, record: CandidateSet, consensus: bool) -> tuple[str, dict[str, str]]:
    """The scores' key, and what they depend on beside the metric: a consensus holds only among the same candidates."""
    return (consensus_name(name), {"among": digest(_texts([record]))}) if consensus else (name, {})


def store_with_scores(
    records: Iterable[CandidateSet],
    results: list[dict[str, Any]],
    name: str,
    consensus: bool,
    settings: MetricModels,
    folder: RunFolder,
) -> list[CandidateSet] | Records[CandidateSet]:
    """`results` are those of `score_sentences`, by the metric `name`."""
    settings = settings.for_ranking(folder.ranks.device.type)

    def scored() -> Iterator[CandidateSet]:
        version = metric_version(name, settings.metric_settings(name))
        for record, result in zip(records, results, strict=True):
            for part, scores in result["scores"].items():
                key, among = _stored_as(part, record, consensus)
                if scored_with := settings.metric_settings(part) | version | among:
                    record.scored_with[key] = scored_with
                for candidate, value in zip(record.candidates, scores, strict=True):
                    candidate.scores[key] = value
            yield record.ranked_by(consensus_name(name) if consensus else name)

    folder.remove(PAIRS_FILE)  # the pairs belong to the candidates that are being replaced
    folder.record["counts"] = {"candidates": sum((Counter(own["tallies"]) for own in results), Counter[str]())}
    return keep_records(CandidateSet, scored(), folder, CANDIDATES_FILE)


def _texts(records: Iterable[CandidateSet]) -> list[list[str]]:
    return [[candidate.text for candidate in record.candidates] for record in records]


def _check_context(records: Records[CandidateSet]) -> None:
    """The file is all there is of its documents, so d-COMET takes its context from the lines before."""
    gaps, doc, expected = 0, "", 0
    for record in records:
        if record.doc:
            expected = expected if record.doc == doc else 0
            if record.index < expected:
                raise UserError(
                    f"{records.source}: sentence {record.doc}#{record.index} is out of order, so its context is unknown"
                )
            gaps += record.index > expected
        doc, expected = record.doc, record.index + 1
    if gaps:
        log.warning("%s: d-COMET's context skips rows that the file lacks, in %d places", records.source, gaps)


def _score_again(
    records: Records[CandidateSet], choice: MetricChoice, consensus: bool, settings: MetricModels, folder: RunFolder
) -> list[CandidateSet] | Records[CandidateSet]:
    rows = [Segment(r.doc or None, r.src, r.ref, direction=Direction(r.src_lang, r.tgt_lang)) for r in records]
    if not rows:
        return records
    if len({row.direction for row in rows}) == 1:  # the options may then name other languages; in a mix, none could
        settings = settings.with_defaults(rows[0].direction.languages)
        rows = [row._replace(direction=settings.direction) for row in rows]
    if choice in COMET_WITH_CONTEXT:
        _check_context(records)
    sentences, texts = place_in_documents(rows), _texts(records)
    metric = ranking_metric(choice, settings, folder.ranks, sentences, consensus)
    if metric.needs_reference and (bare := [sentence for sentence in sentences if not (sentence.ref or "").strip()]):
        raise UserError(
            f"{records.source}: {metric.name} needs references, and {len(bare)} sentences have none; "
            f"{WITHOUT_REFERENCES}"
        )

    def require_same_candidates(path: Path) -> None:
        if (target := path / CANDIDATES_FILE).is_file() and _texts(Records(CandidateSet, target)) != texts:
            raise UserError(f"{target} holds other candidates, which these would replace; choose another --out")

    folder.claim([CANDIDATES_FILE, PAIRS_FILE], rewritten_input=records.path)
    folder.on_main(require_same_candidates)
    folder.record["settings"] |= settings.languages
    try_metric(metric, sentences[0])
    results = score_sentences(metric, sentences, texts, folder.journal)
    metric.release()
    return store_with_scores(records, results, metric.name, consensus, settings, folder)


def with_scores_of(
    choice: MetricChoice, consensus: bool, records: Records[CandidateSet], settings: MetricModels, folder: RunFolder
) -> Iterable[CandidateSet]:
    """With that metric's scores, which are computed unless they are stored with the same settings."""
    if records.path and records.path.is_fifo():
        raise UserError(f"{records.source}: --metric reads the candidates twice, so give a file, not a pipe")
    if isinstance(choice, str):
        given = settings.metric_settings(choice, with_defaults=False)
        given |= metric_version(choice, given)
        key = consensus_name(choice) if consensus else choice
        if all(record.has_scores(key, given | _stored_as(choice, record, consensus)[1]) for record in records):
            return (record.ranked_by(key) for record in records)
        log.info("%s lacks %s scores with these settings; computing them", records.source, key)
    return _score_again(records, choice, consensus, settings, folder)
