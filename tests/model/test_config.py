"""Configs in the forms in which the models are published, and values that we do not implement."""

import json

import pytest

from cplcore import Model, train
from cplcore.model.config import DecoderConfig, portable_config
from cplcore.model.decoder import Decoder
from cplcore.model.rope import Rope
from cplcore.runtime.errors import UserError
from tests.support.oracle import example_pairs
from tests.support.tiny_models import write_tiny_model

_8B = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "head_dim": 128}
_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_act": "silu"}
_LINEAR_SCALING = {"factor": 8.0, "rope_type": "linear"}
_GEMMA_3_4B = {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34, "sliding_window": 1024}
PUBLISHED = {
    "gemma2": {"model_type": "gemma2", "hidden_act": "gelu_pytorch_tanh", "cache_implementation": "hybrid"}
    | {"hidden_size": 3584, "intermediate_size": 14_336, "num_hidden_layers": 42, "sliding_window_size": 4096}
    | {"num_attention_heads": 16, "num_key_value_heads": 8},
    "gemma3": {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "eos_token_id": [1, 106]}
    | {"text_config": _GEMMA_3_4B | {"model_type": "gemma3_text", "rope_scaling": _LINEAR_SCALING}},
    "cohere": _8B | {"model_type": "cohere", "vocab_size": 256_000, "logit_scale": 0.125, "rope_theta": 10_000},
    "cohere2": _8B
    | {"model_type": "cohere2", "vocab_size": 256_000, "logit_scale": 0.25, "rope_theta": 50_000, "rotary_pct": 1.0}
    | {"layer_switch": 4, "order_of_interleaved_layers": "local_attn_first", "position_embedding_type": "rope_gptj"}
    | {"sliding_window_pattern": 4, "use_gated_activation": True, "use_parallel_block": True, "rope_scaling": None},
    "hunyuan": _8B
    | {"model_type": "hunyuan_v1_dense", "architectures": ["HunYuanDenseV1ForCausalLM"], "vocab_size": 128_167}
    | {"attention_dropout": 0.1, "attention_head_dim": 128, "cla_share_factor": 2, "use_cla": False}
    | {"use_qk_norm": True, "norm_type": "rms", "mlp_bias": False, "tie_word_embeddings": True}
    | {
        "rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}
        | {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
    },
    "qwen3": _8B | {"model_type": "qwen3", "vocab_size": 151_936, "max_position_embeddings": 40_960},
}


def read(folder, raw):
    (folder / "config.json").write_text(json.dumps(raw))
    return DecoderConfig.read(folder)


@pytest.mark.parametrize("name", PUBLISHED)
def test_what_a_config_leaves_out_is_as_in_transformers(tmp_path, name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    ours, theirs = read(tmp_path, PUBLISHED[name]), AutoConfig.from_pretrained(tmp_path).get_text_config()
    with torch.device("meta"):
        shapes = {key: weight.shape for key, weight in AutoModelForCausalLM.from_config(theirs).named_parameters()}
    layout = Decoder.empty(ours).checkpoint_layout()
    assert {key: (rows, *weight.shape[1:]) for weight, parts in layout for key, rows in parts.items()} == shapes
    types = getattr(theirs, "layer_types", ())
    assert ours.sliding_layers == tuple(index for index, name in enumerate(types) if name == "sliding_attention")
    if name != "qwen3":
        assert read(tmp_path, theirs.to_dict()) == read(tmp_path, portable_config(PUBLISHED[name]))


def test_gemma_3s_rope_for_each_type_of_layer(tmp_path):
    by_type = {"full_attention": _LINEAR_SCALING, "sliding_attention": {"rope_type": "default", "rope_theta": 500}}
    raw = PUBLISHED["gemma3"] | {"text_config": _GEMMA_3_4B | {"rope_parameters": by_type, "rope_scaling": None}}
    config = read(tmp_path, raw)
    assert (config.rope_of(4), config.rope_of(5)) == (Rope(500), Rope(1e6, "linear", 8))


def test_yarn_lengthens_the_model(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
    assert read(tmp_path, PUBLISHED["qwen3"] | {"rope_scaling": yarn}).max_positions == 131_072


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("gemma2", "hidden_activation", "gelu", None),
        ("gemma2", "rope_scaling", _LINEAR_SCALING, None),
        ("gemma2", "layer_types", ["chunked_attention"] * 42, None),
        ("gemma2", "layer_types", ["full_attention"], None),
        ("gemma2", "sliding_window", None, None),
        ("gemma2", "sliding_window", 0, None),
        ("gemma2", "attn_logit_softcapping", -1, None),
        ("gemma2", "query_pre_attn_scalar", 0, None),
        ("gemma3", "quantization_config", {"bits": 4}, None),
        ("gemma3", "text_config", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", "text_config", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("gemma3", "text_config", {"rope_parameters": {"sliding_attention": _LINEAR_SCALING}}, "sliding_attention"),
        ("gemma3", "architectures", ["Gemma3ForSequenceClassification"], "Gemma3ForSequenceClassification"),
        ("cohere", "use_qk_norm", True, None),
        ("cohere", "hidden_act", "relu", None),
        ("cohere2", "use_parallel_block", False, None),
        ("cohere2", "rotary_pct", 0.5, None),
        ("cohere2", "order_of_interleaved_layers", "global_attn_first", None),
        ("hunyuan", "use_cla", True, None),
        ("hunyuan", "use_qk_norm", False, None),
        ("qwen3", "partial_rotary_factor", 0.5, None),
        ("qwen3", "rope_parameters", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3", "rope_scaling", {"type": "dynamic", "alpha": 9}, "alpha"),
        ("qwen3", "rope_scaling", {"type": "yarn"}, "factor"),
        ("qwen3", "rope_scaling", {"type": "linear", "factor": None}, "factor"),
        ("qwen3", "rope_scaling", {"factor": 8}, "factor"),
        ("gemma2", "hidden_size", "wide", None),
        ("qwen3", "rope_scaling", {"type": "yarn", "factor": -1}, "factor"),
    ],
)
def test_a_value_that_we_do_not_implement_is_refused_by_name(tmp_path, name, key, value, message):
    with pytest.raises(UserError, match=rf"config\.json: .*{message or key}"):
        read(tmp_path, PUBLISHED[name] | {key: value})


def test_another_familys_key_changes_nothing(tmp_path):
    foreign = {"logit_scale": 0.5, "sliding_window": 4, "qkv_bias": True, "final_logit_softcapping": 3}
    assert read(tmp_path, PUBLISHED["qwen3"] | foreign) == read(tmp_path, PUBLISHED["qwen3"])


def test_training_says_that_it_has_no_attention_dropout(tiny, tmp_path, caplog):
    model = Model(write_tiny_model(tmp_path, "qwen3", attention_dropout=0.1))
    assert model.identity == Model(tiny()).identity
    train(model, example_pairs(1), objective="cpl", max_steps=1)
    assert "has attention_dropout 0.1; it is trained without" in caplog.text
