"""Where a recipe's stages run: in this process, or in workers that last for as long as the stages' needs agree."""

import codecs
import json
import os
import signal
import sys
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from subprocess import PIPE, STDOUT, Popen
from typing import Any, NamedTuple

import torch

from cplcore.cli.commands import COMMANDS
from cplcore.recipes import launcher, worker
from cplcore.recipes.recipe import Stage
from cplcore.recipes.stage_log import StageLog
from cplcore.runtime.cache import caching
from cplcore.runtime.errors import Interrupted, UserError
from cplcore.runtime.files import write_lines
from cplcore.runtime.progress import REDRAW_VARIABLE
from cplcore.runtime.signals import PARENT_VARIABLE, on_signals

_PARALLEL_COMMANDS = ("train", "sample", "rounds", "eval")


class _Needs(NamedTuple):
    """What a process cannot change once it has run a stage."""

    ranks: int = 1
    device: str = "cpu"
    interprets: bool = False  # Triton's interpreter can only be switched on before Triton is imported
    only_for: str = ""  # a stage with a user's own metric, whose modules may keep any state or memory


def _needs(stage: Stage, ranks: int | None) -> _Needs:
    gpus = 0 if stage.values.get("device") == "cpu" else torch.cuda.device_count()
    interprets = not gpus and stage.values.get("backend") == "triton"
    has_own_code = any(":" in name for name in stage.metrics)
    return _Needs(ranks or gpus or 1, "cuda" if gpus else "cpu", interprets, stage.label * has_own_code)


class _Launched:
    def __init__(self, needs: _Needs) -> None:
        program = [launcher.__name__, str(needs.ranks)] * (needs.ranks > 1) + [worker.__name__, needs.device]
        command = [sys.executable, "-u", "-m", *program]
        environment = os.environ | {PARENT_VARIABLE: str(os.getpid()), REDRAW_VARIABLE: "1"}
        # In a session of its own, so that a Ctrl-C reaches it just once, through us.
        self.process = Popen(
            command, 0, stdin=PIPE, stdout=PIPE, stderr=STDOUT, env=environment, start_new_session=True
        )
        assert self.process.stdin and self.process.stdout
        self._orders, pieces = self.process.stdin, iter(partial(self.process.stdout.read, 2**16), b"")
        self._printed = codecs.iterdecode(pieces, "utf-8", "replace")
        self._is_busy = False

    def run(self, stage: Stage, values: dict[str, Any], output: StageLog) -> None:
        config = stage.folder.parent / ".stages" / f"{stage.name}.toml"
        # JSON's strings, numbers and lists are also TOML's.
        write_lines(config, (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()))
        order = [stage.command, "--config", str(config), "--out", str(stage.folder)], time.monotonic()
        with on_signals(self.process.send_signal, also=[signal.SIGHUP]) as received:
            self._is_busy = True
            with suppress(BrokenPipeError):  # the workers have ended, and their output says why
                self._orders.write(f"{json.dumps(order)}\n".encode())
            for text in self._printed:
                output.write(text)
                if output.is_done:
                    break
            self._is_busy = False
        if received:
            raise Interrupted(f"stopped in stage {stage.label}; run the same command to resume", received[0])
        if not output.is_done:
            raise UserError(output.last_error or f"it ended with status {self.process.wait()}; see {output.path}")

    def close(self) -> None:
        """Idle workers end with their input. Busy ones, whose log we have failed to write, save and stop."""
        if self._is_busy:
            self.process.terminate()
        self.process.communicate()


class Workers:
    """This process is the worker until a stage needs others. `close` frees all that was kept."""

    def __init__(self, ranks: int | None) -> None:
        self.ranks, self._held = ranks, ExitStack()
        self._replace(_Needs())

    def close(self) -> None:
        self._held.close()

    def _replace(self, needs: _Needs) -> None:
        self.close()
        self._needs = needs
        self._launched = None if needs == _Needs() else _Launched(needs)
        self._held.enter_context(closing(self._launched) if self._launched else caching())

    def run(self, stage: Stage, values: dict[str, Any], output: StageLog) -> None:
        if stage.command in _PARALLEL_COMMANDS:
            if (needs := _needs(stage, self.ranks)) != self._needs:
                self._replace(needs)
            if self._launched:
                return self._launched.run(stage, values, output)
        with output.taking_all_output():
            worker.run_afresh(lambda: COMMANDS[stage.command](stage.options(**values)))
