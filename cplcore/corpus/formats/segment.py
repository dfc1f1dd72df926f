"""What every reader yields, and the rules for documents that they share."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from cplcore.runtime.errors import log

_SUSPICIOUS_DOCUMENT = 2000  # segments between blank lines, on average
AMBIGUOUS = "so the direction is ambiguous; give --src-lang and --tgt-lang"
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
