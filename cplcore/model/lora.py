"""LoRA: a frozen projection `W x` becomes `W x + scale * B A x`, and only A and B are trained.

`inject_lora` puts a `Lora` on each targeted `Projection` of a network, whose `forward` (in `network.py`) then adds
the term. `build_trainer` in training/run.py calls it for a new adapter, and `Adapter.load_into` for a stored one.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from cpl_kernels.layers.lora import Dropout, LoraWeights, block_matrix, cast_together
from cplcore.model.network import Network, Projection


@dataclass(frozen=True)
class LoraSpec:
    rank: int
    alpha: float
    rank_stabilised: bool = False
    targets: frozenset[str] | None = None  # modules' checkpoint names, or their last parts; None for all projections
    dropout: float = 0.0  # the rate in training; see `lora_dropout`
    exceptions: Mapping[str, tuple[int, float]] = field(default_factory=dict)  # modules with another rank or alpha

    def rank_and_scale(self, name: str = "") -> tuple[int, float]:
        rank, alpha = self.exceptions.get(name, (self.rank, self.alpha))
        return rank, alpha / (math.sqrt(rank) if self.rank_stabilised else rank)

    @property
    def scale(self) -> float:
        return self.rank_and_scale()[1]

    def adapts(self, name: str) -> bool:
        return self.targets is None or name in self.targets or short_name(name) in self.targets


def short_name(module: str) -> str:
    """Return the last part of a module's name, such as q_proj."""
    return module.rpartition(".")[2]


