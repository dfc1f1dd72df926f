"""Where a step's metrics go: metrics.jsonl, the progress bar, TensorBoard and W&B; and the profiler's trace."""

import json
import os
import secrets
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import naming_write_errors, sync, write_lines
from cplcore.runtime.progress import progress_bar
from cplcore.runtime.run_folder import RunFolder


def _keep_first_lines(path: Path, count: int) -> None:
    with path.open("rb") as file:
        size = sum(len(line) for _, line in zip(range(count), file, strict=False) if line.endswith(b"\n"))
    os.truncate(path, size)


class StepLog:
    def __init__(self, out: Path | None, done: int, total: int, tensorboard: bool, is_main: bool, wandb: Any) -> None:
        """Steps after the first `done` were lost with their weights, and are logged again."""
        self.path = out / "metrics.jsonl" if out and is_main else None
        self.lines: list[dict[str, float]] = []
        self.bar = progress_bar("train", total, "step", done, is_main)
        self.board, self.wandb = None, wandb
        if self.path and self.path.exists():
            _keep_first_lines(self.path, done)
        if self.path and tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(self.path.with_name("tensorboard")), purge_step=done + 1)

    def write(self, step: int, figures: dict[str, float]) -> None:
        self.lines.append({"step": step, **figures})
        if self.path:
            with naming_write_errors(self.path), self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(self.lines[-1]) + "\n")
        self.bar.set_postfix_str(f"loss {figures['loss']:.4f}, {figures['tokens_per_second']:.0f} tokens/s", False)
        self.bar.update()
        if self.board:
            for name, value in figures.items():
                self.board.add_scalar(name, value, step)
        if self.wandb:
            self.wandb.log(dict(figures), step=step, commit=True)

    def sync(self) -> None:
        """Before a checkpoint, so that the log never ends earlier than the checkpoint does."""
        if self.path:
            with naming_write_errors(self.path):
                sync(self.path)

    def close(self) -> None:
        self.bar.close()
        if self.board:
            self.board.close()


def wandb_record(project: str | None, earlier: dict[str, Any]) -> dict[str, Any]:
    """For run.json. The id outlasts a part of the run that is not logged."""
    run_id = earlier.get("wandb_run") or (project and secrets.token_hex(6))
    return {"wandb_run": run_id} if run_id else {}


def _start(project: str, run_id: str, out: Path, settings: dict[str, Any]) -> Any:
    import wandb

    try:
        return wandb.init(
            project=project,
            id=run_id,
            resume="allow",
            name=os.environ.get("WANDB_NAME") or "/".join(out.resolve().parts[-2:]),
            dir=out,
            config=settings,
            reinit="create_new",  # a run of the caller's own stays as it is
            settings=wandb.Settings(console="off"),  # or it would take over the progress bar's stream
        )
    except (wandb.Error, ValueError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"--wandb: {cause} (with WANDB_MODE=offline, it needs no account or network)") from None


@contextmanager
def wandb_run(project: str | None, folder: RunFolder) -> Iterator[Any]:
    """On rank 0 the run, and elsewhere or without a project None. It goes by what `folder` has recorded."""
    started, exit_code = list[Any](), 1
    if project:
        run_id, settings = folder.record["wandb_run"], folder.record["settings"]
        folder.on_main(lambda out: started.append(_start(project, run_id, out, settings)))
    try:
        yield started[0] if started else None
        exit_code = 0
    finally:
        for run in started:
            run.finish(exit_code)


_WARM_UP_STEPS, _RECORDED_STEPS = 2, 3


def profiler_for(device: torch.device) -> profile:
    return profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")])


def top_operators(recorded: profile, device: torch.device) -> str:
    order = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    return recorded.key_averages().table(sort_by=order, row_limit=25)


def profiled(steps: range, folder: Path | None, device: torch.device) -> Generator[int, None, None]:
    """Yields `steps`, and with a `folder` records what the caller does during a few. To stop early, close this."""
    first = max(0, min(_WARM_UP_STEPS, len(steps) - _RECORDED_STEPS)) if folder else len(steps)
    yield from steps[:first]
    if folder and (chosen := steps[first : first + _RECORDED_STEPS]):
        recorded, step = profiler_for(device), chosen[0]
        try:
            with recorded:
                for step in chosen:
                    yield step
        finally:
            title = f"Steps {chosen[0]} to {step} on rank 0"
            write_lines(folder / "operators.txt", [title, top_operators(recorded, device)])
            with naming_write_errors(folder / "trace.json"):
                recorded.export_chrome_trace(str(folder / "trace.json"))
            log.info("the profile of steps %d to %d is in %s", chosen[0], step, folder)
    yield from steps[first + _RECORDED_STEPS :]
