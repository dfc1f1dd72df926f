"""Whole runs, against a plain PyTorch loop, and steps that are not finite."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.nn.utils import parameters_to_vector

from cplcore.model.network import PackedPass
from cplcore.model.tensors import full_tensor
from cplcore.prompts.chat import ChatTokenizer
from cplcore.training import loop
from cplcore.training.trainer import Trainer
from tests.support.commands import finish, read_jsonl, start, write_jsonl
from tests.support.oracle import Oracle, example_pairs, write_peft_adapter
from tests.support.tiny_models import DEMO
from tests.support.training import assert_equal_to_rounding, assert_identical, read_metrics, signal_during, weights


def follow_with_oracle(oracle, lines, pairs):
    """Repeat a run of full-batch steps with a plain AdamW loop, and compare each step's metrics."""
    trained = [weight for weight in oracle.model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, betas=(0.9, 0.999), weight_decay=0)
    for line in lines:
        optimizer.zero_grad()
        loss = oracle.step_loss(pairs)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.step()


def test_lora_training_follows_a_plain_peft_loop(cpl, job, tmp_path):
    from peft import get_peft_model_state_dict

    write_jsonl(job["data"], example_pairs(4))
    adapter = write_peft_adapter(job["model"], tmp_path / "start")
    cpl("train", **job | {"batch_size": 99}, adapter=adapter, epochs=4, warmup=0.5, out=tmp_path)
    lines, oracle = read_jsonl(tmp_path / "metrics.jsonl"), Oracle(job["model"], adapter)
    assert [(line["step"], line["lr"]) for line in lines] == [(1, 0.0015), (2, 0.003), (3, 0.003), (4, 0.0015)]
    assert lines[-1]["loss"] < lines[0]["loss"] and lines[0]["tokens_per_second"] > 0
    follow_with_oracle(oracle, lines, read_jsonl(job["data"]))
    torch.testing.assert_close(weights(tmp_path), get_peft_model_state_dict(oracle.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_full_fine_tuning_follows_a_plain_loop_and_transformers_loads_it(cpl, job, tiny, tmp_path, family):
    write_jsonl(job["data"], example_pairs(4))
    cpl("train", **job | {"batch_size": 99, "model": tiny(family)}, lora_rank=0, micro_batch_tokens=400, out=tmp_path)
    oracle, tuned = Oracle(tiny(family)), Oracle(tmp_path / "model")
    follow_with_oracle(oracle, read_metrics(tmp_path), read_jsonl(job["data"]))
    start, ours, expected = (parameters_to_vector(o.model.parameters()) for o in (Oracle(tiny(family)), tuned, oracle))
    # By norm, since Adam makes a whole step of a gradient that is as small as its rounding.
    assert (ours - expected).norm() < 0.005 * (expected - start).norm()
    assert tuned.prompt_ids("Hi") == oracle.prompt_ids("Hi")


def test_micro_batches_do_not_change_a_run(cpl, job, tmp_path):
    cpl("train", **job, out=tmp_path / "whole")
    cpl("train", **job, micro_batch_tokens=200, activation_checkpointing=True, out=tmp_path / "split")
    assert_equal_to_rounding(tmp_path / "split", tmp_path / "whole")
    assert sum(line["pairs"] for line in read_metrics(tmp_path / "whole")) == 2 * 25


def test_optimizer_state_is_float32_under_a_bfloat16_model(cpl, job, tmp_path):
    cpl("train", **job, dtype="bfloat16", max_steps=1, save_every=1, out=tmp_path)
    state = load_file(tmp_path / "checkpoints/step-00000001/shard-00001-model-00001-of-00001.safetensors")
    assert {tensor.dtype for tensor in state.values()} == {torch.float32} and any("exp_avg_sq" in key for key in state)


@pytest.fixture
def poisoned_job(job, tiny, tmp_path):
    """The job, with a token whose embedding is infinite in the sentence train#5."""
    model = shutil.copytree(tiny("qwen2"), tmp_path / "poisoned")
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][ChatTokenizer(model).encode_texts(["@"])[0][0]] = torch.inf
    save_file(tensors, model / "model.safetensors")
    pairs = [pair | {"chosen": "@ @"} if pair["index"] == 5 else pair for pair in read_jsonl(job["data"])]
    write_jsonl(job["data"], pairs)
    return job | {"model": model}


def test_a_non_finite_loss_names_its_sentence_and_spares_the_weights(cpl, poisoned_job, tmp_path):
    error = cpl.fails("train", **poisoned_job, save_every=1, out=tmp_path / "out")
    assert "not finite" in error and error.endswith(": train#5")
    saved = list(tmp_path.glob("out/checkpoints/*/*.safetensors"))
    assert saved and all(tensor.isfinite().all() for path in saved for tensor in load_file(path).values())
    assert not (tmp_path / "out/adapter").exists()


def test_a_non_finite_gradient_under_a_finite_loss_is_caught(cpl, job, tmp_path, monkeypatch):
    forward = PackedPass.forward
    # sqrt(0) is 0, and its slope is infinite.
    monkeypatch.setattr(PackedPass, "forward", lambda *given: (out := forward(*given)) + (out - out.detach()).sqrt())
    error = cpl.fails("train", **job, out=tmp_path)
    assert "(norm nan) is not finite" in error and "loss (nan)" not in error


def test_lm_with_label_smoothing_equals_cross_entropy(cpl, tiny, tmp_path):
    lines = [row["ref"] for row in read_jsonl(DEMO["sft"])]
    (tmp_path / "text.txt").write_text("\n\n".join(lines))
    options = {"objective": "lm", "label_smoothing": 0.1, "lora_rank": 0, "batch_size": 99, "device": "cpu"}
    cpl("train", model=tiny("llama"), data=tmp_path / "text.txt", out=tmp_path, **options)

    oracle = Oracle(tiny("llama"))
    rows = [torch.tensor([*oracle.tokenizer.encode(line), oracle.tokenizer.eos_token_id]) for line in lines]
    logits = torch.cat([oracle.model(row[None, :-1]).logits[0] for row in rows])
    loss = F.cross_entropy(logits, torch.cat([row[1:] for row in rows]), label_smoothing=0.1)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in oracle.model.parameters()])
    (line,) = read_metrics(tmp_path)
    assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)


