"""Scoring outputs on a test set. With BLEU and chrF alone, this imports no PyTorch."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cplcore.corpus.corpus import Corpus, Data, Sentence, with_references
from cplcore.corpus.directions import may_be_language
from cplcore.corpus.reading import as_corpus
from cplcore.evaluation.faults import count_faults, differs_in_unicode_form
from cplcore.evaluation.hypotheses import aligned_outputs
from cplcore.evaluation.results import Evaluation, Output, merge_system_folders, read_system_folder
from cplcore.evaluation.significance import Resampling
from cplcore.metrics.base import Metric, Statistics, journal_for, rows_key
from cplcore.metrics.loading import MetricChoice, load_metric, metric_name
from cplcore.runtime.errors import UserError, flag, log
from cplcore.runtime.files import digest
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.run_folder import EVAL_FILES, RunFolder
from cplcore.settings import DEFAULT_METRICS, ScoreSettings

if TYPE_CHECKING:
    from cplcore.evaluation.report import Report

_CHUNK_SEGMENTS = 256
_COMPARE_CODE_POINTS = {"bleu", "chrf", "chrf++", "ter"}

# ---- One metric ----


def segment_statistics(
    label: str, metric: Metric, sentences: Sequence[Sentence], outputs: Sequence[Sequence[str]], journal: Journal
) -> list[Statistics]:
    """Return each output's statistics [segments, k]. The ranks share the work in chunks, and a stopped run resumes."""
    starts = [0]  # a chunk holds whole documents, because a metric may look at a segment's neighbours
    for index, sentence in enumerate(sentences):
        if index - starts[-1] >= _CHUNK_SEGMENTS and (sentence.doc is None or sentence.index == 0):
            starts.append(index)
    chunks, more = [slice(*ends) for ends in pairwise([*starts, len(sentences)])], rows_key(metric, sentences)

    def chunk_key(chunk: slice) -> str:
        test_data = [(s.doc, s.src, s.ref, *s.segment.more_refs) for s in sentences[chunk]]
        texts = [output[chunk] for output in outputs]
        return digest([label, metric.signature, test_data, texts, *more(sentences[chunk])])

    def score_chunks(indices: Sequence[int]) -> Iterator[tuple[int, Any]]:
        for index in indices:
            chunk = chunks[index]
            pieces = [tuple(output[chunk]) for output in outputs]
            rows = {texts: metric.statistics(sentences[chunk], texts).tolist() for texts in dict.fromkeys(pieces)}
            yield index, [rows[texts] for texts in pieces]

    by_chunk = journal_for(metric, journal).map(list(map(chunk_key, chunks)), score_chunks, label, "chunk")
    width = max(len(chunk[0][0]) for chunk in by_chunk)  # rows are empty if the metric skips a chunk's directions
    return [
        np.concatenate([rows if rows[0] else np.zeros((len(rows), width)) for rows in pieces], dtype=np.float64)
        for pieces in zip(*by_chunk, strict=True)
    ]


def segment_merits(metric: Metric, rows: Statistics) -> Statistics:
    """Return each segment's score, with the sign that makes higher better."""
    return np.array([metric.aggregate(row) for row in rows]) * (1 if metric.higher_is_better else -1)


# ---- All metrics, for all outputs ----


