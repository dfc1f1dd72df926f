"""Cohere (Aya 23, Aya Expanse), whose MLP runs beside attention, and Cohere 2 (Tiny Aya, Command R7B and A)."""

from typing import Any

from cplcore.model.families.keys import attention_biases, or_defaults, require_values, sliding_windows
from cplcore.model.rope import read_rope


def cohere_fields(raw: dict[str, Any]) -> dict[str, Any]:
    require_values(raw, use_qk_norm=False, use_parallel_block=True, use_gated_activation=True)
    require_values(raw, position_embedding_type="rope_gptj", rotary_pct=1)
    return {
        **or_defaults(raw, logit_scale=0.0625, tie_word_embeddings=True, max_position_embeddings=8192),
        **attention_biases(raw),
        "rms_norm_eps": raw.get("layer_norm_eps", 1e-5),
        "norm_style": "centred",
        "parallel_mlp": True,
        "rope_style": "interleaved",
        "rope": read_rope(raw, raw["rope_theta"]),  # required, since transformers 4 and 5 differ in its default
    }


def cohere2_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """In Cohere 2, only the sliding layers have RoPE."""
    fields, period = cohere_fields(raw), raw.get("sliding_window_pattern", 4)
    if not raw.get("layer_types"):
        require_values(raw, order_of_interleaved_layers="local_attn_first", layer_switch=period)
    windows = sliding_windows(raw, lambda layer: (layer + 1) % period != 0)
    return fields | windows | {"rope": None, "sliding_rope": fields["rope"]}
