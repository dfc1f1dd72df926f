"""In every format, a file is read as what it is, however it was saved, or is refused by name."""

import bz2
import gzip
import json
import lzma
import os
import random
import sys
from pathlib import Path

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cplcore import read_corpus
from cplcore.corpus.formats import read_plain_lines
from cplcore.runtime.errors import UserError
from tests.corpus.corpus_files import (
    CASES,
    DOCUMENTS,
    FORMATS,
    GATE,
    WINTER,
    read_documents,
    write,
    write_parquet,
    write_workbook,
)
from tests.support.commands import shared


def _zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


SAVED_AS = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "no last newline": lambda text: text[:-1].encode(),
    "empty rows at both ends": lambda text: f"\n{text}\n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode("utf-16"), preset=0),
    "zstd": _zstd,
    "bzip2": lambda text: bz2.compress(text.encode()),
}
WITHOUT_TABS = ("news commentary", "raw tsv")
WITH_LINE_BREAKS = ("jsonl", "json", "csv", "semicolons", "wmt", "iwslt", "sgml")


@pytest.mark.parametrize("file_format", FORMATS)
def test_every_way_to_save_a_file_gives_the_same_corpus(tmp_path, file_format):
    for way, encode in SAVED_AS.items():
        assert read_documents(write(tmp_path, FORMATS[file_format](DOCUMENTS), encode)) == DOCUMENTS, way


@pytest.mark.parametrize(
    ("formats", "controls"),
    [
        (WITHOUT_TABS, ""),
        (WITH_LINE_BREAKS, "\t\n"),
        (sorted(FORMATS.keys() - {*WITHOUT_TABS, *WITH_LINE_BREAKS}), "\t"),
    ],
    ids=["no tabs", "tabs and line breaks", "tabs"],
)
@given(data=st.data())
def test_any_text_comes_back_in_its_row(tmp_path, formats, controls, data):
    pieces = [*"aß中\"',;|<>&#\\{ \u2028\x85", '""', "&amp;", *controls]
    text = st.lists(st.sampled_from(pieces), max_size=6).map("".join).map(str.strip)
    documents = st.lists(st.lists(st.tuples(text, text).filter(any), min_size=1, max_size=3), max_size=3)
    # The first document's quote marks show whether a TSV file is quoted.
    expected = [*DOCUMENTS, *data.draw(documents)]
    for name in formats:
        assert read_documents(write(tmp_path, FORMATS[name](expected))) == expected, name


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_damaged_file_is_read_or_refused_in_one_line(tmp_path, file_format):
    rng, paths = random.Random(file_format), write(tmp_path, FORMATS[file_format](DOCUMENTS))
    for insert in [b"", b"\n", b'"', b"\t", b"\r", b"\0", b"\xff", b"<d>\n", b"[", b"</doc>"] * 5:
        path = rng.choice(sorted(paths.values()))
        content = path.read_bytes()
        start, removed = rng.randint(0, len(content)), rng.choice([0, rng.randint(1, 30)])
        path.write_bytes(content[:start] + insert + content[start + removed :])
        try:
            assert all(isinstance(src, str) for document in read_documents(paths) for src, _ in document)
        except UserError as error:
            assert str(tmp_path) in str(error) and "\n" not in str(error)
        path.write_bytes(content)


def _pair(src, ref, docs=None):
    return {"data": src, "ref": ref} | ({"docs": docs} if docs else {})


