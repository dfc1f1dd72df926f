"""Columns are found by their names, checked by their values, and never guessed. The texts are model-written."""

import pandas as pd
import pytest

from cplcore import read_corpus
from cplcore.runtime.errors import UserError
from tests.corpus.corpus_files import CASES, SAVE

SOURCES = ["The door is red.", "We left early.", "It rained."]
TARGETS = ["Pintunya merah.", "Kami pergi lebih awal.", "Hujan turun."]
PAIRS, NUMBERS = list(zip(SOURCES, TARGETS, strict=True)), [1, 2, 3]


@pytest.fixture(params=["csv", "tsv", "jsonl", "xlsx"])
def read_frame(request, tmp_path):
    def pairs(columns, /, **options):
        SAVE[request.param](pd.DataFrame(columns), path := tmp_path / f"rows.{request.param}")
        return [(sentence.src, sentence.ref) for sentence in read_corpus(path, **options)]

    return pairs


@pytest.mark.parametrize("ids", [NUMBERS, ["doc1-1", "doc1-2", "doc2-1"]])
def test_a_row_number_is_not_indonesian(read_frame, ids):
    flores = {"id": ids, "sentence_eng_Latn": SOURCES, "sentence_ind_Latn": TARGETS}
    assert read_frame(flores, src_lang="en", tgt_lang="id") == PAIRS
    assert read_frame(flores, src_lang="id", tgt_lang="en") == [pair[::-1] for pair in PAIRS]
    assert read_frame({"id": ids, "en": SOURCES}, src_lang="en", tgt_lang="id") == [(text, None) for text in SOURCES]
    assert read_frame({"en": SOURCES, "id": TARGETS}, src_lang="en", tgt_lang="id") == PAIRS


@pytest.mark.parametrize("name", ["Nr", "ts", "No."])
def test_numbers_are_not_the_other_language(read_frame, name):
    assert read_frame({name: NUMBERS, "en": SOURCES}, src_lang="en") == [(text, None) for text in SOURCES]


@pytest.mark.parametrize(
    ("columns", "named_columns"),
    [
        ({"source": "news", "sentence": SOURCES, "translation": TARGETS}, "sentence,translation"),
        ({"source": ["Le Monde", "wiki", "https://a.example/"], "text": SOURCES, "target": TARGETS}, "text,target"),
        ({"source": ["news", "news", "wiki"], "body": SOURCES, "translation": TARGETS}, "body,translation"),
        ({"source": SOURCES, "target": "id", "result": TARGETS}, "source,result"),
        ({"ref": NUMBERS, "source": SOURCES, "result": TARGETS}, "source,result"),
    ],
)
def test_labels_are_not_taken_for_a_text(read_frame, columns, named_columns):
    with pytest.raises(UserError, match=r"rows.*: '\w+' holds .* --columns"):
        read_frame(columns)
    assert read_frame(columns, columns=named_columns) == PAIRS


@pytest.mark.parametrize(
    "columns",
    [
        {"source": ["door", "rain", "7"], "target": ["pintu", "hujan", "7"], "note": SOURCES, "segment": NUMBERS},
        {"source": SOURCES[:1] * 3, "target": TARGETS, "text": SOURCES},
    ],
)
def test_a_glossary_and_a_repeated_sentence_are_texts(read_frame, columns):
    assert read_frame(columns) == list(zip(columns["source"], columns["target"], strict=True))


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("t.csv", "Source (EN),Target (DE)\na,A\n", {}),
        ("t.csv", "sentence_de;english_sentence\nA;a\n", {}),
        ("t.csv", "sent_id,source_sentence,target_sentence\n1,a,A\n", {}),
        ("t.txt", "de;en\nA;a\n", {}),
        ("t.txt", "src,ref\na,A\n", {}),
        ("t.csv", "src,ref\na,A\n\ufeffsrc,ref\n", {}),
        ("t.csv", "Made on Monday, by us\nleft,right\nA,a\n", {"columns": "right,left"}),
        ("t.csv", "Texts,,,Review\nen,de,by,mark\na,A,Ada,1\n", {}),
        ("t.csv", "7,A,a\n", {"columns": "3,2"}),
        ("t.txt", "a\tA\n", {"columns": "1,2"}),
        ("n.en-de.tsv", "input\toutput\na\tA\n", {"columns": "input,output"}),
        ("j.jsonl", '{"x": "a", "y": "A", "src": "web"}', {"columns": "x,y"}),
        ("j.jsonl", '{"source": "A", "target": "a", "src_lang": "de", "tgt_lang": "en"}', {"columns": "target,source"}),
        ("j.jsonl", '{"en": "a", "de": "A", "source_language": "fr"}', {}),
        ("j.jsonl", '{"src": "a", "references": ["A", "B"]}', {}),
        ("j.jsonl", '{"src": "a", "tgt_text": {"refB": "B", "refA": "A"}}', {}),
        ("t.csv", "lp,source,target\nde-en,B,b\nen-de_DE,a,A\nen-cs,c,C\n", {}),
        ("t.csv", "lp,source,target\nen-pt_PT,b,B\nen-pt_BR,a,A\n", {"tgt_lang": "pt-BR"}),
        ("plain.gz", "src\tref\na\tA\n", {}),
    ],
)
def test_the_source_and_the_reference_are_found_in_many_layouts(print_corpus, name, text, options):
    assert print_corpus(name, text, **options)[0] == [("a", "A")]


