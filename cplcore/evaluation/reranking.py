"""Choosing, for each sentence, between its translations under the two conditions. True stands for ctx."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from cplcore.corpus.corpus import Corpus, Sentence, with_references
from cplcore.evaluation.comparison import rerank
from cplcore.evaluation.metrics.base import Metric
from cplcore.evaluation.metrics.loading import load_metric
from cplcore.evaluation.metrics.mixed import require_every_direction
from cplcore.evaluation.scorecard import merits, statistics_of
from cplcore.evaluation.settings import MetricSettings, QualitySettings
from cplcore.model.likelihood import answer_logprobs
from cplcore.model.model import Model
from cplcore.prompts.settings import CONDITIONS
from cplcore.runtime.errors import UserError
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks

_T = TypeVar("_T")
ByCondition = Mapping[str, Sequence[str]]


def chosen(by_condition: Mapping[str, Sequence[_T]], choices: Sequence[bool]) -> list[_T]:
    return [by_condition["ctx" if choice else "sent"][number] for number, choice in enumerate(choices)]


def require_both(conditions: Sequence[str], corpus: Corpus) -> None:
    if len(conditions) < len(CONDITIONS):
        raise UserError(f"--rerank needs both conditions, but {corpus.name} has no documents; give --docs")


def by_probability(model: Model, sentences: Sequence[Sentence], texts: ByCondition, journal: Journal) -> list[bool]:
    """By each output's log-probability under the prompt that it came from."""
    differing = [number for number in range(len(sentences)) if texts["sent"][number] != texts["ctx"][number]]
    as_decoded = with_references(sentences, texts["ctx"])  # target context was the model's own output
    completions = [
        (model.prompter.prompt(as_decoded[number], condition), texts[condition][number])
        for condition in CONDITIONS
        for number in differing
    ]
    scores = np.zeros((2, len(sentences)))
    scores[:, differing] = answer_logprobs(model, journal, completions, "rerank").reshape(2, -1)
    return rerank(sentences, [texts["sent"], texts["ctx"]], list(scores))


def quality_estimator(settings: QualitySettings, ranks: Ranks, sentences: Sequence[Sentence]) -> Metric:
    metric = load_metric(settings.qe_metric, settings.part(MetricSettings), ranks, sentences)
    require_every_direction(metric)
    if metric.needs_reference:
        raise UserError(f"--qe-metric {settings.qe_metric} needs references; reranking takes one that does not")
    return metric


def by_quality(metric: Metric, sentences: Sequence[Sentence], texts: ByCondition, journal: Journal) -> list[bool]:
    outputs, unseen = [texts["sent"], texts["ctx"]], with_references(sentences, [None] * len(sentences))
    rows = statistics_of("rerank", metric, unseen, outputs, journal)
    metric.release()
    return rerank(sentences, outputs, [merits(metric, own) for own in rows])
