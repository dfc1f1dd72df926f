"""A decoder layer's pieces in plain PyTorch, differentiated by autograd: the twins of the fused ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._cpu_products import linear
from ._dropout import draw_masks, traceable_masks
from ._lora import LowRank, block_matrix, dropped_low


def add_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x if update is None else x + update
    return total, F.rms_norm(total, weight.shape, weight, eps)


def rotate(
    qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int, q_weight: Tensor | None, k_weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    def turned(x: Tensor, weight: Tensor | None) -> Tensor:
        x = x if weight is None else F.rms_norm(x, weight.shape, weight, eps)
        return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)

    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    return turned(q, q_weight), turned(k, k_weight), v


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return F.silu(gate) * up


def lora_linear(x: Tensor, weight: Tensor, bias: Tensor | None, low_rank: LowRank) -> Tensor:
    a, b, placement, _, dropout = low_rank
    y = linear(x, weight, bias)
    if dropout:
        draw = traceable_masks if torch.compiler.is_compiling() else draw_masks
        low = dropped_low(x, a.to(x.dtype), draw(x.detach(), placement.shape[1], *dropout), dropout.probability)
    else:
        low = x @ a.to(x.dtype).T
    return y.addmm_(low, block_matrix(b, placement).to(x.dtype).T)
