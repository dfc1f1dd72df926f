"""Matrix products outside Triton: with a float32 result, and through oneDNN on the CPUs where that is faster.

PyTorch's default library, MKL, leaves AVX-512 unused on AMD's processors, and so is slower than oneDNN on those that
have it. Elsewhere the two are about level. The processor decides, never a timing: the two round differently, and a
resumed run must repeat its bits.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# A frozen weight may be a function that makes it, as from 4 bits. It is then made for each product, and never kept.
Weight = Tensor | Callable[[], Tensor]

_TYPICAL_ROWS = 16  # only a hint: a packed weight serves any number of rows

# PyTorch and oneDNN each keep code and buffers for the last 1,024 shapes, and nearly every batch has new ones. The
# layers of one step share a few dozen. Both limits are read at the first product.
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")


def without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False)


def mm_float32(left: Tensor, right: Tensor) -> Tensor:
    """Multiply without rounding the result to 16 bits, in which a scaled gradient's product can overflow."""
    with without_autocast(left):
        if not left.is_cpu and left.dtype != torch.float32:
            return torch.mm(left, right, out_dtype=torch.float32)  # a CPU lacks this
        return torch.mm(left.float(), right.float())


@functools.cache
def prefers_onednn() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if not has_both or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    info = Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD" in info.read_text()


def uses_onednn(x: Tensor) -> bool:
    """Return whether products of `x` go through oneDNN. Under torch.compile, the compiler picks the library."""
    return x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling() and prefers_onednn()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear` of matrices, with no gradient."""
    if not (x.numel() and weight.numel()):
        return F.linear(x, weight, bias)
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (trains_x, trains_weight, trains_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            onednn_linear(grad_output, weight.T) if trains_x else None,
            onednn_linear(grad_output.T, x.T) if trains_weight else None,
            grad_output.sum(0) if trains_bias else None,
        )


def materialize(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight()


class _RematerializedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, make_weight: Callable[[], Tensor], bias: Tensor | None) -> Tensor:
        ctx.make_weight = make_weight
        return linear(x, make_weight(), bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return linear(grad_output, ctx.make_weight().T), None, grad_output.sum(0) if ctx.needs_input_grad[2] else None


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear` of matrices, through the faster library."""
    if not isinstance(weight, Tensor):
        return _RematerializedLinear.apply(x, weight, bias)
    if weight.is_mkldnn:
        return onednn_linear(x, weight, bias)
    return _Linear.apply(x, weight, bias) if uses_onednn(x) else F.linear(x, weight, bias)


def can_pack(weight: Tensor) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return weight.is_cpu and weight.dtype == torch.float32 and is_x86 and torch.backends.mkldnn.is_available()


def pack_weight(weight: Tensor) -> Tensor:
    """Return a copy of `weight` in oneDNN's layout, which spares `linear` the conversion. It gets no gradient."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)
