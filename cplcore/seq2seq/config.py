"""An encoder-decoder's sizes and options, and how they are read from each family's config.json.

The names and values of these dataclasses' fields enter stored hashes, so they must keep their spelling.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from cplcore.model.config import NetworkConfig
from cplcore.model.families.keys import require_values
from cplcore.runtime.errors import UserError

SIDES = "encoder", "decoder"
_Rate = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class Stack:
    """The sizes of the encoder or of the decoder."""

    layers: PositiveInt
    heads: PositiveInt
    head_size: PositiveInt
    inner_size: PositiveInt
    windows: tuple[PositiveInt, ...] = ()  # LightConv's kernel size in each layer


@dataclass(frozen=True)
class InnerDropout:
    """Dropout rates inside the sublayers. They apply only while --dropout does."""

    attention: _Rate = 0.0
    activation: _Rate = 0.0
    convolution: _Rate = 0.0  # on its weights
    convolution_input: _Rate = 0.0
    final: _Rate = 0.0  # on a stack's output


@dataclass(frozen=True)
class MegaSizes:
    shared: PositiveInt  # the width of queries and keys
    value: PositiveInt
    averages: PositiveInt  # moving averages for each channel


@dataclass(frozen=True)
class EncoderDecoderConfig(NetworkConfig):
    peft_task = "SEQ_2_SEQ_LM"
    unused_kernels, has_dropout = ("attention", "norm", "rope", "swiglu", "decode"), True
    follows_instructions = False

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    max_positions: PositiveInt  # for the source, and as many for the target
    encoder: Stack
    decoder: Stack
    start_token: NonNegativeInt | None
    activation: Literal["relu", "gelu", "gelu_new", "silu", "swish"]
    # "waves" are sinusoidal, and fairseq's have other frequencies. "buckets" are T5's relative positions.
    # MEGA has "none" here, since each of its layers has a relative bias.
    positions: Literal["learned", "waves", "fairseq_waves", "buckets", "none"]
    first_position: NonNegativeInt = 0
    buckets: Annotated[int, Field(ge=4)] = 32
    farthest_bucket: PositiveInt = 128
    like_t5: bool = False  # in its names, its RMS norms, and in having no biases and unscaled scores
    gated: bool = False
    pre_norm: bool = False
    embedding_norm: bool = False
    norm_eps: PositiveFloat = 1e-5
    embedding_scale: PositiveFloat = 1.0
    logit_scale: PositiveFloat = 1.0
    own_source_embedding: bool = False  # whether the encoder has a separate embedding
    tie_word_embeddings: bool = True
    has_head_bias: bool = False  # known only from the weights
    mega: MegaSizes | None = None
    inner_dropout: InnerDropout = InnerDropout()

    @property
    def cache_shape(self) -> tuple[int, ...]:
        """A KV slot holds a source or a target token. For its moving average, MEGA also keeps each layer's input."""
        if self.mega:
            return self.decoder.layers, self.hidden_size + self.mega.shared + max(self.mega.value, self.hidden_size)
        return self.decoder.layers, 2 * self.decoder.heads * self.decoder.head_size

    @property
    def library(self) -> str:
        return "cpl" if self.mega or self.decoder.windows else "transformers"

    def exported(self, raw: dict[str, Any]) -> dict[str, Any]:
        if self.own_source_embedding and raw.get("share_encoder_decoder_embeddings", True):
            raise UserError(
                "this adapter has one embedding for the encoder and another for the decoder, which a checkpoint of "
                f"{raw['model_type']} cannot hold; keep using it as an adapter"
            )
        config = super().exported(raw) | (
            {"decoder_vocab_size": self.vocab_size} if "decoder_vocab_size" in raw else {}
        )
        # T5's config tells by the tie whether the logits are scaled.
        return config | ({"scale_decoder_outputs": self.logit_scale != 1} if self.like_t5 else {})

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls._read(folder, _config_fields)


# ---- From config.json to the fields above ----


def _config_fields(raw: dict[str, Any]) -> dict[str, Any]:
    if raw.get("quantization_config"):
        raise ValueError("quantized checkpoints (quantization_config) are not supported")
    family_fields = FAMILIES[raw["model_type"]](raw)
    sizes = {"vocab_size": raw["vocab_size"], "hidden_size": raw["d_model"]}
    return sizes | {"tie_word_embeddings": raw.get("tie_word_embeddings", True)} | family_fields


