"""Training: the checks before it, and the loop."""

import signal
from collections import deque
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch

from cplcore.corpus.corpus import Data
from cplcore.metrics.loading import MetricChoice, metric_name
from cplcore.model.model import Model
from cplcore.runtime.defaults import as_flags
from cplcore.runtime.devices import Moment
from cplcore.runtime.errors import Interrupted, UserError, log, out_of_memory_advice, require_extra
from cplcore.runtime.out_folder import Out, OutFolder
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.signals import on_signals
from cplcore.runtime.stopwatch import stopwatch
from cplcore.training.checkpoints import Checkpoints, Progress
from cplcore.training.examples import as_training_data
from cplcore.training.groups import count_terms
from cplcore.training.losses import LOSSES
from cplcore.training.losses.base import PairLoss
from cplcore.training.plan import Plan, make_plan, with_run_defaults
from cplcore.training.profiling import profiled
from cplcore.training.reference import reference_logprobs
from cplcore.training.resuming import claim_for_run, finished_result, with_recorded_defaults
from cplcore.training.schedule import endless_steps, learning_rate
from cplcore.training.settings import TrainAndTranslateSettings, TrainSettings
from cplcore.training.step_log import StepLog
from cplcore.training.trained_weights import TrainedWeights, adopt_result
from cplcore.training.trainer import QueuedStep, Trainer, build_trainer
from cplcore.training.translated_validation import translated_validation
from cplcore.training.wandb_run import wandb_record, wandb_run

StepFigures = dict[str, float]
# Steps that are queued before the last one's figures are read, so that the device never waits for the host. A CPU has
# no queue, and there it would only delay the log.
STEPS_AHEAD = {"cuda": 1}


def _validate(
    trainer: Trainer, plan: Plan, progress: Progress, weights: TrainedWeights, out: Path | None
) -> StepFigures:
    """The translations' score, where there is one, says which step is best, and else the loss does."""
    figures = trainer.validate(plan.validation) if plan.validation else {}
    if plan.translated:
        with weights.model.loaded.as_it_is_trained(weights.for_inference()):
            figures |= plan.translated.figures()
    cost = plan.translated.cost(figures) if plan.translated else figures["loss"]
    progress.validations_since_best += 1
    if progress.best_loss is None or cost < progress.best_loss:
        progress.best_loss, progress.best_step, progress.validations_since_best = cost, progress.step, 0
        weights.keep_as_best(out)
    return {f"valid/{name}": value for name, value in figures.items()}


def _run_steps(
    trainer: Trainer, plan: Plan, weights: TrainedWeights, out: Path | None, wandb: Any
) -> list[StepFigures]:
    """From the newest checkpoint to the end."""
    settings, is_main = trainer.settings, trainer.ranks.is_main
    checkpoints = Checkpoints(out, trainer) if out else None
    progress = checkpoints.restore() if checkpoints else Progress()
    batches = islice(endless_steps(plan.groups, plan.batch_size, settings.seed), progress.step, plan.steps)
    steps = map(trainer.prepare, batches, count(progress.step + 1))
    step_log = StepLog(out, progress.step, plan.steps, settings.tensorboard, is_main, wandb)
    profile_folder = out / "profile" if out and settings.profile and is_main else None
    numbers = profiled(range(progress.step + 1, plan.steps + 1), profile_folder, trainer.device)
    holding_signals: AbstractContextManager[list[int]] = on_signals() if out else nullcontext([])  # to save first

    with closing(step_log), holding_signals as signals, closing(numbers):
        upcoming, queued, last_done = next(steps, None), deque[QueuedStep](), Moment(trainer.device)
        for number in numbers:
            assert upcoming
            lr = learning_rate(number, plan.steps, settings.lr, plan.warmup, settings.schedule)
            queued.append(trainer.launch(upcoming, lr))
            upcoming = next(steps, None)
            stops = out and upcoming and any(trainer.ranks.gather(bool(signals)))
            saves = stops or (out and settings.save_every and number % settings.save_every == 0)
            validates = (plan.validation or plan.translated) and (number % settings.valid_every == 0 or not upcoming)
            needs_weights = saves or validates or not upcoming  # as this very step leaves them
            while len(queued) > (0 if needs_weights else STEPS_AHEAD.get(trainer.device.type, 0)):
                oldest = queued.popleft()
                progress.step, figures = oldest.step.number, trainer.finish(oldest)
                figures |= trainer.rates(figures, oldest.done.seconds_since(last_done))
                if validates and not queued:
                    figures |= _validate(trainer, plan, progress, weights, out)
                step_log.write(progress.step, figures)
                last_done = oldest.done
            if settings.patience and progress.validations_since_best >= settings.patience:
                log.info("stopping early: validation was best at step %d", progress.best_step)
                break
            if checkpoints and saves:
                step_log.sync()
                checkpoints.save(progress)
            if stops:
                message = f"stopped and saved after step {progress.step}; run the same command to resume"
                raise Interrupted(message, signals[0] if signals else signal.SIGTERM)
            if needs_weights:  # validating and saving are no part of the next step's time
                last_done = Moment(trainer.device)
        step_log.sync()
        step_log.bar.close()
        weights.hand_over(out)
    log.info("finished after step %d; the result is in %s", progress.step, out or "the model")
    if late := [number for received in trainer.ranks.gather(signals) for number in received]:
        raise Interrupted("stopped after the last step", late[0])  # a script must not go on to its next stage
    return step_log.lines


