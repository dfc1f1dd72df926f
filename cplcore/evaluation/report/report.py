"""From evaluations to scores.json, the tables and report.html. No model is needed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cplcore.evaluation.comparison import five_bins
from cplcore.evaluation.report.charts import Chart
from cplcore.evaluation.report.checks import check_figures, checks_table, length_warnings
from cplcore.evaluation.report.differences import difference_figures, differences_table, gap_figures, pair_figures
from cplcore.evaluation.report.direction_tables import MEAN, direction_tables, long_table
from cplcore.evaluation.report.formats import Table, as_csv, as_latex, as_markdown, as_text, finite
from cplcore.evaluation.report.page import Contrast, render_page
from cplcore.evaluation.report.page_data import page_data
from cplcore.evaluation.report.spread import spread_figures, with_spread
from cplcore.evaluation.report.tables import Entry, Published, further_tables, main_table, score_grid, scores_note
from cplcore.evaluation.results import Estimate, Evaluation
from cplcore.evaluation.significance import difference, margin
from cplcore.runtime.errors import log
from cplcore.runtime.files import json_document

Evaluations = Mapping[str, Evaluation]


class Background(NamedTuple):
    """What a recipe's report shows beside the scores."""

    tables: Sequence[Table] = ()
    curves: Sequence[Chart] = ()
    note: str = ""
    published: Published | None = None
    published_directions: Mapping[str, Published] | None = None
    all_pairs: bool = False  # whether scores.json sets every output against every other


def _figures(estimate: Estimate, others: Mapping[str, Estimate | None]) -> dict[str, Any]:
    """As in scores.json, where null stands for an undefined figure."""
    against = {
        name: gap_figures(gap) for name, other in others.items() if other and (gap := difference(estimate, other))
    }
    texts = {key: text for key in ("signature", "not_scored") if (text := getattr(estimate, key))}
    spread = spread_figures(estimate.seeds)
    return {"score": finite(estimate.score), **texts, **spread, "margin": finite(margin(estimate)), "against": against}


def _entries(evaluations: Evaluations, own_folder: bool) -> Iterator[Entry]:
    for label, evaluation in evaluations.items():
        for key, output in evaluation.outputs.items():
            name = key if own_folder else f"{label} ({key})"
            if evaluation.of_files:
                system = output.system or key
                yield Entry(name, system if own_folder else f"{label} ({system})", output.condition, output, evaluation)
            else:
                yield Entry(name, label, key, output, evaluation)


def _baseline_first(entries: Iterable[Entry]) -> list[Entry]:
    """Of one evaluation."""
    return sorted(entries, key=lambda entry: entry.output.system != entry.evaluation.baseline)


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
    """Pairs of outputs for the five bins: a model's conditions, or each file and the baseline."""
    for evaluation in evaluations.values():
        own = _baseline_first(entry for entry in entries if entry.evaluation is evaluation)
        sent = {entry.system: entry for entry in own if entry.key == "sent"}
        for second in own[1:]:
            if not second.key:
                first, title = own[0], f"{second.name} against {own[0].name}"
            elif second.key == "ctx" and second.system in sent:
                first, title = sent[second.system], f"{second.system}: ctx against sent"
            else:
                continue
            title += f", seed {next(iter(second.output.seeds))}" if second.output.seeds else ""
            yield Contrast(title, first, second, np.subtract(second.output.segment_merits, first.output.segment_merits))


def _cxmi_figures(cxmi: Mapping[str, Estimate]) -> dict[str, Any]:
    control = {"other document": cxmi["other document"]}
    return {key: _figures(estimate, {} if key in control else control) for key, estimate in cxmi.items()}


def _context_figures(evaluations: Evaluations) -> dict[str, Any]:
    cxmi: dict[str, Any] = {}
    contrastive: dict[str, Any] = {}
    for label, evaluation in evaluations.items():
        if evaluation.cxmi:
            directions = {name: _cxmi_figures(evaluation.in_direction(name).cxmi) for name in evaluation.directions}
            cxmi[label] = _cxmi_figures(evaluation.cxmi) | ({"directions": directions} if len(directions) > 1 else {})
        for accuracy in evaluation.contrastive:
            figures = {
                key: _figures(estimate, {} if key == "sent" else {"sent": accuracy.by_context.get("sent")})
                for key, estimate in accuracy.by_context.items()
            }
            parts = contrastive.setdefault(label, {}).setdefault(accuracy.test_set, {})
            parts[accuracy.part] = {"items": accuracy.items, **figures}
    return {"cxmi": cxmi, "contrastive": contrastive}


def _bins(contrast: Contrast) -> dict[str, Any]:
    figures = {"against": contrast.first.name, "metric": contrast.metric, "segments": five_bins(contrast.gains)}
    evaluation = contrast.first.evaluation
    of_segments = np.array(evaluation.segment_directions)
    directions = {name: five_bins(contrast.gains[of_segments == name]) for name in evaluation.directions}
    return figures | ({"directions": directions} if len(directions) > 1 else {})


