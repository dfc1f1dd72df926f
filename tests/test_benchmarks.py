"""The benchmarks run, and compare like with like. Nothing here looks at a time."""

import json
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest

from benchmarks import families, mix, models, window
from benchmarks.training import workload
from cplcore.model.config import DecoderConfig
from cplcore.model.decoder import Decoder
from tests.support.commands import ROOT, flags, read_jsonl, shared
from tests.support.tiny_models import DEMO, SMOLLM


def run_benchmark(words, tmp_path):
    out = tmp_path / "result.json"
    done = subprocess.run([sys.executable, *words.split(), "--out", out], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(out.read_text())


@pytest.mark.parametrize(("name", "billions"), [("Qwen3-4B", 4.02), ("Qwen3-8B", 8.19), ("Llama-3-8B", 8.03)])
def test_the_shapes_have_the_published_sizes(name, billions):
    model = Decoder.empty(models.shape_config(models.SHAPES[name]))
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e9, 2) == billions


@pytest.mark.parametrize("name", ["Qwen3-4B", "Qwen3-8B"])
def test_the_shapes_are_those_of_the_real_configs(name):
    ours, real = (
        vars(models.shape_config(models.SHAPES[name])),
        vars(DecoderConfig.read(shared(f"models/{name.lower()}"))),
    )
    assert ours | {"max_positions": 0} == real | {"max_positions": 0}


def test_the_built_in_workload_is_like_the_real_one():
    real = workload.from_file(shared("cpl-wmt22/pairs.jsonl"), str(shared("models/qwen3-8b")))
    built_in = workload.built_in(len(real), 150_000)
    assert workload.describe(built_in) == pytest.approx(workload.describe(real), rel=0.06)


def test_a_slice_has_the_whole_files_token_ratio():
    everything = workload.from_file(shared("cpl-wmt22/pairs.jsonl"), SMOLLM)
    assert workload.describe(workload.typical_slice(everything, 12))["token_ratio"] == pytest.approx(2.6, abs=0.05)


def test_prefill_is_counted_in_sorted_passes_within_the_budget():
    prompts = [np.array([*own, 0], np.int32) for own in ([1, 2, 3, 5], [7, 8], [1, 2, 3, 4], [1, 2, 6])]
    assert [window.prefill_tokens(prompts, budget) for budget in (1, 7, 99)] == [13, 10, 8]


def test_the_window_benchmark_counts_what_training_feeds(cpl, tiny, tmp_path, monkeypatch):
    for side in ("src", "ref"):
        (tmp_path / side).write_text("<d>\n" + "".join(row[side] + "\n" for row in read_jsonl(DEMO["sft"])))
    shared_options = {"data": tmp_path / "src", "ref": tmp_path / "ref", "src_lang": "en", "tgt_lang": "fr"}
    shared_options |= {"context_stride": 256, "micro_batch_tokens": 1500, "batch_size": 30}
    own = {"tokenizer": tiny(), "out": tmp_path / "result.json"}
    monkeypatch.setattr(sys, "argv", ["window", *flags(shared_options | own)])
    window.main()
    cpl("train", objective="sft", model=tiny(), shuffle="runs", **shared_options, out=tmp_path / "sft")
    fed = sum(line["tokens"] for line in read_jsonl(tmp_path / "sft/metrics.jsonl"))
    result = json.loads(own["out"].read_text())
    assert result["tokens"]["strides and runs"]["SFT, ranks: 1"] == fed
    assert result["of_the_papers"]["SFT, ranks: 1"] < 0.7


@pytest.mark.slow
def test_training_systems_agree_on_the_loss(tmp_path):
    words = "-m benchmarks.training --model tiny --batch-size 6 --peer-batch-sizes 2 --repeats 1 --ablation --profile"
    systems = run_benchmark(f"{words} --libraries --peak-tflops 1", tmp_path)["systems"]
    assert len(systems) == 7 and all(row["loss_error"] < 1e-5 for row in systems.values())
    assert systems["ours"]["mfu"] == systems["ours"]["tflops_a_device"] > 0
    assert json.loads((tmp_path / "result.rank0.trace.json").read_text())["traceEvents"]


def test_the_mix_benchmark_changes_nothing_but_the_labels(tiny, tmp_path):
    rows = read_jsonl(DEMO["test"])
    for name, key in {"c.en": "src", "c.fr": "ref", "c.de": "src", "ids": "doc"}.items():
        (tmp_path / name).write_text("".join(row[key] + "\n" for row in rows))
    files = {"data": tmp_path / "c.en", "ref": [tmp_path / "c.fr", tmp_path / "c.de"], "docs": tmp_path / "ids"}
    arguments = Namespace(**files, model=tiny(), sentences=2, repeats=1)
    mixed, single = mix.corpora(arguments).values()
    assert [(own.src, own.ref) for own in mixed] == [(own.src, own.ref) for own in single]
    assert [{own.tgt_lang for own in corpus} for corpus in (mixed, single)] == [{"fr", "de"}, {"fr"}]
    of_mix, of_one = mix.measure(arguments).values()
    assert 1 < of_mix["prefill"] / of_one["prefill"] < 1.2


@pytest.mark.parametrize(("name", "billions"), [("Gemma 2 2B", 2.61), ("Gemma 3 4B", 3.88), ("Aya Expanse 8B", 8.03)])
def test_the_families_have_the_published_sizes(name, billions):
    model = Decoder.empty(models.shape_config(families.MODELS[name]))
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e9, 2) == billions


def test_a_family_is_timed_and_counted_beside_its_llama(tmp_path, monkeypatch):
    monkeypatch.setitem(families.MODELS, "Gemma 2 2B", families.shrunk(families.MODELS["Gemma 2 2B"], 32))
    options = ["--models", "Gemma 2 2B", "--shrink", "0", "--repeats", "1", "--out", str(tmp_path / "result.json")]
    monkeypatch.setattr(sys, "argv", ["families", *options])
    families.main()
    (row,) = json.loads((tmp_path / "result.json").read_text())["models"].values()
    assert row["ratio"] == row["gflops"]["own"] / row["gflops"]["llama"]
    assert row["launches"]["own"] > row["launches"]["llama"]


@pytest.mark.slow
def test_from_scratch_ours_learns_as_transformers_does(tmp_path):
    words = f"-m benchmarks.learning.scratch {DEMO['test']} {DEMO['test']} --tgt-lang fr --steps 150 --width 64"
    words += f" --layers 1 --vocab-size 400 --systems Transformer transformers --out {tmp_path}"
    subprocess.run([sys.executable, *words.split()], cwd=ROOT, check=True)
    ours, theirs = json.loads((tmp_path / "result.json").read_text())["runs"]
    assert ours["parameters"] == theirs["parameters"] and min(ours["chrf"], theirs["chrf"]) > 25
