"""Segments from rows with named columns, whether a table, a sheet, JSON or Parquet held them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from cplcore.corpus.formats.columns import SEVERAL_REFERENCES, Columns, listed, plain_name
from cplcore.corpus.formats.directions import Directions
from cplcore.corpus.formats.segment import FIRST_REFERENCE, Segment, all_or_no_ids
from cplcore.corpus.languages import language_pair
from cplcore.corpus.settings import CorpusFiles
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.opening import MAX_LINE
from cplcore.runtime.text import InMemory

Row = tuple[str, Columns, Sequence[Any]]  # its place in the file, its columns, and their values
_MOST_UNREAD_NAMES = 100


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


def _languages(where: str, columns: Columns, values: Sequence[Any]) -> tuple[str, str]:
    source, target, both = (
        "" if at is None else cell_text(values[at], columns.names[at], where) or ""
        for at in (columns.src_lang, columns.tgt_lang, columns.direction)
    )
    pair = (both and language_pair(both)) or ("", "")
    return source or pair[0], target or pair[1]


def _segment(where: str, columns: Columns, values: Sequence[Any]) -> Segment | None:
    names, doc, src, ref = columns[:4]
    doc_id = None if doc is None else cell_text(values[doc], names[doc], where)
    source = None if src is None else cell_text(values[src], names[src], where)
    first, *more = [None] if ref is None else _references(values[ref], names[ref], where)
    if (doc_id, source, first) == (None, None, None):
        return None
    return Segment(doc_id or None, source or "", first, None, tuple(filter(None, more)))


def _placed_segments(path: Path | InMemory, rows: Iterable[Row], files: CorpusFiles) -> Iterator[tuple[str, Segment]]:
    directions, unread, last_columns, empty, with_more = Directions(path, files), set[str](), None, 0, 0
    try:
        for where, columns, values in rows:
            if columns is not last_columns and len(unread) < _MOST_UNREAD_NAMES:
                if new := [name for name in columns.unread if name not in unread]:
                    log.info("%s: %d of the columns or keys are not read: %s", where, len(new), listed(new))
                unread.update(new)
                last_columns = columns
            if not (segment := _segment(where, columns, values)):
                empty += 1
            elif columns[4:] == (None, None, None) or directions.keeps(*_languages(where, columns, values)):
                with_more += bool(segment.more_refs)
                yield where, segment
        directions.require_some()
    finally:  # a split stops reading early
        directions.report()
        if empty:
            log.info("%s: skipped %d rows without any text", path, empty)
        if with_more:
            log.info("%s: %d rows have several references. %s", path, with_more, FIRST_REFERENCE)


def segments_of(path: Path | InMemory, rows: Iterable[Row], files: CorpusFiles) -> Iterator[Segment]:
    return all_or_no_ids(_placed_segments(path, rows, files))
