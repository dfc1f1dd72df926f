"""The content of scores.json, arranged as tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from cplcore.evaluation.comparison import MAIN_CONDITIONS, MAX_LENGTH_RATIO, Entry, JsonDict
from cplcore.evaluation.formats import Cell, Number, Table
from cplcore.evaluation.significance import LEVEL

Published = Mapping[str, Mapping[str, Mapping[str, float]]]  # a paper's scores, by system, condition and metric
Grid = dict[tuple[str, ...], dict[str, Number]]  # by a row's labels, such as system and condition, then by column

_PUBLISHED_SUFFIX = " (published)"
_MARKS = {"baseline": "*", "sent": "†"}
_MAX_DIRECTION_COLUMNS = 7  # the paper's six directions and their mean

# ---- Cells and columns ----


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _score_cell(score: JsonDict, rivals: Mapping[str, str], digits: int = 2) -> Number:
    """Return a score with a mark for each of its `rivals`, which are names by role, that it differs from."""
    p_values = {role: score["against"][name]["p_value"] for role, name in rivals.items() if name in score["against"]}
    marks = "".join(mark for role, mark in _MARKS.items() if p_values.get(role, 1) < LEVEL)
    runs, sd = score.get("runs", 1), score.get("sd")
    return Number(score["score"], digits, score["margin"], marks, p_values, runs=runs, sd=sd)


def _with_best_marked(column: list[Cell], lower_is_better: bool) -> list[Cell]:
    """Published scores, which have no margin, come from other data and do not compete."""
    values = {
        row: cell.value
        for row, cell in enumerate(column)
        if isinstance(cell, Number) and cell.value is not None and cell.margin is not None
    }
    if len(values) < 2:
        return column
    best = min(values.values()) if lower_is_better else max(values.values())
    return [
        replace(cell, is_best=True) if isinstance(cell, Number) and values.get(row) == best else cell
        for row, cell in enumerate(column)
    ]


def _heading(name: str, lower_is_better: bool) -> str:
    return f"{name} (lower is better)" if lower_is_better else name


def _grid_table(title: str, label_headings: list[str], grid: Grid, note: str) -> Table:
    columns = _distinct(name for cells in grid.values() for name in cells)
    rows: list[list[Cell]] = [[*labels, *(cells.get(name, "") for name in columns)] for labels, cells in grid.items()]
    return Table(title, [*label_headings, *columns], rows, note)


def with_seed_columns(table: Table) -> Table:
    """Add a column `runs`, and a column `sd` after each that holds means over seeds. ± always means an interval."""
    header, columns = list[str](), list[Sequence[Cell]]()
    for name, cells in zip(table.header, zip(*table.rows, strict=True), strict=False):
        header.append(name)
        columns.append(cells)
        sds: list[Cell] = [Number(c.sd, c.digits) if isinstance(c, Number) and c.runs > 1 else "" for c in cells]
        if any(sds):
            header.append(f"{name} sd")
            columns.append(sds)
    if len(header) <= len(table.header):
        return table
    runs = [max((cell.runs for cell in row if isinstance(cell, Number)), default=0) for row in table.rows]
    first_numeric = table.numeric().index(True)
    header.insert(first_numeric, "runs")
    columns.insert(first_numeric, [Number(count, 0) if count else "" for count in runs])
    note = (
        f"{table.note} A figure of several runs is their mean, and sd their sample standard deviation over the seeds. "
        "An interval (±) covers only the sampling of the test set."
    )
    return Table(table.title, header, [list(row) for row in zip(*columns, strict=True)], note.strip())


# ---- The scores ----


def score_grid(entries: Sequence[Entry], published: Published) -> Grid:
    """Return the scores by system and condition, then by metric. A system's published scores follow ours."""
    grid: Grid = {}
    for system in _distinct([*(entry.system for entry in entries), *published]):
        for entry in entries:
            if entry.system == system:
                rivals = {role: rival.name for role, rival in entry.rivals.items()}
                grid[system, entry.condition] = {name: _score_cell(s, rivals) for name, s in entry.scores.items()}
        for condition, values in published.get(system, {}).items():
            grid[system + _PUBLISHED_SUFFIX, condition] = {metric: Number(value) for metric, value in values.items()}
    return grid


