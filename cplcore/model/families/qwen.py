"""Qwen2, with biases on Q, K and V, and Qwen3, which norms each head's Q and K."""

from typing import Any


def _window(raw: dict[str, Any]) -> int | None:
    return raw.get("sliding_window", 4096) if raw.get("use_sliding_window") else None


def qwen2_shape(raw: dict[str, Any]) -> dict[str, Any]:
    return {"qkv_bias": True, "window": _window(raw)}


def qwen3_shape(raw: dict[str, Any]) -> dict[str, Any]:
    bias, head_dim = raw.get("attention_bias", False), raw.get("head_dim") or 128
    return {"qk_norm": True, "qkv_bias": bias, "out_bias": bias, "head_dim": head_dim, "window": _window(raw)}
