"""The figures of scores.json, arranged as tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cplcore.evaluation.report.formats import Cell, Number, Table
from cplcore.evaluation.report.spread import spread_of
from cplcore.evaluation.results import Evaluation, Output
from cplcore.evaluation.significance import LEVEL

Published = Mapping[str, Mapping[str, Mapping[str, float]]]  # by system, output and metric
Figures = Mapping[str, Any]

PUBLISHED = " (published)"
_MAIN_OUTPUTS = ("", "sent", "ctx")
_MARKS = {"baseline": "*", "sent": "†"}


class Entry(NamedTuple):
    """One output of one system."""

    name: str  # in scores.json
    system: str
    key: str  # a condition or a reranking; empty for a file
    output: Output
    evaluation: Evaluation  # that holds it


Rivals = Mapping[str, Mapping[str, Entry]]  # for each entry's name, what it was tested against, by role
Grid = dict[tuple[str, ...], dict[str, Number]]  # by a row's labels, such as system and output, then by column


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _number(figures: Figures, rivals: Mapping[str, str], digits: int = 2) -> Number:
    tests = figures["against"]
    p_values = {role: tests[name]["p_value"] for role, name in rivals.items() if name in tests}
    marks = "".join(mark for role, mark in _MARKS.items() if p_values.get(role, 1) < LEVEL)
    return Number(figures["score"], digits, figures["margin"], marks, p_values, **spread_of(figures))


def score_grid(systems: Figures, published: Published, entries: Sequence[Entry], rivals: Rivals) -> Grid:
    grid: Grid = {}
    for system in _distinct([*(entry.system for entry in entries), *published]):
        for entry in (entry for entry in entries if entry.system == system):
            names = {role: rival.name for role, rival in rivals[entry.name].items()}
            own = systems[entry.name]
            grid[system, entry.key] = {metric: _number(figures, names) for metric, figures in own.items()}
        for key, values in published.get(system, {}).items():
            grid[system + PUBLISHED, key] = {metric: Number(value) for metric, value in values.items()}
    return grid


def with_best(column: list[Cell], lower_is_better: bool) -> list[Cell]:
    """Published figures, which have no margin, come from other data and do not compete."""
    ours = [c for c in column if isinstance(c, Number) and c.value is not None and c.margin is not None]
    best = (min if lower_is_better else max)((cell.value or 0 for cell in ours), default=None)
    return [
        replace(c, is_best=True) if len(ours) > 1 and isinstance(c, Number) and c in ours and c.value == best else c
        for c in column
    ]


def metric_heading(name: str, lower_is_better: bool) -> str:
    return name + " (lower is better)" * lower_is_better


def main_table(grid: Grid, lower_is_better: set[str], title: str, note: str) -> Table:
    """A row a system, and each metric under each condition."""
    systems = _distinct(system for system, key in grid if key in _MAIN_OUTPUTS)
    columns = {}
    for metric in _distinct(metric for own in grid.values() for metric in own):
        for key in _MAIN_OUTPUTS:
            cells: list[Cell] = [grid.get((system, key), {}).get(metric, "") for system in systems]
            if any(cells):
                name = metric_heading(f"{metric} {key}".strip(), metric in lower_is_better)
                columns[name] = with_best(cells, metric in lower_is_better)
    rows = [list(row) for row in zip(systems, *columns.values(), strict=True)]
    return Table(title, ["system", *columns], rows, note)


def _table(title: str, labels: list[str], grid: Grid, note: str = "") -> Table:
    """`labels` head the columns that name a row."""
    columns = _distinct(name for own in grid.values() for name in own)
    rows: list[list[Cell]] = [[*place, *(own.get(name, "") for name in columns)] for place, own in grid.items()]
    return Table(title, [*labels, *columns], rows, note)


def _reranking_table(grid: Grid, note: str) -> Table:
    reranked = {system for system, key in grid if key not in _MAIN_OUTPUTS}
    members = {place: own for place, own in grid.items() if place[0] in reranked}
    return _table("Reranking", ["system", "output"], members, note)


def _counts_table(counts: Figures, of_seeds: str) -> Table:
    grid: Grid = {(name,): {kind: Number(n, 0) for kind, n in own.items()} for name, own in counts.items()}
    return _table("Counts of segments", ["output"], grid, of_seeds)


def _bins_table(bins: Figures, of_seeds: str) -> Table:
    grid: Grid = {}
    for name, own in bins.items():
        directions = {f", {direction}": segments for direction, segments in own.get("directions", {}).items()}
        for suffix, segments in ({"": own["segments"]} | directions).items():
            total = max(sum(segments.values()), 1)
            shares = {kind: Number(100 * n / total, 1) for kind, n in segments.items()}
            grid[name + suffix, own["against"], own["metric"]] = shares
    note = "Percent of segments. The bins part at 0.5 and 1 point of the metric, either way."
    return _table("Differences by segment", ["output", "against", "by"], grid, f"{note} {of_seeds}".strip())


def _cxmi_table(cxmi: Figures) -> Table:
    rows: list[list[Cell]] = []
    by_row: dict[str, Figures] = {}
    for system, own in cxmi.items():
        directions = {f"{system}, {name}": figures for name, figures in own.get("directions", {}).items()}
        by_row |= directions | {system + ", mean" * bool(directions): own}
    for system, own in by_row.items():
        gap = own["own document"]["against"]["other document"]
        beyond = Number(gap["difference"], 4, gap["margin"], "*" * (gap["p_value"] < LEVEL), {"0": gap["p_value"]})
        rows.append([system, _number(own["own document"], {}, 4), _number(own["other document"], {}, 4), beyond])
    note = (
        "Nats a reference token that the ctx prompt gains over the sent prompt. The difference is what the right "
        f"context adds to any context (*: p < {LEVEL})."
    )
    return Table("CXMI", ["system", "own document", "other document", "difference"], rows, note)


def _contrastive_table(contrastive: Figures) -> Table:
    grid: Grid = {}
    for system, test_sets in contrastive.items():
        for test_set, parts in test_sets.items():
            for part, own in parts.items():
                accuracies = {key: _number(own[key], {"sent": "sent"}, 1) for key in own if key != "items"}
                grid[system, test_set, part] = {"items": Number(own["items"], 0), **accuracies}
    note = f"Percent right, with 95% intervals; a tie is wrong. †: differs from sent (p < {LEVEL})."
    return _table("Contrastive accuracy", ["system", "set", "part"], grid, note)


def scores_note(entries: Sequence[Entry], rivals: Rivals) -> str:
    resampling = "; ".join(_distinct(entry.evaluation.resampling for entry in entries))
    notes = [f"±: 95% interval, from {resampling}."] if resampling else []
    if baselines := _distinct(own["baseline"].system for own in rivals.values() if "baseline" in own):
        notes.append(f"*: differs from {' or '.join(baselines)} (p < {LEVEL}).")
    if any("sent" in own for own in rivals.values()):
        notes.append(f"†: differs from the same system's sent output (p < {LEVEL}).")
    scores = (item for entry in entries for item in entry.output.scores.items())
    notes += _distinct(f"n/a: {metric}: {own.not_scored}." for metric, own in scores if own.not_scored)
    return " ".join(notes)


def further_tables(scores: Figures, grid: Grid, note: str) -> list[Table]:
    """Those after the scores that have anything to show."""
    has_seeds = any(cell.runs > 1 for own in grid.values() for cell in own.values())
    of_seeds = "Of a system's several seeds, this is the first." * has_seeds
    tables = [
        _reranking_table(grid, note),
        _bins_table(scores.get("bins", {}), of_seeds),
        _counts_table(scores.get("counts", {}), of_seeds),
        _cxmi_table(scores.get("cxmi", {})),
        _contrastive_table(scores.get("contrastive", {})),
    ]
    return [table for table in tables if table.rows]
