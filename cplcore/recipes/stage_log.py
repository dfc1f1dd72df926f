"""All that a stage prints goes to its log, and only its progress to the terminal."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from cplcore.cli.terminal import ERROR_MARK, WARNING_MARK, log_to_stderr
from cplcore.runtime.files import naming_write_errors
from cplcore.runtime.progress import PlainLines, bar_stream, pieces_of_lines

DONE_MARK = "\0the stage is done\0\n"  # from workers, which then wait for the next


class StageLog(io.TextIOBase):
    """A line that begins with a carriage return is progress, and is shown too."""

    encoding = "utf-8"

    def __init__(self, path: Path) -> None:
        self.path, self.terminal = path, bar_stream()
        self.warnings, self.last_error, self.is_done = 0, "", False
        self._lines, self._is_progress = PlainLines(self._keep), False
        with naming_write_errors(path):
            path.parent.mkdir(exist_ok=True)  # a direction's first stage has no folder yet
        self._keep("")  # so that it can be followed as soon as it is named

    def isatty(self) -> bool:
        return True

    def write(self, text: str) -> int:
        for piece in pieces_of_lines(text):
            if self._is_progress or piece[0] == "\r":
                self._is_progress = piece[-1] != "\n"
                with suppress(OSError):  # a stage whose terminal has closed must still get to save
                    print(piece, end="", file=self.terminal, flush=True)
        return self._lines.write(text)

    def _keep(self, line: str) -> None:
        self.is_done |= line.endswith(DONE_MARK)
        line = line.removesuffix(DONE_MARK)
        self.warnings += WARNING_MARK in line
        self.last_error = line.removeprefix(ERROR_MARK).strip() if line.startswith(ERROR_MARK) else self.last_error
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
