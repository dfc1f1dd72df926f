"""What every metric offers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from cplcore.corpus.corpus import Sentence
from cplcore.corpus.formats.segment import Segment
from cplcore.runtime.journal import Journal

Statistics = NDArray[np.float64]
ByName = dict[str, list[float]]  # under each name, a figure for each output


class Metric(Protocol):
    """Metrics inherit from this, for its defaults."""

    name: str
    signature: str  # all that a score depends on, besides the texts
    is_journaled: bool = True  # not if it is quick, or if its signature could miss a change
    higher_is_better: bool = True
    needs_reference: bool = True
    needs_source: bool = False
    needs_documents: bool = False
    rates_documents: bool = False  # each as a whole, so that its segments are no sample
    tallies: tuple[str, ...] = ()  # what it counts beside the score, such as over-long segments
    left_out: Mapping[str, str] = {}  # the directions of a mix that it does not apply to, and why

    def signature_in(self, direction: str) -> str:
        return self.signature

    def prepare(self, test_set: Sequence[Sentence]) -> None:
        """See the whole, before `statistics` gets its parts."""
        return

    def score_candidates(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> ByName:
        """If it `can_rank`: scores from 0 to 1 under its name and those of its parts, and 0 or 1 under any tallies."""
        raise NotImplementedError

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        """[segments, k]: figures that add up over any set of segments, which is what resampling needs."""

    def aggregate(self, sums: Statistics) -> float:
        """The reported score of segments whose statistics add up to `sums` [k]. A 0 to 1 scale is times 100."""

    def counts(self, sums: Statistics) -> dict[str, int]:
        """What else the statistics tell, such as how many segments were too long."""
        return {}

    def release(self) -> None:
        """Free the device's memory. The weights go back to it when they are next needed."""
        return


class RatioMetric(Metric):
    """A metric whose statistics are a sum, the count to divide it by, and then one column for each of `tallies`."""

    scale = 100.0

    def aggregate(self, sums: Statistics) -> float:
        """NaN where nothing was scored: any number would be taken for a result."""
        return float(self.scale * sums[0] / sums[1]) if sums[1] else float("nan")

    def counts(self, sums: Statistics) -> dict[str, int]:
        return {name: round(count) for name, count in zip(self.tallies, sums[2:].tolist(), strict=True)}

    def _table(self, rows: Sequence[Sequence[float]]) -> Statistics:
        return np.array(rows, np.float64).reshape(len(rows), 2 + len(self.tallies))


def mix_key(sentences: Sequence[Sentence]) -> Callable[[Iterable[Sentence | Segment]], list[object]]:
    """What rows add to their key in a journal: in a mix, their directions. One direction is in the signature."""
    is_mix = len({sentence.direction for sentence in sentences}) > 1
    return lambda rows: [row.direction for row in rows] if is_mix else []


def journal_for(metric: Metric, journal: Journal) -> Journal:
    return journal if metric.is_journaled else Journal(None, journal.ranks, journal.shown)
