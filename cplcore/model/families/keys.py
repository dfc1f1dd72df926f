"""Reading the keys of config.json that several families have."""

import json
from collections.abc import Callable
from typing import Any


def or_defaults(raw: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Return the values of these keys. A config.json may leave out those that have their family's default."""
    return {key: raw.get(key, default) for key, default in defaults.items()}


def require_values(raw: dict[str, Any], **implemented: Any) -> None:
    """Refuse any other value of these keys. They may be absent or null."""
    for key, value in implemented.items():
        if raw.get(key) not in (None, value):
            raise ValueError(f"{key} = {json.dumps(raw[key])} is not supported, only {json.dumps(value)}")


def attention_biases(raw: dict[str, Any]) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "out_bias"), raw.get("attention_bias", False))


def sliding_windows(raw: dict[str, Any], slides: Callable[[int], bool]) -> dict[str, Any]:
    """Return the sliding layers and their window. Without `layer_types`, `slides` decides from a layer's index."""
    layers, window = range(raw["num_hidden_layers"]), raw.get("sliding_window", 4096)
    types = raw.get("layer_types") or ["sliding_attention" if slides(i) else "full_attention" for i in layers]
    if others := [name for name in types if name not in ("sliding_attention", "full_attention")]:
        raise ValueError(f"layer_types has {others[0]!r}, which is not supported")
    if len(types) != len(layers):
        raise ValueError(f"layer_types has {len(types)} entries, but num_hidden_layers is {len(layers)}")
    sliding = [index for index in layers if types[index] == "sliding_attention"]
    if sliding and window is None:
        raise ValueError("sliding_window is null, but some layers have sliding attention")
    return {"sliding_layers": sliding, "sliding_window": window} if sliding else {}
