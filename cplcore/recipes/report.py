"""A recipe's report: the scores of its eval stages, with published scores, training curves, the pairs and the times."""

import csv
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import RootModel

from cplcore.corpus.languages import language_code
from cplcore.evaluation.formats import Cell, Number, Table
from cplcore.evaluation.report import Background, Chart, Report, line_chart
from cplcore.evaluation.results import Evaluation, joined_evaluation, mean_of_seeds
from cplcore.evaluation.tables import Published
from cplcore.method import KINDS
from cplcore.preference.records import FROM_MODEL, PAIRS_FILE, Pair
from cplcore.preference.selection import PairLengths, count_words
from cplcore.recipes.recipe_file import RecipeFile
from cplcore.recipes.stages import SEED_AXIS, Stage
from cplcore.runtime.errors import UserError
from cplcore.runtime.run_folder import RECORD_FILE
from cplcore.runtime.text import optional_json_object, read_json_object, read_lines, read_records

_NON_DIRECTION_COLUMNS = {"model", "system", "output", "metric", "mean"}
# Each chart's lines, by their keys in metrics.jsonl.
_CURVES: dict[str, dict[str, str]] = {
    "loss": {"loss": "training", "valid/loss": "validation"},
    "reward": {"reward": "mean", "reward_std": "spread in a group"},
    "shares": {"equal_rewards": "groups with equal rewards", "cut_off": "outputs cut off", "faulty": "faulty outputs"},
    "output length": {"output_tokens": "tokens"},
    "distance from the start": {"kl": "KL a token"},
    "seconds": {"sample_seconds": "sampling", "score_seconds": "scoring", "train_seconds": "training"},
    "accuracy": {f"{kind}/accuracy": kind for kind in KINDS},
    "margin": {f"{kind}/margin": kind for kind in KINDS},
    "log-probability": {"chosen_logprob": "chosen", "rejected_logprob": "rejected"},
}


def recipe_report(recipe: RecipeFile, stages: list[Stage], systems: list[str], note: str, times: Table) -> Report:
    evaluations = {system: _evaluation(stages, system) for system in systems}
    baselines = [stage.system for stage in stages if stage.is_baseline and stage.command == "eval"]
    # The directions are those of a mixed test set, if there is one, or else those of `each_direction`.
    listed = list(dict.fromkeys(stage.direction for stage in stages if stage.direction))
    directions = next((result.directions for result in evaluations.values() if len(result.directions) > 1), listed)
    round_tables = [_round_table(stage) for stage in stages if stage.command == "rounds"]
    background = Background(
        [*round_tables, *pair_tables(_folders_of("sample", stages)), times],
        training_charts(_folders_of("train", stages)),
        note,
        published_scores(recipe, systems, directions),
        _published_by_direction(recipe, systems, directions) if len(directions) > 1 else {},
        all_pairs=bool(recipe.axes),
    )
    return Report(evaluations, baselines or systems[:1], standalone=False, background=background)


def _evaluation(stages: list[Stage], system: str) -> Evaluation:
    """Join a system's evaluations over the directions, and take the mean over the seeds."""
    by_seed: dict[str, dict[str, Evaluation]] = defaultdict(dict)
    for stage in stages:
        if stage.command == "eval" and stage.system == system:
            by_seed[stage.combination.get(SEED_AXIS, "")][stage.direction] = Evaluation.read(stage.folder)
    runs = {seed: joined_evaluation(parts) if len(parts) > 1 else parts.popitem()[1] for seed, parts in by_seed.items()}
    return mean_of_seeds(system, runs)


def _folders_of(command: str, stages: list[Stage]) -> dict[str, Path]:
    """Return the folders that `command` wrote, as a stage or within a stage's rounds, by their labels."""
    folders = {}
    for stage in stages:
        if stage.command == command:
            folders[stage.label] = stage.folder
        if stage.command == "rounds":
            for result in read_json_object(stage.folder / RECORD_FILE)["rounds"][1:]:
                folders[f"{stage.label} {result['round']}"] = stage.folder / f"round-{result['round']}" / command
    return folders


def published_scores(recipe: RecipeFile, systems: list[str], directions: Sequence[str] = ()) -> Published:
    """Read the recipe's CSV of a paper's scores. Return their mean over `directions`, by default that of [common]."""
    setting, common = recipe.top.get("published"), {key: str(given.value) for key, given in recipe.common.items()}
    if not directions and all(languages := [common.get(key, "") for key in ("src_lang", "tgt_lang")]):
        directions = ["-".join(map(language_code, languages))]
    if not (setting and setting.value and directions):
        return {}
    path = setting.folder / setting.value
    scores: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for number, row in enumerate(csv.DictReader(read_lines(path)), 2):
        try:
            is_our_model = Path(common.get("model", "")).name.casefold() == row["model"].casefold()
            has_scores = row.keys() >= set(directions) and ("mean" in row or all(map(row.get, directions)))
            if is_our_model and row["system"] in systems and has_scores:
                label, score = _published_mean(row, directions)
                scores[label][row["output"]][row["metric"]] = score
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{path}:{number}: a missing column or a bad figure: {error}") from None
    return scores


