"""A file is read as what it is, or refused by name, and nothing is dropped without a count."""

import gzip
import json
import os
from pathlib import Path
from xml.sax.saxutils import escape

import pytest

from cplcore.corpus.formats.json_rows import read_json_rows
from cplcore.corpus.kinds import read_plain_lines
from cplcore.runtime.errors import UserError
from tests.support.commands import shared, write_jsonl

CASES = Path(__file__).parent / "reader_cases"  # model-written
EN_DE = {"src_lang": "en", "tgt_lang": "de"}
GATE, WINTER = ("The gate is open.", "Das Tor ist offen."), ("It was shut all winter.", "Es war den ganzen Winter zu.")


@pytest.fixture
def corpus(cpl, tmp_path):
    """The (src, ref) rows and the log of `cpl corpus`, for a case's name, or for a name and a text."""

    def run(name, text=None, fails=False, **options):
        path = CASES / name if text is None else tmp_path / name
        if text is not None:
            path.write_text(text)
        if fails:
            return cpl.fails("corpus", path, **EN_DE | options)
        printed = cpl("corpus", path, **EN_DE | options)
        return [(row["src"], row["ref"]) for row in map(json.loads, printed.out.splitlines())], printed.err

    return run


@pytest.mark.parametrize(
    ("name", "expected", "said"),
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
def test_the_reported_corpora(corpus, name, expected, said):
    rows, log = corpus(name)
    assert rows == expected and said in log


@pytest.mark.parametrize(("quoted", "first"), [(True, "Stop, now"), (False, '"Stop, now"')])
def test_an_option_settles_the_quote_marks(corpus, quoted, first):
    for file in (["quotes-short.tsv"], ["quotes-long.tsv"], ["n.en-de.tsv", '"Stop, now"\t"Halt"\n']):
        rows, log = corpus(*file, quoted=quoted)
        assert rows[0][0] == first and "quote marks" not in log


def test_quote_marks_with_one_reading_get_no_warning(corpus):
    assert "quote marks" not in corpus("t.tsv", 'src\tref\n"Stop," she said.\tA\n"a"\tB\n')[1]
    for text in ('"Stop, now"\tHalt\n', 'Stop\t"Halt\njetzt"\n'):
        assert "give --quoted" in corpus("n.en-de.tsv", text)[1]


def test_old_sgml_keeps_its_ampersands(corpus):
    assert corpus("ampersand.en.sgm", ref=CASES / "ampersand.de.sgm")[0] == [("AT&T said", "AT&T sagte")]
    text = "<srcset srclang=any><DOC docid=1>\n<seg id=1>a <b> x=1 &amp; &c; &#228;</seg></DOC></srcset>"
    assert corpus("unnamed", text)[0] == [("a <b> x=1 & &c; ä", None)]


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
def test_other_layouts_of_one_pair(corpus, name, text, options):
    assert corpus(name, text, **options)[0] == [("a", "A")]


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
def test_nothing_is_guessed(corpus, name, text, options, cause):
    assert cause in corpus(name, text, fails=True, **options)


def test_what_is_not_read_is_named(corpus):
    assert "2 of the columns or keys are not read: 'ref2', 'note'" in corpus("t.csv", "src,ref,ref2,note\na,A,B,x\n")[1]
    assert "give --columns, such as 1,2" in corpus("t.txt", "a\tA\nb\tB\n")[1]
    document = '<doc id="{0}"><src lang="{0}"><seg>a</seg></src><ref lang="de"><seg>A</seg></ref></doc>'.format
    assert "skipped 1 segments in other" in corpus("w.xml", f"<dataset>{document('en')}{document('fr')}</dataset>")[1]


def test_both_directions_of_the_wmt24_chats(cpl):
    path = shared("wmt24-chat/valid.en-de.csv")
    counts = [json.loads(cpl("corpus", path, src_lang=source, stats=True).out)["segments"] for source in ("en", "de")]
    assert counts[0] == path.read_text().count("\nen,de,") and sum(counts) == 2569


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


@pytest.mark.parametrize(("kind", "text"), [(kind, text) for kind, texts in STRUCTURED.items() for text in texts])
def test_a_structured_file_is_not_plain_text_under_any_name(cpl, tmp_path, kind, text):
    (path := tmp_path / "file.txt.gz").write_bytes(gzip.compress(text.encode()))
    with pytest.raises(UserError, match=f"file.txt.gz is {kind}"):
        list(read_plain_lines(path))
    (plain := tmp_path / "plain").write_text("a\n" * len(text.splitlines()))
    for option in ("ref", "docs")[: 1 if kind == "a table" else 2]:
        assert f"is {kind}" in cpl.fails("corpus", plain, **{option: path})
    assert f"is {kind}" in cpl.fails("corpus", path, ref=plain) or kind in ("XML", "SGML")


@pytest.mark.parametrize(
    "text", ['{"translation": "a"}\nb\nc\n', "[Applause]\n[1] a\n", '"a"\n"b"\n', "a\tb\nc\n", "<d>\n1\n", "1,5\n", ""]
)
def test_plain_text_that_resembles_a_format_is_read_even_from_a_pipe(text):
    reading, writing = os.pipe()
    os.write(writing, text.encode())
    os.close(writing)
    assert list(read_plain_lines(Path(f"/dev/fd/{reading}"))) == text.splitlines()
    os.close(reading)


def test_a_table_is_refused_by_name_where_json_is_expected(tmp_path):
    with pytest.raises(UserError, match="is a CSV table, where JSON or Parquet"):
        list(read_json_rows(CASES / "header-in-data.csv"))
    assert [row for _, row in read_json_rows(write_jsonl(tmp_path / "rows.csv", [{"a": 1}]))] == [{"a": 1}]


def _tmx(*units):
    tuvs = ("".join(f'<tuv xml:lang="{code}"><seg>{text}</seg></tuv>' for code, text in unit) for unit in units)
    body = "".join(f"<tu><note>no</note>{own}</tu>" for own in tuvs)
    return f'<!DOCTYPE tmx SYSTEM "tmx14.dtd"><tmx><header srclang="EN-US"/><body>{body}</body></tmx>'


def test_tmx_gives_the_wanted_languages_without_formatting_codes(corpus):
    coded = '<bpt i="1">&lt;a title="<sub>no</sub>"&gt;</bpt>a <hi>&amp;</hi><ept i="1">&lt;/a&gt;</ept> b<ph/>'
    text = _tmx([("de-DE", "A"), ("fr", "no"), ("EN-US", coded)], [("EN-US", "no"), ("fr", "no")], [("EN-US", "c")])
    rows, log = corpus("m.xml", text)
    assert rows == [("a & b", "A"), ("c", None)] and "skipped 1 of 3" in log and "3 inline formatting codes" in log
    assert corpus("m.xml", text, src_lang="de", tgt_lang="en")[0] == [("A", "a & b")]
    assert "ambiguous" in corpus("m.xml", text, fails=True, tgt_lang=None)
    assert corpus("memory.tmx", src_lang=None, tgt_lang=None)[0] == [GATE, WINTER]
    assert "both de-at and de-de" in corpus("m.tmx", _tmx([("en", "a"), ("de-DE", "A"), ("de-AT", "B")]), fails=True)


@pytest.mark.parametrize(
    "code",
    [
        *(f'<ph type="{kind}"/>' for kind in ("lb", "pb", "cb", "x-tab")),
        *(f"<ph>{escape(markup)}</ph>" for markup in ("<br />", "<w:tab/>", "\\line ", "\\n", "&nbsp;", "\t")),
        '<ept i="1">&lt;/li&gt;</ept><bpt i="2">&lt;li&gt;</bpt>',
        ' <ph type="lb"/> ',
        "<br/>",
    ],
)
def test_a_spacing_code_leaves_one_space_and_other_codes_none(corpus, code):
    bold = '<bpt i="1">&lt;b&gt;</bpt>T<ept i="1">&lt;/b&gt;</ept>ür<ph>{\\pard}</ph>en'
    assert corpus("m.tmx", _tmx([("en", f"red{code}doors{code}"), ("de", bold)]))[0] == [("red doors", "Türen")]


@pytest.mark.parametrize("character", ["\x02", "\x0b", "&#x1F;", "&#11;", "\uffff", "&#xD83D;"])
def test_a_character_that_xml_forbids_costs_no_unit(corpus, character):
    rows, log = corpus("m.tmx", _tmx([("en", f"Page{character}one")], [("en", "&#60;&#xD83D;&#xDE00;")]))
    assert rows == [("Page one", None), ("<😀", None)] and "read 1 control characters" in log
    text = f'<dataset><doc id="1"><src lang="en"><seg>Page{character}one</seg></src></doc></dataset>'
    assert corpus("w.xml", text)[0] == [("Page one", None)]


def test_a_formatting_code_is_left_out_with_all_that_it_holds(corpus):
    rows, log = corpus("m.tmx", _tmx([("en", "a<ph>x<sub><it>y</it>z</sub></ph> <hi>b</hi>"), ("de", "A")]))
    assert rows == [("a b", "A")] and "left out 2 inline" in log


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('<tmx><tu><tuv lang="en"><seg>a\n<tuv>', "<tuv> inside <seg>"),
        ("<tmx><tu>\n<tu>", "<tu> inside <tu>"),
        ('<dataset><doc id="1"><src><seg>a\n<SEG>', "<seg> inside <seg>"),
        ('<dataset><doc id="1"><src><seg>a</seg>\n<seg id="1">', "a second <seg> with the id '1'"),
    ],
)
def test_a_misplaced_tag_is_named_with_its_line(corpus, text, cause):
    assert f"a.xml:2: {cause}" in corpus("a.xml", text, fails=True)
