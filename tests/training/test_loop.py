import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.nn.utils import parameters_to_vector

from cplcore.prompts.chat import ChatTokenizer
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.library import groups_of
from tests.support.oracle import Oracle, example_pairs, write_peft_adapter
from tests.support.tiny_models import DEMO
from tests.support.training import assert_equal_to_rounding, figures, weights


def follow_with_oracle(oracle, lines, pairs):
    """Repeat a run of full-batch steps with a plain AdamW loop, and compare each step's figures."""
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

    adapter = write_peft_adapter(job["model"], tmp_path / "start")
    cpl("train", **job | {"batch_size": 99}, adapter=adapter, epochs=4, warmup=0.5, out=tmp_path)
    lines, oracle = read_jsonl(tmp_path / "metrics.jsonl"), Oracle(job["model"], adapter)
    assert [(line["step"], line["lr"]) for line in lines] == [(1, 0.0015), (2, 0.003), (3, 0.003), (4, 0.0015)]
    assert lines[-1]["loss"] < lines[0]["loss"] and lines[0]["tokens_per_second"] > 0
    follow_with_oracle(oracle, lines, read_jsonl(job["data"]))
    torch.testing.assert_close(weights(tmp_path), get_peft_model_state_dict(oracle.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_full_fine_tuning_follows_a_plain_loop_and_transformers_loads_it(cpl, job, tiny, tmp_path, family):
    cpl("train", **job | {"batch_size": 99, "model": tiny(family)}, lora_rank=0, micro_batch_tokens=400, out=tmp_path)
    oracle, tuned = Oracle(tiny(family)), Oracle(tmp_path / "model")
    follow_with_oracle(oracle, figures(tmp_path), read_jsonl(job["data"]))
    start, ours, expected = (parameters_to_vector(o.model.parameters()) for o in (Oracle(tiny(family)), tuned, oracle))
    # By norm, since Adam makes a whole step of a gradient that is as small as its rounding.
    assert (ours - expected).norm() < 0.005 * (expected - start).norm()
    assert tuned.prompt_ids("Hi") == oracle.prompt_ids("Hi")


def test_micro_batches_do_not_change_a_run(cpl, job, tmp_path):
    cpl("train", **job, out=tmp_path / "whole")
    cpl("train", **job, micro_batch_tokens=200, activation_checkpointing=True, out=tmp_path / "split")
    assert_equal_to_rounding(tmp_path / "split", tmp_path / "whole")
    assert sum(line["pairs"] for line in figures(tmp_path / "whole")) == 2 * 25


@pytest.mark.parametrize(("limits", "steps"), [({}, 8), ({"max_steps": 9}, 9), ({"max_steps": 9, "epochs": 1}, 4)])
def test_the_number_of_steps(cpl, job, tmp_path, limits, steps):
    cpl("train", **job, **limits, out=tmp_path)
    assert [line["step"] for line in figures(tmp_path)] == list(range(1, steps + 1))


def test_optimizer_state_is_float32_under_a_bfloat16_model(cpl, job, tmp_path):
    cpl("train", **job, dtype="bfloat16", max_steps=1, save_every=1, out=tmp_path)
    state = load_file(tmp_path / "checkpoints/step-00000001/shard-00001-model-00001-of-00001.safetensors")
    assert {tensor.dtype for tensor in state.values()} == {torch.float32} and any("exp_avg_sq" in key for key in state)


def test_a_pair_with_an_overlong_answer_is_dropped_whole_and_counted(cpl, job, tmp_path):
    pairs = example_pairs(1)
    write_jsonl(job["data"], [*pairs, pairs[0] | {"rejected": "mot " * 5000}])
    assert "dropped 1 of 5 pairs" in cpl("train", **job, max_steps=1, out=tmp_path).err
    assert figures(tmp_path)[0]["loss"] == pytest.approx(Oracle(job["model"]).step_loss(pairs).item(), rel=1e-5)
    assert json.loads((tmp_path / "run.json").read_text())["counts"]["dropped_too_long"] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_length": 5}, "all 25 pairs are longer than --max-length 5"),
        ({"weight_sent": 0, "weight_ctx": 0, "objective": "cpo"}, "leave out all its 25 pairs"),
    ],
)
def test_no_surviving_pair_is_an_error(cpl, job, tmp_path, options, cause):
    assert cause in cpl.fails("train", **job | options, out=tmp_path / "out")


