"""One decoder for Llama, Mistral and Qwen.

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


def among_ancestors(tree: Tree, backend: Backend) -> Attend:
    return lambda _, q, k, v: tree_attention(q, k, v, tree, backend=backend).flatten(1)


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
        q, kv = config.num_attention_heads * self.head_dim, self.kv_heads * self.head_dim
        self.attention_norm = nn.RMSNorm(hidden, eps)
        qkv_parts = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        self.qkv = Projection(hidden, qkv_parts, config.qkv_bias)
        self.q_norm = nn.RMSNorm(config.head_dim, eps) if config.qk_norm else None
        self.k_norm = nn.RMSNorm(config.head_dim, eps) if config.qk_norm else None
        self.out = Projection(q, {"self_attn.o_proj": hidden}, config.out_bias)
        self.mlp_norm = nn.RMSNorm(hidden, eps)
        self.gate_up = Projection(hidden, {"mlp.gate_proj": inner, "mlp.up_proj": inner}, config.mlp_bias)
        self.down = Projection(inner, {"mlp.down_proj": hidden}, config.mlp_bias)

    def before_attention(
        self, kernels: Kernels, x: Tensor, update: Tensor | None, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, ...]:
        x, normed = layers.add_norm(x, update, self.attention_norm.weight, self.eps, kernels.norm)
        qkv = self.qkv(normed, kernels.lora).unflatten(1, (-1, self.head_dim))
        q_gain, k_gain = (None if norm is None else norm.weight for norm in (self.q_norm, self.k_norm))
        return x, *layers.rotate(qkv, cos, sin, self.kv_heads, q_gain, k_gain, self.eps, kernels.rope)

    def after_attention(self, kernels: Kernels, x: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        x, normed = layers.add_norm(x, self.out(attended, kernels.lora), self.mlp_norm.weight, self.eps, kernels.norm)
        return x, self.down(layers.swiglu(self.gate_up(normed, kernels.lora), kernels.swiglu), kernels.lora)

    def forward(self, x: Tensor, update: Tensor | None, context: Pass) -> tuple[Tensor, Tensor]:
        # Attention's shapes change with every batch, so it stays outside the compiled halves.
        halves: Any = Layer.before_attention, Layer.after_attention
        before, after = map(_compiled, halves) if context.compiled else halves
        x, q, k, v = before(self, context.kernels, x, update, context.cos, context.sin)
        attended = context.attend(self.number, q, k, v)
        if context.rows is not None:
            x, attended = x.index_select(0, context.rows), attended.index_select(0, context.rows)
        return after(self, context.kernels, x, attended)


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
        # Not a buffer: it must stay float32 whatever the weights are cast to.
        self.frequencies = config.rope.frequencies(config.head_dim)

    @property
    def head(self) -> Tensor:
        """[vocabulary, hidden]"""
        return self.embedding if self.untied_head is None else self.untied_head

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend, rows: Tensor | None = None) -> Tensor:
        """Final hidden states [N, hidden] of tokens [N] at positions [N], or of just the `rows` that are read."""
        x, update = F.embedding(tokens, self.embedding), None
        self.frequencies = self.frequencies.to(x.device)
        cos, sin = layers.rotation(positions[:, None] * self.frequencies, x.dtype)
        for number, layer in enumerate(self.layers, 1):
            context = Pass(cos, sin, attend, self.kernels, self.compiled, rows if number == len(self.layers) else None)
            if self.activation_checkpointing and torch.is_grad_enabled():
                x = x if update is None else x + update  # one tensor to keep, not two
                x, update = checkpoint(layer, x, None, context, use_reentrant=False, preserve_rng_state=False)
            else:
                x, update = layer(x, update, context)
        return layers.add_norm(x, update, self.norm.weight, self.config.rms_norm_eps, self.kernels.norm)[1]
