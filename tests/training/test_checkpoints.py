"""Resuming: after kills, signals, a full disk or a damaged checkpoint, and only ever the same run."""

import json
import math
import os
import random
import shutil
import signal
import time
from unittest.mock import patch

import pytest

from cplcore.training.trainer import Trainer
from tests.support.commands import finish, read_jsonl, start, write_jsonl
from tests.support.library import interrupted
from tests.support.oracle import example_pairs, write_peft_adapter
from tests.support.tiny_models import write_tiny_model
from tests.support.training import (
    assert_equal_to_rounding,
    assert_identical,
    read_metrics,
    short_job,
    signal_during,
)

TENSORS = "shard-00001-model-00001-of-00001.safetensors"


@pytest.fixture
def job(job):
    return job | {"save_every": 2}


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    """An uninterrupted run of the job's 8 steps, in a real process."""
    folder = tmp_path_factory.mktemp("whole")
    finish(start("train", **short_job(tiny(), folder), save_every=2, out=folder / "out"))
    return folder / "out"


@pytest.fixture
def unfinished(cpl, job, tmp_path):
    """A run that got as far as its last checkpoint, at step 8, beside the result that it would have had."""
    cpl("train", **job, out=tmp_path / "out")
    (tmp_path / "expected").mkdir()
    (tmp_path / "out/adapter").rename(tmp_path / "expected/adapter")
    (tmp_path / "expected/metrics.jsonl").write_bytes((tmp_path / "out/metrics.jsonl").read_bytes())
    return tmp_path / "out"


def wait_for_steps(process, out, steps):
    log, deadline = out / "metrics.jsonl", time.monotonic() + 300
    while process.poll() is None and not (log.exists() and log.read_bytes().count(b"\n") >= steps):
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(job, whole, tmp_path):
    out = tmp_path / "out"
    finish(start("train", prelude=signal_during(6, "SIGKILL"), **job, out=out), -signal.SIGKILL)
    assert "resuming after step 4" in finish(start("train", **job, out=out))
    assert_identical(out, whole)


@pytest.mark.slow
def test_kills_inside_each_part_of_a_save(job, whole, tmp_path):
    out = tmp_path / "out"
    # After the tensors are written, between syncs, before the rename, while pruning, and in the final adapter.
    for target, call in [
        ("cplcore.training.checkpoints.write_json", 2),
        ("cplcore.runtime.files.sync", 3),
        ("pathlib.Path.rename", 1),
        ("os.rmdir", 1),
        ("cplcore.model.adapter.write_json", 1),
    ]:
        prelude = f"""
import itertools, os, pkgutil, unittest.mock, cplcore.training.run
real, calls = pkgutil.resolve_name("{target}"), itertools.count(1)
def dying(*arguments, **options):
    return os.kill(os.getpid(), 9) if next(calls) == {call} else real(*arguments, **options)
unittest.mock.patch("{target}", dying).start()
"""
        finish(start("train", prelude=prelude, **job, out=out), -signal.SIGKILL)
        assert not (out / "adapter").exists()
    finish(start("train", **job, out=out))
    assert_identical(out, whole)


@pytest.mark.slow
def test_kills_at_random_moments(job, tmp_path):
    job = job | {"save_every": 1, "max_steps": 120, "valid_data": job["data"], "valid_every": 3}
    finish(start("train", **job, out=tmp_path / "whole"))
    rng, out = random.Random(0), tmp_path / "out"
    for steps in (1, 15, 30, 45):
        process = start("train", **job, out=out)
        wait_for_steps(process, out, steps)
        time.sleep(rng.uniform(0, 0.03))
        process.kill()
        finish(process, -signal.SIGKILL)
    finish(start("train", **job, out=out))
    assert_identical(out, tmp_path / "whole")
    best = "best/adapter_model.safetensors"
    assert (out / best).read_bytes() == (tmp_path / "whole" / best).read_bytes()


