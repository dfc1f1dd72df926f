"""A Hugging Face checkpoint: its config, its tokenizer, and its weights on disk and on the device.

Whatever can be wrong with the files is found before any weight is loaded.
"""

import gc
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cpl_kernels import nf4
from cplcore.model.adapter import AdapterMetadata
from cplcore.model.config import DecoderConfig, NetworkConfig
from cplcore.model.decoder import EMBEDDING, HEAD, Decoder
from cplcore.model.families.gemma import text_part
from cplcore.model.hub import download_more
from cplcore.model.lora import inject_lora, projections
from cplcore.model.network import Network
from cplcore.model.tensors import copy_into, open_tensors
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.prompter import Prompter, prompter_for
from cplcore.prompts.tokens import TOKENIZER_FILES, ModelTokenizer, TokenizerFiles
from cplcore.runtime.devices import has_room
from cplcore.runtime.errors import UserError, out_of_memory_advice
from cplcore.runtime.files import cache_folder, digest, file_digest, file_stamp, write_json
from cplcore.runtime.progress import stopwatch
from cplcore.runtime.text import optional_json_object
from cplcore.settings import PromptSettings

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
PICKLED_FILE = "pytorch_model.bin"
_CONFIG_FILES = "config.json", "generation_config.json", *TOKENIZER_FILES
_CACHED_HASH_BYTES = 2**28  # a smaller checkpoint is hashed in a moment
_COMPARED_ROWS, _SAMPLED_ROWS, _HASHED_VALUES = 4096, 16, 2**20


def shard_names(folder: Path, weights_file: str) -> list[str]:
    """Return the files that the index of `weights_file` names, if there is one."""
    weight_map = optional_json_object(path := folder / f"{weights_file}.index.json").get("weight_map", {})
    if not (isinstance(weight_map, dict) and all(isinstance(name, str) for name in weight_map.values())):
        raise UserError(f"{path}: weight_map must give a file's name for each tensor")
    return sorted(set(weight_map.values()))


def stored_files(folder: Path, weights_file: str) -> list[Path]:
    """Return the path of `weights_file` if it exists, or else the paths of its shards."""
    names = [weights_file] if (folder / weights_file).is_file() else shard_names(folder, weights_file)
    return [folder / name for name in names]


