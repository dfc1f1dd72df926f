"""Segments in the wanted directions, from rows with named columns, in a table, a sheet, JSON or Parquet."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from functools import lru_cache
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

from cplcore.corpus.formats.columns import BESIDE_TEXTS, SEVERAL_REFERENCES, Columns, listed
from cplcore.corpus.formats.segment import AMBIGUOUS, CONTEXT_ONLY, FIRST_REFERENCE, Fields, Segment, plain_name
from cplcore.corpus.languages import find_language, language_pair, require_language, same_language
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.text import MAX_LINE, InMemory
from cplcore.settings import CorpusFiles, Direction

Row = tuple[str, Columns, Sequence[Any]]  # its place in the file, its columns, and their values
_MOST_UNREAD_NAMES = 100


@lru_cache(maxsize=4096)
def _written_language(label: str) -> tuple[str | None, str | None] | None:
    language = None if label == "any" else find_language(label)  # WMT's `any` is not Anyin
    return (language.language, language.maximize().script) if language else None


@lru_cache(maxsize=4096)
def may_be(label: str, wanted: str | None) -> bool:
    """A label that names no language cannot contradict the options."""
    return not wanted or not _written_language(label) or same_language(label, wanted)


@lru_cache(maxsize=4096)
def _fits(label: str, wanted: str | None) -> bool:
    """Test sets hold pt_BR beside pt_PT."""
    if not (wanted and _written_language(label)):
        return True
    regions = {require_language(name).territory for name in (label, wanted)} - {None, "XX"}  # mBART writes en_XX
    return same_language(label, wanted) and len(regions) < 2


def stated(labels: Sequence[str], wanted: Direction) -> Direction:
    """What a file's labels add to the options."""
    known = (label if not own and _written_language(label) else None for label, own in zip(labels, wanted, strict=True))
    return Direction(*known)


class DirectionFilter:
    def __init__(self, path: object, wanted: Direction, and_its_reverse: bool) -> None:
        self.path, self._wanted, self._both = path, wanted, and_its_reverse
        self._first: dict[str, str] = {}  # for each language that is asked for, the first label that fitted it
        self._kept, self._others = 0, Counter[str]()
        self._directions: dict[tuple[str, ...], Direction | None] = {}

    def _direction(self, labels: tuple[str, ...]) -> Direction | None:
        for wanted in (self._wanted, self._wanted.reverse) if self._both else (self._wanted,):
            if all(map(_fits, labels, wanted)):
                for side, label, own in zip(("sources", "targets"), labels, wanted, strict=True):
                    if own and (written := _written_language(label)):
                        first = self._first.setdefault(own, label)
                        if written != _written_language(first):
                            raise UserError(f"{self.path} has {side} in {first} and in {label}, {AMBIGUOUS}")
                return stated(labels, wanted).or_else(Direction() if wanted is self._wanted else wanted)
        return None

    def keep(self, *labels: str) -> Direction | None:
        """A row's direction, from its source and target language. None if the options leave it out."""
        if labels not in self._directions:
            self._directions[labels] = self._direction(labels)
        if (direction := self._directions[labels]) is None:
            self.skip("-".join(label or "?" for label in labels))
        self._kept += direction is not None
        return direction

    def skip(self, direction: str) -> None:
        self._others[direction] += 1

    def _summary(self) -> str:
        return ", ".join(f"{count} {name}" for name, count in self._others.most_common(8))

    def require_some(self) -> None:
        if self._others and not self._kept:
            source, target = (language or "any" for language in self._wanted)
            raise UserError(f"{self.path} has nothing from {source} to {target}; its rows are {self._summary()}")

    def report(self) -> None:
        if (skipped := self._others.total()) and self._kept:
            message = "%s: skipped %d of %d rows in other directions: %s"
            log.warning(message, self.path, skipped, skipped + self._kept, self._summary())


def cell_text(value: Any, key: str, where: str) -> str | None:
    if isinstance(value, str) and len(value) > MAX_LINE:
        raise UserError(f"{where}: {key!r} is over the limit of {MAX_LINE:,} characters")
    if isinstance(value, str) or value is None:
        return value
    if type(value) not in (int, float):
        raise UserError(f"{where}: {key!r} must be text, not {type(value).__name__}")
    return None if isinstance(value, float) and math.isnan(value) else str(value)  # NaN is pandas's empty cell


