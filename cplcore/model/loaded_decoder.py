"""The one decoder that a rank holds, in the state that its next use needs."""

from functools import cache, partial

import torch

from cplcore.model.adapter import Adapter
from cplcore.model.backends import KernelChoice, Use, choose_kernels
from cplcore.model.decoder import Decoder, Kernels
from cplcore.model.lora import inject_lora, merge_lora
from cplcore.model.settings import KernelSettings
from cplcore.model.source import NOTES_FILE, ModelSource
from cplcore.model.weights import Weights
from cplcore.runtime.devices import free_memory, pick_dtype
from cplcore.runtime.errors import UserError
from cplcore.runtime.ranks import Ranks


class LoadedDecoder:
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
    def unmerged(self) -> Decoder:
        """For training: with a copy of the adapter beside the base weights. `adapter` itself stays as it is."""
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
        decoder = self.unmerged()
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

    def change_source(self, source: ModelSource) -> None:
        self.unload()
        self.source, self.adapter = source, None

    def make_room(self) -> None:
        """For a metric's model."""
        if not self.keep_loaded:
            self.unload()
