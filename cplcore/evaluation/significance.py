"""Confidence intervals and paired tests, from a bootstrap over documents.

Sentences of one document rise and fall together, so resampling single sentences calls noise significant. But
documents are few, and a plain bootstrap takes the spread among those few for the true one. Each resample's deviation
is therefore stretched by a random factor: the one that turns a normal distribution into Student's t.

A "unit" is what the bootstrap draws: a document, or a segment where documents are too few.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from cplcore.corpus.corpus import Sentence
from cplcore.corpus.directions import by_direction
from cplcore.metrics.base import Statistics
from cplcore.runtime.files import digest

LEVEL = 0.05
_ROUNDING = 1e-5  # a model's scores of one text differ by this much from batch to batch
_RESAMPLES_AT_ONCE = 100
_MIN_DOCUMENTS = 6  # fewer can never reach the level

# ---- A score with its resamples ----


class Estimate(BaseModel):
    # A score may be NaN, such as the accuracy of names in a text that has none.
    model_config = ConfigDict(ser_json_inf_nan="constants")

    score: float
    deviations: list[float]  # each resample's score minus `score`
    sample: str  # a hash of the test data and the resamples: estimates that share it can be compared in pairs
    signature: str = ""
    least_p: float = 0.0  # the lowest p-value that this number of units can support
    not_scored: str = ""  # why the metric does not apply
    directions: dict[str, "Estimate"] = {}  # if this is a mean over several directions
    seeds: dict[str, float] = Field(default={}, exclude=True)  # if this is a mean over a recipe's seeds


def _distances(estimate: Estimate) -> Statistics:
    """A resample in which the score is undefined counts as far away, which can only widen an interval."""
    return np.nan_to_num(np.abs(estimate.deviations), nan=np.inf)


def margin(estimate: Estimate) -> float:
    """Return half the width of the 95% interval around the score."""
    return float(np.quantile(_distances(estimate), 1 - LEVEL, method="higher"))


def p_value(estimate: Estimate) -> float:
    """Return the two-sided p-value of the hypothesis that the true value is 0."""
    if math.isnan(estimate.score):
        return 1.0
    as_extreme = int((_distances(estimate) >= abs(estimate.score) - _ROUNDING).sum())
    return max((1 + as_extreme) / (1 + len(estimate.deviations)), estimate.least_p)


def difference(first: Estimate, second: Estimate) -> Estimate | None:
    """Return `first` minus `second`, resample by resample, or None if their data or signatures differ."""
    if (first.sample, first.signature) != (second.sample, second.signature):
        return None
    deviations = np.subtract(first.deviations, second.deviations).tolist()
    return first.model_copy(update={"score": first.score - second.score, "deviations": deviations})


# ---- The bootstrap ----


def are_enough_documents(docs: Sequence[object]) -> bool:
    """Return whether the segments' documents can be the units. Those that a few stray blank lines make cannot."""
    sizes = Counter(docs).values()
    return len(sizes) >= _MIN_DOCUMENTS and max(sizes) <= len(docs) / 2


def ratio(sums: Statistics) -> float:
    """Aggregate statistics that are a numerator and a denominator."""
    return float(sums[0] / sums[1])