class Checkpoint:
    """A decoder-only model's checkpoint. `seq2seq.checkpoint` overrides how each part is read."""

    config_class: Any = DecoderConfig
    network_class: type[Network] = Decoder

    def __init__(self, name: str, revision: str | None, folder: Path) -> None:
        self.name, self.revision, self.folder = name, revision, folder
        self._config_hashes = self._hash_config_files()
        self.config, self.metadata = self.config_class.read(folder), AdapterMetadata.read(folder)
        self._tokenizers: dict[tuple[bool, TokenizerFiles, bool], ModelTokenizer] = {}
        self.network: Network | None = None  # the weights on the device
        # `stored_config` fills these: each weights file's stamp, and views of the mapped tensors.
        self._stamps: dict[Path, tuple[int, ...]] = {}
        self._tensors: dict[str, Tensor] = {}

    # ---- The config and the tokenizer ----

    def _hash_config_files(self) -> set[tuple[str, str]]:
        return {(name, file_digest(self.folder / name)) for name in _CONFIG_FILES if (self.folder / name).is_file()}

    def require_config_unchanged(self) -> None:
        """Check, before more is read from the folder, that it still has the config and tokenizer that were read."""
        if changed := self._config_hashes ^ self._hash_config_files():
            raise UserError(f"{self.folder / min(changed)[0]} has changed since the model was opened; open it again")

    def _read_tokenizer(self, use_template: bool, files: TokenizerFiles, has_new_tokens: bool) -> ModelTokenizer:
        return ChatTokenizer(self.folder, use_template, files, has_new_tokens)

    def tokenizer(self, use_template: bool, files: TokenizerFiles = (), has_new_tokens: bool = False) -> ModelTokenizer:
        """Return the tokenizer, with the `files` of an adapter that brings a template or tokens. Each is read once."""
        key = use_template, files, has_new_tokens
        if key not in self._tokenizers:
            self._tokenizers[key] = self._read_tokenizer(*key)
        return self._tokenizers[key]

    def prompter(self, settings: PromptSettings, tokenizer: Any) -> Prompter:
        return prompter_for(settings, tokenizer)

    def empty_network(self, quantized: bool = False) -> Network:
        """Return a network of the config's shape, with no memory. No weights file is opened."""
        return self.network_class.empty(self.config, quantized=quantized)

    # ---- The weights on disk ----

    @cached_property
    def stored_config(self) -> Any:
        """The config to build the network from: as in transformers 5, a separate head overrules a tie.

        The first use downloads the weights if need be, maps their files, and checks every tensor's shape.
        """
        self.require_config_unchanged()
        with stopwatch.loading():
            paths = self._weight_files()
            self._stamps = {path: file_stamp(path) for path in filter(Path.is_file, paths)}
            self._tensors = text_part({key: view for path in paths for key, view in open_tensors(path).items()})
            config = self._config_as_stored()
            self._require_tensors_fit(config)
        return config

    def _download(self, weights_file: str) -> bool:
        """Fetch the file or its shards, and tell if they arrived. With a cached config, a refusal raises no error."""
        download_more(self.name, self.folder, [weights_file, *shard_names(self.folder, weights_file)])
        return any(map(Path.is_file, stored_files(self.folder, weights_file)))

    def _weight_files(self) -> list[Path]:
        """Return the safetensors files, or else the pickled ones. A hub model's are downloaded first."""
        if not (Path(self.name).is_dir() or self._download(WEIGHTS_FILE) or self._download(PICKLED_FILE)):
            raise UserError(f"{self.name}: the hub gave no weights. It is out of reach, or refuses your token")
        paths = stored_files(self.folder, WEIGHTS_FILE)
        if not any(map(Path.is_file, paths)):
            paths = stored_files(self.folder, PICKLED_FILE) or paths
        if not paths:
            raise UserError(f"{self.folder}: no {WEIGHTS_FILE} or {PICKLED_FILE}, and no index of either's shards")
        return paths

    def _config_as_stored(self) -> Any:
        is_untied = self.config.tie_word_embeddings and self._differ(EMBEDDING, HEAD)
        return replace(self.config, tie_word_embeddings=False) if is_untied else self.config

    def _may_go_unused(self, key: str) -> bool:
        return key == HEAD or key.endswith(".inv_freq")

    def _require_tensors_fit(self, config: NetworkConfig) -> None:
        unused = {key for key in self._tensors if not self._may_go_unused(key)}
        for weight, parts in self.network_class.empty(config).checkpoint_layout():
            for key, rows in parts.items():
                if key not in self._tensors:
                    raise UserError(f"{self.folder}: the checkpoint lacks {key}")
                found, expected = list(self._tensors[key].shape), [rows, *weight.shape[1:]]
                if found != expected:
                    raise UserError(f"{self.folder}: {key} has shape {found}, but config.json implies {expected}")
                unused.discard(key)
        if unused:
            raise UserError(f"{self.folder}: config.json has no place for the checkpoint's {min(unused)}")

    def _require_weights_unchanged(self) -> None:
        """Refuse a file that was overwritten in place: it is mapped. A replaced or deleted file keeps its mapping."""
        for path, old_stamp in self._stamps.items():
            stamp = file_stamp(path) if path.is_file() else old_stamp
            if stamp != old_stamp and stamp[:2] == old_stamp[:2]:  # the same device and inode
                raise UserError(f"{path} has changed since the model was opened; open it again")

    def _tensor(self, key: str) -> Tensor:
        self._require_weights_unchanged()
        return self._tensors[key]

    def _differ(self, *keys: str) -> bool:
        """Tell whether both of two tensors are stored, with different values."""
        if not self._tensors.keys() >= set(keys):
            return False
        first, second = map(self._tensor, keys)
        blocks = zip(first.split(_COMPARED_ROWS), second.split(_COMPARED_ROWS), strict=True)
        return first.shape != second.shape or not all(a.float().equal(b.float()) for a, b in blocks)

    # ---- Three hashes of the weights. Users' files hold each of them, so none may change ----

    @cached_property
    def _used_keys(self) -> list[str]:
        layout = self.network_class.empty(self.stored_config).checkpoint_layout()
        return sorted(key for _, parts in layout for key in parts)

    def _hash_tensor(self, key: str) -> str:
        hasher = hashlib.sha256()
        for block in self._tensor(key).flatten().split(_HASHED_VALUES):
            narrow = block.bfloat16()  # where that holds the same values, which halves the work
            values = narrow if block.dtype == narrow.dtype or narrow.float().equal(block.float()) else block.float()
            hasher.update(values.contiguous().view(torch.uint8).numpy().data)
        return hasher.hexdigest()

    @cached_property
    def full_hash(self) -> str:
        """A hash of every value in use. Resharding or widening a checkpoint leaves it the same.

        A large checkpoint's hash is cached on disk, for as long as its files stay as they are.
        """
        keys, stamps = self._used_keys, list(self._stamps.values())
        cache_file = cache_folder("weights") / digest([stamps, keys])
        with suppress(OSError, ValueError):
            return json.loads(cache_file.read_text())
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            full_hash = digest(dict(zip(keys, threads.map(self._hash_tensor, keys), strict=True)))
        self._require_weights_unchanged()
        if sum(stamp[2] for stamp in stamps) >= _CACHED_HASH_BYTES:
            with suppress(UserError):  # a cache that cannot be written only costs time
                write_json(cache_file, full_hash)
        return full_hash

    @cached_property
    def sampled_hash(self) -> str:
        """A hash of a few rows from all over each matrix."""
        hasher = hashlib.sha256()
        for key in self._used_keys:
            tensor = self._tensor(key)
            rows = [(len(tensor) - 1) * number // (_SAMPLED_ROWS - 1) for number in range(_SAMPLED_ROWS)]
            values = tensor[rows] if tensor.ndim > 1 else tensor
            hasher.update(f"{key}:{len(tensor)}".encode() + values.float().numpy().tobytes())
        return hasher.hexdigest()[:16]

    def _is_projection(self, key: str) -> bool:
        return key.endswith("_proj.weight")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the first row of each projection, by which an adapter knows its base model."""
        hasher = hashlib.sha256()
        for key in filter(self._is_projection, self._used_keys):
            hasher.update(self._tensor(key)[:1].bfloat16().float().numpy().tobytes())
        return hasher.hexdigest()[:16]

    # ---- The weights on the device ----

    def load_into(self, network: Network) -> None:
        """Copy one weight at a time from the mapped files to a network that was built from `stored_config`."""
        nf4_scales = {projection.weight: projection.scales for projection, _ in projections(network)}
        for weight, parts in network.checkpoint_layout():
            tensors = [self._tensor(key) for key in parts]
            value = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
            if (scales := nf4_scales.get(weight)) is not None:
                value, new_scales = nf4.quantize(value.to(weight.device))
                scales.copy_(new_scales)
            copy_into(weight, value)
        self._require_weights_unchanged()
        network.is_merged = False

    def new_network(self, device: torch.device, dtype: torch.dtype, quantized: bool = False) -> Network:
        """Return a frozen network with these weights. The checkpoint does not keep it."""
        network = self.network_class.empty(self.stored_config, dtype, quantized)
        options = "--dtype and --quantize" if self.config.can_quantize and not quantized else "--dtype"
        with out_of_memory_advice(f"the weights of {self.name} in {dtype} do not fit on {device}; see {options}"):
            network.to_empty(device=device)
            self.load_into(network)
        return network

    def base_network(self, device: torch.device, dtype: torch.dtype, quantized: bool) -> Network:
        """Return the one network that the checkpoint keeps on the device, with no adapter."""
        self.unload_unless(device, dtype, quantized)
        if self.network and self.network.config != self.stored_config:  # an adapter has resized or untied its tables
            self.unload()
        self.network = self.network or self.new_network(device, dtype, quantized)
        inject_lora(self.network, None)
        self.network.token_rows.clear()
        self.network.inference_adapter = None
        if self.network.is_merged:
            # Subtracting the adapter would not bring back the same bits, and a second copy would double the memory.
            self.load_into(self.network)
        return self.network

    def unload(self) -> None:
        """Free the network's memory, and that of dropped networks, such as an earlier full fine-tune's shards."""
        if self.network and self.network.compiled:
            torch.compiler.reset()  # compiled graphs keep memory of their own
        self.network = None
        gc.collect()
        torch.cuda.empty_cache()  # does nothing unless CUDA is in use

    def unload_unless(self, device: torch.device, dtype: torch.dtype, quantized: bool) -> None:
        held = self.network and (self.network.head.device, self.network.head.dtype, self.network.is_quantized)
        if held not in (None, (device, dtype, quantized)):
            self.unload()

    def evict_unless_fits(self, needed_bytes: float) -> None:
        if self.network and not has_room(self.network.head.device, needed_bytes):
            self.unload()
