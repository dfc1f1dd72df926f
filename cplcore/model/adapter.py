"""LoRA adapters, in PEFT's format."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from cplcore.model.families.gemma import as_multimodal_adapter, text_part
from cplcore.model.hub import SMALL_FILES, local_folder
from cplcore.model.lora import LoraSpec, adaptable, inject_lora, lora_modules, short_name
from cplcore.model.metadata import AdapterMetadata
from cplcore.model.network import Network
from cplcore.model.tensors import SAFETENSORS_METADATA, only_finite, open_tensors, save_tensors
from cplcore.prompts.chat_files import ChatFiles, put_chat_files, read_chat_files, template_in
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import file_digest, write_json
from cplcore.runtime.text import read_json_object

ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."

# Keys that are read here, or that do not change what a saved adapter computes. Any other must be unset.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "lora_dropout", "bias", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),  # the tensors' names tell
    *("task_type", "base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
# Other initialisations (PiSSA, OLoRA, LoftQ, CorDA) rewrite the base weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


def peft_tensors(model: Network) -> Iterator[tuple[str, Tensor]]:
    """Views of the LoRA weights, under PEFT's names."""
    for lora in lora_modules(model):
        for name, own_a, own_b in lora.by_part():
            yield f"{_PREFIX}{name}.lora_A.weight", own_a
            yield f"{_PREFIX}{name}.lora_B.weight", own_b


@dataclass(frozen=True, eq=False)
class Adapter:
    """Kept apart from any network, on the host, so that one network can take one adapter after another."""

    name: str
    spec: LoraSpec
    config: dict[str, Any]  # PEFT's
    tensors: dict[str, Tensor]
    metadata: AdapterMetadata
    file_hash: str = ""  # of the file that it was read from
    chat_files: ChatFiles = ()  # the tokenizer that a trainer saved beside it, if that has a chat template

    @cached_property
    def fingerprint(self) -> str:
        """The same before and after it is saved."""
        file_hash = self.file_hash or hashlib.sha256(save(self.tensors, SAFETENSORS_METADATA)).hexdigest()
        return f"{file_hash[:16]}*{self.spec.scale}"

    @torch.no_grad()
    def load_into(self, model: Network) -> None:
        inject_lora(model, self.spec)
        own = text_part(self.tensors)
        for key, tensor in peft_tensors(model):
            tensor.copy_(own[key])

    def write(self, folder: Path) -> None:
        save_tensors(folder / ADAPTER_WEIGHTS_FILE, self.tensors)
        write_json(folder / ADAPTER_CONFIG_FILE, self.config)
        self.metadata.write(folder)
        put_chat_files(folder, self.chat_files)


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / ADAPTER_CONFIG_FILE
    if not path.is_file():
        hint = f"; did you mean {folder / 'adapter'}?" if (folder / "adapter").is_dir() else ""
        raise UserError(f"{folder}: no {ADAPTER_CONFIG_FILE}{hint}")
    raw = read_json_object(path)
    refused = [key for key, value in raw.items() if value and key not in _UNDERSTOOD]
    refused += ["peft_type"] * (raw.get("peft_type", "LORA") != "LORA")
    refused += ["bias"] * (raw.get("bias", "none") != "none")
    refused += ["init_lora_weights"] * (raw.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS)
    dropout = raw.get("lora_dropout") or 0
    refused += ["lora_dropout"] * (not (isinstance(dropout, int | float) and 0 <= dropout < 1))
    if refused:
        raise UserError(f"{path}: the PEFT option {refused[0]} = {raw[refused[0]]!r} is not supported")
    rank, alpha = raw.get("r"), raw.get("lora_alpha")
    if not (isinstance(rank, int) and rank > 0 and isinstance(alpha, int | float)):
        raise UserError(f"{path}: r and lora_alpha must be positive numbers")
    return raw


def _layers_wanted(model: Network, raw: dict[str, Any]) -> int:
    """That PEFT would adapt in this model. 0 where its config may single some out, as a pattern can."""
    targets = raw.get("target_modules") or "all-linear"
    if raw.get("layers_to_transform") is not None or raw.get("exclude_modules"):
        return 0
    if isinstance(targets, str):
        return len(model.layers) if targets == "all-linear" else 0
    wanted = [name for name in adaptable(model) if f".{name}".endswith(tuple(f".{own}" for own in targets))]
    prefixes = (f"{model.layer_name(number)}." for number in range(len(model.layers)))
    return sum(any(name.startswith(prefix) for name in wanted) for prefix in prefixes)


