"""Gemma, Cohere and Hunyuan, sliding windows and YaRN, against transformers and peft."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from cplcore import Model, train
from cplcore.decoding.sampler import Sampling
from cplcore.decoding.scheduler import Request
from cplcore.model.network import PackedPass
from cplcore.model.packing import Completion, PackedBatch
from tests.support.decoding import CPU, generate, make_generator, reference_draw
from tests.support.library import assert_logprobs_match, decoder_of
from tests.support.oracle import Oracle, write_peft_adapter
from tests.support.tiny_models import NEWER_FAMILIES, write_tiny_model
from tests.support.training import PLACES, assert_step_matches

PAIRS = [
    {"kind": "sent", "chosen_prompt": prompt, "rejected_prompt": prompt, "chosen": "La rive.", "rejected": "La banque"}
    | {"doc": "a", "index": 0}
    for prompt in ["Translate:\n\nThe bank\nis closed."]
]
IDS = np.arange(5, 45, dtype=np.int32)


def our_logprobs(decoder):
    return PackedPass(decoder)(PackedBatch([Completion(IDS[:1], IDS[1:])], CPU))[0]


def assert_greedy_matches(folder, device="cpu", limit=5, **options):
    """One prompt outgrows the window as it is answered, one did before, and two sequences share that one's slots."""
    oracle, prompts = Oracle(folder), [IDS[:5], IDS[3:25]]
    engine = make_generator(folder, on=torch.device(device), dtype="float32", **options).engine()
    engine.stop_ids = ()
    ours = generate(engine, [Request(prompt, limit, [None] * count) for count, prompt in enumerate(prompts, 1)])
    for prompt, outputs in zip(prompts, ours, strict=True):
        ids = torch.tensor(prompt).long()[None]
        settings = {"do_sample": False, "max_new_tokens": limit, "eos_token_id": -1, "pad_token_id": 0}
        expected = oracle.model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :]
        assert [output.tokens for output in outputs] == [expected.tolist()] * len(outputs)


@pytest.mark.parametrize("family", [*NEWER_FAMILIES, "gemma3"])
def test_logprobs_equal_transformers(tiny, family):
    assert_logprobs_match(tiny(family), sentences=2)


@pytest.mark.parametrize(("backend", "device"), PLACES)
@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_the_loss_and_every_lora_gradient(tiny, tmp_path, family, backend, device):
    assert_step_matches(tiny(family), tmp_path, lambda o: o.step_loss(PAIRS), device, pairs=PAIRS, backend=backend)


@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_the_gradients_of_the_base_weights_under_checkpointing(tiny, family):
    ours, oracle = decoder_of(tiny(family)).requires_grad_(True), Oracle(tiny(family))
    ours.activation_checkpointing = True
    our_logprobs(ours).sum().backward()
    oracle.logprobs_of_ids(IDS[:1].tolist(), IDS[1:].tolist()).sum().backward()
    for weight, parts in ours.checkpoint_layout():
        expected = torch.cat([oracle.model.get_parameter(name).grad for name in parts])
        assert (weight.grad - expected).norm() < 2e-5 * expected.norm(), parts


@pytest.mark.parametrize(("backend", "device"), PLACES)
@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_greedy_equals_transformers(tmp_path, family, backend, device):
    # With its head tied, a random model mostly repeats its last token, whatever it attends to.
    assert_greedy_matches(write_tiny_model(tmp_path, family, tie_word_embeddings=False), device, backend=backend)


