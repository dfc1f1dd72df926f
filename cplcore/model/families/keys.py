"""Reading the keys of config.json that several families have."""

import json
from collections.abc import Callable
from typing import Any

from pydantic import PositiveInt, TypeAdapter


def or_defaults(raw: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """These keys. A config.json may leave out those that have their family's default."""
    return {key: raw.get(key, default) for key, default in defaults.items()}


def sizes_or_defaults(raw: dict[str, Any], **defaults: int) -> dict[str, int]:
    """Checked at once, for a family that calculates with them."""
    return TypeAdapter(dict[str, PositiveInt]).validate_python(or_defaults(raw, **defaults))


def require_values(raw: dict[str, Any], **implemented: Any) -> None:
    """Refuses any other value of these keys. They may be absent or null."""
    for key, value in implemented.items():
        if raw.get(key) not in (None, value):
            raise ValueError(f"{key} = {json.dumps(raw[key])} is not supported, only {json.dumps(value)}")


def attention_biases(raw: dict[str, Any]) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "out_bias"), raw.get("attention_bias", False))


def windows(raw: dict[str, Any], slides: Callable[[int], object]) -> dict[str, Any]:
    """`slides` tells it from a layer's number, for a config that lists no `layer_types`."""
    layers, window = range(raw["num_hidden_layers"]), raw.get("sliding_window", 4096)
    types = raw.get("layer_types") or ["sliding_attention" if slides(n) else "full_attention" for n in layers]
    if others := [name for name in types if name not in ("sliding_attention", "full_attention")]:
        raise ValueError(f"layer_types has {others[0]!r}, which is not supported")
    if len(types) != len(layers):
        raise ValueError(f"layer_types has {len(types)} entries, but num_hidden_layers is {len(layers)}")
    sliding = [number for number in layers if types[number] == "sliding_attention"]
    if sliding and window is None:
        raise ValueError("sliding_window is null, but some layers have sliding attention")
    return {"sliding_layers": sliding, "sliding_window": window} if sliding else {}
