"""Excel workbooks."""

import datetime
import re
import zipfile

import openpyxl
import pytest

from tests.corpus.corpus_files import (
    DOCUMENTS,
    ROWS,
    read_documents,
    with_edited_sheet,
    write_workbook,
)


def test_a_workbook_is_read_from_every_sheet_that_has_both_sides(cpl, tmp_path):
    header = ["Doc ID", "English", "German"]
    path = write_workbook(
        tmp_path / "book.xlsx", Notes=[["Ask us"]], A=[["Title"], [], header, *ROWS[:2], []], B=[header, *ROWS[2:]]
    )
    assert read_documents({"data": path}) == DOCUMENTS
    assert "book.xlsx[Notes] is skipped" in cpl("corpus", path, src_lang="en", tgt_lang="de").err


def test_a_sheet_that_understates_its_size_loses_no_row(tmp_path):
    path = write_workbook(tmp_path / "b.xlsx", A=[["doc", "src", "ref"], *ROWS])
    assert read_documents({"data": with_edited_sheet(path, lambda xml: xml.replace(b"A1:C6", b"A1:A1"))}) == DOCUMENTS


@pytest.mark.parametrize(
    ("value", "cause"),
    [(datetime.date(2020, 1, 2), "must be text, not datetime"), ("#NAME?", "holds the error #NAME?")],
)
def test_a_cell_that_excel_turned_into_something_else_is_refused(cpl, tmp_path, value, cause):
    path = write_workbook(tmp_path / "b.xlsx", A=[["src", "ref"], [0, "null"], ["a", value]])
    assert f"b.xlsx[A]:3: 'ref' {cause}" in cpl.fails("corpus", path)


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        ("Thanks _xD83D__xDE00_", "Thanks 😀"),
        ("one_x000D_\ntwo", "one\r\ntwo"),
        ("type _x005F_x000D_ here", "type _x000D_ here"),
        ("box005F_a", "box005F_a"),
        ("cut _xD83D_", "cut \ufffd"),
    ],
)
@pytest.mark.parametrize("is_shared", [True, False])
def test_an_escape_is_undone_once(tmp_path, stored, shown, is_shared):
    path = write_workbook(tmp_path / "b.xlsx", A=[["src"], [stored]])  # with its texts inline
    if is_shared:  # as Excel has them
        with_edited_sheet(
            path, lambda xml: re.sub(rb'<c r="A2".*?</c>', b'<c r="A2" t="s"><v>0</v></c>', xml, flags=re.S)
        )
        table = f'<sst xmlns="{openpyxl.xml.constants.SHEET_MAIN_NS}"><si><t>{stored}</t></si></sst>'
        with_edited_sheet(path, lambda _: table, "xl/sharedStrings.xml")
        part = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{openpyxl.xml.constants.SHARED_STRINGS}"/>'
        with_edited_sheet(path, lambda xml: xml.replace(b"</Types>", f"{part}</Types>".encode()), "[Content_Types].xml")
    assert read_documents({"data": path}) == [[(shown, None)]]


def test_a_merged_document_cell_holds_for_all_its_rows(tmp_path):
    book = openpyxl.load_workbook(path := write_workbook(tmp_path / "b.xlsx", A=[["doc", "src", "ref"], *ROWS]))
    for cells in ("A2:A3", "A4:A6"):
        book["A"].merge_cells(cells)
    book.save(path)
    assert read_documents({"data": path}) == DOCUMENTS


def test_formulas_without_a_stored_value_keep_their_place_and_are_counted(tmp_path, caplog):
    rows = [["src", "ref", "length"], ["=B2", "A", "=LEN(A2)"], ["=B3", "=C3"], ["=B4", "C"]]
    path = write_workbook(tmp_path / "b.xlsx", A=rows)
    stored = b'<c r="A4" t="str"><f>B4</f><v>C</v></c>'
    with_edited_sheet(path, lambda xml: re.sub(rb'<c r="A4".*?</c>', stored, xml))
    assert read_documents({"data": path}) == [[("", "A"), ("", ""), ("C", "C")]]
    assert "3 formulas have no stored value, and are empty: 'A2', 'A3', 'B3'" in caplog.text


def test_a_sheet_whose_columns_are_unclear_is_not_skipped(cpl, tmp_path):
    path = write_workbook(
        tmp_path / "b.xlsx", A=[["src", "ref"], ["a", "A"]], B=[["source", "ref", "target"], [*"bBC"]]
    )
    assert "b.xlsx[B]:1: both 'ref' and 'target' fit" in cpl.fails("corpus", path)


def test_another_zip_archive_is_refused_by_name(cpl, tmp_path):
    with zipfile.ZipFile(tmp_path / "c.zip", "w") as archive:
        archive.writestr("c.en", "a\n")
    assert "is a zip archive" in cpl.fails("corpus", tmp_path / "c.zip")
