"""Which tensors of a checkpoint are used, which files are refused, and how checkpoints are told apart."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from cplcore import Model, UserError
from cplcore.model.checkpoint import Checkpoint
from cplcore.model.decoder import EMBEDDING, HEAD
from cplcore.model.model import open_checkpoint
from cplcore.runtime.journal import Journal
from tests.support.commands import finish, start
from tests.support.library import decoder_of
from tests.support.oracle import Oracle
from tests.support.tiny_models import DEMO, LFS_POINTER, edited_copy, overwrite_tensors

TOKENS = torch.arange(5, 45)[None]
CORPUS = {"data": DEMO["test"], "src_lang": "en", "tgt_lang": "fr"}
SFT = CORPUS | {"objective": "sft", "max_steps": 1, "batch_size": 2}


def checkpoint_in(folder):
    return open_checkpoint(str(folder))


@pytest.fixture
def folder(tiny, tmp_path):
    return edited_copy(tiny(), tmp_path / "model")


# ---- Files that are refused ----


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "unsupported architecture GPT2LMHeadModel"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "unsupported architecture"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"rope_scaling": {"type": "longrope", "factor": 4}}, "RoPE scaling 'longrope'"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \[48, 32\]"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "no place for the checkpoint's model.layers.1"),
    ],
)
def test_a_config_that_is_unsupported_or_does_not_fit_the_weights_is_refused(tiny, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        decoder_of(edited_copy(tiny(), tmp_path, **changes))


def test_truncated_weights_are_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(UserError, match=r"model\.safetensors: not a whole"):
        decoder_of(folder)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "adapter_model.safetensors", "tokenizer.json", "tokenizer.model", "vocab.json"]
)
def test_a_git_lfs_pointer_is_named(folder, peft_adapter, cpl, tmp_path, name):
    model = shutil.copytree(peft_adapter, folder, dirs_exist_ok=True)
    if name in ("tokenizer.model", "vocab.json"):
        (model / "tokenizer.json").unlink()
    if name == "vocab.json":
        (model / "merges.txt").write_text("#version: 0.2\n")
    (model / name).write_text(LFS_POINTER)
    assert f"{name} is a Git LFS pointer" in cpl.fails("export", model=model, adapter=model, out=tmp_path / "out")


def test_a_dry_run_needs_no_weights(tiny, cpl, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    assert cpl("train", **SFT, model=model, lora_rank=0, dry_run=True, out=tmp_path / "out").out


# ---- A tied model with a separate head ----


def separate_head(tensors):
    return {HEAD: tensors[EMBEDDING].flip(0)}


def test_a_separate_head_overrules_the_tie_in_training_and_export(tiny, cpl, tmp_path):
    tied = edited_copy(tiny(), tmp_path / "tied", separate_head)
    untied = edited_copy(tiny(), tmp_path / "untied", separate_head, tie_word_embeddings=False)
    for model in (tied, untied):
        cpl("train", **SFT, model=model, lr=0.01, out=tmp_path / f"{model.name}-run")
    adapters = [load_file(tmp_path / f"{name}-run/adapter/adapter_model.safetensors") for name in ("tied", "untied")]
    torch.testing.assert_close(*adapters, atol=0, rtol=0)
    adapter = tmp_path / "tied-run/adapter"
    assert cpl("export", model=tied, adapter=adapter, out=tmp_path / "out").err.count("differs from the embedding") == 1
    expected = Oracle(untied, adapter).model(TOKENS).logits
    torch.testing.assert_close(Oracle(tmp_path / "out").model(TOKENS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_full_fine_tune_trains_and_keeps_that_head(tiny, tmp_path):
    model = edited_copy(tiny(), tmp_path / "base", separate_head)
    finish(start("train", **SFT, model=model, lora_rank=0, lr=1e-3, warmup=0, out=tmp_path))
    change = Oracle(tmp_path / "model").model.lm_head.weight - load_file(model / "model.safetensors")[HEAD]
    assert 0 < change.abs().max() < 2e-3


def test_a_copy_of_the_embedding_stays_tied_and_one_other_value_does_not(tiny, tmp_path):
    copied = checkpoint_in(edited_copy(tiny(), tmp_path / "copy", lambda tensors: {HEAD: tensors[EMBEDDING].clone()}))
    assert copied.stored_config.tie_word_embeddings and copied.sampled_hash == checkpoint_in(tiny()).sampled_hash

    def nearly(tensors):
        head = tensors[EMBEDDING].clone()
        head[-2, -1] += 1
        return {HEAD: head}

    assert not checkpoint_in(edited_copy(tiny(), tmp_path / "nearly", nearly)).stored_config.tie_word_embeddings
    with pytest.raises(UserError, match=r"lm_head\.weight has shape"):
        decoder_of(edited_copy(tiny(), tmp_path / "short", lambda tensors: {HEAD: tensors[EMBEDDING][1:].clone()}))


# ---- Hashes ----


def test_the_sampled_hash_follows_every_tensor(tiny, tmp_path):
    base = tiny("qwen2")
    tensors, hashes = load_file(base / "model.safetensors"), {checkpoint_in(base).sampled_hash}
    for key, tensor in tensors.items():
        changed = {key: tensor.index_fill(0, torch.tensor([len(tensor) - 1]), 0.5)}
        hashes.add(checkpoint_in(edited_copy(base, tmp_path, lambda _, changed=changed: changed)).sampled_hash)
    assert len(hashes) == len(tensors) + 1


def test_the_hashes_are_the_same_in_other_shards_and_a_wider_type(tiny, tmp_path):
    def hashes(folder):
        checkpoint = checkpoint_in(folder)
        return {checkpoint.full_hash, checkpoint.sampled_hash}

    sharded = tiny("llama")
    assert len(list(sharded.glob("model-*.safetensors"))) > 1
    assert hashes(edited_copy(sharded, tmp_path / "whole")) == hashes(sharded)
    narrow = edited_copy(tiny(), tmp_path / "narrow", lambda tensors: {k: t.bfloat16() for k, t in tensors.items()})
    wide = edited_copy(narrow, tmp_path / "wide", lambda tensors: {k: t.float() for k, t in tensors.items()})
    assert hashes(narrow) == hashes(wide) and hashes(wide).isdisjoint(hashes(tiny()))


def nudge_one_value(key, tensor):
    if key == EMBEDDING:
        tensor[3, 1] += 1e-6
    return tensor


def test_a_large_checkpoint_is_hashed_again_only_once_it_has_changed(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("cplcore.model.checkpoint._CACHED_HASH_BYTES", 0)
    first = checkpoint_in(folder).full_hash
    with monkeypatch.context() as unread:
        unread.delattr(Checkpoint, "_hash_tensor")
        assert checkpoint_in(folder).full_hash == first
    overwrite_tensors(folder / "model.safetensors", nudge_one_value)
    assert checkpoint_in(folder).full_hash != first


@pytest.mark.parametrize("between", ["nothing", "an edit", "an upgrade"])
def test_a_journal_serves_only_the_very_same_weights(folder, cpl, tmp_path, monkeypatch, between):
    job = {"model": folder, **CORPUS, "max_new_tokens": 4, "condition": "sent", "out": tmp_path / "out.txt"}
    with monkeypatch.context() as stopped:
        stopped.setattr(Journal, "discard", lambda _: None)
        if between == "an upgrade":
            stopped.setattr(Model, "journal_key", Model.sampled_key)
        cpl("translate", **job)
    if between == "an edit":
        overwrite_tensors(folder / "model.safetensors", nudge_one_value)
    assert ("already done" in cpl("translate", **job).err) == (between != "an edit")


def test_a_run_is_not_resumed_if_one_weight_has_changed(folder, cpl, tmp_path):
    cpl("train", **SFT, model=folder, out=tmp_path / "run")
    overwrite_tensors(folder / "model.safetensors", nudge_one_value)
    assert "other contents of --model (its weights)" in cpl.fails("train", **SFT, model=folder, out=tmp_path / "run")


def test_a_run_that_an_earlier_release_misread_is_resumed(tiny, cpl, tmp_path):
    job = SFT | {"model": tiny(), "tgt_lang": "Dari", "out": tmp_path}
    cpl("train", **job)
    record = json.loads((tmp_path / "run.json").read_text())
    record["inputs"]["data"] = "with Persian in its prompts"
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert "other contents of --data" in cpl.fails("train", **job)
    del record["inputs"]["weights"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert "already finished" in cpl("train", **job).err
