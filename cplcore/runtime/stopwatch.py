"""A command's time on this rank, split into loading and work."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self.restart()

    def restart(self, started: float | None = None) -> None:
        """`started` is a `time.monotonic()`, which the processes of one machine share."""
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
