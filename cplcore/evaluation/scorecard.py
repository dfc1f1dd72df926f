"""The outputs for one test set, scored metric by metric."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from cplcore.corpus.corpus import Corpus, Sentence, with_references
from cplcore.evaluation.comparison import defect, encodes_otherwise
from cplcore.evaluation.resampling import Resampling
from cplcore.evaluation.results import Evaluation, Output
from cplcore.metrics.base import Metric, Statistics, journal_for, mix_key
from cplcore.metrics.loading import MetricChoice, load_metric, metric_name
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import digest
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from cplcore.settings import ScoreSettings

_CHUNK_SEGMENTS = 256
_BY_CODE_POINTS = {"bleu", "chrf", "chrf++"}


def _chunks(sentences: Sequence[Sentence]) -> list[slice]:
    """Whole documents, because a metric may look at a segment's neighbours."""
    starts = [0]
    for number, sentence in enumerate(sentences):
        if number - starts[-1] >= _CHUNK_SEGMENTS and (sentence.doc is None or sentence.index == 0):
            starts.append(number)
    return [slice(start, stop) for start, stop in pairwise([*starts, len(sentences)])]


def statistics_of(
    name: str, metric: Metric, sentences: Sequence[Sentence], outputs: Sequence[Sequence[str]], journal: Journal
) -> list[Statistics]:
    """Each output's rows. The work is spread over the ranks, and resumes."""
    chunks, directions = _chunks(sentences), mix_key(sentences)

    def work(numbers: Sequence[int]) -> Iterator[tuple[int, Any]]:
        for number in numbers:
            texts = [tuple(output[chunks[number]]) for output in outputs]
            rows = {own: metric.statistics(sentences[chunks[number]], own).tolist() for own in dict.fromkeys(texts)}
            yield number, [rows[own] for own in texts]

    def key(chunk: slice) -> str:
        texts = [
            (sentence.doc, sentence.src, sentence.ref, *sentence.segment.more_refs) for sentence in sentences[chunk]
        ]
        return digest(
            [name, metric.signature, texts, [output[chunk] for output in outputs], *directions(sentences[chunk])]
        )

    results = journal_for(metric, journal).map([key(chunk) for chunk in chunks], work, name, "chunk")
    width = max(len(own[0][0]) for own in results)  # 0 in a chunk whose directions the metric leaves out
    return [
        np.concatenate([own if own[0] else np.zeros((len(own), width)) for own in parts], dtype=np.float64)
        for parts in zip(*results, strict=True)
    ]


def merits(metric: Metric, rows: Statistics) -> Statistics:
    """Each segment's own score, with the sign that makes higher better."""
    return np.array([metric.aggregate(row) for row in rows]) * (1 if metric.higher_is_better else -1)


def _with_references_in_use(corpus: Corpus, all_references: bool) -> list[Sentence]:
    """A blank reference is none: as the nearest in length to a short output, it would cancel BLEU's brevity penalty."""
    rows = []
    for sentence, *further in zip(corpus, *corpus.further_references, strict=True):
        texts = sentence.ref, *(sentence.segment.more_refs if all_references else ()), *further
        rows.append([text for text in texts if text and text.strip()])
    sentences = with_references(corpus, [own[0] if own else None for own in rows])
    for sentence, own in zip(sentences, rows, strict=True):
        sentence.document[sentence.index] = sentence.segment._replace(more_refs=tuple(own[1:]))
    return sentences


def _counted_segments(sentences: Sequence[Sentence]) -> list[int]:
    """Those with a reference; in a corpus that has none, those with a source, or else all."""
    counted = [number for number, sentence in enumerate(sentences) if sentence.ref is not None]
    if counted and (missing := len(sentences) - len(counted)):
        log.warning("%d of %d segments have no reference, and are not scored", missing, len(sentences))
    return counted or [n for n, sentence in enumerate(sentences) if sentence.src] or list(range(len(sentences)))


