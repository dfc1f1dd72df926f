"""`cpl eval --hyp`."""

import csv

import numpy as np
import pytest
import sacrebleu

from cplcore.metrics.base import RatioMetric
from tests.support.commands import finish, shared, start, write_jsonl
from tests.support.evaluation import demo_rows, scores_in, write_text


@pytest.fixture
def files(tmp_path):
    rows = demo_rows()
    columns = {key: [row[key] for row in rows] for key in ("doc", "src", "ref")}
    columns["hyp"] = [" ".join(text.split()[number % 3 :]) for number, text in enumerate(columns["ref"])]
    columns["other"] = [text.replace("e", "a") for text in columns["ref"]]
    return columns, {name: write_text(tmp_path / f"{name}.txt", lines) for name, lines in columns.items()}


@pytest.mark.parametrize("references", ["A", *(pytest.param(r, marks=pytest.mark.slow) for r in ("B", "AB"))])
def test_the_published_wmt22_scores(cpl, tmp_path, references):
    folder = shared("wmt22")
    with (folder / "automatic-scores.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["pair"] == "en-de"]
    published = {(row["system"], row["metric"]): float(row["score"]) for row in rows}
    paths = [folder / f"generaltest2022.en-de.ref.{name}.de" for name in references]
    cpl("eval", hyp=sorted(folder.glob("*.hyp.*")), ref=paths, docs=folder / "en-de.docs", tgt_lang="de", out=tmp_path)
    systems = scores_in(tmp_path)["systems"]
    assert len(systems) == 5
    for name, own in systems.items():
        for metric in ("bleu", "chrf"):
            expected = published[name.split(".")[-2], f"{metric}-{references.replace('AB', 'all')}"]
            assert own[metric]["score"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("language", "tokenizer", "used"), [("fr", None, "13a"), ("zh", None, "zh"), ("fr", "char", "char")]
)
def test_scores_and_signatures_are_sacrebleus(cpl, files, tmp_path, language, tokenizer, used):
    texts, paths = files
    options = {"tgt_lang": language, "bleu_tokenizer": tokenizer, "metrics": "bleu,chrf,chrf++"}
    cpl("eval", hyp=paths["hyp"], ref=[paths["other"], paths["src"]], **options, out=tmp_path)
    oracles = {"bleu": sacrebleu.BLEU(tokenize=used), "chrf": sacrebleu.CHRF(), "chrf++": sacrebleu.CHRF(word_order=2)}
    for name, oracle in oracles.items():
        ours = scores_in(tmp_path)["systems"]["hyp.txt"][name]
        assert ours["score"] == pytest.approx(oracle.corpus_score(texts["hyp"], [texts["other"], texts["src"]]).score)
        assert ours["signature"] == str(oracle.get_signature())


def test_a_file_against_itself_and_against_a_worse_one(cpl, tmp_path):
    references = [f"Voici la phrase numéro {number} de ce texte." for number in range(60)]
    chance = np.random.default_rng(0)
    good, bad = ([" ".join(w for w in r.split() if chance.random() > p) for r in references] for p in (0.1, 0.5))
    (tmp_path / "a").mkdir()
    first, second = write_text(tmp_path / "out.txt", good), write_text(tmp_path / "a/out.txt", bad)
    options = {"ref": write_text(tmp_path / "ref", references), "tgt_lang": "fr", "out": tmp_path / "eval"}
    printed = cpl("eval", hyp=[first, first, second], **options).out
    systems = scores_in(tmp_path / "eval")["systems"]
    assert list(systems) == [str(first), f"{first} #2", str(second)]
    for metric in ("bleu", "chrf"):
        assert systems[f"{first} #2"][metric]["against"] == {str(first): {"difference": 0, "margin": 0, "p_value": 1}}
        assert systems[str(second)][metric]["against"][str(first)]["p_value"] < 0.01
    assert [line.count("* ") for line in printed.splitlines()[3:6]] == [0, 0, 2]
    assert "60 segments" in printed


def test_empty_and_copied_outputs_are_counted(cpl, files, tmp_path):
    texts, paths = files
    hyp = write_text(tmp_path / "lazy", ["", " ", texts["src"][2], *texts["hyp"][3:]])
    cpl("eval", hyp=hyp, ref=paths["ref"], data=paths["src"], tgt_lang="fr", out=tmp_path)
    assert scores_in(tmp_path)["counts"] == {"lazy": {"empty": 2, "copied": 1}}


@pytest.mark.parametrize("with_source", [True, False])
@pytest.mark.parametrize("mark", ["", "<d>"])
def test_files_may_keep_the_lines_between_documents(cpl, files, tmp_path, mark, with_source):
    texts, paths = files
    starts = [number for number, doc in enumerate(texts["doc"]) if doc != texts["doc"][number - 1]]
    marked = {
        name: write_text(
            tmp_path / f"{name}.marked", [x for n, t in enumerate(own) for x in [mark] * (n in starts) + [t]]
        )
        for name, own in texts.items()
    }
    options = {"ref": marked["ref"], "data": marked["src"] if with_source else None, "tgt_lang": "fr"}
    cpl("eval", hyp=[marked["hyp"], *[paths["hyp"]] * with_source], **options, out=tmp_path / "marked")
    cpl("eval", hyp=paths["hyp"], ref=paths["ref"], docs=paths["doc"], tgt_lang="fr", out=tmp_path / "plain")
    expected = scores_in(tmp_path / "plain")["systems"]["hyp.txt"]["chrf"]
    for own in scores_in(tmp_path / "marked")["systems"].values():
        assert (own["chrf"]["score"], own["chrf"]["margin"]) == (expected["score"], expected["margin"])
    if with_source:
        shifted = write_text(tmp_path / "shifted", texts["hyp"] + ["x"] * len(starts))
        assert "shifted:1: text on a line" in cpl.fails("eval", hyp=shifted, **options, out=tmp_path / "marked")


def test_a_segment_without_a_reference_is_not_scored(cpl, files, tmp_path):
    texts, paths = files
    rows = demo_rows()
    del rows[1]["ref"], texts["ref"][1], texts["hyp"][1]
    printed = cpl("eval", hyp=paths["hyp"], data=write_jsonl(tmp_path / "c.jsonl", rows), metrics="chrf", out=tmp_path)
    assert "1 of 12 segments have no reference" in printed.err
    expected = sacrebleu.corpus_chrf(texts["hyp"], [texts["ref"]]).score
    assert scores_in(tmp_path)["systems"]["hyp.txt"]["chrf"]["score"] == pytest.approx(expected)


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
    cpl("eval", hyp=hyp, ref=write_text(tmp_path / "ref", ["un deux", "trois quatre"]), metrics="chrf", out=tmp_path)
    assert scores_in(tmp_path)["systems"]["hyp"]["chrf"]["score"] == 100


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tgt_lang": None}, "--tgt-lang"),
        ({"bleu_tokenizer": "13b"}, "did you mean '13a'"),
        ({"metrics": "blue"}, "unknown metric"),
        ({"ref": None}, "--hyp needs --ref"),
        ({"hyp": None}, "--model or --hyp"),
        ({"model": "any"}, "leave out --model"),
        ({"rerank": "orakle"}, "did you mean 'oracle'"),
        ({"hyp": "missing.txt"}, "missing.txt"),
    ],
)
def test_bad_options(cpl, files, tmp_path, changes, cause):
    options = {"hyp": files[1]["hyp"], "ref": files[1]["ref"], "tgt_lang": "fr", "out": tmp_path / "out"}
    assert cause in cpl.fails("eval", **options | changes)


