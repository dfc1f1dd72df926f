"""`cpl run`: check all that a recipe needs, run its unfinished stages in order, and write one report over them all."""

import os
from collections import deque
from pathlib import Path
from typing import Any

from tabulate import tabulate

from cplcore.cli.commands import open_folder
from cplcore.cli.download import fetch, is_url
from cplcore.cli.options import RunOptions
from cplcore.corpus.languages import language_code
from cplcore.corpus.reading import read_corpora, read_segments
from cplcore.evaluation.formats import as_text
from cplcore.metrics.loading import load_metric
from cplcore.metrics.ranking import Consensus
from cplcore.model.model import Model
from cplcore.preference.candidates import outside_candidates
from cplcore.prompts.conversations import holds_conversations, read_conversations
from cplcore.prompts.prompt_file import read_prompt_file
from cplcore.recipes.recipe_file import read_recipe_file
from cplcore.recipes.report import published_scores, recipe_report, time_table
from cplcore.recipes.stage_state import StageState
from cplcore.recipes.stages import Stage, read_all_stages
from cplcore.recipes.workers import StageLog, Workers
from cplcore.runtime.errors import UserError, log, require_extra
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.run_folder import REPORT_FILES
from cplcore.settings import Direction, Languages, MetricSettings, ModelFiles, ModelSettings


def run(options: RunOptions) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("start `cpl run` without torchrun: it launches its workers on all GPUs itself")
    with Workers(options.ranks) as workers:  # before the checks, so that the tokenizer they read stays cached
        _run_recipe(options, workers)


def _run_recipe(options: RunOptions, workers: Workers) -> None:
    recipe = read_recipe_file(options.recipe, options.set)
    stages = read_all_stages(recipe, options.out, options.only)
    systems = list(dict.fromkeys(stage.system for stage in stages if stage.command == "eval"))
    statuses = _statuses(stages)
    for direction in dict.fromkeys(stage.direction for stage in stages):  # a bad file shows now, not after the work
        published_scores(recipe, systems, [direction] if direction else [])
    if options.dry_run:
        _print_plan(stages, statuses)
    _check_stages([stage for stage in stages if statuses[stage.folder] != "finished"])
    if options.dry_run:
        print("\nThe local files, the models and the metrics are in order. URLs are fetched when their stage runs.")
        return

    note = recipe.top["note"].value.strip() if "note" in recipe.top else ""
    with open_folder(options, "run", Ranks()) as folder:
        folder.claim(REPORT_FILES if systems else ())
        with workers:  # they must end before the lock is released
            for number, stage in enumerate(stages, 1):
                _run_stage(stage, f"[{number}/{len(stages)}] {stage.label}", options.out, workers)
        if systems:
            times = time_table(stages)
            report = recipe_report(recipe, stages, systems, note, times)
            folder.write(report.files())
            print(f"\n{as_text([times])}\n\n{report}\n\nReport: {options.out / 'report.html'}")
    if note:
        print(f"\n{note}")


def _statuses(stages: list[Stage]) -> dict[Path, str]:
    statuses: dict[Path, str] = {}
    for stage in stages:
        waits = any(statuses[stage.folder.parent / name] != "finished" for name in stage.needs)
        statuses[stage.folder] = "waiting" if waits else StageState(stage).status()
    return statuses


def _print_plan(stages: list[Stage], statuses: dict[Path, str]) -> None:
    rows = []
    for stage in stages:
        needs = [*sorted(stage.needs), *filter(is_url, stage.inputs)]
        rows.append([stage.label, stage.command, statuses[stage.folder], ", ".join(needs)])
    print(tabulate(rows, ["stage", "command", "status", "needs"], disable_numparse=True), flush=True)


def _run_stage(stage: Stage, heading: str, out: Path, workers: Workers) -> None:
    def with_downloads(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(with_downloads, value))
        return str(fetch(value)) if value in stage.inputs and is_url(value) else value

    state = StageState(stage)
    if state.status() == "finished":
        state.complete_record()
        return log.info("%s: already finished", heading)
    output = StageLog(out / f"{stage.label}.log")
    log.info("%s: its log is %s", heading, output.path)
    values = {key: with_downloads(value) for key, value in stage.values.items()}
    state.begin()
    try:
        workers.run(stage, values, output)
    except UserError as error:
        raise UserError(f"stage {stage.label} failed: {error}") from None
    finally:
        if output.warnings:
            log.info("%d warning%s in %s", output.warnings, "s" if output.warnings > 1 else "", output.path)
    state.finish()


# ---- The checks before any stage starts ----


def _check_stages(stages: list[Stage]) -> None:
    checked: set[str] = set()  # stages share most of their models, corpora and metrics
    for stage in stages:
        try:
            _check_stage(stage, checked)
        except UserError as error:
            raise UserError(f"stage {stage.label}: {error}") from None


def _check_stage(stage: Stage, checked: set[str]) -> None:
    """Open the stage's languages, model, files and metrics, except what a download or an earlier stage will bring."""

    def is_available(name: Any) -> bool:
        is_earlier_output = any(Path(name).is_relative_to(stage.folder.parent / needed) for needed in stage.needs)
        return not (is_earlier_output or is_url(str(name)))

    def is_first_use(*subject: object) -> bool:
        is_first = repr(subject) not in checked
        checked.add(repr(subject))
        return is_first

    options, values = stage.options(), stage.values
    for language in filter(None, options.given(Languages).values()):
        language_code(language)
    for logger in filter(values.get, ("tensorboard", "wandb")):
        require_extra(f"--{logger}", logger, logger)
    model = {key: value for key, value in options.given(ModelFiles).items() if is_available(value)}
    if "model" in model and is_first_use(model):
        Model(ModelSettings.model_construct(**model, device="cpu"), keep_loaded=False)

    if "prompt_file" in values and is_available(options.prompt_file):
        read_prompt_file(options.prompt_file)
    if "data" in values and (stage.command != "train" or options.objective in ("sft", "grpo")):
        for files in options.corpora():
            if all(map(is_available, filter(None, (files.data, files.ref, files.docs)))):
                files = files.model_copy(update={"data": Path(files.data)})
                if stage.command == "train" and holds_conversations(files.data):
                    deque(read_conversations(files.data), maxlen=0)  # reads to the end, and keeps nothing
                elif is_first_use(files):
                    deque(read_segments(files), maxlen=0)
    adds_candidates = stage.command in ("sample", "rounds") and (options.add_reference or options.add_outputs)
    # An adapter's languages may select among the rows. Then their number is not known yet.
    knows_rows = adds_candidates and (options.languages or options.directions or not options.adapter)
    if knows_rows and all(map(is_available, (*options.data, *options.ref, *options.docs, *options.add_outputs))):
        outside_candidates(read_corpora(options.corpora(), {}), [], options, None)

    # Where only an adapter or the corpus knows the languages, any will do to see whether a metric loads.
    given = options.part(MetricSettings)
    settings = given.model_copy(update=given.direction.or_else(Direction("fr", "en")).languages)
    for name in stage.metrics:
        # A termbase has its own languages, and may be an earlier stage's.
        can_load = name != "terms" or not given.termbase or (all(given.direction) and is_available(given.termbase))
        if can_load and is_first_use(name, settings):
            load_metric(name, settings, Ranks("cpu"))
    if values.get("consensus") or values.get("mbr"):
        Consensus(load_metric(options.mbr_metric if "mbr" in values else options.metric, settings, Ranks("cpu")))
