"""Hugging Face safetensors checkpoints, and how their tensors map to a network's."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cplcore.model.decoder import EMBEDDING, HEAD
from cplcore.model.multimodal import text_part
from cplcore.model.network import Network, empty_network
from cplcore.runtime.errors import UserError
from cplcore.runtime.text import optional_json_object, refuse_lfs_pointers

INDEX_FILE = "model.safetensors.index.json"
_COMPARED_ROWS, _SAMPLED_ROWS = 4096, 16


def open_tensors(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    refuse_lfs_pointers([path])
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise UserError(f"{path}: not a whole safetensors file: {error}") from None


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def whole(tensor: Tensor) -> Tensor:
    """The full tensor. For one that FSDP shards, every rank must ask."""
    return tensor.detach().full_tensor() if _is_sharded(tensor) else tensor.detach()  # type: ignore[attr-defined]


@torch.no_grad()
def _assign(target: Tensor, value: Tensor) -> None:
    """Copy `value` into `target`, or into this rank's share of it."""
    if _is_sharded(target):
        from torch.distributed.tensor import distribute_tensor  # slow to import, and only FSDP needs it

        sharded: Any = target
        value = distribute_tensor(value.to(target.dtype), sharded.device_mesh, sharded.placements, src_data_rank=None)
    target.copy_(value)


class Weights:
    """A checkpoint's tensors, checked against its config from the files' headers.

    `config` is the one to build the network from: as in transformers 5, a head of its own overrules a tie.
    """

    def __init__(self, folder: Path, config: Any) -> None:
        self.folder = folder
        self._places = text_part({key: (file, key) for file in self._open_files() for key in file.keys()})  # noqa: SIM118
        self.config = self._as_stored(config)

        unused = {key for key in self._places if not self._may_go_unused(key)}
        for weight, parts in empty_network(self.config).checkpoint_layout():
            for key, rows in parts.items():
                if key not in self._places:
                    raise UserError(f"{folder}: the checkpoint lacks {key}")
                found, expected = self._shape(key), [rows, *weight.shape[1:]]
                if found != expected:
                    raise UserError(f"{folder}: {key} has shape {found}, but config.json implies {expected}")
                unused.discard(key)
        if unused:
            raise UserError(f"{folder}: config.json has no place for the checkpoint's {min(unused)}")

    def _file_names(self, single: str, index: str) -> list[str]:
        if (self.folder / single).is_file():
            return [single]
        return sorted(set(optional_json_object(self.folder / index).get("weight_map", {}).values()))

    def _open_files(self) -> list[Any]:
        if not (names := self._file_names("model.safetensors", INDEX_FILE)):
            raise UserError(f"{self.folder}: no model.safetensors or {INDEX_FILE}; pickled weights are not read")
        return [open_tensors(self.folder / name) for name in names]

    def _as_stored(self, config: Any) -> Any:
        is_untied = config.tie_word_embeddings and self._differ(EMBEDDING, HEAD)
        return replace(config, tie_word_embeddings=False) if is_untied else config

    def _may_go_unused(self, key: str) -> bool:
        return key == HEAD or key.endswith(".inv_freq")

    def _is_projection(self, key: str) -> bool:
        return key.endswith("_proj.weight")

    def _shape(self, key: str) -> list[int]:
        return self._slice(key).get_shape()

    def _slice(self, key: str) -> Any:
        file, stored_key = self._places[key]
        return file.get_slice(stored_key)

    def _tensor(self, key: str) -> Tensor:
        file, stored_key = self._places[key]
        return file.get_tensor(stored_key)

    def _differ(self, *keys: str) -> bool:
        if not self._places.keys() >= set(keys):
            return False
        embedding, head = map(self._tensor, keys)
        blocks = zip(embedding.split(_COMPARED_ROWS), head.split(_COMPARED_ROWS), strict=True)
        return embedding.shape != head.shape or not all(a.float().equal(b.float()) for a, b in blocks)

    @cached_property
    def identity(self) -> str:
        """Tells checkpoints apart by every vector in use, and rows from all over each matrix.

        Resharding or widening a checkpoint leaves it the same.
        """
        sample = hashlib.sha256()
        for key in sorted(key for _, parts in empty_network(self.config).checkpoint_layout() for key in parts):
            tensor, (length, *width) = self._slice(key), self._shape(key)
            rows = [(length - 1) * number // (_SAMPLED_ROWS - 1) for number in range(_SAMPLED_ROWS)]
            values = torch.cat([tensor[row : row + 1] for row in rows]) if width else tensor[:]
            sample.update(f"{key}:{length}".encode() + values.float().numpy().tobytes())
        return sample.hexdigest()[:16]

    @cached_property
    def fingerprint(self) -> str:
        """Coarser than `identity`: a row of each projection. Adapters and runs on disk hold it, so it is fixed."""
        sample = hashlib.sha256()
        for key in sorted(filter(self._is_projection, self._places)):
            row = self._slice(key)[:1]
            sample.update(row.bfloat16().float().numpy().tobytes())
        return sample.hexdigest()[:16]

    def load_into(self, model: Network) -> None:
        """One tensor at a time goes from the mapped file to the model's device."""
        for weight, parts in model.checkpoint_layout():
            tensors = [self._tensor(key) for key in parts]
            _assign(weight, torch.cat(tensors) if len(tensors) > 1 else tensors[0])


def checkpoint_tensors(model: Network) -> Iterator[tuple[str, Tensor]]:
    """The base weights under their checkpoint names."""
    for weight, parts in model.checkpoint_layout():
        yield from zip(parts, whole(weight).split(list(parts.values())), strict=True)
