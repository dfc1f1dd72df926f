"""The scores of a mix, direction by direction."""

from collections.abc import Mapping

from cplcore.evaluation.report.formats import Cell, Table
from cplcore.evaluation.report.tables import PUBLISHED, Grid, main_table, metric_heading, with_best

MEAN = "mean"
_MOST_COLUMNS = 7  # the paper's six directions and their mean


def direction_tables(grids: Mapping[str, Grid], metric: str, lower_is_better: set[str], note: str) -> list[Table]:
    """As the paper's Table 2: a row an output, and a column for each of `grids`, of which the last is the mean's."""
    places = dict.fromkeys(place for grid in reversed(list(grids.values())) for place in grid)
    rows = [place for place in places if any(metric in grid.get(place, {}) for grid in grids.values())]
    ours = [(system.removesuffix(PUBLISHED), key) for system, key in rows]
    rows = [place for _, place in sorted(zip(map(ours.index, ours), rows, strict=True))]  # each published under ours
    labels = ["system", "output"] if any(key for _, key in rows) else ["system"]
    columns = {
        name: with_best([grid.get(place, {}).get(metric, "") for place in rows], metric in lower_is_better)
        for name, grid in grids.items()
    }
    tables = []
    for start in range(0, len(columns), _MOST_COLUMNS):
        names = list(columns)[start : start + _MOST_COLUMNS]
        cells: list[list[Cell]] = [
            [*place[: len(labels)], *(columns[name][line] for name in names)] for line, place in enumerate(rows)
        ]
        title = f"By direction: {metric_heading(metric, metric in lower_is_better)}" + ", continued" * bool(start)
        tables.append(Table(title, [*labels, *names], cells, note))
    return tables


def long_table(grids: Mapping[str, Grid], lower_is_better: set[str]) -> Table:
    """For a spreadsheet: the main table's rows for each direction in turn."""
    tables = {name: main_table(grid, lower_is_better, "", "") for name, grid in grids.items()}
    header = list(dict.fromkeys(name for table in tables.values() for name in table.header))
    rows: list[list[Cell]] = [
        [direction, *(dict(zip(table.header, row, strict=True)).get(name, "") for name in header)]
        for direction, table in tables.items()
        for row in table.rows
    ]
    return Table("Scores", ["direction", *header], rows)
