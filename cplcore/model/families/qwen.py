"""Qwen2, with biases on Q, K and V, and Qwen3, which norms each head's Q and K."""

from typing import Any

from cplcore.model.families.keys import attention_biases, sliding_windows


def _qwen_windows(raw: dict[str, Any]) -> dict[str, Any]:
    if not raw.get("use_sliding_window") or raw.get("sliding_window", 4096) is None:
        return {}
    return sliding_windows(raw, lambda layer: layer >= raw.get("max_window_layers", 28))


def qwen2_fields(raw: dict[str, Any]) -> dict[str, Any]:
    return {"qkv_bias": True} | _qwen_windows(raw)


def qwen3_fields(raw: dict[str, Any]) -> dict[str, Any]:
    return {"qk_norm": True, "head_dim": raw.get("head_dim") or 128} | attention_biases(raw) | _qwen_windows(raw)
