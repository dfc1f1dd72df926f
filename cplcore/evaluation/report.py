"""The report on one evaluation or several: its files, and among them the page report.html, which loads nothing."""

import base64
import hashlib
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib import resources
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, StrictUndefined, Template
from numpy.typing import NDArray

from cplcore import __version__
from cplcore.evaluation import comparison, tables
from cplcore.evaluation.changes import rule_changes
from cplcore.evaluation.comparison import Entry, JsonDict, SegmentGains, finite
from cplcore.evaluation.formats import Table, as_csv, as_latex, as_markdown, as_text
from cplcore.evaluation.results import DETAILS_FILE, Evaluation
from cplcore.evaluation.tables import Published, with_seed_columns
from cplcore.runtime.errors import log
from cplcore.runtime.files import json_document
from cplcore.runtime.run_folder import RunFolder

CHART_WIDTH, CHART_HEIGHT = 300, 130  # inside the axes
_MAX_POINTS = 200  # of a curve
_BARS_PER_SIDE = 10
_MAX_CHARACTERS = 50_000_000  # if the outputs have more, the page leaves the sentences out


class Background(NamedTuple):
    """What a recipe's report shows beside the scores."""

    tables: Sequence[Table] = ()
    curves: Sequence["Chart"] = ()
    note: str = ""
    published: Published | None = None
    published_directions: Mapping[str, Published] | None = None
    all_pairs: bool = False  # whether scores.json sets every output against every other


