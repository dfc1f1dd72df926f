"""What a release stored opens whole, and what it left half done is finished as the release would have finished it."""

import json
import os
import shutil
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from cplcore import Translator
from tests.promises.write_release_files import COMMANDS, LOOSE, RELEASES
from tests.support.commands import read_jsonl
from tests.support.training import assert_equal_to_rounding, weights

FIRST, SECOND = (pytest.mark.parametrize("release", [name], indirect=True) for name in RELEASES)
COMMANDS = COMMANDS | {"word-marks": COMMANDS["sft"].replace("--model model", "--model marking-model")}


@pytest.fixture(autouse=True, params=RELEASES)
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / request.param, tmp_path / "files"))


@pytest.fixture
def rerun(cpl):
    """Repeat one of the release's commands into `out`, and return what it printed."""
    return lambda name, out: cpl(*COMMANDS[name].split(), out=out).err


def same_text(first, second):
    return Path(first).read_text() == Path(second).read_text()


@pytest.mark.parametrize(
    ("release", "name"),
    [*product(RELEASES, ["sft", "cpl", "full"]), *product(RELEASES[1:], ["dpo", "on-defaults"])],
    indirect=["release"],
)
def test_training_resumes_and_a_finished_run_stays_finished(rerun, name):
    printed = rerun(name, f"{name}-half")
    assert "resuming after step 1" in printed and "warning" not in printed
    assert_equal_to_rounding(Path(f"{name}-half"), Path(name))
    before = weights(Path(name))
    assert all("already finished" in rerun(name, out) for out in (name, f"{name}-half"))
    torch.testing.assert_close(weights(Path(name)), before, atol=0, rtol=0)


@SECOND
def test_rounds_go_on_with_the_values_that_they_began_with(rerun):
    assert "resuming after step 1" in rerun("rounds", "rounds-half")
    assert_equal_to_rounding(Path("rounds-half/round-1/train"), Path("rounds/round-1/train"))


@SECOND
def test_a_run_that_learned_from_a_canary_goes_on_without_it_unless_its_file_has_changed(cpl, rerun):
    shutil.copytree("canary-half", "stopped")
    for folder in ("canary-half", "stopped"):
        Path(folder, "run.json").touch()  # as it was before the checkout: newer than the corpus
    printed = rerun("canary", "canary-half")
    assert "resuming after step 1" in printed and "on other tokens" in printed
    assert json.loads(Path("canary-half/run.json").read_text())["counts"]["examples"] == 8

    os.utime("stopped/run.json", (0, 0))
    assert "other contents of --data" in cpl.fails(*COMMANDS["canary"].split(), out="stopped")


@FIRST
def test_a_run_on_wrong_tokens_goes_on_from_its_weights_with_the_right_ones(cpl, rerun):
    shutil.copytree("word-marks-half", "stopped")
    assert "on other tokens" in rerun("word-marks", "word-marks-half")
    assert "already finished" in rerun("word-marks", "word-marks")
    rerun("word-marks", "new")
    resumed, new, old = (read_jsonl(Path(out, "metrics.jsonl")) for out in ("word-marks-half", "new", "word-marks"))
    assert resumed[0] == read_jsonl(Path("stopped/metrics.jsonl"))[0]
    assert [line["tokens"] for line in resumed[1:]] == [line["tokens"] for line in new[1:]]
    assert resumed[1]["loss"] != old[1]["loss"] and resumed[1]["loss"] != new[1]["loss"]

    Path("corpus.jsonl").write_text(Path("corpus.jsonl").read_text().replace("the", "a"))
    assert "other contents of --data" in cpl.fails(*COMMANDS["word-marks"].split(), out="word-marks-half")
    Path("fewer.jsonl").write_text(Path("corpus.jsonl").read_text().partition("\n")[2])
    other = COMMANDS["word-marks"].replace("corpus.jsonl", "fewer.jsonl")
    assert "other contents of --data" in cpl.fails(*other.split(), out="stopped")


@FIRST
def test_a_run_whose_length_a_window_limited_goes_on_without_that_limit(rerun):
    path = Path("sft-half/run.json")
    path.write_text(path.read_text().replace('"max_length": 2048', '"max_length": 128'))
    assert "128" in path.read_text() and "resuming after step 1" in rerun("sft", "sft-half")
    assert json.loads(path.read_text())["settings"]["max_length"] == 2048


