"""A LoRA adapter as it is stored: PEFT's config and tensors, and our cpl.json.

`read_adapter` takes one from a folder, and `copy_adapter` from a network that is being trained.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic_core import to_jsonable_python
from safetensors.torch import save
from torch import Tensor

from cplcore.model.families.gemma import as_multimodal_adapter, text_part
from cplcore.model.hub import SMALL_FILES, local_folder
from cplcore.model.lora import LoraSpec, adaptable, inject_lora, lora_modules, short_name
from cplcore.model.network import Network
from cplcore.model.tensors import SAFETENSORS_METADATA, only_finite, open_tensors, save_tensors
from cplcore.prompts.chat import ChatFiles, put_chat_files, read_chat_files
from cplcore.prompts.chat_template import read_chat_template
from cplcore.prompts.prompt_file import Wording
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import file_digest, write_json
from cplcore.runtime.text import optional_json_object, read_json_object, validated
from cplcore.settings import RECORDED_PROMPTING, Direction, PromptSettings

ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
METADATA_FILE, _METADATA_VERSION = "cpl.json", 1
_PEFT_PREFIX = "base_model.model."

# Keys of PEFT's config that are read here, or that do not change what an adapter computes. Any other must be unset.
_KNOWN_OPTIONS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "lora_dropout", "bias", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),  # the tensors' names show these
    *("task_type", "base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
# Other initialisations (PiSSA, OLoRA, LoftQ, CorDA) rewrite the base weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


class AdapterMetadata(NamedTuple):
    """The contents of cpl.json, which says how an adapter was prompted. A model that we write has one too."""

    prompting: dict[str, Any]  # fields of `PromptSettings`
    base_fingerprint: str | None = None  # of the weights that an adapter was trained on
    learned_context: bool = False  # recorded only for a model that follows no instructions

    @classmethod
    def read(cls, folder: Path) -> "AdapterMetadata":
        stored = optional_json_object(path := folder / METADATA_FILE)
        if stored.get("format_version", _METADATA_VERSION) != _METADATA_VERSION:
            raise UserError(f"{path}: written by a newer CPL (format {stored['format_version']})")
        prompting = {name: value for name, value in stored.items() if name in RECORDED_PROMPTING}
        metadata = cls.from_json(prompting, stored.get("base_fingerprint"), str(path))
        return metadata._replace(learned_context=stored.get("learned_context") is True)

    @classmethod
    def from_json(
        cls, prompting: dict[str, Any], base_fingerprint: str | None, where: str = METADATA_FILE
    ) -> "AdapterMetadata":
        if wording := prompting.get("prompt_file"):  # never a path: a model must not name files for us to read
            prompting = prompting | {"prompt_file": validated(Wording, wording, f"{where}: prompt_file")}
        known = {name: value for name, value in prompting.items() if value is not None}
        return cls(validated(PromptSettings, known, where).given(PromptSettings), base_fingerprint)

    @property
    def direction(self) -> Direction:
        return Direction(*map(self.prompting.get, Direction._fields))

    def write(self, folder: Path) -> None:
        entries = {"format_version": _METADATA_VERSION, **self.prompting, "base_fingerprint": self.base_fingerprint}
        entries["learned_context"] = self.learned_context or None
        known = {key: value for key, value in entries.items() if value is not None}
        write_json(folder / METADATA_FILE, to_jsonable_python(known))


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter on the host, apart from any network, so that one network can take one adapter after another."""

    name: str
    spec: LoraSpec
    config: dict[str, Any]  # PEFT's
    tensors: dict[str, Tensor]
    metadata: AdapterMetadata
    file_hash: str = ""  # of the weights file, if it was read from one
    chat_files: ChatFiles = ()  # the tokenizer that a trainer saved beside it, if that has a chat template

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, with their scale. It is the same before and after the adapter is saved."""
        file_hash = self.file_hash or hashlib.sha256(save(self.tensors, SAFETENSORS_METADATA)).hexdigest()
        return f"{file_hash[:16]}*{self.spec.scale}"

    @torch.no_grad()
    def load_into(self, network: Network) -> None:
        inject_lora(network, self.spec)
        stored = text_part(self.tensors)
        for key, weight in peft_tensors(network):
            weight.copy_(stored[key])

    def write(self, folder: Path) -> None:
        save_tensors(folder / ADAPTER_WEIGHTS_FILE, self.tensors)
        write_json(folder / ADAPTER_CONFIG_FILE, self.config)
        self.metadata.write(folder)
        put_chat_files(folder, self.chat_files)


def peft_tensors(network: Network) -> Iterator[tuple[str, Tensor]]:
    """Yield views of the network's LoRA weights, under PEFT's names."""
    for lora in lora_modules(network):
        for name, a, b in lora.by_part():
            yield f"{_PEFT_PREFIX}{name}.lora_A.weight", a
            yield f"{_PEFT_PREFIX}{name}.lora_B.weight", b


def copy_adapter(
    network: Network,
    spec: LoraSpec,
    base_name: str,
    revision: str | None,
    metadata: AdapterMetadata,
    chat_files: ChatFiles = (),
) -> Adapter:
    """Return a copy of the adapter that is in the network now."""
    if not torch.tensor(spec.scale, dtype=torch.float32).isfinite():
        raise UserError(f"the adapter's scale {spec.scale:g} is not finite in float32; lower --lora-alpha")
    tensors = dict(only_finite((key, tensor.to("cpu", copy=True)) for key, tensor in peft_tensors(network)))
    adapted = [name for lora in lora_modules(network) for name in lora.slices]
    short_names = sorted(set(map(short_name, adapted)))
    in_every_layer = len(adapted) == sum(short_name(name) in short_names for name in adaptable(network))
    config = {
        "peft_type": "LORA",
        "task_type": network.config.peft_task,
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
    if network.config.multimodal:
        config, tensors = as_multimodal_adapter(config, tensors)
    return Adapter("the adapter in memory", spec, config, tensors, metadata, chat_files=chat_files)


def read_adapter(name: str, empty_network: Network) -> Adapter:
    """Read an adapter from a folder or the hub, and check that it fits the network."""
    folder = local_folder(name, [*SMALL_FILES, ADAPTER_WEIGHTS_FILE])
    config, path = _read_peft_config(folder), folder / ADAPTER_WEIGHTS_FILE
    if not path.is_file():
        raise UserError(f"{folder}: no {ADAPTER_WEIGHTS_FILE}; pickled weights (adapter_model.bin) are not read")
    tensors = {key: view.clone() for key, view in open_tensors(path).items()}  # the file may be overwritten
    targets = frozenset(key.removeprefix(_PEFT_PREFIX).partition(".lora_")[0] for key in text_part(tensors))
    dropout = config.get("lora_dropout") or 0.0
    spec = LoraSpec(config["r"], config["lora_alpha"], bool(config.get("use_rslora")), targets, dropout)
    chat_files = read_chat_files(folder) if read_chat_template(folder) else ()
    adapter = Adapter(name, spec, config, tensors, AdapterMetadata.read(folder), file_digest(path), chat_files)
    _require_fit(adapter, empty_network)
    return adapter


def _read_peft_config(folder: Path) -> dict[str, Any]:
    path = folder / ADAPTER_CONFIG_FILE
    if not path.is_file():
        hint = f"; did you mean {folder / 'adapter'}?" if (folder / "adapter").is_dir() else ""
        raise UserError(f"{folder}: no {ADAPTER_CONFIG_FILE}{hint}")
    config = read_json_object(path)
    dropout = config.get("lora_dropout") or 0
    is_supported = {key: not value for key, value in config.items() if key not in _KNOWN_OPTIONS} | {
        "peft_type": config.get("peft_type", "LORA") == "LORA",
        "bias": config.get("bias", "none") == "none",
        "init_lora_weights": config.get("init_lora_weights", True) in _PLAIN_INITIALISATIONS,
        "lora_dropout": isinstance(dropout, int | float) and 0 <= dropout < 1,
    }
    for key in is_supported:
        if not is_supported[key]:
            raise UserError(f"{path}: the PEFT option {key} = {config[key]!r} is not supported")
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if not (isinstance(rank, int) and rank > 0 and isinstance(alpha, int | float)):
        raise UserError(f"{path}: r and lora_alpha must be positive numbers")
    return config


def _require_fit(adapter: Adapter, network: Network) -> None:
    inject_lora(network, adapter.spec)
    found = {key: tuple(tensor.shape) for key, tensor in text_part(adapter.tensors).items()}
    expected = {key: tuple(tensor.shape) for key, tensor in peft_tensors(network)}
    if outside := [key for key in found if "lm_head" in key or "embed_tokens" in key]:
        raise UserError(f"{adapter.name}: LoRA on the head or the embedding ({outside[0]}) is not supported")
    if not found:
        raise UserError(f"{adapter.name}/{ADAPTER_WEIGHTS_FILE}: holds no tensors")
    base_name = adapter.config.get("base_model_name_or_path") or "not named"
    mismatch = f"{adapter.name}: this adapter is for another model ({base_name})"
    for key in sorted(found.keys() | expected.keys()):
        name, stored, needed = key.removeprefix(_PEFT_PREFIX), found.get(key, "absent"), expected.get(key, "absent")
        if stored != needed:
            raise UserError(f"{mismatch}: {name} is {stored} in the adapter and {needed} in the model")
    adapted = sum(bool(lora_modules(layer)) for layer in network.layers)
    if adapted < (targeted := _count_targeted_layers(network, adapter.config)):
        raise UserError(f"{mismatch}: it has {adapted} layers, and the model {targeted}")


def _count_targeted_layers(network: Network, config: dict[str, Any]) -> int:
    """Count the layers that PEFT would adapt. Return 0 if the config may single some out, as a pattern can."""
    targets = config.get("target_modules") or "all-linear"
    if config.get("layers_to_transform") is not None or config.get("exclude_modules"):
        return 0
    if isinstance(targets, str):
        return len(network.layers) if targets == "all-linear" else 0
    suffixes = tuple(f".{target}" for target in targets)
    modules = [name for name in adaptable(network) if f".{name}".endswith(suffixes)]
    prefixes = (f"{network.layer_name(index)}." for index in range(len(network.layers)))
    return sum(any(name.startswith(prefix) for name in modules) for prefix in prefixes)
