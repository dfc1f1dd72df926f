"""What every reader yields, and the rules for documents that they share."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from cplcore.runtime.errors import log
from cplcore.settings import Direction

_SUSPICIOUS_DOCUMENT = 2000  # segments between blank lines, on average
CONTEXT_ONLY = "context_only"  # marks a split's row whose text is held out
AMBIGUOUS = "so the direction is ambiguous; give --src-lang and --tgt-lang"
FIRST_REFERENCE = "The first is used, except by `cpl eval --all-references`"


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _as_json(cell: Any) -> Any:
    return to_jsonable_python(cell, bytes_mode="hex", inf_nan_mode="null", fallback=str)  # NaN is pandas's empty cell


class Fields(dict[str, Any]):
    """A row's other columns, for a prompt file to name, and the row's place in its file."""

    __slots__ = ("where",)

    def __init__(self, where: str = "", values: Iterable[tuple[str, Any]] = ()) -> None:
        super().__init__((name, value if isinstance(value, str) else _as_json(value)) for name, value in values)
        self.where = where

    def text(self, name: str) -> str:
        """Found as columns are, whatever the case and punctuation. Empty where the row has nothing under it."""
        value = self.get(
            name if name in self else next((own for own in self if plain_name(own) == plain_name(name)), "")
        )
        if isinstance(value, str):
            return value if value.strip() else ""
        return "" if value in (None, [], {}) else json.dumps(value, ensure_ascii=False)


class Segment(NamedTuple):
    """One row of a corpus. `doc` is None where the corpus has no documents, `ref` where it has no references."""

    doc: str | None
    src: str
    ref: str | None
    line: int | None = None  # counted from 1 in a plain-text source file; None in other formats
    more_refs: tuple[str, ...] = ()  # where the corpus itself holds several
    direction: Direction = Direction()  # as far as the file states it and the options do not
    fields: Fields = Fields()

    @property
    def has_text(self) -> bool:
        return bool(self.src or self.ref)

    @property
    def is_complete(self) -> bool:
        return bool(self.src.strip() and self.ref and self.ref.strip())


def _documents(rows: Iterable[Segment | None]) -> Iterator[Iterator[Segment]]:
    return (filter(None, run) for is_text, run in groupby(rows, key=bool) if is_text)


def between_breaks(path: Path, read: Callable[[], Iterable[Segment | None]], marked: bool = False) -> Iterator[Segment]:
    """Documents 1, 2, ... from rows with None at each break. Without a break or a mark there are no documents.

    The first pass also meets any error in the files, before a row has been handed on.
    """
    sizes = [sum(1 for _ in document) for document in _documents(read())]
    if len(sizes) < 2 and not marked:
        yield from filter(None, read())
        return
    if sum(sizes) > _SUSPICIOUS_DOCUMENT * len(sizes):
        log.warning("%s: %d rows make only %d documents; check that its breaks are meant", path, sum(sizes), len(sizes))
    for number, document in enumerate(_documents(read()), 1):
        yield from (Segment(str(number), row.src, row.ref, row.line) for row in document)
