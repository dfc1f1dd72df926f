"""Count the launches and memory traffic of code that runs on meta tensors, which have shapes but no contents.

Each operand of a launch counts as moved once, even if the kernel reads it again from cache.
"""

import math
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

BASE_PRODUCTS, LORA_PRODUCTS, THE_REST = "base and head products", "LoRA products", "the rest"
READ_BACK = "low-rank terms that the base products read back"
_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_ONLY_WRITE = {"copy_", "_foreach_copy_", "zero_", "fill_"}
_READ_NO_OPERAND = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_full"}
_LOOK_UP = {"embedding", "index_select", "index", "gather"}  # these read only as much as they write
_SCATTER = {"index_put_", "index_add_", "index_fill_", "scatter_add_"}  # and these write only as much as they read
# CUDA splits an operator on a list of tensors into launches of at most this many tensors and elements.
_TENSORS_PER_LAUNCH, _ELEMENTS_PER_LAUNCH = 36, 320 * 65536


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _bytes(values: Any) -> int:
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in _tensors(values))


def _bytes_moved(operator: str, arguments: Any, outputs: Any) -> int:
    if operator in _LOOK_UP:
        return _bytes(arguments[1:]) + 2 * _bytes(outputs)
    if operator in _SCATTER:
        return 2 * _bytes(arguments[1:])
    if operator in _READ_NO_OPERAND:
        return _bytes(outputs)
    return _bytes(arguments[1:] if operator in _ONLY_WRITE else arguments) + _bytes(outputs)


class Count(TorchDispatchMode):
    """The launches and the bytes moved, both by their cause, of all operators that run while this mode is on."""

    def __init__(self, base_weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.launches, self.moved = Counter[str](), Counter[str]()
        self.kept: dict[int, int] = {}  # the bytes saved for backward, by storage
        self.peak = 0  # the most bytes alive at once, of those allocated while counting
        self._weights = set(map(_storage, base_weights))
        self._live: dict[int, int] = {}

    @property
    def outside_base_products(self) -> int:
        """The bytes moved outside the base weights' matmuls, including the LoRA terms that those read back."""
        return self.moved.total() - self.moved[BASE_PRODUCTS]

    def keep(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta and _storage(tensor) not in self._weights:
            self.kept[_storage(tensor)] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def add(self, cause: str, operands: Any, moved: int, launches: int = 1) -> None:
        if any(tensor.is_cpu and tensor.ndim for tensor in _tensors(operands)):
            raise RuntimeError(f"a launch of {cause} got a tensor that was left on the host")
        self.launches[cause] += launches
        self.moved[cause] += moved

    def _note_allocations(self, inputs: Any, outputs: Any) -> None:
        known = set(map(_storage, _tensors(inputs)))
        for tensor in _tensors(outputs):
            if tensor.is_meta and (key := _storage(tensor)) not in known and key not in self._live:
                self._live[key] = tensor.untyped_storage().nbytes()
                weakref.finalize(tensor.untyped_storage(), self._live.pop, key)
                self.peak = max(self.peak, sum(self._live.values()))

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options, name = options or {}, operator.overloadpacket.__name__
        if operator.namespace == "cpl_kernels":
            with self:  # count the operator's body, in place of its fake implementation for meta tensors
                return OPDEFS[operator.name()]._init_fn(*arguments, **options)
        result = operator(*arguments, **options)
        self._note_allocations((arguments, options), result)
        if operator.is_view or name in _NO_LAUNCH or not any(t.is_meta for t in _tensors((arguments, result))):
            return result
        schema = operator._schema.arguments
        written = [value for value, parameter in zip(arguments, schema, strict=False) if parameter.is_write]
        moved = _bytes_moved(name, arguments, written or result)
        operands = () if name == "_to_copy" else arguments  # which may read from the host
        if name in ("mm", "addmm", "addmm_") and self._weights & set(map(_storage, _tensors(arguments))):
            self.moved[READ_BACK] += _bytes(written)
            self.add(BASE_PRODUCTS, operands, moved - _bytes(written))
        elif name.startswith(("_foreach", "_fused")):
            tensors, elements = len(arguments[0]), sum(tensor.numel() for tensor in arguments[0])
            launches = math.ceil(tensors / _TENSORS_PER_LAUNCH + elements / _ELEMENTS_PER_LAUNCH)
            self.add(THE_REST, operands, moved, launches)
        else:
            self.add(LORA_PRODUCTS if name in ("mm", "addmm") else THE_REST, operands, moved)
        return result


@contextmanager
def counting(base_weights: Iterable[Tensor]) -> Iterator[Count]:
    """Count a block. Triton's launches are recorded without being run, and PyTorch takes its paths for a GPU."""
    count = Count(base_weights)

    def launcher(kernel: Any, grid: Any) -> Any:
        def record(*arguments: Any, **_: Any) -> None:
            name = kernel.fn.__name__.removesuffix("_kernel")
            # This one reads its logits twice, and overwrites them.
            again = 2 * _bytes(arguments[0]) if name == "logprobs_forward_backward" else 0
            count.add(name, arguments, _bytes(arguments) + again)

        return record

    with (
        patch("triton.runtime.KernelInterface.__getitem__", launcher),
        patch("cpl_kernels._common.backends._require_runnable"),
        patch("torch.utils._foreach_utils._get_foreach_kernels_supported_devices", lambda: ["meta"]),
        patch("torch.optim.adam._device_dtype_check_for_fused"),
        torch.autograd.graph.saved_tensors_hooks(count.keep, lambda tensor: tensor),
        count,
    ):
        yield count
