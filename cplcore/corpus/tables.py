"""CSV and TSV files: finding the header, telling cell quoting from quote marks in text, and News Commentary's layout.

The `csv` module cuts the cells. Its `Sniffer` is not used, since it guesses silently, and from a sample.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, repeat
from pathlib import Path
from typing import NamedTuple

from cplcore.corpus.columns import (
    ASK_FOR_COLUMNS,
    ROWS_SEARCHED,
    Columns,
    ColumnValues,
    Row,
    find_columns,
    is_column_name,
    no_source,
    quote_names,
    rows_to_segments,
)
from cplcore.corpus.corpus import Segment, number_documents
from cplcore.corpus.directions import AMBIGUOUS
from cplcore.corpus.languages import find_language, language_pair, same_language
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.text import MAX_LINE, read_lines
from cplcore.settings import CorpusFiles, Direction

_SEPARATORS = "\t,;|"
_MAX_HEADER_LENGTH = 10_000
_MAX_TITLE_LINES = 3  # above the header of a file whose name does not promise one
_MAX_ROWS_WITH_EXTRA_TABS = 0.01  # as a share of News Commentary's rows
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_ASK_FOR_NUMBERS = "if there is no header, give the columns' numbers, as --columns 1,2"

_Previews = dict[str, list[list[str]]]  # a table's first rows, as each possible separator cuts them


def read_csv(path: Path, files: CorpusFiles) -> Iterator[Segment]:
    header = choose_header(_previews(path, files), files, path)
    return _read_table(path, files, header, is_csv=True)


def read_tsv(path: Path, files: CorpusFiles) -> Iterator[Segment]:
    header = None if files.columns else find_tab_header(path, files)
    languages = None if files.columns or header else language_pair(path.name)
    # A header of these languages says the columns' order, even where the options give only one of them.
    if languages and not find_tab_header(path, files.part(CorpusFiles, **Direction(*languages).languages)):
        return _read_news_commentary(path, files, languages)
    return _read_table(path, files, header or choose_header(_previews(path, files), files, path))


# ---- The header, of a sheet too ----


class NoHeader(UserError):
    """No row names a source column."""


class Header(NamedTuple):
    line: int  # 0 in a table that has none
    separator: str
    columns: Columns

    @property
    def width(self) -> int:
        return _width(self.columns.names)


def _width(cells: Sequence[str]) -> int:
    return max((number for number, cell in enumerate(cells, 1) if cell), default=0)


def _count_filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _previews(path: Path, files: CorpusFiles, separators: str = _SEPARATORS) -> _Previews:
    lines = islice(read_lines(path, files.encoding), ROWS_SEARCHED)
    starts = [line[:_MAX_HEADER_LENGTH].replace("\r", " ") for line in lines]

    def cells(line: str, separator: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]

    return {separator: [cells(line, separator) for line in starts] for separator in separators}


def _has_only_titles_above(rows: list[list[str]], line: int) -> bool:
    """A title is narrower than the header, or has at most half as many cells, which name groups of columns."""
    header, above = rows[line - 1], rows[: line - 1]
    return all(_width(row) < _width(header) or 2 * _count_filled(row) <= _count_filled(header) for row in above)


def _possible_headers(
    previews: _Previews, files: CorpusFiles, name: object, last_line: int | None = None
) -> Iterator[Header]:
    for separator, rows in previews.items():
        for line, names in enumerate(rows[:last_line], 1):
            # "English, please" between tabs is no header between commas.
            tables = (other for other in previews.values() if other is rows or _count_filled(other[line - 1]) > 1)
            if any(names) and (files.columns or all(_has_only_titles_above(table, line) for table in tables)):
                values = [ColumnValues(row[i] for row in rows[line:] if i < len(row)) for i in range(len(names))]
                yield Header(line, separator, find_columns(names, values, files, f"{name}:{line}"))


def find_tab_header(path: Path, files: CorpusFiles) -> Header | None:
    """Return a header that names both sides, between tabs, with at most a title above it."""
    headers = _possible_headers(_previews(path, files, "\t"), files, path, _MAX_TITLE_LINES + 1)
    return next((header for header in headers if header.columns.has_both_sides), None)


def choose_header(previews: _Previews, files: CorpusFiles, name: object) -> Header:
    """Return the best header among a table's first rows, under any separator, or raise `NoHeader`."""
    if not all(any(map(any, rows)) for rows in previews.values()):
        raise NoHeader(f"{name}: the corpus is empty")
    if files.column_numbers:
        return _numbered_header(previews, files.column_numbers, name)
    headers = list(_possible_headers(previews, files, name))
    if with_source := [header for header in headers if header.columns.src is not None]:
        best = max(with_source, key=lambda h: (h.columns.has_both_sides, _count_filled(h.columns.names), -h.line))
        # A title can hold a language's name too, but is one cell above a wider table.
        below = (previews[h.separator][h.line - 1 :] for h in headers if h.line > best.line and h.width > 1)
        is_title = best.width <= 1 and any(all(len(row) > 1 for row in rows if any(row)) for rows in below)
        if files.columns or not is_title:
            return best
    likeliest = max(headers, key=lambda h: (sum(map(bool, map(find_language, h.columns.names))), h.width, -h.line))
    raise NoHeader(f"{no_source(likeliest.columns.names, files, f'{name}:{likeliest.line}')}; {_ASK_FOR_NUMBERS}")


