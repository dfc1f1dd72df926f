"""Excel and Parquet."""

import datetime
import re
import subprocess
import sys
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cplcore.preference.pairs import read_pairs
from cplcore.runtime.errors import UserError
from tests.corpus.corpus_files import DOCUMENTS, read_documents
from tests.support.commands import ROOT, write_jsonl

ROWS = [(number, *pair) for number, document in enumerate(DOCUMENTS) for pair in document]


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def with_edited_sheet(path, edit, member="xl/worksheets/sheet1.xml"):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in (members | {member: edit(members.get(member))}).items():
            archive.writestr(name, content)
    return path


def write_parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=2)
    return path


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


def test_parquet_is_read_as_json_rows_are(cpl, tmp_path):
    rows = [{"id": 7, "doc": doc, "translation": {"de": ref, "en": src}} for doc, src, ref in ROWS]
    path = write_parquet(tmp_path / "train-00000", rows)
    assert read_documents({"data": path}) == DOCUMENTS
    (tmp_path / "plain").write_text("a\n")
    assert "is a Parquet file" in cpl.fails("corpus", tmp_path / "plain", ref=path)
    path.write_bytes(path.read_bytes()[:-20])
    assert "incomplete Parquet file" in cpl.fails("corpus", path)


def test_nanoseconds_need_no_pandas(tmp_path):
    stamp = pa.array([1_000_000_001], pa.timestamp("ns"))
    times = {
        "at": stamp,
        "zoned": stamp.cast(pa.timestamp("ns", "UTC")),
        "took": pa.array([1], pa.duration("ns")),
        "clock": pa.array([1], pa.time64("ns")),
        "edits": pa.ListArray.from_arrays([0, 1], pa.StructArray.from_arrays([stamp], ["at"])),
        "by": pa.MapArray.from_arrays([0, 1], ["Ada"], stamp),
    }
    pq.write_table(pa.table({"doc": [datetime.date(2020, 1, 2)], "src": ["a"]} | times), path := tmp_path / "p.parquet")
    (tmp_path / "pandas.py").write_text("raise ImportError")
    code = (  # in a process of its own, since pyarrow looks for pandas only once
        "import sys; sys.path.insert(0, sys.argv[2]); from cplcore.corpus.reading import read_corpus\n"
        "(row,) = read_corpus(sys.argv[1]); print(row.doc, row.src, row.fields['edits'])"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, path, tmp_path], cwd=ROOT, text=True)
    assert printed == "2020-01-02 a [{'at': '1970-01-01T00:00:01'}]\n"


def test_preference_pairs_from_parquet_are_those_from_jsonl(tmp_path):
    def turn(role, content):
        return [{"role": role, "content": content}]

    rows = [
        {"prompt": turn("user", src), "chosen": turn("assistant", ref), "rejected": turn("assistant", "no")}
        for _, src, ref in ROWS
    ]
    pairs = read_pairs(write_parquet(tmp_path / "p.parquet", rows))
    assert len(pairs) == len(ROWS) and pairs == read_pairs(write_jsonl(tmp_path / "p.jsonl", rows))


def test_a_missing_extra_is_named(cpl, tmp_path, monkeypatch):
    paths = {
        "excel": write_workbook(tmp_path / "b.xlsx", A=[["src"], ["a"]]),
        "parquet": write_parquet(tmp_path / "p.parquet", [{"src": "a"}]),
    }
    for module in ("openpyxl", "pyarrow"):
        monkeypatch.setitem(sys.modules, module, None)
    for extra, path in paths.items():
        assert f"needs the extra `{extra}`" in cpl.fails("corpus", path)


def test_another_zip_archive_is_refused_by_name(cpl, tmp_path):
    with zipfile.ZipFile(tmp_path / "c.zip", "w") as archive:
        archive.writestr("c.en", "a\n")
    assert "is a zip archive" in cpl.fails("corpus", tmp_path / "c.zip")


def test_bombs_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("cplcore.runtime.text.MAX_UNPACKED_BYTES", 2**20)
    text, header = "a" * 30_000, ["src", "ref"]
    repeated = pa.DictionaryArray.from_arrays([0] * 1000, [text])
    pq.write_table(pa.table({"src": repeated}), tmp_path / "repeated.parquet", store_schema=False)
    pq.write_table(pa.table({"src": repeated}), tmp_path / "categories.parquet")
    pq.write_table(pa.table({"src": pa.nulls(10**6, pa.string())}), tmp_path / "nulls.parquet")
    with_edited_sheet(write_workbook(tmp_path / "padded.xlsx", A=[header]), lambda xml: xml + b" " * 2**24)
    write_workbook(tmp_path / "repeated.xlsx", A=[header, *[[text, text]] * 100])
    for path in list(tmp_path.iterdir()):
        with pytest.raises(UserError, match="unpacks to more than the limit"):
            read_documents({"data": path})


def test_a_row_number_past_excels_limit_is_refused(cpl, tmp_path, monkeypatch):
    monkeypatch.setattr("cplcore.corpus.formats.sheets._MOST_ROWS", 1000)
    path = write_workbook(tmp_path / "b.xlsx", A=[["src"], ["a"]])
    with_edited_sheet(path, lambda xml: xml.replace(b'<row r="2"', b'<row r="99999999999"'))
    assert "over the limit of 1,000 rows" in cpl.fails("corpus", path)