def _published_mean(row: Mapping[str, str], directions: Sequence[str]) -> tuple[str, float]:
    """Return a row's label and score. The label says so if the mean is over other directions than ours."""
    if len(directions) > 1 and row.get("mean") and set(directions) == row.keys() - _NON_DIRECTION_COLUMNS:
        return row["system"], float(row["mean"])
    if all(row[direction] for direction in directions):
        return row["system"], fmean(float(row[direction]) for direction in directions)
    return f"{row['system']}, mean of all directions", float(row["mean"])


def _published_by_direction(recipe: RecipeFile, systems: list[str], directions: Sequence[str]) -> dict[str, Published]:
    by_direction: dict[str, Published] = {}
    for direction in directions:
        if scores := published_scores(recipe, systems, [direction]):
            by_direction[direction] = {system: scores[system] for system in systems if system in scores}
    return by_direction


def training_charts(folders: Mapping[str, Path]) -> list[Chart]:
    charts = []
    for label, folder in folders.items():
        steps = [line.root for line in read_records(folder / "metrics.jsonl", RootModel[dict[str, Any]])]
        for title, names in _CURVES.items():
            series = {}
            for key, name in names.items():
                if points := [(step["step"], step[key]) for step in steps if math.isfinite(step.get(key, math.nan))]:
                    series[name] = points
            if series:
                charts.append(line_chart(f"{label}: {title}", "step", series))
    return charts


def pair_tables(folders: Mapping[str, Path]) -> list[Table]:
    kept: list[list[Cell]] = []
    origins: list[list[Cell]] = []
    left_out: list[list[Cell]] = []
    notes = ["Means over the pairs; scores times 100."]
    for label, folder in folders.items():
        by_kind = defaultdict(list)
        for pair in read_records(folder / PAIRS_FILE, Pair):
            by_kind[pair.kind].append(pair)
        kept += [[label, kind, *_pair_statistics(by_kind[kind])] for kind in KINDS if kind in by_kind]
        by_origin = Counter((pair.chosen_origin, pair.rejected_origin) for pairs in by_kind.values() for pair in pairs)
        if by_origin.keys() - {(FROM_MODEL, FROM_MODEL)}:
            origins += [[label, *names, Number(n, 0)] for names, n in by_origin.most_common()]
        record = read_json_object(folder / RECORD_FILE)
        if warning := PairLengths(**record.get("lengths", {})).warning():
            notes.append(f"In {label}, {warning}.")
        counts = record.get("counts", {})
        for key, what in {"removed_candidates": "candidates", "dropped_pairs": "pairs"}.items():
            left_out += [[label, what, reason, Number(n, 0)] for reason, n in counts.get(key, {}).items() if n]
    header = ["run", "kind", "pairs", "chosen score", "rejected score", "chosen words", "rejected words"]
    tables = [
        Table("Preference pairs", header, kept, " ".join(notes)),
        Table("Where the pairs came from", ["run", "chosen", "rejected", "pairs"], origins),
        Table("Left out by selection", ["run", "what", "reason", "count"], left_out),
    ]
    return [table for table in tables if table.rows]


def _pair_statistics(pairs: list[Pair]) -> list[Cell]:
    chosen = [100 * pair.chosen_score for pair in pairs if pair.chosen_score is not None]
    rejected = [100 * pair.rejected_score for pair in pairs if pair.rejected_score is not None]
    scores: list[Cell] = [Number(fmean(side), 2) if side else "" for side in (chosen, rejected)]
    words = fmean(count_words(pair.chosen) for pair in pairs), fmean(count_words(pair.rejected) for pair in pairs)
    return [Number(len(pairs), 0), *scores, Number(words[0], 1), Number(words[1], 1)]


def _round_table(stage: Stage) -> Table:
    record = read_json_object(stage.folder / RECORD_FILE)
    metric, rows = record["settings"]["valid_metric"], list[list[Cell]]()
    for result in record["rounds"]:
        mark = "kept" if result["round"] == record["kept_round"] else ""
        rows.append([str(result["round"]), Number(result[metric], 2), Number(result["length_ratio"], 2), mark])
    note = "Means over the conditions. Round 0 is the start."
    return Table(f"Validation of {stage.label}", ["round", metric, "length ratio", ""], rows, note)


def time_table(stages: list[Stage]) -> Table:
    seconds = {}
    for stage in stages:
        if recorded := optional_json_object(stage.folder / RECORD_FILE).get("seconds"):
            seconds[stage.label] = [recorded["loading"], recorded["work"], sum(recorded.values())]
    seconds["all stages"] = [sum(column) for column in zip(*seconds.values(), strict=True)]
    labels = [*(stage.label for stage in stages), "all stages"]
    rows: list[list[Cell]] = [[label, *(Number(n, 1) for n in seconds.get(label) or [None] * 3)] for label in labels]
    note = "A stage that was resumed counts only its last part."
    return Table("Time in seconds", ["stage", "loading", "work", "total"], rows, note)
