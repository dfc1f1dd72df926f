"""Matching output files and references to a corpus's segments."""

import pytest
import sacrebleu

from cplcore.corpus.corpus import Corpus, Segment, place_in_documents
from cplcore.evaluation.hypotheses import aligned_outputs
from cplcore.settings import CorpusFiles
from tests.support.commands import ROOT, read_jsonl, write_jsonl
from tests.support.evaluation import CHAT, CHAT_OUTPUTS, CHAT_TURNS, scores_in, write_text

CASES = ROOT / "tests/corpus/reader_cases"

TEST, SYSTEM = CASES / "hyp-test.jsonl", CASES / "hyp-system.jsonl"


@pytest.fixture
def eval_score(cpl, tmp_path):
    """Runs `cpl eval` on one system, and returns its score."""

    def run(metric="bleu", **options):
        cpl("eval", **options, src_lang="en", tgt_lang="de", resamples=100, out=tmp_path / "out")
        (system,) = scores_in(tmp_path / "out")["systems"].values()
        return system[metric]["score"]

    return run


# ---- Plain text ----


@pytest.mark.parametrize("with_source", [True, False])
@pytest.mark.parametrize("mark", ["", "<d>"])
def test_files_may_keep_the_lines_between_documents(cpl, files, tmp_path, mark, with_source):
    texts, paths = files
    starts = [number for number, doc in enumerate(texts["doc"]) if doc != texts["doc"][number - 1]]
    marked = {
        name: write_text(
            tmp_path / f"{name}.marked", [x for n, t in enumerate(lines) for x in [mark] * (n in starts) + [t]]
        )
        for name, lines in texts.items()
    }
    options = {"ref": marked["ref"], "data": marked["src"] if with_source else None, "tgt_lang": "fr"}
    cpl("eval", hyp=[marked["hyp"], *[paths["hyp"]] * with_source], **options, resamples=100, out=tmp_path / "marked")
    plain = {"hyp": paths["hyp"], "ref": paths["ref"], "docs": paths["doc"], "tgt_lang": "fr"}
    cpl("eval", **plain, resamples=100, out=tmp_path / "plain")
    expected = scores_in(tmp_path / "plain")["systems"]["hyp.txt"]["chrf"]
    for scores in scores_in(tmp_path / "marked")["systems"].values():
        assert (scores["chrf"]["score"], scores["chrf"]["margin"]) == (expected["score"], expected["margin"])
    if with_source:
        shifted = write_text(tmp_path / "shifted", texts["hyp"] + ["x"] * len(starts))
        assert "shifted:1: text on a line" in cpl.fails("eval", hyp=shifted, **options, out=tmp_path / "marked")


@pytest.mark.parametrize("with_source", [True, False])
@pytest.mark.parametrize("padded", ["data", "ref", "docs", "hyp", "all"])
def test_surplus_blank_lines_are_ignored_and_one_within_the_count_is_an_output(
    eval_score, tmp_path, padded, with_source
):
    texts = {"data": ["a", "b", "c"], "ref": ["eins", "zwei", "drei"], "docs": ["x", "x", "y"], "hyp": ["eins", "", ""]}
    options = {
        name: write_text(tmp_path / name, lines + ["", " "] * (padded in (name, "all")))
        for name, lines in texts.items()
    }
    expected = sacrebleu.corpus_chrf(texts["hyp"], [texts["ref"]]).score
    assert eval_score("chrf", **options | ({} if with_source else {"data": None})) == pytest.approx(expected)
    assert scores_in(tmp_path / "out")["counts"]["hyp"]["empty"] == 2


@pytest.mark.parametrize("with_source", [True, False])
def test_unequal_lengths_give_both_counts(cpl, files, tmp_path, with_source):
    texts, paths = files
    short = write_text(tmp_path / "short", texts["hyp"][:7])
    options = {"data": paths["src"] if with_source else None, "tgt_lang": "fr", "out": tmp_path / "out"}
    for hyp, ref in (([paths["hyp"], short], paths["ref"]), (paths["hyp"], [paths["ref"], short])):
        error = cpl.fails("eval", hyp=hyp, ref=ref, **options)
        assert "short has 7 lines" in error and "has 12" in error
    assert not (tmp_path / "out").exists()


