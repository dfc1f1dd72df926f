"""The interface of a metric, and how its results are journaled."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from cplcore.corpus.corpus import Segment, Sentence
from cplcore.runtime.journal import Journal

Statistics = NDArray[np.float64]
ScoresByName = dict[str, list[float]]  # each list has a value for each output


class Metric:
    """A metric reports on a test set with `statistics` and `aggregate`, and ranks with `score_candidates`."""

    name: str
    signature: str  # all that a score depends on, besides the texts
    is_journaled = True  # False if the metric is quick, or if its signature could miss a change
    higher_is_better = True
    needs_reference = True
    needs_source = False
    needs_documents = False
    needs_columns = False  # whether it reads the rows' other columns
    rates_documents = False  # True if it rates a document as a whole, so that only documents can be resampled
    tallies: tuple[str, ...] = ()  # what it counts beside the score, such as over-long segments
    left_out: Mapping[str, str] = {}  # the directions of a mix that it cannot score, each with the reason

    def signature_in(self, direction: str) -> str:
        return self.signature

    def prepare(self, test_set: Sequence[Sentence]) -> None:
        """Look at the whole test set, before `statistics` gets it in chunks."""

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        """Return sufficient statistics, [segments, k]. They add up over any set of segments, as resampling needs."""
        raise NotImplementedError

    def aggregate(self, sums: Statistics) -> float:
        """Return the reported score of segments whose statistics add up to `sums`. 0 to 1 is reported as 0 to 100."""
        raise NotImplementedError

    def counts(self, sums: Statistics) -> dict[str, int]:
        """Return the counts that are reported beside the score."""
        return {}

    def passes(self, rows: Statistics) -> list[bool | None]:
        """If the metric has only passed or failed each segment, return which, with None where it does not apply."""
        return []

    def score_candidates(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> ScoresByName:
        """Return scores from 0 to 1 under the metric's name and its parts' names, and 0 or 1 under any `tallies`."""
        raise NotImplementedError

    def release(self) -> None:
        """Free the device's memory. The weights go back to it when they are next needed."""


class RatioMetric(Metric):
    """A metric whose statistics are a sum, the count to divide it by, and then one column for each of `tallies`."""

    scale = 100.0

    def aggregate(self, sums: Statistics) -> float:
        # If nothing was scored, any number would be taken for a result.
        return float(self.scale * sums[0] / sums[1]) if sums[1] else float("nan")

    def counts(self, sums: Statistics) -> dict[str, int]:
        return {name: round(count) for name, count in zip(self.tallies, sums[2:].tolist(), strict=True)}

    def passes(self, rows: Statistics) -> list[bool | None]:
        is_rule = self.scale == 100 and np.isin(rows[:, :2], (0, 1)).all()
        return [bool(passed) if applies else None for passed, applies in rows[:, :2]] if is_rule else []

    def _table(self, rows: Sequence[Sequence[float]]) -> Statistics:
        return np.array(rows, np.float64).reshape(len(rows), 2 + len(self.tallies))


class MeanMetric(RatioMetric):
    """A metric that reports the mean of its `score_candidates`."""

    def applies_to(self, sentence: Sentence) -> bool:
        """Return whether the sentence counts in the mean."""
        return sentence.ref is not None or not self.needs_reference

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        scored = [i for i, sentence in enumerate(sentences) if self.applies_to(sentence)]
        rows = self._table([[0] * (2 + len(self.tallies))] * len(sentences))
        if scored:
            columns = self.score_candidates([sentences[i] for i in scored], [outputs[i] for i in scored])
            rows[scored] = np.transpose([columns[self.name], np.ones(len(scored)), *map(columns.get, self.tallies)])
        return rows


def journal_for(metric: Metric, journal: Journal) -> Journal:
    """Return `journal`, or one that stores nothing if the metric's results must not be stored."""
    return journal if metric.is_journaled else Journal(None, journal.ranks, journal.shown)


def rows_key(metric: Metric, sentences: Sequence[Sentence]) -> Callable[[Sequence[Sentence | Segment]], list[object]]:
    """Return a function that lists what a journal key needs of rows, besides their texts.

    That is their directions in a mix, and their other columns if the metric reads those.
    """
    is_mix = len({sentence.direction for sentence in sentences}) > 1
    return lambda rows: [
        *(row.direction for row in rows if is_mix),
        *(row.fields for row in rows if metric.needs_columns),
    ]
