"""Where messages go: to the terminal, or for a recipe's stage to its log."""

import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from cplcore.runtime.errors import log, progress_log
from cplcore.runtime.files import naming_write_errors

_WARNING, _ERROR = "warning: ", "error: "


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