@pytest.mark.slow
def test_a_signal_saves_after_its_step(job, whole, tmp_path):
    out, job = tmp_path / "out", job | {"save_every": 0}
    for name, step in (("SIGTERM", 2), ("SIGINT", 4)):
        printed = finish(start("train", prelude=signal_during(2, name), **job, out=out), 128 + getattr(signal, name))
        assert f"saved after step {step}" in printed and "Traceback" not in printed
    finish(start("train", **job, out=out))
    assert_identical(out, whole)


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [16, 0])
def test_two_ranks_survive_a_dead_rank_and_a_signal(cpl, job, tmp_path, lora_rank):
    job, out = job | {"lora_rank": lora_rank}, tmp_path / "out"
    finish(start("train", ranks=2, **job, out=tmp_path / "whole"))
    finish(start("train", ranks=2, prelude=signal_during(4, "SIGKILL", rank=1), **job, out=out), None)
    printed = finish(start("train", ranks=2, prelude=signal_during(2, "SIGTERM", rank=1), **job, out=out), None)
    assert "resuming after step 2" in printed and "saved after step 4" in printed

    fewer = tmp_path / "on one rank"
    shutil.copytree(out, fewer)
    finish(start("train", ranks=2, **job, out=out))
    assert_identical(out, tmp_path / "whole")
    assert "resuming after step 4" in cpl("train", **job, out=fewer).err
    assert_equal_to_rounding(fewer, tmp_path / "whole")


@pytest.mark.slow
def test_a_signal_to_torchrun_saves_and_a_second_run_is_refused_meanwhile(cpl, job, tmp_path):
    job = job | {"save_every": 0, "max_steps": 100_000, "out": tmp_path / "out"}
    process = start("train", ranks=2, **job)
    try:
        wait_for_steps(process, job["out"], 2)
        assert "another run is still using" in cpl.fails("train", **job)
    finally:
        os.kill(process.pid, signal.SIGTERM)
    finish(process, None)
    (saved,) = job["out"].glob("checkpoints/*")
    assert saved.name == f"step-{len(read_metrics(job['out'])):08d}"


@pytest.mark.slow
def test_a_thousand_rows_resumed_at_the_end_of_an_epoch(job, tmp_path):
    pair = example_pairs(1)[0]
    write_jsonl(job["data"], [pair | {"index": n, "chosen": f"{n}", "rejected": f"{n}!"} for n in range(1000)])
    job, out = job | {"batch_size": 128, "save_every": 8}, tmp_path / "out"
    finish(start("train", **job, out=tmp_path / "whole"))
    finish(start("train", prelude=signal_during(10, "SIGKILL"), **job, out=out), -signal.SIGKILL)
    assert "resuming after step 8" in finish(start("train", **job, out=out))
    assert_identical(out, tmp_path / "whole")

    moved = tmp_path / "from two ranks to three"
    finish(start("train", ranks=2, prelude=signal_during(10, "SIGKILL"), **job, out=moved), None)
    assert "resuming after step 8" in finish(start("train", ranks=3, **job, out=moved))
    assert_equal_to_rounding(moved, out)
    assert [line["pairs"] for line in read_metrics(moved)] == ([128] * 7 + [104]) * 2


@pytest.mark.slow
def test_a_full_disk_spares_the_last_checkpoint(job, whole, tmp_path):
    out = tmp_path / "out"
    finish(start("train", prelude=signal_during(4, "SIGKILL"), **job, out=out), -signal.SIGKILL)
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))"
    printed = finish(start("train", prelude=full_disk, **job, out=out), 2)
    assert "error: cannot write" in printed and "Traceback" not in printed
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-00000002"]
    finish(start("train", **job, out=out))
    assert_identical(out, whole)


@pytest.mark.slow
def test_running_out_of_memory_names_the_option(job, tmp_path):
    model = write_tiny_model(tmp_path / "wide", "qwen3", intermediate_size=100_000)
    little_memory = """
import resource, torch._dynamo, cplcore.training.run
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 1500 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (size, size))
"""
    printed = finish(start("train", prelude=little_memory, **job | {"model": model, "batch_size": 99}, out=tmp_path), 2)
    assert "out of memory: lower --micro-batch-tokens" in printed and "Traceback" not in printed


