"""LoRA on a network's stacked projections."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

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
    dropout: float = 0.0  # what it was or will be trained with. Only `lora_dropout` applies it

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rank_stabilised else self.rank)

    def adapts(self, name: str) -> bool:
        return self.targets is None or name in self.targets or short_name(name) in self.targets


def short_name(module: str) -> str:
    """Such as q_proj."""
    return module.rpartition(".")[2]


class Lora(nn.Module):
    """The term `scale * B A x` of each adapted part of a projection, which takes two products for all parts together.

    Each part has its own A and B, as in PEFT. The As are stacked, and the Bs are spread into a block matrix.
    """

    placement: Tensor

    def __init__(self, projection: Projection, rows: dict[str, slice], spec: LoraSpec) -> None:
        super().__init__()
        self.rows, self.rank = rows, spec.rank
        self.cast: tuple[Tensor, Tensor] | None = None
        self.dropout: Dropout | None = None
        shape = len(rows) * spec.rank, projection.in_features
        self.a = nn.Parameter(projection.weight.new_zeros(shape, dtype=torch.float32))
        self.b = nn.Parameter(self.a.new_zeros(projection.out_features, spec.rank))
        # [outputs, parts, 1]: the scale where an output row belongs to the part, else 0.
        self.register_buffer("placement", self.a.new_zeros(projection.out_features, len(rows), 1), persistent=False)
        for part, own_rows in enumerate(rows.values()):
            self.placement[own_rows, part] = spec.scale

    def blocks(self) -> Tensor:
        """[outputs, parts * rank]"""
        return block_matrix(self.b, self.placement)

    def low_rank(self) -> LoraWeights:
        return LoraWeights(self.a, self.b, self.placement, self.cast, self.dropout)

    def by_part(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each part's name, with views of its A and its B."""
        for (name, own_rows), own_a in zip(self.rows.items(), self.a.detach().split(self.rank), strict=True):
            yield name, own_a, self.b.detach()[own_rows]


def projections(model: Network) -> Iterator[tuple[Projection, dict[str, slice]]]:
    """Each projection, with the checkpoint name and the output rows of each of its parts."""
    for number, layer in enumerate(model.layers):
        for module in list(layer.modules()):
            if isinstance(module, Projection):
                start, rows = 0, {}
                for part, size in module.parts.items():
                    rows[f"{model.layer_name(number)}.{part}"] = slice(start, start + size)
                    start += size
                yield module, rows


def adaptable(model: Network) -> list[str]:
    """The checkpoint names of all the parts that LoRA can adapt."""
    return [name for _, rows in projections(model) for name in rows]


def inject_lora(model: Network, spec: LoraSpec | None) -> None:
    """In place of any that the model has."""
    for projection, rows in projections(model):
        adapted = {name: own for name, own in rows.items() if spec and spec.adapts(name)}
        projection.lora = Lora(projection, adapted, spec) if spec and adapted else None


def lora_modules(model: nn.Module) -> list[Lora]:
    return [module for module in model.modules() if isinstance(module, Lora)]


@contextmanager
def adapter_cast_once(model: Network) -> Iterator[None]:
    """The passes inside share one cast of the adapter to the model's type, so its weights must not change there."""
    modules = lora_modules(model) if model.kernels.lora == "triton" else []
    casts = cast_together([lora.low_rank() for lora in modules], model.head.dtype) if modules else []
    for lora, cast in zip(modules, casts, strict=True):
        lora.cast = cast
    try:
        yield
    finally:
        for lora in modules:
            lora.cast = None


@contextmanager
def lora_dropout(model: Network, probability: float, seed: int, place: tuple[int, ...]) -> Iterator[None]:
    """For one forward pass and its backward, which may run layers again. Each `place` in a run has other masks."""
    modules = lora_modules(model) if probability else []
    seeds = np.random.SeedSequence(seed, spawn_key=place).generate_state(len(modules), np.uint64) >> np.uint64(1)
    for lora, own in zip(modules, seeds.tolist(), strict=True):
        lora.dropout = Dropout(probability, torch.tensor(own, device="cpu"))
    try:
        yield
    finally:
        for lora in modules:
            lora.dropout = None


@torch.no_grad()
def initialise_lora(model: Network, seed: int) -> None:
    """PEFT's start: A uniform within 1 / sqrt(inputs), B zero. Drawn on the CPU, so that every device agrees."""
    generator = torch.Generator().manual_seed(seed)
    for lora in lora_modules(model):
        bound = lora.a.shape[1] ** -0.5
        lora.a.copy_(torch.empty(lora.a.shape).uniform_(-bound, bound, generator=generator))


@torch.no_grad()
def merge_lora(model: Network) -> None:
    """Fold the adapter into the weights. They must be float32: 16 bits can round half of a small update away."""
    for projection, _ in projections(model):
        if isinstance(lora := projection.lora, Lora):
            if projection.weight.dtype != torch.float32:
                raise ValueError(f"LoRA is merged into float32 weights, not {projection.weight.dtype}")
            projection.weight.addmm_(lora.blocks(), lora.a)
            projection.lora = None
