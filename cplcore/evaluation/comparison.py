"""The content of scores.json: each output's scores and faults, and how it differs from the other outputs.

The tables and the page show these same values. None stands for a value that is undefined or cannot be known.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cplcore.evaluation.faults import count_faults, relative_length
from cplcore.evaluation.results import Evaluation, Output
from cplcore.evaluation.significance import LEVEL, Estimate, difference, margin, p_value

JsonDict = dict[str, Any]

MAIN_CONDITIONS = ("", "sent", "ctx")  # all but the rerankings
MAX_LENGTH_RATIO = 1.25  # a ratio above this, or below its inverse, gets a warning

# ---- One score ----


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _score_json(estimate: Estimate, against: Mapping[str, Estimate | None]) -> JsonDict:
    """Describe a score, and test it against each of the others that it can be compared with."""
    result: JsonDict = {"score": finite(estimate.score)}
    if estimate.signature:
        result["signature"] = estimate.signature
    if estimate.not_scored:
        result["not_scored"] = estimate.not_scored
    tests = {name: test for name, other in against.items() if (test := _paired_test(estimate, other))}
    return result | _seeds_json(estimate.seeds) | {"margin": finite(margin(estimate)), "against": tests}


def _seeds_json(by_seed: Mapping[str, float | None]) -> JsonDict:
    if not by_seed:
        return {}
    values = np.array(list(by_seed.values()), float)
    seeds = dict(zip(by_seed, map(finite, values.tolist()), strict=True))
    return {"sd": finite(float(values.std(ddof=1))), "runs": len(values), "seeds": seeds}


def _paired_test(estimate: Estimate, other: Estimate | None) -> JsonDict | None:
    gap = difference(estimate, other) if other else None
    return {"difference": finite(gap.score), "margin": finite(margin(gap)), "p_value": p_value(gap)} if gap else None


def _verdict(test: JsonDict, lower_is_better: bool) -> str:
    if test["difference"] is None:
        return "undefined"
    if test["p_value"] >= LEVEL or test["margin"] is None:
        return "cannot tell"
    return "better" if (test["difference"] < 0) == lower_is_better else "worse"


# ---- One output ----


@dataclass(eq=False)
class Entry:
    """One output of one system, as a report lists it."""

    name: str
    system: str
    condition: str  # or the name of a reranking; empty for a file
    output: Output
    evaluation: Evaluation  # the one that holds the output
    rivals: dict[str, "Entry"] = field(default_factory=dict)  # what it is tested against, by role: sent, baseline

    @cached_property
    def scores(self) -> JsonDict:
        return {
            metric: _score_json(estimate, {r.name: r.output.scores.get(metric) for r in self.rivals.values()})
            for metric, estimate in self.output.scores.items()
        }

    def compare(self, other: "Entry") -> JsonDict:
        """Return the difference from another output, and a verdict, by each metric that measured both alike."""
        return {
            metric: test | {"verdict": _verdict(test, metric in self.evaluation.lower_is_better)}
            for metric, estimate in self.output.scores.items()
            if (test := _paired_test(estimate, other.output.scores.get(metric)))
        }

    @cached_property
    def checks(self) -> JsonDict:
        """The length ratio and the shares of faulty translations; in a mix, also those of each direction."""
        checks, segments = self._check(self.output, range(len(self.output.texts))), defaultdict(list)
        for index, direction in enumerate(self.evaluation.segment_directions):
            segments[direction].append(index)
        if len(segments) > 1:
            checks["directions"] = {name: self._check(self.output, indices) for name, indices in segments.items()}
        return checks

    def _check(self, output: Output, indices: Sequence[int]) -> JsonDict:
        if output.seeds:
            runs = [self._check(run, indices) for run in output.seeds.values()]
            ratios = [run["length_ratio"] for run in runs]
            shares = {fault: _mean([run["shares"][fault] for run in runs]) for fault in runs[0]["shares"]}
            seeds = _seeds_json(dict(zip(output.seeds, ratios, strict=True)))
            return runs[0] | {"length_ratio": _mean(ratios), "shares": shares} | seeds
        texts = [output.texts[index] for index in indices]
        sources = list(map(self.evaluation.sources_to_translate().__getitem__, indices))
        references = [self.evaluation.references[index] for index in indices]
        ratio, relative_to = relative_length(texts, sources, references)
        has_sources = "copied" in output.counts
        faults = count_faults(texts, sources, references, has_sources)
        cut_off = output.counts.get("cut off")
        if cut_off and len(indices) < len(output.texts):  # release 1 stored only the total
            cut_off = sum(output.cut_off[index] for index in indices) if output.cut_off else None
        counts = {"cut off": cut_off, "empty": faults["empty"], "copied": faults["copied"] if has_sources else None}
        shares = {fault: None if n is None else n / max(faults.total(), 1) for fault, n in counts.items()}
        return {"length_ratio": finite(ratio), "relative_to": relative_to, "shares": shares}

    @cached_property
    def length_problems(self) -> dict[str, str]:
        """How far off the length is, in each direction where it is too far. Outside a mix, the direction is ""."""

        def by_direction(entry: Entry | None) -> JsonDict:
            return entry.checks.get("directions", {"": entry.checks}) if entry else {}

        problems = {}
        for direction, checks in by_direction(self).items():
            ratio, compared_with = checks["length_ratio"], "its references"
            if checks["relative_to"] == "sources":  # languages differ in length, so only another output can tell
                baseline_ratio = by_direction(self.rivals.get("baseline")).get(direction, {}).get("length_ratio")
                ratio = ratio / baseline_ratio if baseline_ratio and ratio is not None else None
                compared_with = "the baseline"
            if ratio is not None and not 1 / MAX_LENGTH_RATIO <= ratio <= MAX_LENGTH_RATIO:
                where = f" in {direction}" if direction else ""
                problems[direction] = f"{ratio:.2f} times as long as {compared_with}{where}"
        return problems

    @property
    def length_warning(self) -> str | None:
        return f"{self.name} is {', and '.join(self.length_problems.values())}" if self.length_problems else None


def _mean(values: list[Any]) -> float | None:
    return None if None in values else fmean(values)


# ---- Which output is compared with which ----


def list_entries(evaluations: Mapping[str, Evaluation], baselines: Sequence[str], standalone: bool) -> list[Entry]:
    """Return all outputs of the evaluations, each with its rivals. The arguments are those of `Report`."""
    by_label = defaultdict(list)
    for label, evaluation in evaluations.items():
        for key, output in evaluation.outputs.items():
            name, system, condition = key if standalone else f"{label} ({key})", label, key
            if evaluation.of_files:
                system, condition = output.system or key, output.condition
                system = system if standalone else f"{label} ({system})"
            by_label[label].append(Entry(name, system, condition, output, evaluation))
    entries = [entry for group in by_label.values() for entry in group]
    baseline_systems = [_baseline_first(by_label[label])[0].system for label in baselines if label in by_label]
    baseline_entries = [entry for system in baseline_systems for entry in entries if entry.system == system]
    for entry in entries:
        for other in entries:
            if other.system == entry.system and other.condition == "sent" and entry.condition != "sent":
                entry.rivals["sent"] = other
        comparable = [other for other in baseline_entries if _test_set_hashes(other) == _test_set_hashes(entry)]
        if comparable and comparable[0].system != entry.system:
            entry.rivals["baseline"] = next((e for e in comparable if e.condition == entry.condition), comparable[0])
    return entries


def _baseline_first(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: entry.output.system != entry.evaluation.baseline)


def _test_set_hashes(entry: Entry) -> set[str]:
    return {estimate.sample for estimate in entry.output.scores.values()}


def main_rivals(entries: Sequence[Entry]) -> dict[Entry, Entry]:
    """Return what each output's verdict is against: the baseline's output, or with only one system, its `sent` one."""
    role = "baseline" if any("baseline" in entry.rivals for entry in entries) else "sent"
    return {entry: entry.rivals[role] for entry in entries if role in entry.rivals}


def featured_entry(entries: Sequence[Entry]) -> Entry:
    """Return the output that a report opens on: the last system's, as recipes end with the one that they are about."""
    rivals = main_rivals(entries)
    return max(reversed(rivals), key=lambda entry: entry.condition in MAIN_CONDITIONS, default=entries[-1])


