"""Gemma 2 (Tower+, GemmaX2), which caps its scores and logits, and Gemma 3 (TranslateGemma), which norms Q and K."""

from typing import Any

from cplcore.model.families.keys import (
    attention_biases,
    or_defaults,
    read_rope,
    require_values,
    sizes_or_defaults,
    windows,
)


def _gemma(raw: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """The config of a multimodal Gemma 3 leaves out even sizes."""
    require_values(raw, hidden_activation="gelu_pytorch_tanh", use_bidirectional_attention=False)
    sizes = sizes_or_defaults(raw, hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, **defaults)
    (scalar,) = sizes_or_defaults(raw, query_pre_attn_scalar=256).values()
    return {
        **sizes,
        **or_defaults(raw, num_attention_heads=8, num_key_value_heads=4, head_dim=256, tie_word_embeddings=True),
        **attention_biases(raw),
        "activation": "gelu_pytorch_tanh",
        "norm_style": "offset",
        "output_norms": True,
        "embedding_scale": sizes["hidden_size"] ** 0.5,
        "attention_scale": scalar**-0.5,
    }


def gemma2_shape(raw: dict[str, Any]) -> dict[str, Any]:
    require_values(raw, rope_scaling=None)
    own = _gemma(raw, vocab_size=256_000, max_position_embeddings=8192)
    caps = or_defaults(raw, attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    return own | caps | windows(raw | own, lambda layer: layer % 2 == 0)


def gemma3_shape(raw: dict[str, Any]) -> dict[str, Any]:
    require_values(raw, attn_logit_softcapping=None, final_logit_softcapping=None)
    own = _gemma(raw, vocab_size=262_208, max_position_embeddings=131_072)
    return {
        **own,
        **windows(raw | own, lambda layer: (layer + 1) % raw.get("sliding_window_pattern", 6)),
        "qk_norm": True,
        "rope_style": "offset",
        "rope": read_rope(raw | own, usual_theta=1e6),
        "sliding_rope": {"rope_theta": raw.get("rope_local_base_freq", 1e4)},
    }
