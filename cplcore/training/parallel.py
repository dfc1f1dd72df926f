"""The two ways to spread a model over ranks: a copy on each for LoRA, shards for full fine-tuning."""

import torch
from torch import Tensor

from cplcore.model.lora import adapter_parameters
from cplcore.model.network import PackedPass
from cplcore.runtime.ranks import Ranks


class Replicated:
    """Each rank has the whole model. One all-reduce a step sums a buffer with all the gradients and statistics."""

    in_lockstep = False  # whether all ranks must run the same number of passes
    gradient_scale = 1.0

    def __init__(self, packed_pass: PackedPass, ranks: Ranks, statistics_size: int) -> None:
        self.packed_pass, self.ranks = packed_pass, ranks
        self.parameters = adapter_parameters(packed_pass.network)
        sizes = [weight.numel() for weight in self.parameters]
        self._buffer = torch.zeros(sum(sizes) + statistics_size, device=ranks.device)
        *gradients, self._statistics = self._buffer.split([*sizes, statistics_size])
        for weight, gradient in zip(self.parameters, gradients, strict=True):
            weight.grad = gradient.view_as(weight)

    def zero_grad(self) -> None:
        self._buffer.zero_()

    def reduce(self, statistics: Tensor) -> Tensor:
        """Sum the gradients over the ranks, and return the summed statistics."""
        self._statistics.copy_(statistics)
        self.ranks.all_reduce_sum(self._buffer)
        return self._statistics


class Sharded:
    """FSDP2, with float32 master weights. Every pass gathers the weights, and reduces the gradients."""

    in_lockstep = True

    def __init__(self, packed_pass: PackedPass, ranks: Ranks, dtype: torch.dtype) -> None:
        """`packed_pass` has no memory yet. Each rank allocates only its shards, which the caller then fills."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(ranks.device.type, (ranks.size,))
        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        packed_pass.requires_grad_(True)
        for module in [*packed_pass.network.layers, packed_pass]:
            fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        packed_pass.to_empty(device=ranks.device)
        self.packed_pass, self.ranks = packed_pass, ranks
        self.parameters = list(packed_pass.parameters())
        self.gradient_scale = float(ranks.size)  # FSDP averages over ranks, and our losses are meant to add up

    def zero_grad(self) -> None:
        for weight in self.parameters:
            weight.grad = None

    def reduce(self, statistics: Tensor) -> Tensor:
        self.ranks.all_reduce_sum(statistics)
        return statistics


DataParallel = Replicated | Sharded
