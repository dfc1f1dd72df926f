"""A decoder's arithmetic and activations. Tests hold them against the operators and allocations of real steps."""

from typing import NamedTuple

import torch
from torch import nn

from cplcore.model.config import DecoderConfig
from cplcore.model.lora import Lora, lora_modules
from cplcore.model.network import Network, Projection
from cplcore.model.packing import PackedBatch
from cplcore.runtime.devices import usable_gpu_bytes


def useful_flops(model: Network, config: DecoderConfig, batch: PackedBatch) -> int:
    """A product is run once forward, and once more for each side that wants a gradient."""
    rows, scored = batch.size, len(batch.targets)
    trains_base, last = model.head.requires_grad, model.layers[-1]
    after_trained = trains_base  # no gradient goes back past the first trained weight
    multiplications = (2 + trains_base) * model.head.numel() * scored
    for layer in model.layers:
        trains_layer_input = after_trained
        for projection in (module for module in layer.children() if isinstance(module, Projection)):
            trains_input = trains_layer_input if config.parallel_mlp and projection is layer.gate_up else after_trained
            a_row = (1 + trains_input + trains_base) * projection.weight.numel()
            if isinstance(lora := projection.lora, Lora):
                adapted = sum(own.stop - own.start for own in lora.rows.values())
                a_row += (2 + trains_input) * lora.a.numel() + 3 * adapted * lora.rank
                after_trained = True
            multiplications += a_row * (scored if layer is last and projection is not last.qkv else rows)
    visible = sum(batch.visible_keys(config.attention_of(number)["window"]) for number in range(len(model.layers)))
    multiplications += 2 * 3 * config.num_attention_heads * config.head_dim * visible
    return 2 * multiplications


def activations(model: Network, config: DecoderConfig, dropout: float) -> int:
    low_ranks = sum(len(lora.a) for lora in lora_modules(model.layers[0]))
    hidden, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    qk = (heads + config.num_key_value_heads) * config.head_dim
    # The norms' inputs and outputs; Q, K and V before and after RoPE, and attention's output; the MLP's three.
    norms = 2 if config.parallel_mlp else 6 if config.output_norms else 4
    layer = norms * hidden + 3 * qk + 3 * inner + 2 * heads + low_ranks
    layer += inner if model.kernels.swiglu == "torch" else 0
    layer += norms // 2 * hidden if model.kernels.norm == "torch" else 0
    layer += qk if model.kernels.rope == "torch" and config.qk_norm else 0
    if dropout and model.kernels.lora == "torch":  # autograd keeps each target's masked input, and its mask
        layer += 3 * sum(lora.a.numel() // lora.rank for lora in lora_modules(model.layers[0])) // 2
    kept = hidden if model.activation_checkpointing else layer
    return kept * len(model.layers) + 2 * layer


# Fixed, because a budget that followed free memory would change the rounding of a resumed run.
CPU_TOKENS = 1024
# Beyond this a GPU is saturated, and a larger micro-batch only costs memory.
MOST_TOKENS = 16384
# The head's scratch and library workspaces. On a CPU, mostly Python and PyTorch themselves.
_HEADROOM_BYTES = {"cuda": 2 * 2**30, "cpu": 2**29}


class Footprint(NamedTuple):
    """Bytes on one rank."""

    weights: int
    state: int  # gradients and AdamW's moments
    working: int  # what a pass needs, whatever its size
    a_token: int

    def at(self, tokens: int) -> int:
        return self.weights + self.state + self.working + tokens * self.a_token

    def tokens_within(self, capacity: int) -> int:
        return max(1, min(MOST_TOKENS, (capacity - self.at(0)) // self.a_token))


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def footprint(model: Network, dtype: torch.dtype, device: torch.device, ranks: int, dropout: float = 0.0) -> Footprint:
    """`model` may be without memory. Without LoRA, all its weights are trained under FSDP."""
    everything, adapter, narrow = _size(model), sum(map(_size, lora_modules(model))), dtype.itemsize
    a_token, headroom = narrow * model.activations(dropout), _HEADROOM_BYTES.get(device.type, 0)
    if adapter:
        # A step's cast copy is larger than the adapter, by the zeros of its block matrices.
        weights, cast = narrow * (everything - adapter) + 4 * adapter, 2 * narrow * adapter
        return Footprint(weights, 3 * 4 * adapter, cast + headroom, a_token)
    # FSDP holds a gathered unit twice, then its whole gradient, in float32 too, then this rank's share of that. The
    # embedding and head are one unit all through a pass, and two layers are on their way at once.
    gathered = everything - _size(model.layers) + 2 * max(map(_size, model.layers))
    working = (2 * narrow + 4) * gathered + 4 * gathered // ranks
    return Footprint(4 * everything // ranks, 3 * 4 * everything // ranks, working + headroom, a_token)


def default_budget(needs: Footprint, device: torch.device) -> int:
    """To be asked after the first collective, at which NCCL takes memory that PyTorch does not count."""
    if device.type != "cuda":
        return CPU_TOKENS
    return needs.tokens_within(int(0.95 * usable_gpu_bytes(device)))  # the rest is lost between allocated blocks
