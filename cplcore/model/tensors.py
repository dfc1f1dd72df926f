"""Moving tensors in and out of files, and in and out of weights that FSDP may have sharded."""

import pickle
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from cplcore.runtime.errors import UserError
from cplcore.runtime.text import refuse_lfs_pointers

SHARD_BYTES = 4 * 2**30
SAFETENSORS_METADATA = {"format": "pt"}


def open_tensors(path: Path) -> dict[str, Tensor]:
    """Return views of a mapped safetensors or pickled file, not copies."""
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    refuse_lfs_pointers([path])
    if path.suffix == ".bin":
        return _open_pickled(path)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path}: not a whole safetensors file: {error}") from None


def _open_pickled(path: Path) -> dict[str, Tensor]:
    """`weights_only` runs none of the file's code."""
    try:
        stored = dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, ValueError, TypeError, LookupError):
        raise UserError(f"{path}: it is unreadable or cut off, or holds something other than named tensors") from None
    if not all(isinstance(name, str) and isinstance(value, Tensor) for name, value in stored.items()):
        raise UserError(f"{path}: it holds something other than named tensors")
    return {name: tensor.detach() for name, tensor in stored.items()}


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    path.touch()
    default_mode = path.stat().st_mode
    try:
        save_file(tensors, path, SAFETENSORS_METADATA)
    except SafetensorError as error:
        raise UserError(f"cannot write {path}: {error}") from None
    path.chmod(default_mode)  # safetensors ignores the umask, and would leave the file readable by its owner alone


def only_finite(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Pass named tensors on, and refuse one that holds a NaN or an infinity."""
    for name, tensor in tensors:
        if not tensor.isfinite().all():
            raise UserError(f"{name} is not all finite, so the weights are not saved; if they were trained, lower --lr")
        yield name, tensor


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def full_tensor(tensor: Tensor) -> Tensor:
    """Return the whole tensor. If FSDP shards it, every rank must call this."""
    return tensor.detach().full_tensor() if _is_sharded(tensor) else tensor.detach()  # type: ignore[attr-defined]


@torch.no_grad()
def copy_into(target: Tensor, value: Tensor) -> None:
    """Copy `value` into `target`, or into this rank's shard of it."""
    if _is_sharded(target):
        from torch.distributed.tensor import distribute_tensor  # slow to import, and only FSDP needs it

        sharded: Any = target
        value = distribute_tensor(value.to(target.dtype), sharded.device_mesh, sharded.placements, src_data_rank=None)
    target.copy_(value)
