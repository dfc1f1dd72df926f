"""Tree attention in Triton: one kernel forward, two backward. `_visibility` has the mathematics.

A "query" here is one head of one row. The heads that share a key head lie side by side in a tile, so their keys are
read once, and a tile covers few rows and wastes few scores. Scores are in base 2. Keys and values may have any row
stride; all else is contiguous.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._triton_maths import FAR_BELOW, INTERPRETED, LOG2_E, dot, run_time_range, tanh
from ._tuning import Tiles, launch
from ._visibility import Visibility

# The number of rows changes from batch to batch, and must not set off a new compilation.
_kernel = triton.jit(do_not_specialize=["rows", "window"])


@triton.jit
def _load(tensor: tl.tensor, starts: tl.tensor, D: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The D numbers from each start on, padded with zeros to WIDTH."""
    columns = tl.arange(0, WIDTH)[None, :]
    if D == WIDTH:
        vectors = tl.load(tensor + starts[:, None] + columns)
    else:
        vectors = tl.load(tensor + starts[:, None] + columns, mask=columns < D, other=0.0)
    return vectors


@triton.jit
def _store(tensor: tl.tensor, starts: tl.tensor, vectors: tl.tensor, real: tl.tensor, D: tl.constexpr) -> None:
    columns = tl.arange(0, vectors.shape[1])[None, :]
    tl.store(tensor + starts[:, None] + columns, vectors, mask=real[:, None] & (columns < D))