class Lora(nn.Module):
    """The LoRA term of one `Projection`, which stacks several parts, such as q_proj, k_proj and v_proj.

    Each part has its own A and B, as in PEFT. The As are stacked, and the Bs are spread into a block matrix, so all
    parts together take two matrix products. A part of lower rank is padded with zeros, which get no gradient.
    """

    part_scales: Tensor  # [outputs, parts, 1]: the scale where an output belongs to the part, else 0

    def __init__(self, projection: Projection, slices: dict[str, slice], spec: LoraSpec) -> None:
        """`slices` gives each adapted part's name, and its slice of the projection's outputs."""
        super().__init__()
        self.ranks, scales = zip(*map(spec.rank_and_scale, slices), strict=True)
        self.slices, self.rank = slices, max(self.ranks)
        self.cast: tuple[Tensor, Tensor] | None = None  # set by `adapter_cast_once`
        self.dropout: Dropout | None = None  # set by `lora_dropout`
        zeros = partial(projection.weight.new_zeros, dtype=torch.float32)
        self.a = nn.Parameter(zeros(len(slices) * self.rank, projection.in_features))
        self.b = nn.Parameter(zeros(projection.out_features, self.rank))
        self.register_buffer("part_scales", zeros(projection.out_features, len(slices), 1), persistent=False)
        for part, outputs in enumerate(slices.values()):
            self.part_scales[outputs, part] = scales[part]

    def blocks(self) -> Tensor:
        """Return the scaled Bs as one block matrix [outputs, parts * rank]."""
        return block_matrix(self.b, self.part_scales)

    def weights(self) -> LoraWeights:
        return LoraWeights(self.a, self.b, self.part_scales, self.cast, self.dropout)

    def by_part(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield each part's name, with views of its A and its B."""
        parts = zip(self.slices.items(), self.a.detach().split(self.rank), self.ranks, strict=True)
        for (name, outputs), a, rank in parts:
            yield name, a[:rank], self.b.detach()[outputs, :rank]


def inject_lora(network: Network, spec: LoraSpec | None) -> None:
    """Give each targeted projection a new `Lora`, in place of any that it has. None removes them all.

    The new weights are zero, and cannot learn until `initialise_lora` or a stored adapter has filled them.
    """
    for projection, parts in projections(network):
        adapted = {name: slices for name, slices in parts.items() if spec and spec.adapts(name)}
        projection.lora = Lora(projection, adapted, spec) if spec and adapted else None


@torch.no_grad()
def initialise_lora(network: Network, seed: int) -> None:
    """Start as PEFT does: A uniform within 1 / sqrt(inputs), and B zero. The CPU draws, so every device agrees."""
    generator = torch.Generator().manual_seed(seed)
    for lora in lora_modules(network):
        bound = lora.a.shape[1] ** -0.5
        lora.a.copy_(torch.empty(lora.a.shape).uniform_(-bound, bound, generator=generator))


@torch.no_grad()
def merge_lora(network: Network) -> None:
    """Add the adapter into the weights. They must be float32: 16 bits can round half of a small update away."""
    network.is_merged = True
    for projection, _ in projections(network):
        if isinstance(lora := projection.lora, Lora):
            if projection.weight.dtype != torch.float32:
                raise ValueError(f"LoRA is merged into float32 weights, not {projection.weight.dtype}")
            projection.weight.addmm_(lora.blocks(), lora.a)
            projection.lora = None


def projections(network: Network) -> Iterator[tuple[Projection, dict[str, slice]]]:
    """Yield each projection, with the checkpoint name and the slice of its outputs of each part."""
    for index, layer in enumerate(network.layers):
        for module in list(layer.modules()):
            if isinstance(module, Projection):
                start, slices = 0, {}
                for part, size in module.parts.items():
                    slices[f"{network.layer_name(index)}.{part}"] = slice(start, start + size)
                    start += size
                yield module, slices


def adaptable(network: Network) -> list[str]:
    """Return the checkpoint names of all the parts that LoRA can adapt."""
    return [name for _, slices in projections(network) for name in slices]


def lora_modules(module: nn.Module) -> list[Lora]:
    return [child for child in module.modules() if isinstance(child, Lora)]


def adapter_parameters(network: Network) -> list[nn.Parameter]:
    """Return all that is trained: each A and B, and the rows of any new tokens."""
    loras = [weight for lora in lora_modules(network) for weight in (lora.a, lora.b)]
    return [*loras, *network.token_rows.parameters()]


@contextmanager
def adapter_weights(weights: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
    """Let an adapter's weights have other values during the block. Nothing is copied, and they keep their addresses."""
    own_values = [weight.data for weight in weights]
    try:
        for weight, value in zip(weights, values, strict=True):
            weight.data = value
        yield
    finally:
        for weight, value in zip(weights, own_values, strict=True):
            weight.data = value


Casts = list[tuple[Tensor, Tensor]]


@contextmanager
def adapter_cast_once(network: Network, into: Casts | None = None) -> Iterator[Casts]:
    """Cast the float32 adapter to the network's dtype once for all passes in the block, in which it must not change.

    `into` is what an earlier block yielded. It is filled again, for the CUDA graphs that hold its addresses.
    """
    network.write_token_rows()
    modules = lora_modules(network) if network.kernels.lora == "triton" else []
    casts = cast_together([lora.weights() for lora in modules], network.head.dtype) if modules else []
    if into:
        torch._foreach_copy_(list(chain(*into)), list(chain(*casts)))
        casts = into
    for lora, cast in zip(modules, casts, strict=True):
        lora.cast = cast
    try:
        yield casts
    finally:
        for lora in modules:
            lora.cast = None


@contextmanager
def lora_dropout(network: Network, probability: float, seed: int, pass_id: tuple[int, ...]) -> Iterator[None]:
    """Apply dropout in one forward pass and its backward, which may rerun layers. Each `pass_id` has other masks."""
    modules = lora_modules(network) if probability else []
    seeds = np.random.SeedSequence(seed, spawn_key=pass_id).generate_state(len(modules), np.uint64) >> np.uint64(1)
    for lora, module_seed in zip(modules, seeds.tolist(), strict=True):
        lora.dropout = Dropout(probability, torch.tensor(module_seed, device="cpu"))
    try:
        yield
    finally:
        for lora in modules:
            lora.dropout = None
