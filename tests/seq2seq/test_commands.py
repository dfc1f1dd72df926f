"""Every command on an encoder-decoder."""

import json
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from cplcore import Model, evaluate, train, translate
from cplcore.model.network import PackedPass
from cplcore.model.packing import Completion
from tests.support.commands import finish, read_jsonl, start, write_jsonl
from tests.support.decoding import CPU, ROWS
from tests.support.library import interrupted
from tests.support.tiny_models import DEMO
from tests.support.training import assert_equal_to_rounding, assert_identical, signal_during
from tests.support.translators import LANGUAGES, PAIRS, Seq2SeqOracle, assert_logprobs_match

SFT = {"objective": "sft", "data": DEMO["test"], "batch_size": 6, "lr": 1e-3, "device": "cpu", **LANGUAGES}
FROM_SCRATCH = {"lora_rank": 0, "schedule": "inverse-sqrt", "warmup_steps": 10, "adam_beta2": 0.98}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["transformer-base", "mega", "lightconv-base"])
def test_from_scratch_to_an_export_of_a_preference_trained_model(cpl, tmp_path, family):
    data = write_jsonl(tmp_path / "a.jsonl", ROWS[:6])
    new, sft, sampled, cpl_run = (tmp_path / name for name in ("new", "sft", "sampled", "cpl"))
    cpl("init", architecture=family, width=64, layers=1, vocab_size=400, data=data, **LANGUAGES, out=new)
    steps = {"max_steps": 100, "lr": 6e-3, "batch_size": 12, "valid_corpus": data, "valid_every": 100}
    cpl("train", **SFT | FROM_SCRATCH | steps | {"data": data}, model=new, dropout=0.05, out=sft)
    assert read_jsonl(sft / "metrics.jsonl")[-1]["valid/chrf"] > 90
    model, pairs = sft / "best", sampled / "pairs.jsonl"
    loose = {"metric": "chrf", "min_words": 0, "min_score": -1}
    cpl("sample", model=model, data=data, temperature=2, max_new_tokens=40, **loose, out=sampled)
    cpl("train", objective="cpl", model=model, data=pairs, max_steps=3, lr=1e-4, batch_size=99, out=cpl_run)
    first, *_, last = read_jsonl(cpl_run / "metrics.jsonl")
    assert last["loss"] < first["loss"]
    cpl("export", model=model, adapter=cpl_run / "adapter", out=tmp_path / "export")
    assert "the encoder reads `{context} <sep> {source} </s>`" in (tmp_path / "export/README.md").read_text()
    expected = translate(Model(model, cpl_run / "adapter"), data, beams=2)
    assert translate(Model(tmp_path / "export"), data, beams=2) == expected and len(set(expected)) == 6