def differences_json(entries: Sequence[Entry], by_direction: Mapping[str, Sequence[Entry]]) -> JsonDict:
    narrowed = {(direction, entry.name): entry for direction, group in by_direction.items() for entry in group}
    differences: JsonDict = {}
    for entry, rival in main_rivals(entries).items():
        differences[entry.name] = {"against": rival.name, "metrics": entry.compare(rival)}
        if len(directions := entry.evaluation.directions) > 1:
            tests = {name: narrowed[name, entry.name].compare(narrowed[name, rival.name]) for name in directions}
            differences[entry.name]["directions"] = tests
    return differences


# ---- Gains segment by segment ----


class SegmentGains(NamedTuple):
    """What one output gains over another on each segment, by the lead metric."""

    title: str
    entry: Entry
    against: Entry
    gains: NDArray[np.float64]


def segment_gains(evaluations: Iterable[Evaluation], entries: Sequence[Entry]) -> Iterator[SegmentGains]:
    """Yield the gains of each model's `ctx` over its `sent`, and of each file over the baseline."""
    for evaluation in evaluations:
        group = _baseline_first(entry for entry in entries if entry.evaluation is evaluation)
        for entry in group[1:]:
            if not entry.condition:
                against, title = group[0], f"{entry.name} against {group[0].name}"
            elif entry.condition == "ctx" and "sent" in entry.rivals:
                against, title = entry.rivals["sent"], f"{entry.system}: ctx against sent"
            else:
                continue
            if entry.output.seeds:
                title += f", seed {next(iter(entry.output.seeds))}"
            gains = np.subtract(entry.output.segment_merits, against.output.segment_merits)
            yield SegmentGains(title, entry, against, gains)


