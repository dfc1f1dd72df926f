"""Which rows see which. Rows are flat, and only to be mixed are they gathered into padded lines of similar length."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from cplcore.runtime.devices import to_device

Rows = NDArray[np.int64]

# The least share of a block's longest line that another has, and the most keys in it. A CPU's should stay in cache.
_CPU_BLOCKS, _GPU_BLOCKS = (0.75, 2048), (0.5, 65_536)
_SHORT_LINE = 8  # padding up to this costs less than another block
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # it plans for every shape


class Lines(NamedTuple):
    """Lists of rows, on the host. A shorter one repeats its last row."""

    rows: Rows  # [lines, longest]
    lengths: Rows

    @classmethod
    def spans(cls, starts: Rows, lengths: Rows) -> Self:
        return cls(starts[:, None] + np.minimum(np.arange(lengths.max()), lengths[:, None] - 1), lengths)

    @classmethod
    def in_a_row(cls, lengths: Sequence[int] | Rows) -> Self:
        lengths = np.asarray(lengths)
        return cls.spans(np.cumsum(lengths) - lengths, lengths)

    def through(self, table: Rows) -> Self:
        return self._replace(rows=table[self.rows])

    def take(self, chosen: Rows) -> Self:
        return type(self)(self.rows[chosen, : self.lengths[chosen].max()], self.lengths[chosen])


class _Block(NamedTuple):
    queries: Tensor  # [lines, Q]
    keys: Tensor  # [lines, K]
    is_key: Tensor  # [lines, K], and no padding
    offsets: Tensor  # [lines or 1, Q, K]: a key's position minus the query's
    mask: Tensor  # [lines or 1, heads or 1, Q or 1, K], to add to the scores


def _similar_lines(lengths: Rows, least_share: float, most_keys: int) -> Iterator[Rows]:
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        longest = lengths[waiting[0]]
        count = np.count_nonzero(lengths[waiting] >= min(least_share * longest, longest - _SHORT_LINE))
        count = max(1, min(count, most_keys // longest))
        yield waiting[:count]
        waiting = waiting[count:]


def _gathered(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows.flatten()).unflatten(0, rows.shape)


class Sight(NamedTuple):
    blocks: list[_Block]
    order: Tensor  # each query row's place among all the blocks' outputs

    @classmethod
    def of(cls, queries: Lines, keys: Lines, like: Tensor, positions: Rows | None = None, causal: bool = False) -> Self:
        """Each line of queries sees that line of keys, whose positions count from 0.

        So do the queries', unless each row's `positions` are given. A row on several lines sees the same on all.
        """
        blocks, order, done = [], np.empty(queries.rows.max() + 1, np.int64), 0
        for chosen in _similar_lines(keys.lengths, *(_CPU_BLOCKS if like.is_cpu else _GPU_BLOCKS)):
            own, seen = queries.take(chosen), keys.take(chosen)
            places, key_positions = np.arange(own.rows.shape[1]), torch.arange(seen.rows.shape[1], device=like.device)
            line, place = np.nonzero(places < own.lengths[:, None])
            order[own.rows[line, place]] = done + line * len(places) + place
            done += own.rows.size
            at = to_device(places[None] if positions is None else positions[own.rows], like.device)
            offsets, is_key = (
                key_positions - at[:, :, None],
                key_positions < to_device(seen.lengths, like.device)[:, None],
            )
            mask = torch.where(offsets <= 0 if causal else is_key[:, None], 0.0, -torch.inf).to(like.dtype)[:, None]
            blocks.append(
                _Block(to_device(own.rows, like.device), to_device(seen.rows, like.device), is_key, offsets, mask)
            )
        return cls(blocks, to_device(order, like.device))

    @property
    def reach(self) -> int:
        """The farthest that a key lies from a query of its own sequence."""
        return self.blocks[0].keys.shape[1] - 1

    def biased(self, table: Tensor) -> Self:
        """With table [2 n + 1, heads] added to the scores: a number for each offset from -n to n."""
        # A lane that has ended idles on, maybe beyond the last position.
        places = ((block.offsets + len(table) // 2).clamp(0, len(table) - 1) for block in self.blocks)
        biases = (F.embedding(own, table).permute(0, 3, 1, 2) for own in places)
        # A GPU's fused attention takes only a mask whose keys are adjacent.
        masks = (own.mask.to(table.dtype) + bias.contiguous() for own, bias in zip(self.blocks, biases, strict=True))
        return self._replace(blocks=[own._replace(mask=mask) for own, mask in zip(self.blocks, masks, strict=True)])

    def _mixed(self, mix: Callable[[_Block], Tensor]) -> Tensor:
        return torch.cat([mix(block).flatten(0, 1) for block in self.blocks]).index_select(0, self.order)

    def attend(self, q: Tensor, keys_and_values: Tensor, heads: int, scale: float, dropout: float) -> Tensor:
        """From q [N, heads * D], and keys that have their values beside them."""

        def mix(block: _Block) -> Tensor:
            k, v = _gathered(keys_and_values, block.keys).tensor_split([q.shape[1]], 2)
            own, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (_gathered(q, block.queries), k, v))
            mixed = F.scaled_dot_product_attention(own, k, v, block.mask.to(q.dtype), dropout, scale=scale)
            return mixed.transpose(1, 2).flatten(2)

        with nullcontext() if q.is_cpu else sdpa_kernel(_NOT_CUDNN):
            return self._mixed(mix)

    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        """Each channel on its own, with taps [2 reach + 1, C]: the weight of each offset from -reach to reach.

        The queries are a sequence's last row, or all its rows.
        """
        wide, reach = torch.promote_types(x.dtype, torch.float32), self.reach

        def mix(block: _Block) -> Tensor:
            lines, length = (_gathered(x, block.keys) * block.is_key[:, :, None]).to(wide), block.keys.shape[1]
            if block.queries.shape[1] == 1:
                return (lines * F.embedding(block.offsets[:, 0] + reach, taps)).sum(1, keepdim=True)
            size = -(-2 * length // 16) * 16  # long enough that nothing wraps around, and quick to transform
            kernel = taps[reach - length + 1 : reach + length].flip(0).to(wide)
            product = torch.fft.rfft(lines.mT, size) * torch.fft.rfft(kernel.T, size)
            return torch.fft.irfft(product, size)[:, :, length - 1 : 2 * length - 1].mT

        return self._mixed(mix).to(x.dtype)
