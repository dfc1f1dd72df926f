"""RoPE's waves, under each way of stretching them."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import AllowInfNan, NonNegativeFloat, PositiveFloat, PositiveInt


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