def test_a_metric_that_reads_the_outputs_alone_needs_no_other_file(cpl, tmp_path):
    script = ["def short(sources, outputs, references): return [len(own) < 4 for own in outputs]"]
    metric = write_text(tmp_path / "own.py", [*script, "short.needs_reference = False"])
    old = write_text(tmp_path / "old", ["un", "deux", "", "trois"])
    new = write_text(tmp_path / "new", ["1", "", "", "3"])
    printed = cpl("eval", hyp=[old, new], metrics=f"{metric}:short", out=tmp_path / "out")
    found = [figure["score"] for own in scores_in(tmp_path / "out")["systems"].values() for figure in own.values()]
    assert found == pytest.approx([100 / 3, 100]) and "3 segments" in printed.out


def test_bleu_and_chrf_do_not_import_pytorch(files, tmp_path):
    options = {"hyp": files[1]["hyp"], "ref": files[1]["ref"], "tgt_lang": "fr", "out": tmp_path}
    assert "Scores" in finish(start("eval", prelude="import sys; sys.modules['torch'] = None", **options))


def test_the_tables_print_in_an_ascii_locale(files, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "\\xb1" in finish(start("eval", hyp=files[1]["hyp"], ref=files[1]["ref"], tgt_lang="fr", out=tmp_path))


def test_a_metric_gets_whole_documents_and_may_be_undefined(cpl, tmp_path, monkeypatch):
    class Errors(RatioMetric):
        higher_is_better, tallies, signature, released = False, ("seen",), "errors", 0

        def statistics(self, sentences, outputs):
            assert sentences[0].index == 0 and sentences[-1].index == 99
            return np.array([(text.count("x"), text != "skip", 1) for text in outputs], float)

        def release(self):
            Errors.released += 1

    monkeypatch.setattr("cplcore.evaluation.scorecard.load_metric", lambda *_: Errors())
    data = write_jsonl(tmp_path / "c.jsonl", [{"doc": str(n // 100), "src": "s", "ref": "r"} for n in range(700)])
    hyp = [write_text(tmp_path / text, [text] * 700) for text in ("xx", "x", "skip")]
    printed = cpl("eval", hyp=hyp, data=data, metrics="errors", out=tmp_path / "out").out
    scores = scores_in(tmp_path / "out")
    assert [own["errors"]["score"] for own in scores["systems"].values()] == [200, 100, None]
    assert scores["bins"]["x"]["segments"]["clearly better"] == scores["counts"]["x"]["errors: seen"] == 700
    assert "lower is better" in printed and "n/a" in printed and Errors.released == 1
