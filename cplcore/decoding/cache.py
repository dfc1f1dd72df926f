"""The pool of a cache's rows, one for a token, which go to any request in any order."""

import math

import numpy as np
import torch

from cplcore.model.config import NetworkConfig
from cplcore.model.network import Network, Slots

IDLE_ROW = 0  # never handed out: the queries that fill up a batch use it


def bytes_per_row(config: NetworkConfig, dtype: torch.dtype) -> int:
    return math.prod(config.cache_shape) * dtype.itemsize


class KeyValueCache:
    def __init__(self, model: Network, rows: int) -> None:
        self.states = model.new_cache(rows + 1)
        self.size = self.free = rows
        self._unused = np.arange(rows, IDLE_ROW, -1)

    def take(self, count: int) -> Slots:
        self.free -= count
        return self._unused[self.free : self.free + count][::-1].copy()

    def give_back(self, rows: Slots) -> None:
        self._unused[self.free : self.free + len(rows)] = rows[::-1]
        self.free += len(rows)
