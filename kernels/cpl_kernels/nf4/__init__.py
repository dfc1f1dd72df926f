"""Frozen weights in 4 bits: the NF4 of QLoRA (Dettmers et al., 2023), as bitsandbytes has it without nested statistics.

The weights are cut into blocks of 64. A block keeps its largest magnitude as a float32 scale, and each weight becomes
the index of the nearest of 16 levels between -1 and 1:

    weight ~ LEVELS[code] * scale

A byte holds two codes, the first in its high half. These functions serve CPL's decoder and are not public.
"""

import torch
from torch import Tensor

from .._common.backends import Backend, Kernel
from . import reference
from .reference import BLOCK_SIZE, quantize

__all__ = ["BLOCK_SIZE", "dequantize", "quantize"]

NF4 = Kernel("nf4", reference, reference.check_dequantize)


def dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype, backend: Backend) -> Tensor:
    """Return the weights [outputs, inputs], from `codes` [outputs, inputs / 2] and one scale for each block."""
    return NF4.choose(backend, codes.device, dtype).dequantize(codes, scales, dtype)
