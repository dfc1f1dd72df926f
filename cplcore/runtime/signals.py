"""Requests to stop, held back until the work can be left safely."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager


@contextmanager
def on_signals(act: Callable[[int], object] | None = None, also: Sequence[int] = ()) -> Iterator[list[int]]:
    """SIGTERM and Ctrl-C end nothing, but call `act` and join the list, for the caller to heed when it is safe."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        if act:
            act(number)

    numbers = [signal.SIGTERM, signal.SIGINT, *(n for n in also if signal.getsignal(n) != signal.SIG_IGN)]
    if threading.current_thread() is not threading.main_thread():  # Python gives other threads no signals
        numbers = []
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