_MARKED = "marked-docs/{}/concatenated_en2de_{}_{}.txt".format
_WMT22, _IWSLT = "wmt22/generaltest2022.en-de.", "iwslt17/IWSLT17.TED.tst2015.en-de."
# files, target language, then segments, documents and complete segments
REAL = [
    *(
        (
            _pair("ntrex/newstest2019-src.eng.txt", f"ntrex/newstest2019-ref.{code}.txt", "ntrex/DOCUMENT_IDS.tsv"),
            code,
            1997,
            123,
            1997,
        )
        for code in ("deu", "fra", "ita", "nld", "rus", "spa", "zho-CN")
    ),
    (_pair(_WMT22 + "src.en", _WMT22 + "ref.A.de", "wmt22/en-de.docs"), "de", 2037, 181, 2037),
    (_pair("wmt24/en-de.txt", "wmt24/en-de.refA.txt", "wmt24/en-de.docs"), "de", 998, 171, 997),
    (_pair("wmt24/en-de.txt", "wmt24/Occiglot.txt"), "de", 998, 0, 997 - 86),
    ({"data": "wmt24/en-de.txt"}, "de", 998, 0, 0),
    ({"data": "wmt-xml/sample-src-ref.xml"}, "Hausa", 1005, 73, 1000),
    (_pair(_IWSLT + "en.xml", _IWSLT + "de.xml"), "de", 1080, 12, 1080),
    # News has 5,168 pairs in all, and Europarl 8,721.
    (_pair(_MARKED("news", "dev", "en"), _MARKED("news", "dev", "de")), "de", 2169, 81, 2169),
    (_pair(_MARKED("news", "test", "en"), _MARKED("news", "test", "de")), "de", 2999, 155, 2999),
    (_pair(_MARKED("europarl", "dev", "en"), _MARKED("europarl", "dev", "de")), "de", 3587, 240, 3587),
    (_pair(_MARKED("europarl", "test", "en"), _MARKED("europarl", "test", "de")), "de", 5134, 360, 5134),
    (_pair("bhojpuri/eng--bho.training.eng", "bhojpuri/eng--bho.training.bho"), "bho", 28999, 0, 28999),
    (_pair("bhojpuri/eng--bho.development.eng", "bhojpuri/eng--bho.development.bho"), "bho_Deva", 500, 0, 500),
    (_pair("blonde/sys2.txt", "blonde/ref.txt"), "en", 30, 0, 30),
    ({"data": "alma/valid.de-en.json"}, "de", 1002, 0, 1002),
]


@pytest.mark.parametrize(("files", "language", "segments", "documents", "complete"), REAL)
def test_public_corpora_have_their_known_counts(files, language, segments, documents, complete):
    paths = {option: shared(name) for option, name in files.items()}
    sentences = read_corpus(**paths, src_lang="zho" if language == "en" else "eng", tgt_lang=language)
    assert (len(sentences), len({s.doc for s in sentences} - {None})) == (segments, documents)
    assert sum(sentence.document[sentence.index].is_complete for sentence in sentences) == complete


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.txt": "a\tb\nc, d\te\n"}, [(None, "a\tb", None), (None, "c, d\te", None)]),
        ({"a.txt": "source, target\nx, y\n"}, [(None, "source, target", None), (None, "x, y", None)]),
        ({"a.txt": "[Applause]\n{x}\n"}, [(None, "[Applause]", None), (None, "{x}", None)]),
        ({"a": "a\n\nc\n", "b": "A\nB\n\n"}, [(None, "a", "A"), (None, "", "B"), (None, "c", "")]),
        ({"a": "a\n", "b": "A\n\n\n"}, [(None, "a", "A")]),
        ({"a": "<d>\na\n\nb\n"}, [("1", "a", None), ("1", "b", None)]),
        ({"a": "a\n\n", "b": "A\n\n", "ids": "x\nx\n"}, [("x", "a", "A"), ("x", "", "")]),
        ({"n.de-en.tsv": "A\ta\n\tb\nC\n\nD\td\n"}, [("1", "a", "A"), ("1", "b", ""), ("1", "", "C"), ("2", "d", "D")]),
        ({"n.en-de.tsv": '"a\t"A\nb"\tB\n'}, [(None, '"a', '"A'), (None, 'b"', "B")]),
        ({"n.de-en.tsv": "en\tde\na\tA\n"}, [(None, "a", "A")]),
        ({"t.csv": "English;;\n;;\nNo;EN;de-DE\n;;\n1;a;A\n"}, [(None, "", ""), (None, "a", "A")]),
        ({"t.csv": "sep=,\nsource,en,de\nweb,a,A\n"}, [(None, "a", "A")]),
        ({"t.tsv": 'src\tref\n"a"\t"A"\n'}, [(None, '"a"', '"A"')]),
        ({"t.tsv": 'src\tref\n"a, b"\tA\n'}, [(None, "a, b", "A")]),
        ({"t.tsv": 'src\tref\n"a\nb"\tA\n'}, [(None, "a\nb", "A")]),
        ({"a.txt": "1\n2\n3\n4\nen\tde\n"}, [(None, line, None) for line in [*"1234", "en\tde"]]),
        ({"j.jsonl": '{"src": "", "ref": ""}\n{"src": "a", "ref": "A"}'}, [(None, "", ""), (None, "a", "A")]),
        ({"t.csv": "src\na\n"}, [(None, "a", None)]),
        ({"j.json": '{"doc": 0, "src": 12, "ref": NaN}\n'}, [("0", "12", None)]),
        ({"rows": '{"translation": {"eng_Latn": "a", "deu_Latn": "A"}}'}, [(None, "a", "A")]),
    ],
    ids=str,
)
def test_files_that_could_be_misread_give_the_right_rows(read, files, expected):
    assert read(files) == expected


