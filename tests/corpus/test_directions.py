"""Segments with their directions, several corpora at once, and the split of such a mix."""

import json
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cplcore import read_corpus
from cplcore.corpus.split import split_corpora
from cplcore.settings import CorpusFiles
from tests.support.commands import read_jsonl, shared, write_jsonl


def text(language, doc, index):
    return f"{language} {doc}.{index}"


def rows_of(src_lang, tgt_lang, docs, length=2):
    languages = {"src_lang": src_lang, "tgt_lang": tgt_lang}
    return [
        {"doc": f"{src_lang}{tgt_lang}{doc}", "src": text(src_lang, doc, n), "ref": text(tgt_lang, doc, n)} | languages
        for doc in docs
        for n in range(length)
    ]


@pytest.fixture
def parallel_files(tmp_path, monkeypatch):
    """Write six documents of two sentences, in c.en, c.de and c.fr."""
    monkeypatch.chdir(tmp_path)
    for language in ("en", "de", "fr"):
        documents = ("".join(text(language, doc, n) + "\n" for n in range(2)) for doc in range(6))
        (tmp_path / f"c.{language}").write_text("\n".join(documents))


def printed(cpl, *words, **options):
    rows = [json.loads(line) for line in cpl("corpus", *words, **options).out.splitlines()]
    assert all(row["src"][:2] == row.get("src_lang", "en")[:2] for row in rows)
    assert all(row["ref"][:2] == row.get("tgt_lang", "de")[:2] for row in rows)
    return rows


def directions(rows):
    return Counter(f"{row.get('src_lang')}-{row.get('tgt_lang')}" for row in rows)


def test_a_direction_comes_from_a_row_its_columns_or_its_file(cpl, parallel_files, tmp_path):
    by_row = write_jsonl(tmp_path / "rows.jsonl", rows_of("en", "de", [0]) + rows_of("fr", "en", [1]))
    (table := tmp_path / "t.csv").write_text("doc,de,en,fr\nd,de 1,en 1,fr 1\n")
    assert directions(printed(cpl, by_row)) == {"en-de": 2, "fr-en": 2}
    assert directions(printed(cpl, by_row, tgt_lang="en")) == {"fr-en": 2}
    assert directions(printed(cpl, table, directions="en-de,fr-de")) == {"en-de": 1, "fr-de": 1}
    by_name = printed(cpl, "c.en", ref=["c.de", "c.fr"])
    assert directions(by_name) == {"en-de": 12, "en-fr": 12} and len({row["doc"] for row in by_name}) == 12
    assert printed(cpl, "c.en", "c.en", "--ref", "c.de", "--ref", "c.fr") == by_name


def test_one_corpus_is_printed_without_its_languages(cpl, parallel_files):
    rows = printed(cpl, "--ref", "c.de", "c.en")
    assert rows[0] == {"doc": "1", "src": "en 0.0", "ref": "de 0.0"} and len(rows) == 12


def test_a_reverse_is_a_document_of_its_own_and_is_added_once(cpl, parallel_files, tmp_path):
    rows = printed(cpl, "c.en", ref="c.de", both_directions=True)
    assert [row["src"] for row in rows[:5]] == ["en 0.0", "en 0.1", "de 0.0", "de 0.1", "en 1.0"]
    again = read_corpus(write_jsonl(tmp_path / "both.jsonl", rows), both_directions=True)
    assert [sentence.src for sentence in again] == [row["src"] for row in rows]
    assert [segment.src for segment in again[3].preceding()] == ["de 0.0"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("c.en --ref c.de c.fr --tgt-lang de", "c.fr is not in de"),
        ("c.en c.en c.en --ref c.de c.fr", "--ref needs 3 or 1, not 2"),
        ("c.en --ref c.de --directions en_de", "'en_de' is not two languages"),
        ("c.en --ref c.de --directions en-de --src-lang en", "not both"),
        ("a --ref b --directions en-de,de-en", "the same texts of a two directions"),
        ("rows.jsonl --directions en-de,de-en", "name their own directions"),
        ("en-de.jsonl en-fr.jsonl --src-lang en --tgt-lang de", "en-fr.jsonl is not in de"),
        ("a --ref b --both-directions", "needs to know both languages"),
        ("c.en --ref c.de c.fr --out o --sft-sentences 4 --preference-docs 2 --test-docs 3", "gets 2 of 3 documents"),
    ],
)
def test_a_mix_is_never_mislabelled(cpl, parallel_files, tmp_path, words, cause):
    for name in "ab":
        (tmp_path / name).write_text("text\n")
    write_jsonl(tmp_path / "rows.jsonl", rows_of("en", "de", [0]) + rows_of("de", "en", [1]))
    for name in ("en-de.jsonl", "en-fr.jsonl"):
        write_jsonl(tmp_path / name, [{"src": "a", "ref": "b"}])
    assert cause in cpl.fails("corpus", *words.split())


