"""A LoRA adapter as it is stored: PEFT's config and tensors, and our cpl.json.

`read_adapter` takes one from a folder, and `copy_adapter` from a network that is being trained.
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel, NonNegativeInt, PositiveInt
from pydantic_core import to_jsonable_python
from safetensors.torch import save
from torch import Tensor

from cplcore.model.families.gemma import as_multimodal_adapter, text_part
from cplcore.model.hub import SMALL_FILES, download_more, local_folder
from cplcore.model.lora import LoraSpec, adaptable, inject_lora, lora_modules, short_name
from cplcore.model.network import Network
from cplcore.model.saved_weights import PEFT_PREFIX, SavedWeights, is_frozen, is_lora, peft_token_rows
from cplcore.model.tensors import SAFETENSORS_METADATA, only_finite, open_tensors, save_tensors
from cplcore.prompts.chat_template import read_chat_template
from cplcore.prompts.prompt_file import Wording
from cplcore.prompts.tokens import TokenizerFiles, read_tokenizer_files, write_tokenizer_files
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import digest, file_digest, write_json
from cplcore.runtime.text import optional_json_object, read_json_object, validated
from cplcore.settings import RECORDED_PROMPTING, Direction, PromptSettings

ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PICKLED_FILE = "adapter_model.bin"
METADATA_FILE, _METADATA_VERSION = "cpl.json", 1

# What further training keeps of an adapter's config.
_INHERITED_OPTIONS = "rank_pattern", "alpha_pattern", "modules_to_save", "ensure_weight_tying", "bias"
# Keys of PEFT's config that are read here, or that do not change what an adapter computes. Any other must be unset.
_KNOWN_OPTIONS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "lora_dropout", "init_lora_weights", "trainable_token_indices"),
    *_INHERITED_OPTIONS,
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),  # the tensors' names show these
    *("task_type", "base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),  # `init_lora_weights` decides
    *("megatron_core", "qalora_group_size", "runtime_config", "fan_in_fan_out", "merge_weights", "unsloth_fixed"),
}
# Other initialisations (PiSSA, OLoRA, LoftQ, CorDA) rewrite the base weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


class AdapterMetadata(NamedTuple):
    """The contents of cpl.json, which says how an adapter was prompted. A model that we write has one too."""

    prompting: dict[str, Any]  # fields of `PromptSettings`
    base_fingerprint: str | None = None  # of the weights that an adapter was trained on
    learned_context: bool = False  # recorded only for a model that follows no instructions
    quantize: str | None = None  # "nf4", for an adapter that was trained on such weights

    @classmethod
    def read(cls, folder: Path) -> "AdapterMetadata":
        stored = optional_json_object(path := folder / METADATA_FILE)
        if stored.get("format_version", _METADATA_VERSION) != _METADATA_VERSION:
            raise UserError(f"{path}: written by a newer CPL (format {stored['format_version']})")
        prompting = {name: value for name, value in stored.items() if name in RECORDED_PROMPTING}
        metadata = cls.from_json(prompting, stored.get("base_fingerprint"), str(path))
        if (quantize := stored.get("quantize")) not in (None, "nf4"):
            raise UserError(f'{path}: quantize must be "nf4", not {quantize!r}')
        return metadata._replace(learned_context=stored.get("learned_context") is True, quantize=quantize)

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
        entries |= {"learned_context": self.learned_context or None, "quantize": self.quantize}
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
    tokenizer_files: TokenizerFiles = ()  # those that a trainer saved beside it, if it has a template or new tokens

    @cached_property
    def saved(self) -> SavedWeights:
        return SavedWeights.among(text_part(self.tensors), self.config)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, with their scale. It is the same before and after the adapter is saved."""
        file_hash = self.file_hash or hashlib.sha256(save(self.tensors, SAFETENSORS_METADATA)).hexdigest()
        more = [sorted(self.spec.exceptions.items()), self.saved.layout]
        return f"{file_hash[:16]}*{self.spec.scale}" + (f"*{digest(more)[:16]}" if any(more) else "")

    @torch.no_grad()
    def load_into(self, network: Network) -> None:
        self.saved.load_into(network)
        inject_lora(network, self.spec)
        stored = text_part(self.tensors)
        for key, weight in peft_tensors(network):
            weight.copy_(stored[key])

    def write(self, folder: Path) -> None:
        save_tensors(folder / ADAPTER_WEIGHTS_FILE, self.tensors)
        write_json(folder / ADAPTER_CONFIG_FILE, self.config)
        self.metadata.write(folder)
        write_tokenizer_files(folder, self.tokenizer_files)


