"""A decoder's KV cache: prefill writes the prompts' keys and values, and each decode step adds one token's."""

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
    def __init__(self, decoder: Any, slots: int) -> None:
        super().__init__(decoder, slots)
        self.decoder = decoder

    def _store(self, layer: int, slots: Tensor, k: Tensor, v: Tensor) -> None:
        self.layers[layer][:, 0].index_copy_(0, slots, k)
        self.layers[layer][:, 1].index_copy_(0, slots, v)

    def prefill(self, prompts: Sequence[Tokens], slots: Sequence[Slots]) -> None:
        """A prefix that prompts share is computed once, and then copied into the slots of each."""
        tree = pack_sequences(prompts, self.decoder.head.device)
        all_slots = to_device(np.concatenate(slots), tree.tokens.device)
        tree_attend = self.decoder.tree_attend(tree)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self._store(layer, all_slots, k.index_select(0, tree.path_rows), v.index_select(0, tree.path_rows))
            return tree_attend(layer, q, k, v)

        if len(tree.tokens):
            self.decoder(tree.tokens, tree.positions, attend, tree.path_rows[:2])  # no hidden state is wanted

    def step(self, tokens: Tensor, table: SlotTable) -> Tensor:
        return self.decoder(tokens, table.positions, self._step_attend(table))

    def _step_attend(self, table: SlotTable) -> Attend:
        newest_slots, backend = table.newest_slots(), self.decoder.kernels.decode

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self._store(layer, newest_slots, k, v)
            options = self.decoder.config.attention_of(layer)
            return decode_attention(q, self.layers[layer], table, backend, **options).flatten(1)

        return attend
