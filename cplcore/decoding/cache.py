"""The key-value cache: a pool of rows, one for a token, which go to any request in any order."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpl_kernels.layers import Backend, Listing, Tree, decode_attention
from cplcore.model.config import ModelConfig
from cplcore.model.decoder import Attend, among_ancestors
from cplcore.runtime.devices import to_device

Rows = NDArray[np.int64]
IDLE_ROW = 0  # never handed out: the queries that fill up a batch use it


def bytes_per_row(config: ModelConfig, dtype: torch.dtype) -> int:
    return 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * dtype.itemsize


class KeyValueCache:
    def __init__(self, config: ModelConfig, rows: int, like: Tensor) -> None:
        # Not cleared, because only rows that were written are read.
        shape = config.num_hidden_layers, rows + 1, 2, config.num_key_value_heads, config.head_dim
        self.config, self.layers = config, like.new_empty(shape).unbind()
        self.size = self.free = rows
        self._unused = np.arange(rows, IDLE_ROW, -1)

    def take(self, count: int) -> Rows:
        self.free -= count
        return self._unused[self.free : self.free + count][::-1].copy()

    def give_back(self, rows: Rows) -> None:
        self._unused[self.free : self.free + len(rows)] = rows[::-1]
        self.free += len(rows)

    def _store(self, layer: int, rows: Tensor, k: Tensor, v: Tensor) -> None:
        self.layers[layer][:, 0].index_copy_(0, rows, k)
        self.layers[layer][:, 1].index_copy_(0, rows, v)

    def filling(self, prompts: Tree, rows: Sequence[Rows], backend: Backend) -> Attend:
        """The attention of a pass over packed prompts, which leaves each prompt's keys and values in its rows."""
        places, among_prompts = (
            to_device(np.concatenate(rows), prompts.tokens.device),
            among_ancestors(prompts, self.config, backend),
        )

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self._store(layer, places, k.index_select(0, prompts.path_rows), v.index_select(0, prompts.path_rows))
            return among_prompts(layer, q, k, v)

        return attend

    def extending(self, listing: Listing, backend: Backend) -> Attend:
        """The attention of a step that adds one token to each lane."""
        places = listing.newest_rows()

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self._store(layer, places, k, v)
            return decode_attention(q, self.layers[layer], listing, backend, **self.config.attention_of(layer)).flatten(
                1
            )

        return attend