@triton.jit
def _queries(
    first: tl.tensor, kv_head: tl.tensor, rows: tl.tensor, KV: tl.constexpr, GROUP: tl.constexpr, QUERIES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's rows, and its places in an [N, heads] table. Past the end, places repeat the last row's."""
    query = first + tl.arange(0, QUERIES)
    row = query // GROUP
    return row, (tl.minimum(row, rows - 1).to(tl.int64) * KV + kv_head) * GROUP + query % GROUP


@triton.jit
def _reach(
    row: tl.tensor, rows: tl.tensor, positions: tl.tensor, path_starts: tl.tensor, window: tl.tensor
) -> tuple[tl.tensor, ...]:
    """A tile reads a list of keys: its first row's `depth` ancestors, then its own rows. It needs `low` to `high`."""
    row = tl.minimum(row, rows - 1)
    first, position = tl.min(row, 0), tl.load(positions + row).to(tl.int32)
    depth = tl.load(positions + first).to(tl.int32)
    low = 0
    if window is not None:
        low = tl.maximum(tl.min(position, 0) - window + 1, 0)
    return row, position, first, depth, tl.load(path_starts + first), low, depth + tl.max(row, 0) - first + 1


@triton.jit
def _listed_keys(slot: tl.tensor, path: tl.tensor, first: tl.tensor, depth: tl.tensor, rows: tl.tensor) -> tl.tensor:
    inherited = tl.load(path + slot, mask=slot < depth, other=0).to(tl.int32)
    return tl.where(slot < depth, inherited, tl.minimum(first + slot - depth, rows - 1))


@triton.jit
def _visible(row: tl.tensor, key: tl.tensor, end: tl.tensor, distance: tl.tensor, window: tl.tensor) -> tl.tensor:
    visible = (key <= row) & (row < end)
    if window is not None:
        visible &= distance < window
    return visible


@triton.jit
def _scores(
    products: tl.tensor, visible: tl.tensor, scale: tl.tensor, softcap: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Masked scores in base 2, and the cap's slope at each."""
    if softcap is None:
        scores, slope = products * (scale * LOG2_E), 1.0
    else:
        squashed = tanh(products * (scale / softcap))
        scores, slope = squashed * (softcap * LOG2_E), 1 - squashed * squashed
    return tl.where(visible, scores, -float("inf")), slope


@_kernel
def attention_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    positions: tl.tensor, ends: tl.tensor, path_rows: tl.tensor, path_starts: tl.tensor,
    rows: tl.tensor, scale: tl.tensor, window: tl.tensor, softcap: tl.tensor,
    out: tl.tensor, log_sums: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    kv_head = tl.program_id(0) % KV
    row, place = _queries(tl.program_id(0) // KV * QUERIES, kv_head, rows, KV, GROUP, QUERIES)
    real = row < rows
    row, position, first, depth, path_start, low, high = _reach(row, rows, positions, path_starts, window)
    queries = _load(q, place * D, D, WIDTH)
    peak, total = tl.full([QUERIES], FAR_BELOW, tl.float32), tl.full([QUERIES], 0.0, tl.float32)
    mixed = tl.full([QUERIES, WIDTH], 0.0, tl.float32)
    for start in run_time_range(low, high, KEYS):
        slot = start + tl.arange(0, KEYS)
        key = _listed_keys(slot, path_rows + path_start, first, depth, rows)
        end = tl.load(ends + key, mask=slot < high, other=0).to(tl.int32)
        distance = position[:, None] - tl.load(positions + key).to(tl.int32)[None, :]
        visible = _visible(row[:, None], key[None, :], end[None, :], distance, window)
        keys = _load(k + kv_head * D, key.to(tl.int64) * k_stride, D, WIDTH)
        scores, _ = _scores(dot(queries, tl.trans(keys), None), visible, scale, softcap)
        raised = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp2(peak - raised), tl.exp2(scores - raised[:, None])
        values = _load(v + kv_head * D, key.to(tl.int64) * v_stride, D, WIDTH)
        mixed = dot(weights, values, mixed * decay[:, None])
        peak, total = raised, total * decay + tl.sum(weights, 1)
    _store(out, place * D, mixed / total[:, None], real, D)
    tl.store(log_sums + place, peak + tl.log2(total), mask=real)


@_kernel
def query_gradient_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    positions: tl.tensor, ends: tl.tensor, path_rows: tl.tensor, path_starts: tl.tensor,
    rows: tl.tensor, scale: tl.tensor, window: tl.tensor, softcap: tl.tensor,
    out: tl.tensor, log_sums: tl.tensor, upstream: tl.tensor, baselines: tl.tensor, q_gradient: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Also stores each query's `upstream . out`, its baseline, for the next kernel."""
    kv_head = tl.program_id(0) % KV
    row, place = _queries(tl.program_id(0) // KV * QUERIES, kv_head, rows, KV, GROUP, QUERIES)
    real = row < rows
    row, position, first, depth, path_start, low, high = _reach(row, rows, positions, path_starts, window)
    pull = _load(upstream, place * D, D, WIDTH)
    baseline = tl.sum(pull.to(tl.float32) * _load(out, place * D, D, WIDTH).to(tl.float32), 1)
    tl.store(baselines + place, baseline, mask=real)
    queries, log_sum = _load(q, place * D, D, WIDTH), tl.load(log_sums + place)
    total = tl.full([QUERIES, WIDTH], 0.0, tl.float32)
    for start in run_time_range(low, high, KEYS):
        slot = start + tl.arange(0, KEYS)
        key = _listed_keys(slot, path_rows + path_start, first, depth, rows)
        end = tl.load(ends + key, mask=slot < high, other=0).to(tl.int32)
        distance = position[:, None] - tl.load(positions + key).to(tl.int32)[None, :]
        visible = _visible(row[:, None], key[None, :], end[None, :], distance, window)
        keys = _load(k + kv_head * D, key.to(tl.int64) * k_stride, D, WIDTH)
        scores, slope = _scores(dot(queries, tl.trans(keys), None), visible, scale, softcap)
        values = _load(v + kv_head * D, key.to(tl.int64) * v_stride, D, WIDTH)
        gains = dot(pull, tl.trans(values), None) - baseline[:, None]
        total = dot(tl.exp2(scores - log_sum[:, None]) * gains * slope, keys, total)
    _store(q_gradient, place * D, total * scale, real, D)


@_kernel
def key_gradient_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    positions: tl.tensor, ends: tl.tensor, path_rows: tl.tensor, path_starts: tl.tensor,
    rows: tl.tensor, scale: tl.tensor, window: tl.tensor, softcap: tl.tensor,
    log_sums: tl.tensor, upstream: tl.tensor, baselines: tl.tensor, k_gradient: tl.tensor, v_gradient: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Its tiles are [keys, queries]. The first keys, which most rows see, take longest and so start first."""
    kv_head, first = tl.program_id(0) % KV, tl.program_id(0) // KV * KEYS
    key = first + tl.arange(0, KEYS)
    source = tl.minimum(key, rows - 1).to(tl.int64)
    end, position = tl.load(ends + key, mask=key < rows, other=0).to(tl.int32), tl.load(positions + source).to(tl.int32)
    keys = _load(k + kv_head * D, source * k_stride, D, WIDTH)
    values = _load(v + kv_head * D, source * v_stride, D, WIDTH)
    k_total, v_total = tl.full([KEYS, WIDTH], 0.0, tl.float32), tl.full([KEYS, WIDTH], 0.0, tl.float32)
    for start in run_time_range(first * GROUP, tl.max(end, 0) * GROUP, QUERIES):
        row, place = _queries(start, kv_head, rows, KV, GROUP, QUERIES)
        distance = tl.load(positions + tl.minimum(row, rows - 1)).to(tl.int32)[None, :] - position[:, None]
        visible = _visible(row[None, :], key[:, None], end[:, None], distance, window)
        queries, pull = _load(q, place * D, D, WIDTH), _load(upstream, place * D, D, WIDTH)
        scores, slope = _scores(dot(keys, tl.trans(queries), None), visible, scale, softcap)
        weights = tl.exp2(scores - tl.load(log_sums + place)[None, :])
        v_total = dot(weights, pull, v_total)
        gains = dot(values, tl.trans(pull), None) - tl.load(baselines + place)[None, :]
        k_total = dot(weights * gains * slope, queries, k_total)
    _store(k_gradient, (source * KV + kv_head) * D, k_total * scale, key < rows, D)
    _store(v_gradient, (source * KV + kv_head) * D, v_total, key < rows, D)


# (queries, keys, warps, stages) to choose from, by the widest head that they suit. The first is the default.
# Listed keys take two loads in a row, which share the stages: there 3 prefetch one tile, and 5 two.
_TILES = {
    attention_kernel: {
        128: [(64, 32, 4, 5), (64, 64, 4, 3), (128, 64, 8, 5)],
        256: [(64, 32, 8, 3), (32, 32, 4, 3)],
    },
    query_gradient_kernel: {
        128: [(64, 32, 4, 5), (64, 64, 4, 3), (128, 64, 8, 3)],
        256: [(32, 32, 4, 3), (64, 32, 8, 3)],
    },
    key_gradient_kernel: {
        128: [(64, 32, 4, 3), (32, 64, 4, 3), (64, 64, 8, 2)],
        256: [(32, 32, 8, 2), (32, 16, 4, 2)],
    },
}
# float32 products do without tensor cores, and keep all their operands in registers.
_FLOAT32_TILES = [(32, 32, 8, 1), (16, 16, 4, 1)]
# The interpreter takes as long for a large tile as for a small one.
_INTERPRETER_TILES = [{"QUERIES": 256, "KEYS": 256}] if INTERPRETED else None


def tile_choices(kernel: Any, width: int, dtype: torch.dtype) -> list[Tiles]:
    sizes = _FLOAT32_TILES if dtype == torch.float32 else _TILES[kernel][max(128, width)]
    return [dict(zip(("QUERIES", "KEYS", "num_warps", "num_stages"), choice, strict=True)) for choice in sizes]


def _launch(kernel: Any, q: Tensor, k: Tensor, v: Tensor, seen: Visibility, *tensors: Tensor) -> None:
    rows, kv_heads, size = k.shape
    group, width = q.shape[1] // kv_heads, max(16, triton.next_power_of_2(size))
    side, length = ("KEYS", rows) if kernel is key_gradient_kernel else ("QUERIES", rows * group)
    launch(
        kernel,
        _INTERPRETER_TILES or tile_choices(kernel, width, q.dtype),
        lambda tiles: triton.cdiv(length, tiles[side]) * kv_heads,
        *(q, k, v, k.stride(0), v.stride(0), seen.positions, seen.ends, seen.path_rows, seen.path_starts),
        *(rows, seen.scale, seen.window, seen.softcap, *tensors),
        KV=kv_heads,
        GROUP=group,
        D=size,
        WIDTH=width,
    )


def _laid_out(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Keys and values that are slices of one projection's output are read in place."""
    k, v = (x if x[:1].is_contiguous() else x.contiguous() for x in (k, v))
    return q.contiguous(), k, v


def attend(q: Tensor, k: Tensor, v: Tensor, seen: Visibility, out: Tensor, log_sums: Tensor) -> None:
    """Fill `out` [N, heads, D] and `log_sums` [N, heads]."""
    _launch(attention_kernel, *_laid_out(q, k, v), seen, out, log_sums)


def differentiate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Visibility,
    out: Tensor,
    log_sums: Tensor,
    upstream: Tensor,
    q_gradient: Tensor,
    k_gradient: Tensor,
    v_gradient: Tensor,
) -> None:
    """Fill the three gradients."""
    inputs, shared = _laid_out(q, k, v), (log_sums, upstream.contiguous(), torch.empty_like(log_sums))
    _launch(query_gradient_kernel, *inputs, seen, out, *shared, q_gradient)
    _launch(key_gradient_kernel, *inputs, seen, *shared, k_gradient, v_gradient)
