"""Where a step's metrics go: metrics.jsonl, the progress bar, TensorBoard and W&B. Also the trace of --profile."""

import json
import os
import secrets
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import naming_write_errors, sync, write_lines
from cplcore.runtime.progress import progress_bar
from cplcore.runtime.run_folder import RunFolder


class StepLog:
    """Logs the steps after the first `done`. Every rank keeps their `lines`, and rank 0 writes them."""

    def __init__(self, out: Path | None, done: int, total: int, tensorboard: bool, is_main: bool, wandb: Any) -> None:
        self.path = out / "metrics.jsonl" if out and is_main else None
        self.lines: list[dict[str, float]] = []
        self.bar = progress_bar("train", total, "step", done, is_main)
        self.tensorboard, self.wandb = None, wandb
        if self.path and self.path.exists():  # any later steps were lost with their weights, and will run again
            with self.path.open("rb") as file:
                size = sum(len(line) for line in islice(file, done) if line.endswith(b"\n"))
            os.truncate(self.path, size)
        if self.path and tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.tensorboard = SummaryWriter(str(self.path.with_name("tensorboard")), purge_step=done + 1)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        self.lines.append({"step": step, **metrics})
        if self.path:
            with naming_write_errors(self.path), self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(self.lines[-1]) + "\n")
        shown = "reward" if "reward" in metrics else "loss"
        self.bar.set_postfix_str(f"{shown} {metrics[shown]:.4f}, {metrics['tokens_per_second']:.0f} tokens/s", False)
        self.bar.update()
        if self.tensorboard:
            for name, value in metrics.items():
                self.tensorboard.add_scalar(name, value, step)
        if self.wandb:
            self.wandb.log(dict(metrics), step=step, commit=True)

    def sync(self) -> None:
        """Flush the log to disk. Call this before a checkpoint, so that the log never ends earlier than that does."""
        if self.path:
            with naming_write_errors(self.path):
                sync(self.path)

    def close(self) -> None:
        self.bar.close()
        if self.tensorboard:
            self.tensorboard.close()


# ---- Weights & Biases ----


def wandb_record(project: str | None, previous: dict[str, Any]) -> dict[str, Any]:
    """Return the W&B run's id as an entry for run.json. It is kept even while a run is resumed without --wandb."""
    run_id = previous.get("wandb_run") or (project and secrets.token_hex(6))
    return {"wandb_run": run_id} if run_id else {}


@contextmanager
def wandb_run(project: str | None, folder: RunFolder) -> Iterator[Any]:
    """Start or resume the W&B run that the folder has recorded. Yield it on rank 0, and otherwise None."""
    run: Any = None

    def start(out: Path) -> None:
        nonlocal run  # and not returned, since that would send it to the other ranks
        import wandb

        try:
            run = wandb.init(
                project=project,
                id=folder.record["wandb_run"],
                resume="allow",
                name=os.environ.get("WANDB_NAME") or "/".join(out.resolve().parts[-2:]),
                dir=out,
                config=folder.record["settings"],
                reinit="create_new",  # a run that the caller has started stays as it is
                settings=wandb.Settings(console="off"),  # or it would take over the progress bar's stream
            )
        except (wandb.Error, ValueError) as error:
            cause = " ".join(str(error).split())
            raise UserError(f"--wandb: {cause} (with WANDB_MODE=offline, it needs no account or network)") from None

    if project:
        folder.on_main(start)
    exit_code = 1
    try:
        yield run
        exit_code = 0
    finally:
        if run:
            run.finish(exit_code)


# ---- --profile ----

_WARMUP_STEPS, _PROFILED_STEPS = 2, 3


def profiled(steps: range, folder: Path | None, device: torch.device) -> Generator[int, None, None]:
    """Yield `steps`. With a `folder`, profile what the caller does during a few. To stop early, close this."""
    first = max(0, min(_WARMUP_STEPS, len(steps) - _PROFILED_STEPS)) if folder else len(steps)
    yield from steps[:first]
    if folder and (window := steps[first : first + _PROFILED_STEPS]):
        profiler, step = profiler_for(device), window[0]
        try:
            with profiler:
                for step in window:
                    yield step
        finally:
            title = f"Steps {window[0]} to {step} on rank 0"
            write_lines(folder / "operators.txt", [title, top_operators(profiler, device)])
            with naming_write_errors(folder / "trace.json"):
                profiler.export_chrome_trace(str(folder / "trace.json"))
            log.info("the profile of steps %d to %d is in %s", window[0], step, folder)
    yield from steps[first + _PROFILED_STEPS :]


def profiler_for(device: torch.device) -> profile:
    on_gpu = [ProfilerActivity.CUDA] if device.type == "cuda" else []
    return profile(activities=[ProfilerActivity.CPU, *on_gpu])


def top_operators(profiler: profile, device: torch.device) -> str:
    order = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    return profiler.key_averages().table(sort_by=order, row_limit=25)
