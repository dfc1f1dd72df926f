"""One decoder for all families. `ModelConfig` says where they differ.

Tokens are one flat run of N rows, with no batch axis. Which rows see which is up to the `attend` that the caller
passes: a prompt tree in training, a key-value cache in decoding.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cpl_kernels import layers, tree_attention
from cpl_kernels.layers import Backend, Tree
from cplcore.model.config import ModelConfig
from cplcore.model.rope import Rope

# (layer number, queries [N, heads, D], keys [N, kv_heads, D], values [N, kv_heads, D]) -> [N, heads * D]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Kernels(NamedTuple):
    """The backend of each kernel."""

    attention: Backend = "auto"
    norm: Backend = "auto"
    rope: Backend = "auto"
    swiglu: Backend = "auto"
    lora: Backend = "auto"
    head: Backend = "auto"
    pairs: Backend = "auto"
    decode: Backend = "auto"
    sampler: Backend = "auto"

    @classmethod
    def all_on(cls, backend: Backend) -> "Kernels":
        return cls._make([backend] * len(cls._fields))


# Under torch.compile these run as PyTorch, which the compiler fuses in its own way.
COMPILED_AWAY: dict[str, Backend] = {"norm": "torch", "rope": "torch", "swiglu": "torch", "lora": "torch"}


def among_ancestors(tree: Tree, config: ModelConfig, backend: Backend) -> Attend:
    return lambda n, q, k, v: tree_attention(q, k, v, tree, **config.attention_of(n), backend=backend).flatten(1)


class Pass(NamedTuple):
    """What a layer needs besides its input."""

    cos: Tensor
    sin: Tensor
    attend: Attend
    kernels: Kernels
    compiled: bool
    rows: Tensor | None = None  # in the last layer, those that go on past attention


class Projection(nn.Linear):
    """Linear maps of one input, stacked into one product. `parts` gives each one's checkpoint name and size."""

    def __init__(self, inputs: int, parts: dict[str, int], bias: bool) -> None:
        super().__init__(inputs, sum(parts.values()), bias)
        self.parts = parts
        self.lora: Any = None
        self.packed: Tensor | None = None  # stands for `weight` while a CPU decodes

    def forward(self, x: Tensor, backend: Backend) -> Tensor:  # type: ignore[override]
        if self.lora is None:
            return layers.linear(x, self.weight if self.packed is None else self.packed, self.bias)
        return layers.lora_linear(x, self.weight, self.bias, self.lora.low_rank(), backend)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function(layer, kernels, *tensors)` as one graph that serves every layer and any number of rows."""
    graph = torch.compile(function, fullgraph=True)

    def call(layer: nn.Module, kernels: Kernels, *tensors: Tensor | None) -> Any:
        for tensor in tensors:
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return graph(layer, kernels._replace(**COMPILED_AWAY), *tensors)

    return call


class Layer(nn.Module):
    """Takes and gives the residual stream as `x` and an `update` still to be added, so that the next norm adds it."""

    def __init__(self, config: ModelConfig, number: int) -> None:
        super().__init__()
        hidden, inner, eps = config.hidden_size, config.intermediate_size, config.rms_norm_eps
        self.number, self.head_dim, self.kv_heads, self.eps = number, config.head_dim, config.num_key_value_heads, eps
        self.norm_style, self.rope_style, self.activation = config.norm_style, config.rope_style, config.activation
        q, kv = config.num_attention_heads * self.head_dim, self.kv_heads * self.head_dim
        self.attention_norm = nn.RMSNorm(hidden, eps)
        qkv_parts = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        self.qkv = Projection(hidden, qkv_parts, config.qkv_bias)
        self.q_norm = nn.RMSNorm(config.head_dim, eps) if config.qk_norm else None
        self.k_norm = nn.RMSNorm(config.head_dim, eps) if config.qk_norm else None
        self.out = Projection(q, {"self_attn.o_proj": hidden}, config.out_bias)
        self.out_norm = nn.RMSNorm(hidden, eps) if config.output_norms else None
        self.mlp_norm = None if config.parallel_mlp else nn.RMSNorm(hidden, eps)
        self.gate_up = Projection(hidden, {"mlp.gate_proj": inner, "mlp.up_proj": inner}, config.mlp_bias)
        self.down = Projection(inner, {"mlp.down_proj": hidden}, config.mlp_bias)
        self.down_norm = nn.RMSNorm(hidden, eps) if config.output_norms else None

    def _add_norm(self, kernels: Kernels, x: Tensor, update: Tensor | None, norm: nn.RMSNorm) -> tuple[Tensor, Tensor]:
        return layers.add_norm(x, update, norm.weight, self.eps, kernels.norm, self.norm_style)

    def _as_update(self, kernels: Kernels, output: Tensor, norm: nn.RMSNorm | None) -> Tensor:
        return output if norm is None else self._add_norm(kernels, output, None, norm)[1]

    def before_attention(
        self, kernels: Kernels, x: Tensor, update: Tensor | None, cos: Tensor, sin: Tensor
    ) -> tuple[Any, ...]:
        """The stream, a parallel MLP's input, and q, k and v."""
        x, normed = self._add_norm(kernels, x, update, self.attention_norm)
        qkv = self.qkv(normed, kernels.lora).unflatten(1, (-1, self.head_dim))
        q_gain, k_gain = (None if norm is None else norm.weight for norm in (self.q_norm, self.k_norm))
        heads = layers.rotate(qkv, cos, sin, self.kv_heads, q_gain, k_gain, self.eps, kernels.rope, self.rope_style)
        return x, normed if self.mlp_norm is None else None, *heads

    def after_attention(
        self, kernels: Kernels, x: Tensor, normed: Tensor | None, attended: Tensor
    ) -> tuple[Tensor, Tensor]:
        update = self._as_update(kernels, self.out(attended, kernels.lora), self.out_norm)
        x, normed = (x + update, normed) if self.mlp_norm is None else self._add_norm(kernels, x, update, self.mlp_norm)
        gated = layers.swiglu(self.gate_up(normed, kernels.lora), kernels.swiglu, self.activation)
        return x, self._as_update(kernels, self.down(gated, kernels.lora), self.down_norm)

    def forward(self, x: Tensor, update: Tensor | None, context: Pass) -> tuple[Tensor, Tensor]:
        # Attention's shapes change with every batch, so it stays outside the compiled halves.
        halves: Any = Layer.before_attention, Layer.after_attention
        before, after = map(_compiled, halves) if context.compiled else halves
        x, normed, q, k, v = before(self, context.kernels, x, update, context.cos, context.sin)
        going_on = [x, normed, context.attend(self.number, q, k, v)]
        if context.rows is not None:
            going_on = [None if own is None else own.index_select(0, context.rows) for own in going_on]
        return after(self, context.kernels, *going_on)


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.kernels = Kernels()
        self.compiled = False
        self.activation_checkpointing = False
        self.embedding = nn.Parameter(torch.empty(config.vocab_size, config.hidden_size))
        self.layers = nn.ModuleList(Layer(config, number) for number in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.untied_head = None if config.tie_word_embeddings else nn.Parameter(torch.empty_like(self.embedding))
        # Not buffers: they must stay float32 whatever the weights are cast to. Without RoPE, every angle is zero.
        self.frequencies = {
            rope: rope.frequencies(config.head_dim) if rope else torch.zeros(config.head_dim // 2, device="cpu")
            for rope in map(config.rope_of, range(config.num_hidden_layers))
        }

    @property
    def head(self) -> Tensor:
        """[vocabulary, hidden]"""
        return self.embedding if self.untied_head is None else self.untied_head

    def _rotation(self, rope: Rope | None, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        self.frequencies[rope] = self.frequencies[rope].to(positions.device)
        angles = positions[:, None] * self.frequencies[rope]
        return layers.rotation(angles, dtype, self.config.rope_style, rope.amplitude if rope else 1.0)

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend, rows: Tensor | None = None) -> Tensor:
        """Final hidden states [N, hidden] of tokens [N] at positions [N], or of just the `rows` that are read."""
        config, x, update = self.config, F.embedding(tokens, self.embedding), None
        if config.embedding_scale != 1:
            x = x * torch.tensor(config.embedding_scale, dtype=x.dtype, device="cpu")  # rounded, as in transformers
        rotations = {rope: self._rotation(rope, positions, x.dtype) for rope in self.frequencies}
        for number, layer in enumerate(self.layers, 1):
            cos, sin = rotations[config.rope_of(number - 1)]
            context = Pass(cos, sin, attend, self.kernels, self.compiled, rows if number == len(self.layers) else None)
            if self.activation_checkpointing and torch.is_grad_enabled():
                x = x if update is None else x + update  # one tensor to keep, not two
                x, update = checkpoint(layer, x, None, context, use_reentrant=False, preserve_rng_state=False)
            else:
                x, update = layer(x, update, context)
        eps, style = config.rms_norm_eps, config.norm_style
        return layers.add_norm(x, update, self.norm.weight, eps, self.kernels.norm, style)[1]
