"""How sources and targets are laid out as flat rows, and which rows attend to which.

A batch holds each distinct source once, and a prefix tree of the targets that read it. Only attention and convolution
gather the rows into padded blocks, each of sequences of similar length.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from cpl_kernels import pack_sequences
from cplcore.model.packing import Completion, PackedBatch
from cplcore.prompts.tokens import Tokens
from cplcore.runtime.devices import to_device
from cplcore.seq2seq.prompts import split_prompt

Indices = NDArray[np.int64]

# A block's shortest sequence as a share of its longest, and its most keys. A CPU's block should stay in cache.
_CPU_BLOCKS, _GPU_BLOCKS = (0.75, 2048), (0.5, 65_536)
_FREE_PADDING = 8  # padding up to this costs less than another block
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # it plans for every shape


class Sequences(NamedTuple):
    """The rows of each of several sequences, on the host. A shorter sequence is padded with its last row."""

    rows: Indices  # [sequences, longest]
    lengths: Indices

    @classmethod
    def from_ranges(cls, starts: Indices, lengths: Indices) -> Self:
        return cls(starts[:, None] + np.minimum(np.arange(lengths.max()), lengths[:, None] - 1), lengths)

    @classmethod
    def contiguous(cls, lengths: Sequence[int] | Indices) -> Self:
        """Return sequences that lie one after another, from row 0."""
        lengths = np.asarray(lengths)
        return cls.from_ranges(np.cumsum(lengths) - lengths, lengths)

    def map_rows(self, table: Indices) -> Self:
        return self._replace(rows=table[self.rows])

    def select(self, indices: Indices) -> Self:
        return type(self)(self.rows[indices, : self.lengths[indices].max()], self.lengths[indices])


class _Block(NamedTuple):
    query_rows: Tensor  # [sequences, Q]
    key_rows: Tensor  # [sequences, K]
    is_key: Tensor  # [sequences, K]: false for padding
    offsets: Tensor  # [sequences or 1, Q, K]: a key's position minus the query's
    mask: Tensor  # [sequences or 1, heads or 1, Q or 1, K], to add to the scores


def _group_by_length(lengths: Indices, min_share: float, max_keys: int) -> Iterator[Indices]:
    """Yield the indices of each block's sequences, from the longest down."""
    remaining = np.argsort(-lengths, kind="stable")
    while len(remaining):
        longest = lengths[remaining[0]]
        count = np.count_nonzero(lengths[remaining] >= min(min_share * longest, longest - _FREE_PADDING))
        count = max(1, min(count, max_keys // longest))
        yield remaining[:count]
        remaining = remaining[count:]


def _gather(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows.flatten()).unflatten(0, rows.shape)


class AttentionBlocks(NamedTuple):
    """Which key rows each query row sees. It is built once, and serves every layer of a stack."""

    blocks: list[_Block]
    order: Tensor | None  # each query row's index among all the blocks' outputs. None if one block has them in order

    @classmethod
    def build(
        cls, queries: Sequences, keys: Sequences, like: Tensor, positions: Indices | None = None, causal: bool = False
    ) -> Self:
        """Let the i-th sequence of queries see the i-th sequence of keys, on the device and in the dtype of `like`.

        Positions count from 0 in each sequence, unless `positions` gives one for each query row. A query row that is in
        several sequences must see the same keys in all of them.
        """
        device, blocks, order, outputs = like.device, [], np.empty(queries.rows.max() + 1, np.int64), 0
        for members in _group_by_length(keys.lengths, *(_CPU_BLOCKS if like.is_cpu else _GPU_BLOCKS)):
            (query_rows, query_lengths), (key_rows, key_lengths) = queries.select(members), keys.select(members)
            columns = np.arange(query_rows.shape[1])
            sequence, column = np.nonzero(columns < query_lengths[:, None])
            order[query_rows[sequence, column]] = outputs + sequence * len(columns) + column
            outputs += query_rows.size

            key_positions = torch.arange(key_rows.shape[1], device=device)
            query_positions = to_device(columns[None] if positions is None else positions[query_rows], device)
            offsets = key_positions - query_positions[:, :, None]
            is_key = key_positions < to_device(key_lengths, device)[:, None]
            mask = torch.where(offsets <= 0 if causal else is_key[:, None], 0.0, -torch.inf).to(like.dtype)[:, None]
            blocks.append(_Block(to_device(query_rows, device), to_device(key_rows, device), is_key, offsets, mask))
        is_in_order = len(blocks) == 1 and np.array_equal(query_rows.ravel(), np.arange(len(order)))
        return cls(blocks, None if is_in_order else to_device(order, device))

    @property
    def max_offset(self) -> int:
        """The farthest that a key lies from a query in self-attention."""
        return self.blocks[0].key_rows.shape[1] - 1

    def with_relative_bias(self, table: Tensor) -> Self:
        """Add table [2 n + 1, heads] to the scores. It has a bias for each offset from -n to n."""
        blocks = []
        for block in self.blocks:
            # Clamped, because a finished sequence keeps stepping, maybe beyond the last position.
            indices = (block.offsets + len(table) // 2).clamp(0, len(table) - 1)
            # Contiguous, because a GPU's fused attention takes only a mask whose keys are adjacent.
            bias = F.embedding(indices, table).permute(0, 3, 1, 2).contiguous()
            blocks.append(block._replace(mask=block.mask.to(table.dtype) + bias))
        return self._replace(blocks=blocks)

    def _map_blocks(self, function: Callable[[_Block], Tensor]) -> Tensor:
        """Run a function on each block, and return its outputs as flat rows in the queries' order."""
        if self.order is None:
            return function(self.blocks[0]).flatten(0, 1)
        return torch.cat([function(block).flatten(0, 1) for block in self.blocks]).index_select(0, self.order)

    def attend(self, q: Tensor, kv: Tensor, heads: int, scale: float, dropout: float) -> Tensor:
        """Return the attention of q [N, heads * D] over `kv`, each row of which is a key followed by its value."""

        def attend_block(block: _Block) -> Tensor:
            query = q if self.order is None else q.index_select(0, block.query_rows.flatten())
            k, v = kv.index_select(0, block.key_rows.flatten()).tensor_split([q.shape[1]], 1)
            query = query.view(*block.query_rows.shape, heads, -1).transpose(1, 2)
            k, v = (x.view(*block.key_rows.shape, heads, -1).transpose(1, 2) for x in (k, v))
            attended = F.scaled_dot_product_attention(query, k, v, block.mask.to(q.dtype), dropout, scale=scale)
            return attended.transpose(1, 2).flatten(2)

        with nullcontext() if q.is_cpu else sdpa_kernel(_NOT_CUDNN):
            return self._map_blocks(attend_block)

    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        """Convolve each channel with taps [2 n + 1, C]: the weight of each offset from -n to n, for n = `max_offset`.

        The queries must be each sequence's last row, or all its rows.
        """
        dtype, center = torch.promote_types(x.dtype, torch.float32), self.max_offset

        def convolve_block(block: _Block) -> Tensor:
            padded, length = (_gather(x, block.key_rows) * block.is_key[:, :, None]).to(dtype), block.key_rows.shape[1]
            if block.query_rows.shape[1] == 1:
                return (padded * F.embedding(block.offsets[:, 0] + center, taps)).sum(1, keepdim=True)
            size = -(-2 * length // 16) * 16  # long enough that nothing wraps around, and quick to transform
            kernel = taps[center - length + 1 : center + length].flip(0).to(dtype)
            product = torch.fft.rfft(padded.mT, size) * torch.fft.rfft(kernel.T, size)
            return torch.fft.irfft(product, size)[:, :, length - 1 : 2 * length - 1].mT

        return self._map_blocks(convolve_block).to(x.dtype)


class StackInputs(NamedTuple):
    """The rows that the encoder or the decoder is fed."""

    tokens: Tensor
    positions: Tensor
    self_attention: AttentionBlocks
    cross_attention: AttentionBlocks | None = None
    new_slots: Tensor | None = None  # in decoding: the KV slots into which these rows are written


def pack_sources(sources: Sequence[Tokens], like: Tensor) -> tuple[StackInputs, Sequences]:
    """Return the encoder's inputs, and each source's rows in them."""
    sequences = Sequences.contiguous(list(map(len, sources)))
    tokens = to_device(np.concatenate(sources), like.device)
    positions = to_device(np.concatenate([np.arange(len(source)) for source in sources]), like.device)
    return StackInputs(tokens, positions, AttentionBlocks.build(sequences, sequences, like)), sequences


class Seq2SeqBatch(PackedBatch):
    def _lay_out(self, completions: Sequence[Completion], device: torch.device) -> list[np.ndarray]:
        like, prompts = torch.empty(0, device=device), [split_prompt(prompt) for prompt, _ in completions]
        sources = {source.tobytes(): source for source, _ in prompts}
        source_indices = {key: index for index, key in enumerate(sources)}
        self.encoder_inputs, source_sequences = pack_sources(list(sources.values()), like)

        # Only targets of one source may share rows. So while the tree is built, a target's first token is replaced by
        # the index of its root: the pair of its source and that token.
        roots: dict[tuple[int, int], int] = {}
        tree = pack_sequences(
            [roots.setdefault((source_indices[source.tobytes()], prefix[0]), len(roots)), *prefix[1:], *answer[:-1]]
            for (source, prefix), (_, answer) in zip(prompts, completions, strict=True)
        )
        tokens, positions = tree.tokens.numpy(), tree.positions.numpy()
        root_rows = np.flatnonzero(positions == 0)  # the tree has them in the order of their indices
        root_sources, first_tokens = np.transpose(list(roots))
        tokens[root_rows] = first_tokens

        paths = Sequences.contiguous(tree.lengths).map_rows(tree.path_rows.numpy())
        subtrees = Sequences.from_ranges(root_rows, np.diff(root_rows, append=len(tokens)))
        self.decoder_inputs = StackInputs(
            to_device(tokens, device),
            to_device(positions, device),
            AttentionBlocks.build(paths, paths, like, causal=True),
            AttentionBlocks.build(subtrees, source_sequences.select(root_sources), like, positions),
        )
        self.size = len(self.encoder_inputs.tokens) + len(tokens)
        # The query-key products of one head, for counting FLOPs.
        self.encoder_scores = int(source_sequences.lengths @ source_sequences.lengths)
        self.decoder_scores = int((positions + 1).sum())
        self.cross_scores = int(subtrees.lengths @ source_sequences.lengths[root_sources])
        return [path[len(prefix) - 1 :].numpy() for path, (_, prefix) in zip(tree.paths, prompts, strict=True)]
