"""What a recipe's report shows of its training and sampling stages."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import RootModel

from cplcore.evaluation.report.charts import Chart, line_chart
from cplcore.evaluation.report.formats import Cell, Number, Table
from cplcore.preference.records import KINDS, Pair
from cplcore.preference.selection import count_words
from cplcore.runtime.text import read_json_object, read_records

# Each chart's lines, by their keys in metrics.jsonl.
_CURVES: dict[str, dict[str, str]] = {
    "loss": {"loss": "training", "valid/loss": "validation"},
    "accuracy": {f"{kind}/accuracy": kind for kind in KINDS},
    "margin": {f"{kind}/margin": kind for kind in KINDS},
}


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
    for label, folder in folders.items():
        by_kind = defaultdict(list)
        for pair in read_records(folder / "pairs.jsonl", Pair):
            by_kind[pair.kind].append(pair)
        for kind in filter(by_kind.get, KINDS):
            pairs = by_kind[kind]
            chosen = [100 * pair.chosen_score for pair in pairs if pair.chosen_score is not None]
            rejected = [100 * pair.rejected_score for pair in pairs if pair.rejected_score is not None]
            words = [count_words(pair.chosen) for pair in pairs], [count_words(pair.rejected) for pair in pairs]
            means = _mean(chosen, 2), _mean(rejected, 2), _mean(words[0], 1), _mean(words[1], 1)
            kept.append([label, kind, Number(len(pairs), 0), *means])
        counts = read_json_object(folder / "run.json").get("counts", {})
        for key, what in {"removed_candidates": "candidates", "dropped_pairs": "pairs"}.items():
            lost += [[label, what, reason, Number(n, 0)] for reason, n in counts.get(key, {}).items() if n]
    header = ["run", "kind", "pairs", "chosen score", "rejected score", "chosen words", "rejected words"]
    tables = [
        Table("Preference pairs", header, kept, "Means over the pairs; scores times 100."),
        Table("Left out by selection", ["run", "what", "reason", "count"], lost),
    ]
    return [table for table in tables if table.rows]
