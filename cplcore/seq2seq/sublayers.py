"""What all the families' layers are made of, and the Transformer's attention."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from cpl_kernels._common.backends import Kernels
from cplcore.model.network import Projection
from cplcore.seq2seq.config import EncoderDecoderConfig, InnerDropout, Stack
from cplcore.seq2seq.sight import Sight

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "swish": F.silu,
}


class Surroundings(NamedTuple):
    """What a layer needs besides its input."""

    kernels: Kernels
    dropout: float
    inner_dropout: InnerDropout
    own: Sight
    source: Sight | None = None
    encoded: Tensor | None = None  # the encoder's output, unless the cache has what the layer makes of it
    cache: Tensor | None = None  # this layer's. Both sights then name its rows
    places: Tensor | None = None  # of the new tokens in it

    def with_earlier(self, x: Tensor, column: int = 0) -> Tensor:
        """The rows that `own` has as keys: `x`, or the cache's columns that now hold it."""
        if self.cache is None or self.places is None:
            return x
        return self.cache[:, column : column + x.shape[1]].index_copy_(0, self.places, x)


def named_norm(config: EncoderDecoderConfig, name: str) -> nn.Module:
    """As a `Projection` does, it knows its name in a checkpoint."""
    norm = (nn.RMSNorm if config.like_t5 else nn.LayerNorm)(config.hidden_size, config.norm_eps)
    norm.parts = {name: config.hidden_size}  # type: ignore[assignment]
    return norm


class Sublayer(nn.Module):
    """An update to the residual stream, with a norm before it or after the sum."""

    def __init__(self, config: EncoderDecoderConfig, norm_name: str) -> None:
        super().__init__()
        self.norm, self.pre_norm = named_norm(config, norm_name), config.pre_norm

    def update(self, x: Tensor, around: Surroundings) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, around: Surroundings) -> Tensor:
        total = x + F.dropout(self.update(self.norm(x) if self.pre_norm else x, around), around.dropout)
        return total if self.pre_norm else self.norm(total)


class ReadsSource(Sublayer):
    keys_and_values: Projection

    def of_source(self, encoded: Tensor, kernels: Kernels) -> Tensor:
        """Computed once for a source, whatever number of translations read it."""
        return self.keys_and_values(encoded, kernels.lora)

    def source_rows(self, around: Surroundings) -> Tensor:
        if around.cache is not None:
            return around.cache[:, : self.keys_and_values.out_features]
        assert around.encoded is not None
        return self.of_source(around.encoded, around.kernels)


class _Heads(Sublayer):
    def __init__(self, config: EncoderDecoderConfig, stack: Stack, norm_name: str, out_name: str) -> None:
        super().__init__(config, norm_name)
        self.heads, self.width = stack.heads, stack.heads * stack.head_size
        self.scale = 1.0 if config.like_t5 else stack.head_size**-0.5
        self.out = Projection(self.width, {out_name: config.hidden_size}, not config.like_t5)

    def attend(self, sight: Sight | None, q: Tensor, keys_and_values: Tensor, around: Surroundings) -> Tensor:
        assert sight
        mixed = sight.attend(q, keys_and_values, self.heads, self.scale, around.inner_dropout.attention)
        return self.out(mixed, around.kernels.lora)


def _attention_names(config: EncoderDecoderConfig, place: int, in_t5: str, elsewhere: str) -> list[str]:
    """Of its norm, then of its output, queries, keys and values."""
    if config.like_t5:
        return [f"layer.{place}.layer_norm", *(f"layer.{place}.{in_t5}.{part}" for part in "oqkv")]
    return [f"{elsewhere}_layer_norm", *(f"{elsewhere}.{part}_proj" for part in ("out", "q", "k", "v"))]


class SelfAttention(_Heads):
    def __init__(self, config: EncoderDecoderConfig, stack: Stack) -> None:
        norm, out, *qkv = _attention_names(config, 0, "SelfAttention", "self_attn")
        super().__init__(config, stack, norm, out)
        self.qkv = Projection(config.hidden_size, dict.fromkeys(qkv, self.width), not config.like_t5)

    def update(self, x: Tensor, around: Surroundings) -> Tensor:
        q, keys_and_values = self.qkv(x, around.kernels.lora).split([self.width, 2 * self.width], 1)
        return self.attend(around.own, q, around.with_earlier(keys_and_values), around)


class CrossAttention(_Heads, ReadsSource):
    def __init__(self, config: EncoderDecoderConfig) -> None:
        norm, out, q, *kv = _attention_names(config, 1, "EncDecAttention", "encoder_attn")
        super().__init__(config, config.decoder, norm, out)
        self.queries = Projection(config.hidden_size, {q: self.width}, not config.like_t5)
        self.keys_and_values = Projection(config.hidden_size, dict.fromkeys(kv, self.width), not config.like_t5)

    def update(self, x: Tensor, around: Surroundings) -> Tensor:
        return self.attend(around.source, self.queries(x, around.kernels.lora), self.source_rows(around), around)


class FeedForward(Sublayer):
    def __init__(self, config: EncoderDecoderConfig, stack: Stack, place: int) -> None:
        norm, down, *up = "final_layer_norm", "fc2", "fc1"
        if config.like_t5:
            parts = ("wo", "wi_0", "wi_1") if config.gated else ("wo", "wi")
            norm, down, *up = f"layer.{place}.layer_norm", *(f"layer.{place}.DenseReluDense.{own}" for own in parts)
        super().__init__(config, norm)
        self.activation, self.gated = ACTIVATIONS[config.activation], config.gated
        self.up = Projection(config.hidden_size, dict.fromkeys(up, stack.inner_size), not config.like_t5)
        self.down = Projection(stack.inner_size, {down: config.hidden_size}, not config.like_t5)

    def update(self, x: Tensor, around: Surroundings) -> Tensor:
        inner = self.up(x, around.kernels.lora)
        if self.gated:
            gate, inner = inner.chunk(2, 1)
            inner = self.activation(gate) * inner
        else:
            inner = self.activation(inner)
        return self.down(F.dropout(inner, around.inner_dropout.activation), around.kernels.lora)
