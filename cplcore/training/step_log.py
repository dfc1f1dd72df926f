"""Where a step's figures go: metrics.jsonl, the progress bar, TensorBoard and W&B. Only rank 0 writes."""

import json
import os
from pathlib import Path
from typing import Any

from cplcore.runtime.files import naming_write_errors, sync
from cplcore.runtime.progress import progress_bar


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
