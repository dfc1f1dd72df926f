"""The pieces of CPL's own decoder, each fused or in plain PyTorch as `backend` says.

Not public: unlike the names in `cpl_kernels.__all__`, these may change, and they do not check their arguments.
"""

import torch
from torch import Tensor

from . import _backends
from ._arguments import Backend as Backend
from ._cpu_products import can_pack as can_pack
from ._cpu_products import linear as linear
from ._cpu_products import pack_weight as pack_weight
from ._dropout import Dropout as Dropout
from ._listing import Listing as Listing
from ._lora import LowRank as LowRank
from ._lora import block_matrix as block_matrix
from ._lora import cast_together as cast_together
from ._tree import Tree as Tree
from ._tree import count_rows as count_rows
from ._tree import send as send


def add_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, backend: Backend) -> tuple[Tensor, Tensor]:
    """`x + update` [N, H], and its RMS norm."""
    variant = x.dtype, x.shape[1], update is not None, weight.requires_grad
    return _backends.choose("norm", backend, x.device, *variant).add_norm(x, update, weight, eps)


def rotation(angles: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The `cos` and `sin` [N, 1, D] that `rotate` takes, from float32 angles [N, D / 2]."""
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], 1)[:, None], torch.cat([-sin, sin], 1)[:, None]


def rotate(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    kv_heads: int,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    backend: Backend,
) -> tuple[Tensor, Tensor, Tensor]:
    """Split [N, heads + 2 kv_heads, D] into q, k and v. The first two get their RMS norms, if given, and RoPE."""
    variant = qkv.dtype, *qkv.shape[1:], kv_heads, q_weight is not None, q_weight is not None and q_weight.requires_grad
    kernels = _backends.choose("rope", backend, qkv.device, *variant)
    return kernels.rotate(qkv, cos, sin, kv_heads, q_weight, k_weight, eps)


def swiglu(gate_up: Tensor, backend: Backend) -> Tensor:
    """`silu(gate) * up` [N, I], from the two side by side."""
    return _backends.choose("swiglu", backend, gate_up.device, gate_up.dtype, gate_up.shape[1]).swiglu(gate_up)


def lora_linear(x: Tensor, weight: Tensor, bias: Tensor | None, low_rank: LowRank, backend: Backend) -> Tensor:
    """A frozen projection of x [N, inputs], plus its LoRA term."""
    return _backends.choose("lora", backend, x.device, x.dtype).lora_linear(x, weight, bias, low_rank)


def decode_attention(q: Tensor, cache: Tensor, listing: Listing, backend: Backend) -> Tensor:
    """Attention [N, heads, D] of one new token a lane to its rows of `cache`, which already holds its own."""
    return _backends.choose("decode", backend, q.device, q.dtype, *q.shape[1:], cache.shape[2]).attend(
        q, cache, listing
    )


def block_weights(logits: Tensor, width: int, temperature: float, backend: Backend) -> tuple[Tensor, Tensor]:
    """Of each block of `width` adjacent logits [N, V], in float32: its peak, and the sum of exp((logit - peak) / T)."""
    return _backends.choose("sampler", backend, logits.device, logits.dtype).block_weights(logits, width, temperature)