def scores_note(entries: Sequence[Entry]) -> str:
    resampling = "; ".join(_distinct(entry.evaluation.resampling for entry in entries))
    notes = [f"±: 95% interval, from {resampling}."] if resampling else []
    if baselines := _distinct(entry.rivals["baseline"].system for entry in entries if "baseline" in entry.rivals):
        notes.append(f"*: differs from {' or '.join(baselines)} (p < {LEVEL}).")
    if any("sent" in entry.rivals for entry in entries):
        notes.append(f"†: differs from the same system's sent output (p < {LEVEL}).")
    scores = (item for entry in entries for item in entry.output.scores.items())
    notes += _distinct(f"n/a: {metric}: {score.not_scored}." for metric, score in scores if score.not_scored)
    return " ".join(notes)


def scores_table(grid: Grid, lower_is_better: set[str], title: str = "", note: str = "") -> Table:
    """Return a row for each system, with a column for each metric under each condition."""
    systems = _distinct(system for system, condition in grid if condition in MAIN_CONDITIONS)
    columns = {}
    for metric in _distinct(metric for cells in grid.values() for metric in cells):
        for condition in MAIN_CONDITIONS:
            column: list[Cell] = [grid.get((system, condition), {}).get(metric, "") for system in systems]
            if any(column):
                heading = _heading(f"{metric} {condition}".strip(), metric in lower_is_better)
                columns[heading] = _with_best_marked(column, metric in lower_is_better)
    return Table(title, ["system", *columns], [list(row) for row in zip(systems, *columns.values(), strict=True)], note)


def direction_tables(grids: Mapping[str, Grid], metric: str, lower_is_better: bool, note: str) -> list[Table]:
    """Return one metric's scores as in the paper's Table 2. `grids` has each direction's, and last the mean's."""
    outputs = list(dict.fromkeys(output for grid in reversed(list(grids.values())) for output in grid))
    outputs = [output for output in outputs if any(metric in grid.get(output, {}) for grid in grids.values())]
    # Each published row goes beside our row for the same output.
    ours = [(system.removesuffix(_PUBLISHED_SUFFIX), condition) for system, condition in outputs]
    outputs = [output for _, output in sorted(zip(map(ours.index, ours), outputs, strict=True))]
    labels = ["system", "output"] if any(condition for _, condition in outputs) else ["system"]
    columns = {
        direction: _with_best_marked([grid.get(output, {}).get(metric, "") for output in outputs], lower_is_better)
        for direction, grid in grids.items()
    }
    tables, title = [], f"By direction: {_heading(metric, lower_is_better)}"
    for start in range(0, len(columns), _MAX_DIRECTION_COLUMNS):
        names = list(columns)[start : start + _MAX_DIRECTION_COLUMNS]
        rows: list[list[Cell]] = [
            [*output[: len(labels)], *(columns[name][row] for name in names)] for row, output in enumerate(outputs)
        ]
        tables.append(Table(f"{title}, continued" if start else title, [*labels, *names], rows, note))
    return tables


def stacked_scores_table(grids: Mapping[str, Grid], lower_is_better: set[str]) -> Table:
    """Return, for a spreadsheet, the rows of `scores_table` for each direction in turn."""
    tables = {direction: scores_table(grid, lower_is_better) for direction, grid in grids.items()}
    header = _distinct(name for table in tables.values() for name in table.header)
    rows: list[list[Cell]] = []
    for direction, table in tables.items():
        for row in table.rows:
            cells = dict(zip(table.header, row, strict=True))
            rows.append([direction, *(cells.get(name, "") for name in header)])
    return Table("Scores", ["direction", *header], rows)


# ---- Is an output sound, and is it better? ----


def checks_table(entries: Sequence[Entry]) -> Table:
    is_mix = any("directions" in entry.checks for entry in entries)
    grid: Grid = {}
    relative_to = set()
    for entry in entries:
        for direction, checks in (entry.checks.get("directions", {}) | {"": entry.checks}).items():
            mark = "!" if direction in entry.length_problems else ""
            ratio = Number(checks["length_ratio"], marks=mark, runs=checks.get("runs", 1), sd=checks.get("sd"))
            shares = {f"{fault} %": Number(None if s is None else 100 * s, 1) for fault, s in checks["shares"].items()}
            grid[(entry.name, direction or "all") if is_mix else (entry.name,)] = {"length ratio": ratio, **shares}
            relative_to.add(checks["relative_to"])
    divisor = "references'" if "references" in relative_to else "sources'"
    if len(relative_to) > 1:
        divisor += ", or the sources' where there are none"
    note = (
        f"Length ratio: the outputs' characters over the {divisor}, without white space. "
        "Cut off: by the length cap. Copied: the source, untranslated."
    )
    if any(entry.length_problems for entry in entries):
        note += f" !: over {MAX_LENGTH_RATIO} times too long or too short."
    return _grid_table("Length and faults", ["output", "direction"] if is_mix else ["output"], grid, note)


