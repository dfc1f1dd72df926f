"""A decode step's kernels in PyTorch, the table of KV slots that both backends read, and the self-checks."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakTensorKeyDictionary

from .._common.self_check import Comparison, compare_entries, compare_vectors, random_tensors

_SMALL_TILE, _LARGE_TILE = 16, 64  # queries in a Triton tile: its sequences times their heads
# Prompts share a call while their lists are this close to the longest. A CPU's gathered keys should stay in cache.
_MIN_FILL = 0.85
_MAX_CPU_KEYS, _MAX_GPU_KEYS = 2048, 65_536
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # it plans for every shape
_INTEGERS = {2: torch.int16, 4: torch.int32}
_plans_by_step = WeakTensorKeyDictionary()  # all layers with the same window share a plan


class SlotTable(NamedTuple):
    """Which KV slots each sequence reads in a decode step.

    The sequences of one prompt are adjacent and equally long. They share one list of slots: first those of their common
    prefix, then each sequence's first token, then each sequence's second, and so on. So a step reads the prefix once,
    and the next step only reads further down the same list.

    The tensors are int64. All but `slots` have an entry for each sequence.
    """

    slots: Tensor  # every prompt's list, one after another
    starts: Tensor  # where the list of the sequence's prompt begins in `slots`
    prefix_lengths: Tensor  # how many slots all the prompt's sequences read
    sequence_indices: Tensor  # the sequence's index among those of its prompt
    sequence_counts: Tensor  # how many sequences its prompt has
    positions: Tensor  # the position of its newest token
    max_sequences: int  # the most that a prompt may have. It only chooses the size of a tile

    def newest_slots(self) -> Tensor:
        """Return the slot for the key and value of each sequence's newest token."""
        prefix_ends, generated = self.starts + self.prefix_lengths, self.positions - self.prefix_lengths
        return self.slots[prefix_ends + generated * self.sequence_counts + self.sequence_indices]


def tile_queries(group: int, max_sequences: int) -> int:
    """Return the number of queries in a Triton tile, which holds at least one sequence's `group` of heads."""
    return max(_SMALL_TILE if group * max_sequences <= _SMALL_TILE else _LARGE_TILE, 1 << (group - 1).bit_length())


class _Batch(NamedTuple):
    queries: Tensor  # [prompts, kv_heads, sequences * group], indices among the heads of all sequences
    slots: Tensor  # [prompts * keys]
    bias: Tensor  # [prompts, 1, sequences * group, keys], 0 or -inf, to add to the scores


def decode_attention(
    q: Tensor, cache: Tensor, table: SlotTable, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    """Plans are cached by `table.positions`, so each step must pass a new tensor. A new view of a buffer will do."""
    plans = _plans_by_step.setdefault(table.positions, {})
    if window not in plans:
        batches = list(_batches(table, q, cache.shape[2], window))
        order = torch.cat([batch.queries.flatten() for batch in batches]).argsort()
        plans[window] = batches, order[: q.shape[0] * q.shape[1]]
    (batches, order), outputs = plans[window], []
    heads = torch.cat([q, q[:1]]).flatten(0, 1)
    with nullcontext() if q.is_cpu else sdpa_kernel(_NOT_CUDNN):
        for queries, slots, bias in batches:
            k, v = cache.index_select(0, slots).to(q.dtype).view(len(bias), -1, *cache.shape[1:]).permute(2, 0, 3, 1, 4)
            outputs.append(_attention(torch.embedding(heads, queries), k, v, bias, scale, softcap).flatten(0, 2))
    return torch.cat(outputs).index_select(0, order).view(q.shape)


def _attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, softcap: float | None) -> Tensor:
    if softcap is None:
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    scores = (_upcast(q) @ _upcast(k).mT).mul_(scale / softcap).tanh_()
    return (torch.add(bias, scores, alpha=softcap).softmax(3) @ _upcast(v)).to(q.dtype)


