"""The one network that a rank holds, in the state that its next use needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch

from cpl_kernels._common.backends import Kernels
from cplcore.model.adapter import Adapter
from cplcore.model.backends import KernelChoice, Workload, choose_kernels
from cplcore.model.lora import inject_lora, merge_lora
from cplcore.model.network import Network
from cplcore.model.resident import ResidentNetwork
from cplcore.model.settings import KernelSettings
from cplcore.model.source import NOTES_FILE, ModelSource
from cplcore.model.weights import Weights
from cplcore.runtime.devices import free_memory, pick_dtype
from cplcore.runtime.errors import UserError
from cplcore.runtime.keeping import giving_way, reused
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.stopwatch import stopwatch


class LoadedNetwork:
    def __init__(self, source: ModelSource, settings: KernelSettings, ranks: Ranks, keep_loaded: bool) -> None:
        self.source, self.settings, self.ranks, self.keep_loaded = source, settings, ranks, keep_loaded
        if settings.compile and not source.config.can_compile:
            raise UserError(f"--compile is only for decoder-only models, and {source.name} is none")
        self.dtype = pick_dtype(settings.dtype, ranks.device)
        self.adapter: Adapter | None = None
        self._in_training: Network | None = None
        self.kernels = Kernels.all_on(settings.backend)
        self._choose_kernels = cache(partial(choose_kernels, settings.backend, ranks=ranks))
        self._resident = self._take_resident()

    def _take_resident(self) -> ResidentNetwork:
        make = partial(ResidentNetwork, self.ranks.device)
        if self.keep_loaded:
            return make()
        key = self.source.version, self.dtype, self.ranks.device
        resident = reused("network", key, make, free=ResidentNetwork.unload)
        giving_way[resident] = None
        return resident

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
        """Every rank must call this before its work: one that gets none never loads the network."""
        use = Workload(self.source.config, self.dtype, bool(self.settings.compile), trains_base, label_smoothing)
        with stopwatch.loading():
            choice = self._choose_kernels(use)
        self.kernels = choice.kernels
        return choice

    @torch.inference_mode(False)  # weights that were made under a caller's could never be trained
    def unmerged(self) -> Network:
        """For training: with a copy of the adapter beside the base weights. `adapter` itself stays as it is."""
        weights, resident = self.weights, self._resident
        resident.ready_with = None
        with stopwatch.loading():
            network = resident.network = resident.network or self.source.load(self.ranks.device, self.dtype)
            network.kernels, network.compiled = self.kernels, bool(self.settings.compile)
            inject_lora(network, None)
            if resident.is_merged:
                # Subtracting would not bring back the same bits, and a second copy would double the memory.
                weights.load_into(network)
                resident.is_merged = False
            if self.adapter:
                self.adapter.load_into(network)
        return network

    def for_inference(self) -> Network:
        """In float32 the adapter is merged, which is faster, until another is wanted or training begins."""
        if self._in_training:
            return self._in_training
        resident = self._resident
        if resident.network and self.adapter and self.adapter is resident.ready_with:
            return resident.network
        network = self.unmerged()
        if self.adapter and self.dtype == torch.float32:
            resident.is_merged = True
            with stopwatch.loading():
                merge_lora(network)
        resident.ready_with = self.adapter
        return network

    @contextmanager
    def as_it_is_trained(self, network: Network) -> Iterator[None]:
        """Inference takes a trainer's network, and neither merges nor replaces its adapter."""
        self._in_training = network
        try:
            yield
        finally:
            self._in_training = None
            free_memory(network.head.device)  # or the steps would pin the cache's block, which FSDP's streams need

    def unload(self) -> None:
        self._resident.unload()

    def change_source(self, source: ModelSource) -> None:
        self.unload()
        self.source, self.adapter = source, None
        self._resident = self._take_resident()
