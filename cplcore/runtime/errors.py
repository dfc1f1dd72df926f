"""Errors that are the user's to mend, and the log that talks to the user."""

import difflib
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from pydantic import ValidationError

log = logging.getLogger("cpl")
progress_log = log.getChild("progress")  # what `cpl run` shows of a stage, beside its bars


class UserError(Exception):
    """Bad input or a bad environment. The command line prints the message as one line, with no traceback."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work at a point from which it resumes."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def first_problem(error: ValidationError) -> str:
    """Pydantic's report in a few words: the key at fault and why."""
    problem = error.errors()[0]
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"the key {key!r} is missing"
    message = problem["msg"].removeprefix("Value error, ")
    return f"{key!r}: {message}" if key else message


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def missing_extra(needed_by: object, extra: str, cause: str) -> UserError:
    return UserError(
        f"{needed_by} needs the extra `{extra}` ({cause}); in CPL's folder, run: pip install -e '.[{extra}]'"
    )


def require_extra(needed_by: object, extra: str, *modules: str) -> None:
    for module in modules:
        if not find_spec(module):
            raise missing_extra(needed_by, extra, f"{module} is not installed")


@contextmanager
def without_log() -> Iterator[None]:
    """For a look at a file that will be read again."""
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


@contextmanager
def out_of_memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # The CPU allocator raises a plain RuntimeError, so only the text tells.
        signs = ("out of memory", "can't allocate memory", "bad_alloc")
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
            raise UserError(f"out of memory: {advice}") from None
        raise
