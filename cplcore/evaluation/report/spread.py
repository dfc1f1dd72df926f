"""How far a system's seeds lie apart. It has columns of its own, as ± always stands for an interval."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cplcore.evaluation.report.formats import Cell, Number, Table, finite

_NOTE = (
    "A figure of several runs is their mean, and sd their sample standard deviation over the seeds. "
    "An interval (±) covers only the sampling of the test set."
)


def spread_figures(by_seed: Mapping[str, float | None]) -> dict[str, Any]:
    """As in scores.json; nothing for a single run."""
    if not by_seed:
        return {}
    values = np.array(list(by_seed.values()), float)
    seeds = dict(zip(by_seed, map(finite, values.tolist()), strict=True))
    return {"sd": finite(float(values.std(ddof=1))), "runs": len(values), "seeds": seeds}


def spread_of(figures: Mapping[str, Any]) -> dict[str, Any]:
    """As a `Number` takes it."""
    return {"sd": figures.get("sd"), "runs": figures.get("runs", 1)}


def with_spread(table: Table) -> Table:
    """Each column that holds a mean is followed by its deviations, and the number of runs comes before the figures."""
    header, columns = list[str](), list[list[Cell]]()
    for name, cells in zip(table.header, zip(*table.rows, strict=True), strict=False):
        header.append(name)
        columns.append(list(cells))
        if any(sds := [Number(c.sd, c.digits) if isinstance(c, Number) and c.runs > 1 else "" for c in cells]):
            header.append(f"{name} sd")
            columns.append(list(sds))
    if len(header) <= len(table.header):
        return table
    runs = [max((cell.runs for cell in row if isinstance(cell, Number)), default=0) for row in table.rows]
    header.insert(place := table.numeric().index(True), "runs")
    columns.insert(place, [Number(count, 0) if count else "" for count in runs])
    return Table(
        table.title, header, [list(row) for row in zip(*columns, strict=True)], f"{table.note} {_NOTE}".strip()
    )
