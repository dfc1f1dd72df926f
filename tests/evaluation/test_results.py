"""Combining stored evaluations: as directions, as seeds and as rival systems."""

import random
import shutil
from statistics import mean, stdev

import numpy as np
import pytest
from sacrebleu.metrics import CHRF

from cplcore import score
from cplcore.evaluation.report import Report
from cplcore.evaluation.results import Accuracy, Evaluation, joined_evaluation, mean_of_seeds
from cplcore.evaluation.significance import Estimate, margin
from cplcore.runtime.errors import UserError
from tests.support.commands import write_jsonl
from tests.support.evaluation import LANGUAGES, RELEASE_1, correlated_scores, scores_in, two_directions, write_text

DOCUMENTS, SENTENCES, RESAMPLES = 100, 3, 3000


@pytest.mark.parametrize("layout", ["apart", "one source"])
def test_the_interval_of_joined_directions_knows_whether_they_share_their_sources(layout, tmp_path):
    def as_number(sources, outputs, references):
        return [float(text) / 100 for text in outputs]

    values, as_pairs, as_independent = correlated_scores()
    parts = {}
    for side, name in enumerate(("en-de", "en-fr")):
        rows = two_directions(layout, 100)[side::2]
        score(map(str, values[:, side]), rows, metrics=as_number, resamples=5000, out=tmp_path / name)
        parts[name] = Evaluation.read(tmp_path / name)
    joined = joined_evaluation(parts).outputs["output"].scores["as_number"]
    assert joined.score == pytest.approx(values.mean()) and list(joined.directions) == list(parts)
    assert margin(joined) == pytest.approx(as_independent if layout == "apart" else as_pairs, rel=0.05)


# ---- Seeds ----