def _upcast(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _batches(table: SlotTable, q: Tensor, kv_heads: int, window: int | None) -> Iterator[_Batch]:
    """Group prompts whose lists of slots are about equally long.

    A shorter list is padded with its last slot, masked. Missing sequences are padded with a spare query after the last.
    """
    lengths = table.prefix_lengths + table.sequence_counts * (table.positions - table.prefix_lengths + 1)
    too_old = (table.positions + 1 - window).clamp(min=0) if window else torch.zeros_like(lengths)
    skipped = too_old + (table.sequence_counts - 1) * (too_old - table.prefix_lengths).clamp(min=0)
    num_keys, num_sequences = (lengths - skipped).tolist(), table.sequence_counts.tolist()
    first_sequences = (row for row, index in enumerate(table.sequence_indices.tolist()) if index == 0)
    waiting = sorted(first_sequences, key=num_keys.__getitem__)
    heads = torch.arange(q.shape[1], device=q.device).view(kv_heads, 1, -1)
    while waiting:
        batch = [waiting.pop()]
        longest = num_keys[batch[0]]
        max_prompts = (_MAX_CPU_KEYS if q.is_cpu else _MAX_GPU_KEYS) // longest
        while waiting and len(batch) < max_prompts and num_keys[waiting[-1]] >= _MIN_FILL * longest:
            batch.append(waiting.pop())
        first = torch.tensor(batch, device=q.device)[:, None, None]
        prefix, count = table.prefix_lengths[first], table.sequence_counts[first]
        entry = skipped[first] + torch.arange(longest, device=q.device)
        sequence = torch.arange(max(num_sequences[row] for row in batch), device=q.device)[:, None]
        visible = (entry < lengths[first]) & ((entry < prefix) | ((entry - prefix) % count == sequence % count))
        yield _Batch(
            ((first + sequence).where(sequence < count, len(q))[:, None] * q.shape[1] + heads).flatten(2),
            table.slots[table.starts[first] + entry.minimum(lengths[first] - 1)].flatten(),
            torch.where(visible, 0.0, -torch.inf).to(q.dtype).repeat_interleave(heads.shape[2], 1)[:, None],
        )


def apply_softcap(logits: Tensor, softcap: float | None) -> Tensor:
    """Return `softcap * tanh(logits / softcap)`. A token that was ruled out with -inf stays ruled out."""
    if softcap is None:
        return logits
    return (logits / softcap).tanh_().mul_(softcap).masked_fill_(logits == -torch.inf, -torch.inf)


def block_weights(
    logits: Tensor, floors: Tensor, width: int, temperature: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    blocks = F.pad(_upcast(logits), (0, -logits.shape[1] % width), value=-torch.inf)
    blocks = blocks.masked_fill_(blocks < floors, -torch.inf).unflatten(1, (-1, width))
    maxima = blocks.amax(2).clamp_(min=-1e30)  # finite, since -inf minus -inf is NaN
    shifted = apply_softcap(blocks, softcap).sub_(apply_softcap(maxima, softcap)[:, :, None])
    return maxima, shifted.div_(temperature).exp_().sum(2)


def _flip_positive(bits: Tensor) -> Tensor:
    """Make a positive float's bits grow as it falls, as a negative float's do. Applied twice, it changes nothing."""
    return bits ^ (~bits >> 8 * bits.itemsize - 1) & torch.iinfo(bits.dtype).max


def sort_keys(logits: Tensor) -> Tensor:
    """Return integers of the logits' width that, read as unsigned, rise as the logits fall."""
    return _flip_positive(logits.view(_INTEGERS[logits.itemsize]))


def logits_from_keys(keys: Tensor, dtype: torch.dtype) -> Tensor:
    return _flip_positive(keys.to(_INTEGERS[dtype.itemsize])).view(dtype)


def byte_weights(logits: Tensor, prefixes: Tensor, shift: int, temperature: float, softcap: float | None) -> Tensor:
    keys, scores = sort_keys(logits), apply_softcap(_upcast(logits), softcap)
    weights = (scores - scores.amax(1, keepdim=True)).div_(temperature).exp_()
    if shift + 8 < 8 * logits.itemsize:
        weights *= keys >> shift + 8 == (prefixes << shift + 8).to(keys.dtype) >> shift + 8
    sums = logits.new_zeros(len(logits), 256, dtype=torch.float64)
    return sums.scatter_add_(1, (keys >> shift & 255).long(), weights.double()).float()


def check_decode_attention(
    device: torch.device,
    large: bool,
    dtype: torch.dtype,
    heads: int,
    head_dim: int,
    kv_heads: int,
    has_window: bool,
    has_softcap: bool,
) -> Iterator[Comparison]:
    """Compare once for each size of tile."""

    def run(table: SlotTable, window: int | None, kernels: ModuleType, q: Tensor, cache: Tensor) -> list[Tensor]:
        return [kernels.decode_attention(q, cache, table, 0.8 * head_dim**-0.5, window, 2.0 if has_softcap else None)]

    # The long window starts within the prefix, and the short one after it.
    windows = (200 if large else 50, 1) if has_window else (None,)
    for max_sequences in (max(1, _SMALL_TILE * kv_heads // heads), _LARGE_TILE * kv_heads // heads + 1):
        table = _example_table(device, large, max_sequences)
        shapes = [(len(table.positions), heads, head_dim), (len(table.slots), 2, kv_heads, head_dim)]
        inputs = random_tensors(shapes, device, dtype)
        for window in windows:
            yield compare_vectors("decode attention", partial(run, table, window), inputs)


def _example_table(device: torch.device, large: bool, max_sequences: int) -> SlotTable:
    """Return a table of short and long prompts in turn, with the slots in reverse."""
    prompts = [(45, 1, 30), (290, max_sequences, 11)] * 40 if large else [(0, 1, 2), (70, min(max_sequences, 3), 2)]
    entries, start = [], 0
    for prefix, count, tokens in prompts:
        entries += [(start, prefix, index, count, prefix + tokens - 1) for index in range(count)]
        start += prefix + count * tokens
    columns = (torch.tensor(column, device=device) for column in zip(*entries, strict=True))
    return SlotTable._make([torch.arange(start, device=device).flip(0), *columns, max_sequences])


def check_sampler(device: torch.device, large: bool, dtype: torch.dtype, has_softcap: bool) -> Iterator[Comparison]:
    rows, vocab, width = (63, 151_669, 389) if large else (3, 16_500, 1300)
    logits, options = 2 * random_tensors([(rows, vocab)], device, dtype)[0], (0.7, 3.0 if has_softcap else None)
    logits[0, :width] = -torch.inf
    floors, keys = logits[:, :1].float(), sort_keys(logits[:, -1:]).long() % 256**dtype.itemsize

    def run(kernels: ModuleType) -> list[Tensor]:
        shifts = 8 * dtype.itemsize - 8, 0
        histograms = [kernels.byte_weights(logits, keys >> shift + 8, shift, *options) for shift in shifts]
        return [*kernels.block_weights(logits, floors, width, *options), *histograms]

    yield compare_entries("sampler's weights", run, atol=1e-7)