@given(seed=st.integers(0, 999), files=st.integers(1, 3), both=st.booleans())
def test_a_document_is_in_one_split_in_all_its_directions(tmp_path_factory, seed, files, both):
    order, folder = random.Random(seed), tmp_path_factory.mktemp("split")
    pairs = [("en", "de"), ("de", "en"), ("en", "fr")]
    parts = [[rows_of(*pair, [doc], 3) for doc in order.sample(range(12), 12)] for pair in pairs]
    corpora = []
    for number in range(files):
        documents = [document for part in parts[number::files] for document in part]
        order.shuffle(documents)
        path = write_jsonl(folder / f"{number}.jsonl", [row for document in documents for row in document])
        corpora.append(CorpusFiles(data=path, both_directions=both))
    splits = split_corpora(corpora, {"sft": 5, "preference": 1, "test": 1})

    documents_by_split = [{row.src.split()[1].split(".")[0] for row in rows} for rows in splits.values()]
    assert sum(map(len, documents_by_split)) == len(set.union(*documents_by_split))
    for rows, size in zip(splits.values(), (6, 3, 3), strict=True):
        sizes = Counter(tuple(row.direction) for row in rows)
        assert sizes.keys() == {*pairs, *[("fr", "en")] * both}
        assert sizes["en", "fr"] == size and size <= sizes["en", "de"] <= size * (1 + both)


def test_a_chat_keeps_its_turns_their_directions_and_their_columns(cpl, tmp_path):
    data = shared("wmt24-chat/valid.en-de.csv")
    cpl("corpus", data, out=tmp_path, sft_sentences=300, preference_docs=5, test_docs=5)
    test = read_corpus(tmp_path / "test.jsonl")
    assert len({sentence.doc for sentence in test}) == 5
    whole = [sentence for sentence in read_corpus(data) if sentence.doc in {held_out.doc for held_out in test}]
    assert [(s.src, s.direction, s.fields["sender"]) for s in test] == [
        (s.src, s.direction, s.fields["sender"]) for s in whole
    ]
    assert directions(read_jsonl(tmp_path / "sft.jsonl")).keys() == {"en-de", "de-en"}


@pytest.mark.parametrize("second", [("de", "en"), ("en", "fr")])
def test_a_text_that_comes_again_under_its_id_is_not_its_own_context(second):
    rows = [row | {"doc": "d"} for row in rows_of("en", "de", [0], 3) + rows_of(*second, [0], 3)]
    assert [len(list(sentence.preceding())) for sentence in read_corpus(rows)] == [0, 1, 2, 0, 1, 2]


def test_a_split_takes_rows_that_begin_to_name_their_direction(cpl, tmp_path):
    data = write_jsonl(tmp_path / "c.jsonl", [{"doc": "a", "src": "x", "ref": "y"}, *rows_of("en", "de", [1, 2])])
    cpl("corpus", data, out=tmp_path / "split", sft_sentences=1, preference_docs=1, test_docs=1)
    assert [row["doc"] for row in read_jsonl(tmp_path / "split/test.jsonl")] == ["ende2"] * 2


def test_an_evaluation_is_not_scored_against_another_language(cpl, parallel_files):
    cpl("eval", hyp="c.de", data="c.en", ref="c.de", out="german")
    assert "into de, unlike" in cpl.fails("eval", hyp="german", data="c.en", ref="c.fr", out="compared")