def _references(value: Any, key: str, where: str) -> list[str | None]:
    """One text, a list of them, or texts by name. WMT25 has {"refA": {"ref": ...}}."""
    if isinstance(value, dict):
        named = (value[name] for name in sorted(value) if value[name] is not None)
        value = [one.get("ref", one) if isinstance(one, dict) else one for one in named]
    if isinstance(value, list):
        return [cell_text(one, key, where) for one in value] or [None]
    if isinstance(value, str) and value.startswith(("[", "{")) and plain_name(key) in SEVERAL_REFERENCES:
        raise UserError(f"{where}: {key!r} holds a list that was saved as text; save the corpus as JSONL")
    return [cell_text(value, key, where)]


def _labels(where: str, columns: Columns, values: Sequence[Any]) -> tuple[str, ...]:
    """The row's source and target language, where there are columns for them."""
    places = columns.src_lang, columns.tgt_lang, columns.direction
    if places == (None, None, None):
        return ()
    source, target, both = (
        "" if at is None else (cell_text(values[at], columns.names[at], where) or "").strip() for at in places
    )
    pair = (both and language_pair(both)) or ("", "")
    return source or pair[0], target or pair[1]


def _segment(where: str, columns: Columns, values: Sequence[Any]) -> Segment:
    names, doc, src, ref = columns[:4]
    doc_id = None if doc is None else values[doc]
    if doc is not None:
        doc_id = str(doc_id) if isinstance(doc_id, date | UUID) else cell_text(doc_id, names[doc], where)
    source = None if src is None else cell_text(values[src], names[src], where)
    first, *more = [None] if ref is None else _references(values[ref], names[ref], where)
    others = ((names[at].removesuffix(BESIDE_TEXTS), values[at]) for at in columns.others if at < len(values))
    fields = Fields(where, others)
    return Segment(
        doc_id or None, source or "", first, None, tuple(filter(None, more)), columns.named_direction, fields
    )


def up_to_last_filled(rows: Iterable[Row]) -> Iterator[Row]:
    """A table's rows. Spreadsheets leave empty ones below the last, and no row's place depends on those."""
    empty = 0
    for where, columns, values in rows:
        if all(value == "" for value in values):
            empty += 1
            continue
        yield from repeat((where, columns, [""] * len(values)), empty)
        yield where, columns, values
        empty = 0


class _ReadRow(NamedTuple):
    columns: Columns
    segment: Segment
    labels: tuple[str, ...]


def _in_their_places(rows: Iterable[Row]) -> Iterator[_ReadRow]:
    """A row without text goes with the document and the direction of the row before it, or else of the first."""
    read = (_ReadRow(row[1], _segment(*row), _labels(*row)) for row in rows)
    head = []
    for last in read:
        head.append(last)
        if last.segment.has_text:
            break
    for row in chain(head, read):
        if not row.segment.has_text:
            segment = row.segment._replace(doc=row.segment.doc or last.segment.doc, direction=last.segment.direction)
            row = _ReadRow(row.columns, segment, row.labels if any(row.labels) else last.labels)
        yield (last := row)


def segments_of(path: Path | InMemory, rows: Iterable[Row], files: CorpusFiles) -> Iterator[Segment]:
    directions, unread = DirectionFilter(path, files.asked, files.both_directions), set[str]()
    last_columns = has_ids = None
    with_more = 0
    try:
        for columns, segment, labels in _in_their_places(rows):
            where = segment.fields.where
            if columns is not last_columns and len(unread) < _MOST_UNREAD_NAMES:
                if new := [name for name in columns.unread if name not in unread and name != CONTEXT_ONLY]:
                    log.info(
                        "%s: %d of the columns or keys are not read: %s (a prompt file may name them)",
                        where,
                        len(new),
                        listed(new),
                    )
                unread.update(new)
                last_columns = columns
            if (direction := directions.keep(*labels) if labels else segment.direction) is not None:
                with_more += bool(segment.more_refs)
                if has_ids is None:
                    has_ids = segment.doc is not None
                if has_ids != (segment.doc is not None):  # a row without an id would be in no document
                    has, have = ("no", "do") if has_ids else ("a", "do not")
                    raise UserError(f"{where}: this row has {has} document id, but the rows before it {have}")
                yield segment._replace(direction=direction)
        directions.require_some()
    finally:  # a split stops reading early
        directions.report()
        if with_more:
            log.info("%s: %d rows have several references. %s", path, with_more, FIRST_REFERENCE)