@pytest.mark.parametrize(
    ("name", "text", "options", "cause"),
    [
        ("t.csv", "left,right\nHello,Hallo\nSource,Target\nBye,Ade\n", {}, "found 'left', 'right'; name the columns"),
        ("t.csv", ",left,right\n0,Source,Quelle\n1,Bye,Ade\n", {}, "--columns"),
        ("t.tsv", "left\tright\nEnglish, please\tEnglisch, bitte\nBye\tAde\n", {}, "--columns"),
        ("t.txt", "en\tde\na\tA\n", {"src_lang": None, "tgt_lang": None}, "direction is ambiguous"),
        ("t.csv", "Hello,Hallo\nSource,Quelle\n", {}, "--columns 1,2"),
        ("t.csv", "source,source_text,target\nweb,a,A\n", {}, "both 'source' and 'source_text' fit; name the columns"),
        ("t.csv", "source,translation,reference\na,B,A\n", {}, "both 'translation' and 'reference'"),
        ("t.csv", "ref,source,target\n7,a,A\n", {}, "both 'ref' and 'target'"),
        ("t.csv", "source,en,target\nweb,a,A\n", {}, "both 'source' and 'en'"),
        ("t.csv", "src,refs\na,['A']\n", {}, "a list that was saved as text"),
        ("t.csv", "src,ref\na,A\n", {"columns": "src,y"}, "--columns names src,y, but found 'src', 'ref'"),
        ("t.csv", "src,ref\na,A\n", {"columns": "src,src"}, "different columns"),
        ("n.en-de.tsv", "sentence1\tsentence2\na\tA\n", {}, "may be a header"),
        ("n.en-de.tsv", "col_a\tcol_b\na\tA\n", {}, "may be a header"),
        ("n.en-de.tsv", "0\t1\na\tA\n", {}, "may be a header"),
        (
            "two-directions.jsonl",
            None,
            {"src_lang": "de", "tgt_lang": "en"},
            "nothing from de to en; its rows are 1 en-de",
        ),
        ("ampersand.en.sgm", None, {"ref": CASES / "two-refs.hyp"}, "two-refs.hyp is plain text"),
        ("memory.tmx", None, {"columns": "1,2"}, "has no columns"),
        ("film.srt", None, {}, "is subtitles"),
    ],
)
def test_unclear_columns_or_options_are_refused(print_corpus, name, text, options, cause):
    assert cause in print_corpus(name, text, fails=True, **options)


def test_what_is_not_read_is_named(print_corpus):
    assert (
        "2 of the columns or keys are not read: 'ref2', 'note'"
        in print_corpus("t.csv", "src,ref,ref2,note\na,A,B,x\n")[1]
    )
    assert "give --columns, such as 1,2" in print_corpus("t.txt", "a\tA\nb\tB\n")[1]
    document = '<doc id="{0}"><src lang="{0}"><seg>a</seg></src><ref lang="de"><seg>A</seg></ref></doc>'.format
    assert (
        "skipped 1 segments in other"
        in print_corpus("w.xml", f"<dataset>{document('en')}{document('fr')}</dataset>")[1]
    )
