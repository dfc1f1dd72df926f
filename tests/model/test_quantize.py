"""--quantize nf4, against transformers and peft on weights that are rounded by NF4's definition."""

import json

import pytest
import torch

from cplcore import Model, train, translate
from cplcore.model.export import _SAMPLE_ANSWER, _SAMPLE_PROMPT
from cplcore.runtime.ranks import Ranks
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.library import assert_logprobs_match, interrupted
from tests.support.nf4 import with_nf4_values
from tests.support.oracle import Oracle, example_pairs, write_peft_adapter
from tests.support.tiny_models import DEMO, write_tiny_model
from tests.support.training import (
    PLACES,
    assert_identical,
    assert_loss_and_gradients_match,
    short_job,
    trainer_and_step,
)

LANGUAGES = {"src_lang": "en", "tgt_lang": "fr"}


@pytest.mark.parametrize(("backend", "device"), PLACES)
@pytest.mark.parametrize("targets", [{}, {"target_modules": ["q_proj", "down_proj"]}], ids=["all", "two"])
def test_a_step_has_the_gradients_of_the_rounded_model(tiny, tmp_path, backend, device, targets):
    adapter, pairs = write_peft_adapter(tiny("qwen2"), tmp_path / "adapter", r=8, **targets), example_pairs(1)
    options = {"objective": "cpl", "dtype": "float32", "max_grad_norm": 1e9, "quantize": "nf4", "backend": backend}
    options["activation_checkpointing"] = bool(targets)
    data = write_jsonl(tmp_path / "pairs.jsonl", pairs)
    trainer, step = trainer_and_step(tiny("qwen2"), adapter, Ranks(device), data, **options)
    metrics = trainer.finish(trainer.launch(step, lr=0.0))
    oracle = with_nf4_values(Oracle(tiny("qwen2"), adapter, torch.float64))
    assert_loss_and_gradients_match(trainer, metrics, oracle, oracle.step_loss(pairs))


@pytest.fixture
def adapter(tiny, cpl, tmp_path):
    cpl("train", **short_job(tiny(), tmp_path), quantize="nf4", out=tmp_path / "run")
    return tmp_path / "run/adapter"


def test_an_adapter_is_pefts_and_is_used_as_it_was_trained_unless_told(tiny, adapter):
    assert json.loads((adapter / "cpl.json").read_text())["quantize"] == "nf4"
    assert_logprobs_match(tiny(), adapter, oracle=with_nf4_values(Oracle(tiny(), adapter)))
    assert_logprobs_match(tiny(), adapter, quantize="none")


def test_a_model_changes_its_weights_with_its_adapter(tiny, adapter):
    model, rows = Model(tiny(), device="cpu", **LANGUAGES), read_jsonl(DEMO["test"])[:3]
    for used, oracle in (
        (None, Oracle(tiny())),
        (adapter, with_nf4_values(Oracle(tiny(), adapter))),
        (None, Oracle(tiny())),
    ):
        model.use_adapter(used)
        prompts = [model.prompter.prompt(sentence, "sent") for sentence in model.read_corpus(rows)]
        expected = [" ".join(oracle.greedy_text(prompt, 6).splitlines()) for prompt in prompts]
        assert translate(model, rows, condition="sent", max_new_tokens=6) == expected


def test_a_run_resumes_bit_for_bit_and_only_on_the_same_weights(tiny, cpl, adapter, tmp_path):
    job = short_job(tiny(), tmp_path) | {"out": tmp_path / "again"}
    with interrupted("train"):
        cpl._run(["train"], job | {"quantize": "nf4"})
    assert "with --quantize nf4, not None" in cpl.fails("train", **job)
    assert "resuming after step 1" in cpl("train", **job, quantize="nf4").err
    assert_identical(tmp_path / "again", adapter.parent)


def test_a_journal_keeps_the_two_kinds_of_weights_apart(tiny):
    assert (
        Model(tiny(), quantize="nf4").journal_key
        != Model(tiny(), quantize="none").journal_key
        == Model(tiny()).journal_key
    )


def test_rounds_and_grpo_sample_from_the_rounded_weights(tiny, cpl, tmp_path):
    data = write_jsonl(tmp_path / "corpus.jsonl", read_jsonl(DEMO["test"])[:4])
    options = {"max_steps": 1, "max_new_tokens": 6, "metric": "chrf"}
    filters = {"min_words": 0, "min_score": -1, "min_margin": 0, "rounds": 1, "valid_corpus": data}
    cpl(
        "rounds",
        model=tiny(terse=True),
        data=data,
        quantize="nf4",
        out=tmp_path / "out",
        **options | filters | LANGUAGES,
    )
    model = Model(tiny(terse=True), tmp_path / "out/adapter")
    assert train(model, data, objective="grpo", **options)[0]["kl"] == 0
    assert model.is_quantized and model.adapter.metadata.quantize == "nf4"


@pytest.mark.parametrize("quantize", [None, "none"])
def test_an_export_says_which_weights_it_has_and_how_far_the_logits_move(tiny, cpl, adapter, tmp_path, quantize):
    printed = cpl("export", model=tiny(), adapter=adapter, quantize=quantize, out=tmp_path / "out").err
    trained, tokens = with_nf4_values(Oracle(tiny(), adapter)), torch.arange(5, 45)[None]
    expected, exported = Oracle(tiny(), adapter) if quantize else trained, Oracle(tmp_path / "out")
    torch.testing.assert_close(exported.model(tokens).logits, expected.model(tokens).logits, atol=1e-4, rtol=0)
    said = "merged into the original weights" if quantize else "merged into the NF4 values that it was trained on"
    assert said in printed and said in (tmp_path / "out/README.md").read_text()

    prompt, answer = trained.prompt_ids(_SAMPLE_PROMPT), trained.answer_ids(_SAMPLE_ANSWER)
    first, second = (
        o.model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1] for o in (trained, exported)
    )
    divergence = (first.softmax(1) * (first.log_softmax(1) - second.log_softmax(1))).sum(1).mean()
    shift = {"largest": (first - second).abs().max().item(), "kl_divergence": divergence.item()}
    assert json.loads((tmp_path / "out/run.json").read_text())["logit_shift"] == pytest.approx(shift, abs=1e-4)


def test_what_cannot_be_quantized_is_refused(tiny, translator, cpl, tmp_path):
    job = short_job(tiny(), tmp_path) | {"quantize": "nf4", "out": tmp_path / "out"}
    whole = write_peft_adapter(tiny(), tmp_path / "whole", modules_to_save=["k_proj"], target_modules=["q_proj"])
    for changes, message in [
        ({"model": translator("t5")}, "only for decoder-only models"),
        ({"lora_rank": 0, "dry_run": True}, "--lora-rank 0"),
        ({"compile": True}, "--compile"),
        ({"model": write_tiny_model(tmp_path / "odd", "llama", intermediate_size=47)}, "whole blocks of 64"),
        ({"adapter": whole}, "--quantize none"),
    ]:
        assert message in cpl.fails("train", **job | changes)