def test_only_lf_and_crlf_end_a_line(cpl, tmp_path):
    hyp = write_text(tmp_path / "hyp", ["un\u2028deux\r", "trois\x0cquatre\r"])
    ref = write_text(tmp_path / "ref", ["un deux", "trois quatre"])
    cpl("eval", hyp=hyp, ref=ref, metrics="chrf", resamples=100, out=tmp_path)
    assert scores_in(tmp_path)["systems"]["hyp"]["chrf"]["score"] == 100


def test_a_language_option_selects_the_outputs_with_their_rows(cpl, tmp_path):
    hyp, data = write_text(tmp_path / "all", CHAT_OUTPUTS["poor"]), write_jsonl(tmp_path / "chat.jsonl", CHAT)
    cpl("eval", hyp=hyp, data=data, tgt_lang="en", resamples=100, out=tmp_path)
    outputs = [CHAT_OUTPUTS["poor"][n] for n in CHAT_TURNS["zh-en"]]
    references = [CHAT[n]["ref"] for n in CHAT_TURNS["zh-en"]]
    expected = sacrebleu.corpus_chrf(outputs, [references])
    assert scores_in(tmp_path)["directions"]["zh-en"]["all"]["chrf"]["score"] == pytest.approx(expected.score)


# ---- Structured files ----


def test_outputs_in_jsonl_are_aligned_by_document_or_else_in_order(eval_score, tmp_path):
    rows, references = read_jsonl(SYSTEM), write_text(tmp_path / "ref", [row["ref"] for row in read_jsonl(TEST)])
    shuffled = write_jsonl(tmp_path / "shuffled.txt", [{"doc_id": "other", "hypothesis": "no"}, *rows[::-1]])
    for options in ({"data": TEST, "hyp": SYSTEM}, {"data": TEST, "hyp": shuffled}, {"ref": references, "hyp": SYSTEM}):
        assert eval_score(**options) == pytest.approx(100)


def test_the_languages_select_among_an_output_files_directions(tmp_path):
    path = write_jsonl(tmp_path / "o.jsonl", [{"doc": "d", "tgt_lang": code, "mt": code} for code in ("cs", "de")])
    sentences = place_in_documents([Segment("d", "a", "A")])
    assert aligned_outputs("o", path, Corpus(sentences, CorpusFiles(data=TEST, tgt_lang="de"))) == ["de"]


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


def test_outputs_that_name_another_direction_are_refused(cpl, tmp_path):
    rows = [{"src": "Hello.", "ref": "x", "src_lang": "en", "tgt_lang": language} for language in ("de", "fr")]
    hyp = write_jsonl(tmp_path / "hyp.jsonl", [row | {"hyp": "x"} for row in rows[::-1]])
    error = cpl.fails("eval", hyp=hyp, data=write_jsonl(tmp_path / "test.jsonl", rows), out=tmp_path / "out")
    assert "hyp.jsonl: segment 1 names the language fr" in error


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


def test_all_references_of_a_corpus(eval_score, tmp_path):
    options = {"data": CASES / "two-refs.xml", "hyp": CASES / "two-refs.hyp"}
    assert eval_score(**options) < 20 and eval_score(**options, all_references=True) == pytest.approx(100)

    texts = [["Das Tor ist zu.", None], ["Die Pforte ist offen.", "Es regnet heute."]]
    rows = [{"src": "s", "refs": {"A": {"ref": a}, "B": {"ref": b}}} for a, b in zip(*texts, strict=True)]
    hyp = ["Die Pforte ist zu.", "Es regnet."]
    options = {"data": write_jsonl(tmp_path / "c.jsonl", rows), "hyp": write_text(tmp_path / "hyp", hyp)}
    assert eval_score("chrf", **options, all_references=True) == pytest.approx(sacrebleu.corpus_chrf(hyp, texts).score)


def test_each_reference_of_an_sgml_source_is_sgml(eval_score, tmp_path):
    (other := tmp_path / "other.sgm").write_text((CASES / "ampersand.de.sgm").read_text().replace("sagte", "meinte"))
    options = {"data": CASES / "ampersand.en.sgm", "ref": [CASES / "ampersand.de.sgm", other]}
    assert eval_score("chrf", **options, hyp=write_text(tmp_path / "hyp", ["AT&T meinte"])) == 100
