"""Sentences in their documents. A row that cannot be used keeps its position. The texts are model-written."""

import json

import pandas as pd
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from cplcore import read_corpus, score
from cplcore.corpus.corpus import Segment, place_in_documents
from tests.corpus.corpus_files import SAVE
from tests.support.commands import write_jsonl


def test_sentences_know_their_line_and_neighbours(tmp_path):
    (tmp_path / "a").write_text("\na\nb\nc\n\n\nd\n")
    a, b, c, d = read_corpus(tmp_path / "a")
    assert [(s.name, s.line) for s in (a, b, c, d)] == [("1#0", 2), ("1#1", 3), ("1#2", 4), ("2#0", 7)]
    assert [[row.src for row in rows] for rows in (a.following(), c.following(), c.preceding())] == [
        ["b", "c"],
        [],
        ["b", "a"],
    ]


@given(ids=st.lists(st.sampled_from(["a", "b", "a~2", "a~3"])))
def test_a_returning_document_id_names_no_sentence_twice(ids):
    sentences = place_in_documents(Segment(doc, doc, None) for doc in ids)
    assert len({sentence.name for sentence in sentences}) == len(ids)
    assert all(row.src == sentence.src for sentence in sentences for row in sentence.preceding())


SOURCES = [None, "It rains, it pours.", None, None, "We stay."]


@pytest.mark.parametrize("others", [{}, {"ref": "Ja.", "doc": "d", "lp": "en-de"}], ids=["alone", "with others"])
@pytest.mark.parametrize("file_format", SAVE)
def test_a_data_frames_empty_rows_keep_their_places(tmp_path, file_format, others):
    frame = pd.DataFrame([{"src": text} | others if text else {} for text in SOURCES])
    SAVE[file_format](frame, path := tmp_path / f"rows.{file_format}")
    corpus = read_corpus(path)
    assert [sentence.src for sentence in corpus] == list(frame.src.fillna(""))
    assert {(s.doc, s.tgt_lang) for s in corpus} == {("d", "de") if others else (None, None)}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "src,ref\na,A\n\nb,B\n,\n\n"),
        ("a.jsonl", '{"src": "a"}\n{}\n{"src": "b"}\n'),
        ("a.jsonl", '{"translation": {"en": "a"}}\n{"translation": null}\n{"translation": {"en": "b"}}\n'),
        ("a.csv", "lp,src\nde-en,c\n,\nen-de,a\n,\nen-de,b\n"),
    ],
)
def test_other_ways_to_write_an_empty_row(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert [sentence.src for sentence in read_corpus(tmp_path / name, src_lang="en")] == ["a", "", "b"]


def test_a_csv_file_of_one_column_is_quoted_as_any_other(tmp_path):
    SAVE["csv"](pd.DataFrame({"src": (texts := ["Two\nlines", "", "Then; one", "more"])}), tmp_path / "a.csv")
    assert [sentence.src for sentence in read_corpus(tmp_path / "a.csv")] == texts


def test_a_column_in_memory_keeps_its_empty_cells():
    assert [sentence.src for sentence in read_corpus(["a", None, float("nan"), "b"])] == ["a", "", "", "b"]


def test_translate_writes_an_empty_line_for_an_empty_row(cpl, tiny, tmp_path):
    data, out = write_jsonl(tmp_path / "a.jsonl", [{"src": text} for text in SOURCES]), tmp_path / "out"
    cpl("translate", model=tiny(), src_lang="en", tgt_lang="de", max_new_tokens=3, data=data, out=out)
    assert list(map(bool, out.read_text().splitlines())) == list(map(bool, SOURCES))


def chrf(cpl, folder, **files):
    cpl("eval", **files, metrics="chrf", out=folder / "out")
    return json.loads((folder / "out/scores.json").read_text())["systems"]["hyp"]["chrf"]["score"]


@pytest.mark.parametrize("outputs", ["Ja.\n\nNein.\n", "Ja.\nNein.\n"])
def test_outputs_need_no_line_for_an_empty_row(cpl, tmp_path, outputs):
    (tmp_path / "a.csv").write_text("src,ref\nYes.,Ja.\n,\nNo.,Nein.\n")
    (tmp_path / "hyp").write_text(outputs)
    assert chrf(cpl, tmp_path, data=tmp_path / "a.csv", hyp=tmp_path / "hyp") == 100


@pytest.mark.parametrize("file_format", SAVE)
def test_a_row_marked_bad_is_counted_and_is_neither_learnt_nor_context(cpl, tmp_path, file_format):
    rows = [{"document_id": "a", "is_bad_source": bad, "source": f"{bad}?", "target": "Ja"} for bad in (True, False)]
    SAVE[file_format](pd.DataFrame(rows), path := tmp_path / f"rows.{file_format}")
    (kept,) = read_corpus(path).complete_sentences()
    assert (kept.index, kept.src, list(kept.preceding())) == (1, "False?", [])
    assert "1 rows are a canary or marked is_bad_source" in cpl("corpus", path).err


@pytest.mark.parametrize("with_source", [True, False])
def test_the_canary_is_not_scored(cpl, tmp_path, with_source):
    texts = {"src": "It rained.", "ref": "Es regnete.", "other": "Es goss.", "hyp": "Es hat geregnet."}
    for name, text in texts.items():
        (tmp_path / name).write_text(f"CANARY GUID 0000\n{text}\n")
    files = {"ref": [tmp_path / "ref", tmp_path / "other"], "data": tmp_path / "src" if with_source else None}
    expected = sacrebleu.corpus_chrf([texts["hyp"]], [[texts["ref"]], [texts["other"]]]).score
    assert chrf(cpl, tmp_path, **files, hyp=tmp_path / "hyp") == pytest.approx(expected)


def test_the_canary_is_not_scored_by_a_metric_without_references():
    def length(sources, outputs, references):
        return list(map(len, outputs))

    length.needs_reference = False
    report = score(["CANARY", "Ja."], ["CANARY GUID 0000", "Yes."], metrics=length)
    assert [metric["score"] for metric in report.scores["systems"]["output"].values()] == [100 * len("Ja.")]
