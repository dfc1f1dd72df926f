"""The base weights on the device. In a recipe they outlast a stage, and the next stage's model takes them over."""

import torch

from cplcore.model.adapter import Adapter
from cplcore.model.network import Network
from cplcore.runtime.devices import free_memory, has_room


class ResidentNetwork:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.network: Network | None = None
        self.ready_with: Adapter | None = None  # the adapter that `for_inference` left in the network
        self.is_merged = False

    def unload(self) -> None:
        if self.network and self.network.compiled:
            torch.compiler.reset()  # compiled graphs keep memory of their own
        self.network, self.ready_with, self.is_merged = None, None, False
        free_memory(self.device)

    def give_way(self, needed_bytes: float) -> None:
        if self.network and not has_room(self.device, needed_bytes):
            self.unload()