def peft_tensors(network: Network) -> Iterator[tuple[str, Tensor]]:
    """Yield views of the network's LoRA weights, under PEFT's names."""
    for lora in lora_modules(network):
        for name, a, b in lora.by_part():
            yield f"{PEFT_PREFIX}{name}.lora_A.weight", a
            yield f"{PEFT_PREFIX}{name}.lora_B.weight", b


def copy_adapter(
    network: Network,
    spec: LoraSpec,
    base_name: str,
    revision: str | None,
    metadata: AdapterMetadata,
    tokenizer_files: TokenizerFiles = (),
    earlier: Adapter | None = None,
) -> Adapter:
    """Return a copy of the adapter that is in the network now, with what was frozen of the `earlier` one."""
    if not torch.tensor(spec.scale, dtype=torch.float32).isfinite():
        raise UserError(f"the adapter's scale {spec.scale:g} is not finite in float32; lower --lora-alpha")
    token_indices, token_rows = peft_token_rows(network)
    trained = chain(peft_tensors(network), token_rows.items())
    tensors = dict(only_finite((key, tensor.to("cpu", copy=True).contiguous()) for key, tensor in trained))
    adapted = [name for lora in lora_modules(network) for name in lora.slices]
    short_names = sorted(set(map(short_name, adapted)))
    in_every_layer = len(adapted) == sum(short_name(name) in short_names for name in adaptable(network))
    config: dict[str, Any] = {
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
    if token_indices:
        config["trainable_token_indices"] = token_indices
    if earlier:
        config |= {key: earlier.config[key] for key in _INHERITED_OPTIONS if earlier.config.get(key)}
        tensors |= {key: tensor for key, tensor in text_part(earlier.tensors).items() if is_frozen(key)}
    if network.config.multimodal:
        config, tensors = as_multimodal_adapter(config, tensors)
    return Adapter("the adapter in memory", spec, config, tensors, metadata, tokenizer_files=tokenizer_files)


def read_adapter(name: str, empty_network: Network) -> Adapter:
    """Read an adapter from a folder or the hub, and check that it fits the network."""
    folder = local_folder(name, [*SMALL_FILES, ADAPTER_WEIGHTS_FILE])
    config, path = _read_peft_config(folder), folder / ADAPTER_WEIGHTS_FILE
    if not (path.is_file() or Path(name).is_dir()):
        download_more(name, folder, [_PICKLED_FILE])
    if not (path.is_file() or (path := folder / _PICKLED_FILE).is_file()):
        raise UserError(f"{folder}: no {ADAPTER_WEIGHTS_FILE} or {_PICKLED_FILE}")
    # Copies, since the file may be overwritten.
    tensors = {key: view.clone(memory_format=torch.contiguous_format) for key, view in open_tensors(path).items()}
    file_hash = file_digest(path) if path.name == ADAPTER_WEIGHTS_FILE else ""
    adapter = Adapter(name, _read_spec(config, tensors), config, tensors, AdapterMetadata.read(folder), file_hash)
    _require_fit(adapter, empty_network)
    has_tokenizer = read_chat_template(folder) or adapter.saved.changes_tables
    return replace(adapter, tokenizer_files=read_tokenizer_files(folder) if has_tokenizer else ())


def brings_tokenizer(folder: Path) -> bool:
    """Tell whether the tokenizer in an adapter's folder would be taken for that of another adapter saved there."""
    has_new_tokens = optional_json_object(folder / ADAPTER_CONFIG_FILE).get("trainable_token_indices")
    return bool(read_chat_template(folder) or (has_new_tokens and read_tokenizer_files(folder)))


def _read_peft_config(folder: Path) -> dict[str, Any]:
    path = folder / ADAPTER_CONFIG_FILE
    if not path.is_file():
        hint = f"; did you mean {folder / 'adapter'}?" if (folder / "adapter").is_dir() else ""
        raise UserError(f"{folder}: no {ADAPTER_CONFIG_FILE}{hint}")
    config = read_json_object(path)
    dropout = config.get("lora_dropout") or 0
    is_supported = {key: not value for key, value in config.items() if key not in _KNOWN_OPTIONS} | {
        "peft_type": config.get("peft_type", "LORA") == "LORA",
        "init_lora_weights": config.get("init_lora_weights", True) in _PLAIN_INITIALISATIONS,
        "lora_dropout": isinstance(dropout, int | float) and 0 <= dropout < 1,
    }
    for key in is_supported:
        if not is_supported[key]:
            raise UserError(f"{path}: the PEFT option {key} = {config[key]!r} is not supported")
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if not (isinstance(rank, int) and rank > 0 and isinstance(alpha, int | float)):
        raise UserError(f"{path}: r and lora_alpha must be positive numbers")
    validated(_StructuredOptions, config, str(path))
    return config


class _StructuredOptions(BaseModel, strict=True):
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None


def _read_spec(config: dict[str, Any], tensors: dict[str, Tensor]) -> LoraSpec:
    def by_pattern(option: str, module: str, default: Any) -> Any:
        """As in PEFT, the first pattern counts that matches the end of the module's name."""
        patterns = config.get(option) or {}
        return next((patterns[key] for key in patterns if re.match(rf"(.*\.)?({key})$", module)), default)

    usual, modules = (config["r"], config["lora_alpha"]), {}
    for key in filter(is_lora, tensors):
        module = key.removeprefix(PEFT_PREFIX).partition(".lora_")[0]
        for name in text_part({module: tensors[key]}):
            modules[name] = by_pattern("rank_pattern", module, usual[0]), by_pattern("alpha_pattern", module, usual[1])
    exceptions = {name: sizes for name, sizes in modules.items() if sizes != usual}
    dropout = config.get("lora_dropout") or 0.0
    return LoraSpec(*usual, bool(config.get("use_rslora")), frozenset(modules), dropout, exceptions)


def _require_fit(adapter: Adapter, network: Network) -> None:
    inject_lora(network, adapter.spec)
    found = {key: tuple(tensor.shape) for key, tensor in text_part(adapter.tensors).items() if is_lora(key)}
    expected = {key: tuple(tensor.shape) for key, tensor in peft_tensors(network)}
    if outside := [key for key in found if "lm_head" in key or "embed_tokens" in key]:
        raise UserError(f"{adapter.name}: LoRA on the head or the embedding ({outside[0]}) is not supported")
    if not found:
        raise UserError(f"{adapter.name}: its weights file holds no tensors of LoRA")
    base_name = adapter.config.get("base_model_name_or_path") or "not named"
    mismatch = f"{adapter.name}: this adapter is for another model ({base_name})"
    for key in sorted(found.keys() | expected.keys()):
        name, stored, needed = key.removeprefix(PEFT_PREFIX), found.get(key, "absent"), expected.get(key, "absent")
        if stored != needed:
            raise UserError(f"{mismatch}: {name} is {stored} in the adapter and {needed} in the model")
    adapted = sum(bool(lora_modules(layer)) for layer in network.layers)
    if adapted < (targeted := _count_targeted_layers(network, adapter.config)):
        raise UserError(f"{mismatch}: it has {adapted} layers, and the model {targeted}")
    try:
        adapter.saved.load_into(network)
    except UserError as error:
        raise UserError(f"{adapter.name}: {error}") from None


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
