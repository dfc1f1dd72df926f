"""Count the launches and memory of code that runs on meta tensors, which have shapes but no contents.

Each operand of a launch counts as moved once, so what a kernel reads again from cache does not.
"""

import math
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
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
# CUDA splits an operator on a list of tensors into launches of at most this many, of at most this many numbers.
_TENSORS_A_LAUNCH, _NUMBERS_A_LAUNCH = 36, 320 * 65536


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _bytes(values: Any) -> int:
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in _tensors(values))


class Count(TorchDispatchMode):
    def __init__(self, base_weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.launches, self.moved = Counter[str](), Counter[str]()
        self.kept: dict[int, int] = {}  # for backward, by storage
        self.peak = 0  # of what was allocated while counting
        self._weights = set(map(_storage, base_weights))
        self._live: dict[int, int] = {}

    @property
    def outside_base_products(self) -> int:
        """Bytes. The low-rank terms that those products read back count."""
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
            with self:  # the operator's own code, where a meta tensor would get its stand-in
                return OPDEFS[operator.name()]._init_fn(*arguments, **options)
        result = operator(*arguments, **options)
        self._note_allocations((arguments, options), result)
        if operator.is_view or name in _NO_LAUNCH or not any(t.is_meta for t in _tensors((arguments, result))):
            return result
        changed = [a for a, own in zip(arguments, operator._schema.arguments, strict=False) if own.is_write]
        read = () if name in _READ_NO_OPERAND else arguments[1:] if name in _ONLY_WRITE else arguments
        moved, operands = _bytes(read) + _bytes(changed or result), () if name == "_to_copy" else arguments
        if name in _LOOK_UP | _SCATTER:
            moved = _bytes(arguments[1:]) + (2 * _bytes(result) if name in _LOOK_UP else _bytes(arguments[1:]))
        if name in ("mm", "addmm", "addmm_") and self._weights & set(map(_storage, _tensors(arguments))):
            self.moved[READ_BACK] += (low_rank := _bytes(changed))
            self.add(BASE_PRODUCTS, operands, moved - low_rank)
        elif name.startswith(("_foreach", "_fused")):
            own = arguments[0]
            parts = len(own) / _TENSORS_A_LAUNCH + sum(tensor.numel() for tensor in own) / _NUMBERS_A_LAUNCH
            self.add(THE_REST, operands, moved, math.ceil(parts))
        else:
            self.add(LORA_PRODUCTS if name in ("mm", "addmm") else THE_REST, operands, moved)
        return result


@contextmanager
def counting(base_weights: Iterable[Tensor]) -> Iterator[Count]:
    """Triton's launches are recorded in place of being run, and PyTorch takes the paths that it takes on a GPU."""
    count = Count(base_weights)

    def launcher(kernel: Any, grid: Any) -> Any:
        def record(*arguments: Any, **_: Any) -> None:
            name = kernel.fn.__name__.removesuffix("_kernel")
            # This one reads its logits twice, and overwrites them.
            again = 2 * _bytes(arguments[0]) if name == "logprobs_forward_backward" else 0
            count.add(name, arguments, _bytes(arguments) + again)

        return record

    with ExitStack() as stack:
        stack.enter_context(patch("triton.runtime.KernelInterface.__getitem__", launcher))
        stack.enter_context(patch("cpl_kernels._common.backends._require_runnable"))
        stack.enter_context(
            patch("torch.utils._foreach_utils._get_foreach_kernels_supported_devices", lambda: ["meta"])
        )
        stack.enter_context(patch("torch.optim.adam._device_dtype_check_for_fused"))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(count.keep, lambda tensor: tensor))
        yield stack.enter_context(count)
