"""Excel workbooks, streamed through openpyxl, which is optional and so is imported late."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

from cplcore.corpus.columns import ROWS_SEARCHED, Row, quote_names, rows_to_segments
from cplcore.corpus.corpus import Segment
from cplcore.corpus.tables import Header, NoHeader, choose_header, without_trailing_empty_rows
from cplcore.runtime.errors import UserError, log, require_extra
from cplcore.runtime.text import check_unpacked_size, join_surrogates, naming_damage
from cplcore.settings import CorpusFiles

_MAX_ROWS = 2**20  # Excel's limit
_NAMESPACE = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"


def read_workbook(path: Path, files: CorpusFiles) -> Iterator[Segment]:
    return rows_to_segments(path, _workbook_rows(path, files), files)


def _workbook_rows(path: Path, files: CorpusFiles) -> Iterator[Row]:
    with path.open("rb") as file, naming_damage(path, "workbook"):
        archive = ZipFile(file)
        if "xl/workbook.xml" not in archive.namelist():
            raise UserError(
                f"{path} is a zip archive or a document, not an Excel workbook; unpack it, or save as .xlsx"
            )
        check_unpacked_size(path, sum(member.file_size for member in archive.infolist()))
        require_extra(path, "excel", "openpyxl")
        with closing(_open_workbook(file)) as book:
            size = 0  # a repeated text is stored once, so the archive's size does not bound this
            for sheet, header in _choose_sheets(path, book, files).items():
                rows = _sheet_rows(f"{path}[{sheet.title}]", sheet, header)
                for where, columns, values in without_trailing_empty_rows(rows):
                    size += sum(map(len, map(str, values))) + len(values)
                    check_unpacked_size(path, size)
                    yield where, columns, values


def _choose_sheets(path: Path, book: Any, files: CorpusFiles) -> dict[Any, Header]:
    """Return the visible sheets that have both sides, or else those that have a source, with their headers."""
    headers, problems = {}, {}
    for sheet in book.worksheets:
        if sheet.sheet_state == "visible":
            sheet.reset_dimensions()  # some writers state too small a size, which would hide rows
            rows = sheet.iter_rows(max_row=ROWS_SEARCHED, values_only=True)
            cells = [["" if value is None else str(value).strip() for value in row] for row in rows]
            try:
                headers[sheet] = choose_header({"": cells}, files, f"{path}[{sheet.title}]")
            except NoHeader as error:  # to skip a sheet for any other error would lose its texts
                problems[sheet] = str(error)
    if not headers:
        raise UserError("; ".join(list(problems.values())[:3]) or f"{path}: no sheet is visible")
    chosen = {sheet: header for sheet, header in headers.items() if header.columns.has_both_sides} or headers
    if len(book.worksheets) > 1:
        log.info("%s: reading the sheets %s", path, quote_names([sheet.title for sheet in chosen]))
    for sheet in book.worksheets:
        if sheet not in chosen:
            name = f"{path}[{sheet.title}]"
            cause = "it has no references" if sheet in headers else problems.get(sheet, "it is hidden")
            log.warning("%s is skipped: %s", name, cause.removeprefix(f"{name}:"))
    return chosen


def _sheet_rows(name: str, sheet: Any, header: Header) -> Iterator[Row]:
    from openpyxl.utils.escape import unescape

    columns, read = header.columns, header.columns.read
    merged_down_to, empty_formulas = _scan_sheet(sheet)
    if header.line > 1:
        log.info("%s: the header is row %d; the rows above it are skipped", name, header.line)
    if lost := [cell_name for column, cell_name in empty_formulas if column in read]:
        message = "%s: %d formulas have no stored value, and are empty: %s; %s"
        log.warning(message, name, len(lost), quote_names(lost), "open the workbook in a spreadsheet and save it")
    merged: dict[int, tuple[int, str]] = {}  # for a column, the last row of its merged cell, and that cell's text
    for number, cells in enumerate(sheet.iter_rows(header.line + 1, max_col=header.width), header.line + 1):
        if number > _MAX_ROWS:
            raise UserError(f"{name}: over the limit of {_MAX_ROWS:,} rows")
        values = []
        for column, cell in enumerate(cells):
            if column in read and cell.data_type == "e":
                raise UserError(f"{name}:{number}: {columns.names[column]!r} holds the error {cell.value}, not text")
            # Half an emoji becomes U+FFFD, as Excel shows it.
            value = "" if cell.value is None else join_surrogates(unescape(str(cell.value)), "replace").strip()
            if column in (columns.src, columns.ref):
                value = value if isinstance(cell.value, str | None) else cell.value  # so that a date is refused
            elif (number, column) in merged_down_to:
                merged[column] = merged_down_to[number, column], value
            elif column in merged and number <= merged[column][0]:
                value = merged[column][1]
            values.append(value)
        yield f"{name}:{number}", columns, values


# ---- What openpyxl gets wrong, or does not tell, when it streams ----


def _open_workbook(file: IO[bytes]) -> Any:
    from openpyxl.cell.text import Text
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.xml.constants import SHARED_STRINGS

    class Reader(ExcelReader):
        def read_strings(self) -> None:
            """Keep the escapes. openpyxl undoes one of them, after which the others cannot be told from text."""
            if part := self.package.find(SHARED_STRINGS):
                strings = _elements(self.archive.open(part.PartName[1:]), "si")
                self.shared_strings = [Text.from_tree(string).content for _, string in strings]

    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and the like, which it would not save
    reader = Reader(file, read_only=True, data_only=True, keep_links=False)
    reader.read()
    return reader.wb


def _scan_sheet(sheet: Any) -> tuple[dict[tuple[int, int], int], list[tuple[int, str]]]:
    """Return each merged cell's last row by its first (row, column), and each valueless formula's (column, name).

    Columns count from 0, and rows from 1. Merged cells are listed after the rows, so this takes a separate pass.
    """
    from openpyxl.utils import range_boundaries

    merged_down_to, empty_formulas = {}, []
    for tag, element in _elements(sheet._get_source(), "row", "mergeCell"):
        if tag == "mergeCell":
            column, row, _, last_row = range_boundaries(element.get("ref"))
            merged_down_to[row, column - 1] = last_row
        for column, cell in enumerate(element):
            is_stored = cell.findtext(f"{_NAMESPACE}v") or cell.get("t") in ("str", "inlineStr")  # a text may be empty
            if not is_stored and cell.find(f"{_NAMESPACE}f") is not None:
                name = cell.get("r", "")
                empty_formulas.append((range_boundaries(name)[0] - 1 if name else column, name))
    return merged_down_to, empty_formulas


def _elements(source: IO[bytes], *tags: str) -> Iterator[tuple[str, Any]]:
    from openpyxl.xml.functions import iterparse

    with source:
        for _, element in iterparse(source):
            if (tag := element.tag.removeprefix(_NAMESPACE)) in tags:
                yield tag, element
                element.clear()
