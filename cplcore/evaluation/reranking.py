"""Choosing, for each sentence, between its translations under the two conditions. True stands for ctx."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from cplcore.corpus.corpus import Corpus, Sentence, with_references
from cplcore.decoding.generator import Translation
from cplcore.evaluation.comparison import rerank
from cplcore.evaluation.scorecard import merits, statistics_of
from cplcore.method import CONDITIONS, Condition
from cplcore.metrics.base import Metric
from cplcore.metrics.loading import load_metric
from cplcore.metrics.mixed import require_every_direction
from cplcore.model.likelihood import answer_logprobs
from cplcore.model.model import Model
from cplcore.runtime.errors import UserError
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricSettings, QualitySettings

_T = TypeVar("_T")
ByCondition = Mapping[Condition, Sequence[Translation]]


def chosen(by_condition: Mapping[Condition, Sequence[_T]], choices: Sequence[bool]) -> list[_T]:
    return [by_condition["ctx" if choice else "sent"][number] for number, choice in enumerate(choices)]


def require_both(conditions: Sequence[str], corpus: Corpus) -> None:
    if len(conditions) < len(CONDITIONS):
        raise UserError(f"--rerank needs both conditions, but {corpus.name} has no documents; give --docs")


def by_probability(model: Model, sentences: Sequence[Sentence], outputs: ByCondition, journal: Journal) -> list[bool]:
    """By each output's log-probability under the prompt that it came from."""
    sent, ctx = outputs["sent"], outputs["ctx"]
    as_decoded = with_references(sentences, [own.text for own in ctx])  # target context was the model's own output
    scores = np.zeros((2, len(sentences)))
    for cut_off in (False, True):  # where only one of the two was cut off, no score is needed
        numbers = [n for n, own in enumerate(sent) if own != ctx[n] and own.cut_off == ctx[n].cut_off == cut_off]
        completions = [
            (model.prompter.prompt(as_decoded[number], condition), outputs[condition][number].text)
            for condition in CONDITIONS
            for number in numbers
        ]
        scores[:, numbers] = answer_logprobs(model, journal, completions, "rerank", cut_off).reshape(2, -1)
    return rerank(sentences, [sent, ctx], list(scores))


def quality_estimator(settings: QualitySettings, ranks: Ranks, sentences: Sequence[Sentence]) -> Metric:
    metric = load_metric(settings.qe_metric, settings.part(MetricSettings), ranks, sentences)
    require_every_direction(metric)
    if metric.needs_reference:
        raise UserError(f"--qe-metric {settings.qe_metric} needs references; reranking takes one that does not")
    return metric


def by_quality(metric: Metric, sentences: Sequence[Sentence], outputs: ByCondition, journal: Journal) -> list[bool]:
    both, unseen = [outputs["sent"], outputs["ctx"]], with_references(sentences, [None] * len(sentences))
    rows = statistics_of("rerank", metric, unseen, [[output.text for output in own] for own in both], journal)
    metric.release()
    return rerank(sentences, both, [merits(metric, own) for own in rows])
