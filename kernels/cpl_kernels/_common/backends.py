"""The one place that chooses between Triton and PyTorch.

"auto" means Triton on CUDA and PyTorch elsewhere. A Triton kernel is built and checked at its first use. If that fails,
"auto" falls back to PyTorch, and "triton" raises the error.
"""

import functools
import importlib
import warnings
from collections.abc import Container, Hashable
from dataclasses import dataclass
from types import ModuleType
from typing import Literal, NamedTuple

import torch

from . import self_check

Backend = Literal["auto", "triton", "torch"]


def default_backend(device: torch.device) -> Backend:
    return "triton" if device.type == "cuda" else "torch"


def resolve_backend(backend: str, device: torch.device) -> Backend:
    """Return the backend that runs a kernel on `device`, provided that nothing fails."""
    if backend == "auto":
        return default_backend(device)
    return "triton" if backend == "triton" else "torch"


def raise_unless_auto(backend: str, error: Exception) -> None:
    """Handle the failure of a Triton kernel. If this returns, the caller warns and falls back to PyTorch."""
    if backend != "auto":
        raise error


class Kernels(NamedTuple):
    """The backend of each kernel of a model. The field names are stored in run.json."""

    attention: Backend = "auto"
    norm: Backend = "auto"
    rope: Backend = "auto"
    swiglu: Backend = "auto"
    lora: Backend = "auto"
    head: Backend = "auto"
    pairs: Backend = "auto"
    decode: Backend = "auto"
    sampler: Backend = "auto"

    @classmethod
    def all_on(cls, backend: Backend) -> "Kernels":
        return cls._make([backend] * len(cls._fields))

    def with_torch_for(self, names: Container[str]) -> "Kernels":
        return Kernels._make("torch" if name in names else backend for name, backend in self._asdict().items())


@dataclass(frozen=True, eq=False)
class Kernel:
    """A kernel that exists twice, under the same function names: in `reference` and in `triton_kernels` beside it."""

    name: str
    reference: ModuleType
    check: self_check.Check

    def choose(self, backend: str, device: torch.device, *variant: Hashable) -> ModuleType:
        """Return the module that does the work. `variant` is all that Triton compiles for, and goes to `check`."""
        if resolve_backend(backend, device) == "torch":
            return self.reference
        return _triton_or_fallback(self, backend, device, variant, _can_self_check(device))


@functools.cache
def _triton_or_fallback(
    kernel: Kernel, backend: str, device: torch.device, variant: tuple[Hashable, ...], check_now: bool
) -> ModuleType:
    """Try Triton. The cache keeps no errors, so a fallback warns once while an error is raised on every call."""
    try:
        return _checked_triton(kernel, device, variant, check_now)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler can fail in any way
        raise_unless_auto(backend, error)
        message = f'cpl_kernels uses its slower backend="torch" for the {kernel.name} kernel: {error}'
        warnings.warn(message, stacklevel=1)
        return kernel.reference


@functools.cache
def _checked_triton(kernel: Kernel, device: torch.device, variant: tuple[Hashable, ...], check_now: bool) -> ModuleType:
    _require_runnable(device)
    triton_kernels = importlib.import_module(".triton_kernels", kernel.reference.__package__)
    if check_now:
        self_check.require_agreement(kernel.check, triton_kernels, kernel.reference, device, *variant)
    return triton_kernels


def _require_runnable(device: torch.device) -> None:
    try:
        import triton
    except ImportError:
        raise RuntimeError('backend="triton" needs the triton package: install it, or pass backend="torch"') from None
    from .triton_math import dot

    # Triton reads TRITON_INTERPRET as it defines each function: those of its library at import, and ours later.
    is_compiled = any(isinstance(function, triton.JITFunction) for function in (triton.language.sum, dot))
    if not is_compiled:
        return
    advice = 'pass backend="torch", or set TRITON_INTERPRET=1 before triton is first imported'
    try:
        runs_on = triton.runtime.driver.active.get_active_torch_device().type
    except RuntimeError as error:
        raise RuntimeError(f'backend="triton" has no driver for {device} ({error}): {advice}') from None
    if device.type != runs_on:
        raise RuntimeError(f'backend="triton" got tensors on {device}: move them to {runs_on}, {advice}')


def _can_self_check(device: torch.device) -> bool:
    """The check reads values and synchronises, so during graph capture it is left to the next ordinary call."""
    return device.type != "meta" and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