# ---- On a GPU, a step is queued before the last one's metrics are read. Here a CPU does the same ----


AHEAD = "from cplcore.training import loop; loop.STEPS_AHEAD['cpu'] = loop.STEPS_AHEAD['cuda']"


@pytest.fixture
def run_ahead(monkeypatch):
    """Call it to queue as a GPU does. Its list gets n where step n is queued, and -n where its metrics are read."""

    def switch_on():
        events, launch, finish = [], Trainer.launch, Trainer.finish
        monkeypatch.setitem(loop.STEPS_AHEAD, "cpu", loop.STEPS_AHEAD["cuda"])
        monkeypatch.setattr(
            Trainer, "launch", lambda self, step, lr: events.append(step.number) or launch(self, step, lr)
        )
        monkeypatch.setattr(
            Trainer, "finish", lambda self, queued: events.append(-queued.step.number) or finish(self, queued)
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
    cpl, poisoned_job, tmp_path, monkeypatch, run_ahead, lora_rank
):
    events, states, launch = run_ahead(), [], Trainer.launch

    def noting_the_state(trainer, step, lr):
        queued = launch(trainer, step, lr)
        moments = [state["exp_avg"] for state in trainer.optimizer.state.values()]
        states.append([full_tensor(tensor).detach().clone() for tensor in (*trainer.parallel.parameters, *moments)])
        return queued

    monkeypatch.setattr(Trainer, "launch", noting_the_state)
    error = cpl.fails("train", **poisoned_job, lora_rank=lora_rank, out=tmp_path / "out")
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
