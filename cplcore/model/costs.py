"""Estimates of a training step's FLOPs and memory, and the micro-batch size that follows from them.

Tests compare them with the operators and allocations of real steps.
"""

from typing import NamedTuple

import torch
from torch import nn

from cplcore.model.config import DecoderConfig
from cplcore.model.lora import Lora, lora_modules
from cplcore.model.network import Network, Projection
from cplcore.model.packing import PackedBatch
from cplcore.runtime.devices import usable_gpu_bytes

# Beyond this a GPU is saturated, and a larger micro-batch only costs memory.
MAX_MICRO_BATCH_TOKENS = 16384
# Fixed, because a budget that followed free memory would change the rounding of a resumed run.
_CPU_MICRO_BATCH_TOKENS = 1024
# The head's scratch and library workspaces. On a CPU, mostly Python and PyTorch themselves.
_HEADROOM_BYTES = {"cuda": 2 * 2**30, "cpu": 2**29}


def useful_flops(network: Network, config: DecoderConfig, batch: PackedBatch) -> int:
    """Count a decoder's FLOPs. A product runs once forward, and once more for each operand that needs a gradient."""
    rows, scored_rows = batch.size, len(batch.targets)
    trains_base, last = network.head.requires_grad, network.layers[-1]
    needs_grad = trains_base  # no gradient goes back past the first trained weight
    multiplications = (2 + trains_base) * network.head.numel() * scored_rows
    for layer in network.layers:
        layer_input_needs_grad = needs_grad
        for projection in (module for module in layer.children() if isinstance(module, Projection)):
            reads_layer_input = config.parallel_mlp and projection is layer.gate_up
            input_needs_grad = layer_input_needs_grad if reads_layer_input else needs_grad
            per_row = (1 + input_needs_grad + trains_base) * projection.weight.numel()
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
    total, adapter = _count_parameters(network), sum(map(_count_parameters, lora_modules(network)))
    per_token, headroom = dtype.itemsize * network.activations(dropout), _HEADROOM_BYTES.get(device.type, 0)
    if adapter:
        cast = 2 * dtype.itemsize * adapter  # a step's cast copy is larger, by the zeros of its block matrices
        return Footprint(dtype.itemsize * (total - adapter) + 4 * adapter, 3 * 4 * adapter, cast + headroom, per_token)
    # FSDP holds a gathered unit twice, then its whole gradient, in float32 too, then this rank's share of that. The
    # embedding and head are one unit all through a pass, and two layers are gathered at once.
    gathered = total - _count_parameters(network.layers) + 2 * max(map(_count_parameters, network.layers))
    working = (2 * dtype.itemsize + 4) * gathered + 4 * gathered // ranks
    return Footprint(4 * total // ranks, 3 * 4 * total // ranks, working + headroom, per_token)


def default_budget(memory: Footprint, device: torch.device) -> int:
    """Return the tokens per micro-batch. Call it after the first collective, at which NCCL takes its memory."""
    if device.type != "cuda":
        return _CPU_MICRO_BATCH_TOKENS
    return memory.tokens_within(int(0.95 * usable_gpu_bytes(device)))  # the rest is lost between allocated blocks
