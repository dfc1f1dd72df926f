"""One decoder for all families. `DecoderConfig` says where they differ.

Tokens are one flat run of N rows, with no batch axis. The caller's `attend` function decides which rows see which: a
prefix tree in training (`packing.py`), and a KV cache in decoding (`kv_cache.py`).
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cpl_kernels import layers, tree_attention
from cpl_kernels._common.backends import Kernels
from cpl_kernels.attention import Tree
from cplcore.model import costs
from cplcore.model.config import DecoderConfig
from cplcore.model.kv_cache import DecoderKVCache
from cplcore.model.network import COMPILED_AWAY, Attend, Network, Projection
from cplcore.model.packing import Completion, PackedBatch
from cplcore.model.rope import Rope

# Names in a Hugging Face checkpoint.
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_CHECKPOINT_NAMES = {"embedding": EMBEDDING, "untied_head": HEAD, "norm.weight": "model.norm.weight"}


class LayerInputs(NamedTuple):
    """What a layer needs besides the hidden states."""

    cos: Tensor
    sin: Tensor
    attend: Attend
    kernels: Kernels
    compiled: bool
    rows: Tensor | None = None  # in the last layer: the only rows whose outputs are read


class Layer(nn.Module):
    """A pre-norm transformer layer:

        residual = residual + out(attention(rope(qkv(norm(residual)))))
        residual = residual + down(swiglu(gate_up(norm(residual))))

    Each sum is fused with the norm that follows it. So a layer takes and returns `residual`, and `hidden`, the last
    sublayer's output that has yet to be added to it.
    """

    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__()
        hidden_size, inner_size, eps = config.hidden_size, config.intermediate_size, config.rms_norm_eps
        self.index, self.head_dim, self.kv_heads, self.eps = index, config.head_dim, config.num_key_value_heads, eps
        self.norm_style, self.rope_style, self.activation = config.norm_style, config.rope_style, config.activation
        q_size, kv_size = config.num_attention_heads * self.head_dim, self.kv_heads * self.head_dim
        qkv_parts = {"self_attn.q_proj": q_size, "self_attn.k_proj": kv_size, "self_attn.v_proj": kv_size}
        gate_up_parts = {"mlp.gate_proj": inner_size, "mlp.up_proj": inner_size}

        self.attention_norm = nn.RMSNorm(hidden_size, eps)
        self.qkv = Projection(hidden_size, qkv_parts, config.qkv_bias)
        self.q_norm = nn.RMSNorm(config.head_dim, eps) if config.qk_norm else None
        self.k_norm = nn.RMSNorm(config.head_dim, eps) if config.qk_norm else None
        self.out = Projection(q_size, {"self_attn.o_proj": hidden_size}, config.out_bias)
        self.out_norm = nn.RMSNorm(hidden_size, eps) if config.output_norms else None

        self.mlp_norm = None if config.parallel_mlp else nn.RMSNorm(hidden_size, eps)
        self.gate_up = Projection(hidden_size, gate_up_parts, config.mlp_bias)
        self.down = Projection(inner_size, {"mlp.down_proj": hidden_size}, config.mlp_bias)
        self.down_norm = nn.RMSNorm(hidden_size, eps) if config.output_norms else None

    def forward(self, residual: Tensor, hidden: Tensor | None, inputs: LayerInputs) -> tuple[Tensor, Tensor]:
        residual, mlp_input, q, k, v = _run(self._before_attention, inputs, residual, hidden, inputs.cos, inputs.sin)
        attended = inputs.attend(self.index, q, k, v)
        if inputs.rows is not None:
            residual = residual.index_select(0, inputs.rows)
            mlp_input = None if mlp_input is None else mlp_input.index_select(0, inputs.rows)
            attended = attended.index_select(0, inputs.rows)
        return _run(self._after_attention, inputs, residual, mlp_input, attended)

    def _before_attention(
        self, kernels: Kernels, residual: Tensor, hidden: Tensor | None, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor]:
        """Return the residual, the MLP's input (only where it runs beside attention, as in Cohere), and q, k and v."""
        residual, normed = self._add_norm(kernels, residual, hidden, self.attention_norm)
        qkv = self.qkv(normed, kernels.lora).unflatten(1, (-1, self.head_dim))
        q_weight, k_weight = (None if norm is None else norm.weight for norm in (self.q_norm, self.k_norm))
        q, k, v = layers.apply_rope(
            qkv, cos, sin, self.kv_heads, q_weight, k_weight, self.eps, kernels.rope, self.rope_style
        )
        return residual, normed if self.mlp_norm is None else None, q, k, v

    def _after_attention(
        self, kernels: Kernels, residual: Tensor, mlp_input: Any, attended: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden = self._output_norm(kernels, self.out(attended, kernels.lora), self.out_norm)
        if self.mlp_norm is None:  # Cohere's MLP runs beside attention
            residual = residual + hidden
        else:
            residual, mlp_input = self._add_norm(kernels, residual, hidden, self.mlp_norm)
        return residual, self._output_norm(kernels, self._mlp(kernels, mlp_input), self.down_norm)

    def _mlp(self, kernels: Kernels, x: Tensor) -> Tensor:
        may_use_triton = kernels.lora == kernels.swiglu and kernels.swiglu != "torch"
        if may_use_triton and self.gate_up.lora and self.down.lora:
            gate_up, down = (projection.with_lora(x.dtype, kernels.lora) for projection in (self.gate_up, self.down))
            if gate_up.can_fuse and down.can_fuse:  # the SwiGLU kernel then computes the two widest LoRA terms
                return layers.lora_mlp(x, gate_up, down, kernels.swiglu, self.activation)
        return self.down(layers.swiglu(self.gate_up(x, kernels.lora), kernels.swiglu, self.activation), kernels.lora)

    def _add_norm(self, kernels: Kernels, x: Tensor, hidden: Tensor | None, norm: nn.RMSNorm) -> tuple[Tensor, Tensor]:
        """Return `x + hidden`, and its norm."""
        return layers.add_norm(x, hidden, norm.weight, self.eps, kernels.norm, self.norm_style)

    def _output_norm(self, kernels: Kernels, output: Tensor, norm: nn.RMSNorm | None) -> Tensor:
        """Norm a sublayer's output before it is added, in the families that do so."""
        return output if norm is None else self._add_norm(kernels, output, None, norm)[1]


def _run(method: Any, inputs: LayerInputs, *tensors: Tensor | None) -> Any:
    """Call half of a layer. Under --compile, one graph serves that half of every layer, for any number of rows.

    Attention stays outside the graphs, because its shapes change with every batch.
    """
    if not inputs.compiled:
        return method(inputs.kernels, *tensors)
    for tensor in tensors:
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return _compile(method.__func__)(method.__self__, inputs.kernels.with_torch_for(COMPILED_AWAY), *tensors)


@cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True)


