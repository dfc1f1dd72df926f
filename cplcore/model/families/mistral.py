"""Mistral: no biases, and a sliding window."""

from typing import Any

from cplcore.model.families.keys import windows


def shape(raw: dict[str, Any]) -> dict[str, Any]:
    return {} if raw.get("sliding_window", 4096) is None else windows(raw, lambda _: True)
