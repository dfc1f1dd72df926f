"""Estimates of a training step's FLOPs and memory, and the micro-batch size that follows from them.

Tests compare them with the operators and allocations of real steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from cplcore.model.config import DecoderConfig
from cplcore.model.lora import Lora, adapter_parameters, lora_modules, projections
from cplcore.model.network import Network, Projection
from cplcore.model.packing import PackedBatch
from cplcore.runtime.devices import usable_gpu_bytes

# Beyond this a GPU is saturated, and a larger micro-batch only costs memory.
MAX_MICRO_BATCH_TOKENS = 16384
# Fixed, because a budget that followed free memory would change the rounding of a resumed run.
_CPU_MICRO_BATCH_TOKENS = 1024
USABLE_SHARE = 0.95  # of a GPU's memory. The rest is lost between allocated blocks
# The head's scratch and library workspaces. On a CPU, mostly Python and PyTorch themselves.
_HEADROOM_BYTES = {"cuda": 2 * 2**30, "cpu": 2**29}


def useful_flops(network: Network, config: DecoderConfig, batch: PackedBatch) -> int:
    """Count a decoder's FLOPs. A product runs once forward, and once more for each operand that needs a gradient."""
    rows, scored_rows = batch.size, len(batch.targets)
    trains_base, last = network.head.requires_grad, network.layers[-1]
    needs_grad = trains_base or bool(network.token_rows)  # no gradient goes back past the first trained weight
    multiplications = (2 + trains_base) * network.head.numel() * scored_rows
    for layer in network.layers:
        layer_input_needs_grad = needs_grad
        for projection in (module for module in layer.children() if isinstance(module, Projection)):
            reads_layer_input = config.parallel_mlp and projection is layer.gate_up
            input_needs_grad = layer_input_needs_grad if reads_layer_input else needs_grad
            per_row = (1 + input_needs_grad + trains_base) * projection.in_features * projection.out_features
            if isinstance(lora := projection.lora, Lora):
                adapted_outputs = sum(part.stop - part.start for part in lora.slices.values())
                per_row += (2 + input_needs_grad) * lora.a.numel() + 3 * adapted_outputs * lora.rank
                needs_grad = True
            multiplications += per_row * (scored_rows if layer is last and projection is not last.qkv else rows)
    scores = sum(batch.visible_keys(config.attention_of(index)["window"]) for index in range(len(network.layers)))
    multiplications += 2 * 3 * config.num_attention_heads * config.head_dim * scores
    return 2 * multiplications


def activations(network: Network, config: DecoderConfig, lora_dropout: float) -> int:
    """Count the numbers that a decoder holds for one token: what backward keeps, and two layers' temporaries."""
    loras, kernels = lora_modules(network.layers[0]), network.kernels
    hidden, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    qk = (heads + config.num_key_value_heads) * config.head_dim
    norms = 1 if config.parallel_mlp else 3 if config.output_norms else 2
    # The norms' inputs and outputs; Q, K and V before and after RoPE, and attention's output; the MLP's three.
    per_layer = 2 * norms * hidden + 3 * qk + 3 * inner + 2 * heads + sum(len(lora.a) for lora in loras)
    if kernels.swiglu == "torch":
        per_layer += inner
    if kernels.norm == "torch":
        per_layer += norms * hidden
    if kernels.rope == "torch" and config.qk_norm:
        per_layer += qk
    if kernels.lora == "torch" and lora_dropout:  # autograd keeps each target's masked input, and its mask
        per_layer += 3 * sum(lora.a.numel() // lora.rank for lora in loras) // 2
    kept = hidden if network.activation_checkpointing else per_layer
    return kept * len(network.layers) + 2 * per_layer


class Footprint(NamedTuple):
    """The bytes that training needs on one rank."""

    weights: int
    state: int  # gradients and AdamW's moments
    working: int  # what a pass needs, whatever its size
    bytes_per_token: int

    def at(self, tokens: int) -> int:
        """Return the total for a micro-batch of that many tokens."""
        return self.weights + self.state + self.working + tokens * self.bytes_per_token

    def tokens_within(self, capacity: int) -> int:
        return max(1, min(MAX_MICRO_BATCH_TOKENS, (capacity - self.at(0)) // self.bytes_per_token))


def _count_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def footprint(
    network: Network, dtype: torch.dtype, device: torch.device, ranks: int, dropout: float = 0.0
) -> Footprint:
    """Estimate the memory to train a network, which may be empty. Without LoRA, FSDP trains all its weights."""
    total, adapter = _count_parameters(network), sum(weight.numel() for weight in adapter_parameters(network))
    per_token, headroom = dtype.itemsize * network.activations(dropout), _HEADROOM_BYTES.get(device.type, 0)
    if adapter:
        cast = 2 * dtype.itemsize * adapter  # a step's cast copy is larger, by the zeros of its block matrices
        in_nf4 = [(module.weight, module.scales) for module, _ in projections(network) if module.scales is not None]
        unquantized = total - adapter - sum(codes.numel() for codes, _ in in_nf4)
        weights = (
            dtype.itemsize * unquantized + 4 * adapter + sum(codes.nbytes + scales.nbytes for codes, scales in in_nf4)
        )
        expanded = 2 * dtype.itemsize * max((codes.numel() for codes, _ in in_nf4), default=0)  # one at a time
        return Footprint(weights, 3 * 4 * adapter, cast + expanded + headroom, per_token)
    # FSDP holds a gathered unit twice, then its whole gradient, in float32 too, then this rank's share of that. The
    # embedding and head are one unit all through a pass, and two layers are gathered at once.
    gathered = total - _count_parameters(network.layers) + 2 * max(map(_count_parameters, network.layers))
    working = (2 * dtype.itemsize + 4) * gathered + 4 * gathered // ranks
    return Footprint(4 * total // ranks, 3 * 4 * total // ranks, working + headroom, per_token)


def gpu_capacity(device: torch.device) -> int | None:
    """Return the bytes that training may plan with, or None on a CPU. NCCL must have taken its memory by now."""
    return int(USABLE_SHARE * usable_gpu_bytes(device)) if device.type == "cuda" else None


def fit_passes(
    network: Network, estimate: Callable[[], Footprint], capacity: int | None, needed_tokens: int
) -> tuple[Footprint, int]:
    """Return the footprint and the tokens per micro-batch.

    If a pass of `needed_tokens` would not fit the capacity, the network first takes activation checkpointing.
    """
    if capacity is None:
        return estimate(), _CPU_MICRO_BATCH_TOKENS
    network.activation_checkpointing |= estimate().at(needed_tokens) > capacity
    memory = estimate()
    return memory, memory.tokens_within(capacity)
