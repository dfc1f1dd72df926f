"""The `cpl` command."""

import sys

from cplcore.cli.commands import COMMANDS
from cplcore.cli.parsing import parse_arguments
from cplcore.cli.terminal import exit_status
from cplcore.runtime.progress import stopwatch


def main(arguments: list[str] | None = None) -> int:
    def run_verb() -> None:
        command, options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
        if command == "run":
            from cplcore.recipes.pipeline import run  # only now: it imports PyTorch

            run(options)
        else:
            COMMANDS[command](options)

    stopwatch.restart()
    return exit_status(run_verb)
