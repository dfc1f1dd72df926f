"""report.html: one file, which loads nothing."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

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

    def differing(self) -> list[int]:
        """The scored segments whose two texts differ, the largest difference first."""
        first, second = self.first.output.texts, self.second.output.texts
        order = np.argsort(-np.abs(self.gains), kind="stable").tolist()
        return [number for number in order if first[number] != second[number] and np.isfinite(self.gains[number])]


def _sentence_data(contrasts: Sequence[Contrast]) -> dict[str, Any]:
    """What page.js reads. Systems share their corpus and their baseline, so each column of texts is stored once."""
    columns: dict[tuple[str | None, ...], int] = {}
    comparisons = []
    for contrast in contrasts:
        first, second = contrast.first, contrast.second
        texts: dict[str, Sequence[str | None]] = {
            "docs": first.evaluation.docs,
            "directions": first.evaluation.segment_directions if len(first.evaluation.directions) > 1 else [],
            "sources": first.evaluation.sources,
            "references": first.evaluation.references,
            "first": first.output.texts,
            "second": second.output.texts,
        }
        comparisons.append(
            {
                "columns": {name: columns.setdefault(tuple(own), len(columns)) for name, own in texts.items()},
                "names": [first.key or first.name, second.key or second.name],
                "metric": contrast.metric,
                "rows": [[number, round(contrast.gains[number], 2)] for number in contrast.differing()],
            }
        )
    return {"columns": list(columns), "comparisons": comparisons}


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
    lists_sentences: bool,
) -> str:
    """`entries` are by direction. The `leading` tables stand above the charts."""
    listed = contrasts if lists_sentences else []
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    script = _asset("page.js")
    return environment.from_string(_asset("page.html")).render(
        note=note,
        leading=leading,
        tables=tables,
        histograms=[histogram(c.title, f"gain in {c.metric}", c.gains[c.differing()]) for c in contrasts],
        curves=curves,
        contrasts=listed,
        sentences=_sentence_data(listed),
        signatures=_signatures(entries),
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        width=WIDTH,
        height=HEIGHT,
        version=__version__,
    )
