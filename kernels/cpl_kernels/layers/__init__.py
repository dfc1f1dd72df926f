"""The parts of a decoder layer: the residual sum with its norm, RoPE, SwiGLU and LoRA.

They serve CPL's decoder and are not public: they may change, and they do not check their arguments. `triton_kernels.py`
has the formula of each gradient beside its code, and `lora.py` those of LoRA.
"""

import torch
from torch import Tensor

from .._common.backends import Backend, Kernel
from .._common.matmul import Weight
from .._common.matmul import can_pack as can_pack
from .._common.matmul import linear as linear
from .._common.matmul import pack_weight as pack_weight
from . import reference
from .lora import LoraProjection, LoraWeights
from .reference import Activation, NormStyle, RopeStyle

NORM = Kernel("norm", reference, reference.check_norm)
ROPE = Kernel("rope", reference, reference.check_rope)
SWIGLU = Kernel("swiglu", reference, reference.check_swiglu)
LORA = Kernel("lora", reference, reference.check_lora)
MLP = Kernel("mlp", reference, reference.check_mlp)


def add_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, eps: float, backend: Backend, style: NormStyle = "plain"
) -> tuple[Tensor, Tensor]:
    """Return `total = x + update` [N, H], and its norm `weight * total / sqrt(mean(total^2) + eps)`."""
    variant = x.dtype, x.shape[1], update is not None, weight.requires_grad, style
    return NORM.choose(backend, x.device, *variant).add_norm(x, update, weight, eps, style)


def rope_cos_sin(
    angles: Tensor, dtype: torch.dtype, style: RopeStyle = "plain", scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return the `cos` and `sin` [N, 1, D] that `apply_rope` takes, from float32 angles [N, D / 2]."""
    cos, sin = ((table if scale == 1 else scale * table).to(dtype) for table in (angles.cos(), angles.sin()))
    return reference.expand_cos_sin(cos, sin, style)


def apply_rope(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    kv_heads: int,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    backend: Backend,
    style: RopeStyle = "plain",
) -> tuple[Tensor, Tensor, Tensor]:
    """Split [N, heads + 2 kv_heads, D] into q, k and v. Give q and k their RMS norms, if they have weights, and RoPE.

    RoPE turns a head x into `x * cos + swap(x) * sin`. `swap` exchanges the head's two halves, and `sin` is negated in
    the first half. In the interleaved style, `swap` exchanges neighbours, and `sin` is negated at even indices.
    """
    norms = q_weight is not None, q_weight is not None and q_weight.requires_grad
    kernels = ROPE.choose(backend, qkv.device, qkv.dtype, *qkv.shape[1:], kv_heads, style, *norms)
    return kernels.apply_rope(qkv, cos, sin, kv_heads, q_weight, k_weight, eps, style)


def swiglu(gate_up: Tensor, backend: Backend, activation: Activation = "silu") -> Tensor:
    """Return `activation(gate) * up` [N, I], from gate and up side by side."""
    kernels = SWIGLU.choose(backend, gate_up.device, gate_up.dtype, gate_up.shape[1], activation)
    return kernels.swiglu(gate_up, activation)


def lora_linear(x: Tensor, weight: Weight, bias: Tensor | None, lora: LoraWeights, backend: Backend) -> Tensor:
    """Return a frozen projection of x [N, inputs] plus its LoRA term: `x W^T + bias + scale * x A^T B^T`."""
    return LORA.choose(backend, x.device, x.dtype).lora_linear(x, weight, bias, lora)


def lora_mlp(
    x: Tensor, gate_up: LoraProjection, down: LoraProjection, backend: Backend, activation: Activation = "silu"
) -> Tensor:
    """Return `down(swiglu(gate_up(x)))`, for two projections that `can_fuse`."""
    kernels = MLP.choose(backend, x.device, x.dtype, len(gate_up.lora.b), activation)
    return kernels.lora_mlp(x, gate_up, down, activation)