def _numbered_header(previews: _Previews, numbers: list[int], name: object) -> Header:
    separator = max(previews, key=lambda option: sum(len(row) >= max(2, *numbers) for row in previews[option]))
    first_row = next(filter(any, previews[separator]))
    if any(map(is_column_name, first_row)):
        log.warning("%s: the first row is read as text, since --columns gives numbers", name)
    src, ref, doc = (number - 1 if number else None for number in numbers)
    names = [str(index + 1) for index in range(max(len(first_row), *numbers))]
    return Header(0, separator, Columns(names, doc, src, ref))


# ---- Quoting. Spreadsheets quote the cells of a TSV file; scripts do not, and their quote marks are text ----


class _QuoteMarks:
    """The evidence, from one pass over a TSV file, on whether its quote marks are cell quoting."""

    def __init__(self, path: Path, files: CorpusFiles, header_line: int, width: int) -> None:
        self.path = path
        self.first_line = 0  # the first with a cell that may be quoted
        self.span_cells = False  # a tab or a line break seems to lie inside a quoted cell
        self.are_doubled = False
        self.are_everywhere = True
        self.follow_commas = True  # Excel quotes just the cells that have a comma
        self.are_in_text = False  # a spreadsheet would have quoted that cell, and doubled the mark
        self.close_early = False  # as in: "Stop," she said.
        for number, line in islice(enumerate(read_lines(path, files.encoding), 1), header_line, None):
            cells = line.split("\t")
            if '"' in line and (len(cells) > width or (len(cells) < width and line.count('"') % 2)):
                self.span_cells, self.first_line = True, self.first_line or number
            for cell in filter(None, cells):
                if cell[0] == '"' and _QUOTED_CELL.fullmatch(cell):
                    self.first_line = self.first_line or number
                    self.are_doubled |= '"' in cell[1:-1] or cell == '""'  # as a lone empty cell is written
                    self.follow_commas &= "," in cell
                    continue
                self.are_everywhere = False
                self.follow_commas &= "," not in cell
                if '"' in cell:
                    self.are_in_text = True
                    self.close_early |= bool(_QUOTED_CELL.match(cell))

    def warn_if_ambiguous(self, quoted: bool) -> None:
        message = "%s:%d: quote marks around a cell are read as %s, give %s"
        if self.first_line and quoted:
            reading = "cell quoting, and removed; if they are text"
            log.warning(message, self.path, self.first_line, reading, "--no-quoted")
        elif self.first_line and not self.close_early:
            log.warning(message, self.path, self.first_line, "text; if they are cell quoting", "--quoted")


def _is_quoted(path: Path, files: CorpusFiles, header: Header, is_csv: bool) -> bool:
    if files.quoted is not None:
        return files.quoted
    if header.separator != "\t" or (header.width == 1 and is_csv):  # one column shows no separator
        return True
    if header.line and next(islice(read_lines(path, files.encoding), header.line - 1, None)).startswith('"'):
        return True
    marks = _QuoteMarks(path, files, header.line, len(header.columns.names))
    quoted = marks.span_cells or (not marks.are_in_text and (marks.are_doubled or marks.follow_commas))
    marks.warn_if_ambiguous(quoted)
    return quoted


