"""A candidate's consensus: its mean score with each of its sentence's other candidates as the reference."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from math import fsum
from typing import NamedTuple

from cplcore.corpus.corpus import Document, Sentence, with_references
from cplcore.metrics.base import ByName, Metric, Statistics
from cplcore.runtime.errors import UserError

_PAIRS_AT_ONCE = 2**15  # bounds the memory. A sentence is never split, so a metric can prepare each text once


class _Comparison(NamedTuple):
    places: list[int]  # of the outputs that have one text
    sentence: Sentence  # with another text as its reference
    votes: int  # the other outputs that have that text


def consensus_name(name: str) -> str:
    return f"{name} consensus"


class Consensus(Metric):
    """It only ranks. A sentence's candidates come side by side, and the corpus's references stay unseen."""

    needs_reference = False

    def __init__(self, metric: Metric) -> None:
        if not metric.needs_reference:
            raise UserError(
                f"the metric {metric.name} reads no reference, so it cannot compare one output with another"
            )
        self._metric, self.name = metric, metric.name
        self.tallies, self.is_journaled = metric.tallies, metric.is_journaled
        self._without_references: dict[Document, Document] = {}

    @property
    def signature(self) -> str:  # type: ignore[override]
        return f"{self._metric.signature}|consensus"

    def release(self) -> None:
        self._metric.release()

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        raise NotImplementedError

    def aggregate(self, sums: Statistics) -> float:
        raise NotImplementedError

    def _comparisons(self, sentence: Sentence, texts: dict[int, str]) -> Iterator[_Comparison]:
        """Each two distinct texts once. An empty one is no reference, and a lone one is compared with itself."""
        if sentence.document not in self._without_references:
            self._without_references[sentence.document] = with_references([sentence], [None])[0].document
        document, places = self._without_references[sentence.document], defaultdict(list)
        for place, text in texts.items():
            places[text].append(place)
        votes = Counter(text for text in texts.values() if text.strip())
        judged_by = {text: replace(sentence, ref=text, document=document) for text in places}
        for text, own in places.items():
            for reference, count in (votes - Counter([text]) or {text: 1}).items():
                yield _Comparison(own, judged_by[reference], count)

    def _batches(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Iterator[list[_Comparison]]:
        batch: list[_Comparison] = []
        for _, places in groupby(range(len(outputs)), lambda place: id(sentences[place])):
            if len(batch) >= _PAIRS_AT_ONCE:
                yield batch
                batch = []
            texts = {place: outputs[place] for place in places}
            batch += self._comparisons(sentences[min(texts)], texts)
        yield batch

    def score_candidates(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> ByName:
        columns = defaultdict[str, list[float]](lambda: [0.0] * len(outputs))
        for batch in self._batches(sentences, outputs):
            texts = [outputs[comparison.places[0]] for comparison in batch]
            scores = self._metric.score_candidates([comparison.sentence for comparison in batch], texts)
            for places, group in groupby(enumerate(batch), lambda numbered: numbered[1].places):
                votes = {row: comparison.votes for row, comparison in group}
                for name, column in scores.items():
                    mean = fsum(column[row] * count for row, count in votes.items()) / sum(votes.values())
                    for place in places:
                        # A tally that holds only against some references is theirs.
                        columns[name][place] = float(mean == 1) if name in self.tallies else mean
        return dict(columns)
