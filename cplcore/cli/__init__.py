"""The `cpl` command."""

import sys

from cplcore.cli.parsing import parse_arguments
from cplcore.cli.terminal import exit_status
from cplcore.runtime.progress import stopwatch


def main(arguments: list[str] | None = None) -> int:
    stopwatch.restart()
    return exit_status(lambda: _run(sys.argv[1:] if arguments is None else arguments))


def _run(arguments: list[str]) -> None:
    command, options = parse_arguments(arguments)  # first, so that --help waits for no further import
    if command == "run":
        from cplcore.recipes.pipeline import run

        run(options)
    else:
        from cplcore.cli.commands import COMMANDS

        COMMANDS[command](options)
