"""RoPE's waves, under each way of stretching them."""

import json
import math
from dataclasses import dataclass, fields
from typing import Annotated, Any

import torch
from pydantic import AllowInfNan, NonNegativeFloat, PositiveFloat, PositiveInt, TypeAdapter

from cplcore.model.families.keys import require_values


@dataclass(frozen=True)
class Rope:
    """The names are those of config.json."""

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
        """Both Llama 3.1 and YaRN slow the long waves by `factor`, keep the short ones, and blend those between.

        "dynamic" changes nothing within the model's positions, which is as far as we go.
        """
        base = 1.0 / self.rope_theta ** (torch.arange(0, head_dim, 2, device="cpu").float() / head_dim)
        if self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * base / (2 * math.pi)
            kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        elif self.rope_type == "yarn":
            first, last = self._blended_waves(head_dim)
            kept = 1 - ((torch.arange(len(base), device="cpu") - first) / (last - first or 1e-3)).clamp(0, 1)
        else:
            return base / self.factor if self.rope_type == "linear" else base
        return kept * base + (1 - kept) * base / self.factor

    def _blended_waves(self, head_dim: int) -> tuple[float, float]:
        """The numbers of the waves that turn `beta_fast` and `beta_slow` times within the original positions."""
        first, last = (
            head_dim / 2 * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        return max(first, 0), min(last, head_dim - 1)

    @property
    def amplitude(self) -> float:
        """YaRN makes queries and keys longer, to keep attention as sharp over more positions."""
        if self.rope_type != "yarn":
            return 1.0
        growth = 0.1 * math.log(max(1, self.factor))
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return self.attention_factor or 1 + growth


_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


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
