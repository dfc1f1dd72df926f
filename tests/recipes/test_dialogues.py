"""The recipes that set CPL beside its controls, and those that choose their rates."""

import json

import pytest

from cplcore.recipes.recipe import read_stages
from cplcore.recipes.recipe_file import read_recipe_file
from tests.recipes.test_pipeline import ROWS, SHRUNK
from tests.support.commands import ROOT, read_jsonl, write_jsonl

SYSTEMS = ["CPL", "more SFT", "NLL alone", "CPO", "DPO", "strided CPL"]


@pytest.fixture
def files(tmp_path):
    train, test = write_jsonl(tmp_path / "train.jsonl", ROWS), write_jsonl(tmp_path / "test.jsonl", ROWS[:4])
    return [f"files.train={train}", f"files.test={test}"]


@pytest.mark.parametrize(("recipe", "size"), [("dialogues", (32, 64)), ("dialogues-llm", (10, 16))])
def test_every_system_gets_the_same_steps_and_three_seeds(files, tmp_path, recipe, size):
    stages = read_stages(read_recipe_file(recipe, files), tmp_path, [])
    runs = [own.options() for own in stages if own.command == "train" and "adapter" in own.values]
    assert [run.seed for run in runs] == [1, 2, 3] * len(SYSTEMS)
    assert {(run.max_steps, run.batch_size) for run in runs} == {size}


@pytest.mark.parametrize(("recipe", "tried"), [("dialogues", [1e-4, 3e-4, 1e-3]), ("dialogues-llm", [1e-4, 3e-4])])
def test_tuning_tries_the_same_rates_for_each_system_and_never_reads_the_test_set(files, tmp_path, recipe, tried):
    tuning = str(ROOT / f"benchmarks/learning/{recipe}-tuning.toml")
    stages = read_stages(read_recipe_file(tuning, files[:1]), tmp_path, [])
    rates = [own.options().lr for own in stages if own.command == "train" and "adapter" in own.values]
    assert rates == tried * len(SYSTEMS)
    scored = {str(path) for own in stages if own.command == "eval" for path in own.options().data}
    assert scored == {str(tmp_path / "split/validation.jsonl")}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["dialogues", "dialogues-llm"])
def test_each_control_lacks_what_its_name_says(cpl, tiny, files, tmp_path, recipe):
    changes = [*SHRUNK, *files, f"model={tiny()}", "each.seed=1,2"]
    changes += ["split.sft_sentences=8", "split.preference_docs=2", "split.validation_docs=1"]
    changes += [f"{name}.max_steps=1" for name in ("cpl", "more-sft", "nll", "cpo", "dpo", "cpl-strided")]
    cpl("run", recipe, set=changes, out=(out := tmp_path / "out"))
    scores = json.loads((out / "scores.json").read_text())
    rows = [f"{name} ({condition})" for name in ("base", "joint SFT", *SYSTEMS) for condition in ("sent", "ctx")]
    assert list(scores["systems"]) == rows and scores["systems"]["CPL (ctx)"]["bleu"]["runs"] == 2
    assert "margin" in scores["pairs"]["CPL (ctx)"]["more SFT (ctx)"]["chrf"]
    step = {name: read_jsonl(out / f"{name}-seed1/metrics.jsonl")[0] for name in ("cpl", "nll", "cpo", "dpo")}
    assert "cross-best/accuracy" in step["cpl"] and "cross-best/accuracy" not in step["cpo"]
    assert abs(step["nll"]["margin"]) < 1e-6 < abs(step["cpl"]["margin"])
    # Before its first update the model is its own reference.
    assert step["dpo"]["margin"] == pytest.approx(0, abs=1e-5)
