"""Parallel text files, one segment a line."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path

from cplcore.corpus.formats.segment import Segment, between_breaks
from cplcore.corpus.kinds import first_characters, read_document_ids, read_plain_lines
from cplcore.runtime.errors import UserError
from cplcore.runtime.text import read_lines
from cplcore.settings import CorpusFiles

_MARK = re.compile(r"\s*<d>\s*")
# IWSLT's train.tags files: plain lines, with each talk's metadata on lines of their own between them.
_TALK_START = re.compile(r"\s*<(doc |url>)")
_TALK_TAG = re.compile(r"\s*</?(doc|url|keywords|speaker|talkid|title|description|reviewer|translator)\b.*>\s*")


def _side_by_side(src: Path, files: CorpusFiles) -> Iterator[tuple[str, ...]]:
    """The files' lines in step. Blank lines past the end of a shorter file shift nothing, and are let pass."""
    readers = (src, read_lines), (files.ref, read_plain_lines), (files.docs, read_document_ids)
    paths = [path for path, _ in readers if path]
    for row in zip_longest(*(read(path, files.encoding) for path, read in readers if path)):
        if None not in row:
            yield row
        elif any(line and line.strip() for line in row):
            counts = [sum(1 for _ in read_lines(path, files.encoding)) for path in paths]
            other = next(number for number, count in enumerate(counts) if count != counts[0])
            raise UserError(f"{paths[0]} has {counts[0]} lines, but {paths[other]} has {counts[other]}")


def _find_marks(path: Path, encoding: str) -> re.Pattern[str] | None:
    if _TALK_START.match(first_characters(path)):
        return _TALK_TAG
    return _MARK if any("<d>" in line and _MARK.fullmatch(line) for line in read_lines(path, encoding)) else None


def _rows(src: Path, files: CorpusFiles, marks: re.Pattern[str] | None) -> Iterator[Segment | None]:
    mark, ref, docs = (marks or _MARK).fullmatch, files.ref, files.docs
    for number, lines in enumerate(_side_by_side(src, files), 1):
        source, reference = lines[0], lines[1] if ref else None
        doc = lines[-1] if docs else None
        if reference is not None and "<" in source + reference and bool(mark(source)) != bool(mark(reference)):
            raise UserError(f"{src}:{number}: a document begins here in only one of this file and {ref}")
        if marks and mark(source):
            yield None
        elif not (doc or source.strip() or (reference and reference.strip())):
            if not marks:  # where marks part the documents, a blank line is only an empty row
                yield None
        elif doc == "":
            raise UserError(f"{docs}:{number}: no document id")
        else:
            yield Segment(doc, source, reference, number)


def read_plain(src: Path, files: CorpusFiles) -> Iterator[Segment]:
    """Documents come from the ids in `docs`, or else from `<d>` lines, or else from lines blank on both sides."""
    marks = _find_marks(src, files.encoding)
    read = partial(_rows, src, files, marks)
    if not files.docs:
        return between_breaks(src, read, marked=bool(marks))
    for _ in _side_by_side(src, files):
        pass  # unequal files are refused before a row is handed on
    return filter(None, read())
