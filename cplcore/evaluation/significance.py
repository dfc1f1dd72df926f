"""Confidence intervals and paired tests, from a bootstrap over documents.

Sentences of one document rise and fall together, so resampling single sentences calls noise significant. But
documents are few, and a plain bootstrap takes the spread among those few for the true one. Each resample's deviation
is therefore stretched by a random factor: the one that turns a normal distribution into Student's t.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cplcore.evaluation.results import Estimate
from cplcore.metrics.base import Statistics
from cplcore.runtime.files import digest

LEVEL = 0.05
ROUNDING = 1e-5  # a model scores the same text this differently in another batch
_RESAMPLES_AT_ONCE = 100
_LEAST_DOCUMENTS = 6  # fewer can never reach the level


def are_enough(documents: Sequence[object]) -> bool:
    """Whether the segments' documents can be a bootstrap's units. Those that stray blank lines make cannot."""
    sizes = Counter(documents).values()
    return len(sizes) >= _LEAST_DOCUMENTS and max(sizes) <= len(documents) / 2


class Bootstrap:
    def __init__(
        self, units: Sequence[object], resamples: int, test_data: object = None, weights: Sequence[float] | None = None
    ) -> None:
        """`units` names each segment's document, and `weights` its share of the score. Equal units get equal draws."""
        numbers: dict[object, int] = {}
        self._unit_of_segment = np.array([numbers.setdefault(unit, len(numbers)) for unit in units])
        self.size = size = len(numbers)
        chance = np.random.default_rng(0)
        self._draws = np.empty((resamples, size), np.uint8)
        for row in self._draws:
            row[:] = np.bincount(chance.integers(size, size=size), minlength=size)

        # Documents of unequal length tell as much as a smaller number of equal ones (Kish's effective size).
        lengths = np.bincount(self._unit_of_segment, weights)
        effective = max(lengths.sum() ** 2 / (lengths**2).sum(), 2)
        self._stretch = np.sqrt(effective / chance.chisquare(effective - 1, resamples))
        if size == 1:
            self._stretch[:] = np.nan
        self._sample = digest([test_data, lengths.tolist(), self._draws[0].tolist(), resamples])

    def estimate(
        self, rows: Statistics, aggregate: Callable[[Statistics], float], signature: str = "", start: int = 0
    ) -> Estimate:
        """`rows` [segments, k], of the segments from `start` on, add up, and `aggregate` turns a sum into the score."""
        sums, units = np.zeros((self.size, rows.shape[1])), self._unit_of_segment[start : start + len(rows)]
        np.add.at(sums, units, rows)
        score, firsts = aggregate(sums.sum(0)), range(0, len(self._draws), _RESAMPLES_AT_ONCE)
        resampled = (row for first in firsts for row in self._draws[first : first + _RESAMPLES_AT_ONCE] @ sums)
        has_any = self._draws[:, np.unique(units)].any(1)
        scores = [aggregate(row) if drawn else math.nan for row, drawn in zip(resampled, has_any, strict=True)]
        deviations = (np.array(scores) - score) * self._stretch
        # Documents that all agree have no spread, yet n of them agree in sign by chance once in 2^(n-1) times.
        least_p = 0.5 ** (self.size - 1)
        stored = deviations.round(7).tolist()
        return Estimate(score=score, deviations=stored, sample=self._sample, signature=signature, least_p=least_p)

    def without_score(self, why: str) -> Estimate:
        return Estimate(score=math.nan, deviations=[math.nan] * len(self._draws), sample=self._sample, not_scored=why)


def mean_estimate(directions: Mapping[str, Estimate], groups: Sequence[Sequence[Estimate]]) -> Estimate:
    """The plain mean, which is undefined if any direction's score is.

    `groups` hold the resamples, one estimate for each direction: within a group, from the same draws.
    """
    if len(directions) == 1:
        return next(iter(directions.values()))
    # Every bootstrap has the same seed. Each group's resamples start at another place, and so are independent.
    deviations = [np.roll(own.deviations, number) for number, group in enumerate(groups) for own in group]
    signatures = {name: directions[name].signature for name in sorted(directions) if directions[name].signature}
    listed = "; ".join(f"{name}: {signature}" for name, signature in signatures.items())
    missing = ", ".join(name for name, own in directions.items() if own.not_scored)
    return Estimate(
        score=sum(own.score for own in directions.values()) / len(directions),
        deviations=np.mean(deviations, 0).round(7).tolist(),
        sample=digest([[name, own.sample] for name, own in directions.items()] + [g[0].sample for g in groups]),
        signature=next(iter(signatures.values())) if len(set(signatures.values())) == 1 else listed,
        least_p=2 * math.prod(max(own.least_p for own in group) / 2 for group in groups),
        not_scored=missing and f"there is no mean, as the metric does not apply to {missing}",
        directions=dict(directions),
    )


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