class Scorecard:
    """Collects outputs for one test set, and scores them into `evaluation`. Making one checks every input."""

    def __init__(
        self, corpus: Corpus, choices: Sequence[MetricChoice], settings: ScoreSettings, ranks: Ranks, cxmi: bool = False
    ) -> None:
        self.metrics = {metric_name(choice): load_metric(choice, settings, ranks, corpus) for choice in choices}
        if len(self.metrics) < len(set(choices)) or not self.metrics:
            raise UserError("give at least one metric, and each function a name of its own")
        self.sentences = sentences = _with_references_in_use(corpus, settings.all_references)
        self._has_sources, self._resamples = corpus.has_sources, settings.resamples
        self._prepare_metrics(corpus, cxmi)
        self._counted = _counted_segments(sentences)
        self.resampling = resampling = Resampling(sentences, self._counted, settings.resamples)
        for direction in sorted(set(resampling.directions) - resampling.segments.keys()):
            log.warning("%s has no references, so it has no scores and is not in the mean", direction)
        for name, metric in self.metrics.items():
            for direction in filter(metric.left_out.get, resampling.segments):
                log.warning("%s has no %s score, so there is no mean: %s", direction, name, metric.left_out[direction])
        self.evaluation = Evaluation(
            resampling=resampling.description,
            directions=list(resampling.segments),
            segment_directions=resampling.directions,
            # COMET as in the paper; BLEU is the poorest judge of a single sentence.
            lead_metric=next(name for name in ("comet", "chrf", *self.metrics) if name in self.metrics),
            lower_is_better=[name for name, metric in self.metrics.items() if not metric.higher_is_better],
            docs=[sentence.doc for sentence in sentences],
            sources=[sentence.src for sentence in sentences],
            references=[sentence.ref for sentence in sentences],
            context_only=list(map(_is_only_context, sentences)),
        )

    def _prepare_metrics(self, corpus: Corpus, cxmi: bool) -> None:
        need_references = [name for name, metric in self.metrics.items() if metric.needs_reference]
        if (need_references or cxmi) and all(sentence.ref is None for sentence in self.sentences):
            if not (corpus.has_sources or corpus.files.ref):
                name = need_references[0]
                raise UserError(f"--hyp needs --ref, or a corpus with references as --data, for the metric {name}")
            corpus.require_references()
            raise UserError(f"{corpus.files.ref or corpus.name}: every reference is blank")
        for name, metric in self.metrics.items():
            if metric.needs_source and not corpus.has_sources:
                raise UserError(f"the metric {name} needs the source text; give it with --data")
            if metric.needs_documents and any(sentence.doc is None for sentence in self.sentences):
                raise UserError(f"{name} compares the sentences of a document, and there are none; give --docs")
            metric.prepare(self.sentences)

    def add(self, name: str, texts: Sequence[str], cut_off: Sequence[bool] = ()) -> Output:
        evaluation = self.evaluation
        faults = count_faults(texts, evaluation.sources_to_translate(), evaluation.references, self._has_sources)
        counts = {"empty": faults["empty"]}
        if self._has_sources:
            counts["copied"] = faults["copied"]
        if cut_off:
            counts["cut off"] = sum(cut_off)
        if self.metrics.keys() & _COMPARE_CODE_POINTS:
            pairs = zip(texts, evaluation.references, strict=True)
            if affected := sum(differs_in_unicode_form(text, ref or "") for text, ref in pairs):
                message = (
                    "%s: %d of %d outputs have letters in another Unicode form than their references (NFD against "
                    "NFC). BLEU and chrF count those as errors, as sacrebleu does; normalize both to NFC"
                )
                log.warning(message, name, affected, len(texts))
        evaluation.outputs[name] = Output(texts=list(texts), counts=counts, cut_off=list(cut_off))
        return evaluation.outputs[name]

    def score(self, name: str, journal: Journal) -> None:
        """Score, by one metric, the outputs that it has not scored yet."""
        metric, resampling = self.metrics[name], self.resampling
        outputs = [output for output in self.evaluation.outputs.values() if name not in output.scores]
        if not outputs:
            return
        statistics = segment_statistics(name, metric, self.sentences, [output.texts for output in outputs], journal)
        scored = [index for index in self._counted if resampling.directions[index] not in metric.left_out]
        if metric.rates_documents:
            resampling = Resampling(self.sentences, self._counted, self._resamples, whole_documents=True)
        for output, rows in zip(outputs, statistics, strict=True):
            output.scores[name] = resampling.estimate(rows, metric.aggregate, metric.signature_in, metric.left_out)
            output.counts |= {f"{name}: {what}": n for what, n in metric.counts(rows[scored].sum(0)).items()}
            if passes := metric.passes(rows[scored]):
                output.passes[name] = list(map(dict(zip(scored, passes, strict=True)).get, range(len(rows))))
            if name == self.evaluation.lead_metric:
                merits = np.full(len(rows), np.nan)
                merits[scored] = segment_merits(metric, rows[scored])
                output.segment_merits = merits.tolist()

    def score_all(self, journal: Journal) -> None:
        # The lead metric goes first, as its model may be loaded already.
        for name in sorted(self.metrics, key=lambda name: name != self.evaluation.lead_metric):
            self.score(name, journal)
            self.metrics[name].release()
        for output in self.evaluation.outputs.values():
            output.scores = {name: output.scores[name] for name in self.metrics}


def _with_references_in_use(corpus: Corpus, all_references: bool) -> list[Sentence]:
    """Drop blank references. As the nearest in length to a short output, one would cancel BLEU's brevity penalty."""
    rows = []
    for sentence, *further in zip(corpus, *corpus.further_references, strict=True):
        texts = sentence.ref, *(sentence.segment.more_refs if all_references else ()), *further
        rows.append([text for text in texts if text and text.strip()])
    sentences = with_references(corpus, [references[0] if references else None for references in rows])
    for sentence, references in zip(sentences, rows, strict=True):
        sentence.document[sentence.index] = sentence.segment._replace(more_refs=tuple(references[1:]))
    return sentences


