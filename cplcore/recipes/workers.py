"""Running a recipe's stages: in this process, or in worker processes that stay from one stage to the next.

`cpl run` starts the workers as `python -m cplcore.recipes.workers DEVICE RANKS`. It sends each stage as a line to their
input, and copies their output to the stage's log until rank 0 prints a mark.
"""

from __future__ import annotations

import codecs
import ctypes
import io
import json
import logging
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import TYPE_CHECKING, Any, NamedTuple

from cplcore.cli.commands import COMMANDS
from cplcore.cli.parsing import parse_arguments
from cplcore.cli.terminal import ERROR_MARK, WARNING_MARK, exit_status, log_to_stderr
from cplcore.runtime.cache import caching
from cplcore.runtime.errors import Interrupted, UserError, on_signals
from cplcore.runtime.files import naming_write_errors, write_lines
from cplcore.runtime.progress import REDRAW_VARIABLE, PlainLines, bar_stream, split_redraws, stopwatch
from cplcore.runtime.ranks import sharing_ranks

if TYPE_CHECKING:
    from cplcore.recipes.stages import Stage

_THIS_MODULE = "cplcore.recipes.workers"
_PARALLEL_COMMANDS = "train", "sample", "rounds", "eval"
_DONE_MARK = "\0the stage is done\0\n"
_PARENT_VARIABLE = "CPL_STAGE_PARENT"
_PR_SET_PDEATHSIG = 1


class StageLog(io.TextIOBase):
    """A stream to a stage's log file. Progress, which begins with a carriage return, also goes to the terminal."""

    encoding = "utf-8"

    def __init__(self, path: Path) -> None:
        self.path, self.terminal = path, bar_stream()
        self.warnings, self.last_error, self.is_done = 0, "", False
        self._lines, self._in_progress_line = PlainLines(self._append), False
        with naming_write_errors(path):
            path.parent.mkdir(exist_ok=True)  # a direction's first stage has no folder yet
        self._append("")  # so that `tail -f` works as soon as the log is named

    def isatty(self) -> bool:
        return True

    def write(self, text: str) -> int:
        for piece in split_redraws(text):
            if self._in_progress_line or piece[0] == "\r":
                self._in_progress_line = piece[-1] != "\n"
                with suppress(OSError):  # a stage whose terminal has closed must still get to save
                    print(piece, end="", file=self.terminal, flush=True)
        return self._lines.write(text)

    def _append(self, line: str) -> None:
        self.is_done |= line.endswith(_DONE_MARK)
        line = line.removesuffix(_DONE_MARK)
        self.warnings += WARNING_MARK in line
        if line.startswith(ERROR_MARK):
            self.last_error = line.removeprefix(ERROR_MARK).strip()
        with naming_write_errors(self.path), self.path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(line)

    @contextmanager
    def capturing_output(self) -> Iterator[None]:
        """Take all that this process prints or logs."""
        try:
            with redirect_stdout(self), redirect_stderr(self):
                log_to_stderr()
                yield
        finally:
            log_to_stderr()


class _WorkerSpec(NamedTuple):
    """What a process cannot change once it has run a stage. The defaults describe the process of `cpl run` itself."""

    ranks: int = 1
    device: str = "cpu"
    interprets_triton: bool = False  # the interpreter can only be switched on before Triton is imported
    only_for_stage: str = ""  # one with a custom metric, whose modules may keep any state or memory


class Workers(ExitStack):
    """Runs each stage in processes that suit it, and keeps them and their models for the next, until `close`."""

    def __init__(self, ranks: int | None) -> None:
        super().__init__()
        self.ranks = ranks
        self._start(_WorkerSpec())

    def run(self, stage: Stage, values: dict[str, Any], output: StageLog) -> None:
        if stage.command in _PARALLEL_COMMANDS:
            if (spec := self._spec_for(stage)) != self._spec:
                self._start(spec)
            if self._processes:
                return self._processes.run(stage, values, output)
        with output.capturing_output():
            run_afresh(lambda: COMMANDS[stage.command](stage.options(**values)))

    def _spec_for(self, stage: Stage) -> _WorkerSpec:
        import torch

        gpus = 0 if stage.values.get("device") == "cpu" else torch.cuda.device_count()
        interprets_triton = not gpus and stage.values.get("backend") == "triton"
        only_for_stage = stage.label if any(":" in name for name in stage.metrics) else ""
        return _WorkerSpec(self.ranks or gpus or 1, "cuda" if gpus else "cpu", interprets_triton, only_for_stage)

    def _start(self, spec: _WorkerSpec) -> None:
        self.close()
        self._spec = spec
        self._processes = None if spec == _WorkerSpec() else _WorkerProcesses(spec)
        self.enter_context(closing(self._processes) if self._processes else caching())


