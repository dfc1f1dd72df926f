"""Structured outputs, several references in one file, and surplus blank lines."""

import pytest
import sacrebleu

from cplcore.corpus.corpus import Corpus, place_in_documents
from cplcore.corpus.formats.segment import Segment
from cplcore.evaluation.hypotheses import read_aligned
from cplcore.settings import CorpusFiles
from tests.support.commands import ROOT, read_jsonl, write_jsonl
from tests.support.evaluation import scores_in, write_text

CASES = ROOT / "tests/corpus/reader_cases"
TEST, SYSTEM = CASES / "hyp-test.jsonl", CASES / "hyp-system.jsonl"


@pytest.fixture
def score(cpl, tmp_path):
    def run(metric="bleu", **options):
        cpl("eval", **options, src_lang="en", tgt_lang="de", out=tmp_path / "out")
        (system,) = scores_in(tmp_path / "out")["systems"].values()
        return system[metric]["score"]

    return run


def test_outputs_in_jsonl_are_aligned_by_document_or_else_in_order(score, tmp_path):
    rows, references = read_jsonl(SYSTEM), write_text(tmp_path / "ref", [row["ref"] for row in read_jsonl(TEST)])
    shuffled = write_jsonl(tmp_path / "shuffled.txt", [{"doc_id": "other", "hypothesis": "no"}, *rows[::-1]])
    for options in ({"data": TEST, "hyp": SYSTEM}, {"data": TEST, "hyp": shuffled}, {"ref": references, "hyp": SYSTEM}):
        assert score(**options) == pytest.approx(100)


def test_the_options_choose_among_an_output_files_directions(tmp_path):
    path = write_jsonl(tmp_path / "o.jsonl", [{"doc": "d", "tgt_lang": code, "mt": code} for code in ("cs", "de")])
    sentences = place_in_documents([Segment("d", "a", "A")])
    assert read_aligned(path, Corpus(sentences, CorpusFiles(data=TEST, tgt_lang="de"))) == ["de"]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"doc": "d0", "hyp": "a"}], "no output for segment 1 of the document 'd1'"),
        ([{"doc": doc, "hyp": "a"} for doc in ("d0", "d1", "d0")], "has 3 outputs, but"),
        ([{"hyp": "a"}], "has 1 outputs, but"),
        ([{"answer": "a"}] * 2, "no key is named 'hypothesis'"),
        ([{"mt": "a", "output": "b"}] * 2, "both 'mt' and 'output'"),
        ([{"hyp": ["a", "b"]}] * 2, "must be text"),
        ([{"src": "Another text.", "hyp": "a"}] * 2, "segment 1 has the source 'Another text.'"),
    ],
)
def test_outputs_that_do_not_fit_are_refused(cpl, tmp_path, rows, cause):
    hyp = write_jsonl(tmp_path / "o.jsonl", rows)
    assert cause in cpl.fails("eval", data=TEST, hyp=hyp, tgt_lang="de", out=tmp_path / "out")


@pytest.mark.parametrize("with_source", [True, False])
def test_other_structured_files_are_refused_by_name(cpl, tmp_path, with_source):
    plain = write_text(tmp_path / "plain", ["a", "b"])
    options = {"hyp": plain, "ref": plain, "data": plain if with_source else None, "out": tmp_path / "out"}
    for change, kind in [
        ({"hyp": CASES / "two-refs.xml"}, "XML"),
        ({"hyp": CASES / "quotes-short.tsv"}, "a TSV table"),
        ({"ref": TEST}, "JSON"),
        ({"ref": [plain, TEST]}, "JSON"),
        ({"docs": TEST}, "JSON"),
    ]:
        assert f"is {kind}, where plain text" in cpl.fails("eval", **options | change, tgt_lang="de")


def test_all_references_of_a_corpus(score, tmp_path):
    options = {"data": CASES / "two-refs.xml", "hyp": CASES / "two-refs.hyp"}
    assert score(**options) < 20 and score(**options, all_references=True) == pytest.approx(100)

    texts = [["Das Tor ist zu.", None], ["Die Pforte ist offen.", "Es regnet heute."]]
    rows = [{"src": "s", "refs": {"A": {"ref": a}, "B": {"ref": b}}} for a, b in zip(*texts, strict=True)]
    hyp = ["Die Pforte ist zu.", "Es regnet."]
    options = {"data": write_jsonl(tmp_path / "c.jsonl", rows), "hyp": write_text(tmp_path / "hyp", hyp)}
    assert score("chrf", **options, all_references=True) == pytest.approx(sacrebleu.corpus_chrf(hyp, texts).score)


def test_each_reference_of_an_sgml_source_is_sgml(score, tmp_path):
    (other := tmp_path / "other.sgm").write_text((CASES / "ampersand.de.sgm").read_text().replace("sagte", "meinte"))
    options = {"data": CASES / "ampersand.en.sgm", "ref": [CASES / "ampersand.de.sgm", other]}
    assert score("chrf", **options, hyp=write_text(tmp_path / "hyp", ["AT&T meinte"])) == 100


@pytest.mark.parametrize("with_source", [True, False])
@pytest.mark.parametrize("padded", ["data", "ref", "docs", "hyp", "all"])
def test_surplus_blank_lines_are_ignored_and_one_within_the_count_is_an_output(score, tmp_path, padded, with_source):
    texts = {"data": ["a", "b", "c"], "ref": ["eins", "zwei", "drei"], "docs": ["x", "x", "y"], "hyp": ["eins", "", ""]}
    options = {
        name: write_text(tmp_path / name, lines + ["", " "] * (padded in (name, "all")))
        for name, lines in texts.items()
    }
    expected = sacrebleu.corpus_chrf(texts["hyp"], [texts["ref"]]).score
    assert score("chrf", **options | ({} if with_source else {"data": None})) == pytest.approx(expected)
    assert scores_in(tmp_path / "out")["counts"]["hyp"]["empty"] == 2
