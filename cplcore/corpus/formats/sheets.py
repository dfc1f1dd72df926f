"""Excel workbooks, through openpyxl."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from cplcore.corpus.formats.columns import listed
from cplcore.corpus.formats.contents import ROWS_SEARCHED
from cplcore.corpus.formats.headers import Header, NoHeader, choose_header
from cplcore.corpus.formats.rows import Row, segments_of, up_to_last_filled
from cplcore.corpus.formats.segment import Segment
from cplcore.runtime.errors import UserError, log, require_extra
from cplcore.runtime.text import check_unpacked_size, naming_damage
from cplcore.settings import CorpusFiles

_MOST_ROWS = 2**20  # Excel's own limit


def _place(path: Path, sheet: Any) -> str:
    return f"{path}[{sheet.title}]"


def _header(path: Path, sheet: Any, files: CorpusFiles) -> Header | UserError:
    sheet.reset_dimensions()  # some writers state too small a size, which would hide rows
    rows = sheet.iter_rows(max_row=ROWS_SEARCHED, values_only=True)
    cells = [["" if value is None else str(value).strip() for value in row] for row in rows]
    try:
        return choose_header({"": cells}, files, _place(path, sheet))
    except NoHeader as error:  # any other error would cost a sheet that has texts
        return error


def _corpus_sheets(path: Path, book: Any, files: CorpusFiles) -> dict[Any, Header]:
    """The visible sheets with both sides; if there is none, those with a source."""
    found = {sheet: _header(path, sheet, files) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    headers = {sheet: header for sheet, header in found.items() if isinstance(header, Header)}
    if not headers:
        raise UserError("; ".join(map(str, list(found.values())[:3])) or f"{path}: no sheet is visible")
    headers = {sheet: header for sheet, header in headers.items() if header.columns.is_full} or headers
    if len(book.worksheets) > 1:
        log.info("%s: reading the sheets %s", path, listed([sheet.title for sheet in headers]))
    for sheet in book.worksheets:
        if sheet not in headers:
            cause = "it has no references" if isinstance(found.get(sheet), Header) else found.get(sheet, "it is hidden")
            log.warning("%s is skipped: %s", _place(path, sheet), str(cause).removeprefix(f"{_place(path, sheet)}:"))
    return headers


def _sheet_rows(place: str, sheet: Any, header: Header) -> Iterator[Row]:
    from cplcore.corpus.formats.workbook import SheetSurvey, shown_text

    columns, read, survey = header.columns, header.columns.read, SheetSurvey(sheet)
    if header.line > 1:
        log.info("%s: the header is row %d; the rows above it are skipped", place, header.line)
    if lost := [name for column, name in survey.formulas_without_value if column in read]:
        advice = "open the workbook in a spreadsheet and save it"
        log.warning(
            "%s: %d formulas have no stored value, and are empty: %s; %s", place, len(lost), listed(lost), advice
        )
    merged: dict[int, tuple[int, str]] = {}  # for a column, the last row of its merged cell, and that cell's text
    for number, cells in enumerate(sheet.iter_rows(header.line + 1, max_col=header.width), header.line + 1):
        if number > _MOST_ROWS:
            raise UserError(f"{place}: over the limit of {_MOST_ROWS:,} rows")
        values: list[Any] = [shown_text(cell.value) for cell in cells]
        for at, cell in enumerate(cells):
            if at in read and cell.data_type == "e":
                raise UserError(f"{place}:{number}: {columns.names[at]!r} holds the error {cell.value}, not text")
            if at in (columns.src, columns.ref):
                values[at] = values[at] if isinstance(cell.value, str | None) else cell.value  # a date is refused
            elif (number, at) in survey.merged_down_to:
                merged[at] = survey.merged_down_to[number, at], values[at]
            elif at in merged and number <= merged[at][0]:
                values[at] = merged[at][1]
        yield f"{place}:{number}", columns, values


def _rows(path: Path, files: CorpusFiles) -> Iterator[Row]:
    with path.open("rb") as file, naming_damage(path, "workbook"):
        archive = ZipFile(file)
        if "xl/workbook.xml" not in archive.namelist():
            raise UserError(
                f"{path} is a zip archive or a document, not an Excel workbook; unpack it, or save as .xlsx"
            )
        check_unpacked_size(path, sum(member.file_size for member in archive.infolist()))
        require_extra(path, "excel", "openpyxl")
        from cplcore.corpus.formats.workbook import open_workbook

        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and the like, which it would not save
        with closing(open_workbook(file)) as book:
            size = 0  # a repeated text is stored once, so the archive's size does not bound this
            for sheet, header in _corpus_sheets(path, book, files).items():
                for where, columns, values in up_to_last_filled(_sheet_rows(_place(path, sheet), sheet, header)):
                    check_unpacked_size(path, size := size + sum(map(len, map(str, values))) + len(values))
                    yield where, columns, values


def read_workbook(path: Path, files: CorpusFiles) -> Iterator[Segment]:
    return segments_of(path, _rows(path, files), files)
