"""Which tensors of a checkpoint are used, how checkpoints are told apart, and what is never saved."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from cplcore.model.adapter import copy_adapter
from cplcore.model.config import DecoderConfig
from cplcore.model.export import write_checkpoint
from cplcore.model.lora import LoraSpec, initialise_lora, inject_lora, lora_modules
from cplcore.model.metadata import AdapterMetadata
from cplcore.model.weights import Weights
from cplcore.prompts.chat import ChatTokenizer
from cplcore.runtime.errors import UserError
from cplcore.runtime.ranks import Ranks
from tests.model.lfs import LFS_POINTER
from tests.support.commands import finish, start
from tests.support.library import decoder_of
from tests.support.oracle import Oracle, write_peft_adapter
from tests.support.tiny_models import DEMO

CPU, TOKENS = torch.device("cpu"), torch.arange(5, 45)[None]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SFT = {"objective": "sft", "data": DEMO["test"], "src_lang": "en", "tgt_lang": "fr", "max_steps": 1, "batch_size": 2}


def rewritten(base, folder, change=lambda tensors: {}, **config):
    """A copy of `base` in one file, with the tensors that `change` returns."""
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    tensors = {key: value for path in base.glob("*.safetensors") for key, value in load_file(path).items()}
    (folder / "model.safetensors").unlink(missing_ok=True)
    save_file(tensors | change(tensors), folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | config))
    return folder


def own_head(tensors):
    return {HEAD: tensors[EMBEDDING].flip(0)}


def weights_in(folder):
    return Weights(folder, DecoderConfig.read(folder))


def test_a_head_of_its_own_overrules_the_tie_in_training_and_export(tiny, cpl, tmp_path):
    tied = rewritten(tiny(), tmp_path / "tied", own_head)
    untied = rewritten(tiny(), tmp_path / "untied", own_head, tie_word_embeddings=False)
    for model in (tied, untied):
        cpl("train", **SFT, model=model, lr=0.01, out=tmp_path / f"{model.name}-run")
    adapters = [load_file(tmp_path / f"{name}-run/adapter/adapter_model.safetensors") for name in ("tied", "untied")]
    torch.testing.assert_close(*adapters, atol=0, rtol=0)
    adapter = tmp_path / "tied-run/adapter"
    assert "differs from the embedding" in cpl("export", model=tied, adapter=adapter, out=tmp_path / "out").err
    expected = Oracle(untied, adapter).model(TOKENS).logits
    torch.testing.assert_close(Oracle(tmp_path / "out").model(TOKENS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_full_fine_tune_trains_and_keeps_that_head(tiny, tmp_path):
    model = rewritten(tiny(), tmp_path / "base", own_head)
    finish(start("train", **SFT, model=model, lora_rank=0, lr=1e-3, warmup=0, out=tmp_path))
    change = Oracle(tmp_path / "model").model.lm_head.weight - load_file(model / "model.safetensors")[HEAD]
    assert 0 < change.abs().max() < 2e-3


def test_a_copy_of_the_embedding_stays_tied_and_one_other_value_does_not(tiny, tmp_path):
    copied = weights_in(rewritten(tiny(), tmp_path / "copy", lambda tensors: {HEAD: tensors[EMBEDDING].clone()}))
    assert copied.config.tie_word_embeddings and copied.identity == weights_in(tiny()).identity

    def nearly(tensors):
        head = tensors[EMBEDDING].clone()
        head[-2, -1] += 1
        return {HEAD: head}

    assert not weights_in(rewritten(tiny(), tmp_path / "nearly", nearly)).config.tie_word_embeddings
    with pytest.raises(UserError, match=r"lm_head\.weight has shape"):
        weights_in(rewritten(tiny(), tmp_path / "short", lambda tensors: {HEAD: tensors[EMBEDDING][1:].clone()}))


def test_a_dry_run_needs_no_weights(tiny, cpl, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    assert cpl("train", **SFT, model=model, lora_rank=0, dry_run=True, out=tmp_path / "out").out


def test_the_identity_follows_every_tensor_and_not_the_files(tiny, tmp_path):
    base, keys = tiny("qwen2"), load_file(tiny("qwen2") / "model.safetensors")
    identities = {weights_in(base).identity}
    for key in keys:
        last = torch.tensor([len(keys[key]) - 1])
        changed = {key: keys[key].index_fill(0, last, 0.5)}
        identities.add(weights_in(rewritten(base, tmp_path / "changed", lambda _, own=changed: own)).identity)
    assert len(identities) == len(keys) + 1

    assert weights_in(rewritten(tiny("llama"), tmp_path / "whole")).identity == weights_in(tiny("llama")).identity
    narrow = rewritten(base, tmp_path / "narrow", lambda own: {key: own[key].bfloat16() for key in own})
    wide = rewritten(narrow, tmp_path / "wide", lambda own: {key: own[key].float() for key in own})
    assert weights_in(narrow).identity == weights_in(wide).identity


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_are_never_saved(tiny, tmp_path, value):
    model, spec = decoder_of(tiny()), LoraSpec(2, 4)
    model.norm.weight.data[-1] = value
    with pytest.raises(UserError, match=r"model\.norm\.weight is not all finite"):
        write_checkpoint(tmp_path, model, ChatTokenizer(tiny()), torch.float32, Ranks("cpu"))
    inject_lora(model, spec)
    initialise_lora(model, 0)
    with pytest.raises(UserError, match="--lora-alpha"):
        copy_adapter(model, LoraSpec(2, 1e308), "base", None, AdapterMetadata({}))
    list(lora_modules(model))[-1].a.data[0, 0] = value
    with pytest.raises(UserError, match=r"lora_A\.weight is not all finite"):
        copy_adapter(model, spec, "base", None, AdapterMetadata({}))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", ["model.safetensors", "adapter_model.safetensors", "tokenizer.json", "tokenizer.model", "vocab.json"]
)
def test_a_git_lfs_pointer_is_named(tiny, cpl, tmp_path, name):
    model = write_peft_adapter(tiny(), shutil.copytree(tiny(), tmp_path / "model"))
    if name in ("tokenizer.model", "vocab.json"):
        (model / "tokenizer.json").unlink()
    if name == "vocab.json":
        (model / "merges.txt").write_text("#version: 0.2\n")
    (model / name).write_text(LFS_POINTER)
    assert f"{name} is a Git LFS pointer" in cpl.fails("export", model=model, adapter=model, out=tmp_path / "out")
