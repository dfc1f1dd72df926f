"""Hugging Face safetensors checkpoints, and how their tensors map to the decoder's."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cplcore.model.config import ModelConfig
from cplcore.model.decoder import Decoder, Projection
from cplcore.model.multimodal import text_part
from cplcore.runtime.errors import UserError
from cplcore.runtime.text import read_json_object, refuse_lfs_pointers

INDEX_FILE = "model.safetensors.index.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_MODEL_NAMES = {"embedding": _EMBEDDING, "untied_head": _HEAD, "norm.weight": "model.norm.weight"}
_COMPARED_ROWS, _SAMPLED_ROWS = 4096, 16


def _norm_names(config: ModelConfig) -> dict[str, str]:
    q, k = ("query_layernorm", "key_layernorm") if config.rope_style == "norm_last" else ("q_norm", "k_norm")
    return {
        "attention_norm": "input_layernorm",
        "q_norm": f"self_attn.{q}",
        "k_norm": f"self_attn.{k}",
        "out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm" if config.output_norms else "post_attention_layernorm",
        "down_norm": "post_feedforward_layernorm",
    }


def empty_decoder(config: ModelConfig, dtype: torch.dtype = torch.float32) -> Decoder:
    """A frozen decoder whose weights have shapes but no memory yet."""
    with torch.device("meta"):
        return Decoder(config).to(dtype).requires_grad_(False)


def checkpoint_layout(model: Decoder) -> Iterator[tuple[Tensor, dict[str, int]]]:
    """Each base weight, with the names and row counts of the checkpoint tensors that are stacked in it."""
    norm_names = _norm_names(model.config)
    for name, weight in model.named_parameters():
        if name in _MODEL_NAMES:
            yield weight, {_MODEL_NAMES[name]: len(weight)}
        elif ".lora." not in name:
            _, number, module_name, leaf = name.split(".")
            module = model.get_submodule(name.removesuffix(f".{leaf}"))
            parts = module.parts if isinstance(module, Projection) else {norm_names[module_name]: len(weight)}
            yield weight, {f"model.layers.{number}.{part}.{leaf}": rows for part, rows in parts.items()}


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

    `config` is the one to build the decoder from: as in transformers 5, a head of its own overrules a tie.
    """

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        names = {"model.safetensors"}
        if not (folder / "model.safetensors").is_file():
            if not (folder / INDEX_FILE).is_file():
                raise UserError(f"{folder}: no model.safetensors or {INDEX_FILE}; pickled weights are not read")
            names = set(read_json_object(folder / INDEX_FILE).get("weight_map", {}).values())
        files = [open_tensors(folder / name) for name in sorted(names)]
        self._places = text_part({key: (file, key) for file in files for key in file.keys()})  # noqa: SIM118
        if config.tie_word_embeddings and self._has_own_head():
            config = replace(config, tie_word_embeddings=False)
        self.folder, self.config = folder, config

        unused = {key for key in self._places if key != _HEAD and not key.endswith(".inv_freq")}
        for weight, parts in checkpoint_layout(empty_decoder(config)):
            for key, rows in parts.items():
                if key not in self._places:
                    raise UserError(f"{folder}: the checkpoint lacks {key}")
                found, expected = self._slice(key).get_shape(), [rows, *weight.shape[1:]]
                if found != expected:
                    raise UserError(f"{folder}: {key} has shape {found}, but config.json implies {expected}")
                unused.discard(key)
        if unused:
            raise UserError(f"{folder}: config.json has no place for the checkpoint's {min(unused)}")

    def _slice(self, key: str) -> Any:
        file, stored_key = self._places[key]
        return file.get_slice(stored_key)

    def _tensor(self, key: str) -> Tensor:
        file, stored_key = self._places[key]
        return file.get_tensor(stored_key)

    def _has_own_head(self) -> bool:
        if not {_EMBEDDING, _HEAD} <= self._places.keys():
            return False
        embedding, head = (self._tensor(key) for key in (_EMBEDDING, _HEAD))
        blocks = zip(embedding.split(_COMPARED_ROWS), head.split(_COMPARED_ROWS), strict=True)
        return embedding.shape != head.shape or not all(a.float().equal(b.float()) for a, b in blocks)

    @cached_property
    def identity(self) -> str:
        """Tells checkpoints apart by every vector in use, and rows from all over each matrix.

        Resharding or widening a checkpoint leaves it the same.
        """
        sample = hashlib.sha256()
        for key in sorted(key for _, parts in checkpoint_layout(empty_decoder(self.config)) for key in parts):
            tensor = self._slice(key)
            length, *width = tensor.get_shape()
            rows = [(length - 1) * number // (_SAMPLED_ROWS - 1) for number in range(_SAMPLED_ROWS)]
            values = torch.cat([tensor[row : row + 1] for row in rows]) if width else tensor[:]
            sample.update(f"{key}:{length}".encode() + values.float().numpy().tobytes())
        return sample.hexdigest()[:16]

    @cached_property
    def fingerprint(self) -> str:
        """Coarser than `identity`: a row of each projection. Adapters and runs on disk hold it, so it is fixed."""
        sample = hashlib.sha256()
        for key in sorted(key for key in self._places if key.endswith("_proj.weight")):
            row = self._slice(key)[:1]
            sample.update(row.bfloat16().float().numpy().tobytes())
        return sample.hexdigest()[:16]

    def load_into(self, model: Decoder) -> None:
        """One tensor at a time goes from the mapped file to the model's device."""
        for weight, parts in checkpoint_layout(model):
            tensors = [self._tensor(key) for key in parts]
            _assign(weight, torch.cat(tensors) if len(tensors) > 1 else tensors[0])


def checkpoint_tensors(model: Decoder) -> Iterator[tuple[str, Tensor]]:
    """The base weights under their checkpoint names."""
    for weight, parts in checkpoint_layout(model):
        yield from zip(parts, whole(weight).split(list(parts.values())), strict=True)
