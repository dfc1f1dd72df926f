"""Scoring each sentence's candidates, over the ranks and resumable."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from cplcore.corpus.corpus import Sentence
from cplcore.metrics.base import Metric, journal_for, mix_key
from cplcore.metrics.consensus import Consensus
from cplcore.metrics.loading import MetricChoice, load_metric
from cplcore.runtime.files import digest
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricModels, MetricSettings

# Sentences that are scored together: enough to fill batches, and few enough to lose to a kill.
SCORED_TOGETHER = {"cpu": 16, "cuda": 96}


def ranking_metric(
    choice: MetricChoice, settings: MetricModels, ranks: Ranks, sentences: Iterable[Sentence], consensus: bool
) -> Metric:
    settings = settings.for_ranking(ranks.device.type)
    metric = load_metric(choice, settings.part(MetricSettings), ranks, sentences, to_rank=True)
    return Consensus(metric) if consensus else metric


def try_metric(metric: Metric, sentence: Sentence) -> None:
    """Score once: whatever is wrong with the metric shows now, not after hours of sampling."""
    metric.score_candidates([sentence], [sentence.ref or sentence.src])


def score_sentences(
    metric: Metric, sentences: Sequence[Sentence], texts: Sequence[Sequence[str]], journal: Journal
) -> list[dict[str, Any]]:
    """For each sentence, `scores` of its candidates by metric, and `tallies`."""
    documents, directions = {id(sentence.document): sentence.document for sentence in sentences}, mix_key(sentences)
    hashes = {
        key: digest([metric.name, metric.signature, [(row.doc, row.src, row.ref) for row in rows], *directions(rows)])
        for key, rows in documents.items()
    }
    keys = [digest([hashes[id(s.document)], s.index, own]) for s, own in zip(sentences, texts, strict=True)]

    def work(numbers: list[int]) -> Iterator[tuple[int, dict[str, Any]]]:
        size = SCORED_TOGETHER[journal.ranks.device.type]
        for start in range(0, len(numbers), size):
            batch = numbers[start : start + size]
            owners = [sentences[n] for n in batch for _ in texts[n]]
            columns = metric.score_candidates(owners, [text for n in batch for text in texts[n]])
            unread = {name: iter(column) for name, column in columns.items()}
            for number in batch:
                own = {name: list(islice(column, len(texts[number]))) for name, column in unread.items()}
                tallies = {name: round(sum(own.pop(name))) for name in metric.tallies if name in own}
                yield number, {"scores": own, "tallies": tallies}

    return journal_for(metric, journal).map(keys, work, f"score ({metric.name})", "sentence")
