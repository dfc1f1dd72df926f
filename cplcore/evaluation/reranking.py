"""Choosing among a sentence's translations: between its two conditions by reranking, or among samples by MBR."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cplcore.corpus.corpus import Corpus, Sentence, with_references
from cplcore.decoding.generator import Generator, TaskSpec, Translation, sample_seed
from cplcore.decoding.sampler import Sampling
from cplcore.evaluation.faults import translation_fault
from cplcore.evaluation.scoring import segment_merits, segment_statistics
from cplcore.method import CONDITIONS, Condition
from cplcore.metrics.base import Metric
from cplcore.metrics.loading import load_metric, require_every_direction
from cplcore.metrics.ranking import load_ranking_metric, score_sentences, try_metric
from cplcore.model.likelihood import answer_logprobs
from cplcore.model.model import Model
from cplcore.runtime.errors import UserError
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from cplcore.settings import EvaluateSettings, MbrSettings, MetricSettings, QualitySettings, TranslateSettings

ByCondition = Mapping[Condition, Sequence[Translation]]

# ---- Reranking ----


def usable_conditions(
    model: Model, corpus: Corpus, settings: EvaluateSettings | TranslateSettings
) -> Sequence[Condition]:
    """Return the conditions under which the corpus can be translated. Reranking needs both."""
    conditions = model.conditions_for(corpus, settings, needs_both=bool(settings.rerank))
    if settings.rerank and len(conditions) < len(CONDITIONS):
        raise UserError(f"--rerank needs both conditions, but {corpus.name} has no documents; give --docs")
    return conditions


def keep_better(outputs: ByCondition, sent_merits: Iterable[Any], ctx_merits: Iterable[Any]) -> list[Translation]:
    """Return, for each sentence, the translation with the greater merit. A tie goes to `sent`."""
    rows = zip(outputs["sent"], outputs["ctx"], sent_merits, ctx_merits, strict=True)
    return [ctx if ctx_merit > sent_merit else sent for sent, ctx, sent_merit, ctx_merit in rows]


def rerank(sentences: Sequence[Sentence], outputs: ByCondition, scores: Iterable[Iterable[float]]) -> list[Translation]:
    """Keep the translations with the higher `scores` [conditions, sentences].

    An empty output or a copy of the source can score highly, and so can half a translation. They lose, in that order.
    """
    merits = []
    for condition, condition_scores in zip(CONDITIONS, scores, strict=True):
        rows = zip(sentences, outputs[condition], condition_scores, strict=True)
        merits.append([(not translation_fault(t.text, s.src, None), not t.cut_off, score) for s, t, score in rows])
    return keep_better(outputs, *merits)


def rerank_by_probability(
    model: Model, sentences: Sequence[Sentence], outputs: ByCondition, journal: Journal
) -> list[Translation]:
    """Rerank by each output's log-probability under the prompt that it came from."""
    sent, ctx = outputs["sent"], outputs["ctx"]
    as_decoded = with_references(sentences, [output.text for output in ctx])  # ctx saw these as its context
    scores = np.zeros((2, len(sentences)))
    for cut_off in (False, True):  # where only one of the two was cut off, no score is needed
        indices = [i for i in range(len(sent)) if sent[i] != ctx[i] and sent[i].cut_off == ctx[i].cut_off == cut_off]
        completions = [
            (model.prompter.prompt(as_decoded[index], condition), outputs[condition][index].text)
            for condition in CONDITIONS
            for index in indices
        ]
        scores[:, indices] = answer_logprobs(model, journal, completions, "rerank", cut_off).reshape(2, -1)
    return rerank(sentences, outputs, scores)


def load_qe_metric(settings: QualitySettings, ranks: Ranks, sentences: Sequence[Sentence]) -> Metric:
    metric = load_metric(settings.qe_metric, settings.part(MetricSettings), ranks, sentences)
    require_every_direction(metric)
    if metric.needs_reference:
        raise UserError(f"--qe-metric {settings.qe_metric} needs references; reranking takes one that does not")
    return metric


def rerank_by_quality(
    qe_metric: Metric, sentences: Sequence[Sentence], outputs: ByCondition, journal: Journal
) -> list[Translation]:
    without_references = with_references(sentences, [None] * len(sentences))
    texts = [[output.text for output in outputs[condition]] for condition in CONDITIONS]
    statistics = segment_statistics("rerank", qe_metric, without_references, texts, journal)
    qe_metric.release()
    return rerank(sentences, outputs, [segment_merits(qe_metric, rows) for rows in statistics])


# ---- Minimum Bayes risk decoding ----


def consensus_sample(source: str, samples: Sequence[Translation], scores: Sequence[float]) -> Translation:
    """Return the best sample. Empty outputs, copies and cut-off outputs can score highly, so they come last.

    But if most samples copy the source, it is taken for a name or a number, which should stay as it is.
    """
    faults = [translation_fault(sample.text, source, None) for sample in samples]
    allowed = (None, "copied") if 2 * faults.count("copied") > len(samples) else (None,)
    merits = [
        (fault != "empty", fault in allowed, not sample.cut_off, score)
        for fault, sample, score in zip(faults, samples, scores, strict=True)
    ]
    return samples[merits.index(max(merits))]


class _MbrGenerator(Generator):
    """Translates a sentence by drawing samples, and keeping the one that agrees best with the others."""

    def __init__(self, model: Model, settings: MbrSettings, corpus: Sequence[Sentence]) -> None:
        super().__init__(model, settings, Sampling(settings.mbr_temperature, top_p=settings.mbr_top_p))
        self._samples, self._seed = settings.mbr or 0, settings.mbr_seed
        self._metric = load_ranking_metric(settings.mbr_metric, settings, model.ranks, corpus, consensus=True)
        self._metric_was_tried = False

    def translate_wave(
        self, wave: Sequence[tuple[Sentence, Condition]], journal: Journal, label: str
    ) -> list[Translation]:
        if not self._metric_was_tried:  # so that a faulty metric fails before any decoding
            try_metric(self._metric, wave[0][0])
            self._metric.release()
            self._metric_was_tried = True
        requests: list[TaskSpec] = [
            (sentence, condition, tuple(sample_seed(self._seed, sentence, condition, n) for n in range(self._samples)))
            for sentence, condition in wave
        ]
        drawn = self.decode(self.tasks(requests), journal, label)
        # A consensus pools all texts of one `Sentence` object, so each condition needs a separate copy.
        sentences = [replace(sentence) for sentence, _ in wave]
        results = score_sentences(self._metric, sentences, [[sample.text for sample in row] for row in drawn], journal)
        self._metric.release()
        return [
            consensus_sample(sentence.src, samples, result["scores"][self._metric.name])
            for sentence, samples, result in zip(sentences, drawn, results, strict=True)
        ]


def generator_for(model: Model, settings: MbrSettings, corpus: Sequence[Sentence]) -> Generator:
    """Return a generator for greedy, beam or MBR decoding, as the settings say. This loads no weights."""
    return _MbrGenerator(model, settings, corpus) if settings.mbr else Generator(model, settings, beams=settings.beams)
