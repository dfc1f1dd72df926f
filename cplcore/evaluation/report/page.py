"""report.html: one file, which loads nothing."""

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, StrictUndefined
from numpy.typing import NDArray

from cplcore import __version__
from cplcore.evaluation.report.charts import HEIGHT, WIDTH, Chart, histogram
from cplcore.evaluation.report.formats import Table
from cplcore.evaluation.report.tables import Entry


class Contrast(NamedTuple):
    """Two outputs for one corpus."""

    title: str
    first: Entry
    second: Entry
    gains: NDArray[np.float64]  # of the second over the first, for each segment

    @property
    def metric(self) -> str:
        return self.first.evaluation.lead_metric

    def differing(self) -> NDArray[np.float64]:
        """The gains where the two texts differ."""
        return self.gains[[a != b for a, b in zip(self.first.output.texts, self.second.output.texts, strict=True)]]


def _asset(name: str) -> str:
    return (files("cplcore.evaluation.report") / "templates" / name).read_text(encoding="utf-8")


def _signatures(entries: Mapping[str, Sequence[Entry]]) -> list[tuple[str, str]]:
    """Each with its metric, and with its directions unless all share it."""
    directions: dict[tuple[str, str], dict[str, None]] = {}
    for direction, own in entries.items():
        for metric, estimate in (item for entry in own for item in entry.output.scores.items()):
            directions.setdefault((metric, estimate.signature or estimate.not_scored), {})[direction] = None
    return [
        (metric + f" ({', '.join(own)})" * (len(own) < len(entries)), signature)
        for (metric, signature), own in directions.items()
    ]


def render_page(
    entries: Mapping[str, Sequence[Entry]],
    leading: Sequence[Table],
    tables: Sequence[Table],
    contrasts: Sequence[Contrast],
    curves: Sequence[Chart],
    note: str,
    warnings: Iterable[str],
    data: str,
) -> str:
    """`entries` are by direction. The `leading` tables stand above the charts. Without `data`, nothing is compared."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    script = _asset("word_diff.js") + _asset("page.js")
    return environment.from_string(_asset("page.html")).render(
        note=note,
        leading=leading,
        tables=tables,
        histograms=[histogram(c.title, f"gain in {c.metric}", c.differing()) for c in contrasts],
        curves=curves,
        warnings=list(warnings),
        data=data,
        signatures=_signatures(entries),
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        width=WIDTH,
        height=HEIGHT,
        version=__version__,
    )
