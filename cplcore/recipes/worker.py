"""A process that runs one stage after another. Rank 0 reads each from its input, and says when all ranks are done."""

import json
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial

import torch

from cplcore.cli.commands import COMMANDS
from cplcore.cli.parsing import parse_arguments
from cplcore.cli.terminal import exit_status
from cplcore.recipes.stage_log import DONE_MARK
from cplcore.runtime.cache import caching
from cplcore.runtime.devices import free_memory, reset_peak_memory
from cplcore.runtime.progress import stopwatch
from cplcore.runtime.ranks import sharing_ranks


def run_afresh(work: Callable[[], object], started: float | None = None) -> None:
    """As in a new process, but for what is kept loaded."""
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
        while order := ranks.on_main(sys.stdin.readline):
            arguments, started = json.loads(order)
            command, options = parse_arguments(arguments)
            run_afresh(partial(COMMANDS[command], options), started)
            ranks.gather(None)
            if ranks.is_main:
                os.write(sys.stdout.fileno(), DONE_MARK.encode())


if __name__ == "__main__":
    sys.exit(exit_status(partial(_serve, sys.argv[1])))
