"""The figures of scores.json, arranged as tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cplcore.evaluation.report.formats import Cell, Number, Table
from cplcore.evaluation.results import Evaluation, Output

Published = Mapping[str, Mapping[str, Mapping[str, float]]]  # by system, output and metric
Figures = Mapping[str, Any]

_MAIN_OUTPUTS = ("", "sent", "ctx")
_MARKS = {"baseline": "*", "sent": "†"}


class Entry(NamedTuple):
    """One output of one system."""

    name: str  # in scores.json
    system: str
    key: str  # a condition or a reranking; empty for a file
    output: Output


Rivals = Mapping[str, Mapping[str, Entry]]  # for each entry's name, what it was tested against, by role
Grid = dict[tuple[str, str], dict[str, Number]]  # by system and output, then by metric


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _number(figures: Figures, rivals: Mapping[str, str], level: float, digits: int = 2) -> Number:
    tests = figures["against"]
    p_values = {role: tests[name]["p_value"] for role, name in rivals.items() if name in tests}
    marks = "".join(mark for role, mark in _MARKS.items() if p_values.get(role, 1) < level)
    return Number(figures["score"], digits, figures["margin"], marks, p_values)


def _grid(scores: Figures, entries: Sequence[Entry], rivals: Rivals, level: float) -> Grid:
    grid: Grid = {}
    published = scores.get("published", {})
    for system in _distinct([*(entry.system for entry in entries), *published]):
        for entry in (entry for entry in entries if entry.system == system):
            names = {role: rival.name for role, rival in rivals[entry.name].items()}
            own = scores["systems"][entry.name]
            grid[system, entry.key] = {metric: _number(figures, names, level) for metric, figures in own.items()}
        for key, values in published.get(system, {}).items():
            grid[f"{system} (published)", key] = {metric: Number(value) for metric, value in values.items()}
    return grid


def _with_best(column: list[Cell], lower_is_better: bool) -> list[Cell]:
    """Published figures, which have no margin, come from other data and do not compete."""
    ours = [c for c in column if isinstance(c, Number) and c.value is not None and c.margin is not None]
    best = (min if lower_is_better else max)((cell.value or 0 for cell in ours), default=None)
    return [
        replace(c, is_best=True) if len(ours) > 1 and isinstance(c, Number) and c in ours and c.value == best else c
        for c in column
    ]


def _main_table(grid: Grid, lower_is_better: set[str], note: str) -> Table:
    """As the paper's Table 2: a row a system, and each metric under each condition."""
    systems = _distinct(system for system, key in grid if key in _MAIN_OUTPUTS)
    columns = {}
    for metric in _distinct(metric for own in grid.values() for metric in own):
        for key in _MAIN_OUTPUTS:
            cells: list[Cell] = [grid.get((system, key), {}).get(metric, "") for system in systems]
            if any(cells):
                name = f"{metric} {key}".strip() + (" (lower is better)" if metric in lower_is_better else "")
                columns[name] = _with_best(cells, metric in lower_is_better)
    return Table(
        "Scores", ["system", *columns], [list(row) for row in zip(systems, *columns.values(), strict=True)], note
    )


def _reranking_table(grid: Grid, note: str) -> Table:
    reranked = {system for system, key in grid if key not in _MAIN_OUTPUTS}
    members = {place: own for place, own in grid.items() if place[0] in reranked}
    metrics = _distinct(metric for own in members.values() for metric in own)
    rows: list[list[Cell]] = [[*place, *(own.get(metric, "") for metric in metrics)] for place, own in members.items()]
    return Table("Reranking", ["system", "output", *metrics], rows, note)


def _counts_table(counts: Figures) -> Table:
    kinds = _distinct(kind for own in counts.values() for kind in own)
    rows: list[list[Cell]] = [
        [name, *(Number(own[kind], 0) if kind in own else "" for kind in kinds)] for name, own in counts.items()
    ]
    return Table("Counts of segments", ["output", *kinds], rows)


def _bins_table(bins: Figures) -> Table:
    rows: list[list[Cell]] = []
    for name, own in bins.items():
        total = max(sum(own["segments"].values()), 1)
        rows.append(
            [name, own["against"], own["metric"], *(Number(100 * n / total, 1) for n in own["segments"].values())]
        )
    header = ["output", "against", "by", *_distinct(kind for own in bins.values() for kind in own["segments"])]
    note = "Percent of segments. The bins part at 0.5 and 1 point of the metric, either way."
    return Table("Differences by segment", header, rows, note)


def _cxmi_table(cxmi: Figures, level: float) -> Table:
    rows: list[list[Cell]] = []
    for system, own in cxmi.items():
        gap = own["own document"]["against"]["other document"]
        beyond = Number(gap["difference"], 4, gap["margin"], "*" * (gap["p_value"] < level), {"0": gap["p_value"]})
        rows.append([system, *(_number(figures, {}, level, 4) for figures in own.values()), beyond])
    note = (
        "Nats a reference token that the ctx prompt gains over the sent prompt. The difference is what the right "
        f"context adds to any context (*: p < {level})."
    )
    return Table("CXMI", ["system", "own document", "other document", "difference"], rows, note)


def _contrastive_table(contrastive: Figures, level: float) -> Table:
    parts = {
        (system, test_set, part): figures
        for system, test_sets in contrastive.items()
        for test_set, own in test_sets.items()
        for part, figures in own.items()
    }
    contexts = _distinct(key for own in parts.values() for key in own if key != "items")
    rows: list[list[Cell]] = [
        [
            *place,
            Number(own["items"], 0),
            *(_number(own[k], {"sent": "sent"}, level, 1) if k in own else "" for k in contexts),
        ]
        for place, own in parts.items()
    ]
    note = f"Percent right, with 95% intervals; a tie is wrong. †: differs from sent (p < {level})."
    return Table("Contrastive accuracy", ["system", "set", "part", "items", *contexts], rows, note)


def build_tables(
    scores: Figures, entries: Sequence[Entry], rivals: Rivals, evaluations: Sequence[Evaluation], level: float
) -> list[Table]:
    """The tables that have anything to show, the main one first."""
    resampling = "; ".join(_distinct(own.resampling for own in evaluations if own.resampling))
    notes = [f"±: 95% interval, from {resampling}."] if resampling else []
    if baselines := _distinct(own["baseline"].system for own in rivals.values() if "baseline" in own):
        notes.append(f"*: differs from {' or '.join(baselines)} (p < {level}).")
    if any("sent" in own for own in rivals.values()):
        notes.append(f"†: differs from the same system's sent output (p < {level}).")
    grid, note = _grid(scores, entries, rivals, level), " ".join(notes)
    tables = [
        _main_table(grid, {metric for own in evaluations for metric in own.lower_is_better}, note),
        _reranking_table(grid, note),
        _bins_table(scores.get("bins", {})),
        _counts_table(scores.get("counts", {})),
        _cxmi_table(scores.get("cxmi", {}), level),
        _contrastive_table(scores.get("contrastive", {}), level),
    ]
    return [table for table in tables if table.rows]
