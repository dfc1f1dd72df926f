"""An encoder-decoder's checkpoint. Unlike a decoder's, it may be pickled, and may hold tied tensors by any name."""

import pickle
import zipfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from cplcore.model.checkpoint import WEIGHTS_FILE, Checkpoint, stored_files
from cplcore.model.decoder import HEAD
from cplcore.prompts.chat import ChatFiles
from cplcore.runtime.errors import UserError
from cplcore.runtime.text import refuse_lfs_pointers
from cplcore.seq2seq.config import EncoderDecoderConfig
from cplcore.seq2seq.network import HEAD_BIAS, EncoderDecoder, embedding_names
from cplcore.seq2seq.prompts import Seq2SeqPrompter, Seq2SeqTokenizer
from cplcore.settings import PromptSettings

PICKLED_FILE = "pytorch_model.bin"
# Sinusoidal tables, which we compute, and a bias that the first T5 models hold and never use.
_UNUSED_SUFFIXES = (
    ".embed_positions.weight",
    ".embed_positions.weights",
    ".EncDecAttention.relative_attention_bias.weight",
)


def _open_pickled(path: Path) -> dict[str, Tensor]:
    """Open a pytorch_model.bin, the only form of NLLB, M2M-100 and mT5. `weights_only` runs none of its code."""
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    refuse_lfs_pointers([path])
    try:
        stored = dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, TypeError, LookupError):
        raise UserError(f"{path}: it is cut off, or holds something other than named tensors") from None
    if not all(isinstance(name, str) and isinstance(value, Tensor) for name, value in stored.items()):
        raise UserError(f"{path}: it holds something other than named tensors")
    return {name: tensor.detach() for name, tensor in stored.items()}


class Seq2SeqCheckpoint(Checkpoint):
    config_class = EncoderDecoderConfig
    network_class = EncoderDecoder

    @cached_property
    def _only_tokenizer(self) -> Seq2SeqTokenizer:
        return Seq2SeqTokenizer(self.folder, self.config)

    def _read_tokenizer(self, use_template: bool, adapter_files: ChatFiles) -> Seq2SeqTokenizer:
        return self._only_tokenizer

    def prompter(self, settings: PromptSettings, tokenizer: Seq2SeqTokenizer) -> Seq2SeqPrompter:
        return Seq2SeqPrompter(settings, tokenizer)

    def _download_weights(self) -> None:
        if not (self._download(WEIGHTS_FILE) or self._download(PICKLED_FILE)):
            raise UserError(f"{self.name}: the hub gave no weights. It is out of reach, or refuses your token")

    def _weight_files(self) -> list[Path]:
        paths = stored_files(self.folder, WEIGHTS_FILE)
        if not any(map(Path.is_file, paths)):
            paths = stored_files(self.folder, PICKLED_FILE)
        if not paths:
            raise UserError(f"{self.folder}: no {WEIGHTS_FILE} or {PICKLED_FILE}, and no index of either's shards")
        return paths

    def _open_file(self, path: Path) -> dict[str, Tensor]:
        return super()._open_file(path) if path.suffix == ".safetensors" else _open_pickled(path)

    def _config_as_stored(self) -> EncoderDecoderConfig:
        config = self.config
        # Of tensors that are tied, a file may hold any one.
        names = embedding_names(config)
        self._tied_names = [names["decoder"]] if config.own_source_embedding else list(names.values())
        if config.tie_word_embeddings:
            self._tied_names.append(HEAD)
        if stored := next((name for name in self._tied_names if name in self._tensors), None):
            self._tensors[self._tied_names[0]] = self._tensors[stored]
        for name in self._tied_names[1:]:
            if name != HEAD and self._differ(self._tied_names[0], name):
                raise UserError(f"{self.folder}: {name} differs from {stored}, but config.json says that they are one")
        return replace(
            config,
            tie_word_embeddings=config.tie_word_embeddings and not self._differ(self._tied_names[0], HEAD),
            has_head_bias=HEAD_BIAS in self._tensors and bool(self._tensor(HEAD_BIAS).any()),
        )

    def _may_go_unused(self, key: str) -> bool:
        return key in (*self._tied_names, HEAD_BIAS) or key.endswith(_UNUSED_SUFFIXES)

    def _is_projection(self, key: str) -> bool:
        return key.endswith((".fc2.weight", ".wo.weight", ".out_proj.weight", ".o.weight"))
