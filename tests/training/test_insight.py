"""Seeing where the time and memory go: metrics.jsonl, --profile and --dry-run."""

import json
import re
import shutil

import pytest

from tests.support.commands import finish, read_jsonl, shared, start
from tests.support.oracle import Oracle
from tests.support.training import assert_identical


def row(printed, name):
    (line,) = [line for line in printed.splitlines() if line.startswith(name)]
    return [float(word.replace(",", "")) for word in re.findall(r"[\d,.]+", line.removeprefix(name))]


def test_each_step_logs_its_memory_and_where_the_peak_is_known_its_mfu(cpl, job, tmp_path):
    cpl("train", **job, max_steps=2, out=tmp_path / "unknown")
    assert not any("mfu" in line for line in read_jsonl(tmp_path / "unknown/metrics.jsonl"))
    cpl("train", **job, max_steps=2, peak_tflops=0.5, out=tmp_path / "known")
    for line in read_jsonl(tmp_path / "known/metrics.jsonl"):
        assert line["mfu"] == pytest.approx(line["teraflops"] * line["tokens_per_second"] / line["tokens"] / 0.5)
        assert 1e4 < line["teraflops"] * 1e12 / line["tokens"] < 1e6 and 0.2 < line["peak_memory_gb"] < 20


@pytest.mark.slow
def test_the_memory_is_that_of_the_fullest_rank(job, tmp_path):
    prelude = "import os\nfrom cplcore.runtime import devices\n"
    prelude += "devices.peak_memory_bytes = lambda _: 3e9 + 4e9 * int(os.environ['RANK'])"
    finish(start("train", ranks=2, prelude=prelude, **job, max_steps=1, out=tmp_path))
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["peak_memory_gb"] == pytest.approx(7)


@pytest.mark.parametrize(
    ("settings", "first", "last"),
    [
        ({}, 3, 5),
        ({"max_steps": 1}, 1, 1),
        ({"max_steps": 4}, 2, 4),
        ({"patience": 1, "valid_every": 2, "lr": 1e-30}, 3, 4),
    ],
    ids=["a whole run", "one step", "four steps", "stopped early"],
)
def test_a_profile_is_of_the_users_own_steps_and_changes_nothing(cpl, job, tmp_path, settings, first, last):
    job = job | settings | {"valid_data": job["data"]}
    cpl("train", **job, out=tmp_path / "plain")
    assert "profile" in cpl("train", **job, profile=True, out=tmp_path / "run").err
    assert_identical(tmp_path / "run", tmp_path / "plain")
    table = (tmp_path / "run/profile/operators.txt").read_text()
    assert table.startswith(f"Steps {first} to {last} ") and "cpl_kernels::tree_attention" in table
    events = json.loads((tmp_path / "run/profile/trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "Optimizer.step#AdamW.step" for event in events) == last - first + 1
    assert not (tmp_path / "plain/profile").exists()


@pytest.mark.parametrize("shuffle", ["sentences", "runs"])
def test_a_dry_run_needs_no_weights_writes_nothing_and_foretells_the_run(cpl, job, tmp_path, shuffle):
    job = job | {"shuffle": shuffle, "micro_batch_tokens": 400, "out": tmp_path / "out"}
    bare = shutil.copytree(job["model"], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    printed = cpl("train", **job | {"model": bare}, dry_run=True).out
    assert not (tmp_path / "out").exists()
    cpl("train", **job)
    lines, oracle = read_jsonl(tmp_path / "out/metrics.jsonl"), Oracle(job["model"])
    assert printed.startswith(f"{len(lines)} steps over 25 pairs")
    assert row(printed, "Packed tokens") == [packed := sum(line["tokens"] for line in lines)]
    sides = [
        (pair[f"{side}_prompt"], pair[side]) for pair in read_jsonl(job["data"]) for side in ("chosen", "rejected")
    ]
    alone = 2 * sum(len(oracle.prompt_ids(prompt) + oracle.answer_ids(answer)) - 1 for prompt, answer in sides)
    assert f"{alone:,} tokens" in printed and row(printed, "Saved by sharing")[1] == round(alone / packed, 2)


def test_a_dry_run_plans_for_gpus_that_are_not_here(cpl, tmp_path):
    job = {"objective": "cpl", "model": shared("models/qwen3-8b"), "data": shared("cpl-wmt22/pairs.jsonl")}
    job["preset"] = "paper"
    lora, full = (
        cpl("train", **job, device="cuda", lora_rank=rank, dry_run=True, out=tmp_path).out for rank in (16, 0)
    )
    assert row(lora, "Ranks") == [1, 2, 4, 8] and row(lora, "GB, weights") == [16.56] * 4
    assert row(full, "GB, weights") == pytest.approx([32.76, 16.38, 8.19, 4.1], abs=0.01)
    assert 27 < row(lora, "GB, a rank in all")[-1] < 40 and "bfloat16 on a GPU" in lora


def test_a_very_long_run_is_judged_by_its_start(cpl, job, tmp_path):
    assert "about" in cpl("train", **job, max_steps=10**9, dry_run=True, out=tmp_path).out


def test_a_recipes_stage_cannot_be_a_dry_run(cpl, tmp_path):
    assert "cpl run --dry-run" in cpl.fails("run", "demo", set="sft.dry_run=true", out=tmp_path)