def _read_cells(
    path: Path, files: CorpusFiles, header_line: int, separator: str, quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each row below the header, with the line on which the row begins."""
    lines, start = islice(read_lines(path, files.encoding), header_line, None), header_line + 1
    if not quoted:
        yield from enumerate((line.split(separator) for line in lines), start)
        return
    csv.field_size_limit(MAX_LINE)
    rows = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in rows:
            yield start, cells
            start = header_line + rows.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}:{start}: broken quoting in the row that begins here: {error}; "
            "if quote marks are text, give --no-quoted"
        ) from None


# ---- The rows ----


def _read_table(path: Path, files: CorpusFiles, header: Header, is_csv: bool = False) -> Iterator[Segment]:
    if header.line > 1:
        log.info("%s: the header is line %d; the lines above it are skipped", path, header.line)
    rows = _read_cells(path, files, header.line, header.separator, _is_quoted(path, files, header, is_csv))
    return rows_to_segments(path, without_trailing_empty_rows(_checked_rows(path, header, rows)), files)


def _checked_rows(path: Path, header: Header, rows: Iterable[tuple[int, list[str]]]) -> Iterator[Row]:
    columns, width, repeats = header.columns, header.width, 0
    assert columns.src is not None
    for number, cells in rows:
        cells = [cell.strip() for cell in cells] if "".join(cells).strip() else [""] * width
        if header.line and [cells[0].lstrip("\ufeff"), *cells[1:]] == columns.names:  # tables joined by `cat`
            repeats += 1
            continue
        # A row that ends early has an empty reference; one that is too long has its texts in the wrong columns.
        if len(cells) <= columns.src or any(cells[width:]):
            hint = f"; quote the texts that hold {header.separator!r}" if len(cells) > width else ""
            standard = "header" if header.line else "table"
            raise UserError(f"{path}:{number}: {len(cells)} cells, but the {standard} has {width}{hint}")
        yield f"{path}:{number}", columns, cells + [""] * (width - len(cells))
    if repeats:
        log.info("%s: skipped %d repeats of the header", path, repeats)


def without_trailing_empty_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """Drop the empty rows that spreadsheets leave at the end. Other empty rows keep their positions."""
    empty = 0
    for where, columns, values in rows:
        if all(value == "" for value in values):
            empty += 1
            continue
        yield from repeat((where, columns, [""] * len(values)), empty)
        yield where, columns, values
        empty = 0


# ---- News Commentary: two columns with no header, whose languages are in the file's name ----


def _read_news_commentary(path: Path, files: CorpusFiles, languages: tuple[str, str]) -> Iterator[Segment]:
    source_is_first = _source_is_first(path, files, languages)

    def rows() -> Iterator[tuple[int, list[str]]]:
        for number, cells in _read_cells(path, files, 0, "\t", bool(files.quoted)):
            while cells and not cells[-1].strip():
                cells.pop()
            yield number, cells

    def segments() -> Iterator[Segment | None]:
        for _, cells in rows():
            if not cells:
                yield None
            elif len(cells) > 2:
                yield Segment(None, "", "")  # no telling which tab separates the sides
            else:
                first, second = cells if len(cells) == 2 else (cells[0], "")
                yield Segment(None, first, second) if source_is_first else Segment(None, second, first)

    _check_news_commentary(path, files, rows())
    return number_documents(path, segments)


def _source_is_first(path: Path, files: CorpusFiles, languages: tuple[str, str]) -> bool:
    def fits(order: Sequence[str]) -> bool:
        return all(same_language(name, option) for name, option in zip(order, files.direction, strict=True) if option)

    forward, backward = fits(languages), fits(languages[::-1])
    by_name = f"{path}: by its name, the columns are {languages[0]} and {languages[1]}"
    if forward and backward:
        raise UserError(f"{by_name}, {AMBIGUOUS}")
    if not (forward or backward):
        raise UserError(f"{by_name}, not {files.src_lang or 'any'} and {files.tgt_lang or 'any'}")
    return forward


def _check_news_commentary(path: Path, files: CorpusFiles, rows: Iterable[tuple[int, list[str]]]) -> None:
    filled = with_tab = too_wide = first_too_wide = 0
    for number, cells in rows:
        if cells and not filled:
            are_numbered = all(cell[-1:].isdigit() and cell[:-1].isalpha() for cell in cells) or cells == ["0", "1"]
            if are_numbered or any(map(is_column_name, cells)):
                advice = f"{ASK_FOR_COLUMNS}; {_ASK_FOR_NUMBERS}"
                raise UserError(f"{path}:{number}: {quote_names(cells)} may be a header; {advice}")
        filled += bool(cells)
        with_tab += len(cells) > 1
        if len(cells) > 2:
            too_wide, first_too_wide = too_wide + 1, first_too_wide or number
    if filled and not with_tab:
        raise UserError(f"{path}: no line has two texts with a tab between them, and there is no header")
    if files.quoted is None:
        marks = _QuoteMarks(path, files, header_line=0, width=2)
        if marks.first_line and not marks.are_in_text and (marks.are_doubled or marks.are_everywhere):
            raise UserError(f"{path}: its cells look quoted, as by a spreadsheet; give --quoted or --no-quoted")
        marks.warn_if_ambiguous(quoted=False)
    where = f"{path}:{first_too_wide}"
    if too_wide > _MAX_ROWS_WITH_EXTRA_TABS * filled:
        raise UserError(f"{where}: more than two columns, and no header that names them; {_ASK_FOR_NUMBERS}")
    if too_wide:
        log.warning("%s: a tab inside a text; the %d such rows are read as empty", where, too_wide)