_TWO_TARGETS = (
    '<dataset><doc id="x"><src lang="en"><seg id="1">a</seg><seg id="2">b</seg></src>'
    '<ref lang="de" translator="B"><seg id="1">no</seg></ref><ref lang="de" translator="A"><seg id="2">B</seg></ref>'
    '<ref lang="cs"><seg id="1">c</seg></ref><hyp lang="de"><seg id="1">no</seg></hyp></doc></dataset>'
)
_ONE_SIDE = '<mteval><srcset srclang="{}"><doc docid="{}"><seg id="{}">a</seg></doc></srcset></mteval>'.format


def test_wmt_references_are_chosen_by_language_and_aligned_by_id(read):
    assert read({"w.xml": _TWO_TARGETS}) == [("x", "a", None), ("x", "b", "B")]


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ({"c.de": "A\n", "c.en": "a\n"}, {}, "c.de is in de and .*c.en in en, but the direction is en to de"),
        ({"a": "1\n2\n3\n", "b": "1\n2\n"}, {}, "a has 3 lines, but .*b has 2"),
        ({"a": "1\n", "b": "1\n", "ids": "x\nx\n"}, {}, "a has 1 lines, but .*ids has 2"),
        ({"a": "1\n2\n", "b": "1\n2\n", "ids": "x\n\n"}, {}, "ids:2: no document id"),
        ({"a": "<d>\n1\n<d>\n2\n", "b": "<d>\n1\n2\n<d>\n"}, {}, "a:3: a document begins here in only one"),
        ({"a": "ok\n" * 9000 + "caf\udce9\n"}, {}, "a:9001: not UTF-8"),
        ({"a.xml": "<a>\n" * 99 + "caf\udce9\n"}, {}, "a.xml:100: not UTF-8"),
        ({"a": "one\rtwo\r"}, {}, "CR alone"),
        ({"a.xlsx": "PK\x03\x04"}, {}, "incomplete workbook"),
        ({"a.gz": os.fsdecode(gzip.compress(b"text\n" * 99)[:-9])}, {}, "incomplete compressed file"),
        ({"a": "\n\n"}, {}, "empty"),
        ({"a": "x"}, {"src_lang": "Englsh"}, "unknown language 'Englsh'"),
        ({"n.de-en.tsv": "A\ta\n"}, {"src_lang": None, "tgt_lang": None}, "direction is ambiguous"),
        ({"n.de-fr.tsv": "A\ta\n"}, {}, "columns are de and fr, not en and de"),
        ({"n.de-en.tsv": "A\ta\nB\tb\tc\n"}, {}, "tsv:2: more than two columns"),
        ({"n.de-en.tsv": 'A\t"a ""b"""\n'}, {}, "cells look quoted"),
        ({"n.tsv": "A\ta\n"}, {}, "name the columns with --columns"),
        ({"t.csv": "de,en\nA,a\n"}, {"src_lang": None, "tgt_lang": None}, "direction is ambiguous"),
        ({"t.csv": "id,en,Indonesian\nB,a,A\n"}, {"tgt_lang": "id"}, "both 'id' and 'Indonesian'"),
        ({"t.csv": "src,ref\na,A\nb, c,B\n"}, {}, "csv:3: 3 cells, but the header has 2"),
        ({"t.csv": 'src,ref\n"a,A\nb,B\n'}, {}, "csv:2: broken quoting"),
        ({"t.csv": "doc,src,ref\nx,a,A\n,b,B\n"}, {}, "csv:3: this row has no document id"),
        ({"j.jsonl": '{"src": "a"}\n{"src": ["a"]}\n'}, {}, "jsonl:2: 'src' must be text"),
        ({"j.jsonl": '{"src": "\\ud800"}\n'}, {}, "jsonl:1: not valid JSON"),
        ({"j.jsonl": '{"src": "a"}\n', "b": "A\n"}, {}, "--ref goes with a plain source file"),
        ({"w.xml": _TWO_TARGETS}, {"tgt_lang": "fr"}, "nothing from en to fr"),
        ({"a.xml": _ONE_SIDE("en", 1, 1), "b.xml": _ONE_SIDE("de", 2, 1)}, {}, "document '1' where .* has '2'"),
        ({"a.xml": _ONE_SIDE("en", 1, 1), "b.xml": _ONE_SIDE("de", 1, 2)}, {}, "id '1' is unpaired"),
        ({"a.xml": _ONE_SIDE("german", 1, 1)}, {}, "is in german, but --src-lang is en"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_its_cause(read, files, options, cause):
    with pytest.raises(UserError, match=cause):
        read(files, **options)


WESTERN = [[("“Café”, 5 €", "„Café“, 5 €")], [("Greetings", "Grüße")]]


@pytest.mark.parametrize("file_format", sorted(FORMATS.keys() - {"json", "jsonl"}))
def test_the_error_names_the_option_that_reads_the_file(tmp_path, file_format):
    paths = write(tmp_path, FORMATS[file_format](WESTERN), lambda text: text.encode("cp1252"))
    with pytest.raises(UserError, match=r":\d+: not UTF-8 .* --encoding cp1252"):
        read_documents(paths)
    assert read_documents(paths, encoding="cp1252") == WESTERN


@pytest.mark.parametrize(("file_format", "saved_as"), [("jsonl", "utf-8"), ("csv", "utf-8-sig"), ("csv", "utf-16")])
def test_a_file_that_states_its_encoding_keeps_it(tmp_path, file_format, saved_as):
    paths = write(tmp_path, FORMATS[file_format](WESTERN), lambda text: text.encode(saved_as))
    assert read_documents(paths, encoding="cp1252") == WESTERN


@pytest.mark.parametrize("encoding", ["ansi-ish", "base64"])
def test_an_unknown_encoding_is_refused(cpl, tmp_path, encoding):
    assert "--encoding" in cpl.fails("corpus", tmp_path / "a.csv", encoding=encoding)


@pytest.mark.parametrize("with_source", [True, False])
def test_outputs_stay_unicode_beside_such_references(cpl, tmp_path, with_source):
    for name, encoding in {"src": "cp1252", "ref": "cp1252", "hyp": "utf-8"}.items():
        (tmp_path / name).write_text("Schöne Grüße\n\nBis später\n", encoding)
    files = {"ref": tmp_path / "ref", "hyp": tmp_path / "hyp", "data": tmp_path / "src" if with_source else None}
    cpl("eval", **files, encoding="cp1252", metrics="chrf", out=tmp_path / "out")
    assert json.loads((tmp_path / "out/scores.json").read_text())["systems"]["hyp"]["chrf"]["score"] == 100


@pytest.mark.parametrize(
    ("name", "expected", "logged"),
    [
        (
            "header-in-data.csv",
            [("Hello", "Hallo"), ("Good night", "Gute Nacht"), ("Source", "Quelle"), ("Bye", "Tschüss")],
            "4 segments",
        ),
        ("header.en-de.tsv", [("Hello", "Hallo")], "1 segments"),
        ("corpus-src-sent.jsonl", [GATE, WINTER], "2 segments in 1 documents"),
        ("memory.tmx", [GATE, WINTER], "2 segments"),
        ("two-directions.jsonl", [GATE], "skipped 1 of 2 rows in other directions: 1 cs-uk"),
        ("wmt25-layout.jsonl", [tuple(map("\n\n".join, zip(GATE, WINTER, strict=True)))], "1 cs-uk_UA"),
        (
            "quotes-short.tsv",
            [("Stop, now", "Halt")],
            "read as cell quoting, and removed; if they are text, give --no-",
        ),
        ("quotes-long.tsv", [('"Stop, now"', "Halt"), ("Yes, sir", "Ja")], "if they are cell quoting, give --quoted"),
    ],
)
def test_sample_files_give_their_rows_and_say_how_they_were_read(print_corpus, name, expected, logged):
    rows, log = print_corpus(name)
    assert rows == expected and logged in log


STRUCTURED = {
    "JSON": ['{"text": "a"}\n{"text": "b"}\n', '[\n  "a",\n  "b"\n]\n', 'Loading\n{"a": 1}\n{"a": 2}\n', "{'a': 1}\n"],
    "XML": [(CASES / "two-refs.xml").read_text()],
    "TMX": [(CASES / "memory.tmx").read_text()],
    "SGML": [(CASES / "ampersand.de.sgm").read_text()],
    "subtitles": [(CASES / "film.srt").read_text(), "WEBVTT\n\n00:01.000 --> 00:03.000\nHello\n"],
    "a CSV table": ["id,hypothesis\n1,a\n"],
    "a table": ["1\ta\n2\tb\n"],
    "HTML": ["<!DOCTYPE html>\n<p>Log in\n"],
    "a PDF file": ["%PDF-1.7\n"],
}


@pytest.mark.parametrize(
    ("file_format", "text"), [(file_format, text) for file_format, texts in STRUCTURED.items() for text in texts]
)
def test_a_structured_file_is_not_plain_text_under_any_name(cpl, tmp_path, file_format, text):
    (path := tmp_path / "file.txt.gz").write_bytes(gzip.compress(text.encode()))
    with pytest.raises(UserError, match=f"file.txt.gz is {file_format}"):
        list(read_plain_lines(path))
    (plain := tmp_path / "plain").write_text("a\n" * len(text.splitlines()))
    for option in ("ref", "docs")[: 1 if file_format == "a table" else 2]:
        assert f"is {file_format}" in cpl.fails("corpus", plain, **{option: path})
    assert f"is {file_format}" in cpl.fails("corpus", path, ref=plain) or file_format in ("XML", "SGML")


@pytest.mark.parametrize(
    "text", ['{"translation": "a"}\nb\nc\n', "[Applause]\n[1] a\n", '"a"\n"b"\n', "a\tb\nc\n", "<d>\n1\n", "1,5\n", ""]
)
def test_plain_text_that_resembles_a_format_is_read_even_from_a_pipe(text):
    reading, writing = os.pipe()
    os.write(writing, text.encode())
    os.close(writing)
    assert list(read_plain_lines(Path(f"/dev/fd/{reading}"))) == text.splitlines()
    os.close(reading)


def test_a_missing_extra_is_named(cpl, tmp_path, monkeypatch):
    paths = {
        "excel": write_workbook(tmp_path / "b.xlsx", A=[["src"], ["a"]]),
        "parquet": write_parquet(tmp_path / "p.parquet", [{"src": "a"}]),
    }
    for module in ("openpyxl", "pyarrow"):
        monkeypatch.setitem(sys.modules, module, None)
    for extra, path in paths.items():
        assert f"needs the extra `{extra}`" in cpl.fails("corpus", path)
