"""CSV and TSV, with a header or with columns given by number, and text that may turn out to be such a table."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from cplcore.corpus.formats import CSV, TABBED, TSV
from cplcore.corpus.formats.contents import ROWS_SEARCHED
from cplcore.corpus.formats.headers import Header, choose_header, possible_headers
from cplcore.corpus.formats.news_commentary import read_news_commentary
from cplcore.corpus.formats.plain import read_plain
from cplcore.corpus.formats.quoting import read_cells, survey_quote_marks
from cplcore.corpus.formats.rows import Row, segments_of, up_to_last_filled
from cplcore.corpus.formats.segment import Segment
from cplcore.corpus.kinds import file_kind, suffix
from cplcore.corpus.languages import language_pair, same_language
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.text import read_lines
from cplcore.settings import CorpusFiles, Direction

_SEPARATORS = "\t,;|"
_LONGEST_HEADER = 10_000
_TITLE_LINES = 3  # above the header of a file whose name does not promise one


def _first_rows(path: Path, encoding: str, separator: str) -> list[list[str]]:
    lines = (line[:_LONGEST_HEADER].replace("\r", " ") for line in islice(read_lines(path, encoding), ROWS_SEARCHED))
    rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in lines)
    return [[cell.strip() for cell in row] for row in rows]


def _tab_header(path: Path, files: CorpusFiles) -> Header | None:
    """A header that names both sides, between tabs, with at most a title above it."""
    headers = possible_headers({"\t": _first_rows(path, files.encoding, "\t")}, files, path, _TITLE_LINES + 1)
    return next((header for header in headers if header.columns.is_full), None)


def _is_quoted(path: Path, encoding: str, header: Header) -> bool:
    if header.separator != "\t" or (header.width == 1 and file_kind(path) == CSV):  # one column shows no separator
        return True
    if header.line and next(islice(read_lines(path, encoding), header.line - 1, None))[:1] == '"':
        return True
    marks = survey_quote_marks(path, encoding, header.line, len(header.columns.names))
    quoted = marks.span_cells or (not marks.in_text and (marks.doubled or marks.follow_commas))
    marks.warn_of_reading(path, quoted)
    return quoted


def _rows(path: Path, encoding: str, header: Header, quoted: bool) -> Iterator[Row]:
    columns, width, repeats = header.columns, header.width, 0
    assert columns.src is not None
    for number, cells in read_cells(path, encoding, header.line, header.separator, quoted):
        cells = [cell.strip() for cell in cells] if "".join(cells).strip() else [""] * width
        if header.line and [cells[0].lstrip("\ufeff"), *cells[1:]] == columns.names:  # tables joined by `cat`
            repeats += 1
            continue
        # A row that ends early has an empty reference; one that is too long has its texts in the wrong columns.
        if len(cells) <= columns.src or any(cells[width:]):
            hint = f"; quote the texts that hold {header.separator!r}" if len(cells) > width else ""
            first = "header" if header.line else "table"
            raise UserError(f"{path}:{number}: {len(cells)} cells, but the {first} has {width}{hint}")
        yield f"{path}:{number}", columns, cells + [""] * (width - len(cells))
    if repeats:
        log.info("%s: skipped %d repeats of the header", path, repeats)


def _read_table(path: Path, files: CorpusFiles, header: Header | None = None) -> Iterator[Segment]:
    readings = {one: _first_rows(path, files.encoding, one) for one in _SEPARATORS}
    header = header or choose_header(readings, files, path)
    if header.line > 1:
        log.info("%s: the header is line %d; the lines above it are skipped", path, header.line)
    quoted = _is_quoted(path, files.encoding, header) if files.quoted is None else files.quoted
    return segments_of(path, up_to_last_filled(_rows(path, files.encoding, header, quoted)), files)


def _refuse_swapped(src: Path, ref: Path, src_lang: str, tgt_lang: str) -> None:
    if same_language(suffix(src), tgt_lang) and same_language(suffix(ref), src_lang) and suffix(src) != suffix(ref):
        raise UserError(
            f"by their names, {src} is in {tgt_lang} and {ref} in {src_lang}, but the direction is {src_lang} to "
            f"{tgt_lang}; swap the files or the languages, or rename the files"
        )


def read_text_or_table(path: Path, files: CorpusFiles) -> Iterator[Segment]:
    if files.ref and files.src_lang and files.tgt_lang:
        _refuse_swapped(path, files.ref, files.src_lang, files.tgt_lang)
    if files.ref or files.docs:
        return read_plain(path, files)
    kind = file_kind(path)
    if files.columns or kind == CSV:
        return _read_table(path, files)
    # A spreadsheet's "Unicode text" is a TSV file named .txt.
    if header := _tab_header(path, files):
        return _read_table(path, files, header)
    if kind == TSV:
        languages = language_pair(path.name)
        # A header of these languages says the columns' order, even where the options give only one of them.
        if languages and not _tab_header(path, files.part(CorpusFiles, **Direction(*languages).languages)):
            return read_news_commentary(path, languages, files)
        return _read_table(path, files)
    if kind == TABBED:
        log.warning("%s: every line has a tab, and is read whole; if it is a table, give --columns, such as 1,2", path)
    return read_plain(path, files)
