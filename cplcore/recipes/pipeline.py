"""`cpl run`: a recipe's stages in order, then one report over them all."""

import os
from contextlib import closing
from pathlib import Path
from typing import Any

from tabulate import tabulate

from cplcore.cli.commands import open_folder
from cplcore.cli.download import fetch, is_url
from cplcore.cli.options import RunOptions
from cplcore.evaluation.joining import joined_evaluation
from cplcore.evaluation.report.formats import Table, as_text
from cplcore.evaluation.report.report import Background, Report
from cplcore.evaluation.results import Evaluation
from cplcore.evaluation.seeds import mean_of_seeds
from cplcore.recipes.background import (
    pair_tables,
    published_by_direction,
    published_figures,
    round_tables,
    rounds_of,
    time_table,
    training_charts,
)
from cplcore.recipes.directions import read_all_stages
from cplcore.recipes.preflight import check_stages
from cplcore.recipes.recipe import Stage
from cplcore.recipes.recipe_file import RecipeFile, read_recipe_file
from cplcore.recipes.stage_log import StageLog
from cplcore.recipes.stage_state import StageState
from cplcore.recipes.variants import SEED
from cplcore.recipes.workers import Workers
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.run_folder import REPORT_FILES


def _plan(stages: list[Stage]) -> dict[Path, str]:
    plan: dict[Path, str] = {}
    for stage in stages:
        waits = any(plan[stage.folder.parent / name] != "finished" for name in stage.needs)
        plan[stage.folder] = "waiting" if waits else StageState(stage).status()
    return plan


def _print_plan(stages: list[Stage], plan: dict[Path, str]) -> None:
    rows = []
    for stage in stages:
        needs = [*sorted(stage.needs), *filter(is_url, stage.inputs)]
        rows.append([stage.label, stage.command, plan[stage.folder], ", ".join(needs)])
    print(tabulate(rows, ["stage", "command", "status", "needs"], disable_numparse=True), flush=True)


def _downloaded(value: Any, stage: Stage) -> Any:
    if isinstance(value, list):
        return [_downloaded(item, stage) for item in value]
    return str(fetch(value)) if value in stage.inputs and is_url(value) else value


def _run_stage(stage: Stage, heading: str, options: RunOptions, workers: Workers) -> None:
    state = StageState(stage)
    if state.status() == "finished":
        state.complete_record()
        return log.info("%s: already finished", heading)
    output = StageLog(options.out / f"{stage.label}.log")
    log.info("%s: its log is %s", heading, output.path)
    values = {key: _downloaded(value, stage) for key, value in stage.values.items()}
    state.begin()
    try:
        workers.run(stage, values, output)
    except UserError as error:
        raise UserError(f"stage {stage.label} failed: {error}") from None
    finally:
        if output.warnings:
            log.info("%d warning%s in %s", output.warnings, "s" * (output.warnings > 1), output.path)
    state.finish()


def _evaluation(stages: list[Stage], system: str) -> Evaluation:
    parts: dict[str, dict[str, Evaluation]] = {}
    for stage in stages:
        if stage.command == "eval" and stage.system == system:
            parts.setdefault(stage.choice.get(SEED, ""), {})[stage.direction] = Evaluation.read(stage.folder)
    runs = {seed: joined_evaluation(own) if len(own) > 1 else own.popitem()[1] for seed, own in parts.items()}
    return mean_of_seeds(system, runs)


def _folders(stages: list[Stage], verb: str) -> dict[str, Path]:
    """That a verb wrote: as a stage, or in one's rounds."""
    folders = {}
    for stage in stages:
        if stage.command == verb:
            folders[stage.label] = stage.folder
        for own in rounds_of(stage.folder)[1:] if stage.command == "rounds" else ():
            folders[f"{stage.label} {own['round']}"] = stage.folder / f"round-{own['round']}" / verb
    return folders


def _report(recipe: RecipeFile, stages: list[Stage], systems: list[str], note: str, times: Table) -> Report:
    training, samples = (_folders(stages, verb) for verb in ("train", "sample"))
    evaluations = {system: _evaluation(stages, system) for system in systems}
    baselines = [stage.system for stage in stages if stage.is_baseline and stage.command == "eval"]
    runs = list(dict.fromkeys(stage.direction for stage in stages if stage.direction))
    directions = next((own.directions for own in evaluations.values() if len(own.directions) > 1), runs)
    background = Background(
        [*round_tables({s.label: s.folder for s in stages if s.command == "rounds"}), *pair_tables(samples), times],
        training_charts(training),
        note,
        published_figures(recipe, systems, directions),
        published_by_direction(recipe, systems, directions),
        all_pairs=bool(recipe.axes),
    )
    return Report(evaluations, baselines or systems[:1], own_folder=False, background=background)


def _run_recipe(options: RunOptions, workers: Workers) -> None:
    recipe = read_recipe_file(options.recipe, options.set)
    stages = read_all_stages(recipe, options.out, options.only)
    systems, plan = list(dict.fromkeys(stage.system for stage in stages if stage.command == "eval")), _plan(stages)
    for direction in dict.fromkeys(stage.direction for stage in stages):  # a bad file shows now, not after the work
        published_figures(recipe, systems, [direction] * bool(direction))
    if options.dry_run:
        _print_plan(stages, plan)
    check_stages([stage for stage in stages if plan[stage.folder] != "finished"])
    if options.dry_run:
        print("\nThe local files, the models and the metrics are in order. URLs are fetched when their stage runs.")
        return

    note = recipe.top["note"].value.strip() if "note" in recipe.top else ""
    with open_folder(options, "run", Ranks()) as out:
        out.claim(REPORT_FILES if systems else ())
        with closing(workers):  # before the lock is given up
            for number, stage in enumerate(stages, 1):
                _run_stage(stage, f"[{number}/{len(stages)}] {stage.label}", options, workers)
        if systems:
            times = time_table({stage.label: stage.folder for stage in stages})
            report = _report(recipe, stages, systems, note, times)
            out.write(report.files())
            print(f"\n{as_text([times])}\n\n{report}\n\nReport: {options.out / 'report.html'}")
    if note:
        print(f"\n{note}")


def run(options: RunOptions) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("start `cpl run` without torchrun: it launches its workers on all GPUs itself")
    with closing(Workers(options.ranks)) as workers:  # already now, so that the tokenizer which the checks read is kept
        _run_recipe(options, workers)
