"""The preference term in Triton, one launch each way. `__init__.py` has the mathematics.

Every tensor is contiguous, except `grad_output`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.tuning import jit
from .reference import Pairs

NUM_WARPS = 4
PAIRS_PER_TILE = tl.constexpr(128)
SEQUENCES_PER_TILE = tl.constexpr(16)


@triton.jit
def _per_pair(vector: tl.tensor, number: tl.tensor, pair: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Read a setting that is a vector, or else one number (which would cost a launch to spread into a vector)."""
    value = number
    if vector is not None:
        value = tl.load(vector + pair, mask=mask, other=0.0)
    return value


@triton.jit
def _reward(logprobs: tl.tensor, reference: tl.tensor, sequence: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    in_range = (sequence >= 0) & (sequence < sequences)
    reward = tl.load(logprobs + sequence, mask=in_range, other=float("nan"))
    if reference is not None:
        reward -= tl.load(reference + sequence, mask=in_range, other=0.0)
    return reward


@jit()
def preference_kernel(
    logprobs: tl.tensor, reference: tl.tensor, chosen: tl.tensor, rejected: tl.tensor,
    betas: tl.tensor, beta: tl.tensor, margins: tl.tensor, margin: tl.tensor, weights: tl.tensor, weight: tl.tensor,
    smoothing: tl.tensor, losses: tl.tensor, grad_chosen: tl.tensor, sequences: tl.tensor, pairs: tl.tensor,
) -> None:  # fmt: skip
    pair = tl.program_id(0) * PAIRS_PER_TILE + tl.arange(0, PAIRS_PER_TILE)
    mask = pair < pairs
    chosen_reward = _reward(logprobs, reference, tl.load(chosen + pair, mask=mask, other=0), sequences)
    rejected_reward = _reward(logprobs, reference, tl.load(rejected + pair, mask=mask, other=0), sequences)
    beta = _per_pair(betas, beta, pair, mask)
    weight = _per_pair(weights, weight, pair, mask)
    z = beta * (chosen_reward - rejected_reward) - _per_pair(margins, margin, pair, mask)

    small = tl.exp(-tl.abs(z))
    # Triton has no log1p. The second term gives back what rounding took from 1 + small.
    rounded = 1 + small
    log1p = tl.log(rounded) + (small - (rounded - 1)) / rounded
    # Without smoothing an infinite z costs 0, not 0 * inf.
    linear = tl.where(z < 0, (smoothing - 1) * z, tl.where(smoothing > 0, smoothing * z, 0.0))
    sigmoid_of_minus_z = tl.where(z < 0, 1.0, small) / rounded
    tl.store(losses + pair, weight * (linear + log1p), mask=mask)
    tl.store(grad_chosen + pair, weight * beta * (smoothing - sigmoid_of_minus_z), mask=mask)


@jit()
def preference_backward_kernel(
    grad_output: tl.tensor, grad_output_stride: tl.tensor, grad_chosen: tl.tensor, chosen: tl.tensor,
    rejected: tl.tensor, grad_logprobs: tl.tensor, sequences: tl.tensor, pairs: tl.tensor,
) -> None:  # fmt: skip
    sequence = tl.program_id(0) * SEQUENCES_PER_TILE + tl.arange(0, SEQUENCES_PER_TILE)
    table = tl.full([SEQUENCES_PER_TILE, PAIRS_PER_TILE], 0.0, tl.float32)
    start = 0
    while start < pairs:  # Triton 3.6's interpreter cannot run `range` to a run-time bound with numpy 2.4
        pair = start + tl.arange(0, PAIRS_PER_TILE)
        mask = pair < pairs
        grad_pair = tl.load(grad_output + pair.to(tl.int64) * grad_output_stride, mask=mask, other=0.0)
        grad_pair *= tl.load(grad_chosen + pair, mask=mask, other=0.0)
        is_chosen = sequence[:, None] == tl.load(chosen + pair, mask=mask, other=-1)[None, :]
        is_rejected = sequence[:, None] == tl.load(rejected + pair, mask=mask, other=-1)[None, :]
        table += tl.where(is_chosen, grad_pair[None, :], 0.0) - tl.where(is_rejected, grad_pair[None, :], 0.0)
        start += PAIRS_PER_TILE
    tl.store(grad_logprobs + sequence, tl.sum(table, 1), mask=sequence < sequences)


def forward(logprobs: Tensor, reference: Tensor | None, pairs: Pairs) -> tuple[Tensor, Tensor]:
    count = len(pairs.chosen)
    losses, grad_chosen = logprobs.new_empty(count), logprobs.new_empty(count)
    with torch.cuda.device_of(logprobs):
        preference_kernel[(triton.cdiv(count, PAIRS_PER_TILE.value),)](
            logprobs, reference, *pairs, losses, grad_chosen, len(logprobs), count, num_warps=NUM_WARPS
        )
    return losses, grad_chosen


def backward(grad_output: Tensor, grad_chosen: Tensor, chosen: Tensor, rejected: Tensor, sequences: int) -> Tensor:
    grad_logprobs = grad_chosen.new_empty(sequences)
    inputs = grad_output, grad_output.stride(0), grad_chosen, chosen, rejected
    with torch.cuda.device_of(grad_chosen):
        preference_backward_kernel[(triton.cdiv(sequences, SEQUENCES_PER_TILE.value),)](
            *inputs, grad_logprobs, sequences, len(grad_chosen), num_warps=NUM_WARPS
        )
    return grad_logprobs
