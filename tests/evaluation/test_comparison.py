"""Is this system better than that one, and are its outputs sound? The texts are model-written."""

import math

import numpy as np
import pytest

from cplcore import Model, evaluate, score
from cplcore.evaluation.comparison import five_bins
from cplcore.evaluation.report import Report
from cplcore.evaluation.results import Evaluation, joined_evaluation
from tests.support.commands import write_jsonl
from tests.support.evaluation import (
    CHAT,
    CHAT_SYSTEMS,
    CHAT_TURNS,
    RELEASE_1,
    Page,
    by_length,
    report_with_an_undefined_metric,
    scores_in,
    students_margin,
    write_text,
)


def test_a_direction_that_is_too_long_is_named_wherever_scores_are_shown(cpl, tmp_path):
    rows = [{"src": f"Hello {n}", "ref": "Hallo", "lp": "en-de"} for n in range(4)]
    rows += [{"src": f"Thanks {n}", "ref": "非常感谢你", "lp": "en-zh"} for n in range(2)]
    hyp = write_text(tmp_path / "long", ["Hallo", "", "Hello 2", "Hallo Welt", *["非常非常感谢你们"] * 2])
    printed = cpl("eval", hyp=hyp, data=write_jsonl(tmp_path / "mix.jsonl", rows), resamples=100, out=tmp_path)

    def checks(ratio, share):
        shares = {"cut off": None, "empty": share, "copied": share}
        return {"length_ratio": ratio, "relative_to": "references", "shares": shares}

    directions = {"en-de": checks(1, 1 / 4), "en-zh": checks(1.6, 0)}
    assert scores_in(tmp_path)["checks"] == {"long": checks(36 / 30, 1 / 6) | {"directions": directions}}
    warning = "long is 1.60 times as long as its references in en-zh"
    assert f"warning: {warning}\n" in printed.err and f"{warning}." in Page(tmp_path / "report.html").texts
    for text in (printed.out, *((tmp_path / f"table.{suffix}").read_text() for suffix in ("md", "tex"))):
        assert all(shown in text for shown in ("! 1.60", "25.0", "16.7", "characters")) and "! 1.00" not in text


def test_without_references_the_length_is_compared_with_the_baselines(caplog):
    rows = [{"src": "Thank you"}, {"src": "Good luck"}]
    checks = score({"old": ["谢谢", "加油"], "new": ["谢谢你们", "加油加油"]}, rows, metrics=by_length).scores["checks"]
    assert (checks["old"]["relative_to"], checks["old"]["length_ratio"]) == ("sources", 4 / 16)
    assert "new is 2.00 times as long as the baseline" in caplog.text and "old is" not in caplog.text


def test_cut_off_outputs_are_counted_by_direction(tiny, tmp_path):
    model = Model(tiny(), device="cpu")
    options = {"metrics": "chrf", "max_new_tokens": 2, "resamples": 100, "condition": "sent"}
    assert evaluate(model, CHAT[:3], **options, out=tmp_path).scores["counts"]["sent"]["cut off"] == 3
    evaluation = Evaluation.read(tmp_path)
    output = evaluation.outputs["sent"]
    assert output.cut_off == [True] * 3

    def shares(evaluation):
        checks = Report({"": evaluation}, [], True).scores["checks"]["sent"]
        return [part["shares"]["cut off"] for part in (checks, *checks["directions"].values())]

    output.cut_off, output.counts["cut off"] = [False, True, False], 1
    assert shares(evaluation) == [1 / 3, 0, 1 / 2]
    old = Evaluation.read(RELEASE_1 / "eval")  # which has a count, and does not say which segments
    share = old.outputs["sent"].counts["cut off"] / len(old.sources)
    assert share > 0 and shares(joined_evaluation({"a": old, "b": old})) == [share, None, None]


def test_verdicts_follow_the_interval_and_the_metrics_sense(tmp_path):
    lengths = np.random.default_rng(0).integers(20, 40, (2, 60))
    lengths = {"old": lengths[0], "noise": lengths[1], "longer": lengths[0] + lengths[1] // 8, "same": lengths[0]}
    systems = {name: ["x" * n for n in row] for name, row in lengths.items()}
    rows = [{"doc": str(n), "src": "s", "ref": "r" * 15} for n in range(60)]
    report = report_with_an_undefined_metric(systems, rows, tmp_path, resamples=3000)
    differences = report.scores["differences"]
    assert {
        name: [gap["verdict"] for gap in difference["metrics"].values()] for name, difference in differences.items()
    } == {
        "noise": ["cannot tell", "cannot tell", "undefined"],
        "longer": ["better", "worse", "undefined"],
        "same": ["cannot tell", "cannot tell", "undefined"],
    }
    for name in ("noise", "longer"):
        gap, gains = differences[name]["metrics"]["by_length"], lengths[name] - lengths["old"]
        assert gap["difference"] == pytest.approx(gains.mean())
        assert gap["margin"] == pytest.approx(students_margin(gains), rel=0.07)
        assert f"{gap['difference']:+.2f} ±{gap['margin']:.2f}  {gap['verdict']}" in str(report)

    few = score({name: systems[name][:5] for name in ("old", "longer")}, rows[:5], metrics=by_length).scores
    gap = few["differences"]["longer"]["metrics"]["by_length"]
    assert gap["difference"] > gap["margin"] and gap["verdict"] == "cannot tell"


@pytest.mark.parametrize(
    ("hyp", "baseline"), [("short whole", "whole"), ("short whole", "a/whole"), ("short", "a/whole")]
)
def test_the_baseline_is_a_name_a_path_or_a_further_file(cpl, tmp_path, monkeypatch, hyp, baseline):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").mkdir()
    paths = {name: write_text(tmp_path / "a" / name, texts) for name, texts in CHAT_SYSTEMS.items()}
    data = write_jsonl(tmp_path / "chat.jsonl", CHAT)
    cpl("eval", hyp=[paths[name] for name in hyp.split()], baseline=baseline, data=data, resamples=100, out=tmp_path)
    scores = scores_in(tmp_path)
    ((name, difference),) = scores["differences"].items()
    assert (name, difference["against"], scores["bins"]["short"]["against"]) == ("short", "whole", "whole")
    for direction in CHAT_TURNS:
        tested = scores["directions"][direction]["short"]["chrf"]["against"]["whole"]
        assert difference["directions"][direction]["chrf"] == tested | {"verdict": "worse"}


def test_the_bins_have_the_papers_edges():
    gains = [1.0, 0.99, 0.5, 0.49, 0, -0.49, -0.5, -0.99, 100 * 0.57 - 100 * 0.58, -3, -9, math.nan]
    assert five_bins(gains) == {"clearly better": 1, "better": 2, "on par": 3, "worse": 2, "clearly worse": 3}
