"""A recipe keeps its processes and models from stage to stage, and each stage still gives what its command gives."""

import json
import os
import re
import shutil
import signal
import time
from contextlib import suppress

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from cplcore.metrics.comet import CometCheckpoint
from cplcore.model.checkpoint import Checkpoint
from cplcore.recipes.recipe_file import read_recipe_file
from cplcore.recipes.stages import read_stages
from cplcore.runtime import devices
from tests.support.commands import finish, read_jsonl, start, write_jsonl
from tests.support.tiny_comet import write_tiny_comet
from tests.support.tiny_models import DEMO
from tests.support.training import assert_identical

# Each stage follows one that left the decoder in another state: trained, merged, sharded, or of another type.
RECIPE = """
[common]
src_lang = "en"
tgt_lang = "fr"
data = "corpus.jsonl"
device = "cpu"
max_steps = 2
batch_size = 4
lr = 3e-3
max_new_tokens = 6
resamples = 100
metric = "chrf"
min_words = 0
min_score = -9
min_margin = 0
max_margin = 9

[stages]
sft = { command = "train", objective = "sft", activation_checkpointing = true }
sample = { command = "sample", adapter = "@sft/adapter" }
other = { command = "train", objective = "sft", lora_rank = 4, seed = 1 }
cpl = { command = "train", objective = "cpl", adapter = "@sft/adapter", data = "@sample/pairs.jsonl" }
eval-cpl = { command = "eval", adapter = "@cpl/adapter", cxmi = true }
full = { command = "train", objective = "sft", lora_rank = 0 }
eval-full = { command = "eval", model = "@full/model", cxmi = true }
eval-base = { command = "eval", cxmi = true }
eval-narrow = { command = "eval", dtype = "bfloat16", cxmi = true }
"""


RECORD_STARTS = """
import os
if "RANK" in os.environ and "template_process" not in open("/proc/self/cmdline").read():
    with open(os.path.join(os.path.dirname(__file__), "starts"), "a") as file:
        print(os.environ["RANK"], file=file)
"""


@pytest.fixture
def recipe(tiny, tmp_path):
    """Options for `cpl run`, whose model gives a warning as it is opened."""
    model = shutil.copytree(tiny(), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    save_file(tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]}, model / "model.safetensors")
    write_jsonl(tmp_path / "corpus.jsonl", read_jsonl(DEMO["test"])[2:6])
    (tmp_path / "recipe.toml").write_text(RECIPE)
    return {"recipe": tmp_path / "recipe.toml", "set": [f"model={model}"], "out": tmp_path / "out"}


def stages_of(recipe):
    return read_stages(read_recipe_file(str(recipe["recipe"]), recipe["set"]), recipe["out"], [])


def run(cpl, recipe, *changes, **options):
    return cpl("run", recipe["recipe"], set=[*recipe["set"], *changes], out=recipe["out"], **options)


def assert_same_output(stage, alone):
    if stage.command == "train":
        return assert_identical(stage.folder, alone)
    name = "candidates.jsonl" if stage.command == "sample" else "details.json"
    assert (stage.folder / name).read_bytes() == (alone / name).read_bytes(), stage.name


def warnings_in(text):
    return re.findall(r"warning: .*", text)


def record_calls(monkeypatch, cls, method):
    """Return a list that gets the object's name at each call of the method."""
    names, original = [], getattr(cls, method)
    monkeypatch.setattr(cls, method, lambda self, *arguments: names.append(self.name) or original(self, *arguments))
    return names


def test_each_stage_gives_the_bits_and_the_warnings_of_its_command(cpl, recipe, tmp_path, monkeypatch):
    loads = record_calls(monkeypatch, Checkpoint, "new_network")
    run(cpl, recipe)
    assert [os.path.relpath(name, tmp_path) for name in loads] == ["model", "out/full/model", "model", "model"]
    for stage in stages_of(recipe):
        printed = cpl(stage.command, **stage.values, out=tmp_path / stage.name)
        assert_same_output(stage, tmp_path / stage.name)
        assert warnings_in(stage.folder.with_suffix(".log").read_text()) == warnings_in(printed.err) != []


