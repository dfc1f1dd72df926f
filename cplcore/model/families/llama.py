"""Llama 2 and 3, models built like them, such as SmolLM2, and Mistral, which adds a sliding window."""

from typing import Any

from cplcore.model.families.keys import attention_biases, or_defaults, sliding_windows


def llama_fields(raw: dict[str, Any]) -> dict[str, Any]:
    return attention_biases(raw) | or_defaults(raw, mlp_bias=False)


def mistral_fields(raw: dict[str, Any]) -> dict[str, Any]:
    return {} if raw.get("sliding_window", 4096) is None else sliding_windows(raw, lambda _: True)