def test_a_non_finite_loss_names_its_sentence_and_spares_the_weights(cpl, job, tiny, tmp_path):
    model = shutil.copytree(tiny("qwen2"), tmp_path / "poisoned")
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][ChatTokenizer(model).encode_texts(["@"])[0][0]] = torch.inf
    save_file(tensors, model / "model.safetensors")
    pairs = read_jsonl(job["data"])
    write_jsonl(job["data"], [pair | {"chosen": "@ @"} if pair["index"] == 5 else pair for pair in pairs])

    error = cpl.fails("train", **job | {"model": model}, save_every=1, out=tmp_path / "out")
    assert "not finite" in error and error.endswith(": train#5")
    saved = list(tmp_path.glob("out/checkpoints/*/*.safetensors"))
    assert saved and all(tensor.isfinite().all() for path in saved for tensor in load_file(path).values())
    assert not (tmp_path / "out/adapter").exists()


def test_a_non_finite_gradient_under_a_finite_loss_is_caught(cpl, job, tmp_path, monkeypatch):
    from cplcore.model.network import PackedPass

    forward = PackedPass.forward
    # sqrt(0) is 0, and its slope is infinite.
    monkeypatch.setattr(PackedPass, "forward", lambda *given: (out := forward(*given)) + (out - out.detach()).sqrt())
    error = cpl.fails("train", **job, out=tmp_path)
    assert "(norm nan) is not finite" in error and "loss (nan)" not in error


def test_validation_keeps_the_best_adapter_and_stops_early(cpl, job, tmp_path):
    held_out = example_pairs(16)[-8:]
    options = {"valid_data": write_jsonl(tmp_path / "valid.jsonl", held_out), "valid_every": 2, "patience": 2}
    cpl("train", **job | {"lr": 0.05}, **options, max_steps=200, warmup=0, out=tmp_path)
    lines = [line for line in figures(tmp_path) if "valid/loss" in line]
    best = min(lines, key=lambda line: line["valid/loss"])
    assert [line["step"] for line in lines] == list(range(2, best["step"] + 5, 2))
    oracle = Oracle(job["model"], tmp_path / "best")
    assert oracle.step_loss(held_out).item() == pytest.approx(best["valid/loss"], rel=1e-4)
    margins = torch.cat([terms[:, 2] for terms in oracle.pair_terms(held_out).values()])
    assert best["valid/accuracy"] == pytest.approx((margins > 0).float().mean().item())


def test_tensorboard_gets_the_same_figures(cpl, job, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cpl("train", **job, max_steps=2, tensorboard=True, out=tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in figures(tmp_path)])


def test_beta_by_pair_and_by_difficulty(cpl, job, tmp_path):
    first, second = example_pairs(1)[:2]
    write_jsonl(job["data"], [first | {"chosen_score": 0.75}, second | {"chosen_score": 0.25, "beta": 0.02}])
    cpl("train", **job, beta_by_difficulty=2, nll="none", max_steps=1, out=tmp_path)
    oracle = Oracle(job["model"])
    expected = oracle.step_loss([first], beta=0.15, nll="none") + oracle.step_loss([second], beta=0.05, nll="none")
    assert figures(tmp_path)[0]["loss"] == pytest.approx(expected.item(), rel=1e-4)
    write_jsonl(job["data"], [first])
    assert "needs a chosen_score" in cpl.fails("train", **job, beta_by_difficulty=2, out=tmp_path / "other")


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
    (line,) = figures(tmp_path)
    assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)


def test_the_mix_takes_the_largest_sample_with_those_shares(cpl, tiny, tmp_path):
    for name, count in (("a", 14), ("b", 50)):
        (tmp_path / name).write_text("".join(f"{name} {number}\n" for number in range(count)))
    printed = cpl(
        "train", objective="lm", model=tiny(), data=[tmp_path / "a", tmp_path / "b"], mix="70,30", out=tmp_path
    )
    assert "takes 6 of 50 lines" in printed.err and sum(line["examples"] for line in figures(tmp_path)) == 20


def test_alpaca_sft_varies_its_instruction(tiny, tmp_path):
    settings = {"prompts": "alpaca", "condition": "sent", "src_lang": "en", "tgt_lang": "bho", "out": tmp_path}
    tokenizer, instructions = ChatTokenizer(tiny()), set()
    groups = groups_of(tokenizer, DEMO["sft"], objective="sft", **settings)
    for group, row in zip(groups, read_jsonl(DEMO["sft"]), strict=True):
        _, instruction, source, output, *_ = tokenizer.decode(group.completions[0].prompt.tolist()).splitlines()
        assert "Bhojpuri" in instruction and (source, output) == (f"Input: {row['src']}", "Output:")
        instructions.add(instruction)
    assert len(instructions) == 6
