"""Parquet, and other files whose rows are read as JSON objects."""

import datetime
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cplcore.corpus.formats import read_json_rows
from cplcore.preference.pairs import read_pairs
from cplcore.runtime.errors import UserError
from cplcore.settings import CorpusFiles
from tests.corpus.corpus_files import (
    CASES,
    DOCUMENTS,
    ROWS,
    read_documents,
    write_parquet,
)
from tests.support.commands import ROOT, write_jsonl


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
    code = (  # in a new process, since pyarrow looks for pandas only once
        "import sys; sys.path.insert(0, sys.argv[2]); from cplcore import read_corpus\n"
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
    pairs = read_pairs(write_parquet(tmp_path / "p.parquet", rows), None, CorpusFiles())
    assert len(pairs) == len(ROWS) and pairs == read_pairs(write_jsonl(tmp_path / "p.jsonl", rows), None, CorpusFiles())


def test_a_table_is_refused_by_name_where_json_is_expected(tmp_path):
    with pytest.raises(UserError, match="is a CSV table, where JSON or Parquet"):
        list(read_json_rows(CASES / "header-in-data.csv"))
    assert [row for _, row in read_json_rows(write_jsonl(tmp_path / "rows.csv", [{"a": 1}]))] == [{"a": 1}]