@pytest.mark.slow
def test_two_ranks_start_once_and_give_the_bits_of_the_commands(recipe, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(RECORD_STARTS)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    finish(start(f"run {recipe['recipe']} --ranks=2", set=recipe["set"], out=recipe["out"]))
    assert (tmp_path / "starts").read_text().count("\n") == 2
    stages = stages_of(recipe)
    for stage in stages:
        assert "\0" not in (log := stage.folder.with_suffix(".log").read_text())
        assert log.count("differs from the embedding") == (stage.name != "eval-full")
    for stage in (stage for stage in stages if stage.name in ("cpl", "eval-base")):
        finish(start(stage.command, ranks=2, **stage.values, out=tmp_path / stage.name))
        assert_same_output(stage, tmp_path / stage.name)


@pytest.mark.parametrize("both_fit", [True, False])
def test_comet_is_loaded_once_and_the_model_stays_if_both_fit(cpl, recipe, tmp_path, monkeypatch, both_fit):
    comet = write_tiny_comet(tmp_path / "comet")
    loads = record_calls(monkeypatch, Checkpoint, "new_network")
    comet_loads = record_calls(monkeypatch, CometCheckpoint, "load")
    monkeypatch.setattr(devices, "free_bytes", lambda _: 2**40 * both_fit)
    run(cpl, recipe, "metric=comet-mean", "metrics=comet,d-comet", f"metric_models=comet={comet}", only="eval-cpl")
    assert (len(loads), len(comet_loads)) == (1 if both_fit else 3, 1)


@pytest.mark.slow
def test_a_users_metric_keeps_nothing_for_a_later_stage(cpl, recipe, tmp_path, monkeypatch):
    code = "calls = []\ndef count(sources, *_):\n    calls.append(1)\n    return [len(calls)] * len(sources)\n"
    (tmp_path / "forgetful.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    run(cpl, recipe, "metrics=forgetful:count", only="eval-base,eval-narrow")
    systems = json.loads((recipe["out"] / "scores.json").read_text())["systems"]
    assert [systems[f"eval-{name} (sent)"]["forgetful:count"]["score"] for name in ("base", "narrow")] == [100, 100]


def test_a_stages_peak_memory_leaves_out_what_came_before(cpl, recipe):
    torch.ones(2**28)  # a gigabyte, which is freed at once
    before = devices.peak_memory_bytes(torch.device("cpu"))
    run(cpl, recipe, only="sft")
    assert read_jsonl(recipe["out"] / "sft/metrics.jsonl")[0]["peak_memory_gb"] < before / 1e9 - 0.5


def test_the_records_and_the_report_give_each_stages_time(cpl, recipe):
    with recipe["recipe"].open("a") as file:
        file.write('merged = { command = "export", adapter = "@sft/adapter" }\nsplit = { command = "corpus" }\n')
    sizes = ["split.sft_sentences=1", "split.preference_docs=0", "split.test_docs=0"]
    printed = run(cpl, recipe, *sizes, only="eval-cpl,merged,split").out
    for name in ("sft", "sample", "cpl", "eval-cpl", "merged", "split"):
        seconds = json.loads((recipe["out"] / name / "run.json").read_text())["seconds"]
        assert list(seconds) == ["loading", "work"] and min(seconds.values()) >= 0
        assert re.search(rf"^{name} +{seconds['loading']:.1f} +{seconds['work']:.1f} ", printed, re.M)
    assert "Time in seconds" in (recipe["out"] / "report.html").read_text()
    assert run(cpl, recipe, *sizes, only="eval-cpl,merged,split").out == printed  # finished stages keep their times


@pytest.mark.slow
def test_a_stage_on_two_ranks_fails_without_a_traceback(demo):
    demo["set"] += ["sft.max_length=5"]
    printed = finish(start("run demo --ranks=2", **demo, only="sft"), 2)
    assert "longer than --max-length 5" in printed and "stage sft failed" in printed and "Traceback" not in printed
    assert "longer than --max-length 5" in (demo["out"] / "sft.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "victim", "number"),
    [
        ("training", "run", signal.SIGKILL),
        ("starting", "run", signal.SIGKILL),
        ("training", "launcher", signal.SIGKILL),
        ("training", "run", signal.SIGTERM),
    ],
)
def test_no_process_of_a_stage_outlives_the_run(demo, moment, victim, number):
    demo["set"] += ["sft.max_steps=100000", "sft.epochs=100000"]
    process = start("run demo --ranks=2", **demo, only="sft")
    run = psutil.Process(process.pid)

    def launchers():
        with suppress(psutil.Error):
            return [child for child in run.children() if "cplcore.recipes.workers" in child.cmdline()]

    while not (any(demo["out"].glob("sft/checkpoints/step-*")) if moment == "training" else launchers()):
        assert process.poll() is None
        time.sleep(0.01)
    stage = run.children(recursive=True)
    assert len(stage) >= (3 if moment == "training" else 1)
    (run if victim == "run" else launchers()[0]).send_signal(number)
    finish(process, None)

    def is_alive(member):
        with suppress(psutil.NoSuchProcess):
            return member.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 60
    while any(map(is_alive, stage)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    log = demo["out"] / "sft.log"
    assert (log.exists() and "stopped and saved after step" in log.read_text()) == (number == signal.SIGTERM)