def _require_fit(adapter: Adapter, model: Network) -> None:
    folder, raw = adapter.name, adapter.config
    inject_lora(model, adapter.spec)
    found = {key: tuple(tensor.shape) for key, tensor in text_part(adapter.tensors).items()}
    expected = {key: tuple(tensor.shape) for key, tensor in peft_tensors(model)}
    if outside := [key for key in found if "lm_head" in key or "embed_tokens" in key]:
        raise UserError(f"{folder}: LoRA on the head or the embedding ({outside[0]}) is not supported")
    if not found:
        raise UserError(f"{folder}/{ADAPTER_WEIGHTS_FILE}: holds no tensors")
    other = f"{folder}: this adapter is for another model ({raw.get('base_model_name_or_path') or 'not named'})"
    for key in sorted(found.keys() | expected.keys()):
        if found.get(key) != expected.get(key):
            name, shapes = key.removeprefix(_PREFIX), (found.get(key, "absent"), expected.get(key, "absent"))
            raise UserError(f"{other}: {name} is {shapes[0]} in the adapter and {shapes[1]} in the model")
    layers, wanted = sum(bool(lora_modules(layer)) for layer in model.layers), _layers_wanted(model, raw)
    if layers < wanted:
        raise UserError(f"{other}: it has {layers} layers, and the model {wanted}")


def read_adapter(name: str, empty_network: Network) -> Adapter:
    """Read an adapter from a folder or the hub, and check that it fits the network."""
    folder = local_folder(name, [*SMALL_FILES, ADAPTER_WEIGHTS_FILE])
    raw = _read_config(folder)
    if not (folder / ADAPTER_WEIGHTS_FILE).is_file():
        raise UserError(f"{folder}: no {ADAPTER_WEIGHTS_FILE}; pickled weights (adapter_model.bin) are not read")
    file = open_tensors(folder / ADAPTER_WEIGHTS_FILE)
    # Copies, since the file is mapped, and may be overwritten.
    tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    targets = frozenset(key.removeprefix(_PREFIX).partition(".lora_")[0] for key in text_part(tensors))
    spec = LoraSpec(raw["r"], raw["lora_alpha"], bool(raw.get("use_rslora")), targets, raw.get("lora_dropout") or 0.0)
    chat_files = read_chat_files(folder) if template_in(folder) else ()
    adapter = Adapter(
        name, spec, raw, tensors, AdapterMetadata.read(folder), file_digest(folder / ADAPTER_WEIGHTS_FILE), chat_files
    )
    _require_fit(adapter, empty_network)
    return adapter


def copy_adapter(
    model: Network,
    spec: LoraSpec,
    base_name: str,
    revision: str | None,
    metadata: AdapterMetadata,
    chat_files: ChatFiles = (),
) -> Adapter:
    """The one that `model` has now."""
    if not torch.tensor(spec.scale, dtype=torch.float32).isfinite():
        raise UserError(f"the adapter's scale {spec.scale:g} is not finite in float32; lower --lora-alpha")
    tensors = dict(only_finite((key, tensor.to("cpu", copy=True)) for key, tensor in peft_tensors(model)))
    adapted = [name for lora in lora_modules(model) for name in lora.rows]
    short_names = sorted(set(map(short_name, adapted)))
    in_every_layer = len(adapted) == sum(short_name(name) in short_names for name in adaptable(model))
    config = {
        "peft_type": "LORA",
        "task_type": model.config.peft_task,
        "base_model_name_or_path": base_name,
        "revision": revision,
        "r": spec.rank,
        "lora_alpha": int(spec.alpha) if spec.alpha == int(spec.alpha) else spec.alpha,
        "use_rslora": spec.rank_stabilised,
        "lora_dropout": spec.dropout,
        "bias": "none",
        "target_modules": short_names if in_every_layer else adapted,
        "inference_mode": True,
    }
    if model.config.multimodal:
        config, tensors = as_multimodal_adapter(config, tensors)
    return Adapter("the adapter in memory", spec, config, tensors, metadata, chat_files=chat_files)
