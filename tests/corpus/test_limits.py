"""The limits on size and nesting, and streaming."""

import bz2
import gc
import gzip
import lzma
import os
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cplcore.runtime.errors import UserError
from tests.corpus.corpus_files import FORMATS, read_documents, with_edited_sheet, write, write_workbook


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", lambda: "ok\n" + "a" * 2**24 + "\n", "a.txt:2: the line is over the limit"),
        ("a.csv", lambda: 'src,ref\n"' + ("a" * 2**20 + "\n") * 17, "field larger than"),
        ("a.xml", lambda: "<a>" + "a" * (2**24 + 2**19), "an element is over the limit"),
        ("a.jsonl", lambda: '{"src": ' + "[" * 100_000, "nested over the limit of 200"),
        ("a.json", lambda: "[" * 100_000, "nested over the limit of 200"),
        ("a.xml", lambda: "<a>" * 100_000, "nested over the limit of 200"),
        ("a.xml", lambda: '<!DOCTYPE a [<!ENTITY e "x">]><a>&e;</a>', "entity 'e' .* not expanded"),
        ("a.xml", lambda: '<!DOCTYPE a [<!ENTITY e SYSTEM "other.txt">]><a>&e;</a>', "entity 'e'"),
        ("a.xml", lambda: '<!DOCTYPE a SYSTEM "a.dtd"><a>&e;</a>', "entity 'e'"),
    ],
)
def test_a_file_past_a_limit_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content())
    with pytest.raises(UserError, match=cause):
        read_documents({"data": tmp_path / name})


@pytest.mark.parametrize("library", [gzip, *(pytest.param(slow, marks=pytest.mark.slow) for slow in (bz2, lzma))])
def test_a_bomb_is_refused_before_any_row(cpl, tmp_path, library):
    (tmp_path / "a.gz").write_bytes(library.compress(b"\n" * 2**20) * 2048)
    assert "more than the limit of 268,435,456 bytes" in cpl.fails("corpus", tmp_path / "a.gz")


def test_a_json_array_past_its_limit_is_refused(cpl, tmp_path, monkeypatch):
    monkeypatch.setattr("cplcore.runtime.text.MAX_WHOLE_FILE", 10)
    (tmp_path / "a.json").write_text('[{"src": "a"}]')
    assert "use JSONL" in cpl.fails("corpus", tmp_path / "a.json")


def test_a_pipe_is_refused_rather_than_half_read(cpl, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "is a pipe" in cpl.fails("corpus", tmp_path / "pipe")


@pytest.mark.slow
@pytest.mark.parametrize("file_format", sorted(FORMATS.keys() - {"json"}))
def test_memory_does_not_grow_with_the_corpus(cpl, tmp_path, file_format):
    def peak(documents):
        paths = write(tmp_path, FORMATS[file_format]([[("a" * 500, "b" * 500)] * 40] * documents))
        gc.collect()  # so that the argument parser's garbage goes at the same point in both runs
        tracemalloc.start()
        try:
            printed = cpl("corpus", paths.pop("data"), **paths, src_lang="en", tgt_lang="de", stats=True)
            assert f'"complete": {40 * documents},' in printed.out
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    read_documents(
        write(tmp_path, FORMATS[file_format]([[("a", "b")]]))
    )  # imports would be slow to trace, and hide growth
    small = peak(50)
    assert peak(300) < small + 500_000  # for 10 MB more text


def test_excel_and_parquet_bombs_are_refused(tmp_path, monkeypatch):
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
    monkeypatch.setattr("cplcore.corpus.excel._MAX_ROWS", 1000)
    path = write_workbook(tmp_path / "b.xlsx", A=[["src"], ["a"]])
    with_edited_sheet(path, lambda xml: xml.replace(b'<row r="2"', b'<row r="99999999999"'))
    assert "over the limit of 1,000 rows" in cpl.fails("corpus", path)