def test_the_mean_of_seeds_agrees_with_sacrebleu_and_a_plain_bootstrap(cpl, tmp_path):
    rng = random.Random(0)
    references = ["".join(rng.choices("abcdefghijklmnop", k=30)) for _ in range(DOCUMENTS * SENTENCES)]
    rows = [{"doc": f"d{n // SENTENCES}", "src": f"line {n}", "ref": text} for n, text in enumerate(references)]
    data, hardness = write_jsonl(tmp_path / "test.jsonl", rows), [rng.randrange(8) for _ in range(DOCUMENTS)]
    texts, evaluations = {}, {}
    for system in ("old", "new"):
        runs = {}
        for seed in (1, 2, 3):
            lost = [base + rng.randrange(10) + seed * (system == "old") for base in hardness]
            texts[system, seed] = [text[lost[n // SENTENCES] :] for n, text in enumerate(references)]
            hyp, out = write_text(tmp_path / "hyp", texts[system, seed]), tmp_path / f"{system}{seed}"
            cpl("eval", hyp=hyp, data=data, metrics="chrf", resamples=RESAMPLES, **LANGUAGES, out=out)
            runs[str(seed)] = Evaluation.read(out)
        evaluations[system] = mean_of_seeds(system, runs)
    scores = Report(evaluations, ["old"], standalone=False).scores

    chrf, resampled = CHRF(), {}
    draws = np.random.default_rng(1).integers(DOCUMENTS, size=(RESAMPLES, DOCUMENTS))
    for system in evaluations:
        runs = [texts[system, seed] for seed in (1, 2, 3)]
        result, checks = scores["systems"][f"{system} (hyp)"]["chrf"], scores["checks"][f"{system} (hyp)"]
        values = [chrf.corpus_score(run, [references]).score for run in runs]
        assert (result["score"], result["sd"], result["runs"]) == pytest.approx((mean(values), stdev(values), 3))
        ratios = [len("".join(run)) / len("".join(references)) for run in runs]
        assert (checks["length_ratio"], checks["sd"]) == pytest.approx((mean(ratios), stdev(ratios)))
        counts = np.array([chrf._extract_corpus_statistics(run, [references]) for run in runs])
        by_document = counts.reshape(3, DOCUMENTS, SENTENCES, -1).sum(2)
        resampled[system] = np.array(
            [np.mean([chrf._compute_f_score(run[drawn].sum(0).tolist()) for run in by_document]) for drawn in draws]
        )
        # The two bootstraps draw differently, hence the tolerance.
        assert result["margin"] == pytest.approx(np.ptp(np.quantile(resampled[system], [0.025, 0.975])) / 2, rel=0.07)
    gaps, gap = resampled["new"] - resampled["old"], scores["differences"]["new (hyp)"]["metrics"]["chrf"]
    assert gap["margin"] == pytest.approx(np.ptp(np.quantile(gaps, [0.025, 0.975])) / 2, rel=0.07)
    assert gap["difference"] == pytest.approx(gaps.mean(), abs=0.05) and gap["verdict"] == "better"


def run_with(score, sample="same"):
    estimate = Estimate(score=score, deviations=[-1, 1], sample=sample)
    accuracy = Accuracy(test_set="set", part="all", items=10, by_context={"ctx": estimate})
    return Evaluation(contrastive=[accuracy], cxmi={"own document": estimate, "other document": estimate})


@pytest.mark.parametrize(("second", "expected"), [(70, (60, stdev([50, 70]))), (float("nan"), (None, None))])
def test_cxmi_and_accuracy_have_a_mean_unless_a_run_is_undefined(second, expected):
    evaluation = mean_of_seeds("model", {"1": run_with(50), "2": run_with(second)})
    report = Report({"model": evaluation}, [], standalone=False)
    for result in (
        report.scores["contrastive"]["model"]["set"]["all"]["ctx"],
        report.scores["cxmi"]["model"]["own document"],
    ):
        assert (result["score"], result["sd"]) == pytest.approx(expected)
    assert "ctx sd" in str(report) and "own document sd" in str(report)


def test_runs_on_different_test_sets_have_no_mean():
    with pytest.raises(UserError, match="the seeds of model differ in their test set"):
        mean_of_seeds("model", {"1": run_with(50), "2": run_with(70, "other")})


# ---- Folders given to --hyp ----


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RELEASE_1 / "recipe", "recipe")
    return Evaluation.read(tmp_path / "recipe/eval-sft")


def test_two_models_folders_compare_as_they_did_in_their_recipe(cpl, stored, tmp_path):
    hyp, then = ["recipe/eval-base", "recipe/eval-sft"], scores_in(tmp_path / "recipe")
    cpl("eval", hyp=hyp, baseline="eval-sft", out="kept")
    files = [write_text(tmp_path / "mine", stored.references)]
    corpus = {"data": RELEASE_1 / "corpus.jsonl", "tgt_lang": "fr", "resamples": 100}
    cpl("eval", hyp=hyp + files, baseline="eval-sft", **corpus, out="again")
    for scores in (scores_in(tmp_path / "kept"), scores_in(tmp_path / "again")):
        for key in ("sent", "ctx"):
            ours = scores["differences"][f"eval-base ({key})"]
            assert ours["against"] == f"eval-sft ({key})"
            expected = then["systems"][f"base ({key})"]["chrf"]["against"][f"SFT ({key})"]
            assert ours["metrics"]["chrf"] == pytest.approx(expected | {"verdict": "cannot tell"})
            assert scores["counts"][f"eval-base ({key})"] == then["counts"][f"base ({key})"]
    assert scores["differences"]["mine"]["against"] == "eval-sft (sent)"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("--hyp recipe/eval-sft recipe/eval-base --baseline eval-sfft", "did you mean 'eval-sft'"),
        ("--hyp recipe/eval-sft recipe", "recipe/eval-base is one"),
        ("--hyp recipe/eval-sft recipe/typo", "recipe/typo: No such file"),
        ("--hyp recipe/eval-sft other", "different test sets"),
        ("--hyp recipe/eval-sft --data other.jsonl --metrics chrf", "segment 1 has the source"),
        ("--hyp recipe/eval-sft recipe/eval-base --metrics bleu,chrf", "with --metrics, give --data"),
        ("--model m --data other.jsonl --baseline recipe/eval-sft", "give --hyp both folders"),
        ("--hyp recipe/eval-sft other --out other", "would overwrite the evaluation"),
    ],
)
def test_what_cannot_be_compared_is_refused(cpl, stored, tmp_path, command, cause):
    rows = [{"src": "Other.", "ref": "Autre."}] * len(stored.sources)
    score(stored.references, write_jsonl(tmp_path / "other.jsonl", rows), metrics="chrf", out="other")
    assert cause in cpl.fails("eval", *command.split(), out=None if "--out" in command else "out")
    assert not (tmp_path / "out").exists()