class _WorkerProcesses:
    def __init__(self, spec: _WorkerSpec) -> None:
        command = [sys.executable, "-u", "-m", _THIS_MODULE, spec.device, str(spec.ranks)]
        env = os.environ | {_PARENT_VARIABLE: str(os.getpid()), REDRAW_VARIABLE: "1"}
        # In a new session, so that a Ctrl-C reaches the workers just once, through us.
        self.process = Popen(command, 0, stdin=PIPE, stdout=PIPE, stderr=STDOUT, env=env, start_new_session=True)
        assert self.process.stdin and self.process.stdout
        chunks = iter(partial(self.process.stdout.read, 2**16), b"")
        self._input, self._output = self.process.stdin, codecs.iterdecode(chunks, "utf-8", "replace")
        self._is_busy = False

    def run(self, stage: Stage, values: dict[str, Any], output: StageLog) -> None:
        config = stage.folder.parent / ".stages" / f"{stage.name}.toml"
        # JSON's strings, numbers and lists are also TOML's.
        write_lines(config, (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()))
        request = [stage.command, "--config", str(config), "--out", str(stage.folder)], time.monotonic()
        with on_signals(self.process.send_signal, also=[signal.SIGHUP]) as received:
            self._is_busy = True
            with suppress(BrokenPipeError):  # the workers have ended, and their output says why
                self._input.write(f"{json.dumps(request)}\n".encode())
            for text in self._output:
                output.write(text)
                if output.is_done:
                    break
            self._is_busy = False
        if received:
            raise Interrupted(f"stopped in stage {stage.label}; run the same command to resume", received[0])
        if not output.is_done:
            raise UserError(output.last_error or f"it ended with status {self.process.wait()}; see {output.path}")

    def close(self) -> None:
        if self._is_busy:  # we have failed to write their log. They save and stop
            self.process.terminate()
        self.process.communicate()  # idle workers end when their input closes


# ---- Inside a worker ----


def run_afresh(work: Callable[[], object], started: float | None = None) -> None:
    """Do `work` as a new process would, except that the cached models stay loaded."""
    import torch

    from cplcore.runtime.devices import free_memory, reset_peak_memory

    stopwatch.restart(started)
    with warnings.catch_warnings():  # entering makes Python forget which warnings it has shown
        pass
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # the shapes that it has seen decide what it compiles next
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    if device.type == "cuda":  # where the stage sizes its batches by the free memory
        free_memory(device)
    reset_peak_memory(device)
    work()


def _serve(device: str) -> None:
    with caching(), sharing_ranks(device) as ranks:
        while request := ranks.on_main(sys.stdin.readline):
            arguments, started = json.loads(request)
            command, options = parse_arguments(arguments)
            run_afresh(partial(COMMANDS[command], options), started)
            ranks.gather(None)
            if ranks.is_main:
                os.write(sys.stdout.fileno(), _DONE_MARK.encode())


def _torchrun(device: str, ranks: int) -> int:
    """Start one worker for each rank, and return the exit status without torchrun's traceback."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.disable(logging.ERROR)  # the ranks say what went wrong
    one_worker = "-m", _THIS_MODULE, device, "1"
    try:
        run.main(["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *one_worker])
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:  # which torchrun sends to the others
                print(f"error: rank {rank} was killed by {failure.signal_name()}", file=sys.stderr)
        return 1
    return 0


def _die_with_parent() -> None:
    """Have Linux kill this process with its parent. torchrun's workers leave its session, so each must ask."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(os.environ[_PARENT_VARIABLE]):  # it died while this process was starting
            os.kill(os.getpid(), signal.SIGKILL)
        os.environ[_PARENT_VARIABLE] = str(os.getpid())


if __name__ == "__main__":
    _die_with_parent()
    device_type, rank_count = sys.argv[1], int(sys.argv[2])
    sys.exit(_torchrun(device_type, rank_count) if rank_count > 1 else exit_status(partial(_serve, device_type)))
