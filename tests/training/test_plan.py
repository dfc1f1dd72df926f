"""The number of steps, and what --dry-run prints."""

import re
import shutil

import pytest

from tests.support.commands import read_jsonl, shared, write_jsonl
from tests.support.oracle import Oracle
from tests.support.training import read_metrics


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


def test_a_very_long_run_is_judged_by_its_start(cpl, job, tmp_path):
    assert "about" in cpl("train", **job, max_steps=10**9, dry_run=True, out=tmp_path).out


def test_a_recipes_stage_cannot_be_a_dry_run(cpl, tmp_path):
    assert "cpl run --dry-run" in cpl.fails("run", "demo", set="sft.dry_run=true", out=tmp_path)


@pytest.mark.parametrize(("limits", "steps"), [({}, 8), ({"max_steps": 9}, 9), ({"max_steps": 9, "epochs": 1}, 4)])
def test_the_number_of_steps(cpl, job, tmp_path, limits, steps):
    cpl("train", **job, **limits, out=tmp_path)
    assert [line["step"] for line in read_metrics(tmp_path)] == list(range(1, steps + 1))