def five_bins(gains: ArrayLike) -> dict[str, int]:
    """Count the gains in the bins of the paper's Figure 3. A gain is in points of the metric; NaN is in no bin."""
    gain = np.asarray(gains, np.float64).round(9)
    masks = {
        "clearly better": gain >= 1,
        "better": (gain >= 0.5) & (gain < 1),
        "on par": np.abs(gain) < 0.5,
        "worse": (gain <= -0.5) & (gain > -1),
        "clearly worse": gain <= -1,
    }
    return {name: int(mask.sum()) for name, mask in masks.items()}


def bins_json(pair: SegmentGains) -> JsonDict:
    evaluation = pair.against.evaluation
    bins: JsonDict = {"against": pair.against.name, "metric": evaluation.lead_metric, "segments": five_bins(pair.gains)}
    if len(evaluation.directions) > 1:
        directions = np.array(evaluation.segment_directions)
        bins["directions"] = {name: five_bins(pair.gains[directions == name]) for name in evaluation.directions}
    return bins


# ---- The use of context ----


def cxmi_json(evaluation: Evaluation) -> JsonDict:
    control = {"other document": evaluation.cxmi["other document"]}
    cxmi = {key: _score_json(estimate, {} if key in control else control) for key, estimate in evaluation.cxmi.items()}
    if len(evaluation.directions) > 1:
        cxmi["directions"] = {name: cxmi_json(evaluation.in_direction(name)) for name in evaluation.directions}
    return cxmi


def contrastive_json(evaluation: Evaluation) -> JsonDict:
    test_sets: JsonDict = {}
    for accuracy in evaluation.contrastive:
        sent = {"sent": accuracy.by_context.get("sent")}
        scores = {key: _score_json(e, {} if key in sent else sent) for key, e in accuracy.by_context.items()}
        test_sets.setdefault(accuracy.test_set, {})[accuracy.part] = {"items": accuracy.items, **scores}
    return test_sets
