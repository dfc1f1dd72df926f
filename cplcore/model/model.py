"""A model that is loaded once, and then trained, decoded and evaluated, with one adapter after another."""

import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from cplcore.corpus.languages import require_two_languages
from cplcore.model.adapter import WEIGHTS_FILE, Adapter, read_adapter
from cplcore.model.backends import KernelChoice, Use, choose_kernels, start_interpreter
from cplcore.model.config import ModelConfig
from cplcore.model.decoder import Decoder, Kernels
from cplcore.model.lora import inject_lora, merge_lora
from cplcore.model.settings import KernelSettings, ModelSettings
from cplcore.model.source import NOTES_FILE, ModelSource
from cplcore.model.weights import Weights
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.settings import PromptSettings
from cplcore.prompts.wording import Prompter
from cplcore.runtime.devices import free_memory, pick_dtype
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import digest
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.settings import StrPath


class Residence:
    """The one decoder that a rank holds, in the state that its next use needs."""

    def __init__(self, source: ModelSource, settings: KernelSettings, ranks: Ranks, keep_loaded: bool) -> None:
        self.source, self.settings, self.ranks, self.keep_loaded = source, settings, ranks, keep_loaded
        self.dtype = pick_dtype(settings.dtype, ranks.device)
        self.adapter: Adapter | None = None
        self.kernels = Kernels.all_on(settings.backend)
        self._choose_kernels = cache(partial(choose_kernels, settings.backend, ranks=ranks))
        self._decoder: Decoder | None = None
        self._ready_with: Adapter | None = None  # the adapter that `for_inference` left in the decoder
        self._is_merged = False

    @property
    def weights(self) -> Weights:
        weights, adapter = self.source.weights, self.adapter
        if adapter and adapter.notes.base_fingerprint not in (None, weights.fingerprint):
            raise UserError(
                f"{adapter.name}: this adapter is for another model: {self.source.name} has the same shape but other "
                f"weights. If that is meant, remove base_fingerprint from the adapter's {NOTES_FILE}"
            )
        return weights

    def check_kernels(self, trains_base: bool = False, label_smoothing: float = 0.0) -> KernelChoice:
        """Every rank must call this before its work: one that gets none never loads the decoder."""
        use = Use(self.source.config, self.dtype, bool(self.settings.compile), trains_base, label_smoothing)
        choice = self._choose_kernels(use)
        self.kernels = choice.kernels
        return choice

    @torch.inference_mode(False)  # weights that were made under a caller's could never be trained
    def for_training(self) -> Decoder:
        """With a copy of the adapter beside the base weights. `adapter` itself stays as it is."""
        weights, self._ready_with = self.weights, None
        decoder = self._decoder = self._decoder or self.source.load(self.ranks.device, self.dtype)
        decoder.kernels, decoder.compiled = self.kernels, bool(self.settings.compile)
        inject_lora(decoder, None)
        if self._is_merged:
            # Subtracting would not bring back the same bits, and a second copy would double the memory.
            weights.load_into(decoder)
            self._is_merged = False
        if self.adapter:
            self.adapter.load_into(decoder)
        return decoder

    def for_inference(self) -> Decoder:
        """In float32 the adapter is merged, which is faster, until another is wanted or training begins."""
        if self._decoder and self.adapter and self.adapter is self._ready_with:
            return self._decoder
        decoder = self.for_training()
        if self.adapter and self.dtype == torch.float32:
            self._is_merged = True
            merge_lora(decoder)
        self._ready_with = self.adapter
        return decoder

    def unload(self) -> None:
        self._decoder, self._is_merged = None, False
        if self.settings.compile:
            torch.compiler.reset()  # compiled graphs keep memory of their own
        free_memory(self.ranks.device)

    def make_room(self) -> None:
        """For a metric's model."""
        if not self.keep_loaded:
            self.unload()


class Model:
    """A checkpoint, from a folder or the hub, and its adapter. The weights are read when they are first needed.

    `options` are the commands' options for the model and its prompts, such as `dtype` and `src_lang`. Without
    `keep_loaded`, the weights make room whenever a metric is about to score. Its attributes are not public.
    """

    def __init__(
        self,
        model: StrPath,
        adapter: StrPath | None = None,
        *,
        ranks: Ranks | None = None,
        keep_loaded: bool = True,
        **options: Any,
    ) -> None:
        self.settings = settings = ModelSettings.checked(options | {"model": os.fspath(model)})
        self.ranks = ranks = ranks or Ranks(settings.device)
        if settings.device not in ("auto", ranks.device.type):
            raise UserError(
                f"the ranks are on {ranks.device.type}, not {settings.device}; give the device to join_ranks"
            )
        start_interpreter(settings.backend, ranks.device)
        self.residence = Residence(ModelSource(settings.model, settings.revision), settings, ranks, keep_loaded)
        self.use_adapter(adapter)

    def use_adapter(self, adapter: StrPath | Adapter | None) -> None:
        """Change to the adapter in a folder or on the hub, or go without one. The base model stays loaded."""
        if isinstance(adapter, str | os.PathLike):
            adapter = read_adapter(os.fspath(adapter), self.source.config) if adapter else None
        recorded = self.source.notes.prompting | (adapter.notes.prompting if adapter else {})
        prompting = self.settings.part(PromptSettings).with_defaults(recorded)
        if self.settings.languages:  # one may be the user's and the other the adapter's
            require_two_languages(prompting.src_lang, prompting.tgt_lang)
        self.tokenizer: ChatTokenizer = self.source.tokenizer(prompting.chat_template)
        self.residence.adapter, self.recorded_prompting, self.prompting = adapter, recorded, prompting
        self.prompter = Prompter(prompting, self.tokenizer)

    def save(self, folder: StrPath) -> None:
        """Write the adapter in PEFT's format, to a new folder or over one of ours. Every rank must call this."""
        path = Path(folder).resolve()
        if not (adapter := self.adapter):
            raise UserError("this model has no adapter to save")
        is_ours = all((path / name).is_file() for name in (NOTES_FILE, WEIGHTS_FILE))
        if self.ranks.on_main(lambda: path.exists() and not is_ours and any(path.iterdir())):
            raise UserError(f"{folder} is neither empty nor an adapter of ours; choose another folder")
        with self.ranks.atomic_folder(path, keep_others=True) as partial:
            self.ranks.on_main(lambda: adapter.write(partial))

    @property
    def source(self) -> ModelSource:
        return self.residence.source

    @property
    def adapter(self) -> Adapter | None:
        return self.residence.adapter

    @property
    def described(self) -> dict[str, Any]:
        """For run.json."""
        return {"model": self.source.name, "adapter": self.adapter and self.adapter.name, **dict(self.prompting)}

    @property
    def fingerprints(self) -> dict[str, str | None]:
        """What format 1 knew a model by."""
        return {
            "model": self.residence.weights.fingerprint,
            "adapter": self.adapter.fingerprint if self.adapter else None,
        }

    @property
    def identity(self) -> str:
        """A hash of all that decides the model's outputs, but for their rounding."""
        weights = self.residence.weights
        # Without defaults, so that a field which a later release adds leaves stored runs their identity.
        config = TypeAdapter(ModelConfig).dump_python(weights.config, exclude_defaults=True)
        return digest([self.fingerprints, weights.identity, config, self.tokenizer.identity])

    @property
    def journal_key(self) -> str:
        return digest([self.identity, str(self.residence.dtype)])