@pytest.mark.parametrize("damage", ["flipped bit", "cut short", "missing", "state"])
def test_a_damaged_newest_checkpoint_is_skipped(cpl, job, unfinished, damage):
    tensors = unfinished / "checkpoints/step-00000008" / TENSORS
    state, content = tensors.with_name("state.json"), tensors.read_bytes()
    if damage == "missing":
        tensors.unlink()
    elif damage == "state":
        state.write_text(state.read_text().replace('"step": 8', '"step": 7'))
    else:
        tensors.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if damage == "flipped bit" else b""))
    printed = cpl("train", **job, out=unfinished).err
    assert "step-00000008 is damaged" in printed and "resuming after step 6" in printed
    assert_identical(unfinished, unfinished.with_name("expected"))


def test_checkpoints_hold_no_pickles_and_two_are_kept(unfinished):
    files = sorted(str(path.relative_to(unfinished / "checkpoints")) for path in unfinished.glob("checkpoints/*/*"))
    assert files == [f"step-0000000{n}/{name}" for n in (6, 8) for name in (TENSORS, "state.json")]


def test_changed_settings_data_or_model_are_refused_by_name(cpl, job, unfinished, tmp_path):
    before = (unfinished / "metrics.jsonl").read_bytes()
    assert "--lr 0.003, not 0.001" in cpl.fails("train", **job | {"lr": 0.001}, out=unfinished)
    other = write_tiny_model(tmp_path / "other", "qwen3", seed=1)
    assert "other contents of --model" in cpl.fails("train", **job | {"model": other}, out=unfinished)
    pairs = read_jsonl(job["data"])
    edited = write_jsonl(tmp_path / "edited.jsonl", [*pairs[:-1], pairs[-1] | {"rejected": "Non."}])
    assert "other contents of --data" in cpl.fails("train", **job | {"data": edited}, out=unfinished)
    assert (unfinished / "metrics.jsonl").read_bytes() == before

    moved = write_jsonl(tmp_path / "moved.jsonl", pairs)
    assert "resuming" in cpl("train", **job | {"data": moved}, micro_batch_tokens=300, out=unfinished).err
    assert "already finished" in cpl("train", **job, out=unfinished).err


def test_the_run_is_recorded(job, unfinished):
    record = json.loads((unfinished / "run.json").read_text())
    assert record["format_version"] == 1 and {"cpl", "torch"} <= record["versions"].keys()
    assert record["settings"].items() >= {"lr": 0.003, "epochs": 2, "warmup": 0.1, "beta": 0.1, "lora_rank": 16}.items()


@pytest.fixture
def dpo(job, tmp_path):
    return job | {
        "loss": "dpo",
        "adapter": write_peft_adapter(job["model"], tmp_path / "start"),
        "valid_data": job["data"],
    }


def test_dpos_reference_is_the_starting_adapter_and_is_computed_once(cpl, dpo, tmp_path):
    cpl("train", **dpo, step_loss="pairs", out=tmp_path / "whole")
    lines = read_jsonl(tmp_path / "whole/metrics.jsonl")
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-5) and lines[-1]["valid/loss"] < 0.68

    for name in ("kept", "damaged"):
        with interrupted("train"):
            assert cpl._run(["train"], dpo | {"step_loss": "pairs", "out": tmp_path / name})[0]
    with patch.object(Trainer, "logprobs", side_effect=AssertionError):
        cpl("train", **dpo, step_loss="pairs", out=tmp_path / "kept")
    stored = tmp_path / "damaged/checkpoints/reference.json"
    stored.write_text(stored.read_text().replace(": -", ": -1", 1))
    assert "computed again" in cpl("train", **dpo, step_loss="pairs", out=tmp_path / "damaged").err
    for name in ("kept", "damaged"):
        assert_identical(tmp_path / name, tmp_path / "whole")
