"""The number of steps, and what --dry-run prints."""

import json
import re
import shutil

import pytest

from benchmarks.support.models import SHAPES
from cplcore.training.trainer import Trainer
from tests.support.commands import read_jsonl, shared, write_jsonl
from tests.support.oracle import Oracle, example_pairs
from tests.support.training import assert_equal_to_rounding, read_metrics


def table_row(printed, name):
    (line,) = [line for line in printed.splitlines() if line.startswith(name)]
    return [float(word.replace(",", "")) for word in re.findall(r"[\d,.]+", line.removeprefix(name))]


@pytest.mark.parametrize("shuffle", ["sentences", "runs"])
def test_a_dry_run_needs_no_weights_writes_nothing_and_predicts_the_run(cpl, job, tmp_path, shuffle):
    job = job | {"shuffle": shuffle, "micro_batch_tokens": 400, "out": tmp_path / "out"}
    bare = shutil.copytree(job["model"], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    printed = cpl("train", **job | {"model": bare}, dry_run=True).out
    assert not (tmp_path / "out").exists()
    cpl("train", **job)
    lines, oracle = read_jsonl(tmp_path / "out/metrics.jsonl"), Oracle(job["model"])
    assert printed.startswith(f"{len(lines)} steps over 25 pairs")
    assert table_row(printed, "Packed tokens") == [packed := sum(line["tokens"] for line in lines)]
    texts = [
        (pair[f"{side}_prompt"], pair[side]) for pair in read_jsonl(job["data"]) for side in ("chosen", "rejected")
    ]
    unpacked = 2 * sum(len(oracle.prompt_ids(prompt) + oracle.answer_ids(answer)) - 1 for prompt, answer in texts)
    assert f"{unpacked:,} tokens" in printed and table_row(printed, "Saved by sharing")[1] == round(
        unpacked / packed, 2
    )


def test_a_dry_run_plans_for_gpus_that_are_not_here(cpl, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", read_jsonl(shared("cpl-wmt22/pairs.jsonl"))[:256])
    job = {"objective": "cpl", "model": shared("models/qwen3-8b"), "data": data, "preset": "paper"}
    lora, full = (
        cpl("train", **job, device="cuda", lora_rank=rank, dry_run=True, out=tmp_path / "out").out for rank in (16, 0)
    )
    assert table_row(lora, "Ranks") == [1, 2, 4, 8] and table_row(lora, "GB, weights") == [16.56] * 4
    assert table_row(full, "GB, weights") == pytest.approx([32.76, 16.38, 8.19, 4.1], abs=0.01)
    assert 27 < table_row(lora, "GB, a rank in all")[-1] < 40 and "bfloat16 on a GPU" in lora


@pytest.mark.parametrize(
    ("gigabytes", "options", "verdict"),
    [
        (40, {}, "It fits a GPU of 40 GB."),
        (22, {}, "It fits a GPU of 22 GB, with activation checkpointing, which it takes by itself."),
        (16, {}, "It does not fit a GPU of 16 GB. With --quantize nf4 it fits"),
        (16, {"quantize": "nf4"}, "It fits a GPU of 16 GB"),
        (8, {}, "even with --quantize nf4: that needs 10."),
        (24, {"micro_batch_tokens": 16_000}, "With the default --micro-batch-tokens it fits"),
        (80, {"lora_rank": 0}, "It fits a GPU of 80 GB on 4 ranks or more."),
        (24, {"lora_rank": 0}, "With --lora-rank 16 it fits"),
    ],
)
def test_a_dry_run_says_whether_a_gpu_is_enough_and_what_would_help(cpl, job, tmp_path, gigabytes, options, verdict):
    job |= {"model": shutil.copytree(job["model"], tmp_path / "8B"), "device": "auto", "out": tmp_path / "out"}
    (job["model"] / "config.json").write_text(json.dumps(SHAPES["Qwen3-8B"]))
    write_jsonl(job["data"], [example_pairs(1)[0] | {"chosen": "le train " * 200}])
    printed = cpl("train", **job | options, dry_run=True, gpu_memory=gigabytes).out
    assert verdict in printed.splitlines()[-1]
    if "micro_batch_tokens" not in options:  # for which the verdict keeps room, whatever the passes hold
        assert (min(table_row(printed, "GB, a rank in all")) <= 0.95 * gigabytes) == verdict.startswith("It fits")


def test_a_gpus_size_is_only_for_a_dry_run(cpl, job, tmp_path):
    assert "goes with --dry-run" in cpl.fails("train", **job, gpu_memory=24, out=tmp_path)


def test_a_run_that_would_not_fit_takes_activation_checkpointing(cpl, job, tmp_path, monkeypatch):
    launch, seen = Trainer.launch, []
    monkeypatch.setattr(
        Trainer, "launch", lambda self, *step: seen.append(self.network.activation_checkpointing) or launch(self, *step)
    )
    for name, spare in (("large", 10**8), ("small", 10**5)):
        monkeypatch.setattr(
            "cplcore.training.trainer.gpu_capacity", lambda device, spare=spare: 2**29 + 6 * 10**5 + spare
        )
        printed = cpl("train", **job, max_steps=2, out=tmp_path / name).err
        assert ("chose --activation-checkpointing" in printed) == seen[-1] == (name == "small")
    assert_equal_to_rounding(tmp_path / "small", tmp_path / "large")


def test_a_very_long_run_is_judged_by_its_start(cpl, job, tmp_path):
    assert "about" in cpl("train", **job, max_steps=10**9, dry_run=True, out=tmp_path).out


def test_a_recipes_stage_cannot_be_a_dry_run(cpl, tmp_path):
    assert "cpl run --dry-run" in cpl.fails("run", "demo", set="sft.dry_run=true", out=tmp_path)


@pytest.mark.parametrize(("limits", "steps"), [({}, 8), ({"max_steps": 9}, 9), ({"max_steps": 9, "epochs": 1}, 4)])
def test_the_number_of_steps(cpl, job, tmp_path, limits, steps):
    cpl("train", **job, **limits, out=tmp_path)
    assert [line["step"] for line in read_metrics(tmp_path)] == list(range(1, steps + 1))
