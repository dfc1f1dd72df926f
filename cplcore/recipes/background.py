"""What a recipe's report shows beside the scores: a paper's figures, training curves, the pairs, and the times."""

import csv
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import RootModel

from cplcore.corpus.languages import language_code
from cplcore.evaluation.report.charts import Chart, line_chart
from cplcore.evaluation.report.formats import Cell, Number, Table
from cplcore.evaluation.report.tables import Published
from cplcore.method import KINDS
from cplcore.preference.guards import PairLengths, count_words
from cplcore.preference.records import FROM_MODEL, PAIRS_FILE, Pair
from cplcore.recipes.recipe_file import RecipeFile
from cplcore.runtime.errors import UserError
from cplcore.runtime.run_folder import RECORD_FILE
from cplcore.runtime.text import optional_json_object, read_json_object, read_lines, read_records

_LABEL_COLUMNS = {"model", "system", "output", "metric", "mean"}
# Each chart's lines, by their keys in metrics.jsonl.
_CURVES: dict[str, dict[str, str]] = {
    "loss": {"loss": "training", "valid/loss": "validation"},
    "accuracy": {f"{kind}/accuracy": kind for kind in KINDS},
    "margin": {f"{kind}/margin": kind for kind in KINDS},
    "log-probability": {"chosen_logprob": "chosen", "rejected_logprob": "rejected"},
}


def _published_figure(row: Mapping[str, str], directions: Sequence[str]) -> tuple[str, float]:
    """Its row's label too: a mean over other directions than ours is labelled so."""
    if len(directions) > 1 and row.get("mean") and set(directions) == row.keys() - _LABEL_COLUMNS:
        return row["system"], float(row["mean"])
    if all(row[direction] for direction in directions):
        return row["system"], fmean(float(row[direction]) for direction in directions)
    return f"{row['system']}, mean of all directions", float(row["mean"])


def published_figures(recipe: RecipeFile, systems: list[str], directions: Sequence[str] = ()) -> Published:
    """From a CSV with a column for each direction: the mean of `directions`, or else that of [common]."""
    setting, common = recipe.top.get("published"), {key: str(own.value) for key, own in recipe.common.items()}
    if not directions and all(languages := [common.get(key, "") for key in ("src_lang", "tgt_lang")]):
        directions = ["-".join(map(language_code, languages))]
    if not (setting and setting.value and directions):
        return {}
    path = setting.folder / setting.value
    figures: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for number, row in enumerate(csv.DictReader(read_lines(path)), 2):
        try:
            is_ours = Path(common.get("model", "")).name.casefold() == row["model"].casefold()
            has_figures = row.keys() >= set(directions) and ("mean" in row or all(map(row.get, directions)))
            if is_ours and row["system"] in systems and has_figures:
                label, figure = _published_figure(row, directions)
                figures[label][row["output"]][row["metric"]] = figure
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{path}:{number}: a missing column or a bad figure: {error}") from None
    return figures


def published_by_direction(recipe: RecipeFile, systems: list[str], directions: Sequence[str]) -> dict[str, Published]:
    """Where there are several, each one's own figures."""
    found = {name: published_figures(recipe, systems, [name]) for name in directions if len(directions) > 1}
    return {name: {system: own[system] for system in systems if system in own} for name, own in found.items() if own}


def training_charts(folders: Mapping[str, Path]) -> list[Chart]:
    charts = []
    for label, folder in folders.items():
        steps = [line.root for line in read_records(folder / "metrics.jsonl", RootModel[dict[str, Any]])]
        for title, names in _CURVES.items():
            series = {
                name: points
                for key, name in names.items()
                if (points := [(line["step"], line[key]) for line in steps if math.isfinite(line.get(key, math.nan))])
            }
            if series:
                charts.append(line_chart(f"{label}: {title}", "step", series))
    return charts


def _mean(values: list[float], digits: int) -> Cell:
    return Number(fmean(values), digits) if values else ""


def pair_tables(folders: Mapping[str, Path]) -> list[Table]:
    kept: list[list[Cell]] = []
    lost: list[list[Cell]] = []
    origins: list[list[Cell]] = []
    notes = ["Means over the pairs; scores times 100."]
    for label, folder in folders.items():
        by_kind = defaultdict(list)
        for pair in read_records(folder / PAIRS_FILE, Pair):
            by_kind[pair.kind].append(pair)
        for kind in filter(by_kind.get, KINDS):
            pairs = by_kind[kind]
            chosen = [100 * pair.chosen_score for pair in pairs if pair.chosen_score is not None]
            rejected = [100 * pair.rejected_score for pair in pairs if pair.rejected_score is not None]
            words = [count_words(pair.chosen) for pair in pairs], [count_words(pair.rejected) for pair in pairs]
            means = _mean(chosen, 2), _mean(rejected, 2), _mean(words[0], 1), _mean(words[1], 1)
            kept.append([label, kind, Number(len(pairs), 0), *means])
        sides = Counter((pair.chosen_origin, pair.rejected_origin) for pairs in by_kind.values() for pair in pairs)
        if sides.keys() - {(FROM_MODEL, FROM_MODEL)}:
            origins += [[label, *names, Number(n, 0)] for names, n in sides.most_common()]
        record = read_json_object(folder / RECORD_FILE)
        if warning := PairLengths(**record.get("lengths", {})).warning():
            notes.append(f"In {label}, {warning}.")
        counts = record.get("counts", {})
        for key, what in {"removed_candidates": "candidates", "dropped_pairs": "pairs"}.items():
            lost += [[label, what, reason, Number(n, 0)] for reason, n in counts.get(key, {}).items() if n]
    header = ["run", "kind", "pairs", "chosen score", "rejected score", "chosen words", "rejected words"]
    tables = [
        Table("Preference pairs", header, kept, " ".join(notes)),
        Table("Where the pairs came from", ["run", "chosen", "rejected", "pairs"], origins),
        Table("Left out by selection", ["run", "what", "reason", "count"], lost),
    ]
    return [table for table in tables if table.rows]


def rounds_of(folder: Path) -> list[dict[str, Any]]:
    return read_json_object(folder / RECORD_FILE)["rounds"]


def round_tables(folders: Mapping[str, Path]) -> list[Table]:
    tables = []
    for label, folder in folders.items():
        record = read_json_object(folder / RECORD_FILE)
        keys = record["settings"]["valid_metric"], "length_ratio"
        rows: list[list[Cell]] = [
            [str(own["round"]), *(Number(own[key], 2) for key in keys), "kept" * (own["round"] == record["kept_round"])]
            for own in record["rounds"]
        ]
        header, note = ["round", keys[0], "length ratio", ""], "Means over the conditions. Round 0 is the start."
        tables.append(Table(f"Validation of {label}", header, rows, note))
    return tables


def time_table(folders: Mapping[str, Path]) -> Table:
    recorded = {label: optional_json_object(folder / RECORD_FILE).get("seconds") for label, folder in folders.items()}
    seconds = {label: [own["loading"], own["work"], sum(own.values())] for label, own in recorded.items() if own}
    totals = [sum(column) for column in zip(*seconds.values(), strict=True)]
    figures = [(label, seconds.get(label)) for label in folders] + [("all stages", totals)]
    rows: list[list[Cell]] = [[label, *(Number(n, 1) for n in own or [None] * 3)] for label, own in figures]
    note = "A stage that was resumed counts only its last part."
    return Table("Time in seconds", ["stage", "loading", "work", "total"], rows, note)
