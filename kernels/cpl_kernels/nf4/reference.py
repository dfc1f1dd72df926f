"""NF4 in PyTorch, and the self-check. `__init__.py` has the format."""

import functools
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from .._common.self_check import Comparison, compare_entries, random_tensors

BLOCK_SIZE = 64
# Quantiles of the normal distribution, scaled to end at -1 and 1 (QLoRA's Appendix E).
LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_BLOCKS_AT_ONCE = 2**14  # bounds the float32 temporaries


@functools.cache
def _levels(device: torch.device) -> Tensor:
    """Cached, because a CUDA graph cannot hold a copy from the host."""
    return torch.tensor(LEVELS, dtype=torch.float32, device=device)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes and the scales of a matrix that is a whole number of blocks."""
    levels, codes, scales = _levels(weight.device), [], []
    midpoints = (levels[:-1] + levels[1:]) / 2
    for blocks in weight.reshape(-1, BLOCK_SIZE).split(_BLOCKS_AT_ONCE):
        scale = blocks.abs().amax(1, keepdim=True).float()
        # Times the reciprocal, which decides near-ties as bitsandbytes does.
        nearest = torch.bucketize(blocks * (1 / scale.clamp(min=1e-38)), midpoints, out_int32=True).to(torch.uint8)
        codes.append(nearest[:, ::2] << 4 | nearest[:, 1::2])
        scales.append(scale[:, 0])
    return torch.cat(codes).view(len(weight), -1), torch.cat(scales)


@functools.cache
def _level_pairs(device: torch.device) -> Tensor:
    """Return the two levels of each byte as one 64-bit word, so that a single lookup serves both."""
    return torch.cartesian_prod(_levels(device), _levels(device)).view(torch.int64)[:, 0]


def dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    levels = _level_pairs(codes.device).index_select(0, codes.flatten().int()).view(torch.float32)
    return levels.view(-1, BLOCK_SIZE).mul_(scales[:, None]).to(dtype).view(len(codes), -1)


def check_dequantize(device: torch.device, large: bool, dtype: torch.dtype) -> Iterator[Comparison]:
    (weight,) = random_tensors([(4001 if large else 21, 9 * BLOCK_SIZE)], device, torch.float32)
    codes, scales = quantize(weight)

    def run(kernels: ModuleType) -> list[Tensor]:
        return [kernels.dequantize(codes, scales, dtype)]

    yield compare_entries("NF4 weights", run, atol=1e-6)
