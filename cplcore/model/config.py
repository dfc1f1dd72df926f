"""A network's sizes and options, from a config.json as transformers 4 or 5 writes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, get_args

from pydantic import Field, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from cpl_kernels.layers import Activation, NormStyle, RopeStyle
from cplcore.model.families import CLASS_NAMES, ENCODER_DECODER_TYPES, FAMILIES
from cplcore.model.families.gemma import is_multimodal, text_config
from cplcore.model.rope import Rope, read_rope, with_rope_scaling
from cplcore.runtime.errors import UserError, first_problem
from cplcore.runtime.text import read_json_object


class NetworkConfig(ABC):
    """What is known of any network. Each subclass is a frozen dataclass, whose field names enter stored hashes."""

    peft_task: ClassVar[str]  # an adapter's `task_type`
    unused_kernels: ClassVar[tuple[str, ...]] = ()
    can_compile: ClassVar[bool] = False
    can_quantize: ClassVar[bool] = False
    has_dropout: ClassVar[bool] = False  # whether --dropout applies
    follows_instructions: ClassVar[bool] = True  # false for a model that reads only the source text

    vocab_size: int
    max_positions: int
    tie_word_embeddings: bool = False
    logit_scale: float = 1.0
    final_logit_softcapping: float | None = None
    sliding_window: int | None = None
    multimodal: bool = False
    attention_dropout: float | None = 0.0  # training warns of it, and runs without

    @property
    @abstractmethod
    def cache_shape(self) -> tuple[int, ...]:
        """The shape of one token's slot in the KV cache, with the layers first."""

    @property
    def library(self) -> str:
        """The library that loads an export, for its model card."""
        return "transformers"

    def exported(self, raw: dict[str, Any]) -> dict[str, Any]:
        """Return an export's config.json, given the one that this config was read from."""
        return raw | {"vocab_size": self.vocab_size, "tie_word_embeddings": self.tie_word_embeddings}

    @classmethod
    def _read(cls, folder: Path, to_fields: Callable[[dict[str, Any]], dict[str, Any]]) -> Self:
        """Read and validate the folder's config.json, which `to_fields` turns into this class's fields."""
        path = folder / "config.json"
        if not path.is_file():
            hint = "; this is an adapter, for --adapter" if (folder / "adapter_config.json").is_file() else ""
            raise UserError(f"{folder}: no config.json{hint}")
        raw = read_json_object(path)
        try:
            return TypeAdapter(cls).validate_python(to_fields(raw))
        except ValidationError as error:
            raise UserError(f"{path}: {first_problem(error)}") from None
        except KeyError as error:
            raise UserError(f"{path}: the key {error} is missing") from None
        except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
            raise UserError(f"{path}: {error}") from None


# These mean the same in every family. Any other field of `DecoderConfig` is for a family to fill in.
_SHARED_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "max_position_embeddings", "rms_norm_eps", "tie_word_embeddings"),
    "attention_dropout",
)


@dataclass(frozen=True)
class DecoderConfig(NetworkConfig):
    peft_task, can_compile, can_quantize = "CAUSAL_LM", True, True

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    rope: Rope | None  # None for layers with no position encoding
    max_positions: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    norm_style: NormStyle = "plain"
    rope_style: RopeStyle = "plain"
    activation: Activation = "silu"
    output_norms: bool = False  # norm the outputs of attention and the MLP before they are added
    parallel_mlp: bool = False  # the MLP has the same input as attention
    sliding_layers: tuple[int, ...] = ()
    sliding_window: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    sliding_rope: Rope | None = None  # if the sliding layers differ from `rope`
    attention_scale: PositiveFloat | None = None
    attn_logit_softcapping: PositiveFloat | None = None
    embedding_scale: PositiveFloat = 1.0
    logit_scale: PositiveFloat = 1.0
    final_logit_softcapping: PositiveFloat | None = None
    # These change no output, so they are no part of a model's identity.
    multimodal: Annotated[bool, Field(exclude=True)] = False
    attention_dropout: Annotated[float | None, Field(exclude=True)] = 0.0

    def rope_of(self, layer: int) -> Rope | None:
        return (self.sliding_rope if layer in self.sliding_layers else None) or self.rope

    def attention_of(self, layer: int) -> dict[str, Any]:
        """Return the layer's keywords for `tree_attention` and `decode_attention`."""
        window = self.sliding_window if layer in self.sliding_layers else None
        return {"scale": self.attention_scale, "window": window, "softcap": self.attn_logit_softcapping}

    @property
    def cache_shape(self) -> tuple[int, ...]:
        return self.num_hidden_layers, 2, self.num_key_value_heads, self.head_dim

    def exported(self, raw: dict[str, Any]) -> dict[str, Any]:
        return super().exported(portable_config(raw))

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls._read(folder, _decoder_fields)


def portable_config(raw: dict[str, Any]) -> dict[str, Any]:
    """Return the text model's config.json, in a form that transformers 4 and 5 both read."""
    return with_rope_scaling(text_config(raw))


def _decoder_fields(stored: dict[str, Any]) -> dict[str, Any]:
    raw = portable_config(stored)
    family = raw.get("model_type")
    expected = f"{CLASS_NAMES.get(str(family), family)}ForCausalLM"
    architecture = (raw.get("architectures") or [expected])[0]
    if family not in FAMILIES or architecture.lower() != expected.lower():
        supported = ", ".join([*FAMILIES, *ENCODER_DECODER_TYPES])
        raise ValueError(f"unsupported architecture {architecture} ({family}); supported: {supported}")
    if raw.get("quantization_config"):
        raise ValueError(
            "quantized checkpoints (quantization_config) are not supported; give the original, and --quantize nf4"
        )

    fields = {key: raw[key] for key in _SHARED_KEYS if key in raw} | FAMILIES[family](raw)
    fields["multimodal"] = is_multimodal(stored)
    if fields.setdefault("activation", raw.get("hidden_act", "silu")) not in get_args(Activation):
        raise ValueError(f"unsupported hidden_act {fields['activation']!r}")
    heads, positions = fields["num_attention_heads"], fields.get("max_position_embeddings", 2048)
    kv_heads = fields.get("num_key_value_heads") or heads
    if heads % kv_heads:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
    rope = fields["rope"] if "rope" in fields else read_rope(raw)
    if rope and rope.rope_type == "yarn":  # Qwen's recipe for YaRN leaves max_position_embeddings as it was
        positions = max(positions, int(rope.factor * rope.original_max_position_embeddings))
    head_dim = fields.get("head_dim") or fields["hidden_size"] // heads
    return fields | {"num_key_value_heads": kv_heads, "head_dim": head_dim, "rope": rope, "max_positions": positions}
