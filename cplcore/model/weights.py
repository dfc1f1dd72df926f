"""Hugging Face safetensors checkpoints, and how their tensors map to the decoder's."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cplcore.data.text import read_json_object
from cplcore.errors import UserError
from cplcore.model.config import ModelConfig
from cplcore.model.decoder import Decoder, Projection

INDEX_FILE = "model.safetensors.index.json"
_MODEL_NAMES = {
    "embedding": "model.embed_tokens.weight",
    "untied_head": "lm_head.weight",
    "norm.weight": "model.norm.weight",
}
_NORM_NAMES = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
}


def empty_decoder(config: ModelConfig, dtype: torch.dtype = torch.float32) -> Decoder:
    """A frozen decoder whose weights have shapes but no memory yet."""
    with torch.device("meta"):
        return Decoder(config).to(dtype).requires_grad_(False)


def checkpoint_layout(model: Decoder) -> Iterator[tuple[Tensor, dict[str, int]]]:
    """Each base weight, with the names and row counts of the checkpoint tensors that are stacked in it."""
    for name, weight in model.named_parameters():
        if name in _MODEL_NAMES:
            yield weight, {_MODEL_NAMES[name]: len(weight)}
        elif ".lora." not in name:
            _, number, module_name, leaf = name.split(".")
            module = model.get_submodule(name.removesuffix(f".{leaf}"))
            parts = module.parts if isinstance(module, Projection) else {_NORM_NAMES[module_name]: len(weight)}
            yield weight, {f"model.layers.{number}.{part}.{leaf}": rows for part, rows in parts.items()}


def open_tensors(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"{path}: no such file")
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
def assign(target: Tensor, value: Tensor) -> None:
    """Copy `value` into `target`, or into this rank's share of it."""
    if _is_sharded(target):
        from torch.distributed.tensor import distribute_tensor  # slow to import, and only FSDP needs it

        sharded: Any = target
        value = distribute_tensor(value.to(target.dtype), sharded.device_mesh, sharded.placements, src_data_rank=None)
    target.copy_(value)


class Weights:
    """A checkpoint's tensors, checked against its config from the files' headers alone."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        names = {"model.safetensors"}
        if not (folder / "model.safetensors").is_file():
            if not (folder / INDEX_FILE).is_file():
                raise UserError(f"{folder}: no model.safetensors or {INDEX_FILE}; pickled weights are not read")
            names = set(read_json_object(folder / INDEX_FILE).get("weight_map", {}).values())
        files = [open_tensors(folder / name) for name in sorted(names)]
        self._file_of = {key: file for file in files for key in file.keys()}  # noqa: SIM118

        unused = {key for key in self._file_of if key != "lm_head.weight" and not key.endswith(".inv_freq")}
        for weight, parts in checkpoint_layout(empty_decoder(config)):
            for key, rows in parts.items():
                if key not in self._file_of:
                    raise UserError(f"{folder}: the checkpoint lacks {key}")
                found, expected = self._file_of[key].get_slice(key).get_shape(), [rows, *weight.shape[1:]]
                if found != expected:
                    raise UserError(f"{folder}: {key} has shape {found}, but config.json implies {expected}")
                unused.discard(key)
        if unused:
            raise UserError(f"{folder}: config.json has no place for the checkpoint's {min(unused)}")

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart by a sample of each matrix. Resharding or widening a checkpoint leaves it the same."""
        sample = hashlib.sha256()
        for key in sorted(key for key in self._file_of if key.endswith("_proj.weight")):
            row = self._file_of[key].get_slice(key)[:1]
            sample.update(row.bfloat16().float().numpy().tobytes())
        return sample.hexdigest()[:16]

    def load_into(self, model: Decoder) -> None:
        """One tensor at a time goes from the mapped file to the model's device."""
        for weight, parts in checkpoint_layout(model):
            tensors = [self._file_of[key].get_tensor(key) for key in parts]
            assign(weight, torch.cat(tensors) if len(tensors) > 1 else tensors[0])


def checkpoint_tensors(model: Decoder) -> Iterator[tuple[str, Tensor]]:
    """The base weights under their checkpoint names."""
    for weight, parts in checkpoint_layout(model):
        yield from zip(parts, whole(weight).split(list(parts.values())), strict=True)