class Decoder(Network):
    config: DecoderConfig

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Parameter(torch.empty(config.vocab_size, config.hidden_size))
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.untied_head = None if config.tie_word_embeddings else nn.Parameter(torch.empty_like(self.embedding))
        # Not buffers: they must stay float32 whatever the weights are cast to. Without RoPE, every angle is zero.
        self.frequencies = {
            rope: rope.frequencies(config.head_dim) if rope else torch.zeros(config.head_dim // 2, device="cpu")
            for rope in map(config.rope_of, range(config.num_hidden_layers))
        }

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend, rows: Tensor | None = None) -> Tensor:
        """Return the final hidden states [N, hidden] of tokens [N] at positions [N], or those of `rows` alone."""
        config = self.config
        residual, hidden = self.embed(tokens), None
        if config.embedding_scale != 1:  # the scale is rounded to the dtype, as in transformers
            residual = residual * torch.tensor(config.embedding_scale, dtype=residual.dtype, device="cpu")
        cos_sin = {rope: self._cos_sin(rope, positions, residual.dtype) for rope in self.frequencies}
        for index, layer in enumerate(self.layers):
            cos, sin = cos_sin[config.rope_of(index)]
            is_last = index == len(self.layers) - 1
            inputs = LayerInputs(cos, sin, attend, self.kernels, self.compiled, rows if is_last else None)
            if self.activation_checkpointing and torch.is_grad_enabled():
                residual = residual if hidden is None else residual + hidden  # one tensor to keep, not two
                residual, hidden = checkpoint(
                    layer, residual, None, inputs, use_reentrant=False, preserve_rng_state=False
                )
            else:
                residual, hidden = layer(residual, hidden, inputs)
        eps, style = config.rms_norm_eps, config.norm_style
        return layers.add_norm(residual, hidden, self.norm.weight, eps, self.kernels.norm, style)[1]

    def _cos_sin(self, rope: Rope | None, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        self.frequencies[rope] = self.frequencies[rope].to(positions.device)
        angles = positions[:, None] * self.frequencies[rope]
        return layers.rope_cos_sin(angles, dtype, self.config.rope_style, rope.amplitude if rope else 1.0)

    # ---- The packed pass, and decoding ----

    def pack(self, completions: Sequence[Completion], device: torch.device) -> PackedBatch:
        return PackedBatch(completions, device)

    def tree_attend(self, tree: Tree) -> Attend:
        """Return the attention in which each row sees its ancestors in the tree."""
        options, backend = self.config.attention_of, self.kernels.attention
        return lambda layer, q, k, v: tree_attention(q, k, v, tree, **options(layer), backend=backend).flatten(1)

    def scored_hidden_states(self, batch: PackedBatch) -> Tensor:
        return self(batch.tree.tokens, batch.tree.positions, self.tree_attend(batch.tree), batch.rows)

    def new_cache(self, slots: int) -> DecoderKVCache:
        return DecoderKVCache(self, slots)

    def useful_flops(self, batch: PackedBatch) -> int:
        return costs.useful_flops(self, self.config, batch)

    def activations(self, lora_dropout: float) -> int:
        return costs.activations(self, self.config, lora_dropout)

    # ---- Names in a checkpoint ----

    def table_names(self) -> dict[str, str]:
        return {"model.embed_tokens": "embedding", "lm_head": "untied_head"}

    def layer_name(self, index: int) -> str:
        return f"model.layers.{index}"

    def checkpoint_layout(self) -> Iterator[tuple[Tensor, dict[str, int]]]:
        norm_names = _norm_names(self.config)
        for name, weight in self.named_parameters():
            if name in _CHECKPOINT_NAMES:
                yield weight, {_CHECKPOINT_NAMES[name]: len(weight)}
            elif name.startswith("layers.") and ".lora." not in name:
                _, index, module_name, leaf = name.split(".")
                module = self.get_submodule(name.removesuffix(f".{leaf}"))
                parts = module.parts if isinstance(module, Projection) else {norm_names[module_name]: len(weight)}
                yield weight, {f"{self.layer_name(int(index))}.{part}.{leaf}": rows for part, rows in parts.items()}


def _norm_names(config: DecoderConfig) -> dict[str, str]:
    q, k = ("query_layernorm", "key_layernorm") if config.rope_style == "norm_last" else ("q_norm", "k_norm")
    return {
        "attention_norm": "input_layernorm",
        "q_norm": f"self_attn.{q}",
        "k_norm": f"self_attn.{k}",
        "out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm" if config.output_norms else "post_attention_layernorm",
        "down_norm": "post_feedforward_layernorm",
    }
