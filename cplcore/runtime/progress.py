"""Progress bars, which are redrawn on a terminal and a line now and then in a log file, and a command's stopwatch."""

import io
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tqdm import tqdm

REDRAW_VARIABLE = "CPL_REDRAW_BARS"  # for a recipe's workers, whose output goes on to both a terminal and a log
_SECONDS_BETWEEN_LINES = 30
# A bar, up to tqdm's [elapsed<remaining, rate], and the cursor moves that follow it if there are several bars.
_BAR = re.compile(r"\r(.*?\[[\d:]+[<,].*?\]) *(?:\x1b\[A)*")


def progress_bar(label: str, total: int, unit: str, done: int = 0, shown: bool = True) -> tqdm:
    return tqdm(None, label, total, unit=unit, initial=done, disable=not shown, file=bar_stream(), miniters=1)


def bar_stream() -> Any:
    return sys.stderr if redraws() else PlainLines(partial(print, end="", file=sys.stderr, flush=True))


def redraws() -> bool:
    return sys.stderr.isatty() or REDRAW_VARIABLE in os.environ


def split_redraws(text: str) -> Iterator[str]:
    """Split the text before each carriage return and after each line feed."""
    return filter(None, re.findall(r"\r?[^\r\n]*\n?", text))


class PlainLines(io.TextIOBase):
    """A stream that turns terminal output into whole lines. It passes on a bar now and then, and when it is full."""

    encoding = "utf-8"

    def __init__(self, emit: Callable[[str], object]) -> None:
        self._emit, self._line, self._is_among_bars = emit, "", False
        self._last_bar, self._last_time = "", time.monotonic()

    def isatty(self) -> bool:
        return True  # or libraries would draw no bar at all

    def write(self, text: str) -> int:
        for piece in split_redraws(text):
            self._line = piece if piece[0] == "\r" else self._line + piece
            is_whole, bar = piece[-1] == "\n", _BAR.match(self._line)
            if bar:
                self._is_among_bars = True
                is_due = time.monotonic() - self._last_time >= _SECONDS_BETWEEN_LINES
                if bar[1] != self._last_bar and (is_whole if "100%|" in bar[1] else is_due):
                    self._last_bar, self._last_time = bar[1], time.monotonic()
                    self._emit(bar[1] + "\n")
            if is_whole:
                rest, self._line = self._line[bar.end() :] if bar else self._line.lstrip("\r"), ""
                if rest.strip() or not self._is_among_bars:  # there, an empty line only moves the cursor
                    self._is_among_bars = False
                    self._emit(rest)
        return len(text)


class Stopwatch:
    """Splits a command's time into loading and work, for run.json."""

    def __init__(self) -> None:
        self.restart()

    def restart(self, started: float | None = None) -> None:
        """Start from now, or from `started`: a `time.monotonic()`, which the processes of one machine share."""
        self._started, self._loading = started or time.monotonic(), 0.0

    def count_all_as_loading(self) -> None:
        self._loading = time.monotonic() - self._started

    @contextmanager
    def loading(self) -> Iterator[None]:
        before, started = self._loading, time.monotonic()
        try:
            yield
        finally:
            self._loading = before + time.monotonic() - started  # so that a block within this one counts once

    def seconds(self) -> dict[str, float]:
        work = time.monotonic() - self._started - self._loading
        return {"loading": round(self._loading, 3), "work": round(work, 3)}


stopwatch = Stopwatch()
