"""The benchmarks run, and compare like with like. Nothing here looks at a time."""

import json
import platform
from argparse import Namespace

import numpy as np
import pytest
import torch

from benchmarks import corpus, families, kernels, mix, window
from benchmarks.support import harness, models, workload
from benchmarks.training import __main__ as training
from cplcore.model.config import DecoderConfig
from cplcore.model.decoder import Decoder
from tests.support.benchmarks import run_benchmark
from tests.support.commands import flags, read_jsonl, shared
from tests.support.tiny_models import DEMO, SMOLLM

BILLIONS = {"Qwen3-4B": 4.02, "Qwen3-8B": 8.19, "Llama-3-8B": 8.03}
BILLIONS |= {"Gemma 2 2B": 2.61, "Gemma 3 4B": 3.88, "Aya Expanse 8B": 8.03}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the CPU's peak memory is read from Linux")
def test_peak_memory_counts_what_the_run_held_and_nothing_earlier():
    torch.ones(100_000_000)
    assert harness.peak_extra_bytes(lambda: torch.ones(25_000_000), harness.CPU) == pytest.approx(1e8, rel=0.1)


@pytest.mark.parametrize("name", BILLIONS)
def test_the_shapes_have_the_published_sizes(name):
    model = Decoder.empty(models.shape_config((models.SHAPES | families.MODELS)[name]))
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e9, 2) == BILLIONS[name]


@pytest.mark.parametrize("name", ["Qwen3-4B", "Qwen3-8B"])
def test_the_shapes_are_those_of_the_real_configs(name):
    ours = vars(models.shape_config(models.SHAPES[name]))
    real = vars(DecoderConfig.read(shared(f"models/{name.lower()}")))
    assert ours | {"max_positions": 0} == real | {"max_positions": 0}


def test_the_built_in_workload_is_like_the_real_one():
    real = workload.from_file(shared("cpl-wmt22/pairs.jsonl"), str(shared("models/qwen3-8b")))
    built_in = workload.built_in(len(real), 150_000)
    assert workload.describe(built_in) == pytest.approx(workload.describe(real), rel=0.06)


def test_a_slice_has_the_whole_files_token_ratio():
    everything = workload.from_file(shared("cpl-wmt22/pairs.jsonl"), SMOLLM)
    assert workload.describe(workload.typical_slice(everything, 12))["token_ratio"] == pytest.approx(2.6, abs=0.05)


def test_prefill_is_counted_in_sorted_passes_within_the_budget():
    prompts = [np.array([*tokens, 0], np.int32) for tokens in ([1, 2, 3, 5], [7, 8], [1, 2, 3, 4], [1, 2, 6])]
    assert [window.prefill_tokens(prompts, budget) for budget in (1, 7, 99)] == [13, 10, 8]


def test_the_window_benchmark_counts_what_training_feeds(cpl, tiny, tmp_path):
    for side in ("src", "ref"):
        (tmp_path / side).write_text("<d>\n" + "".join(row[side] + "\n" for row in read_jsonl(DEMO["sft"])))
    shared_options = {"data": tmp_path / "src", "ref": tmp_path / "ref", "src_lang": "en", "tgt_lang": "fr"}
    shared_options |= {"context_stride": 256, "micro_batch_tokens": 1500, "batch_size": 30}
    result = run_benchmark(window, flags(shared_options | {"tokenizer": tiny()}), tmp_path)
    cpl("train", objective="sft", model=tiny(), shuffle="runs", **shared_options, out=tmp_path / "sft")
    fed = sum(line["tokens"] for line in read_jsonl(tmp_path / "sft/metrics.jsonl"))
    assert result["tokens"]["strides and runs"]["SFT, ranks: 1"] == fed
    assert result["of_the_papers"]["SFT, ranks: 1"] < 0.7


@pytest.mark.slow
def test_training_systems_agree_on_the_loss(tmp_path):
    arguments = "--model tiny --batch-size 6 --peer-batch-sizes 2 --repeats 1 --ablation --profile --libraries"
    systems = run_benchmark(training, f"{arguments} --peak-tflops 1", tmp_path)["systems"]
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
    assert [(sentence.src, sentence.ref) for sentence in mixed] == [(sentence.src, sentence.ref) for sentence in single]
    assert [{sentence.tgt_lang for sentence in sentences} for sentences in (mixed, single)] == [{"fr", "de"}, {"fr"}]
    results = mix.measure(arguments)
    assert 1 < results["mix"]["prefill"] / results["one direction"]["prefill"] < 1.2


def test_a_family_is_timed_and_counted_beside_its_llama(tmp_path, monkeypatch):
    monkeypatch.setitem(families.MODELS, "Gemma 2 2B", families.shrunk(families.MODELS["Gemma 2 2B"], 32))
    monkeypatch.setattr(workload, "typical_slice", lambda groups, pairs: groups[:1])  # its search takes seconds
    result = run_benchmark(families, ["--models", "Gemma 2 2B", "--shrink", "0", "--repeats", "1"], tmp_path)
    (row,) = result["models"].values()
    assert row["ratio"] == row["gflops"]["own"] / row["gflops"]["llama"]
    assert row["launches"]["own"] > row["launches"]["llama"]


def test_the_kernels_benchmark_reports_errors_skips_and_a_plot(tmp_path, monkeypatch):
    def missing(device):
        raise ImportError("no such peer")

    loaders = {name: kernels.CONTENDERS[name] for name in (kernels.OURS, "eager")}
    loaders |= {"missing": missing, "wrong": lambda device: lambda *inputs: 1.5 * kernels.eager(*inputs)}
    monkeypatch.setattr(kernels, "CONTENDERS", loaders)
    result = run_benchmark(kernels, "--heads tiny --rows 8 --dtype float32", tmp_path)
    records = result["linear_logprobs"][0]["contenders"]
    assert result["versions"]["torch"] == torch.__version__
    assert 0 < records[kernels.OURS]["gradient_error"] < 1e-5
    assert records["wrong"]["gradient_error"] == pytest.approx(0.5)
    assert records["missing"] == {"skipped": "ImportError: no such peer"}
    assert len(records[kernels.FLOOR]["samples"]) == 5
    assert (tmp_path / "result.png").read_bytes().startswith(b"\x89PNG")


def test_the_corpus_benchmark_runs(tmp_path):
    assert [run["lines"] for run in run_benchmark(corpus, "--lines 4000", tmp_path)["runs"]] == [4000]
