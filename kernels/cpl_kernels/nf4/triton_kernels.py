"""NF4 in Triton: one pass that reads the codes and scales, and writes the weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.tuning import aligned, jit, launch
from .reference import BLOCK_SIZE, LEVELS

_BLOCK_SIZE, _LEVELS = tl.constexpr(BLOCK_SIZE), tl.constexpr(LEVELS)
_CHOICES = [{"BLOCKS": blocks, "num_warps": warps} for blocks, warps in ((64, 4), (128, 4), (128, 8))]


@triton.jit
def _level(code: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Look a code up among COUNT levels from FIRST on. A tree of selections in registers spares a load per weight."""
    if COUNT == 1:
        return tl.full(code.shape, _LEVELS[FIRST], tl.float32)
    else:
        HALF: tl.constexpr = COUNT // 2
        return tl.where(code & HALF != 0, _level(code, FIRST + HALF, HALF), _level(code, FIRST, HALF))


@jit("out", "codes")
def dequantize_kernel(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor, blocks: tl.tensor, BLOCKS: tl.constexpr
) -> None:
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    mask = block < blocks
    pairs = tl.load(codes + block * (_BLOCK_SIZE // 2) + tl.arange(0, _BLOCK_SIZE // 2)[None, :], mask=mask)
    weights = _level(tl.interleave(pairs >> 4, pairs & 15), 0, 16) * tl.load(scales + block, mask=mask)
    tl.store(out + block * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)[None, :], weights, mask=mask)


def dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    out = scales.new_empty(len(codes), 2 * codes.shape[1], dtype=dtype)
    arguments = out, aligned(codes), scales, len(scales)
    launch(dequantize_kernel, _CHOICES, lambda tiles: triton.cdiv(len(scales), tiles["BLOCKS"]), *arguments)
    return out
