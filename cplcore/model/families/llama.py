"""Llama 2 and 3, and models built like them, such as SmolLM2."""

from typing import Any

from cplcore.model.families.keys import attention_biases, or_defaults


def shape(raw: dict[str, Any]) -> dict[str, Any]:
    return attention_biases(raw) | or_defaults(raw, mlp_bias=False)
