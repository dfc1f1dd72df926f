"""Weights that change between two parts of a piece of work, or under a live model."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save

from cplcore import Model, UserError, export, translate
from cplcore.model import weights
from cplcore.runtime.journal import Journal
from tests.model.test_weights import EMBEDDING, SFT, rewritten, weights_in
from tests.support.decoding import ROWS
from tests.support.oracle import write_peft_adapter

LANGUAGES, SHORT = {"src_lang": "en", "tgt_lang": "fr"}, {"max_new_tokens": 4, "condition": "sent"}


def overwrite(path, change):
    """In place, as `cp` does."""
    path.write_bytes(save({key: change(key, own.clone()) for key, own in load_file(path).items()}, {"format": "pt"}))


def one_value(key, tensor):
    if key == EMBEDDING:
        tensor[3, 1] += 1e-6
    return tensor


@pytest.fixture
def folder(tiny, tmp_path):
    return rewritten(tiny(), tmp_path / "model")


@pytest.mark.parametrize("between", ["nothing", "an edit", "an upgrade"])
def test_a_journal_serves_only_the_very_same_weights(folder, cpl, tmp_path, monkeypatch, between):
    job = {"model": folder, "data": SFT["data"], **LANGUAGES, **SHORT, "out": tmp_path / "out.txt"}
    with monkeypatch.context() as stopped:
        stopped.setattr(Journal, "discard", lambda _: None)
        if between == "an upgrade":
            stopped.setattr(Model, "journal_key", Model.coarse_key)
        cpl("translate", **job)
    if between == "an edit":
        overwrite(folder / "model.safetensors", one_value)
    assert ("already done" in cpl("translate", **job).err) == (between != "an edit")


def test_a_run_is_not_taken_up_with_one_other_value(folder, cpl, tmp_path):
    cpl("train", **SFT, model=folder, out=tmp_path / "run")
    overwrite(folder / "model.safetensors", one_value)
    assert "other contents of --model (its weights)" in cpl.fails("train", **SFT, model=folder, out=tmp_path / "run")


def test_a_large_checkpoint_is_read_again_only_once_it_has_changed(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(weights, "_REMEMBERED_BYTES", 0)
    first = weights_in(folder).contents
    with monkeypatch.context() as unread:
        unread.delattr(weights.Weights, "_hash_of")
        assert weights_in(folder).contents == first
    overwrite(folder / "model.safetensors", one_value)
    assert weights_in(folder).contents != first


def test_the_contents_are_the_same_in_other_shards_and_a_wider_type(tiny, tmp_path):
    assert weights_in(rewritten(tiny("llama"), tmp_path / "whole")).contents == weights_in(tiny("llama")).contents
    narrow = rewritten(tiny(), tmp_path / "narrow", lambda own: {key: own[key].bfloat16() for key in own})
    wide = rewritten(narrow, tmp_path / "wide", lambda own: {key: own[key].float() for key in own})
    assert weights_in(narrow).contents == weights_in(wide).contents != weights_in(tiny()).contents


def test_a_live_model_never_mixes_its_files_with_later_ones(folder, tiny, tmp_path):
    adapter = write_peft_adapter(tiny(), tmp_path / "adapter")
    model, plain = Model(folder, adapter, **LANGUAGES), translate(Model(tiny(), **LANGUAGES), ROWS, **SHORT)
    expected = translate(Model(tiny(), adapter, **LANGUAGES), ROWS, **SHORT)
    overwrite(adapter / "adapter_model.safetensors", lambda _, tensor: tensor * 0)
    assert translate(model, ROWS, **SHORT) == expected != plain

    overwrite(folder / "model.safetensors", lambda _, tensor: -tensor)
    assert translate(model, ROWS, **SHORT) == expected
    model.use_adapter(None)
    with pytest.raises(UserError, match=r"model\.safetensors has changed since the model was opened"):
        translate(model, ROWS, **SHORT)


def test_a_model_outlives_its_deleted_weights_but_takes_no_other_config(folder, tiny, tmp_path):
    model, unread = Model(folder, write_peft_adapter(tiny(), tmp_path / "adapter"), **LANGUAGES), Model(folder)
    translate(model, ROWS, **SHORT)
    (folder / "model.safetensors").unlink()
    model.use_adapter(None)
    assert translate(model, ROWS, **SHORT) == translate(Model(tiny(), **LANGUAGES), ROWS, **SHORT)
    shutil.copytree(tiny("mistral"), folder, dirs_exist_ok=True)
    for work in (lambda: export(model, tmp_path / "out"), unread.training_network):
        with pytest.raises(UserError, match="has changed since the model was opened"):
            work()


def test_a_run_that_an_earlier_release_misread_is_taken_up(tiny, cpl, tmp_path):
    job = SFT | {"model": tiny(), "tgt_lang": "Dari", "out": tmp_path}
    cpl("train", **job)
    record = json.loads((tmp_path / "run.json").read_text())
    record["inputs"]["data"] = "with Persian in its prompts"
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert "other contents of --data" in cpl.fails("train", **job)
    del record["inputs"]["weights"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert "already finished" in cpl("train", **job).err
