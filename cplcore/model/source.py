"""A checkpoint's files. Everything that can be wrong with them is found before any weight is read."""

from functools import cache, cached_property
from pathlib import Path

import torch

from cplcore.model.config import ModelConfig
from cplcore.model.decoder import Decoder
from cplcore.model.hub import SMALL_FILES, WEIGHT_FILES, local_folder
from cplcore.model.notes import Notes
from cplcore.model.weights import Weights, empty_decoder
from cplcore.prompts.chat import ChatTokenizer
from cplcore.runtime.errors import UserError, log, out_of_memory_advice


class ModelSource:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        self.folder = local_folder(name, SMALL_FILES, revision)
        self.config, self.notes = ModelConfig.read(self.folder), Notes.read(self.folder)
        self.tokenizer = cache(self._tokenizer)

    def _tokenizer(self, use_template: bool) -> ChatTokenizer:
        tokenizer = ChatTokenizer(self.folder, use_template)
        if use_template and not tokenizer.uses_template:
            log.info("%s has no chat template, so its prompts are plain text", self.name)
        if (highest := tokenizer.known_ids[-1]) >= self.config.vocab_size:
            raise UserError(f"{self.name}: the tokenizer has id {highest}, but the model {self.config.vocab_size} rows")
        return tokenizer

    @cached_property
    def weights(self) -> Weights:
        """Downloads them if need be, so callers check their other inputs first."""
        folder = local_folder(self.name, WEIGHT_FILES, self.revision)
        # A hub that refuses or is out of reach goes unnoticed once its cache holds the small files.
        if not Path(self.name).is_dir() and not any(folder.glob("*.safetensors")):
            raise UserError(
                f"{self.name}: the hub gave no safetensors weights. It is out of reach or refuses your token, "
                "or the model has only pickled weights, which are not read"
            )
        return Weights(folder, self.config)

    def load(self, device: torch.device, dtype: torch.dtype) -> Decoder:
        """The frozen decoder on `device`."""
        weights = self.weights
        with out_of_memory_advice(f"the weights of {self.name} in {dtype} do not fit on {device}; see --dtype"):
            model = empty_decoder(weights.config, dtype).to_empty(device=device)
        weights.load_into(model)
        return model
