"""A metric that depends on the languages, over a mix of directions."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from cplcore.corpus.corpus import Sentence
from cplcore.corpus.directions import direction_names
from cplcore.metrics import NotForDirection
from cplcore.metrics.base import ByName, Metric, Statistics
from cplcore.runtime.errors import UserError
from cplcore.settings import Direction


class MixedMetric(Metric):
    """One metric for each direction. Each sees its own sentences alone, so in a chat, one side's turns."""

    def __init__(self, directions: Sequence[Direction], make: Callable[[Direction], Metric]) -> None:
        self._names = direction_names(directions)
        self._parts: dict[str, Metric] = {}
        self.left_out: dict[str, str] = {}
        for direction, name in self._names.items():
            try:
                self._parts[name] = self._parts.get(name) or make(direction)
            except NotForDirection as error:
                self.left_out[name] = str(error)
        if not self._parts:
            require_every_direction(self)
        self._first = first = next(iter(self._parts.values()))
        self.name, self.tallies, self.is_journaled = first.name, first.tallies, first.is_journaled
        self.higher_is_better, self.needs_documents = first.higher_is_better, first.needs_documents
        self.needs_reference, self.needs_source = first.needs_reference, first.needs_source
        self.rates_documents = first.rates_documents

    @cached_property
    def signature(self) -> str:  # type: ignore[override]
        return "; ".join(f"{name}: {part.signature}" for name, part in self._parts.items())

    def signature_in(self, direction: str) -> str:
        return self._parts[direction].signature if direction in self._parts else ""

    def _shares(self, sentences: Sequence[Sentence]) -> Iterator[tuple[Metric, list[int]]]:
        for name, part in self._parts.items():
            if numbers := [n for n, sentence in enumerate(sentences) if self._names[sentence.direction] == name]:
                yield part, numbers

    def prepare(self, test_set: Sequence[Sentence]) -> None:
        for part, numbers in self._shares(test_set):
            part.prepare([test_set[n] for n in numbers])

    def score_candidates(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> ByName:
        columns: dict[str, Statistics] = {}
        for part, numbers in self._shares(sentences):
            scores = part.score_candidates([sentences[n] for n in numbers], [outputs[n] for n in numbers])
            for name, own in scores.items():
                columns.setdefault(name, np.zeros(len(outputs)))[numbers] = own
        return {name: column.tolist() for name, column in columns.items()}

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        """Zeros in a direction that is left out."""
        shares = [
            (numbers, part.statistics([sentences[n] for n in numbers], [outputs[n] for n in numbers]))
            for part, numbers in self._shares(sentences)
        ]
        rows = np.zeros((len(sentences), shares[0][1].shape[1] if shares else 0))
        for numbers, own in shares:
            rows[numbers] = own
        return rows

    def aggregate(self, sums: Statistics) -> float:
        return self._first.aggregate(sums)

    def counts(self, sums: Statistics) -> dict[str, int]:
        return self._first.counts(sums)

    def release(self) -> None:
        for part in self._parts.values():
            part.release()


def require_every_direction(metric: Metric) -> None:
    for direction, reason in metric.left_out.items():
        raise UserError(f"{direction}: {reason}")
