import bz2
import gc
import gzip
import lzma
import os
import tracemalloc

import pytest

from cplcore.runtime import text
from cplcore.runtime.errors import UserError
from tests.corpus.corpus_files import FORMATS, read_documents, write


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", lambda: "ok\n" + "a" * 2**24 + "\n", "a.txt:2: the line is over the limit"),
        ("a.csv", lambda: 'src,ref\n"' + ("a" * 2**20 + "\n") * 17, "field larger than"),
        ("a.xml", lambda: "<a>" + "a" * 2**25, "an element is over the limit"),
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


@pytest.mark.parametrize("library", [gzip, *(pytest.param(one, marks=pytest.mark.slow) for one in (bz2, lzma))])
def test_a_bomb_is_refused_before_any_row(cpl, tmp_path, library):
    (tmp_path / "a.gz").write_bytes(library.compress(b"\n" * 2**20) * 2048)
    assert "more than the limit of 268,435,456 bytes" in cpl.fails("corpus", tmp_path / "a.gz")


def test_a_json_array_past_its_limit_is_refused(cpl, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_WHOLE_FILE", 10)
    (tmp_path / "a.json").write_text('[{"src": "a"}]')
    assert "use JSONL" in cpl.fails("corpus", tmp_path / "a.json")


def test_a_pipe_is_refused_rather_than_half_read(cpl, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "is a pipe" in cpl.fails("corpus", tmp_path / "pipe")


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted(FORMATS.keys() - {"json"}))
def test_memory_does_not_grow_with_the_corpus(cpl, tmp_path, kind):
    def peak(documents):
        paths = write(tmp_path, FORMATS[kind]([[("a" * 500, "b" * 500)] * 40] * documents))
        gc.collect()  # so that the argument parser's garbage goes at the same point in both runs
        tracemalloc.start()
        try:
            printed = cpl("corpus", paths.pop("data"), **paths, src_lang="en", tgt_lang="de", stats=True)
            assert f'"complete": {40 * documents},' in printed.out
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    read_documents(write(tmp_path, FORMATS[kind]([[("a", "b")]])))  # imports would be slow to trace, and hide growth
    small = peak(50)
    assert peak(300) < small + 500_000  # for 10 MB more text
