"""Llama 2 and 3, and models built like them, such as SmolLM2."""

from typing import Any

from cplcore.model.families.keys import attention_biases, stated


def shape(raw: dict[str, Any]) -> dict[str, Any]:
    return attention_biases(raw) | stated(raw, mlp_bias=False)
