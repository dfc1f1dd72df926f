"""What a pass costs a rank in memory, and so how many packed tokens a micro-batch may have."""

from typing import NamedTuple

import torch
from torch import nn

from cplcore.model.lora import lora_modules
from cplcore.model.network import Network
from cplcore.runtime.devices import usable_gpu_bytes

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
