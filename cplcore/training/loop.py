"""The training loop: from the newest checkpoint to the last step."""

import signal
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

from cplcore.runtime.devices import DeviceEvent
from cplcore.runtime.errors import Interrupted, log, on_signals
from cplcore.training.checkpoints import Checkpoints, TrainState
from cplcore.training.examples import Group
from cplcore.training.logs import StepLog, profiled
from cplcore.training.schedule import Plan, endless_steps, learning_rate
from cplcore.training.trainer import QueuedStep, Trainer

# How many steps are queued before the last one's metrics are read, so that the device never waits for the host. A CPU
# has no queue, and there it would only delay the log.
STEPS_AHEAD = {"cuda": 1}


def train_loop(
    trainer: Trainer,
    plan: Plan,
    out: Path | None,
    validate: Callable[[TrainState], dict[str, float]] | None,
    save_result: Callable[[], None],
    wandb: Any = None,
    sample: Callable[[list[Group], int], tuple[list[Group], dict[str, float]]] | None = None,
) -> list[dict[str, float]]:
    """Run the plan's remaining steps, and return their metrics. `validate` keeps track of the best step.

    In online training, `sample` turns a step's sentences into scored samples from the current weights.
    """
    settings, ranks, device = trainer.settings, trainer.ranks, trainer.device
    checkpoints = Checkpoints(out, trainer) if out else None
    state = checkpoints.restore() if checkpoints else TrainState()
    step_groups = islice(endless_steps(plan.groups, plan.batch_size, settings.seed), state.step, plan.steps)
    step_log = StepLog(out, state.step, plan.steps, settings.tensorboard, ranks.is_main, wandb)
    profile_folder = out / "profile" if out and settings.profile and ranks.is_main else None
    step_numbers = profiled(range(state.step + 1, plan.steps + 1), profile_folder, device)
    # With a folder, Ctrl-C and SIGTERM wait until a checkpoint is saved.
    deferring_signals: AbstractContextManager[list[int]] = on_signals() if out else nullcontext([])

    with closing(step_log), deferring_signals as signals, closing(step_numbers):
        next_step, sample_metrics, queue = None, dict[str, float](), deque[QueuedStep]()
        for number in step_numbers:
            if not next_step:
                groups = next(step_groups)
                if sample:
                    groups, sample_metrics = sample(groups, number)
                next_step, last_done = trainer.prepare(groups, number), DeviceEvent(device)
            lr = learning_rate(number, plan.steps, settings.lr, plan.warmup, settings.schedule)
            queue.append(trainer.launch(next_step, lr))
            is_last = number == plan.steps
            # The next step is packed while the device works, unless its samples must come from this update.
            next_step = None if is_last or sample else trainer.prepare(next(step_groups), number + 1)

            stops = out and not is_last and any(ranks.gather(bool(signals)))
            saves = stops or (out and settings.save_every and number % settings.save_every == 0)
            validates = validate and (number % settings.valid_every == 0 or is_last)
            needs_weights = saves or validates or not next_step  # so the queue must be drained first
            while len(queue) > (0 if needs_weights else STEPS_AHEAD.get(device.type, 0)):
                oldest = queue.popleft()
                state.step, metrics = oldest.step.number, trainer.finish(oldest)
                seconds = oldest.done.seconds_since(last_done)
                metrics |= trainer.throughput(metrics, seconds)
                if sample:
                    metrics |= sample_metrics | {"train_seconds": seconds}
                if validate and validates and not queue:
                    metrics |= validate(state)
                step_log.write(state.step, metrics)
                last_done = oldest.done

            if settings.patience and state.validations_since_best >= settings.patience:
                log.info("stopping early: validation was best at step %d", state.best_step)
                break
            if checkpoints and saves:
                step_log.sync()
                checkpoints.save(state)
            if stops:
                message = f"stopped and saved after step {state.step}; run the same command to resume"
                raise Interrupted(message, signals[0] if signals else signal.SIGTERM)
            if needs_weights:  # validating and saving are no part of the next step's time
                last_done = DeviceEvent(device)
        step_log.sync()
        step_log.bar.close()
        save_result()

    log.info("finished after step %d; the result is in %s", state.step, out or "the model")
    if late_signals := [number for received in ranks.gather(signals) for number in received]:
        raise Interrupted("stopped after the last step", late_signals[0])  # a script must not go on to its next stage
    return step_log.lines
