"""One decoder for all families. `ModelConfig` says where they differ.

Tokens are one flat run of N rows, with no batch axis. Which rows see which is up to the `attend` that the caller
passes: a prompt tree in training, a key-value cache in decoding.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cpl_kernels import layers, tree_attention
from cpl_kernels._common.backends import Kernels
from cpl_kernels.attention import Tree
from cplcore.model import decoder_costs
from cplcore.model.config import ModelConfig
from cplcore.model.key_values import KeyValues
from cplcore.model.network import COMPILED_AWAY, Network, Projection
from cplcore.model.packing import Attend, Completion, PackedBatch
from cplcore.model.rope import Rope

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_MODEL_NAMES = {"embedding": EMBEDDING, "untied_head": HEAD, "norm.weight": "model.norm.weight"}


class Pass(NamedTuple):
    """What a layer needs besides its input."""

    cos: Tensor
    sin: Tensor
    attend: Attend
    kernels: Kernels
    compiled: bool
    rows: Tensor | None = None  # in the last layer, those that go on past attention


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
        heads = layers.apply_rope(qkv, cos, sin, self.kv_heads, q_gain, k_gain, self.eps, kernels.rope, self.rope_style)
        return x, normed if self.mlp_norm is None else None, *heads

    def _mlp(self, kernels: Kernels, x: Tensor) -> Tensor:
        if kernels.lora == kernels.swiglu != "torch" and self.gate_up.lora and self.down.lora:
            gate_up, down = (
                layers.LoraProjection(own.weight, own.bias, own.lora.low_rank()) for own in (self.gate_up, self.down)
            )
            if gate_up.can_fuse and down.can_fuse:
                return layers.lora_mlp(x, gate_up, down, kernels.swiglu, self.activation)
        return self.down(layers.swiglu(self.gate_up(x, kernels.lora), kernels.swiglu, self.activation), kernels.lora)

    def after_attention(self, kernels: Kernels, x: Tensor, normed: Any, attended: Tensor) -> tuple[Tensor, Tensor]:
        update = self._as_update(kernels, self.out(attended, kernels.lora), self.out_norm)
        x, normed = (x + update, normed) if self.mlp_norm is None else self._add_norm(kernels, x, update, self.mlp_norm)
        return x, self._as_update(kernels, self._mlp(kernels, normed), self.down_norm)

    def forward(self, x: Tensor, update: Tensor | None, context: Pass) -> tuple[Tensor, Tensor]:
        # Attention's shapes change with every batch, so it stays outside the compiled halves.
        halves: Any = Layer.before_attention, Layer.after_attention
        before, after = map(_compiled, halves) if context.compiled else halves
        x, normed, q, k, v = before(self, context.kernels, x, update, context.cos, context.sin)
        going_on = [x, normed, context.attend(self.number, q, k, v)]
        if context.rows is not None:
            going_on = [None if own is None else own.index_select(0, context.rows) for own in going_on]
        return after(self, context.kernels, *going_on)


def _norm_names(config: ModelConfig) -> dict[str, str]:
    q, k = ("query_layernorm", "key_layernorm") if config.rope_style == "norm_last" else ("q_norm", "k_norm")
    return {
        "attention_norm": "input_layernorm",
        "q_norm": f"self_attn.{q}",
        "k_norm": f"self_attn.{k}",
        "out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm" if config.output_norms else "post_attention_layernorm",
        "down_norm": "post_feedforward_layernorm",
    }


class Decoder(Network):
    config: ModelConfig

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Parameter(torch.empty(config.vocab_size, config.hidden_size))
        self.layers = nn.ModuleList(Layer(config, number) for number in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.untied_head = None if config.tie_word_embeddings else nn.Parameter(torch.empty_like(self.embedding))
        # Not buffers: they must stay float32 whatever the weights are cast to. Without RoPE, every angle is zero.
        self.frequencies = {
            rope: rope.frequencies(config.head_dim) if rope else torch.zeros(config.head_dim // 2, device="cpu")
            for rope in map(config.rope_of, range(config.num_hidden_layers))
        }

    def _rotation(self, rope: Rope | None, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        self.frequencies[rope] = self.frequencies[rope].to(positions.device)
        angles = positions[:, None] * self.frequencies[rope]
        return layers.rope_cos_sin(angles, dtype, self.config.rope_style, rope.amplitude if rope else 1.0)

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

    def layer_name(self, number: int) -> str:
        return f"model.layers.{number}"

    def checkpoint_layout(self) -> Iterator[tuple[Tensor, dict[str, int]]]:
        norm_names = _norm_names(self.config)
        for name, weight in self.named_parameters():
            if name in _MODEL_NAMES:
                yield weight, {_MODEL_NAMES[name]: len(weight)}
            elif ".lora." not in name:
                _, number, module_name, leaf = name.split(".")
                module = self.get_submodule(name.removesuffix(f".{leaf}"))
                parts = module.parts if isinstance(module, Projection) else {norm_names[module_name]: len(weight)}
                yield weight, {f"{self.layer_name(int(number))}.{part}.{leaf}": rows for part, rows in parts.items()}

    def pack(self, completions: Sequence[Completion], device: torch.device) -> PackedBatch:
        return PackedBatch(completions, device)

    def among_ancestors(self, tree: Tree) -> Attend:
        options, backend = self.config.attention_of, self.kernels.attention
        return lambda layer, q, k, v: tree_attention(q, k, v, tree, **options(layer), backend=backend).flatten(1)

    def scored_states(self, batch: PackedBatch) -> Tensor:
        return self(batch.tree.tokens, batch.tree.positions, self.among_ancestors(batch.tree), batch.rows)

    def new_cache(self, rows: int) -> KeyValues:
        return KeyValues(self, rows)

    def useful_flops(self, batch: PackedBatch) -> int:
        return decoder_costs.useful_flops(self, self.config, batch)

    def activations(self, lora_dropout: float) -> int:
        return decoder_costs.activations(self, self.config, lora_dropout)
