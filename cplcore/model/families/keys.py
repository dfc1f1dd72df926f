"""Reading the keys of config.json that several families have."""

import json
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from pydantic import PositiveInt, TypeAdapter

from cplcore.model.rope import Rope

_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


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


def in_one_spelling(raw: dict[str, Any]) -> dict[str, Any]:
    """With RoPE as transformers 4 writes it, and 5 also reads it: 4 ignores `rope_parameters` in silence."""
    spelled = {key: value for key, value in raw.items() if key != "rope_parameters"}
    parameters = raw.get("rope_parameters") or {}
    if parameters.keys() & {"full_attention", "sliding_attention"}:
        if raw.get("model_type") != "gemma3_text":
            raise ValueError("rope_parameters for each type of layer are supported only for Gemma 3")
        local, parameters = parameters.get("sliding_attention") or {}, parameters.get("full_attention") or {}
        if local.get("rope_type", "default") != "default" or local.keys() - {"rope_type", "rope_theta"}:
            raise ValueError(f"rope_parameters.sliding_attention = {json.dumps(local)} is not supported")
        spelled |= {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}
    theta = {"rope_theta": parameters["rope_theta"]} if "rope_theta" in parameters else {}
    scaling = theta | (raw.get("rope_scaling") or parameters)
    scaling.setdefault("rope_type", scaling.get("type", "default"))
    spelled |= {"rope_theta": scaling.pop("rope_theta")} if "rope_theta" in scaling else {}
    is_plain = scaling["rope_type"] == "default" and scaling.keys() <= {"rope_type", "type"}
    return spelled | {"rope_scaling": None if is_plain else scaling}


def read_rope(raw: dict[str, Any], usual_theta: float = 1e4) -> Rope:
    """From a config `in_one_spelling`."""
    scaling = {key: value for key, value in (raw["rope_scaling"] or {}).items() if value is not None and key != "type"}
    if (kind := scaling.get("rope_type", "default")) not in _ROPE_TYPES:
        raise ValueError(f"unsupported RoPE scaling {kind!r}")
    require_values(raw | scaling, partial_rotary_factor=1)
    scaling.pop("partial_rotary_factor", None)
    if unknown := scaling.keys() - {field.name for field in fields(Rope)}:
        raise ValueError(f"the RoPE parameter {min(unknown)} is not supported")
    if kind == "yarn":
        original = scaling.setdefault("original_max_position_embeddings", raw["max_position_embeddings"])
        require_values(raw, original_max_position_embeddings=original)
    if kind == "default":
        require_values(scaling, factor=1)
    elif kind != "dynamic" and "factor" not in scaling:
        raise ValueError(f"the factor of the RoPE scaling {kind!r} is missing")
    return TypeAdapter(Rope).validate_python({"rope_theta": raw.get("rope_theta", usual_theta)} | scaling)
