"""A layer of the encoder or the decoder, and its sublayers in the Transformer, MEGA and LightConv.

The attribute names that lead to a parameter are keys in users' checkpoints, so they must keep their spelling.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cpl_kernels._common.backends import Kernels
from cplcore.model.network import Projection
from cplcore.seq2seq.config import EncoderDecoderConfig, InnerDropout, MegaSizes, Stack
from cplcore.seq2seq.packing import AttentionBlocks

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "swish": F.silu,
}


class LayerInputs(NamedTuple):
    """What a layer needs besides the hidden states."""

    kernels: Kernels
    dropout: float
    inner_dropout: InnerDropout
    self_attention: AttentionBlocks
    cross_attention: Any  # the decoder's `AttentionBlocks` over the source, and None in the encoder
    encoded: Tensor | None  # the encoder's output. In decoding, its keys and values are in the cache instead
    new_slots: Tensor | None  # in decoding: the KV slots of the new tokens
    cache: Tensor | None = None  # in decoding: this layer's KV slots, which are then the rows of all keys

    def append_to_cache(self, x: Tensor, column: int = 0) -> Tensor:
        """Write `x` into the cache from `column` on, and return those columns. Without a cache, return `x`."""
        if self.cache is None or self.new_slots is None:
            return x
        return self.cache[:, column : column + x.shape[1]].index_copy_(0, self.new_slots, x)


class Seq2SeqLayer(nn.Module):
    """Self-attention, then cross-attention if the layer is the decoder's, then a feed-forward network."""

    def __init__(self, config: EncoderDecoderConfig, index: int, is_decoder: bool) -> None:
        super().__init__()
        stack = config.decoder if is_decoder else config.encoder
        self.own: Sublayer  # self-attention, or what takes its place. Checkpoints know it by this name
        if config.mega:
            self.own = MegaAttention(config, config.mega, causal=is_decoder)
        elif stack.windows:
            self.own = LightConv(config, stack, index, causal=is_decoder)
        else:
            self.own = SelfAttention(config, stack)
        if is_decoder:
            self.cross = MegaCrossAttention(config, config.mega) if config.mega else CrossAttention(config)
        self.feed_forward = FeedForward(config, stack, index=2 if is_decoder else 1)

    def forward(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        for sublayer in self.children():
            x = sublayer(x, inputs)
        return x


def named_norm(config: EncoderDecoderConfig, name: str) -> nn.Module:
    """Return a norm that has its checkpoint name in `parts`, as a `Projection` has."""
    norm = (nn.RMSNorm if config.like_t5 else nn.LayerNorm)(config.hidden_size, config.norm_eps)
    norm.parts = {name: config.hidden_size}  # type: ignore[assignment]
    return norm


class Sublayer(nn.Module):
    """An update to the residual stream, with a norm before it or after the sum."""

    def __init__(self, config: EncoderDecoderConfig, norm_name: str) -> None:
        super().__init__()
        self.norm, self.pre_norm = named_norm(config, norm_name), config.pre_norm

    def update(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        update = self.update(self.norm(x) if self.pre_norm else x, inputs)
        total = x + (F.dropout(update, inputs.dropout) if inputs.dropout else update)
        return total if self.pre_norm else self.norm(total)


class _CrossSublayer(Sublayer):
    """A decoder's sublayer that reads the source."""

    keys_and_values: Projection

    def source_kv(self, encoded: Tensor, kernels: Kernels) -> Tensor:
        """Compute the keys and values of the source, once for all the targets that read it."""
        return self.keys_and_values(encoded, kernels.lora)

    def read_source_kv(self, inputs: LayerInputs) -> Tensor:
        if inputs.cache is not None:
            return inputs.cache[:, : self.keys_and_values.out_features]
        assert inputs.encoded is not None
        return self.source_kv(inputs.encoded, inputs.kernels)


# ---- The Transformer (Vaswani et al., 2017) ----


class _MultiHeadAttention(Sublayer):
    def __init__(self, config: EncoderDecoderConfig, stack: Stack, norm_name: str, out_name: str) -> None:
        super().__init__(config, norm_name)
        self.heads, self.width = stack.heads, stack.heads * stack.head_size
        self.scale = 1.0 if config.like_t5 else stack.head_size**-0.5
        self.out = Projection(self.width, {out_name: config.hidden_size}, not config.like_t5)

    def attend(self, blocks: AttentionBlocks, q: Tensor, kv: Tensor, inputs: LayerInputs) -> Tensor:
        attended = blocks.attend(q, kv, self.heads, self.scale, inputs.inner_dropout.attention)
        return self.out(attended, inputs.kernels.lora)


def _attention_names(config: EncoderDecoderConfig, index: int, t5_name: str, bart_name: str) -> list[str]:
    """Return the checkpoint names of an attention's norm, and of its output, query, key and value projections."""
    if config.like_t5:
        return [f"layer.{index}.layer_norm", *(f"layer.{index}.{t5_name}.{part}" for part in "oqkv")]
    return [f"{bart_name}_layer_norm", *(f"{bart_name}.{part}_proj" for part in ("out", "q", "k", "v"))]


class SelfAttention(_MultiHeadAttention):
    def __init__(self, config: EncoderDecoderConfig, stack: Stack) -> None:
        norm, out, *qkv = _attention_names(config, 0, "SelfAttention", "self_attn")
        super().__init__(config, stack, norm, out)
        self.qkv = Projection(config.hidden_size, dict.fromkeys(qkv, self.width), not config.like_t5)

    def update(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        q, kv = self.qkv(x, inputs.kernels.lora).split([self.width, 2 * self.width], 1)
        return self.attend(inputs.self_attention, q, inputs.append_to_cache(kv), inputs)


class CrossAttention(_MultiHeadAttention, _CrossSublayer):
    def __init__(self, config: EncoderDecoderConfig) -> None:
        norm, out, q, *kv = _attention_names(config, 1, "EncDecAttention", "encoder_attn")
        super().__init__(config, config.decoder, norm, out)
        self.queries = Projection(config.hidden_size, {q: self.width}, not config.like_t5)
        self.keys_and_values = Projection(config.hidden_size, dict.fromkeys(kv, self.width), not config.like_t5)

    def update(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        q = self.queries(x, inputs.kernels.lora)
        return self.attend(inputs.cross_attention, q, self.read_source_kv(inputs), inputs)


class FeedForward(Sublayer):
    def __init__(self, config: EncoderDecoderConfig, stack: Stack, index: int) -> None:
        norm, down, *up = "final_layer_norm", "fc2", "fc1"
        if config.like_t5:
            parts = ("wo", "wi_0", "wi_1") if config.gated else ("wo", "wi")
            norm, down, *up = f"layer.{index}.layer_norm", *(f"layer.{index}.DenseReluDense.{part}" for part in parts)
        super().__init__(config, norm)
        self.activation, self.gated = _ACTIVATIONS[config.activation], config.gated
        self.up = Projection(config.hidden_size, dict.fromkeys(up, stack.inner_size), not config.like_t5)
        self.down = Projection(stack.inner_size, {down: config.hidden_size}, not config.like_t5)

    def update(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        inner = self.up(x, inputs.kernels.lora)
        if self.gated:
            gate, inner = inner.chunk(2, 1)
            inner = self.activation(gate) * inner
        else:
            inner = self.activation(inner)
        return self.down(F.dropout(inner, inputs.inner_dropout.activation), inputs.kernels.lora)


# ---- MEGA (Ma et al., 2023) ----
#
# One gated head of attention, whose queries and keys read a damped moving average. A channel has several averages,
#
#   h_t = alpha beta x_t + (1 - alpha delta) h_(t-1)
#
# and gives their sum weighted by eta. Unrolled, that is a convolution. The authors' code adds to their equations
# omega x_t, a backward average in the encoder, and the cross-attention.

MEGA_INIT_STD = 0.02  # of most weights


class _MovingAverage(nn.Module):
    def __init__(self, size: int, averages: int, causal: bool) -> None:
        super().__init__()
        shape = size * (1 if causal else 2), averages  # forward in time, then backward
        self.alpha, self.delta, self.beta, self.eta = (nn.Parameter(torch.empty(shape)) for _ in range(4))
        self.omega = nn.Parameter(torch.empty(size))

    def reset_parameters(self) -> None:
        for weight, std in ((self.alpha, 0.2), (self.delta, 0.2), (self.eta, 1.0), (self.omega, 1.0)):
            weight.normal_(0, std)
        self.beta.normal_(1, MEGA_INIT_STD)[:, 1::2] -= 2  # signs that alternate keep the sum small

    def forward(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        dtype, max_offset = torch.promote_types(x.dtype, torch.float32), inputs.self_attention.max_offset
        alpha, delta = self.alpha.to(dtype).sigmoid(), self.delta.to(dtype).sigmoid()
        decays = (torch.log1p(-alpha * delta)[:, :, None] * torch.arange(max_offset + 1, device=x.device)).exp()
        by_distance = torch.einsum("cal,ca->lc", decays, alpha * self.beta * self.eta) * self.eta.shape[1] ** -0.5
        earlier, *later = by_distance.split(x.shape[1], 1)
        taps = F.pad(earlier.flip(0), (0, 0, 0, max_offset)) + (F.pad(later[0], (0, 0, max_offset, 0)) if later else 0)
        return F.silu(inputs.self_attention.convolve(inputs.append_to_cache(x), taps) + self.omega * x)


class _GatedAttention(Sublayer):
    def __init__(self, config: EncoderDecoderConfig, name: str, value_size: int) -> None:
        super().__init__(config, f"{name}_layer_norm")
        self.offset_bias = nn.Parameter(torch.empty(2 * config.max_positions - 1))
        self.out = Projection(value_size, {f"{name}.out_proj": config.hidden_size}, True)

    def reset_parameters(self) -> None:
        self.offset_bias.normal_(0, MEGA_INIT_STD)

    def attend(self, blocks: AttentionBlocks, q: Tensor, kv: Tensor, reset: Tensor, inputs: LayerInputs) -> Tensor:
        rate = inputs.inner_dropout.attention
        attended = blocks.with_relative_bias(self.offset_bias[:, None]).attend(q, kv, 1, q.shape[1] ** -0.5, rate)
        return self.out(attended * F.silu(reset), inputs.kernels.lora)

    def gated_residual(self, x: Tensor, candidate: Tensor, gate: Tensor, inputs: LayerInputs) -> Tensor:
        return self.norm(x.lerp(F.dropout(F.silu(candidate), inputs.dropout), gate.sigmoid()))


class MegaAttention(_GatedAttention):
    def __init__(self, config: EncoderDecoderConfig, sizes: MegaSizes, causal: bool) -> None:
        super().__init__(config, "self_attn", sizes.value)
        size = config.hidden_size
        self.average = _MovingAverage(size, sizes.averages, causal)
        self.values = Projection(size, {"self_attn.v_proj": sizes.value}, True)
        parts = {"z_proj": sizes.shared, "reset_proj": sizes.value, "update_proj": size, "skip_proj": size}
        # Projections of the moving average. Checkpoints know them by this name.
        self.of_average = Projection(size, {f"self_attn.{name}": rows for name, rows in parts.items()}, True)
        # For the queries, then for the keys.
        self.scales, self.shifts = (nn.Parameter(torch.empty(2, sizes.shared)) for _ in range(2))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.scales.normal_(0, MEGA_INIT_STD)
        self.shifts.zero_()

    def forward(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        lora, averaged = inputs.kernels.lora, F.dropout(self.average(x, inputs), inputs.dropout)
        shared, reset, gate, skip = self.of_average(averaged, lora).split(list(self.of_average.parts.values()), 1)
        q, k = torch.addcmul(self.shifts, F.silu(shared)[:, None], self.scales).unbind(1)
        kv = inputs.append_to_cache(torch.cat([k, F.silu(self.values(x, lora))], 1), column=x.shape[1])
        return self.gated_residual(x, skip + self.attend(inputs.self_attention, q, kv, reset, inputs), gate, inputs)


class MegaCrossAttention(_GatedAttention, _CrossSublayer):
    def __init__(self, config: EncoderDecoderConfig, sizes: MegaSizes) -> None:
        size = config.hidden_size
        super().__init__(config, "encoder_attn", size)
        self.shared_size = sizes.shared
        parts = {"encoder_attn.q_proj": sizes.shared, "encoder_attn.reset_proj": size, "encoder_attn.update_proj": size}
        self.queries = Projection(size, parts, True)
        kv_parts = {"encoder_attn.k_proj": sizes.shared, "encoder_attn.v_proj": size}
        self.keys_and_values = Projection(size, kv_parts, True)

    def source_kv(self, encoded: Tensor, kernels: Kernels) -> Tensor:
        k, v = super().source_kv(encoded, kernels).tensor_split([self.shared_size], 1)
        return torch.cat([k, F.silu(v)], 1)

    def forward(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        q, reset, gate = self.queries(x, inputs.kernels.lora).split(list(self.queries.parts.values()), 1)
        attended = self.attend(inputs.cross_attention, q, self.read_source_kv(inputs), reset, inputs)
        return self.gated_residual(x, attended, gate, inputs)


# ---- LightConv (Wu et al., 2019) ----


class LightConv(Sublayer):
    """A convolution in place of self-attention: a short window whose weights sum to one."""

    def __init__(self, config: EncoderDecoderConfig, stack: Stack, index: int, causal: bool) -> None:
        super().__init__(config, "conv_layer_norm")
        size, window = config.hidden_size, stack.windows[index]
        self.left_context = window - 1 if causal else window // 2
        self.right_context = window - 1 - self.left_context
        self.gated_input = Projection(size, {"conv.in_proj": 2 * size}, True)
        self.window_logits = nn.Parameter(torch.empty(stack.heads, window))  # a head's channels share them
        self.out = Projection(size, {"conv.out_proj": size}, True)

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.window_logits[:, None])

    def update(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        rates, blocks, heads = inputs.inner_dropout, inputs.self_attention, len(self.window_logits)
        gated = F.glu(self.gated_input(F.dropout(x, rates.convolution_input), inputs.kernels.lora))
        weights = F.dropout(self.window_logits.softmax(1), rates.convolution)
        # Where the window reaches farther than any key, the padding is negative, and cuts it.
        taps = F.pad(weights, (blocks.max_offset - self.left_context, blocks.max_offset - self.right_context))
        convolved = blocks.convolve(inputs.append_to_cache(gated), taps.T.repeat_interleave(x.shape[1] // heads, 1))
        return self.out(convolved, inputs.kernels.lora)
