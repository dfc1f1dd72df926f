"""The `cpl` command. Only this package parses options, opens process groups and takes locks."""

import io
import os
import signal
import sys
import traceback
from collections.abc import Callable

from cplcore.cli.lifetime import die_with_recipe
from cplcore.cli.logs import ERROR_MARK, log_to_stderr, print_once
from cplcore.cli.parsing import parse_arguments
from cplcore.runtime.errors import Interrupted, UserError, log
from cplcore.runtime.stopwatch import stopwatch


def _fail(message: str) -> int:
    print_once(ERROR_MARK + " ".join(message.splitlines()))
    return 2


def exit_status(work: Callable[[], object]) -> int:
    """Do a process's work, and turn its errors into one line."""
    die_with_recipe()
    log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack the tables' ±
    try:
        work()
    except UserError as error:
        return _fail(str(error))
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt as stop:
        log.info("%s", str(stop) or "interrupted")
        return 128 + (stop.signal_number if isinstance(stop, Interrupted) else signal.SIGINT)
    except Exception:
        if "RANK" not in os.environ:
            raise
        print_once(traceback.format_exc(), may_be_an_echo=True)
        return 1
    return 0


def main(arguments: list[str] | None = None) -> int:
    def run_verb() -> None:
        verb, options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
        verb.run(options)

    stopwatch.restart()
    return exit_status(run_verb)
