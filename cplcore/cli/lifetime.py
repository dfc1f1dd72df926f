"""No process of a stage outlives the `cpl run` that started it, even after `kill -9`."""

import ctypes
import os
import signal
import sys

PARENT_VARIABLE = "CPL_STAGE_PARENT"
_PR_SET_PDEATHSIG = 1


def die_with_recipe() -> None:
    """In a stage's process: have Linux kill it with its parent. torchrun's workers leave its session, so each asks."""
    if (parent := os.environ.get(PARENT_VARIABLE)) and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(parent):  # it died while this process was starting
            os.kill(os.getpid(), signal.SIGKILL)
        os.environ[PARENT_VARIABLE] = str(os.getpid())
