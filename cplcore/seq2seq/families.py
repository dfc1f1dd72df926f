"""From each family's config.json to the fields of `EncoderDecoderConfig`."""

from typing import Any

from cplcore.model.families.keys import require_values

_SIDES = "encoder", "decoder"


def t5_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """T5, and the gated layers of T5 1.1, Flan-T5 and mT5."""
    is_mt5, rate = raw["model_type"] == "mt5", raw.get("dropout_rate", 0.1)
    form = raw.get("feed_forward_proj", "gated-gelu" if is_mt5 else "relu")
    is_tied = raw.get("tie_word_embeddings", not is_mt5)
    always_says_tied = is_mt5 and not str(raw.get("transformers_version", "4")).startswith("4")
    is_scaled = raw.get("scale_decoder_outputs", is_tied and not always_says_tied)
    stack = {"heads": raw["num_heads"], "head_size": raw["d_kv"], "inner_size": raw["d_ff"]}
    return {
        "encoder": stack | {"layers": raw["num_layers"]},
        "decoder": stack | {"layers": raw.get("num_decoder_layers") or raw["num_layers"]},
        "max_positions": raw.get("n_positions", 1024 if is_mt5 else 512),  # the lengths of their pretraining
        "start_token": raw.get("decoder_start_token_id") or 0,
        "activation": "gelu_new" if form == "gated-gelu" else form.removeprefix("gated-"),
        "gated": form.startswith("gated-"),
        "positions": "buckets",
        "buckets": raw.get("relative_attention_num_buckets", 32),
        "farthest_bucket": raw.get("relative_attention_max_distance", 128),
        "like_t5": True,
        "pre_norm": True,
        "norm_eps": raw.get("layer_norm_epsilon", 1e-6),
        "tie_word_embeddings": is_tied,
        "logit_scale": raw["d_model"] ** -0.5 if is_scaled else 1.0,
        "inner_dropout": dict.fromkeys(("attention", "activation", "final"), rate),
    }


def _stack(raw: dict[str, Any], side: str) -> dict[str, Any]:
    heads = raw[f"{side}_attention_heads"]
    if raw["d_model"] % heads or raw["d_model"] % 2:
        raise ValueError(f"d_model must be even, and a multiple of {side}_attention_heads")
    sizes = {"head_size": raw["d_model"] // heads, "inner_size": raw[f"{side}_ffn_dim"]}
    return {"layers": raw[f"{side}_layers"], "heads": heads, **sizes}


def _like_bart(raw: dict[str, Any], activation: str, scaled: bool) -> dict[str, Any]:
    return {side: _stack(raw, side) for side in _SIDES} | {
        "max_positions": raw.get("max_position_embeddings", 1024),
        "start_token": raw.get("decoder_start_token_id"),
        "activation": raw.get("activation_function", activation),
        "embedding_scale": raw["d_model"] ** 0.5 if raw.get("scale_embedding", scaled) else 1.0,
        "inner_dropout": {
            name: raw.get(f"{name}_dropout", 0.0)
            for name in ("attention", "activation", "convolution", "convolution_input")
        },
    }


def mbart_fields(raw: dict[str, Any]) -> dict[str, Any]:
    own = {"positions": "learned", "first_position": 2, "pre_norm": True, "embedding_norm": True}
    return _like_bart(raw, "gelu", scaled=False) | own


def m2m_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """M2M-100 and NLLB."""
    own = {"positions": "fairseq_waves", "first_position": raw.get("pad_token_id", 1) + 1, "pre_norm": True}
    return _like_bart(raw, "relu", scaled=True) | own


def marian_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """The Transformer of Vaswani et al., under the name by which transformers has it."""
    require_values(raw, decoder_vocab_size=raw["vocab_size"])
    own = {"positions": "waves", "own_source_embedding": not raw.get("share_encoder_decoder_embeddings", True)}
    return _like_bart(raw, "gelu", scaled=False) | own


def mega_fields(raw: dict[str, Any]) -> dict[str, Any]:
    sizes = {"shared": raw["shared_dim"], "value": raw["value_dim"], "averages": raw["ema_dim"]}
    return marian_fields(raw) | {"positions": "none", "mega": sizes}


def lightconv_fields(raw: dict[str, Any]) -> dict[str, Any]:
    fields = marian_fields(raw)
    for side in _SIDES:
        fields[side]["windows"] = windows = raw[f"{side}_kernel_sizes"]
        if len(windows) != fields[side]["layers"] or not all(size % 2 for size in windows):
            raise ValueError(f"{side}_kernel_sizes must have an odd number for each of the {side}_layers")
    return fields


FAMILIES = {
    "t5": t5_fields,
    "mt5": t5_fields,
    "mbart": mbart_fields,
    "m2m_100": m2m_fields,
    "marian": marian_fields,
    "cpl_mega": mega_fields,
    "cpl_lightconv": lightconv_fields,
}
