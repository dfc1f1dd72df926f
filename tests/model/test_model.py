"""How a `Model` holds its weights: across adapters, across a recipe's stages, and while its files change."""

import gc
import logging
import shutil
import weakref

import pytest
import torch

from cplcore import Model, UserError, export, translate
from cplcore.model.lora import lora_modules
from cplcore.runtime.cache import caching
from cplcore.runtime.errors import log
from tests.support.decoding import ROWS
from tests.support.library import decoder_of
from tests.support.tiny_models import edited_copy, overwrite_tensors

LANGUAGES = {"src_lang": "en", "tgt_lang": "fr"}


@pytest.fixture
def folder(tiny, tmp_path):
    return edited_copy(tiny(), tmp_path / "model")


@pytest.fixture
def without_garbage_collection():
    gc.disable()
    yield
    gc.enable()


def translated(model):
    return translate(model, ROWS, max_new_tokens=4, condition="sent")


def stage_model(folder, adapter=None, **options):
    """Open a model as a recipe's stage does."""
    return Model(folder, adapter, keep_loaded=False, device="cpu", **options)


def assert_same_weights(network, expected):
    torch.testing.assert_close(network.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_the_next_stage_takes_over_the_network_without_the_merged_adapter(tiny, peft_adapter):
    with caching():
        network = stage_model(tiny(), peft_adapter).inference_network()
        assert network.is_merged and not lora_modules(network)
        assert stage_model(tiny(), peft_adapter).training_network() is network
        assert_same_weights(network, decoder_of(tiny(), peft_adapter))
        stage_model(tiny(), peft_adapter).inference_network()
        assert stage_model(tiny()).inference_network() is network
        assert_same_weights(network, decoder_of(tiny()))


def test_a_stage_in_another_dtype_or_on_changed_files_frees_the_network_and_reads_anew(folder):
    with caching():
        first = weakref.ref(stage_model(folder).inference_network())
        assert stage_model(f"{folder}/").inference_network() is first()
        model = stage_model(folder, dtype="bfloat16")
        assert first() is None
        second = weakref.ref(model.inference_network())
        assert second().head.dtype == torch.bfloat16
        overwrite_tensors(folder / "model.safetensors", lambda _, tensor: -tensor)
        third = stage_model(folder, dtype="bfloat16").inference_network()
        assert second() is None
        assert_same_weights(third, decoder_of(folder, dtype="bfloat16"))


def test_a_dropped_model_frees_its_weights_at_once(tiny, peft_adapter, without_garbage_collection):
    model = Model(tiny(), peft_adapter, device="cpu")
    weight = weakref.ref(model.inference_network().head)
    del model
    assert weight() is None


def test_unloading_frees_a_network_that_the_checkpoint_never_held(tiny, without_garbage_collection):
    checkpoint = Model(tiny()).open_weights()
    network = checkpoint.new_network(torch.device("cpu"), torch.float32)
    network.cycle = [network]  # as FSDP's hooks make one
    weight = weakref.ref(network.head)
    del network
    checkpoint.unload()
    assert weight() is None


def test_a_missing_template_is_mentioned_once(folder, peft_adapter, tmp_path, caplog):
    with_template = shutil.copytree(peft_adapter, tmp_path / "adapter")
    shutil.move(folder / "chat_template.jinja", with_template)
    with caplog.at_level(logging.INFO, log.name):
        model = Model(folder)
        for adapter in (with_template, peft_adapter, None):
            model.use_adapter(adapter)
    assert caplog.text.count("has no chat template") == 1


def test_a_live_model_never_mixes_its_files_with_later_ones(folder, tiny, peft_adapter, tmp_path):
    adapter = shutil.copytree(peft_adapter, tmp_path / "adapter")
    model, expected = Model(folder, adapter, **LANGUAGES), translated(Model(tiny(), adapter, **LANGUAGES))
    overwrite_tensors(adapter / "adapter_model.safetensors", lambda _, tensor: tensor * 0)
    assert translated(model) == expected != translated(Model(tiny(), **LANGUAGES))

    overwrite_tensors(folder / "model.safetensors", lambda _, tensor: -tensor)
    assert translated(model) == expected
    model.use_adapter(None)
    with pytest.raises(UserError, match=r"model\.safetensors has changed since the model was opened"):
        translated(model)


def test_a_model_outlives_its_deleted_weights_but_takes_no_other_config(folder, tiny, peft_adapter, tmp_path):
    model, unread = Model(folder, peft_adapter, **LANGUAGES), Model(folder)
    translated(model)
    (folder / "model.safetensors").unlink()
    model.use_adapter(None)
    assert translated(model) == translated(Model(tiny(), **LANGUAGES))
    shutil.copytree(tiny("mistral"), folder, dirs_exist_ok=True)
    for work in (lambda: export(model, tmp_path / "out"), unread.training_network):
        with pytest.raises(UserError, match="has changed since the model was opened"):
            work()
