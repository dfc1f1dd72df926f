"""Mistral: no biases, and a sliding window."""

from typing import Any


def shape(raw: dict[str, Any]) -> dict[str, Any]:
    return {"window": raw.get("sliding_window", 4096)}
