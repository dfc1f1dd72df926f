"""What the operations share. This file checks their arguments, and helps to register them as operators.

The public functions do all their work inside `torch.library` operators. torch.compile treats those as opaque, so the
choice of backend, the range checks and the self-check run with real tensors and never break a graph.
"""

import math
import re
from typing import Any

import torch
from torch import Tensor

# Two libraries in one process may each carry a copy of the kernels, so the operators are named after their package.
NAMESPACE = re.sub(r"\W", "_", __name__.rpartition(".")[0])
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INDICES = (torch.int64, torch.int32)


def require_tensor(
    name: str,
    value: object,
    dtypes: tuple[torch.dtype, ...],
    shape: tuple[int, ...] | None = None,
    device: torch.device | None = None,
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join([str(dtype) for dtype in dtypes])}, not {value.dtype}")
    if shape is not None and value.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(value.shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} with the other inputs, not on {value.device}")


def require_backend(backend: str) -> None:
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f'backend must be "auto", "triton" or "torch", not {backend!r}')


def _require_number(name: str, value: float) -> None:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")


def require_positive(name: str, value: float) -> None:
    _require_number(name, value)
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")


def require_options(backend: str, label_smoothing: float, temperature: float = 1.0) -> None:
    require_backend(backend)
    _require_number("label_smoothing", label_smoothing)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    require_positive("temperature", temperature)


def require_in_range(name: str, indices: Tensor, size: int, check: bool, ignore: int | None = None) -> None:
    """Raise for an index outside [0, size). A GPU would have to synchronise, so it looks only if `check` is set."""
    if not (check or indices.is_cpu):
        return
    outside = (indices < 0) | (indices >= size)
    if ignore is not None:
        outside &= indices != ignore
    if outside.any():
        allowed = f"0 to {size - 1}" + ("" if ignore is None else f", or {ignore}")
        raise IndexError(f"{name} holds {int(indices[outside][0])}, but must be {allowed}")


def matmul_dtypes(first: Tensor) -> tuple[torch.dtype, tuple[torch.dtype, ...]]:
    """Return the dtype that `first` is multiplied in, and the dtypes that the other operands may have."""
    if not first.is_meta and torch.is_autocast_enabled(first.device.type):
        return torch.get_autocast_dtype(first.device.type), FLOATS
    return first.dtype, (first.dtype,)


def keep_for_backward_only(ctx: Any, *outputs: Tensor) -> None:
    """Mark outputs that exist only to be saved, so that autograd allocates no zero gradients for them."""
    ctx.mark_non_differentiable(*outputs)
    ctx.set_materialize_grads(False)


def refuse_second_derivative() -> None:
    """Raise under `create_graph`. Backward takes what forward saved as constant, so its derivative would be wrong."""
    if torch.is_grad_enabled():
        raise RuntimeError("cpl_kernels has no second derivatives: backward cannot run with create_graph=True")


def chunk_slices(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
