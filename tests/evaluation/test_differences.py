"""Is this system better than that one, and are its outputs sound? The texts are model-written."""

import math
import shutil
import unicodedata

import numpy as np
import pytest

from cplcore import Model, evaluate, read_corpus, score
from cplcore.evaluation.comparison import length_ratio
from cplcore.evaluation.joining import joined_evaluation
from cplcore.evaluation.report.report import Report
from cplcore.evaluation.results import Evaluation
from tests.evaluation.test_directions import CHAT, TURNS, students_margin
from tests.evaluation.test_report import Page
from tests.support.commands import ROOT, write_jsonl
from tests.support.evaluation import scores_in, write_text

RELEASE = ROOT / "tests/promises/0bf7843"
SYSTEMS = {
    "short": [row["ref"][: 5 + n % 3] for n, row in enumerate(CHAT)],
    "whole": [row["ref"] for row in CHAT],
    "mixed": [row["ref"] + "x" * (n % 5) if n % 2 else row["ref"][n % 7 :] for n, row in enumerate(CHAT)],
}


def by_length(sources, outputs, references):
    return [len(text) / 100 for text in outputs]


def distance(sources, outputs, references):
    return [abs(len(text) - len(reference)) / 100 for text, reference in zip(outputs, references, strict=True)]


by_length.needs_reference = False


def with_an_undefined_metric(systems, rows, out, **options):
    """Such as the accuracy of names in a text that has none. For `distance`, lower is better."""
    score(systems, rows, metrics=[by_length, distance], out=out, **options)
    evaluation = Evaluation.read(out)
    evaluation.lower_is_better = ["distance"]
    for output in evaluation.outputs.values():
        missing = output.scores["distance"].model_copy(update={"score": math.nan})
        output.scores["names"] = missing.model_copy(update={"directions": dict.fromkeys(TURNS, missing)})
    return Report({"": evaluation}, [""], own_folder=True)


@pytest.mark.parametrize(
    ("texts", "rows", "expected"),
    [
        (["Guten Tag , Welt !"], [("Hello", "Guten Tag, Welt!")], 1),
        (["我们散步了很久。"], [("We walked.", "我们散步。")], 8 / 5),
        ([unicodedata.normalize("NFD", "été 한국")], [("x", "été 한국")], 1),
        (["ab", "", "not counted"], [("x", "abc"), ("y", "de"), ("z", None)], 2 / 5),
        (["abc", "def"], [("ab", None), ("cd", None)], 6 / 4),
    ],
)
def test_the_length_ratio(texts, rows, expected):
    assert length_ratio(texts, read_corpus([{"src": src, "ref": ref} for src, ref in rows])) == expected


def test_a_direction_that_is_too_long_is_named_wherever_scores_are_shown(cpl, tmp_path):
    rows = [{"src": f"Hello {n}", "ref": "Hallo", "lp": "en-de"} for n in range(4)]
    rows += [{"src": f"Thanks {n}", "ref": "非常感谢你", "lp": "en-zh"} for n in range(2)]
    hyp = write_text(tmp_path / "long", ["Hallo", "", "Hello 2", "Hallo Welt", *["非常非常感谢你们"] * 2])
    printed = cpl("eval", hyp=hyp, data=write_jsonl(tmp_path / "mix.jsonl", rows), resamples=100, out=tmp_path)

    def figures(ratio, share):
        shares = {"cut off": None, "empty": share, "copied": share}
        return {"length_ratio": ratio, "relative_to": "references", "shares": shares}

    directions = {"en-de": figures(1, 1 / 4), "en-zh": figures(1.6, 0)}
    assert scores_in(tmp_path)["checks"] == {"long": figures(36 / 30, 1 / 6) | {"directions": directions}}
    warning = "long is 1.60 times as long as its references in en-zh"
    assert f"warning: {warning}\n" in printed.err and f"{warning}." in Page(tmp_path / "report.html").texts
    for text in (printed.out, *((tmp_path / f"table.{suffix}").read_text() for suffix in ("md", "tex"))):
        assert all(shown in text for shown in ("! 1.60", "25.0", "16.7", "characters")) and "! 1.00" not in text


def test_without_references_only_the_baseline_can_show_a_drift(caplog):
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
        return [own["shares"]["cut off"] for own in (checks, *checks["directions"].values())]

    output.cut_off, output.counts["cut off"] = [False, True, False], 1
    assert shares(evaluation) == [1 / 3, 0, 1 / 2]
    old = Evaluation.read(RELEASE / "eval")  # which has a count, and does not say which segments
    share = old.outputs["sent"].counts["cut off"] / len(old.sources)
    assert share > 0 and shares(joined_evaluation({"a": old, "b": old})) == [share, None, None]


def test_verdicts_follow_the_interval_and_the_metrics_sense(tmp_path):
    lengths = np.random.default_rng(0).integers(20, 40, (2, 60))
    lengths = {"old": lengths[0], "noise": lengths[1], "longer": lengths[0] + lengths[1] // 8, "same": lengths[0]}
    systems = {name: ["x" * n for n in own] for name, own in lengths.items()}
    rows = [{"doc": str(n), "src": "s", "ref": "r" * 15} for n in range(60)]
    report = with_an_undefined_metric(systems, rows, tmp_path, resamples=3000)
    differences = report.scores["differences"]
    assert {name: [gap["verdict"] for gap in own["metrics"].values()] for name, own in differences.items()} == {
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
    paths = {name: write_text(tmp_path / "a" / name, texts) for name, texts in SYSTEMS.items()}
    data = write_jsonl(tmp_path / "chat.jsonl", CHAT)
    cpl("eval", hyp=[paths[name] for name in hyp.split()], baseline=baseline, data=data, resamples=100, out=tmp_path)
    scores = scores_in(tmp_path)
    ((name, own),) = scores["differences"].items()
    assert (name, own["against"], scores["bins"]["short"]["against"]) == ("short", "whole", "whole")
    for direction in TURNS:
        tested = scores["directions"][direction]["short"]["chrf"]["against"]["whole"]
        assert own["directions"][direction]["chrf"] == tested | {"verdict": "worse"}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RELEASE / "recipe", "recipe")
    return Evaluation.read(tmp_path / "recipe/eval-sft")


def test_two_models_folders_compare_as_they_did_in_their_recipe(cpl, stored, tmp_path):
    hyp, then = ["recipe/eval-base", "recipe/eval-sft"], scores_in(tmp_path / "recipe")
    cpl("eval", hyp=hyp, baseline="eval-sft", out="kept")
    own = [write_text(tmp_path / "mine", stored.references)]
    corpus = {"data": RELEASE / "corpus.jsonl", "tgt_lang": "fr", "resamples": 100}
    cpl("eval", hyp=hyp + own, baseline="eval-sft", **corpus, out="again")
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
