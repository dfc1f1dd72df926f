"""A decoder's shape, from a config.json as transformers 4 or 5 writes it."""

import math
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

import torch
from pydantic import PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from cplcore.model.families import FAMILIES
from cplcore.runtime.errors import UserError, first_problem
from cplcore.runtime.text import read_json_object


@dataclass(frozen=True)
class Rope:
    rope_theta: PositiveFloat
    rope_type: str = "default"
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192

    def frequencies(self, head_dim: int) -> torch.Tensor:
        base = 1.0 / self.rope_theta ** (torch.arange(0, head_dim, 2, device="cpu").float() / head_dim)
        if self.rope_type != "llama3":
            return base / self.factor if self.rope_type == "linear" else base
        # Llama 3.1 slows the long waves by `factor`, keeps the short ones, and blends those between.
        turns = self.original_max_position_embeddings * base / (2 * math.pi)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return kept * base + (1 - kept) * base / self.factor


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    rope: Rope
    max_positions: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "config.json"
        if not path.is_file():
            hint = "; this is an adapter, for --adapter" if (folder / "adapter_config.json").is_file() else ""
            raise UserError(f"{folder}: no config.json{hint}")
        raw = read_json_object(path)
        try:
            return TypeAdapter(cls).validate_python(_fields(raw))
        except ValidationError as error:
            raise UserError(f"{path}: {first_problem(error)}") from None
        except KeyError as error:
            raise UserError(f"{path}: the key {error} is missing") from None
        except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
            raise UserError(f"{path}: {error}") from None


def _rope(raw: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_theta": raw.get("rope_theta", 1e4), **(raw.get("rope_scaling") or raw.get("rope_parameters") or {})}
    rope.setdefault("rope_type", rope.get("type", "default"))
    return rope


def with_portable_rope(raw: dict[str, Any]) -> dict[str, Any]:
    """A config.json in the spelling that transformers 4 and 5 both read: 4 ignores `rope_parameters` in silence."""
    rope, others = _rope(raw), {key: value for key, value in raw.items() if key != "rope_parameters"}
    theta = rope.pop("rope_theta")
    return others | {"rope_theta": theta, "rope_scaling": None if rope["rope_type"] == "default" else rope}


def _fields(raw: dict[str, Any]) -> dict[str, Any]:
    family = raw.get("model_type")
    architecture = (raw.get("architectures") or [f"{family}ForCausalLM"])[0]
    if family not in FAMILIES or architecture.lower() != f"{family}forcausallm":
        raise ValueError(f"unsupported architecture {architecture} ({family}); supported: {', '.join(FAMILIES)}")
    if raw.get("quantization_config"):
        raise ValueError("quantized checkpoints (quantization_config) are not supported")
    if raw.get("hidden_act", "silu") != "silu":
        raise ValueError(f"unsupported hidden_act {raw['hidden_act']!r}")

    rope = _rope(raw)
    if rope["rope_type"] not in ("default", "linear", "llama3"):
        raise ValueError(f"unsupported RoPE scaling {rope['rope_type']!r}")
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor", 1)) != 1:
        raise ValueError("partial_rotary_factor is not supported")

    heads, positions = raw["num_attention_heads"], raw.get("max_position_embeddings", 2048)
    if heads % (raw.get("num_key_value_heads") or heads):
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
    own = resolve_name(f"cplcore.model.families.{FAMILIES[family]}")(raw)
    usual = {
        **dict.fromkeys(("qk_norm", "qkv_bias", "out_bias", "mlp_bias"), False),
        "num_key_value_heads": raw.get("num_key_value_heads") or heads,
        "head_dim": raw.get("head_dim") or raw["hidden_size"] // heads,
        "rope": rope,
        # Within its window a sliding-window model attends to everything, so the window is our limit on length.
        "max_positions": min(positions, own.get("window") or positions),
    }
    return raw | usual | own
