"""A decode step's kernels in Triton. `__init__.py` says what they return, and `SlotTable` how the cache is read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.triton_math import INTERPRETED, LOG2_E, VERY_NEGATIVE, dot, run_time_range, tanh
from .._common.tuning import Tiles, aligned, jit, launch
from .reference import SlotTable, apply_softcap, tile_queries

# The interpreter takes as long for a large tile as for a small one.
_BLOCK_CHOICES = [{"BLOCKS": 256}] if INTERPRETED else [{"BLOCKS": 8, "num_warps": 4}, {"BLOCKS": 16, "num_warps": 8}]
_COLUMNS = tl.constexpr(128)
_CHUNK = tl.constexpr(16384)  # logits for one program of `byte_weights_kernel`
# A product of 16 by 16 has work for just one warp.
_BYTE_CHOICES = [{"TILE": 4096}] if INTERPRETED else [{"TILE": 128, "num_warps": 1, "num_stages": 1}]


@jit("q", "cache", "out")
def decode_kernel(
    q: tl.tensor, cache: tl.tensor, out: tl.tensor, slots: tl.tensor, starts: tl.tensor, prefix_lengths: tl.tensor,
    sequence_indices: tl.tensor, sequence_counts: tl.tensor, positions: tl.tensor, scale: tl.tensor,
    window: tl.tensor, softcap: tl.tensor, KV: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Attend with one key head, for as many sequences of one prompt as fit a tile: the tile's `members`.

    A program reads their prefix once, then their later slots, and no others. They are equally long, so a window only
    moves the start of the reading. The grid depends only on the number of sequences, so a CUDA graph can hold it.
    """
    row, kv_head = tl.program_id(0) // KV, tl.program_id(0) % KV
    first = tl.load(sequence_indices + row).to(tl.int32)
    if first % (QUERIES // GROUP) == 0:  # the first sequence of a tile works for all its members
        prefix, count = tl.load(prefix_lengths + row).to(tl.int32), tl.load(sequence_counts + row).to(tl.int32)
        members = tl.minimum(count - first, QUERIES // GROUP)
        tokens, skipped = tl.load(positions + row).to(tl.int32) + 1, 0
        length = prefix + members * (tokens - prefix)
        if window is not None:
            too_old = tl.maximum(tokens - window, 0)
            skipped = too_old + (members - 1) * tl.maximum(too_old - prefix, 0)
        slot_list, column = slots + tl.load(starts + row), tl.arange(0, WIDTH)[None, :]
        member = tl.arange(0, QUERIES)[:, None] // GROUP
        offset = (((row + member) * KV + kv_head) * GROUP + tl.arange(0, QUERIES)[:, None] % GROUP) * D + column
        valid = (member < members) & (column < D)
        queries = tl.load(q + offset, mask=valid, other=0.0)
        row_max, sum_exp = tl.full([QUERIES], VERY_NEGATIVE, tl.float32), tl.full([QUERIES], 0.0, tl.float32)
        acc = tl.full([QUERIES, WIDTH], 0.0, tl.float32)
        for start in run_time_range(skipped, length, KEYS):
            index = start + tl.arange(0, KEYS)
            past_prefix = tl.maximum(index - prefix, 0)
            owner = past_prefix % members
            entry = tl.where(index < prefix, index, prefix + past_prefix // members * count + first + owner)
            slot = tl.load(slot_list + entry, mask=index < length, other=0)
            kv_offset = (slot[:, None] * 2 * KV + kv_head) * D + column
            kv_mask = (index < length)[:, None] & (column < D)
            keys = tl.load(cache + kv_offset, mask=kv_mask, other=0.0)
            visible = (index < length)[None, :] & ((index < prefix)[None, :] | (owner[None, :] == member % members))
            scores = dot(queries, tl.trans(keys), None)
            if softcap is None:
                scores *= scale * LOG2_E
            else:
                scores = tanh(scores * (scale / softcap)) * (softcap * LOG2_E)
            scores = tl.where(visible, scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            rescale, probs = tl.exp2(row_max - new_max), tl.exp2(scores - new_max[:, None])
            values = tl.load(cache + kv_offset + KV * D, mask=kv_mask, other=0.0)
            acc = dot(probs, values, acc * rescale[:, None])
            row_max, sum_exp = new_max, sum_exp * rescale + tl.sum(probs, 1)
        tl.store(out + offset, acc / sum_exp[:, None], mask=valid)


def tile_choices(width: int, dtype: torch.dtype) -> list[Tiles]:
    """A key takes two loads in a row, of its slot and then of itself. So 3 stages prefetch one tile, and 5 two."""
    if dtype == torch.float32:
        sizes = [(16, 8, 1)]
    elif width > 128:
        sizes = [(32, 8, 3)]
    else:
        sizes = [(32, 4, 5), (64, 4, 3)]
    return [dict(zip(("KEYS", "num_warps", "num_stages"), choice, strict=True)) for choice in sizes]


def decode_attention(
    q: Tensor, cache: Tensor, table: SlotTable, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    q, (kv_heads, head_dim) = aligned(q), cache.shape[2:]
    out, group, width = torch.empty_like(q), q.shape[1] // kv_heads, max(16, triton.next_power_of_2(head_dim))
    launch(
        decode_kernel,
        tile_choices(width, q.dtype),
        lambda _: len(q) * kv_heads,
        *(q, aligned(cache), out, *table[:-1], float(scale), window, softcap and float(softcap)),
        KV=kv_heads,
        GROUP=group,
        D=head_dim,
        WIDTH=width,
        QUERIES=tile_queries(group, table.max_sequences),
    )
    return out


@triton.jit
def _softcap(logits: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    if softcap is not None:
        logits = tl.where(logits == -float("inf"), logits, softcap * tanh(logits / softcap))
    return logits


# One binary serves every vocabulary, so it can be checked before a tokenizer is read.
@jit()
def block_weights_kernel(
    logits: tl.tensor, floors: tl.tensor, maxima: tl.tensor, sums: tl.tensor, count: tl.tensor, stride: tl.tensor,
    vocab: tl.tensor, width: tl.tensor, temperature: tl.tensor, softcap: tl.tensor, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """`count` is the number of blocks in all rows."""
    block, per_row = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS), (vocab + width - 1) // width
    first = block % per_row * width
    starts, lengths = logits + (block // per_row).to(tl.int64) * stride + first, tl.minimum(width, vocab - first)
    floor = tl.load(floors + block // per_row, mask=block < count, other=0.0)[:, None]
    running_max, total = tl.full([BLOCKS], VERY_NEGATIVE, tl.float32), tl.full([BLOCKS], 0.0, tl.float32)
    for start in run_time_range(0, width, _COLUMNS):
        column = start + tl.arange(0, _COLUMNS)[None, :]
        mask = (block < count)[:, None] & (column < lengths[:, None])
        values = tl.load(starts[:, None] + column, mask=mask, other=-float("inf")).to(tl.float32)
        values = tl.where(values < floor, -float("inf"), values)
        new_max = tl.maximum(running_max, tl.max(values, 1))
        capped_max = _softcap(new_max, softcap)
        added = tl.sum(tl.exp((_softcap(values, softcap) - capped_max[:, None]) / temperature), 1)
        total = total * tl.exp((_softcap(running_max, softcap) - capped_max) / temperature) + added
        running_max = new_max
    tl.store(maxima + block, running_max, mask=block < count)
    tl.store(sums + block, total, mask=block < count)


@jit()
def byte_weights_kernel(
    logits: tl.tensor, prefixes: tl.tensor, maxima: tl.tensor, sums: tl.tensor, stride: tl.tensor, vocab: tl.tensor,
    shift: tl.tensor, temperature: tl.tensor, softcap: tl.tensor, BITS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Store the histogram of one chunk of a row, relative to the chunk's maximum.

    A histogram by atomic adds would round differently on each run. This one is a product on the tensor cores: which
    high half each byte has [16, TILE], times its weight at its low half [TILE, 16].
    """
    program, per_row = tl.program_id(0).to(tl.int64), (vocab + _CHUNK - 1) // _CHUNK
    row, first = program // per_row, tl.program_id(0) % per_row * _CHUNK
    prefix, half = tl.load(prefixes + row).to(tl.uint32), tl.arange(0, 16)
    running_max, total = tl.full([], VERY_NEGATIVE, tl.float32), tl.full([16, 16], 0.0, tl.float32)
    for start in run_time_range(first, tl.minimum(first + _CHUNK, vocab), TILE):
        column = start + tl.arange(0, TILE)
        values = tl.load(logits + row * stride + column, mask=column < vocab, other=-float("inf"))
        bits = values.to(tl.uint16 if BITS == 16 else tl.uint32, bitcast=True).to(tl.uint32)
        key = tl.where(bits >> (BITS - 1) == 0, bits ^ (2 ** (BITS - 1) - 1), bits) >> shift.to(tl.uint32)
        values = values.to(tl.float32)
        new_max = tl.maximum(running_max, tl.max(values, 0))
        capped_max = _softcap(new_max, softcap)
        weights = tl.where(key >> 8 == prefix, tl.exp((_softcap(values, softcap) - capped_max) / temperature), 0.0)
        # A weight is split into two float16, which hold 22 bits. The factor keeps small weights from vanishing.
        coarse = (weights * 2.0**15).to(tl.float16)
        fine = (weights * 2.0**15 - coarse.to(tl.float32)).to(tl.float16)
        byte = (key & 255).to(tl.int32)
        highs, is_low = half[:, None] == (byte >> 4)[None, :], half[:, None] == (byte & 15)[None, :]
        lows = tl.trans(tl.where(is_low, 1.0, 0.0).to(tl.float16))
        added = dot(tl.where(highs, coarse[None, :], 0.0), lows, dot(tl.where(highs, fine[None, :], 0.0), lows, None))
        total = tl.fma(total, tl.exp((_softcap(running_max, softcap) - capped_max) / temperature), added)
        running_max = new_max
    tl.store(maxima + program, running_max)
    tl.store(sums + program * 256 + half[:, None] * 16 + half[None, :], total * 2.0**-15)


def byte_weights(logits: Tensor, prefixes: Tensor, shift: int, temperature: float, softcap: float | None) -> Tensor:
    rows, vocab = logits.shape
    maxima = logits.new_empty(rows, triton.cdiv(vocab, _CHUNK.value), dtype=torch.float32)
    sums, options = maxima.new_empty(*maxima.shape, 256), (float(temperature), softcap and float(softcap))
    arguments = logits, prefixes.contiguous(), maxima, sums, logits.stride(0), vocab, shift, *options
    launch(byte_weights_kernel, _BYTE_CHOICES, lambda _: maxima.numel(), *arguments, BITS=8 * logits.itemsize)
    maxima = apply_softcap(maxima, softcap)
    return sums.mul_(((maxima - maxima.amax(1, keepdim=True)) / temperature).exp()[:, :, None]).sum(1)


def block_weights(
    logits: Tensor, floors: Tensor, width: int, temperature: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    maxima, sums = (logits.new_empty(rows, triton.cdiv(vocab, width), dtype=torch.float32) for _ in range(2))
    options = float(temperature), softcap and float(softcap)
    arguments = logits, floors.contiguous(), maxima, sums, maxima.numel(), logits.stride(0), vocab, width, *options
    launch(block_weights_kernel, _BLOCK_CHOICES, lambda tiles: triton.cdiv(maxima.numel(), tiles["BLOCKS"]), *arguments)
    return maxima, sums
