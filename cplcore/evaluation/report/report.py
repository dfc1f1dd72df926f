"""From evaluations to scores.json, the tables and report.html. No model is needed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cplcore.evaluation.comparison import five_bins
from cplcore.evaluation.report.charts import Chart
from cplcore.evaluation.report.formats import Table, as_csv, as_latex, as_markdown, as_text
from cplcore.evaluation.report.page import Contrast, render_page
from cplcore.evaluation.report.tables import Entry, Published, build_tables
from cplcore.evaluation.results import Estimate, Evaluation
from cplcore.evaluation.significance import difference, margin, p_value
from cplcore.runtime.files import write_json, write_lines

Evaluations = Mapping[str, Evaluation]


class Background(NamedTuple):
    """What a recipe's report shows beside the scores."""

    tables: Sequence[Table] = ()
    curves: Sequence[Chart] = ()
    note: str = ""
    published: Published | None = None


def _figures(estimate: Estimate, others: Mapping[str, Estimate | None]) -> dict[str, Any]:
    """As in scores.json, where null stands for an undefined figure."""

    def finite(value: float) -> float | None:
        return value if math.isfinite(value) else None

    against = {
        name: {"difference": finite(gap.score), "margin": finite(margin(gap)), "p_value": p_value(gap)}
        for name, other in others.items()
        if other and (gap := difference(estimate, other))
    }
    signature = {"signature": estimate.signature} if estimate.signature else {}
    return {"score": finite(estimate.score), **signature, "margin": finite(margin(estimate)), "against": against}


def _entries(evaluations: Evaluations, own_folder: bool) -> Iterator[Entry]:
    for label, evaluation in evaluations.items():
        for key, output in evaluation.outputs.items():
            name = key if own_folder else f"{label} ({key})"
            system, condition = (name, "") if evaluation.of_files else (label, key)
            yield Entry(name, system, condition, output, evaluation)


def _samples(entry: Entry) -> set[str]:
    return {estimate.sample for estimate in entry.output.scores.values()}


def _rivals(entry: Entry, entries: Sequence[Entry], baselines: Sequence[str]) -> dict[str, Entry]:
    """What an output is tested against: the baseline on the same test set, and its own system's sent output."""
    own = [other for other in entries if other.system == entry.system]
    rivals = {other.key: other for other in own if other.key == "sent" != entry.key}
    theirs = [other for system in baselines for other in entries if other.system == system]
    theirs = [other for other in theirs if _samples(other) == _samples(entry)]
    if theirs and theirs[0].system != entry.system:
        rivals["baseline"] = next((other for other in theirs if other.key == entry.key), theirs[0])
    return rivals


def _contrasts(evaluations: Evaluations, entries: Sequence[Entry]) -> Iterator[Contrast]:
    """Pairs of outputs to compare sentence by sentence: a model's conditions, or each file and the first."""
    for label, evaluation in evaluations.items():
        own = [entry for entry in entries if entry.evaluation is evaluation]
        for first, second in ((own[0], entry) for entry in own[1:] if evaluation.of_files or entry.key == "ctx"):
            gains = np.subtract(second.output.segment_merits, first.output.segment_merits)
            title = f"{second.name} against {first.name}" if evaluation.of_files else f"{label}: ctx against sent"
            yield Contrast(title, first, second, gains)


def _context_figures(evaluations: Evaluations) -> dict[str, Any]:
    cxmi: dict[str, Any] = {}
    contrastive: dict[str, Any] = {}
    for label, evaluation in evaluations.items():
        if own := evaluation.cxmi:
            control = {"other document": own["other document"]}
            cxmi[label] = {key: _figures(own[key], {} if key in control else control) for key in own}
        for accuracy in evaluation.contrastive:
            figures = {
                key: _figures(estimate, {} if key == "sent" else {"sent": accuracy.by_context.get("sent")})
                for key, estimate in accuracy.by_context.items()
            }
            parts = contrastive.setdefault(label, {}).setdefault(accuracy.test_set, {})
            parts[accuracy.part] = {"items": accuracy.items, **figures}
    return {"cxmi": cxmi, "contrastive": contrastive}


class Report:
    """`scores` is what scores.json holds. As text, a report is its tables."""

    def __init__(
        self, evaluations: Evaluations, baselines: Sequence[str], own_folder: bool, background: Background | None = None
    ) -> None:
        """A system is tested against the first of the `baselines`, by their labels, that has its own test set."""
        self._background = background or Background()
        self._entries = entries = list(_entries(evaluations, own_folder))
        systems = [entry.system for entry in _entries({label: evaluations[label] for label in baselines}, own_folder)]
        rivals = {entry.name: _rivals(entry, entries, systems) for entry in entries}
        self._contrasts = contrasts = list(_contrasts(evaluations, entries))
        by_system = {
            entry.name: {
                metric: _figures(estimate, {r.name: r.output.scores.get(metric) for r in rivals[entry.name].values()})
                for metric, estimate in entry.output.scores.items()
            }
            for entry in entries
        }
        further = {
            "counts": {entry.name: entry.output.counts for entry in entries},
            "bins": {
                c.second.name: {"against": c.first.name, "metric": c.metric, "segments": five_bins(c.gains)}
                for c in contrasts
            },
            **_context_figures(evaluations),
            "published": self._background.published,
        }
        self.scores: dict[str, Any] = {"systems": by_system} | {key: value for key, value in further.items() if value}
        self._tables = build_tables(self.scores, entries, rivals)

    def __str__(self) -> str:
        return as_text(self._tables)

    def write(self, folder: Path) -> None:
        tables, (further_tables, curves, note, _) = self._tables, self._background
        page = render_page(self._entries, [*tables, *further_tables], self._contrasts, curves, note)
        write_json(folder / "scores.json", self.scores)
        write_lines(folder / "report.html", [page])
        write_lines(folder / "table.md", [as_markdown(tables)])
        write_lines(folder / "table.tex", [as_latex(tables)])
        write_lines(folder / "table.csv", [as_csv(tables[0])] if tables else [])
