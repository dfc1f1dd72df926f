"""Messages on the terminal, each once however many ranks have it."""

import hashlib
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
from cplcore.runtime.progress import redraws
from cplcore.runtime.signals import die_with_recipe

WARNING_MARK, ERROR_MARK = "warning: ", "error: "
_PATIENCE = timedelta(seconds=20)


class _Marked(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        is_progress = record.name == progress_log.name and redraws()
        mark = "\r" if is_progress else WARNING_MARK if record.levelno == logging.WARNING else ""
        return mark + super().format(record)


def log_to_stderr() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Marked())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


def _store() -> Any:
    """None outside torchrun, whose own process keeps this store: before the ranks meet, and after one has died."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or os.environ.get("WORLD_SIZE", "1") == "1":
        return None
    import torch.distributed as dist  # only now: a mistake in a flag does not otherwise wait for PyTorch

    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_PATIENCE)
    return dist.PrefixStore(f"cpl/errors/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)


def print_once(text: str, may_be_an_echo: bool = False) -> None:
    """Most errors are every rank's, so the ranks settle through torchrun's store which one prints each.

    An echo is an error that another rank's may have caused, such as a lost connection. It yields to any other.
    """
    key, store = hashlib.sha256(text.encode(errors="replace")).hexdigest(), None
    with suppress(RuntimeError):  # without the store, better twice than never
        store = _store()
        if store is not None and may_be_an_echo and store.check(["printed"]):
            return
        if store is not None and store.add(key, 1) > 1:
            # torchrun ends all ranks as soon as one has gone, so none goes before the text is out.
            store.wait([f"{key}/printed"])
            return
    past_the_bar = "\n" * (os.environ.get("RANK", "0") != "0")  # rank 0's progress bar may hold the line
    sys.stderr.write(f"{past_the_bar}{text}\n")
    sys.stderr.flush()
    if store is not None:
        with suppress(RuntimeError):
            store.multi_set([f"{key}/printed", "printed"], ["", ""])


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
