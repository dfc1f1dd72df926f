"""Where messages go: to the terminal, once for all ranks, or for a recipe's stage to its log."""

import hashlib
import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from cplcore.runtime.errors import log, progress_log
from cplcore.runtime.files import naming_write_errors

_WARNING, _ERROR = "warning: ", "error: "
_PATIENCE = timedelta(seconds=20)


class _Marked(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        mark = "\r" if record.name == progress_log.name else _WARNING if record.levelno == logging.WARNING else ""
        return mark + super().format(record)


def log_to_stderr() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Marked())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


class StageLog(io.TextIOBase):
    """Takes all that a stage prints. A line that begins with a carriage return is progress, and is shown too."""

    encoding = "utf-8"

    def __init__(self, path: Path) -> None:
        self.path, self.terminal = path, sys.stderr
        self.warnings, self.last_error = 0, ""
        self._line = ""

    def isatty(self) -> bool:
        return self.terminal.isatty()

    def write(self, text: str) -> int:
        for piece in filter(None, re.findall(r"\r?[^\r\n]*\n?", text)):
            self._line = piece if piece[0] == "\r" else self._line + piece
            if self._line[0] == "\r":
                with suppress(OSError):  # a stage whose terminal has closed must still get to save
                    print(piece, end="", file=self.terminal, flush=True)
            if piece[-1] == "\n":
                self._keep(self._line.lstrip("\r"))
                self._line = ""
        return len(text)

    def _keep(self, line: str) -> None:
        self.warnings += _WARNING in line
        self.last_error = line.removeprefix(_ERROR).strip() if line.startswith(_ERROR) else self.last_error
        with naming_write_errors(self.path), self.path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(line)

    @contextmanager
    def taking_all_output(self) -> Iterator[None]:
        """For a stage in this process."""
        try:
            with redirect_stdout(self), redirect_stderr(self):
                log_to_stderr()
                yield
        finally:
            log_to_stderr()


def _store() -> Any:
    """None outside torchrun, whose own process keeps this store: before the ranks meet, and after one has died."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or os.environ.get("WORLD_SIZE", "1") == "1":
        return None
    import torch.distributed as dist  # only now: a mistake in a flag does not otherwise wait for PyTorch

    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_PATIENCE)
    return dist.PrefixStore(f"cpl/errors/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)


def print_once(text: str, may_be_an_echo: bool = False) -> None:
    """Most errors are every rank's, so the ranks settle through torchrun's store which one prints each.

    An echo is an error that another rank's may have caused, such as a lost connection. It yields to any other.
    """
    key, store = hashlib.sha256(text.encode(errors="replace")).hexdigest(), None
    with suppress(RuntimeError):  # without the store, better twice than never
        store = _store()
        if store is not None and may_be_an_echo and store.check(["printed"]):
            return
        if store is not None and store.add(key, 1) > 1:
            # torchrun ends all ranks as soon as one has gone, so none goes before the text is out.
            store.wait([f"{key}/printed"])
            return
    past_the_bar = "\n" * (os.environ.get("RANK", "0") != "0")  # rank 0's progress bar may hold the line
    sys.stderr.write(f"{past_the_bar}{text}\n")
    sys.stderr.flush()
    if store is not None:
        with suppress(RuntimeError):
            store.multi_set([f"{key}/printed", "printed"], ["", ""])