@pytest.mark.parametrize("family", ["gemma2", "cohere"])
def test_samples_follow_the_capped_or_scaled_logits(tiny, family):
    sampler, oracle = make_generator(tiny(family), Sampling(0.7)).engine().sampler, Oracle(tiny(family))
    with torch.no_grad():
        result = oracle.model(torch.tensor(IDS).long()[None], output_hidden_states=True)
        uniforms = np.random.default_rng(0).random((len(IDS), 2))
        tokens = sampler(result.hidden_states[-1][0], torch.tensor(uniforms), "torch")
    logits = result.logits[0].double().numpy()
    assert tokens.tolist() == [reference_draw(row, pair, 0.7) for row, pair in zip(logits, uniforms, strict=True)]


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
VARIANTS = {
    "mistral's window": ("mistral", {"sliding_window": 7}),
    "qwen's later layers": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "yarn": ("qwen3", {"rope_scaling": YARN, "rope_theta": 1e3}),
    "yarn's options": (
        "qwen2",
        {"rope_scaling": YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False, "attention_factor": 1.3}},
    ),
    "yarn's mscale": ("llama", {"rope_scaling": {"type": "yarn", "factor": 9.0, "mscale": 2.0, "mscale_all_dim": 0.5}}),
    "dynamic": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
    "biases": ("cohere2", {"attention_bias": True}),
}


@pytest.mark.parametrize(("family", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_windows_and_rope_scaling(tmp_path, family, changes):
    assert_logprobs_match(write_tiny_model(tmp_path, family, **changes), sentences=1)
    assert_greedy_matches(tmp_path, limit=12)


@pytest.mark.parametrize("family", [*NEWER_FAMILIES, "gemma3"])
def test_peft_loads_our_adapter_and_transformers_our_export(tiny, cpl, tmp_path, family):
    from peft import get_peft_model_state_dict

    model, adapter = Model(tiny(family), device="cpu"), tmp_path / "adapter"
    train(model, PAIRS, objective="cpl", max_steps=2, lr=0.02, warmup=0)
    model.save(adapter)
    adapted = Oracle(tiny(family), adapter)
    assert get_peft_model_state_dict(adapted.model).keys() == load_file(adapter / "adapter_model.safetensors").keys()
    cpl("export", model=tiny(family), adapter=adapter, out=tmp_path / "out")
    ours = our_logprobs(model.training_network())
    assert (ours - our_logprobs(decoder_of(tiny(family)))).abs().max() > 0.1
    for oracle in (adapted, Oracle(tmp_path / "out", dtype="auto")):
        theirs = oracle.logprobs_of_ids(IDS[:1].tolist(), IDS[1:].tolist())
        torch.testing.assert_close(ours.double(), theirs, atol=1e-4, rtol=0)
    torch.testing.assert_close(our_logprobs(decoder_of(tmp_path / "out")), ours, atol=1e-4, rtol=0)


def test_pefts_adapter_for_a_multimodal_model_loads_under_its_old_names_too(tiny, tmp_path):
    path = write_peft_adapter(tiny("gemma3"), tmp_path) / "adapter_model.safetensors"
    assert_logprobs_match(tiny("gemma3"), str(tmp_path), sentences=1)
    expected, tensors = our_logprobs(decoder_of(tiny("gemma3"), tmp_path)), load_file(path)
    assert any("vision_tower" in name for name in tensors)
    old = {name.replace("model.model.language_model", "model.language_model.model"): t for name, t in tensors.items()}
    assert old.keys() != tensors.keys()
    save_file(old, path)
    assert our_logprobs(decoder_of(tiny("gemma3"), tmp_path)).equal(expected)


@pytest.mark.parametrize(
    ("text", "head", "image"),
    [
        ("language_model.model.", "language_model.lm_head.", ""),
        ("model.language_model.", "lm_head.", "model."),
        ("model.language_model.model.", "model.language_model.lm_head.", "model."),
    ],
)
def test_every_naming_of_a_multimodal_checkpoint_is_its_text_model(tiny, tmp_path, text, head, image):
    alone = write_tiny_model(tmp_path / "alone", "gemma3_text", tie_word_embeddings=False)
    whole = shutil.copytree(tiny("gemma3"), tmp_path / "whole")
    tensors = {f"{image}vision_tower.encoder.layers.0.self_attn.q_proj.weight": torch.ones(2, 2)}
    for name, tensor in load_file(alone / "model.safetensors").items():
        tensors[head + "weight" if "lm_head" in name else text + name.removeprefix("model.")] = tensor
    save_file(tensors, whole / "model.safetensors")
    assert our_logprobs(decoder_of(whole)).equal(our_logprobs(decoder_of(alone)))
    assert Model(whole).fingerprints == Model(alone).fingerprints
