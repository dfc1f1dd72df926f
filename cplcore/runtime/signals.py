"""Requests to stop, held back until the work can be left safely."""

import ctypes
import os
import signal
import sys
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


PARENT_VARIABLE = "CPL_STAGE_PARENT"
_PR_SET_PDEATHSIG = 1


def die_with_recipe() -> None:
    """In a stage's process: have Linux kill it with its parent. torchrun's workers leave its session, so each asks."""
    if (parent := os.environ.get(PARENT_VARIABLE)) and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(parent):  # it died while this process was starting
            os.kill(os.getpid(), signal.SIGKILL)
        os.environ[PARENT_VARIABLE] = str(os.getpid())
