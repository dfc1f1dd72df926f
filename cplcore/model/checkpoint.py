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

from cplcore.model.adapter import AdapterMetadata
from cplcore.model.config import DecoderConfig, NetworkConfig
from cplcore.model.decoder import EMBEDDING, HEAD, Decoder
from cplcore.model.families.gemma import text_part
from cplcore.model.hub import download_more
from cplcore.model.lora import inject_lora
from cplcore.model.network import Network
from cplcore.model.tensors import copy_into, open_tensors
from cplcore.prompts.chat import CHAT_FILES, ChatFiles, ChatTokenizer
from cplcore.prompts.prompter import Prompter, prompter_for
from cplcore.prompts.tokens import ModelTokenizer
from cplcore.runtime.devices import has_room
from cplcore.runtime.errors import UserError, out_of_memory_advice
from cplcore.runtime.files import cache_folder, digest, file_digest, file_stamp, write_json
from cplcore.runtime.progress import stopwatch
from cplcore.runtime.text import optional_json_object
from cplcore.settings import PromptSettings

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_CONFIG_FILES = "config.json", "generation_config.json", *CHAT_FILES, "spiece.model", "sentencepiece.bpe.model"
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
        self._tokenizers: dict[tuple[bool, ChatFiles], ModelTokenizer] = {}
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

    def _read_tokenizer(self, use_template: bool, adapter_files: ChatFiles) -> ModelTokenizer:
        return ChatTokenizer(self.folder, use_template, adapter_files)

    def tokenizer(self, use_template: bool, adapter_files: ChatFiles = ()) -> ModelTokenizer:
        """Return the tokenizer, with the files of an adapter that brings a chat template. Each is read once."""
        key = use_template, adapter_files
        if key not in self._tokenizers:
            self._tokenizers[key] = self._read_tokenizer(*key)
        if (highest := self._tokenizers[key].known_ids[-1]) >= self.config.vocab_size:
            raise UserError(f"{self.name}: the tokenizer has id {highest}, but the model {self.config.vocab_size} rows")
        return self._tokenizers[key]

    def prompter(self, settings: PromptSettings, tokenizer: Any) -> Prompter:
        return prompter_for(settings, tokenizer)

    def empty_network(self) -> Network:
        """Return a network of the config's shape, with no memory. No weights file is opened."""
        return self.network_class.empty(self.config)

    # ---- The weights on disk ----

    @cached_property
    def stored_config(self) -> Any:
        """The config to build the network from: as in transformers 5, a separate head overrules a tie.

        The first use downloads the weights if need be, maps their files, and checks every tensor's shape.
        """
        self.require_config_unchanged()
        with stopwatch.loading():
            if not Path(self.name).is_dir():
                self._download_weights()
            paths = self._weight_files()
            self._stamps = {path: file_stamp(path) for path in filter(Path.is_file, paths)}
            self._tensors = text_part({key: view for path in paths for key, view in self._open_file(path).items()})
            config = self._config_as_stored()
            self._require_tensors_fit(config)
        return config

    def _download(self, weights_file: str) -> bool:
        """Fetch the file or its shards, and tell if they arrived. With a cached config, a refusal raises no error."""
        download_more(self.name, self.folder, [weights_file, *shard_names(self.folder, weights_file)])
        return any(map(Path.is_file, stored_files(self.folder, weights_file)))

    def _download_weights(self) -> None:
        if not self._download(WEIGHTS_FILE):
            raise UserError(
                f"{self.name}: the hub gave no safetensors weights. It is out of reach or refuses your token, "
                "or the model has only pickled weights, which are not read"
            )

    def _weight_files(self) -> list[Path]:
        if not (paths := stored_files(self.folder, WEIGHTS_FILE)):
            raise UserError(f"{self.folder}: no {WEIGHTS_FILE} or {INDEX_FILE}; pickled weights are not read")
        return paths

    def _open_file(self, path: Path) -> dict[str, Tensor]:
        return open_tensors(path)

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
        """Copy one tensor at a time from the mapped files to a network that was built from `stored_config`."""
        for weight, parts in network.checkpoint_layout():
            tensors = [self._tensor(key) for key in parts]
            copy_into(weight, torch.cat(tensors) if len(tensors) > 1 else tensors[0])
        self._require_weights_unchanged()
        network.is_merged = False

    def new_network(self, device: torch.device, dtype: torch.dtype) -> Network:
        """Return a frozen network with these weights. The checkpoint does not keep it."""
        network = self.network_class.empty(self.stored_config, dtype)
        with out_of_memory_advice(f"the weights of {self.name} in {dtype} do not fit on {device}; see --dtype"):
            network.to_empty(device=device)
        self.load_into(network)
        return network

    def base_network(self, device: torch.device, dtype: torch.dtype) -> Network:
        """Return the one network that the checkpoint keeps on the device, with no adapter."""
        self.unload_unless_on(device, dtype)
        self.network = self.network or self.new_network(device, dtype)
        inject_lora(self.network, None)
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

    def unload_unless_on(self, device: torch.device, dtype: torch.dtype) -> None:
        if self.network and (self.network.head.device, self.network.head.dtype) != (device, dtype):
            self.unload()

    def evict_unless_fits(self, needed_bytes: float) -> None:
        if self.network and not has_room(self.network.head.device, needed_bytes):
            self.unload()
