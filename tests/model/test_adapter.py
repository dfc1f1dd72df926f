"""Adapters go both ways between CPL and peft, and one that does not fit is refused."""

import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

from cplcore.model.lora import merge_lora
from cplcore.model.model import Model
from cplcore.runtime.errors import UserError
from tests.support.commands import write_jsonl
from tests.support.library import assert_logprobs_match, decoder_of
from tests.support.oracle import Oracle, example_pairs, perturb_adapter, write_peft_adapter
from tests.support.tiny_models import write_tiny_model

VARIANTS = {
    "all projections": {},
    "q and v": {"target_modules": ["q_proj", "v_proj"]},
    "rank-stabilised": {"use_rslora": True},
    "one layer": {"layers_to_transform": [1]},
    "ranks and alphas": {
        "rank_pattern": {"k_proj": 2, r"1\.mlp\.up_proj": 7, "^model.layers.0.self_attn.o_proj": 1},
        "alpha_pattern": {"(q|k)_proj": 20},
        "use_rslora": True,
    },
    "token rows": {"trainable_token_indices": list(range(270, 30, -3))},
}
TABLES = ["embed_tokens", "lm_head"]
# Each with a family: Qwen3's head is tied, Llama's is not, and Qwen2 has biases.
WITH_WHOLE_WEIGHTS = {
    "the embedding, untied from the head": ("qwen3", {"modules_to_save": ["embed_tokens"]}),
    "the head, untied from the embedding": ("qwen3", {"modules_to_save": ["lm_head"]}),
    "both, tied": ("qwen3", {"modules_to_save": TABLES, "ensure_weight_tying": True}),
    "both, and norms": ("llama", {"modules_to_save": [*TABLES, "input_layernorm", "norm", "classifier"]}),
    "a projection": ("llama", {"modules_to_save": ["k_proj"], "target_modules": ["q_proj"]}),
    "biases": ("qwen2", {"bias": "all", "target_modules": ["q_proj"]}),
    "the head, and rows of the embedding": (
        "llama",
        {"modules_to_save": ["lm_head"], "trainable_token_indices": [64, 77]},
    ),
    "the head of a multimodal model": ("gemma3", {"modules_to_save": ["lm_head"], "rank_pattern": {"q_proj": 2}}),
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


def assert_exports_what_peft_computes(cpl, model, adapter, out, oracle=None):
    cpl("export", model=model, adapter=adapter, out=out)
    tokens = torch.arange(5, 85)[None]
    torch.testing.assert_close(
        Oracle(out).model(tokens).logits, (oracle or Oracle(model, adapter)).model(tokens).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("variant", WITH_WHOLE_WEIGHTS)
def test_whole_weights_are_used_kept_by_further_training_and_exported(tiny, cpl, tmp_path, variant):
    family, options = WITH_WHOLE_WEIGHTS[variant]
    theirs = write_peft_adapter(tiny(family), tmp_path / "theirs", **options)
    assert_logprobs_match(tiny(family), str(theirs))
    ours = train_briefly(cpl, tmp_path, model=tiny(family), adapter=theirs)
    before, after = (load_file(folder / "adapter_model.safetensors") for folder in (theirs, ours))
    whole = [key for key in before if "lora_" not in key and "token_adapter" not in key]
    assert whole and all(torch.equal(before[key], after[key]) for key in whole)
    assert_logprobs_match(tiny(family), str(ours))
    assert_exports_what_peft_computes(cpl, tiny(family), ours, tmp_path / "out")


@pytest.mark.parametrize("spare_rows", [0, 9], ids=["grown", "shrunk"])
@pytest.mark.parametrize("options", [{}, {"modules_to_save": TABLES}, {"trainable_token_indices": [7]}], ids=str)
def test_an_adapter_for_a_resized_vocabulary_brings_its_tables_and_tokenizer(cpl, tmp_path, spare_rows, options):
    from peft import LoraConfig, get_peft_model

    base, adapter = write_tiny_model(tmp_path / "base", "qwen3", spare_rows=spare_rows), tmp_path / "adapter"
    oracle = Oracle(base)
    oracle.tokenizer.add_tokens(["Now translate"])
    oracle.model.resize_token_embeddings(len(oracle.tokenizer), mean_resizing=False)
    oracle.model = perturb_adapter(get_peft_model(oracle.model, LoraConfig(target_modules=["q_proj"], **options)))
    oracle.model.save_pretrained(adapter)
    oracle.tokenizer.save_pretrained(adapter)
    assert_logprobs_match(base, adapter, oracle=oracle)
    assert_exports_what_peft_computes(cpl, base, adapter, tmp_path / "out", oracle)
    assert len(Oracle(tmp_path / "out").tokenizer) == len(oracle.tokenizer)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_next_adapter_finds_the_base_weights_as_they_were(tiny, peft_adapter, tmp_path, dtype):
    model, expected = Model(tiny(), dtype=dtype, device="cpu"), decoder_of(tiny(), peft_adapter, dtype).state_dict()
    for options in ({"modules_to_save": ["lm_head"]}, {"modules_to_save": ["norm"]}, VARIANTS["token rows"]):
        model.use_adapter(write_peft_adapter(tiny(), tmp_path, **options))
        model.inference_network()
        model.use_adapter(peft_adapter)
        torch.testing.assert_close(model.training_network().state_dict(), expected, atol=0, rtol=0)


def edited(adapter, folder, options, tensors=None):
    config = shutil.copytree(adapter, folder, dirs_exist_ok=True) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | options))
    more = {f"base_model.model.{key}": tensor for key, tensor in (tensors or {}).items()}
    save_file(load_file(adapter / "adapter_model.safetensors") | more, folder / "adapter_model.safetensors")
    return folder


