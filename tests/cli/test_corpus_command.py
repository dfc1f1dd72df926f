"""`cpl corpus`: printing a corpus, splitting it, and downloading it."""

import gzip
import json

import pytest

from cplcore.cli.download import fetch
from cplcore.runtime.errors import UserError
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.local_server import serving

SMALL = {"sft_sentences": 4, "preference_docs": 2, "test_docs": 1}
SPLITS = ("sft", "preference", "test")


def news_commentary(documents, length=3):
    return "\t\n".join("".join(f"Satz {d} {n}\tLine {d} {n}\n" for n in range(length)) for d in range(documents))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_printed_corpus_reads_back_the_same(cpl, tmp_path):
    (path := tmp_path / "nc.de-en.tsv").write_text("Eins\u2028zwei\tOne two\n\tAlone\n\t\nDrei\tThree\n")
    printed = cpl("corpus", path, src_lang="en", tgt_lang="de")
    rows = [("1", "One two", "Eins\u2028zwei"), ("1", "Alone", ""), ("2", "Three", "Drei")]
    assert [tuple(json.loads(line).values()) for line in printed.out.splitlines()] == rows
    assert "3 segments in 2 documents; 0 without a source, 1 without a reference" in printed.err
    (tmp_path / "again.jsonl").write_text(printed.out)
    assert cpl("corpus", tmp_path / "again.jsonl").out == printed.out
    counts = json.loads(cpl("corpus", path, src_lang="de", stats=True).out)
    assert counts.items() >= {"empty_sources": 1, "complete": 2, "longest_document": 2, "source_words": 3}.items()


def test_the_papers_split_takes_whole_documents_in_order(cpl, tmp_path):
    (path := tmp_path / "nc.de-en.tsv").write_text(news_commentary(1000, length=30))
    assert "leak" not in cpl("corpus", path, src_lang="en", tgt_lang="de", out=tmp_path / "out").err
    splits = [read_jsonl(tmp_path / f"out/{name}.jsonl") for name in SPLITS]
    assert list(map(len, splits)) == [20_010, 150 * 30, 150 * 30]
    assert [row["src"] for rows in splits for row in rows] == [f"Line {d} {n}" for d in range(967) for n in range(30)]


def test_a_test_sentence_leaves_the_training_split_and_is_counted(cpl, tmp_path):
    (path := tmp_path / "nc.de-en.tsv").write_text(news_commentary(5).replace("Line 4 1", "LINE  0 2"))
    printed = cpl("corpus", path, src_lang="en", out=tmp_path / "out", **SMALL)
    assert "sft: 1 sentences are held out too" in printed.err
    leaks = json.loads((tmp_path / "out/run.json").read_text())["leaks"]
    assert leaks == {"preference in sft": 0, "test in sft": 0, "test in preference": 0}


def test_a_split_that_cannot_be_made_writes_nothing(cpl, tmp_path):
    rows = [{"doc": str(n), "src": f"a{n}", "ref": f"b{n}"} for n in range(7)]
    path = write_jsonl(tmp_path / "test.jsonl", rows)
    assert "sft split gets 7 of 20,000 sentences" in cpl.fails(
        "corpus", path, sft_sentences=20_000, out=tmp_path / "out"
    )
    assert "would overwrite" in cpl.fails("corpus", path, out=tmp_path, **SMALL)
    assert list(tmp_path.iterdir()) == [path] and read_jsonl(path) == rows


def test_a_corpus_without_documents_is_split_by_sentence_and_has_no_context(cpl, tiny, tmp_path):
    path = write_jsonl(tmp_path / "c.jsonl", [{"src": f"a{n}", "ref": f"b{n}"} for n in range(9)])
    assert "has no documents" in cpl("corpus", path, out=tmp_path / "out", **SMALL).err
    assert [len(read_jsonl(tmp_path / f"out/{name}.jsonl")) for name in SPLITS] == [4, 2, 1]
    options = {"model": tiny(), "src_lang": "en", "tgt_lang": "de", "condition": "ctx", "out": tmp_path / "hyp"}
    assert "has no documents" in cpl.fails("translate", data=tmp_path / "out/test.jsonl", **options)


def test_a_recipe_downloads_its_corpus_once_with_progress(cpl, tmp_path):
    body = gzip.compress(news_commentary(5).encode())
    with serving(lambda _: (200, {}, body)) as (address, requests):
        url = f"{address}/v18/nc.de-en.tsv.gz?download=1"
        stage = {"command": "corpus", "data": url, "src_lang": "en", "tgt_lang": "de", **SMALL}
        recipe = tmp_path / "recipe.toml"
        recipe.write_text("[stages.split]\n" + "".join(f"{key} = {value!r}\n" for key, value in stage.items()))
        assert "nc.de-en.tsv.gz: 100%" in cpl("run", recipe, out=tmp_path / "run").err
        assert len(cpl("corpus", url, src_lang="en").out.splitlines()) == 15
    assert requests == ["/v18/nc.de-en.tsv.gz?download=1"]
    first = {"doc": "5", "src": "Line 4 0", "ref": "Satz 4 0", "src_lang": "en", "tgt_lang": "de"}
    assert read_jsonl(tmp_path / "run/split/test.jsonl")[0] == first


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ((404, {}, b""), "404"),
        ((200, {"Content-Length": 100}, b"half"), "after 4 of 100 bytes"),
        ((200, {}, b"<!DOCTYPE html><p>Log in"), "a web page"),
    ],
)
def test_a_failed_download_is_not_kept(cache, failure, cause):
    answers = [failure, (200, {}, b"whole")]
    with serving(lambda _: answers.pop(0)) as (address, _):
        url = f"{address}/..%2F..%2Fc.txt"
        with pytest.raises(UserError, match=cause):
            fetch(url)
        assert fetch(url).read_bytes() == b"whole" and fetch(url).resolve().parents[1] == cache / "cpl/downloads"
