"""The decode step on the device. It reads and writes fixed buffers alone, so that a graph can replay it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cpl_kernels.decode import SlotTable
from cplcore.decoding.cache import IDLE_ROW, KeyValueCache
from cplcore.decoding.outputs import Lanes
from cplcore.decoding.sampler import UNIFORMS_PER_TOKEN, Sampler
from cplcore.model.network import Network
from cplcore.runtime.devices import to_device

_IDLE_QUERY = 0, 0, 0, 0, 1, 0  # a lane of its own, whose list is the first


class Batch:
    def __init__(
        self, model: Network, sampler: Sampler, cache: KeyValueCache, largest: int, most_lanes: int, burst: int
    ) -> None:
        self.model, self.sampler, self.cache, self.most_lanes, self.burst = model, sampler, cache, most_lanes, burst
        self.device = device = model.head.device
        self.listed_rows = torch.zeros(burst + cache.size, dtype=torch.int64, device=device)
        # Each query's token, then its entries in a `SlotTable`, of which the position is the last.
        self.queries = self.listed_rows.new_zeros(len(_IDLE_QUERY), largest)
        self.uniforms = self.listed_rows.new_zeros(largest, UNIFORMS_PER_TOKEN, dtype=torch.float64)
        self.chosen = self.listed_rows.new_zeros(largest)

    def load(self, requests: Sequence[Lanes], size: int) -> Tensor:
        """Fill the buffers for a burst's first step. Returns all its steps' uniform numbers [burst, lanes, 2]."""
        lists, queries, start = [np.full(self.burst, IDLE_ROW)], [], self.burst
        for lanes in requests:
            shared, count = len(lanes.shared_rows), len(lanes.inputs)
            queries += [(token, start, shared, n, count, shared + lanes.steps) for n, token in enumerate(lanes.inputs)]
            lists.append(lanes.listed_rows())
            start += len(lists[-1])
        self.listed_rows[:start] = to_device(np.concatenate(lists), self.device)
        self.queries[:, :size] = to_device(queries + [_IDLE_QUERY] * (size - len(queries)), self.device).T
        return to_device(np.concatenate([lanes.next_uniforms() for lanes in requests], 1), self.device, torch.float64)

    def _hidden(self, size: int) -> Tensor:
        tokens, *entries = self.queries[:, :size]
        return self.cache.states.step(tokens, SlotTable._make([self.listed_rows, *entries, self.most_lanes]))

    def step(self, size: int) -> None:
        """Choose the next token of the first `size` queries."""
        self.chosen[:size] = self.sampler(self._hidden(size), self.uniforms[:size], self.model.kernels.sampler)

    def outcome(self, used: int) -> Tensor:
        """What the host will want to know of this step, for each query."""
        return self.chosen[:used].clone()

    def advance(self) -> None:
        """Make the chosen tokens the next inputs."""
        torch.clamp(self.chosen, min=0, out=self.queries[0])
        self.queries[-1] += 1
