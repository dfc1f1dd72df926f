"""RoPE's frequencies under each kind of scaling, and its parameters in a config.json."""

import json
import math
from dataclasses import dataclass, fields
from typing import Annotated, Any

import torch
from pydantic import AllowInfNan, NonNegativeFloat, PositiveFloat, PositiveInt, TypeAdapter

from cplcore.model.families.keys import require_values

_ROPE_TYPES = "default", "linear", "dynamic", "llama3", "yarn"


@dataclass(frozen=True)
class Rope:
    """RoPE's parameters, under their names in config.json."""

    rope_theta: PositiveFloat
    rope_type: str = "default"
    factor: Annotated[PositiveFloat, AllowInfNan(False)] = 1.0
    original_max_position_embeddings: PositiveInt = 8192
    # Llama 3.1's
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # YaRN's
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: NonNegativeFloat = 0.0
    mscale_all_dim: NonNegativeFloat = 0.0

    def frequencies(self, head_dim: int) -> torch.Tensor:
        """Return the angle per position of each pair of channels.

        Llama 3.1 and YaRN divide the low frequencies by `factor`, keep the high ones, and blend those between.
        "dynamic" scaling only begins beyond the model's positions, where CPL does not go.
        """
        base = 1.0 / self.rope_theta ** (torch.arange(0, head_dim, 2, device="cpu").float() / head_dim)
        if self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * base / (2 * math.pi)
            kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        elif self.rope_type == "yarn":
            first, last = self._yarn_ramp(head_dim)
            kept = 1 - ((torch.arange(len(base), device="cpu") - first) / (last - first or 1e-3)).clamp(0, 1)
        else:
            return base / self.factor if self.rope_type == "linear" else base
        return kept * base + (1 - kept) * base / self.factor

    def _yarn_ramp(self, head_dim: int) -> tuple[float, float]:
        """Return the indices of the frequencies that turn `beta_fast` and `beta_slow` times in the original length."""
        first, last = (
            head_dim / 2 * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        return max(first, 0), min(last, head_dim - 1)

    @property
    def amplitude(self) -> float:
        """The factor by which YaRN lengthens queries and keys, to keep attention as sharp over more positions."""
        if self.rope_type != "yarn":
            return 1.0
        growth = 0.1 * math.log(max(1, self.factor))
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return self.attention_factor or 1 + growth


def with_rope_scaling(raw: dict[str, Any]) -> dict[str, Any]:
    """Return the config with `rope_theta` and `rope_scaling` in place of `rope_parameters`.

    Transformers 5 reads both forms, but 4 silently ignores `rope_parameters`.
    """
    config = dict(raw)
    parameters = config.pop("rope_parameters", None) or {}
    if parameters.keys() & {"full_attention", "sliding_attention"}:
        if raw.get("model_type") != "gemma3_text":
            raise ValueError("rope_parameters for each type of layer are supported only for Gemma 3")
        sliding, parameters = parameters.get("sliding_attention") or {}, parameters.get("full_attention") or {}
        if sliding.get("rope_type", "default") != "default" or sliding.keys() - {"rope_type", "rope_theta"}:
            raise ValueError(f"rope_parameters.sliding_attention = {json.dumps(sliding)} is not supported")
        if "rope_theta" in sliding:
            config["rope_local_base_freq"] = sliding["rope_theta"]
    theta = {"rope_theta": parameters["rope_theta"]} if "rope_theta" in parameters else {}
    scaling = theta | (raw.get("rope_scaling") or parameters)
    scaling.setdefault("rope_type", scaling.get("type", "default"))
    if "rope_theta" in scaling:
        config["rope_theta"] = scaling.pop("rope_theta")
    is_unscaled = scaling["rope_type"] == "default" and scaling.keys() <= {"rope_type", "type"}
    return config | {"rope_scaling": None if is_unscaled else scaling}


def read_rope(raw: dict[str, Any], default_theta: float = 1e4) -> Rope:
    """Return the RoPE of a config that has been through `with_rope_scaling`."""
    scaling = {key: value for key, value in (raw["rope_scaling"] or {}).items() if value is not None and key != "type"}
    if (rope_type := scaling.get("rope_type", "default")) not in _ROPE_TYPES:
        raise ValueError(f"unsupported RoPE scaling {rope_type!r}")
    require_values(raw | scaling, partial_rotary_factor=1)
    scaling.pop("partial_rotary_factor", None)
    if unknown := scaling.keys() - {field.name for field in fields(Rope)}:
        raise ValueError(f"the RoPE parameter {min(unknown)} is not supported")
    if rope_type == "yarn":
        original = scaling.setdefault("original_max_position_embeddings", raw["max_position_embeddings"])
        require_values(raw, original_max_position_embeddings=original)
    if rope_type == "default":
        require_values(scaling, factor=1)
    elif rope_type != "dynamic" and "factor" not in scaling:
        raise ValueError(f"the factor of the RoPE scaling {rope_type!r} is missing")
    return TypeAdapter(Rope).validate_python({"rope_theta": raw.get("rope_theta", default_theta)} | scaling)
