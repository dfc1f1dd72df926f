"""An encoder-decoder's cache. A source's rows hold what each decoder layer reads of it, and serve all its lanes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cpl_kernels.decode import SlotTable
from cplcore.model.network import KVCache, Slots
from cplcore.prompts.tokens import Tokens
from cplcore.runtime.devices import to_device
from cplcore.seq2seq.batch import Fed, fed_sources
from cplcore.seq2seq.sight import Lines, Sight
from cplcore.seq2seq.stacks import TwoStacks
from cplcore.seq2seq.tokenizer import two_sides


class TwoSidedCache(KVCache):
    """A prompt's rows are as its tokens: one that only stands for the source's length, the source, and the start."""

    def __init__(self, model: TwoStacks, rows: int) -> None:
        super().__init__(model, rows)
        self.model, self.like = model, self.layers[0]
        self._source_lengths = np.zeros(rows, np.int64)  # by a prompt's first row

    def _decode(
        self, tokens: Tensor, positions: Slots, places: Slots, own: Sight, readers: Lines, read: Lines
    ) -> Tensor:
        device = self.like.device
        fed = Fed(tokens, to_device(positions, device), own, Sight.of(readers, read, self.like, positions))
        return self.model.decode_cached(fed, self.layers, to_device(places, device))

    def prefill(self, prompts: Sequence[Tokens], rows: Sequence[Slots]) -> None:
        model, device, (sources, starts) = self.model, self.like.device, zip(*map(two_sides, prompts), strict=True)
        fed, source_lines = fed_sources(sources, self.like)
        self._source_lengths[[own[0] for own in rows]] = source_lines.lengths
        by_side = [np.split(own[1:], [len(source)]) for own, source in zip(rows, sources, strict=True)]
        source_rows, start_rows = map(np.concatenate, zip(*by_side, strict=True))
        encoded, places = model.encode(fed), to_device(source_rows, device)
        for layer, cache in zip(model.decoder_layers, self.layers, strict=True):
            states = layer.cross.of_source(encoded, model.kernels)
            cache[:, : states.shape[1]].index_copy_(0, places, states)
        if len(begun := np.flatnonzero(list(map(len, starts)))):
            lines = Lines.in_a_row([len(starts[number]) for number in begun])
            own = Sight.of(lines, lines.through(start_rows), self.like, causal=True)
            tokens, positions = np.concatenate(starts), np.concatenate([np.arange(len(start)) for start in starts])
            self._decode(
                to_device(tokens, device),
                positions,
                start_rows,
                own,
                lines,
                source_lines.take(begun).through(source_rows),
            )

    def step(self, tokens: Tensor, listing: SlotTable) -> Tensor:
        """The host lays the step out, so it waits for the device once in each."""
        firsts, shared, lane, lanes, newest = torch.stack(listing[1:6]).cpu().numpy()
        listed = listing.slots[: int((firsts + shared + (newest - shared + 1) * lanes).max())].cpu().numpy()
        source_lengths = self._source_lengths[listed[firsts]]
        skipped = np.minimum(source_lengths + 1, shared)  # a query that only fills up a batch has no prompt
        positions = newest - skipped

        seen = Lines.spans(skipped, positions + 1)
        beyond = (seen.rows - shared[:, None]).clip(min=-1)
        slots = np.where(beyond < 0, seen.rows, shared[:, None] + beyond * lanes[:, None] + lane[:, None])
        keys = seen._replace(rows=listed[firsts[:, None] + slots])
        own = Sight.of(Lines.in_a_row(np.ones_like(lane)), keys, self.like, positions)

        (prompts,) = np.nonzero(lane == 0)
        read = Lines.spans((firsts + (shared > 0))[prompts], source_lengths[prompts].clip(min=1)).through(listed)
        return self._decode(tokens, positions, keys.rows[:, -1], own, Lines.spans(prompts, lanes[prompts]), read)
