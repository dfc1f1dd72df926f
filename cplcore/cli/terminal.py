"""What a command shows on the terminal: its log, and its error as one line, once however many ranks have it."""

import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from cplcore.runtime.errors import Interrupted, UserError, log, progress_log
from cplcore.runtime.files import digest
from cplcore.runtime.progress import redraws

WARNING_MARK, ERROR_MARK = "warning: ", "error: "
_STORE_TIMEOUT = timedelta(seconds=20)


class _MarkingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if record.name == progress_log.name and redraws():
            return "\r" + text  # as a bar begins, so that `cpl run` shows it
        return WARNING_MARK + text if record.levelno == logging.WARNING else text


def log_to_stderr() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_MarkingFormatter())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


def exit_status(work: Callable[[], object]) -> int:
    """Do a process's work, print its error if there is one, and return its exit status."""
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
        _print_once(traceback.format_exc(), unless_any_printed=True)  # another rank's failure may have caused it
        return 1
    return 0


def _fail(message: str) -> int:
    _print_once(ERROR_MARK + " ".join(message.splitlines()))
    return 2


def _print_once(text: str, unless_any_printed: bool = False) -> None:
    """Print an error on the first rank that has it.

    The ranks agree through torchrun's store, which works even before they have joined, and after one has died.
    """
    key = digest(text)
    store: Any = None
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and os.environ.get("WORLD_SIZE", "1") != "1":
        from torch.distributed import PrefixStore, TCPStore

        with suppress(RuntimeError):  # without the store, better twice than never
            client = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_STORE_TIMEOUT)
            store = PrefixStore(f"cpl/errors/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", client)
            if unless_any_printed and store.check(["printed"]):
                return
            if store.add(key, 1) > 1:
                store.wait([f"{key}/printed"])  # if we left first, torchrun would kill the rank that prints
                return
    line_break = "" if os.environ.get("RANK", "0") == "0" else "\n"  # rank 0's progress bar may hold the line
    print(f"{line_break}{text}\n", end="", file=sys.stderr, flush=True)
    if store is not None:
        with suppress(RuntimeError):
            store.multi_set([f"{key}/printed", "printed"], ["", ""])
