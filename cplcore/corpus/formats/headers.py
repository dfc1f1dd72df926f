"""Which of a table's first rows is its header."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cplcore.corpus.formats.columns import ASK_FOR_COLUMNS, Columns, find_columns, is_column_name, listed, no_source
from cplcore.corpus.formats.contents import Contents
from cplcore.corpus.languages import find_language
from cplcore.runtime.errors import UserError, log
from cplcore.settings import CorpusFiles

Readings = dict[str, list[list[str]]]  # a table's first rows, as each possible separator cuts them
NO_HEADER = "if there is no header, give the columns' numbers, as --columns 1,2"


class NoHeader(UserError):
    """No row names a source."""


class Header(NamedTuple):
    line: int  # 0 in a table that has none
    separator: str
    columns: Columns

    @property
    def width(self) -> int:
        return _width(self.columns.names)


def _width(cells: Sequence[str]) -> int:
    return max((number for number, cell in enumerate(cells, 1) if cell), default=0)


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _is_title(above: Sequence[str], header: Sequence[str]) -> bool:
    """A row as wide as the header is data, or the true header, unless it only names groups of columns."""
    return _width(above) < _width(header) or 2 * _filled(above) <= _filled(header)


def _lies_in_a_table(rows: list[list[str]], number: int) -> bool:
    return not all(_is_title(above, rows[number - 1]) for above in rows[: number - 1])


def possible_headers(
    readings: Readings, files: CorpusFiles, place: object, lines: int | None = None
) -> Iterator[Header]:
    for separator, rows in readings.items():
        for number, names in enumerate(rows[:lines], 1):
            # "English, please" between tabs is no header between commas.
            tables = (other for other in readings.values() if other is rows or _filled(other[number - 1]) > 1)
            if any(names) and (files.columns or not any(_lies_in_a_table(table, number) for table in tables)):
                contents = [Contents(row[at] for row in rows[number:] if at < len(row)) for at in range(len(names))]
                yield Header(number, separator, find_columns(names, contents, files, f"{place}:{number}"))


def _numbered(readings: Readings, numbers: list[int], place: object) -> Header:
    first = {separator: next(filter(any, rows)) for separator, rows in readings.items()}
    needed = max(2, *numbers)
    separator = max(readings, key=lambda one: sum(len(row) >= needed for row in readings[one]))
    if any(map(is_column_name, first[separator])):
        log.warning("%s: the first row is read as text, since --columns gives numbers", place)
    src, ref, doc = (number - 1 if number else None for number in numbers)
    width = max(len(first[separator]), *numbers)
    return Header(0, separator, Columns([str(number + 1) for number in range(width)], doc, src, ref))


def choose_header(readings: Readings, files: CorpusFiles, place: object) -> Header:
    if not all(any(map(any, rows)) for rows in readings.values()):
        raise NoHeader(f"{place}: the corpus is empty")
    if files.column_numbers:
        return _numbered(readings, files.column_numbers, place)
    headers = list(possible_headers(readings, files, place))
    # A title can hold a language's name too, but is narrower than the header.
    if sources := [header for header in headers if header.columns.src is not None]:
        best = max(sources, key=lambda one: (one.columns.is_full, _filled(one.columns.names), -one.line))
        below = (readings[one.separator][one.line - 1 :] for one in headers if one.line > best.line and one.width > 1)
        if best.width > 1 or files.columns or not any(all(len(row) > 1 for row in rows if any(row)) for rows in below):
            return best
    likeliest = max(
        headers, key=lambda one: (sum(bool(find_language(name)) for name in one.columns.names), one.width, -one.line)
    )
    raise NoHeader(f"{no_source(likeliest.columns.names, files, f'{place}:{likeliest.line}')}; {NO_HEADER}")


def refuse_unknown_header(cells: list[str], where: str) -> None:
    """For the first row of a table that is expected to have no header."""
    numbered = all(cell[-1:].isdigit() and cell[:-1].isalpha() for cell in cells) or cells == ["0", "1"]
    if numbered or any(map(is_column_name, cells)):
        raise UserError(f"{where}: {listed(cells)} may be a header; {ASK_FOR_COLUMNS}; {NO_HEADER}")
