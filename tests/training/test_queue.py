"""On a GPU the next step is queued before the last one's figures are read. Here a CPU does the same."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from cplcore.model.tensors import full_tensor
from cplcore.prompts.chat import ChatTokenizer
from cplcore.training import loop
from cplcore.training.trainer import Trainer
from tests.support.commands import finish, read_jsonl, start, write_jsonl
from tests.support.oracle import example_pairs
from tests.support.training import assert_identical, signal_during

AHEAD = "from cplcore.training import loop; loop.STEPS_AHEAD['cpu'] = loop.STEPS_AHEAD['cuda']"


@pytest.fixture
def run_ahead(monkeypatch):
    """Call it to queue as a GPU does. Its list gets n where step n is queued, and -n where its figures are read."""

    def switch_on():
        events, launch, finish = [], Trainer.launch, Trainer.finish
        monkeypatch.setitem(loop.STEPS_AHEAD, "cpu", loop.STEPS_AHEAD["cuda"])
        monkeypatch.setattr(
            Trainer, "launch", lambda own, step, lr: events.append(step.number) or launch(own, step, lr)
        )
        monkeypatch.setattr(
            Trainer, "finish", lambda own, queued: events.append(-queued.step.number) or finish(own, queued)
        )
        return events

    return switch_on


@pytest.mark.parametrize("lora_rank", [16, 0])
def test_the_queue_runs_empty_only_to_validate_or_save_and_changes_no_bit(cpl, job, tmp_path, run_ahead, lora_rank):
    held_out = write_jsonl(tmp_path / "valid.jsonl", example_pairs(12)[-4:])
    job |= {"valid_data": held_out, "valid_every": 3, "save_every": 5, "lora_rank": lora_rank}
    cpl("train", **job, out=tmp_path / "in turn")
    events = run_ahead()
    cpl("train", **job, out=tmp_path / "ahead")
    assert events == [1, 2, -1, 3, -2, -3, 4, 5, -4, -5, 6, -6, 7, 8, -7, -8]
    assert_identical(tmp_path / "ahead", tmp_path / "in turn")

    shutil.rmtree(tmp_path / "ahead" / ("adapter" if lora_rank else "model"))
    assert "resuming after step 5" in cpl("train", **job, out=tmp_path / "ahead").err
    assert_identical(tmp_path / "ahead", tmp_path / "in turn")


@pytest.mark.parametrize("lora_rank", [16, 0])
def test_neither_a_step_that_is_not_finite_nor_the_one_behind_it_changes_a_weight(
    cpl, job, tiny, tmp_path, monkeypatch, run_ahead, lora_rank
):
    model = shutil.copytree(tiny("qwen2"), tmp_path / "poisoned")
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][ChatTokenizer(model).encode_texts(["@"])[0][0]] = torch.inf
    save_file(tensors, model / "model.safetensors")
    pairs = [pair | {"chosen": "@ @"} if pair["index"] == 5 else pair for pair in read_jsonl(job["data"])]
    write_jsonl(job["data"], pairs)
    events, states, launch = run_ahead(), [], Trainer.launch

    def noting_the_state(trainer, step, lr):
        queued = launch(trainer, step, lr)
        moments = [state["exp_avg"] for state in trainer.optimizer.state.values()]
        states.append([full_tensor(own).detach().clone() for own in (*trainer.parallel.parameters, *moments)])
        return queued

    monkeypatch.setattr(Trainer, "launch", noting_the_state)
    error = cpl.fails("train", **job | {"model": model}, lora_rank=lora_rank, out=tmp_path / "out")
    assert "not finite" in error and error.endswith(": train#5")
    failed = -events[-1]
    assert 1 < failed == len(states) - 1 == len(read_jsonl(tmp_path / "out/metrics.jsonl")) + 1
    torch.testing.assert_close([states[-1], states[-2]], [states[-3]] * 2, rtol=0, atol=0)


@pytest.mark.slow
def test_two_ranks_that_run_ahead_stop_together_and_resume_to_the_same_bits(job, tmp_path):
    finish(start("train", ranks=2, **job, out=tmp_path / "whole"))
    printed = finish(
        start("train", ranks=2, prelude=AHEAD + signal_during(3, "SIGTERM", rank=1), **job, out=tmp_path / "out"), None
    )
    assert "saved after step 3" in printed
    finish(start("train", ranks=2, prelude=AHEAD, **job, out=tmp_path / "out"))
    assert_identical(tmp_path / "out", tmp_path / "whole")
