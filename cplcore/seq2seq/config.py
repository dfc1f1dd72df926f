"""An encoder-decoder's shape."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from cplcore.model.config import NetworkConfig
from cplcore.seq2seq.families import FAMILIES

_Rate = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class Stack:
    """The encoder, or the decoder."""

    layers: PositiveInt
    heads: PositiveInt
    head_size: PositiveInt
    inner_size: PositiveInt
    windows: tuple[PositiveInt, ...] = ()  # of each layer's convolution


@dataclass(frozen=True)
class InnerDropout:
    """Rates inside the sublayers. They apply only while --dropout does."""

    attention: _Rate = 0.0
    activation: _Rate = 0.0
    convolution: _Rate = 0.0  # on its weights
    convolution_input: _Rate = 0.0
    final: _Rate = 0.0  # on a stack's output


@dataclass(frozen=True)
class MegaSizes:
    shared: PositiveInt  # of queries and keys
    value: PositiveInt
    averages: PositiveInt  # moving averages a channel


@dataclass(frozen=True)
class EncoderDecoderConfig(NetworkConfig):
    peft_task = "SEQ_2_SEQ_LM"
    unused_kernels, has_dropout = ("attention", "norm", "rope", "swiglu", "decode"), True
    follows_instructions = False

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    max_positions: PositiveInt  # for the source, and as many for the translation
    encoder: Stack
    decoder: Stack
    start_token: NonNegativeInt | None
    activation: Literal["relu", "gelu", "gelu_new", "silu", "swish"]
    # The two tables of waves differ in their frequencies. MEGA's layers each have their own relative positions.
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
    own_source_embedding: bool = False
    tie_word_embeddings: bool = True
    has_head_bias: bool = False  # the weights tell
    mega: MegaSizes | None = None
    inner_dropout: InnerDropout = InnerDropout()

    @property
    def cache_shape(self) -> tuple[int, ...]:
        """A row serves a token of either side. MEGA's moving average also reads the layer's earlier inputs."""
        if self.mega:
            return self.decoder.layers, self.hidden_size + self.mega.shared + max(self.mega.value, self.hidden_size)
        return self.decoder.layers, 2 * self.decoder.heads * self.decoder.head_size

    @property
    def library(self) -> str:
        return "cpl" if self.mega or self.decoder.windows else "transformers"

    def exported(self, raw: dict[str, Any]) -> dict[str, Any]:
        # T5's config tells by the tie whether the logits are scaled.
        return super().exported(raw) | ({"scale_decoder_outputs": self.logit_scale != 1} if self.like_t5 else {})

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls._read(folder, _fields)


def _fields(raw: dict[str, Any]) -> dict[str, Any]:
    if raw.get("quantization_config"):
        raise ValueError("quantized checkpoints (quantization_config) are not supported")
    own = FAMILIES[raw["model_type"]](raw)
    shared = {"vocab_size": raw["vocab_size"], "hidden_size": raw["d_model"]}
    return shared | {"tie_word_embeddings": raw.get("tie_word_embeddings", True)} | own
