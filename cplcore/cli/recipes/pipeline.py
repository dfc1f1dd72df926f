"""`cpl run`: a recipe's stages in order, then one report over them all."""

import codecs
import io
import json
import os
import signal
import sys
from subprocess import PIPE, STDOUT, Popen
from typing import Any

import torch
from tabulate import tabulate

from cplcore.cli.download import fetch, is_url
from cplcore.cli.job import LockedFolder
from cplcore.cli.lifetime import PARENT_VARIABLE
from cplcore.cli.options import VERBS, RunOptions
from cplcore.cli.recipes import launcher
from cplcore.cli.recipes.background import pair_tables, published_figures, training_charts
from cplcore.cli.recipes.preflight import check_stages
from cplcore.cli.recipes.recipe import Stage, read_stages
from cplcore.cli.recipes.recipe_file import read_recipe_file
from cplcore.cli.recipes.stage_log import StageLog
from cplcore.cli.recipes.stage_state import StageState
from cplcore.evaluation.report.report import Background, Report
from cplcore.evaluation.report.tables import Published
from cplcore.evaluation.results import Evaluation
from cplcore.runtime.errors import Interrupted, UserError, log
from cplcore.runtime.files import write_lines
from cplcore.runtime.progress import refresh_seconds
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.run_record import REPORT_FILES
from cplcore.runtime.signals import on_signals

_PARALLEL_COMMANDS = ("train", "sample", "eval")


def _plan(stages: list[Stage]) -> dict[str, str]:
    plan: dict[str, str] = {}
    for stage in stages:
        waits = any(plan[name] != "finished" for name in stage.needs)
        plan[stage.name] = "waiting" if waits else StageState(stage).status()
    return plan


def _print_plan(stages: list[Stage], plan: dict[str, str]) -> None:
    rows = []
    for stage in stages:
        needs = [*sorted(stage.needs), *filter(is_url, stage.inputs)]
        rows.append([stage.name, stage.command, plan[stage.name], ", ".join(needs)])
    print(tabulate(rows, ["stage", "command", "status", "needs"], disable_numparse=True), flush=True)


def _downloaded(value: Any, stage: Stage) -> Any:
    if isinstance(value, list):
        return [_downloaded(item, stage) for item in value]
    return str(fetch(value)) if value in stage.inputs and is_url(value) else value


def _launch(stage: Stage, values: dict[str, Any], ranks: int, output: StageLog) -> None:
    """Run the stage in processes of its own, which give all their GPU memory back."""
    config = stage.folder.parent / ".stages" / f"{stage.name}.toml"
    # JSON's strings, numbers and lists are also TOML's.
    write_lines(config, (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()))
    program = [launcher.__name__, str(ranks)] if ranks > 1 else ["cplcore"]
    command = [sys.executable, "-u", "-m", *program, stage.command, "--config", str(config), "--out", str(stage.folder)]
    environment = os.environ | {PARENT_VARIABLE: str(os.getpid()), "TQDM_MININTERVAL": str(refresh_seconds())}
    # In a session of its own, so that a Ctrl-C reaches it just once, through us.
    process = Popen(command, stdout=PIPE, stderr=STDOUT, env=environment, start_new_session=True)
    with process, on_signals(process.send_signal, also=[signal.SIGHUP]) as received:
        assert isinstance(process.stdout, io.BufferedReader)
        for text in codecs.iterdecode(iter(process.stdout.read1, b""), "utf-8", "replace"):
            output.write(text)
    if received:
        raise Interrupted(f"stopped in stage {stage.name}; run the same command to resume", received[0])
    if process.returncode:
        raise UserError(output.last_error or f"it ended with status {process.returncode}; see {output.path}")


def _run_stage(stage: Stage, heading: str, options: RunOptions) -> None:
    state, ranks = StageState(stage), options.ranks
    if state.status() == "finished":
        state.complete_record()
        return log.info("%s: already finished", heading)
    output = StageLog(options.out / f"{stage.name}.log")
    log.info("%s: its log is %s", heading, output.path)
    values = {key: _downloaded(value, stage) for key, value in stage.values.items()}
    gpus = 0 if values.get("device") == "cpu" else torch.cuda.device_count()
    state.begin()
    try:
        # Triton's interpreter can only be switched on in a process that has not imported Triton yet.
        if stage.command in _PARALLEL_COMMANDS and (gpus or (ranks or 1) > 1 or values.get("backend") == "triton"):
            _launch(stage, values, ranks or gpus or 1, output)
        else:
            with output.taking_all_output():
                VERBS[stage.command].run(stage.options(**values))
    except UserError as error:
        raise UserError(f"stage {stage.name} failed: {error}") from None
    finally:
        if output.warnings:
            log.info("%d warning%s in %s", output.warnings, "s" * (output.warnings > 1), output.path)
    state.finish()


def _report(stages: list[Stage], note: str, published: Published) -> Report:
    training, samples = ({s.name: s.folder for s in stages if s.command == verb} for verb in ("train", "sample"))
    evaluations = {stage.system: Evaluation.read(stage.folder) for stage in stages if stage.command == "eval"}
    baselines = [stage.system for stage in stages if stage.is_baseline and stage.command == "eval"]
    background = Background(pair_tables(samples), training_charts(training), note, published)
    return Report(evaluations, baselines, own_folder=False, background=background)


def run(options: RunOptions) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("start `cpl run` without torchrun: it launches each stage on all GPUs itself")
    recipe = read_recipe_file(options.recipe, options.set)
    stages = read_stages(recipe, options.out, options.only)
    systems = [stage.system for stage in stages if stage.command == "eval"]
    published, plan = published_figures(recipe, systems), _plan(stages)
    if options.dry_run:
        _print_plan(stages, plan)
    check_stages([stage for stage in stages if plan[stage.name] != "finished"])
    if options.dry_run:
        print("\nThe local files, the models and the metrics are in order. URLs are fetched when their stage runs.")
        return

    note = recipe.top["note"].value.strip() if "note" in recipe.top else ""
    with LockedFolder(options, "run", Ranks()) as out:
        out.claim(REPORT_FILES if systems else ())
        for number, stage in enumerate(stages, 1):
            _run_stage(stage, f"[{number}/{len(stages)}] {stage.name}", options)
        if systems:
            out.on_main((report := _report(stages, note, published)).write)
            print(f"\n{report}\n\nReport: {options.out / 'report.html'}")
    if note:
        print(f"\n{note}")
