"""The preference term in PyTorch, and its self-check. `__init__.py` has the mathematics."""

from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._common import chunk_slices
from .._common.self_check import Comparison, compare_entries, random_tensors

_TABLE_ELEMENTS = 2**22  # backward builds its table of [sequences, pairs] in chunks of this size


class Pairs(NamedTuple):
    chosen: Tensor  # [P]
    rejected: Tensor  # [P]
    betas: Tensor | None  # [P]; without it, `beta` holds for every pair. Margins and weights work alike.
    beta: float
    margins: Tensor | None
    margin: float
    weights: Tensor | None
    weight: float
    smoothing: float


def forward(logprobs: Tensor, reference: Tensor | None, pairs: Pairs) -> tuple[Tensor, Tensor]:
    """Return each pair's loss, and its derivative `grad_chosen = weight * beta * (e - sigmoid(-z))`."""
    beta = pairs.beta if pairs.betas is None else pairs.betas
    margin = pairs.margin if pairs.margins is None else pairs.margins
    weight = pairs.weight if pairs.weights is None else pairs.weights
    rewards = logprobs if reference is None else logprobs - reference
    z = beta * (_take(rewards, pairs.chosen) - _take(rewards, pairs.rejected)) - margin
    losses = -F.logsigmoid(z)
    if pairs.smoothing:
        losses = (1 - pairs.smoothing) * losses - pairs.smoothing * F.logsigmoid(-z)
    return weight * losses, weight * beta * (pairs.smoothing - torch.sigmoid(-z))


def _take(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[indices]`, with NaN for an index out of range."""
    clamped = indices.clamp(0, len(values) - 1)
    return values[clamped].masked_fill_(clamped != indices, torch.nan)


def backward(grad_output: Tensor, grad_chosen: Tensor, chosen: Tensor, rejected: Tensor, sequences: int) -> Tensor:
    """Return each sequence's sum of `grad_output * grad_chosen`: plus where it is chosen, minus where rejected."""
    grad_pairs = grad_output * grad_chosen
    grad_logprobs = grad_chosen.new_empty(sequences)
    for chunk in chunk_slices(sequences, max(1, _TABLE_ELEMENTS // max(1, len(grad_chosen)))):
        sequence = torch.arange(chunk.start, chunk.stop, device=grad_chosen.device)[:, None]
        table = torch.where(sequence == chosen, grad_pairs, 0) - torch.where(sequence == rejected, grad_pairs, 0)
        grad_logprobs[chunk] = table.sum(1)
    return grad_logprobs


def check_preference(device: torch.device, large: bool, has_vectors: tuple[bool, ...]) -> Iterator[Comparison]:
    """`has_vectors` says which of the reference, betas, margins and weights the caller passes as tensors."""
    sequences, count = 37, 150  # more than one tile of each
    logprobs, *vectors, grad_output = random_tensors([(sequences,)] * 2 + [(count,)] * 4, device, torch.float32)
    reference, betas, margins, weights = (
        vector if is_passed else None for vector, is_passed in zip(vectors, has_vectors, strict=True)
    )
    order = torch.arange(count, device=device)
    chosen, rejected = order % sequences, (order * 7 + 3) % sequences
    pairs = Pairs(chosen, rejected, betas, 0.3, margins, 0.2, weights, 1.5, smoothing=0.1)

    def run(kernels: ModuleType) -> list[Tensor]:
        losses, grad_chosen = kernels.forward(5 * logprobs, reference, pairs)
        return [losses, kernels.backward(grad_output, grad_chosen, chosen, rejected, sequences)]

    yield compare_entries("preference loss", run, atol=1e-4)
