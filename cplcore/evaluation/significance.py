"""Confidence intervals and paired tests, from a bootstrap over documents.

Sentences of one document rise and fall together, so resampling single sentences calls noise significant. But
documents are few, and a plain bootstrap takes the spread among those few for the true one. Each resample's deviation
is therefore stretched by a random factor: the one that turns a normal distribution into Student's t.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from cplcore.evaluation.metrics.base import Statistics
from cplcore.evaluation.results import Estimate
from cplcore.runtime.files import digest

LEVEL = 0.05
ROUNDING = 1e-5  # a model scores the same text this differently in another batch
_RESAMPLES_AT_ONCE = 100


class Bootstrap:
    def __init__(self, units: Sequence[object], resamples: int, test_data: object = None) -> None:
        """`units` names each segment's document. The same units always get the same resamples."""
        numbers: dict[object, int] = {}
        self._unit_of_segment = np.array([numbers.setdefault(unit, len(numbers)) for unit in units])
        self.size = size = len(numbers)
        chance = np.random.default_rng(0)
        self._draws = np.empty((resamples, size), np.uint8)
        for row in self._draws:
            row[:] = np.bincount(chance.integers(size, size=size), minlength=size)

        # Documents of unequal length tell as much as a smaller number of equal ones (Kish's effective size).
        lengths = np.bincount(self._unit_of_segment)
        effective = max(lengths.sum() ** 2 / (lengths**2).sum(), 2)
        self._stretch = np.sqrt(effective / chance.chisquare(effective - 1, resamples))
        if size == 1:
            self._stretch[:] = np.nan
        self._sample = digest([test_data, lengths.tolist(), self._draws[0].tolist(), resamples])

    def estimate(self, rows: Statistics, aggregate: Callable[[Statistics], float], signature: str = "") -> Estimate:
        """`rows` [segments, k] add up over segments, and `aggregate` turns such a sum into the score."""
        sums = np.zeros((self.size, rows.shape[1]))
        np.add.at(sums, self._unit_of_segment, rows)
        score, starts = aggregate(sums.sum(0)), range(0, len(self._draws), _RESAMPLES_AT_ONCE)
        scores = [aggregate(row) for start in starts for row in self._draws[start : start + _RESAMPLES_AT_ONCE] @ sums]
        deviations = (np.array(scores) - score) * self._stretch
        # Documents that all agree have no spread, yet n of them agree in sign by chance once in 2^(n-1) times.
        least_p = 0.5 ** (self.size - 1)
        stored = deviations.round(7).tolist()
        return Estimate(score=score, deviations=stored, sample=self._sample, signature=signature, least_p=least_p)


def ratio(sums: Statistics) -> float:
    """The aggregate of rows that hold a numerator and a denominator."""
    return float(sums[0] / sums[1])


def _distances(estimate: Estimate) -> Statistics:
    """A resample in which the score is undefined counts as far away, which can only widen an interval."""
    return np.nan_to_num(np.abs(estimate.deviations), nan=np.inf)


def margin(estimate: Estimate) -> float:
    """Half the width of the 95% interval around the score."""
    return float(np.quantile(_distances(estimate), 1 - LEVEL, method="higher"))


def p_value(estimate: Estimate) -> float:
    """Two-sided, for the hypothesis that the true value is 0."""
    if math.isnan(estimate.score):
        return 1.0
    as_far = int((_distances(estimate) >= abs(estimate.score) - ROUNDING).sum())
    return max((1 + as_far) / (1 + len(estimate.deviations)), estimate.least_p)


def difference(first: Estimate, second: Estimate) -> Estimate | None:
    """`first` minus `second`, resample by resample. None if they were not measured alike, on the same data."""
    if (first.sample, first.signature) != (second.sample, second.signature):
        return None
    deviations = np.subtract(first.deviations, second.deviations).tolist()
    return first.model_copy(update={"score": first.score - second.score, "deviations": deviations})
