"""XML, SGML and TMX."""

from xml.sax.saxutils import escape

import pytest

from tests.corpus.corpus_files import CASES, GATE, WINTER


def test_old_sgml_keeps_its_ampersands(print_corpus):
    assert print_corpus("ampersand.en.sgm", ref=CASES / "ampersand.de.sgm")[0] == [("AT&T said", "AT&T sagte")]
    text = "<srcset srclang=any><DOC docid=1>\n<seg id=1>a <b> x=1 &amp; &c; &#228;</seg></DOC></srcset>"
    assert print_corpus("unnamed", text)[0] == [("a <b> x=1 & &c; ä", None)]


def _tmx(*units):
    tuvs = ("".join(f'<tuv xml:lang="{code}"><seg>{text}</seg></tuv>' for code, text in unit) for unit in units)
    body = "".join(f"<tu><note>no</note>{variants}</tu>" for variants in tuvs)
    return f'<!DOCTYPE tmx SYSTEM "tmx14.dtd"><tmx><header srclang="EN-US"/><body>{body}</body></tmx>'


def test_tmx_gives_the_wanted_languages_without_formatting_codes(print_corpus):
    coded = '<bpt i="1">&lt;a title="<sub>no</sub>"&gt;</bpt>a <hi>&amp;</hi><ept i="1">&lt;/a&gt;</ept> b<ph/>'
    text = _tmx([("de-DE", "A"), ("fr", "no"), ("EN-US", coded)], [("EN-US", "no"), ("fr", "no")], [("EN-US", "c")])
    rows, log = print_corpus("m.xml", text)
    assert rows == [("a & b", "A"), ("c", None)] and "skipped 1 of 3" in log and "3 inline formatting codes" in log
    assert print_corpus("m.xml", text, src_lang="de", tgt_lang="en")[0] == [("A", "a & b")]
    assert "ambiguous" in print_corpus("m.xml", text, fails=True, tgt_lang=None)
    assert print_corpus("memory.tmx", src_lang=None, tgt_lang=None)[0] == [GATE, WINTER]
    assert "both de-at and de-de" in print_corpus(
        "m.tmx", _tmx([("en", "a"), ("de-DE", "A"), ("de-AT", "B")]), fails=True
    )


@pytest.mark.parametrize(
    "code",
    [
        *(f'<ph type="{file_format}"/>' for file_format in ("lb", "pb", "cb", "x-tab")),
        *(f"<ph>{escape(markup)}</ph>" for markup in ("<br />", "<w:tab/>", "\\line ", "\\n", "&nbsp;", "\t")),
        '<ept i="1">&lt;/li&gt;</ept><bpt i="2">&lt;li&gt;</bpt>',
        ' <ph type="lb"/> ',
        "<br/>",
    ],
)
def test_a_spacing_code_leaves_one_space_and_other_codes_none(print_corpus, code):
    bold = '<bpt i="1">&lt;b&gt;</bpt>T<ept i="1">&lt;/b&gt;</ept>ür<ph>{\\pard}</ph>en'
    assert print_corpus("m.tmx", _tmx([("en", f"red{code}doors{code}"), ("de", bold)]))[0] == [("red doors", "Türen")]


@pytest.mark.parametrize("character", ["\x02", "\x0b", "&#x1F;", "&#11;", "\uffff", "&#xD83D;"])
def test_a_character_that_xml_forbids_costs_no_unit(print_corpus, character):
    rows, log = print_corpus("m.tmx", _tmx([("en", f"Page{character}one")], [("en", "&#60;&#xD83D;&#xDE00;")]))
    assert rows == [("Page one", None), ("<😀", None)] and "read 1 control characters" in log
    text = f'<dataset><doc id="1"><src lang="en"><seg>Page{character}one</seg></src></doc></dataset>'
    assert print_corpus("w.xml", text)[0] == [("Page one", None)]


def test_a_formatting_code_is_left_out_with_all_that_it_holds(print_corpus):
    rows, log = print_corpus("m.tmx", _tmx([("en", "a<ph>x<sub><it>y</it>z</sub></ph> <hi>b</hi>"), ("de", "A")]))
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
def test_a_misplaced_tag_is_named_with_its_line(print_corpus, text, cause):
    assert f"a.xml:2: {cause}" in print_corpus("a.xml", text, fails=True)