class Bootstrap:
    """Draws from a fixed seed. `units` names each segment's unit, and `weights` gives its share of the score."""

    def __init__(
        self, units: Sequence[object], resamples: int, test_data: object = None, weights: Sequence[float] | None = None
    ) -> None:
        unit_ids: dict[object, int] = {}
        self._unit_ids = np.array([unit_ids.setdefault(unit, len(unit_ids)) for unit in units])
        self.size = size = len(unit_ids)
        rng = np.random.default_rng(0)
        self._draws = np.empty((resamples, size), np.uint8)  # how often each resample holds each unit
        for row in self._draws:
            row[:] = np.bincount(rng.integers(size, size=size), minlength=size)

        # Documents of unequal length tell as much as a smaller number of equal ones (Kish's effective size).
        lengths = np.bincount(self._unit_ids, weights)
        effective_size = max(lengths.sum() ** 2 / (lengths**2).sum(), 2)
        self._stretch = np.sqrt(effective_size / rng.chisquare(effective_size - 1, resamples))
        if size == 1:
            self._stretch[:] = np.nan
        self._sample = digest([test_data, lengths.tolist(), self._draws[0].tolist(), resamples])

    def estimate(
        self, rows: Statistics, aggregate: Callable[[Statistics], float], signature: str = "", start: int = 0
    ) -> Estimate:
        """Score the segments from `start` on. `aggregate` turns the sum of their `rows` [segments, k] into a score."""
        sums, unit_ids = np.zeros((self.size, rows.shape[1])), self._unit_ids[start : start + len(rows)]
        np.add.at(sums, unit_ids, rows)
        score, offsets = aggregate(sums.sum(0)), range(0, len(self._draws), _RESAMPLES_AT_ONCE)
        resampled = (row for offset in offsets for row in self._draws[offset : offset + _RESAMPLES_AT_ONCE] @ sums)
        has_segments = self._draws[:, np.unique(unit_ids)].any(1)
        scores = [aggregate(row) if drawn else math.nan for row, drawn in zip(resampled, has_segments, strict=True)]
        deviations = ((np.array(scores) - score) * self._stretch).round(7).tolist()
        # Documents that all agree have no spread, yet n of them agree in sign by chance once in 2^(n-1) times.
        least_p = 0.5 ** (self.size - 1)
        return Estimate(score=score, deviations=deviations, sample=self._sample, signature=signature, least_p=least_p)

    def without_score(self, why: str) -> Estimate:
        return Estimate(score=math.nan, deviations=[math.nan] * len(self._draws), sample=self._sample, not_scored=why)


# ---- Several directions ----


def mean_of_directions(directions: Mapping[str, Estimate], groups: Sequence[Sequence[Estimate]]) -> Estimate:
    """Return the unweighted mean, which is undefined if any direction's score is.

    Its resamples come from `groups`, which have an estimate for each direction. A group's estimates share their draws.
    """
    if len(directions) == 1:
        return next(iter(directions.values()))
    # Every bootstrap has the same seed. Shifting each group's resamples by another amount makes them independent.
    deviations = [np.roll(estimate.deviations, shift) for shift, group in enumerate(groups) for estimate in group]
    signatures = {name: directions[name].signature for name in sorted(directions) if directions[name].signature}
    listed = "; ".join(f"{name}: {signature}" for name, signature in signatures.items())
    missing = ", ".join(name for name, estimate in directions.items() if estimate.not_scored)
    return Estimate(
        score=sum(estimate.score for estimate in directions.values()) / len(directions),
        deviations=np.mean(deviations, 0).round(7).tolist(),
        sample=digest([[name, e.sample] for name, e in directions.items()] + [group[0].sample for group in groups]),
        signature=next(iter(signatures.values())) if len(set(signatures.values())) == 1 else listed,
        least_p=2 * math.prod(max(estimate.least_p for estimate in group) / 2 for group in groups),
        not_scored=f"there is no mean, as the metric does not apply to {missing}" if missing else "",
        directions=dict(directions),
    )