def test_options_that_change_nothing_are_accepted(tiny, peft_adapter, tmp_path):
    options = {"fan_in_fan_out": True, "ensure_weight_tying": True, "bias": "lora_only", "merge_weights": True}
    options |= {"modules_to_save": ["score"], "loftq_config": {"loftq_bits": 4}, "unsloth_fixed": True}
    assert_logprobs_match(tiny(), edited(peft_adapter, tmp_path, options), oracle=Oracle(tiny(), peft_adapter))


ROWS = "model.embed_tokens.token_adapter.trainable_tokens_delta"


@pytest.mark.parametrize(
    ("options", "tensors", "message"),
    [
        ({"rank_pattern": {"q_proj": 2}}, {}, "is for another model"),
        ({"rank_pattern": {"(": 2}}, {}, "adapter_config.json: 'rank_pattern"),
        ({"modules_to_save": "lm_head"}, {}, "adapter_config.json: 'modules_to_save"),
        ({}, {"score.weight": torch.ones(2, 32)}, "no place for the adapter's score.weight"),
        ({}, {"model.norm.weight": torch.ones(31)}, r"is \(31,\) in the adapter"),
        ({}, {"lm_head.weight": torch.ones(600, 31)}, "no place for the adapter's lm_head"),
        ({"trainable_token_indices": [1]}, {}, "no such rows"),
        ({"trainable_token_indices": [1, 2]}, {ROWS: torch.ones(1, 32)}, "1 trained rows"),
        ({"trainable_token_indices": [10**12]}, {ROWS: torch.ones(1, 32)}, "lacks some of the rows"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tiny, peft_adapter, tmp_path, options, tensors, message):
    with pytest.raises(UserError, match=message):
        Model(tiny(), edited(peft_adapter, tmp_path, options, tensors))


def test_pickled_weights_of_a_decoder_and_an_adapter_give_the_same_model(tiny, peft_adapter, tmp_path):
    for source, name in ((tiny(), "pytorch_model"), (peft_adapter, "adapter_model")):
        folder = shutil.copytree(source, tmp_path / name, ignore=shutil.ignore_patterns("*.safetensors"))
        torch.save(load_file(*source.glob("*.safetensors")), folder / f"{name}.bin")
    pickled = tmp_path / "pytorch_model", tmp_path / "adapter_model"
    assert_logprobs_match(*pickled, oracle=Oracle(tiny(), peft_adapter))
    assert Model(*pickled).journal_key == Model(tiny(), peft_adapter).journal_key

    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weight": Touch()}, pickled[1] / "adapter_model.bin")
    with pytest.raises(UserError, match="something other than named tensors"):
        Model(*pickled)
    assert not (tmp_path / "ran").exists()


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
        {"lora_bias": True},
        {"layer_replication": [[0, 1]]},
        {"init_lora_weights": "pissa"},
        {"lora_dropout": 1.5},
        {"peft_type": "IA3"},
        {"an_option_from_the_future": 1},
    ],
    ids=str,
)
def test_a_peft_option_that_we_lack_is_refused_by_name(tiny, peft_adapter, tmp_path, option):
    with pytest.raises(UserError, match=f"option {next(iter(option))} "):
        Model(tiny(), edited(peft_adapter, tmp_path, option))