def _is_only_context(sentence: Sentence) -> bool:
    return sentence.is_context_only and sentence.ref is None


def _counted_segments(sentences: Sequence[Sentence]) -> list[int]:
    """Return the segments that have a reference; failing that, those that have a source; failing that, all."""
    rows = {index: sentence for index, sentence in enumerate(sentences) if not _is_only_context(sentence)}
    counted = [index for index, sentence in rows.items() if sentence.ref is not None]
    if counted and (missing := len(rows) - len(counted)):
        log.warning("%d of %d segments have no reference, and are not scored", missing, len(rows))
    return counted or [index for index, sentence in rows.items() if sentence.src] or list(range(len(sentences)))


# ---- `cpl eval --hyp` ----


def score_systems(
    systems: Mapping[str, Any],
    corpus: Data | None,
    metrics: Sequence[MetricChoice] | None,
    baseline: str | None,
    settings: ScoreSettings,
    folder: RunFolder,
) -> "Report":
    """Score each system's texts, file or evaluation folder. Without a corpus, folders' stored scores are compared."""
    from cplcore.evaluation.report import write_report  # training and translating use this file, and need no report

    card = None
    if corpus is not None:
        test_set = as_corpus(corpus, settings.languages)
        settings = settings.with_defaults(test_set.files.languages)
        card = Scorecard(test_set, DEFAULT_METRICS if metrics is None else metrics, settings, folder.ranks)
        for name, system in systems.items():
            if _is_folder(system):
                _add_folder(card, name, Path(system), test_set, folder.path)
            else:
                card.add(name, aligned_outputs(name, system, test_set)).system = name
        evaluation = card.evaluation
    elif not all(map(_is_folder, systems.values())):
        raise UserError("a corpus is required, unless every system is a folder that an evaluation wrote")
    elif settings.model_fields_set or metrics is not None:
        option = flag(next(iter(settings.given(ScoreSettings)), "metrics"))
        raise UserError(f"the folders' own scores are compared; to score again with {option}, give --data too")
    else:
        evaluation = merge_system_folders({name: Path(path) for name, path in systems.items()}, folder.path)
    evaluation.of_files = True
    evaluation.baseline = "" if baseline is None else _baseline_system(evaluation, baseline, systems)
    folder.claim(EVAL_FILES)
    if card:
        card.score_all(folder.journal)
    return write_report(evaluation, "", folder, settings.model_dump(mode="json"))


def _is_folder(system: object) -> bool:
    return isinstance(system, str | os.PathLike) and os.path.isdir(system)


def _add_folder(card: Scorecard, name: str, folder: Path, test_set: Corpus, out: Path | None) -> None:
    """Add a stored evaluation's translations, to be scored again."""
    evaluation = read_system_folder(name, folder, out)
    if len(evaluation.sources) != len(test_set):
        raise UserError(f"{folder} has {len(evaluation.sources)} segments, but {test_set.name} has {len(test_set)}")
    for number, (source, sentence) in enumerate(zip(evaluation.sources, test_set, strict=True), 1):
        if source and sentence.src and source.split() != sentence.src.split():
            raise UserError(f"{folder}: segment {number} has the source {source[:40]!r}, unlike {test_set.name}")
    for number, (direction, sentence) in enumerate(zip(evaluation.segment_directions, test_set, strict=False), 1):
        if not may_be_language(target := direction.partition("-")[2], sentence.tgt_lang):
            raise UserError(
                f"{folder}: segment {number} is a translation into {target}, unlike that of {test_set.name}"
            )
    for key, stored in evaluation.outputs.items():
        output = card.add(key, stored.texts, stored.cut_off)
        output.system, output.condition = stored.system, stored.condition
        output.counts |= {what: n for what, n in stored.counts.items() if what in ("cut off", "taken from ctx")}


def _baseline_system(evaluation: Evaluation, baseline: str, names: Collection[str]) -> str:
    """Return the system that --baseline names. A folder that compared several files stands for the first of them."""
    if baseline not in names:
        raise UserError(f"--baseline {baseline} is none of the systems, which are {', '.join(names)}")
    systems = [output.system for output in evaluation.outputs.values()]
    return baseline if baseline in systems else next(name for name in systems if name.startswith(f"{baseline} ("))