class Scorecard:
    def __init__(
        self, corpus: Corpus, choices: Sequence[MetricChoice], settings: ScoreSettings, ranks: Ranks, cxmi: bool = False
    ) -> None:
        """Checks that the metrics can be had, and can score this corpus."""
        self.metrics = metrics = {metric_name(own): load_metric(own, settings, ranks, corpus) for own in choices}
        if len(metrics) < len(set(choices)) or not metrics:
            raise UserError("give at least one metric, and each function a name of its own")
        self.sentences = sentences = _with_references_in_use(corpus, settings.all_references)
        self._has_sources = corpus.has_sources
        needs_reference = cxmi or any(metric.needs_reference for metric in metrics.values())
        if needs_reference and all(sentence.ref is None for sentence in sentences):
            if not (corpus.has_sources or corpus.files.ref):
                name = next(name for name, metric in metrics.items() if metric.needs_reference)
                raise UserError(f"--hyp needs --ref, or a corpus with references as --data, for the metric {name}")
            corpus.require_references()
            raise UserError(f"{corpus.files.ref or corpus.name}: every reference is blank")
        for name, metric in metrics.items():
            if metric.needs_source and not corpus.has_sources:
                raise UserError(f"the metric {name} needs the source text; give it with --data")
            if metric.needs_documents and any(sentence.doc is None for sentence in sentences):
                raise UserError(f"{name} compares the sentences of a document, and there are none; give --docs")
            metric.prepare(sentences)
        self.counted = _counted_segments(sentences)
        self.resampling = resampling = Resampling(sentences, self.counted, settings.resamples)
        self._resamples = settings.resamples
        for name in sorted(set(resampling.directions) - resampling.segments.keys()):
            log.warning("%s has no references, so it has no scores and is not in the mean", name)
        for name, metric in metrics.items():
            for direction in filter(metric.left_out.get, resampling.segments):
                log.warning("%s has no %s score, so there is no mean: %s", direction, name, metric.left_out[direction])
        self.evaluation = Evaluation(
            resampling=resampling.description,
            directions=list(resampling.segments),
            segment_directions=resampling.directions,
            # COMET as in the paper; BLEU is the poorest judge of a single sentence.
            lead_metric=next(name for name in ("comet", "chrf", *metrics) if name in metrics),
            lower_is_better=[name for name, own in metrics.items() if not own.higher_is_better],
            docs=[sentence.doc for sentence in sentences],
            sources=[sentence.src for sentence in sentences],
            references=[sentence.ref for sentence in sentences],
        )

    def add(self, name: str, texts: Sequence[str], cut_off: Sequence[bool] = ()) -> Output:
        defects = [
            defect(text, sentence.src, sentence.ref)
            for sentence, text in zip(self.sentences, texts, strict=True)
            if sentence.src.strip() or not self._has_sources
        ]
        pairs = zip(texts, self.sentences, strict=True)
        if self.metrics.keys() & _BY_CODE_POINTS and (
            count := sum(encodes_otherwise(t, s.ref or "") for t, s in pairs)
        ):
            log.warning(
                "%s: %d of %d outputs have letters in another Unicode form than their references (NFD against NFC). "
                "BLEU and chrF count those as errors, as sacrebleu does; normalize both to NFC",
                *(name, count, len(texts)),
            )
        kinds = ("empty", "copied") if self._has_sources else ("empty",)
        counts = {kind: defects.count(kind) for kind in kinds} | ({"cut off": sum(cut_off)} if cut_off else {})
        self.evaluation.outputs[name] = Output(texts=list(texts), counts=counts, cut_off=list(cut_off))
        return self.evaluation.outputs[name]

    def score(self, name: str, journal: Journal) -> None:
        """Score, by one metric, the outputs that it has not scored yet."""
        metric = self.metrics[name]
        outputs = [output for output in self.evaluation.outputs.values() if name not in output.scores]
        if not outputs:
            return
        all_rows = statistics_of(name, metric, self.sentences, [output.texts for output in outputs], journal)
        scored = [n for n in self.counted if self.resampling.directions[n] not in metric.left_out]
        resampling = self.resampling
        if metric.rates_documents:
            resampling = Resampling(self.sentences, self.counted, self._resamples, whole_documents=True)
        for output, rows in zip(outputs, all_rows, strict=True):
            output.scores[name] = resampling.estimate(rows, metric.aggregate, metric.signature_in, metric.left_out)
            output.counts |= {f"{name}: {what}": n for what, n in metric.counts(rows[scored].sum(0)).items()}
            if name == self.evaluation.lead_metric:
                own = np.full(len(rows), np.nan)
                own[scored] = merits(metric, rows[scored])
                output.segment_merits = own.tolist()

    def score_all(self, journal: Journal) -> None:
        # The lead metric first, as its model may be loaded already.
        for name in sorted(self.metrics, key=lambda name: name != self.evaluation.lead_metric):
            self.score(name, journal)
            self.metrics[name].release()
        for output in self.evaluation.outputs.values():
            output.scores = {name: output.scores[name] for name in self.metrics}
