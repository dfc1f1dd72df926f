"""What every reader yields, and the rules for documents that they share."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from cplcore.runtime.errors import UserError, log

_SUSPICIOUS_DOCUMENT = 2000  # segments between blank lines, on average
FIRST_REFERENCE = "The first is used, except by `cpl eval --all-references`"


class Segment(NamedTuple):
    """One row of a corpus. `doc` is None where the corpus has no documents, `ref` where it has no references."""

    doc: str | None
    src: str
    ref: str | None
    line: int | None = None  # counted from 1 in a plain-text source file; None in other formats
    more_refs: tuple[str, ...] = ()  # where the corpus itself holds several

    @property
    def is_complete(self) -> bool:
        return bool(self.src.strip() and self.ref and self.ref.strip())


def _numbered(rows: Iterable[Segment | None]) -> Iterator[tuple[int, Segment]]:
    number, at_break = 0, True
    for row in rows:
        if row is not None:
            number += at_break
            yield number, row
        at_break = row is None


def between_breaks(path: Path, read: Callable[[], Iterable[Segment | None]], marked: bool = False) -> Iterator[Segment]:
    """Documents 1, 2, ... from rows with None at each break. Without a break or a mark there are no documents.

    The first pass also meets any error in the files, before a row has been handed on.
    """
    documents = rows = 0
    for number, _ in _numbered(read()):
        documents, rows = number, rows + 1
    if documents < 2 and not marked:
        yield from filter(None, read())
        return
    if rows > _SUSPICIOUS_DOCUMENT * documents:
        log.warning("%s: %d rows make only %d documents; check that its breaks are meant", path, rows, documents)
    for number, row in _numbered(read()):
        yield Segment(str(number), row.src, row.ref, row.line)


def all_or_no_ids(rows: Iterable[tuple[str, Segment]]) -> Iterator[Segment]:
    """Rows with their places in the file. A row without an id among rows with one would be in no document."""
    has_ids = None
    for where, row in rows:
        if has_ids is None:
            has_ids = row.doc is not None
        if has_ids != (row.doc is not None):
            has, have = ("no", "do") if has_ids else ("a", "do not")
            raise UserError(f"{where}: this row has {has} document id, but the rows before it {have}")
        yield row