def test_a_full_fine_tune_follows_transformers_step_by_step_and_loads_there(cpl, translator, tmp_path):
    oracle, rows = Seq2SeqOracle(translator("mbart50"), "mbart50"), ROWS[:6]
    steps = {"max_steps": 4, "warmup_steps": 2, "condition": "sent", "data": write_jsonl(tmp_path / "a.jsonl", rows)}
    cpl("train", **SFT | FROM_SCRATCH | steps, model=translator("mbart50"), out=tmp_path / "out")
    optimizer, losses = torch.optim.AdamW(oracle.model.parameters(), betas=(0.9, 0.98), weight_decay=0), []
    for share in (0.5, 1, (2 / 3) ** 0.5, 0.5**0.5):
        optimizer.zero_grad()
        losses.append(-torch.cat([oracle.logprobs(row["src"], row["ref"]) for row in rows]).mean())
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(oracle.model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 1e-3 * share
        optimizer.step()
    ours = [line["loss"] for line in read_jsonl(tmp_path / "out/metrics.jsonl")]
    assert ours == pytest.approx([loss.item() for loss in losses], rel=1e-4)
    assert_logprobs_match(tmp_path / "out/model", "mbart50")


@pytest.mark.parametrize("options", [{"lora_dropout": 0.1}, {"lora_rank": 0, "activation_checkpointing": True}])
def test_a_run_with_dropout_resumes_to_the_same_bits(cpl, translator, tmp_path, options):
    job = SFT | options | {"model": translator("t5"), "max_steps": 3, "condition": "sent", "batch_size": 3}
    cpl("train", **job, dropout=0.2, out=tmp_path / "whole")
    with interrupted("train"):
        assert cpl._run(["train"], job | {"dropout": 0.2, "out": tmp_path / "cut"})[0]
    assert "resuming after step 1" in cpl("train", **job, dropout=0.2, out=tmp_path / "cut").err
    assert_identical(tmp_path / "cut", tmp_path / "whole")
    cpl("train", **job, out=tmp_path / "without")
    whole, without = (read_jsonl(tmp_path / name / "metrics.jsonl")[0]["loss"] for name in ("whole", "without"))
    assert abs(whole - without) > 1e-3


@pytest.mark.parametrize("family", ["t5", "mega"])
def test_checkpointing_draws_the_same_masks_again(translator, family):
    def steps(**options):
        job = {"objective": "sft", "max_steps": 2, "lr": 1e-2, "dropout": 0.3, "lora_dropout": 0.2}
        model = Model(translator(family), **LANGUAGES)
        return [step["grad_norm"] for step in train(model, ROWS[:4], condition="sent", **job, **options)]

    assert steps(activation_checkpointing=True) == pytest.approx(steps(), rel=1e-5)


@pytest.mark.parametrize("options", [{"objective": "cpo"}, {"loss": "dpo"}, {"loss": "simpo"}])
def test_cpo_dpo_and_simpo_learn_their_pairs(translator, options):
    job = {"objective": "cpl", "max_steps": 5, "lr": 3e-3} | options
    first, *_, last = train(Model(translator("nllb"), **LANGUAGES), PAIRS, **job)
    assert last["margin"] > first["margin"] and last["loss"] < first["loss"]


def test_cxmi_and_a_contrastive_set_follow_from_transformers_logprobs(translator, tmp_path):
    oracle, rows = Seq2SeqOracle(translator("nllb"), "nllb"), ROWS[2:7]
    neighbours = list(pairwise(ROWS))
    items = [
        {"src": f"{a['src']} _eos {b['src']}", "dst": [f"x _eos {row['ref']}" for row in (b, a)], "true_ind": 0}
        for a, b in neighbours
    ]
    (path := tmp_path / "set.json").write_text(json.dumps(items))
    model = Model(translator("nllb"), **LANGUAGES, source_before=1)
    evaluate(model, rows, metrics="chrf", cxmi=True, contrastive=[path], max_new_tokens=3, out=tmp_path / "out")
    found = json.loads((tmp_path / "out/scores.json").read_text())
    ((cxmi,), (accuracy,)) = found["cxmi"].values(), found["contrastive"].values()

    def in_context(before, now, answer):
        return oracle.logprobs(f"{before}</s>{now['src']}", answer["ref"])

    contexts = ["", rows[0]["src"], "", rows[2]["src"], rows[3]["src"]]
    gains = [in_context(c, r, r) - oracle.logprobs(r["src"], r["ref"]) for c, r in zip(contexts, rows, strict=True)]
    assert cxmi["own document"]["score"] == pytest.approx(torch.cat(gains).mean().item(), rel=1e-3)
    right = [in_context(a["src"], b, b).sum() > in_context(a["src"], b, a).sum() for a, b in neighbours]
    assert 0 < accuracy["set"]["all"]["ctx"]["score"] == pytest.approx(100 * sum(right).item() / len(right))


def test_the_flops_of_a_step_are_those_that_pytorch_counts(translator, monkeypatch):
    monkeypatch.setattr("cpl_kernels._common.matmul.prefers_onednn", lambda: False)  # whose products it does not count
    model = Model(translator("transformer-base"))
    network, tokenizer = model.training_network().requires_grad_(True), model.tokenizer
    batch = network.pack(
        [Completion(tokenizer.encode_prompts([ROWS[0]["src"]])[0], *tokenizer.encode_answers(["la"]))], CPU
    )
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        PackedPass(network)(batch).sum().backward()
    assert network.useful_flops(batch) == pytest.approx(counter.get_total_flops(), rel=0.05)


def test_t5s_biases_are_laid_out_as_a_gpus_fused_attention_needs(translator):
    model = Model(translator("t5"), **LANGUAGES)
    with patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attention:
        translate(model, ROWS[:3], max_new_tokens=3)
    assert {call.args[3].stride(-1) for call in attention.call_args_list if call.args[3].shape[-1] > 1} == {1}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"compile": True}, "--compile is only for decoder-only"),
        ({"objective": "lm", "data": "LICENSE"}, "needs a source"),
        ({"lora_targets": "q_proj"}, "takes o, q, k, v"),
    ],
)
def test_what_an_encoder_decoder_cannot_do_is_refused(cpl, translator, tmp_path, options, cause):
    assert cause in cpl.fails("train", **SFT | options, model=translator("t5"), out=tmp_path / "out")


def test_a_decoder_refuses_dropout(cpl, tiny, tmp_path):
    assert "--lora-dropout" in cpl.fails("train", **SFT, model=tiny(), dropout=0.1, out=tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "options"), [("nllb", {}), ("mega", {"lora_rank": 0})])
def test_two_ranks_train_and_validate_as_one(translator, tmp_path, family, options):
    job = SFT | options | {"model": translator(family), "max_steps": 3, "save_every": 1, "lr": 1e-4}
    job |= {"valid_corpus": DEMO["test"], "max_new_tokens": 4, "micro_batch_tokens": 90}
    finish(start("train", **job, out=tmp_path / "one"))
    finish(start("train", ranks=2, prelude=signal_during(2, "SIGKILL"), **job, out=tmp_path / "two"), None)
    assert "resuming after step 1" in finish(start("train", ranks=2, **job, out=tmp_path / "two"))
    assert_equal_to_rounding(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
def test_two_ranks_sample_as_one(cpl, translator, tmp_path):
    job = {"model": translator("m2m_100"), "data": DEMO["test"], **LANGUAGES, "metric": "chrf", "max_new_tokens": 6}
    job |= {"add_reference": True, "min_words": 0, "min_score": -1, "max_margin": 9}
    cpl("sample", **job, out=tmp_path / "one")
    finish(start("sample", ranks=2, **job, out=tmp_path / "two"))
    assert read_jsonl(tmp_path / "two/pairs.jsonl") == read_jsonl(tmp_path / "one/pairs.jsonl") != []
