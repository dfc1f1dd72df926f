"""LoRA's weights, and a frozen projection with its LoRA term as one autograd function.

A projection stacks parts, such as Q, K and V, each with a separate A and B. With the As stacked, and the scaled Bs
spread into a block matrix:

    low      = x A^T                      y           = low blocks^T + x W^T
    grad_low = grad_output blocks         grad_x      = grad_low A + grad_output W
    grad_A   = grad_low^T x               grad_blocks = grad_output^T low

Each way the low-rank term comes first and the base product adds onto it, which hides the sum in a product that is
bound by arithmetic. The gradients of A and B are never rounded to 16 bits. Only x and `low` are kept for backward.

With dropout, each part p sees x through a separate mask M_p. Backward draws it again from the seed:

    low_p    = (M_p * x) A_p^T / keep     grad_x      = sum of M_p * (grad_low_p A_p) + grad_output W
    grad_low = grad_output blocks / keep  grad_A_p    = grad_low_p^T (M_p * x)
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common import NAMESPACE
from .._common.matmul import Weight, materialize, mm_float32

RANK_UNIT = 8  # the SwiGLU kernel loads this many 16-bit numbers of a factor's row at once


class Dropout(NamedTuple):
    probability: float
    seed: Tensor  # one integer, on the host. As a tensor, so that a compiled graph serves every seed


class LoraWeights(NamedTuple):
    a: Tensor  # [parts * rank, inputs], float32
    b: Tensor  # [outputs, rank], float32
    part_scales: Tensor  # [outputs, parts, 1]: the scale where an output belongs to the part, else 0
    cast: tuple[Tensor, Tensor] | None = None  # from `cast_together`. Without it, each call casts for itself
    dropout: Dropout | None = None


class LoraProjection(NamedTuple):
    """A frozen projection with its adapter."""

    weight: Weight
    bias: Tensor | None
    lora: LoraWeights

    @property
    def can_fuse(self) -> bool:
        """Whether `lora_mlp` can take this projection."""
        return self.lora.dropout is None and len(self.lora.a) % RANK_UNIT == 0

    def require_frozen(self) -> None:
        if any(isinstance(base, Tensor) and base.requires_grad for base in (self.weight, self.bias)):
            raise ValueError("the fused LoRA product gives the base weights no gradient: freeze them")


def block_matrix(b: Tensor, part_scales: Tensor) -> Tensor:
    """Return the scaled Bs as one block-diagonal matrix [outputs, parts * rank]."""
    return (b[:, None] * part_scales).flatten(1)


@torch.no_grad()
def cast_together(adapters: Sequence[LoraWeights], dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
    """Return each adapter's A and block matrix in `dtype`. All the As take one launch together."""
    casts = [torch.empty_like(a, dtype=dtype) for a, *_ in adapters]
    torch._foreach_copy_(casts, [a for a, *_ in adapters])
    blocks = [
        torch.mul(b[:, None], part_scales, out=b.new_empty(*part_scales.shape[:2], b.shape[1], dtype=dtype)).flatten(1)
        for _, b, part_scales, *_ in adapters
    ]
    return list(zip(casts, blocks, strict=True))


def cast_weights(lora: LoraWeights, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return one adapter's A and block matrix in `dtype`."""
    return lora.cast or cast_together([lora], dtype)[0]


def base_plus_lora(x: Tensor, weight: Weight, bias: Tensor | None, low: Tensor, blocks: Tensor) -> Tensor:
    y = torch.mm(low, blocks.T) if bias is None else torch.addmm(bias, low, blocks.T)
    return y.addmm_(x, materialize(weight).T)


def lora_grad_b(grad_output: Tensor, low: Tensor, part_scales: Tensor) -> Tensor:
    by_part = mm_float32(grad_output.T, low).unflatten(1, (part_scales.shape[1], -1)).mul_(part_scales)
    return by_part.sum(1) if part_scales.shape[1] > 1 else by_part[:, 0]


def draw_masks(x: Tensor, parts: int, probability: float, seed: Tensor) -> Tensor:
    """Return dropout masks [parts, *x.shape], which are True where a part keeps that input."""
    generator = None if x.is_meta else torch.Generator(x.device).manual_seed(int(seed))
    return x.new_empty(parts, *x.shape, dtype=torch.bool).bernoulli_(1 - probability, generator=generator)


# torch.compile cannot trace a generator, and calls this as it is.
traceable_masks = torch.library.custom_op(f"{NAMESPACE}::dropout_masks", draw_masks, mutates_args=())
traceable_masks.register_fake(lambda x, parts, *_: x.new_empty(parts, *x.shape, dtype=torch.bool))


def low_with_dropout(x: Tensor, a: Tensor, masks: Tensor, probability: float) -> Tensor:
    """Return `low` [N, parts * rank], with each part's mask applied to x."""
    lows = [torch.mm(x * mask, part_a.T) for mask, part_a in zip(masks, a.chunk(len(masks)), strict=True)]
    return torch.cat(lows, 1) / (1 - probability)


def _backward_with_dropout(
    x: Tensor, a: Tensor, grad_low: Tensor, parts: int, dropout: Dropout, grad_x: Tensor | None
) -> Tensor:
    """Return the gradient of A, and add the low-rank term's share onto `grad_x`."""
    masks, grad_low = draw_masks(x, parts, *dropout), grad_low / (1 - dropout.probability)
    part_grads_a = []
    for mask, part_grad_low, part_a in zip(masks, grad_low.chunk(parts, 1), a.chunk(parts), strict=True):
        part_grads_a.append(mm_float32(part_grad_low.T, x * mask))
        if grad_x is not None:
            grad_x.addcmul_(torch.mm(part_grad_low, part_a), mask)
    return torch.cat(part_grads_a)


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Weight, bias: Tensor | None, a: Tensor, b: Tensor, lora: LoraWeights
    ) -> Tensor:
        cast_a, blocks = cast_weights(lora, x.dtype)
        ctx.weight, ctx.dropout = weight, (dropout := lora.dropout)
        if dropout:
            low = low_with_dropout(x, cast_a, draw_masks(x, lora.part_scales.shape[1], *dropout), dropout.probability)
        else:
            low = torch.mm(x, cast_a.T)
        ctx.save_for_backward(x, low, cast_a, blocks, lora.part_scales)
        return base_plus_lora(x, weight, bias, low, blocks)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, low, cast_a, blocks, part_scales = ctx.saved_tensors
        grad_low, weight = torch.mm(grad_output, blocks), materialize(ctx.weight) if ctx.needs_input_grad[0] else None
        if ctx.dropout:
            grad_x = None if weight is None else torch.mm(grad_output, weight)
            grad_a = _backward_with_dropout(x, cast_a, grad_low, part_scales.shape[1], ctx.dropout, grad_x)
        else:
            grad_x = None if weight is None else torch.mm(grad_low, cast_a).addmm_(grad_output, weight)
            grad_a = mm_float32(grad_low.T, x)
        return grad_x, None, None, grad_a, lora_grad_b(grad_output, low, part_scales), None


def fused_lora_linear(x: Tensor, weight: Weight, bias: Tensor | None, lora: LoraWeights) -> Tensor:
    LoraProjection(weight, bias, lora).require_frozen()
    return _LoraLinear.apply(x, weight, bias, lora.a, lora.b, lora)