class Resampling:
    """A test set's bootstraps. Each direction gets the one that it would get alone.

    For the mean, directions that share units are drawn together, and all others independently. Only the `counted`
    segments take part. With `whole_documents`, documents are the units however few they are.
    """

    def __init__(
        self, sentences: Sequence[Sentence], counted: Sequence[int], resamples: int, whole_documents: bool = False
    ) -> None:
        self.directions = [""] * len(sentences)  # each segment's direction
        self.segments: dict[str, list[int]] = {}  # each direction's counted segments, if it has any
        counted_set = set(counted)
        for name, indices in by_direction(sentences).items():
            for index in indices:
                self.directions[index] = name
                if index in counted_set:
                    self.segments.setdefault(name, []).append(index)

        self._bootstraps: dict[str, Bootstrap] = {}
        units: dict[int, object] = {}  # by segment
        for name, indices in self.segments.items():
            docs = [sentences[index].doc for index in indices]
            by_document = are_enough_documents(docs) or (whole_documents and None not in docs)
            units |= zip(indices, docs if by_document else indices, strict=True)
            texts = [(sentences[i].src, sentences[i].ref, *sentences[i].segment.more_refs) for i in indices]
            test_data = list(zip(*zip_longest(*texts), strict=True))  # padded to one width, as stored results hash it
            self._bootstraps[name] = Bootstrap([units[index] for index in indices], resamples, test_data)

        if len(self.segments) > 1:
            units = self._merge_repeated_texts(sentences, units)
        self._groups: list[tuple[list[str], Bootstrap]] = []
        for group in self._linked_directions(units):
            bootstrap = self._bootstraps[group[0]]
            if len(group) > 1:
                indices = [index for name in group for index in self.segments[name]]
                weights = [1 / len(self.segments[self.directions[index]]) for index in indices]
                bootstrap = Bootstrap([units[index] for index in indices], resamples, weights=weights)
            self._groups.append((group, bootstrap))
        nouns = {
            "segments, for want of enough documents" if isinstance(u, int) else "documents" for u in units.values()
        }
        size = sum(bootstrap.size for _, bootstrap in self._groups)
        self.description = f"{resamples} resamples of {size} {' or '.join(sorted(nouns))}"

    def _merge_repeated_texts(self, sentences: Sequence[Sentence], units: Mapping[int, object]) -> dict[int, object]:
        """Make one unit of a text that comes again in another direction, or reversed: it is hard or easy in both."""
        members = defaultdict(list)
        for index, unit in units.items():
            members[unit].append(index)
        merged: dict[int, object] = {}
        unit_by_text: dict[object, object] = {}
        repeats = Counter[object]()  # within one direction, a repeated text stays a separate unit
        for unit, indices in members.items():
            direction, keys = self.directions[indices[0]], []
            sources, references = zip(*((sentences[i].src, sentences[i].ref) for i in indices), strict=True)
            for text in filter(any, dict.fromkeys([sources, references])):
                repeats[direction, text] += 1
                keys.append((text, repeats[direction, text]))
            first_unit = next((unit_by_text[key] for key in keys if key in unit_by_text), unit)
            unit_by_text |= dict.fromkeys(keys, first_unit)
            merged |= dict.fromkeys(indices, first_unit)
        return merged

    def _linked_directions(self, units: Mapping[int, object]) -> list[list[str]]:
        """Return the directions in groups, so that no two groups share a unit."""
        groups: list[tuple[list[str], set[object]]] = []
        for name, indices in self.segments.items():
            names, group_units = [name], {units[index] for index in indices}
            for linked in [group for group in groups if not group_units.isdisjoint(group[1])]:
                groups.remove(linked)
                names, group_units = linked[0] + names, linked[1] | group_units
            groups.append((names, group_units))
        return [names for names, _ in groups]

    def estimate(
        self,
        rows: Statistics,
        aggregate: Callable[[Statistics], float],
        signature_in: Callable[[str], str] = lambda _: "",
        left_out: Mapping[str, str] | None = None,
    ) -> Estimate:
        """Return the one direction's estimate, or the mean of several. There are `rows` for all segments."""
        directions = {}
        for name, indices in self.segments.items():
            if left_out and name in left_out:
                directions[name] = self._bootstraps[name].without_score(left_out[name])
            else:
                directions[name] = self._bootstraps[name].estimate(rows[indices], aggregate, signature_in(name))
        groups = []
        for group, bootstrap in self._groups:
            start, estimates = 0, []
            for name in group:
                if len(group) == 1 or directions[name].not_scored:
                    estimates.append(directions[name])
                else:
                    estimates.append(bootstrap.estimate(rows[self.segments[name]], aggregate, start=start))
                start += len(self.segments[name])
            groups.append(estimates)
        return mean_of_directions(directions, groups)
