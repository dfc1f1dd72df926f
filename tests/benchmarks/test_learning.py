"""The experiments of docs/learning.md are what they claim to be. The texts are model-written."""

import json
import subprocess
import sys

import pytest

from benchmarks.learning import gender, house_rule
from tests.support.commands import ROOT, read_jsonl, write_jsonl
from tests.support.evaluation import scores_in
from tests.support.tiny_models import DEMO


@pytest.mark.parametrize(
    ("about_him", "about_her"),
    [
        ("He taught himself in his shed.", "She taught herself in her shed."),
        ("They gave him a prize, and thanked him.", "They gave her a prize, and thanked her."),
        ("His theme helped the heirs.", "Her theme helped the heirs."),
    ],
)
def test_a_swapped_item_is_about_the_other_gender(about_him, about_her):
    he = gender.Item("a", about_him, "A cook.", "Ein Koch.", "Eine Köchin.")
    she = gender.Item("a-swapped", about_her, "A cook.", "Eine Köchin.", "Ein Koch.")
    assert list(gender.in_both_genders([he])) == [he, she] and she.swapped()[1:] == he[1:]
    assert (he.is_feminine, she.is_feminine) == (False, True)


def test_without_a_pronoun_the_reference_tells_the_gender_and_nothing_is_swapped():
    item = gender.Item("a", "It rained.", "A cook.", "Eine Köchin.", "Ein Küchenmeister.")
    assert item.is_feminine and not item.swapped().is_feminine and list(gender.in_both_genders([item])) == [item]


@pytest.mark.parametrize(
    ("formal", "informal"),
    [
        ("Möchten Sie Ihre Pizza abholen?", "Möchtest du deine Pizza abholen?"),
        ("Wenn Sie Hilfe brauchen, können Sie anrufen.", "Wenn du Hilfe brauchst, kannst du anrufen."),
        ("Ich schicke Ihnen die Karten, die Sie bestellt haben.", "Ich schicke dir die Karten, die du bestellt hast."),
    ],
)
def test_the_measure_of_quality_is_blind_to_the_register_but_not_to_the_content(formal, informal):
    same, shorter = house_rule.chrf_with_you(["", ""], [informal, " ".join(informal.split()[:3])], [formal, formal])
    assert same == 1 and shorter < 0.7


@pytest.mark.slow
@pytest.mark.parametrize("experiment", [gender, house_rule], ids=["gender", "house rule"])
def test_tuning_never_translates_the_test_set_and_each_system_is_what_its_name_says(
    experiment, tiny, tmp_path, monkeypatch
):
    def corpus(name, size):
        texts = [(f"He {name} {n}.", f"Are you the {name}ing cook {n}? " * 6) for n in range(size)]
        sides = {"ref": "Sind Sie der Koch?", "flipped": "Sind Sie die Köchin?"}
        rows = [{"doc": n, "src": src, **sides} for n, both in enumerate(texts) for src in both]
        return write_jsonl(
            tmp_path / name, [row | {"ref": row["ref"] * (n % 2 or is_chat)} for n, row in enumerate(rows)]
        )

    is_chat, out = experiment is house_rule, tmp_path / "out"
    for name in ("SFT_ITEMS", "VALIDATION_ITEMS", "SFT_SENTENCES", "VALIDATION_SENTENCES"):
        monkeypatch.setattr(experiment, name, 2, raising=False)
    changes = [f"model={tiny(terse=True)}", "max_new_tokens=6", "sft.max_steps=1", "tuned.max_steps=1", "each.seed=1"]
    # A stage with a metric of our own starts a new process, so just one keeps them.
    changes += ["sample.metric=chrf", "sample.min_margin=0", 'eval.metrics=["chrf"]', "resamples=100"]
    changes += ["each.method=CPL,CPO,NLL"]
    words = ["", corpus("train", 8), corpus("test", 3), "--out", out, "--set", *changes]
    for more, translated in ((["--tune", "1e-3"], "train"), ([], "test")):
        monkeypatch.setattr(sys, "argv", list(map(str, words + more)))
        experiment.main()
        assert all(
            translated in src for src in json.loads((out / "eval-CPL-seed1/details.json").read_text())["sources"]
        )
    assert {"SFT (ctx)", "CPL (ctx)"} < scores_in(out)["systems"].keys()

    step = {name: read_jsonl(out / f"tuned-{name}-seed1/metrics.jsonl")[0] for name in ("CPL", "NLL", "CPO")}
    assert [any("cross" in key for key in step[name]) for name in ("CPL", "CPO")] == [True, False]
    assert abs(step["NLL"]["margin"]) < 1e-6 < abs(step["CPL"]["margin"])
    assert not is_chat or "Koch" not in (out / "sft.jsonl").read_text() + (out / "preference.jsonl").read_text()


@pytest.mark.slow
def test_from_scratch_ours_learns_as_transformers_does(tmp_path):
    words = f"-m benchmarks.learning.scratch {DEMO['test']} {DEMO['test']} --tgt-lang fr --steps 150 --width 64"
    words += f" --layers 1 --vocab-size 400 --systems Transformer transformers --out {tmp_path}"
    subprocess.run([sys.executable, *words.split()], cwd=ROOT, check=True)
    ours, theirs = json.loads((tmp_path / "result.json").read_text())["runs"]
    assert ours["parameters"] == theirs["parameters"] and min(ours["chrf"], theirs["chrf"]) > 25