class Report:
    """`scores` is what scores.json holds. As text, a report is its tables.

    `evaluations` and `baselines` go by label. A system is tested against the first baseline with the same test set.
    A `standalone` report is on one evaluation, so its outputs' names need no label.
    """

    def __init__(
        self,
        evaluations: Mapping[str, Evaluation],
        baselines: Sequence[str],
        standalone: bool,
        background: Background | None = None,
    ) -> None:
        self._background = background = background or Background()
        self._entries = entries = comparison.list_entries(evaluations, baselines, standalone)
        self._by_direction = by_direction = dict[str, list[Entry]]()
        for name in dict.fromkeys(name for evaluation in evaluations.values() for name in evaluation.directions):
            narrowed = {label: e.in_direction(name) for label, e in evaluations.items() if name in e.directions}
            by_direction[name] = comparison.list_entries(narrowed, baselines, standalone)
        self._is_mix = any(len(evaluation.directions) > 1 for evaluation in evaluations.values())
        self._gains = list(comparison.segment_gains(evaluations.values(), entries))
        self._changes = rule_changes(comparison.featured_entry(entries)) if entries else []
        for entry in entries:
            if entry.length_warning:
                log.warning("%s", entry.length_warning)

        paired = entries if background.all_pairs else []
        sections = {
            "systems": {entry.name: entry.scores for entry in entries},
            "directions": {name: {entry.name: entry.scores for entry in group} for name, group in by_direction.items()},
            "differences": comparison.differences_json(entries, by_direction),
            "pairs": {a.name: {b.name: a.compare(b) for b in paired if b is not a} for a in paired},
            "checks": {entry.name: entry.checks for entry in entries},
            "counts": {entry.name: entry.output.counts for entry in entries},
            "bins": {pair.entry.name: comparison.bins_json(pair) for pair in self._gains},
            "cxmi": {label: comparison.cxmi_json(e) for label, e in evaluations.items() if e.cxmi},
            "contrastive": {label: comparison.contrastive_json(e) for label, e in evaluations.items() if e.contrastive},
            "published": background.published,
            "published_directions": background.published_directions,
        }
        self.scores: dict[str, Any] = {key: value for key, value in sections.items() if value or key == "systems"}
        self._make_tables(list(evaluations.values()))

    def _make_tables(self, evaluations: Sequence[Evaluation]) -> None:
        entries, published = self._entries, self._background.published_directions or {}
        grid, note = tables.score_grid(entries, self._background.published or {}), tables.scores_note(entries)
        lower = {metric for evaluation in evaluations for metric in evaluation.lower_is_better}
        main = tables.scores_table(grid, lower, "Scores, mean of the directions" if self._is_mix else "Scores", note)
        by_metric, stacked = {}, None
        if self._is_mix:
            grids = {name: tables.score_grid(e, published.get(name) or {}) for name, e in self._by_direction.items()}
            grids["mean"] = grid
            for metric in dict.fromkeys(metric for entry in entries for metric in entry.scores):
                by_metric[metric] = tables.direction_tables(grids, metric, metric in lower, note)
            stacked = tables.stacked_scores_table(grids, lower)
        verdicts = [tables.checks_table(entries), tables.differences_table(self.scores.get("differences", {}), lower)]
        lead = next((by_metric[e.lead_metric] for e in evaluations if e.lead_metric in by_metric), [])

        def finished(group: Iterable[Table]) -> list[Table]:
            return [with_seed_columns(table) for table in group if table.rows]

        summary = finished([main, *(table for group in by_metric.values() for table in group), *verdicts])
        self._tables = summary + finished(tables.detail_tables(self.scores, grid, note))
        self._above_charts = max(len(summary), 1)  # this many tables open the page
        self._printed_last = finished(verdicts + lead)  # where a terminal leaves them in view
        self._spreadsheet = [with_seed_columns(stacked)] if stacked else self._tables[:1]

    def __str__(self) -> str:
        text = as_text([table for table in self._tables if table not in self._printed_last] + self._printed_last)
        return "\n\n".join([text, *map(str, sorted(self._changes, key=lambda change: bool(change.example)))])

    def files(self) -> Iterator[tuple[str, Iterable[str]]]:
        """Yield the name and the lines of each of the report's files."""
        page = self._render_page()
        yield "scores.json", [json_document(self.scores)]
        yield "report.html", [page]
        yield "table.md", [as_markdown(self._tables)]
        yield "table.tex", [as_latex(self._tables)]
        yield "table.csv", map(as_csv, self._spreadsheet)

    def _render_page(self) -> str:
        script = _read_template("word_diff.js") + _read_template("page.js")
        return _page_template().render(
            note=self._background.note,
            changes=self._changes,
            leading=self._tables[: self._above_charts],
            tables=[*self._tables[self._above_charts :], *self._background.tables],
            histograms=list(map(_gains_chart, self._gains)),
            curves=self._background.curves,
            warnings=[entry.length_warning for entry in self._entries if entry.length_warning],
            data=_page_data(self._entries, self._by_direction if self._is_mix else {}),
            signatures=_signatures(self._by_direction),
            style=_read_template("page.css"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            width=CHART_WIDTH,
            height=CHART_HEIGHT,
            version=__version__,
        )


def write_report(evaluation: Evaluation, label: str, folder: RunFolder, settings: dict[str, Any]) -> Report:
    """End `cpl eval`: write the evaluation, its report and the run's record."""
    report = Report({label: evaluation}, [label] if evaluation.of_files else [], standalone=True)
    folder.write([(DETAILS_FILE, [evaluation.model_dump_json()])])
    folder.write(report.files())
    folder.save_record(settings)
    return report


# ---- What the page and its script read ----


def _read_template(name: str) -> str:
    return (resources.files("cplcore.evaluation") / "templates" / name).read_text(encoding="utf-8")


@cache
def _page_template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(_read_template("page.html"))


def _signatures(by_direction: Mapping[str, Sequence[Entry]]) -> list[tuple[str, str]]:
    """Return each signature under its metric's name, which lists the directions unless all of them share it."""
    users = defaultdict(list)
    for direction, entries in by_direction.items():
        scores = (item for entry in entries for item in entry.output.scores.items())
        for key in dict.fromkeys((metric, score.signature or score.not_scored) for metric, score in scores):
            users[key].append(direction)
    return [
        (f"{metric} ({', '.join(directions)})" if len(directions) < len(by_direction) else metric, signature)
        for (metric, signature), directions in users.items()
    ]


def _rounded(value: float | None) -> float | None:
    return None if value is None else finite(round(value, 4))


def _page_data(entries: Sequence[Entry], by_direction: Mapping[str, Sequence[Entry]]) -> str:
    """Return what page.js needs to compare any two outputs, as compressed JSON in base 64."""
    if len(entries) < 2:
        return ""
    ids, rivals = {entry.name: index for index, entry in enumerate(entries)}, comparison.main_rivals(entries)

    def view(direction: str, group: Sequence[Entry]) -> JsonDict:
        pairs = {}
        for earlier, later in combinations(group, 2):
            pairs[f"{ids[earlier.name]},{ids[later.name]}"] = {
                metric: [_rounded(test["difference"]), _rounded(test["margin"]), test["verdict"]]
                for metric, test in later.compare(earlier).items()
            }
        scores = {ids[e.name]: {metric: _rounded(s.score) for metric, s in e.output.scores.items()} for e in group}
        checks = {ids[e.name]: e.checks.get("directions", {}).get(direction, e.checks) for e in entries}
        return {"direction": direction, "scores": scores, "checks": checks, "pairs": pairs}

    selected = comparison.featured_entry(entries)
    data = _page_outputs(entries) | {
        "views": [view(direction, group) for direction, group in {"": entries, **by_direction}.items()],
        "lowerIsBetter": sorted({metric for entry in entries for metric in entry.evaluation.lower_is_better}),
        "first": {"system": ids[selected.name], "baseline": ids[rivals.get(selected, entries[0]).name]},
    }
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(zlib.compress(text.encode(errors="replace"))).decode()


def _page_outputs(entries: Sequence[Entry]) -> JsonDict:
    """Describe the outputs and their test sets. A row holds all texts of one segment, since they compress together."""
    lists_sentences = sum(len(text) for entry in entries for text in entry.output.texts) <= _MAX_CHARACTERS
    test_sets: dict[object, list[Sequence[str | None]]] = {}
    outputs = []
    for entry in entries:
        output, evaluation = entry.output, entry.evaluation
        key = tuple(evaluation.sources), tuple(evaluation.references)
        columns = test_sets.setdefault(key, [evaluation.docs, evaluation.segment_directions, *key])
        columns.append(output.texts)
        outputs.append(
            {
                "testSet": list(test_sets).index(key),
                "column": len(columns) - 1,
                "resampling": evaluation.resampling,
                "seeds": list(output.seeds),
                "metric": evaluation.lead_metric,
                "merits": list(map(_rounded, output.segment_merits)) if lists_sentences else [],
                "cutOff": [index for index, is_cut in enumerate(output.cut_off) if is_cut],
                "name": entry.name,
                "system": entry.system,
                "key": entry.condition,
                "warning": entry.length_warning,
            }
        )
    rows = [list(zip(*columns, strict=True)) for columns in test_sets.values()] if lists_sentences else []
    return {"outputs": outputs, "testSets": rows}


# ---- Charts, as coordinates that the template draws in SVG ----
#
# A plotting library would be a large dependency for two plain charts, and its SVG would not follow the page's style.

Points = Sequence[tuple[float, float]]
Tick = tuple[float, str]  # a position and its label


class Bar(NamedTuple):
    x: float
    width: float
    height: float
    side: str  # its CSS class
    label: str


class Chart(NamedTuple):
    title: str
    x_label: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: Mapping[str, Points]
    bars: list[Bar]


def _round_step(minimum: float) -> float:
    """Return the smallest of 1, 2 and 5 times a power of ten that reaches `minimum`."""
    power = 10.0 ** math.floor(math.log10(minimum))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= minimum)


