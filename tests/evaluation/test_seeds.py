"""The mean of several runs, against sacrebleu, statistics and a plain bootstrap. The texts are random letters."""

import random
from statistics import mean, stdev

import numpy as np
import pytest
from sacrebleu.metrics import CHRF

from cplcore.evaluation.report.report import Report
from cplcore.evaluation.results import Accuracy, Estimate, Evaluation
from cplcore.evaluation.seeds import mean_of_seeds
from cplcore.runtime.errors import UserError
from tests.support.commands import write_jsonl
from tests.support.evaluation import LANGUAGES, write_text

DOCUMENTS, SENTENCES, RESAMPLES = 100, 3, 3000


def test_the_mean_its_deviation_and_its_intervals(cpl, tmp_path):
    chance = random.Random(0)
    references = ["".join(chance.choices("abcdefghijklmnop", k=30)) for _ in range(DOCUMENTS * SENTENCES)]
    rows = [{"doc": f"d{n // SENTENCES}", "src": f"line {n}", "ref": text} for n, text in enumerate(references)]
    data, hardness = write_jsonl(tmp_path / "test.jsonl", rows), [chance.randrange(8) for _ in range(DOCUMENTS)]
    texts, evaluations = {}, {}
    for system in ("old", "new"):
        runs = {}
        for seed in (1, 2, 3):
            lost = [own + chance.randrange(10) + seed * (system == "old") for own in hardness]
            texts[system, seed] = [text[lost[n // SENTENCES] :] for n, text in enumerate(references)]
            hyp, out = write_text(tmp_path / "hyp", texts[system, seed]), tmp_path / f"{system}{seed}"
            cpl("eval", hyp=hyp, data=data, metrics="chrf", resamples=RESAMPLES, **LANGUAGES, out=out)
            runs[str(seed)] = Evaluation.read(out)
        evaluations[system] = mean_of_seeds(system, runs)
    scores = Report(evaluations, ["old"], own_folder=False).scores

    chrf, resampled = CHRF(), {}
    draws = np.random.default_rng(1).integers(DOCUMENTS, size=(RESAMPLES, DOCUMENTS))
    for system in evaluations:
        runs = [texts[system, seed] for seed in (1, 2, 3)]
        own, checks = scores["systems"][f"{system} (hyp)"]["chrf"], scores["checks"][f"{system} (hyp)"]
        values = [chrf.corpus_score(run, [references]).score for run in runs]
        assert (own["score"], own["sd"], own["runs"]) == pytest.approx((mean(values), stdev(values), 3))
        ratios = [len("".join(run)) / len("".join(references)) for run in runs]
        assert (checks["length_ratio"], checks["sd"]) == pytest.approx((mean(ratios), stdev(ratios)))
        counts = np.array([chrf._extract_corpus_statistics(run, [references]) for run in runs])
        by_document = counts.reshape(3, DOCUMENTS, SENTENCES, -1).sum(2)
        resampled[system] = np.array(
            [np.mean([chrf._compute_f_score(run[drawn].sum(0).tolist()) for run in by_document]) for drawn in draws]
        )
        # The two bootstraps draw differently, hence the tolerance.
        assert own["margin"] == pytest.approx(np.ptp(np.quantile(resampled[system], [0.025, 0.975])) / 2, rel=0.07)
    gaps, gap = resampled["new"] - resampled["old"], scores["differences"]["new (hyp)"]["metrics"]["chrf"]
    assert gap["margin"] == pytest.approx(np.ptp(np.quantile(gaps, [0.025, 0.975])) / 2, rel=0.07)
    assert gap["difference"] == pytest.approx(gaps.mean(), abs=0.05) and gap["verdict"] == "better"


def run_with(score, sample="same"):
    estimate = Estimate(score=score, deviations=[-1, 1], sample=sample)
    accuracy = Accuracy(test_set="set", part="all", items=10, by_context={"ctx": estimate})
    return Evaluation(contrastive=[accuracy], cxmi={"own document": estimate, "other document": estimate})


@pytest.mark.parametrize(("second", "expected"), [(70, (60, stdev([50, 70]))), (float("nan"), (None, None))])
def test_context_figures_have_a_mean_unless_a_run_is_undefined(second, expected):
    evaluation = mean_of_seeds("model", {"1": run_with(50), "2": run_with(second)})
    report = Report({"model": evaluation}, [], own_folder=False)
    for own in (
        report.scores["contrastive"]["model"]["set"]["all"]["ctx"],
        report.scores["cxmi"]["model"]["own document"],
    ):
        assert (own["score"], own["sd"]) == pytest.approx(expected)
    assert "ctx sd" in str(report) and "own document sd" in str(report)


def test_runs_on_different_test_sets_have_no_mean():
    with pytest.raises(UserError, match="the seeds of model differ in their test set"):
        mean_of_seeds("model", {"1": run_with(50), "2": run_with(70, "other")})
