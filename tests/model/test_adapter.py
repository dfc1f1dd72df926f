"""Adapters go both ways between CPL and peft, and one that does not fit is refused."""

import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file

from cplcore.model.lora import merge_lora
from cplcore.model.model import Model
from cplcore.runtime.errors import UserError
from tests.support.commands import write_jsonl
from tests.support.library import assert_logprobs_match, decoder_of
from tests.support.oracle import Oracle, example_pairs, write_peft_adapter
from tests.support.tiny_models import write_tiny_model

VARIANTS = {
    "all projections": {},
    "q and v": {"target_modules": ["q_proj", "v_proj"]},
    "rank-stabilised": {"use_rslora": True},
    "one layer": {"layers_to_transform": [1]},
}


def train_briefly(cpl, tmp_path, **options):
    data = write_jsonl(tmp_path / "pairs.jsonl", example_pairs(2))
    cpl("train", objective="cpl", data=data, out=tmp_path / "run", max_steps=2, lr=0.01, **options)
    return tmp_path / "run/adapter"


@pytest.mark.parametrize("variant", VARIANTS)
def test_pefts_adapters_are_loaded_trained_and_loaded_by_peft_again(tiny, cpl, tmp_path, variant):
    theirs = write_peft_adapter(tiny(), tmp_path / "theirs", **VARIANTS[variant])
    assert_logprobs_match(tiny(), str(theirs))
    ours = train_briefly(cpl, tmp_path, model=tiny(), adapter=theirs)
    before, after = (load_file(folder / "adapter_model.safetensors") for folder in (theirs, ours))
    assert before.keys() == after.keys()
    assert not any(torch.equal(before[key], after[key]) for key in before)
    assert_logprobs_match(tiny(), str(ours))


def test_peft_uses_every_key_of_a_new_adapter(tiny, cpl, tmp_path):
    from peft import get_peft_model_state_dict

    adapter = train_briefly(cpl, tmp_path, model=tiny("llama"), dtype="bfloat16")
    saved = load_file(adapter / "adapter_model.safetensors")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # peft only warns of missing keys and unknown options
        loaded = get_peft_model_state_dict(Oracle(tiny("llama"), adapter).model)
    assert len(saved) == 2 * 7 * 2 and not any("lm_head" in key for key in saved)
    assert {tensor.dtype for tensor in saved.values()} == {torch.float32}
    torch.testing.assert_close(loaded, saved, atol=0, rtol=0)
    assert_logprobs_match(tiny("llama"), str(adapter))


def test_merging_equals_pefts_and_needs_float32(tiny, tmp_path):
    adapter = write_peft_adapter(tiny(), tmp_path, size=1e-4)
    model = decoder_of(tiny(), adapter)
    base = model.layers[1].gate_up.weight.clone()
    merge_lora(model)
    theirs = Oracle(tiny(), adapter).model.merge_and_unload().model.layers[1].mlp
    expected = torch.cat([theirs.gate_proj.weight, theirs.up_proj.weight])
    assert (model.layers[1].gate_up.weight - expected).norm() < 1e-3 * (expected - base).norm()
    with pytest.raises(ValueError, match="float32"):
        merge_lora(decoder_of(tiny(), adapter, "bfloat16"))


def test_an_adapter_for_another_model_is_refused(tiny, cpl, tmp_path):
    job = {"objective": "cpl", "adapter": train_briefly(cpl, tmp_path, model=tiny()), "data": tmp_path / "pairs.jsonl"}
    for changes in ({"hidden_size": 64}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"seed": 1}):
        other = write_tiny_model(tmp_path / "other", "qwen3", **changes)
        assert "adapter is for another model" in cpl.fails("train", **job, model=other, out=tmp_path / "x"), changes
        assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"rank_pattern": {"q_proj": 2}},
        {"alpha_pattern": {"q_proj": 2}},
        {"init_lora_weights": "pissa"},
        {"lora_dropout": 1.5},
        {"peft_type": "IA3"},
        {"an_option_from_the_future": 1},
    ],
    ids=str,
)
def test_a_peft_option_that_we_lack_is_refused_by_name(tiny, peft_adapter, tmp_path, option):
    config = shutil.copytree(peft_adapter, tmp_path, dirs_exist_ok=True) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | option))
    with pytest.raises(UserError, match=f"option {next(iter(option))} "):
        Model(tiny(), tmp_path)