class _Comparison:
    """The outputs' scores, each tested against its rivals: in one direction, or over all."""

    def __init__(
        self, evaluations: Evaluations, baselines: Sequence[str], own_folder: bool, published: Published | None
    ) -> None:
        self.entries = entries = list(_entries(evaluations, own_folder))
        chosen = ({label: evaluations[label]} for label in baselines if label in evaluations)
        systems = [entry.system for own in chosen for entry in _baseline_first(_entries(own, own_folder))[:1]]
        self.rivals = rivals = {entry.name: _rivals(entry, entries, systems) for entry in entries}
        self.figures = {
            entry.name: {
                metric: _figures(estimate, {r.name: r.output.scores.get(metric) for r in rivals[entry.name].values()})
                for metric, estimate in entry.output.scores.items()
            }
            for entry in entries
        }
        self.grid, self.note = score_grid(self.figures, published or {}, entries, rivals), scores_note(entries, rivals)


class Report:
    """`scores` is what scores.json holds. As text, a report is its tables."""

    def __init__(
        self, evaluations: Evaluations, baselines: Sequence[str], own_folder: bool, background: Background | None = None
    ) -> None:
        """A system is tested against the first of the `baselines`, by their labels, that has its own test set."""
        self._background = background = background or Background()
        self._whole = whole = _Comparison(evaluations, baselines, own_folder, background.published)
        self._directions, published = {}, background.published_directions or {}
        for name in dict.fromkeys(name for own in evaluations.values() for name in own.directions):
            having = {label: own.in_direction(name) for label, own in evaluations.items() if name in own.directions}
            self._directions[name] = _Comparison(having, baselines, own_folder, published.get(name))
        self._contrasts = list(_contrasts(evaluations, whole.entries))
        self._by_direction = {name: own.entries for name, own in self._directions.items()}
        self._checks = {entry.name: check_figures(entry) for entry in whole.entries}
        self._warnings = length_warnings(self._checks, whole.rivals)
        for warning in self._warnings.values():
            log.warning("%s", warning)
        further = {
            "directions": {name: own.figures for name, own in self._directions.items()},
            "differences": difference_figures(self._by_direction, whole.entries, whole.rivals),
            "pairs": background.all_pairs and pair_figures(whole.entries),
            "checks": self._checks,
            "counts": {entry.name: entry.output.counts for entry in whole.entries},
            "bins": {contrast.second.name: _bins(contrast) for contrast in self._contrasts},
            **_context_figures(evaluations),
            "published": background.published,
            "published_directions": published,
        }
        self.scores: dict[str, Any] = {"systems": whole.figures} | {key: own for key, own in further.items() if own}
        self._arrange(list(evaluations.values()))

    def _arrange(self, evaluations: Sequence[Evaluation]) -> None:
        grid, note = self._whole.grid, self._whole.note
        lower = {metric for own in evaluations for metric in own.lower_is_better}
        is_mix = any(len(own.directions) > 1 for own in evaluations)
        main = main_table(grid, lower, "Scores, mean of the directions" if is_mix else "Scores", note)
        by_metric, grids = {}, {name: own.grid for name, own in self._directions.items()} | {MEAN: grid}
        if is_mix:
            metrics = dict.fromkeys(metric for own in self._whole.figures.values() for metric in own)
            by_metric = {metric: direction_tables(grids, metric, lower, note) for metric in metrics}
        tables = [main] * bool(main.rows) + [table for own in by_metric.values() for table in own]
        differences = differences_table(self.scores.get("differences", {}), lower)
        answers = [table for table in (checks_table(self._checks, self._whole.rivals), differences) if table.rows]
        self._leading = max(len(tables + answers), 1)
        self._tables = list(map(with_spread, tables + answers + further_tables(self.scores, grid, note)))
        self._is_mix = is_mix
        self._spreadsheet = [with_spread(long_table(grids, lower))] if is_mix else self._tables[:1]
        lead = next((by_metric[own.lead_metric] for own in evaluations if own.lead_metric in by_metric), [])
        self._last = list(map(with_spread, answers + lead))

    def __str__(self) -> str:
        """The answers and the lead metric's directions come last, where a terminal leaves them in view."""
        return as_text([table for table in self._tables if table not in self._last] + self._last)

    def files(self) -> Iterator[tuple[str, Iterable[str]]]:
        """Yield the name and the lines of each of the report's files."""
        tables, background = self._tables, self._background
        views = {"": self._whole.entries} | (self._by_direction if self._is_mix else {})
        page = render_page(
            self._by_direction,
            tables[: self._leading],
            [*tables[self._leading :], *background.tables],
            self._contrasts,
            background.curves,
            background.note,
            self._warnings.values(),
            page_data(views, self._whole.rivals, self._checks, self._warnings) if len(views[""]) > 1 else "",
        )
        yield "scores.json", [json_document(self.scores)]
        yield "report.html", [page]
        yield "table.md", [as_markdown(tables)]
        yield "table.tex", [as_latex(tables)]
        yield "table.csv", map(as_csv, self._spreadsheet)