def _require_out_and_group(settings: TrainSettings, ranks: Ranks, has_out: bool) -> None:
    if not has_out and (settings.tensorboard or settings.wandb or settings.profile or not settings.lora_rank):
        raise UserError("wandb, tensorboard, profile and full fine-tuning write files: give `out`")
    if not (settings.lora_rank or ranks.meetings):
        raise UserError("full fine-tuning needs a process group: give the model ranks from join_ranks(sharded=True)")
    if settings.tensorboard:
        require_extra("--tensorboard", "tensorboard", "tensorboard")
    if settings.wandb:
        require_extra("--wandb", "wandb", "wandb")


@torch.inference_mode(False)  # under a caller's no_grad, the steps would change nothing
def train(
    model: Model,
    data: Data,
    *more_data: Data,
    valid_data: Data | None = None,
    valid_corpus: Data | None = None,
    valid_metric: MetricChoice | None = None,
    loss: str | PairLoss = "cpo",
    out: Out = None,
    **options: Any,
) -> list[StepFigures]:
    """Train the model's adapter further, or a new one, which the model then has. Returns each step's figures.

    The `objective` says what the data is: texts for "lm", corpora for "sft", and pairs for "cpo" and "cpl". With
    `out`, the result and checkpoints are written to that folder, and a call that was stopped resumes.
    """
    own_loss = loss if callable(loss) else None
    if valid_corpus is not None or valid_metric:
        options["valid_metric"] = metric_name(valid_metric := valid_metric or "chrf")
    asked = TrainAndTranslateSettings.checked(options if own_loss else options | {"loss": loss})
    settings = with_run_defaults(asked.part(TrainSettings), model)
    sources = [as_training_data(source) for source in (data, *more_data)]
    held_out = None if valid_data is None else as_training_data(valid_data)
    settings.check_against(len(sources), held_out is not None, valid_corpus is not None, model.settings.dtype)
    _require_out_and_group(settings, model.ranks, out is not None)
    if own_loss and not settings.on_pairs:
        raise UserError("a loss of your own goes with the objectives cpo and cpl")

    with OutFolder.of(out, "train", model.ranks) as folder, ExitStack() as held:
        settings = with_recorded_defaults(settings, model, folder)
        translated = translated_validation(
            model, held_out if valid_corpus is None else valid_corpus, valid_metric, asked
        )
        with stopwatch.loading():
            plan = replace(make_plan(model, sources, held_out, settings), translated=translated)
        settings = settings.model_copy(update=plan.chosen | {"batch_size": plan.batch_size})
        run = claim_for_run(folder, model, plan, settings, own_loss)
        if finished := folder.on_main(finished_result):
            log.info("%s is already finished", folder.path)
            adopt_result(model, finished)
            return []
        if chosen := plan.chosen | (model.chosen_window if settings.objective == "sft" else {}):
            log.info("for this model and %d %s, chose %s", count_terms(plan.groups), settings.noun, as_flags(chosen))
        choice = model.loaded.check_kernels(not settings.lora_rank, settings.label_smoothing)
        folder.record(**run, **choice.record(folder.earlier), **wandb_record(settings.wandb, folder.earlier))
        wandb = held.enter_context(wandb_run(settings.wandb, folder))
        too_large = "the model does not fit; use more GPUs with --lora-rank 0, or a smaller model"
        with out_of_memory_advice(too_large), stopwatch.loading():
            trainer = build_trainer(model, settings, own_loss)
        lower = f"lower --micro-batch-tokens (now {trainer.budget}) or --max-length (now {settings.max_length})"
        with out_of_memory_advice(f"{lower}, or add --activation-checkpointing"):
            if LOSSES[settings.loss].has_reference:
                trainer.reference = reference_logprobs(trainer, plan, model.coarse_key, folder.path)
            return _run_steps(trainer, plan, TrainedWeights(model, trainer, sources, plan), folder.path, wandb)