def differences_table(differences: JsonDict, lower_is_better: set[str]) -> Table:
    is_mix = any("directions" in difference for difference in differences.values())
    metrics = _distinct(metric for difference in differences.values() for metric in difference["metrics"])
    header = ["output", "against", "direction"] if is_mix else ["output", "against"]
    for metric in metrics:
        header += [_heading(metric, metric in lower_is_better), "verdict"]
    rows = []
    for name, difference in differences.items():
        for direction, tests in (difference.get("directions", {}) | {"mean": difference["metrics"]}).items():
            row = [name, difference["against"], direction] if is_mix else [name, difference["against"]]
            for metric in metrics:
                if test := tests.get(metric):
                    row += [Number(test["difference"], margin=test["margin"], signed=True), test["verdict"]]
                else:
                    row += [Number(None), "not comparable"]
            rows.append(row)
    note = (
        "The output's score minus the other's, with the 95% interval of that difference. Cannot tell: the interval "
        "holds 0, or there is too little text to rule out chance."
    )
    return Table("Better or worse", header, rows, note)


# ---- The details ----


def detail_tables(scores: JsonDict, grid: Grid, note: str) -> list[Table]:
    """Return the remaining tables, which may be empty. `grid` and `note` are those of the scores."""
    reranked_systems = {system for system, condition in grid if condition not in MAIN_CONDITIONS}
    reranked = {labels: cells for labels, cells in grid.items() if labels[0] in reranked_systems}
    counts: Grid = {
        (name,): {k: Number(n, 0) for k, n in row.items()} for name, row in scores.get("counts", {}).items()
    }
    has_seeds = any(cell.runs > 1 for cells in grid.values() for cell in cells.values())
    seeds_note = "Of a system's several seeds, this is the first." if has_seeds else ""
    return [
        _grid_table("Reranking", ["system", "output"], reranked, note),
        _bins_table(scores.get("bins", {}), seeds_note),
        _grid_table("Counts of segments", ["output"], counts, seeds_note),
        _cxmi_table(scores.get("cxmi", {})),
        _contrastive_table(scores.get("contrastive", {})),
    ]


def _bins_table(by_output: JsonDict, seeds_note: str) -> Table:
    grid: Grid = {}
    for name, bins in by_output.items():
        directions = {f"{name}, {direction}": counts for direction, counts in bins.get("directions", {}).items()}
        for label, counts in ({name: bins["segments"]} | directions).items():
            total = max(sum(counts.values()), 1)
            grid[label, bins["against"], bins["metric"]] = {k: Number(100 * n / total, 1) for k, n in counts.items()}
    note = f"Percent of segments. The bins part at 0.5 and 1 point of the metric, either way. {seeds_note}"
    return _grid_table("Differences by segment", ["output", "against", "by"], grid, note.strip())


def _cxmi_table(by_system: JsonDict) -> Table:
    grid: Grid = {}
    for system, whole in by_system.items():
        rows = {f"{system}, {direction}": cxmi for direction, cxmi in whole.get("directions", {}).items()}
        rows[f"{system}, mean" if rows else system] = whole
        for label, cxmi in rows.items():
            test = cxmi["own document"]["against"]["other document"]
            mark = "*" if test["p_value"] < LEVEL else ""
            cells = {key: _score_cell(cxmi[key], {}, 4) for key in ("own document", "other document")}
            cells["difference"] = Number(test["difference"], 4, test["margin"], mark, {"0": test["p_value"]})
            grid[(label,)] = cells
    note = (
        "Nats a reference token that the ctx prompt gains over the sent prompt. The difference is what the right "
        f"context adds to any context (*: p < {LEVEL})."
    )
    return _grid_table("CXMI", ["system"], grid, note)


def _contrastive_table(by_system: JsonDict) -> Table:
    grid: Grid = {}
    for system, test_sets in by_system.items():
        for test_set, parts in test_sets.items():
            for part, scores in parts.items():
                accuracies = {key: _score_cell(scores[key], {"sent": "sent"}, 1) for key in scores if key != "items"}
                grid[system, test_set, part] = {"items": Number(scores["items"], 0), **accuracies}
    note = f"Percent right, with 95% intervals; a tie is wrong. †: differs from sent (p < {LEVEL})."
    return _grid_table("Contrastive accuracy", ["system", "set", "part"], grid, note)