@FIRST
def test_a_run_goes_on_with_its_adapters_dropout(rerun):
    path = Path("sft/adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_dropout": 0.5}))
    assert "resuming after step 1" in rerun("cpl", "cpl-half")
    resumed, without = (read_jsonl(Path(out, "metrics.jsonl"))[1]["loss"] for out in ("cpl-half", "cpl"))
    assert json.loads(Path("cpl-half/run.json").read_text())["settings"]["lora_dropout"] == 0.5
    assert resumed != pytest.approx(without, rel=1e-4)


@FIRST
def test_a_full_fine_tune_that_ignored_the_models_separate_head_resumes(rerun):
    tensors = load_file("model/model.safetensors")
    save_file(tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]}, "model/model.safetensors")
    assert "this run began with a tied head" in rerun("full", "full-half")
    second, expected = (read_jsonl(Path(out, "metrics.jsonl"))[1]["loss"] for out in ("full-half", "full"))
    assert second == pytest.approx(expected, rel=1e-5)


def test_a_resumed_run_is_held_to_the_stricter_check_from_then_on(cpl, rerun):
    rerun("sft", "sft-half")
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 5.0}))
    assert "other contents of --model" in cpl.fails(*COMMANDS["sft"].split(), out="sft-half")


@pytest.mark.parametrize(
    ("name", "out", "files"),
    [
        ("sample", "sample-half", ["candidates.jsonl"]),
        ("eval", "eval-half", ["sent.txt", "ctx.txt", "table.csv"]),
        ("eval", "eval-unscored", ["sent.txt", "ctx.txt", "table.csv"]),
        ("translated.txt", "translated.txt-half", [""]),
    ],
)
def test_a_journal_is_resumed(rerun, name, out, files):
    assert "were already done" in rerun(name, out)
    assert all(same_text(Path(out, file), Path(name, file)) for file in files)


@pytest.mark.parametrize(("name", "file"), [("sample", "candidates.jsonl"), ("eval", "ctx.txt")])
def test_a_finished_folder_is_recognised_as_ours(rerun, name, file):
    before = Path(name, file).read_text()
    rerun(name, name)
    assert Path(name, file).read_text() == before


def test_a_split_and_an_export_are_recognised_as_ours(cpl):
    cpl("corpus", "corpus.jsonl", sft_sentences=1, preference_docs=0, test_docs=0, out="split")
    before = Path("export/model.safetensors").read_bytes()
    cpl("export", model="model", adapter="sft/adapter", out="export")
    assert len(Path("export/model.safetensors").read_bytes()) == len(before)


def test_candidates_give_their_pairs_again(cpl):
    cpl("sample", *LOOSE.split(), candidates="sample/candidates.jsonl", out="again")
    whole = {row["index"] for row in read_jsonl(Path("sample/candidates.jsonl")) if "cut_off" not in json.dumps(row)}
    now, then = (
        [pair for pair in read_jsonl(Path(out, "pairs.jsonl")) if pair["index"] in whole] for out in ("again", "sample")
    )
    assert now == then != []


@pytest.mark.parametrize(("model", "adapter"), [("model", "sft/adapter"), ("export", None)])
def test_an_adapter_and_an_export_translate_as_they_did(model, adapter):
    sources = [row["src"] for row in read_jsonl(Path("corpus.jsonl"))]
    translated = Translator(model, adapter, max_new_tokens=20, device="cpu").translate(sources)
    assert translated == Path("translated.txt").read_text().splitlines()


def test_finished_stages_stay_so_when_the_recipe_names_the_preset_that_they_had(cpl):
    command = COMMANDS["recipe"].split()
    assert cpl(*command, set="preset=paper", out="recipe").err.count("already finished") == 6
    assert "already finished" not in cpl(*command, only="sft", out="recipe").err


def test_a_recipes_folder_goes_on(rerun):
    assert rerun("recipe", "recipe").count("already finished") == 6
    printed = rerun("recipe", "recipe-half")
    assert printed.count("already finished") == 1 and "were already done" in printed
    assert same_text("recipe-half/eval-sft/ctx.txt", "recipe/eval-sft/ctx.txt") and not list(Path().glob("*/*.old1"))
