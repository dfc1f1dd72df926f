"""A decoder's cache: each token's key and value, in every layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from cpl_kernels import pack_sequences
from cpl_kernels.decode import SlotTable, decode_attention
from cplcore.model.network import Attend, KVCache, Slots
from cplcore.prompts.tokens import Tokens
from cplcore.runtime.devices import to_device


class DecoderKVCache(KVCache):
    def __init__(self, decoder: Any, rows: int) -> None:
        super().__init__(decoder, rows)
        self.decoder, self.config = decoder, decoder.config

    def _store(self, layer: int, rows: Tensor, k: Tensor, v: Tensor) -> None:
        self.layers[layer][:, 0].index_copy_(0, rows, k)
        self.layers[layer][:, 1].index_copy_(0, rows, v)

    def prefill(self, prompts: Sequence[Tokens], rows: Sequence[Slots]) -> None:
        tree = pack_sequences(prompts, self.decoder.head.device)
        places = to_device(np.concatenate(rows), tree.tokens.device)
        among_prompts = self.decoder.tree_attend(tree)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self._store(layer, places, k.index_select(0, tree.path_rows), v.index_select(0, tree.path_rows))
            return among_prompts(layer, q, k, v)

        if len(tree.tokens):
            self.decoder(tree.tokens, tree.positions, attend, tree.path_rows[:2])  # no hidden state is wanted

    def _extending(self, listing: SlotTable) -> Attend:
        places, backend = listing.newest_slots(), self.decoder.kernels.decode

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self._store(layer, places, k, v)
            options = self.config.attention_of(layer)
            return decode_attention(q, self.layers[layer], listing, backend, **options).flatten(1)

        return attend

    def step(self, tokens: Tensor, listing: SlotTable) -> Tensor:
        return self.decoder(tokens, listing.positions, self._extending(listing))
