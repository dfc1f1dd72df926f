"""Llama 2 and 3, and models built like them, such as SmolLM2."""

from typing import Any


def shape(raw: dict[str, Any]) -> dict[str, Any]:
    bias = raw.get("attention_bias", False)
    return {"qkv_bias": bias, "out_bias": bias, "mlp_bias": raw.get("mlp_bias", False)}