class _Axis:
    def __init__(self, low: float, high: float, length: float, min_step: float = 1e-6) -> None:
        self.step = _round_step(max((high - low or abs(high)) / 5, min_step))
        self.first = math.floor(low / self.step)
        self.last, self.length = max(math.ceil(high / self.step), self.first + 1), length

    def position(self, value: float) -> float:
        return round((value / self.step - self.first) / (self.last - self.first) * self.length, 1)

    def ticks(self) -> list[Tick]:
        return [(self.position(n * self.step), f"{n * self.step:g}") for n in range(self.first, self.last + 1)]


def line_chart(title: str, x_label: str, series: Mapping[str, Points]) -> Chart:
    """Chart each series as a line. A long one is thinned by averaging neighbouring points."""
    thinned = {
        name: np.array([part.mean(0) for part in np.array_split(np.array(points), min(len(points), _MAX_POINTS))])
        for name, points in series.items()
    }
    xs, ys = np.concatenate(list(thinned.values())).T
    x_axis, y_axis = _Axis(0, xs.max(), CHART_WIDTH, min_step=1), _Axis(ys.min(), ys.max(), CHART_HEIGHT)
    lines = {name: [(x_axis.position(x), y_axis.position(y)) for x, y in points] for name, points in thinned.items()}
    return Chart(title, x_label, x_axis.ticks(), y_axis.ticks(), lines, [])


def histogram(title: str, x_label: str, gains: NDArray[np.float64]) -> Chart:
    """Chart the gains as bars around 0. The outermost bars also hold all that lies beyond them."""
    gains = gains[np.isfinite(gains)]
    reach = np.quantile(np.abs(gains), 0.98) if len(gains) else 0
    step = _round_step(max(reach / _BARS_PER_SIDE, 0.1))
    offsets = np.clip(np.round(gains / step), -_BARS_PER_SIDE, _BARS_PER_SIDE).astype(int)
    counts = np.bincount(offsets + _BARS_PER_SIDE, minlength=2 * _BARS_PER_SIDE + 1)
    y_axis, width = _Axis(0, counts.max(), CHART_HEIGHT, min_step=1), CHART_WIDTH / len(counts)
    bars, ticks = [], []
    for index, count in enumerate(counts):
        offset = index - _BARS_PER_SIDE
        label = {-_BARS_PER_SIDE: "≤ ", _BARS_PER_SIDE: "≥ "}.get(offset, "") + f"{offset * step:g}"
        side = "worse" if offset < 0 else "better" if offset else "level"
        height = y_axis.position(count)
        bars.append(Bar(round(index * width, 1), round(width - 1, 1), height, side, f"{label}: {count}"))
        if offset % 5 == 0:
            ticks.append((round((index + 0.5) * width, 1), label))
    return Chart(title, x_label, ticks, y_axis.ticks(), {}, bars)


def _gains_chart(pair: SegmentGains) -> Chart:
    differs = [a != b for a, b in zip(pair.entry.output.texts, pair.against.output.texts, strict=True)]
    return histogram(pair.title, f"gain in {pair.against.evaluation.lead_metric}", pair.gains[differs])