def _t5_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """Read the config of T5, or of T5 1.1, Flan-T5 or mT5, whose feed-forward layers are gated."""
    is_mt5, rate = raw["model_type"] == "mt5", raw.get("dropout_rate", 0.1)
    feed_forward = raw.get("feed_forward_proj", "gated-gelu" if is_mt5 else "relu")
    is_tied = raw.get("tie_word_embeddings", not is_mt5)
    always_says_tied = is_mt5 and not str(raw.get("transformers_version", "4")).startswith("4")
    is_scaled = raw.get("scale_decoder_outputs", is_tied and not always_says_tied)
    stack = {"heads": raw["num_heads"], "head_size": raw["d_kv"], "inner_size": raw["d_ff"]}
    return {
        "encoder": stack | {"layers": raw["num_layers"]},
        "decoder": stack | {"layers": raw.get("num_decoder_layers") or raw["num_layers"]},
        "max_positions": raw.get("n_positions", 1024 if is_mt5 else 512),  # the lengths of their pretraining
        "start_token": raw.get("decoder_start_token_id") or 0,
        "activation": "gelu_new" if feed_forward == "gated-gelu" else feed_forward.removeprefix("gated-"),
        "gated": feed_forward.startswith("gated-"),
        "positions": "buckets",
        "buckets": raw.get("relative_attention_num_buckets", 32),
        "farthest_bucket": raw.get("relative_attention_max_distance", 128),
        "like_t5": True,
        "pre_norm": True,
        "norm_eps": raw.get("layer_norm_epsilon", 1e-6),
        "tie_word_embeddings": is_tied,
        "logit_scale": raw["d_model"] ** -0.5 if is_scaled else 1.0,
        "inner_dropout": dict.fromkeys(("attention", "activation", "final"), rate),
    }


def _bart_stack(raw: dict[str, Any], side: str) -> dict[str, Any]:
    heads = raw[f"{side}_attention_heads"]
    if raw["d_model"] % heads or raw["d_model"] % 2:
        raise ValueError(f"d_model must be even, and a multiple of {side}_attention_heads")
    sizes = {"head_size": raw["d_model"] // heads, "inner_size": raw[f"{side}_ffn_dim"]}
    return {"layers": raw[f"{side}_layers"], "heads": heads, **sizes}


def _bart_fields(raw: dict[str, Any], activation: str, scaled: bool) -> dict[str, Any]:
    return {side: _bart_stack(raw, side) for side in SIDES} | {
        "max_positions": raw.get("max_position_embeddings", 1024),
        "start_token": raw.get("decoder_start_token_id"),
        "activation": raw.get("activation_function", activation),
        "embedding_scale": raw["d_model"] ** 0.5 if raw.get("scale_embedding", scaled) else 1.0,
        "inner_dropout": {
            name: raw.get(f"{name}_dropout", 0.0)
            for name in ("attention", "activation", "convolution", "convolution_input")
        },
    }


def _mbart_fields(raw: dict[str, Any]) -> dict[str, Any]:
    fields = {"positions": "learned", "first_position": 2, "pre_norm": True, "embedding_norm": True}
    return _bart_fields(raw, "gelu", scaled=False) | fields


def _m2m_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """Read the config of M2M-100 or NLLB."""
    fields = {"positions": "fairseq_waves", "first_position": raw.get("pad_token_id", 1) + 1, "pre_norm": True}
    return _bart_fields(raw, "relu", scaled=True) | fields


def _marian_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """Read the config of the Transformer of Vaswani et al., which transformers knows as Marian."""
    require_values(raw, decoder_vocab_size=raw["vocab_size"])
    fields = {"positions": "waves", "own_source_embedding": not raw.get("share_encoder_decoder_embeddings", True)}
    return _bart_fields(raw, "gelu", scaled=False) | fields


def _mega_fields(raw: dict[str, Any]) -> dict[str, Any]:
    sizes = {"shared": raw["shared_dim"], "value": raw["value_dim"], "averages": raw["ema_dim"]}
    return _marian_fields(raw) | {"positions": "none", "mega": sizes}


def _lightconv_fields(raw: dict[str, Any]) -> dict[str, Any]:
    fields = _marian_fields(raw)
    for side in SIDES:
        fields[side]["windows"] = windows = raw[f"{side}_kernel_sizes"]
        if len(windows) != fields[side]["layers"] or not all(size % 2 for size in windows):
            raise ValueError(f"{side}_kernel_sizes must have an odd number for each of the {side}_layers")
    return fields


FAMILIES = {
    "t5": _t5_fields,
    "mt5": _t5_fields,
    "mbart": _mbart_fields,
    "m2m_100": _m2m_fields,
    "marian": _marian_fields,
    "cpl_mega": _mega_fields,
    "cpl_lightconv": _lightconv_fields,
}
