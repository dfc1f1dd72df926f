"""Tree attention in Triton: one kernel forward, three backward. `__init__.py` has the mathematics.

A "query" here is one head of one row. The heads that share a key head lie side by side in a tile, so their keys are
read once, and a tile covers few rows and wastes few scores. Scores are in base 2. The rows of keys and values may be
any number of heads apart; all else is contiguous.

Every row sees the instruction's keys, so their gradient is too much work for one program. The rows are therefore cut
into spans. A key's program takes the queries of its span and the next. Each later span has programs for its
distant keys, which are among the first ancestors of its first row. The last kernel adds their partial sums in order.

As in FlashAttention, `do`, `dp`, `dq`, `dk` and `dv` are tiles of the gradients of out, p, q, k and v.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.triton_math import INTERPRETED, LOG2_E, VERY_NEGATIVE, dot, run_time_range, tanh
from .._common.tuning import Tiles, aligned, jit, launch
from .reference import AttentionMask

_kernel = jit(
    *("q", "k", "v", "out", "lse", "positions", "ends", "path_rows", "path_starts"),
    *("grad_output", "deltas", "grad_q", "grad_k", "grad_v", "partial_sums"),
)
_MIN_SPAN, _MAX_SPANS = 64, 32


@triton.jit
def _load(tensor: tl.tensor, starts: tl.tensor, D: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Load the D numbers from each start on, padded with zeros to WIDTH."""
    columns = tl.arange(0, WIDTH)[None, :]
    if D == WIDTH:
        vectors = tl.load(tensor + starts[:, None] + columns)
    else:
        vectors = tl.load(tensor + starts[:, None] + columns, mask=columns < D, other=0.0)
    return vectors


@triton.jit
def _store(tensor: tl.tensor, starts: tl.tensor, vectors: tl.tensor, valid: tl.tensor, D: tl.constexpr) -> None:
    columns = tl.arange(0, vectors.shape[1])[None, :]
    tl.store(tensor + starts[:, None] + columns, vectors, mask=valid[:, None] & (columns < D))


@triton.jit
def _queries(
    first: tl.tensor, kv_head: tl.tensor, rows: tl.tensor, KV: tl.constexpr, GROUP: tl.constexpr, QUERIES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's rows, and its offsets in an [N, heads] table. Past the end, offsets repeat the last row's."""
    query = first + tl.arange(0, QUERIES)
    row = query // GROUP
    return row, (tl.minimum(row, rows - 1).to(tl.int64) * KV + kv_head) * GROUP + query % GROUP


@triton.jit
def _key_range(
    row: tl.tensor, rows: tl.tensor, positions: tl.tensor, path_starts: tl.tensor, window: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Describe a tile's list of keys: the `depth` ancestors of its `first` row, then the tile's rows.

    The tile reads the entries from `low` to `high`.
    """
    row = tl.minimum(row, rows - 1)
    first, position = tl.min(row, 0), tl.load(positions + row).to(tl.int32)
    depth = tl.load(positions + first).to(tl.int32)
    low = 0
    if window is not None:
        low = tl.maximum(tl.min(position, 0) - window + 1, 0)
    return row, position, first, depth, tl.load(path_starts + first), low, depth + tl.max(row, 0) - first + 1


@triton.jit
def _listed_keys(entry: tl.tensor, path: tl.tensor, first: tl.tensor, depth: tl.tensor, rows: tl.tensor) -> tl.tensor:
    ancestor = tl.load(path + entry, mask=entry < depth, other=0).to(tl.int32)
    return tl.where(entry < depth, ancestor, tl.minimum(first + entry - depth, rows - 1))


@triton.jit
def _visible(row: tl.tensor, key: tl.tensor, end: tl.tensor, distance: tl.tensor, window: tl.tensor) -> tl.tensor:
    visible = (key <= row) & (row < end)
    if window is not None:
        visible &= distance < window
    return visible


@triton.jit
def _scores(qk: tl.tensor, visible: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the masked scores in base 2, and the cap's derivative at each."""
    if softcap is None:
        scores, dcap = qk * (scale * LOG2_E), 1.0
    else:
        tanh_s = tanh(qk * (scale / softcap))
        scores, dcap = tanh_s * (softcap * LOG2_E), 1 - tanh_s * tanh_s
    return tl.where(visible, scores, -float("inf")), dcap


@_kernel
def attention_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    positions: tl.tensor, ends: tl.tensor, path_rows: tl.tensor, path_starts: tl.tensor,
    rows: tl.tensor, scale: tl.tensor, window: tl.tensor, softcap: tl.tensor,
    out: tl.tensor, lse: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    kv_head = tl.program_id(0) % KV
    row, offset = _queries(tl.program_id(0) // KV * QUERIES, kv_head, rows, KV, GROUP, QUERIES)
    valid = row < rows
    row, position, first, depth, path_start, low, high = _key_range(row, rows, positions, path_starts, window)
    queries = _load(q, offset * D, D, WIDTH)
    row_max, sum_exp = tl.full([QUERIES], VERY_NEGATIVE, tl.float32), tl.full([QUERIES], 0.0, tl.float32)
    acc = tl.full([QUERIES, WIDTH], 0.0, tl.float32)
    for start in run_time_range(low, high, KEYS):
        entry = start + tl.arange(0, KEYS)
        key = _listed_keys(entry, path_rows + path_start, first, depth, rows)
        end = tl.load(ends + key, mask=entry < high, other=0).to(tl.int32)
        distance = position[:, None] - tl.load(positions + key).to(tl.int32)[None, :]
        visible = _visible(row[:, None], key[None, :], end[None, :], distance, window)
        keys = _load(k + kv_head * D, key.to(tl.int64) * k_stride * D, D, WIDTH)
        scores, _ = _scores(dot(queries, tl.trans(keys), None), visible, scale, softcap)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale, probs = tl.exp2(row_max - new_max), tl.exp2(scores - new_max[:, None])
        values = _load(v + kv_head * D, key.to(tl.int64) * v_stride * D, D, WIDTH)
        acc = dot(probs, values, acc * rescale[:, None])
        row_max, sum_exp = new_max, sum_exp * rescale + tl.sum(probs, 1)
    _store(out, offset * D, acc / sum_exp[:, None], valid, D)
    tl.store(lse + offset, row_max + tl.log2(sum_exp), mask=valid)


@_kernel
def query_gradient_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    positions: tl.tensor, ends: tl.tensor, path_rows: tl.tensor, path_starts: tl.tensor,
    rows: tl.tensor, scale: tl.tensor, window: tl.tensor, softcap: tl.tensor,
    out: tl.tensor, lse: tl.tensor, grad_output: tl.tensor, deltas: tl.tensor, grad_q: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Store `grad_q = scale * sum(p * (grad_p - delta) * k)`, and `delta = grad_output . out` for the next kernel."""
    kv_head = tl.program_id(0) % KV
    row, offset = _queries(tl.program_id(0) // KV * QUERIES, kv_head, rows, KV, GROUP, QUERIES)
    valid = row < rows
    row, position, first, depth, path_start, low, high = _key_range(row, rows, positions, path_starts, window)
    do = _load(grad_output, offset * D, D, WIDTH)
    delta = tl.sum(do.to(tl.float32) * _load(out, offset * D, D, WIDTH).to(tl.float32), 1)
    tl.store(deltas + offset, delta, mask=valid)
    queries, row_lse = _load(q, offset * D, D, WIDTH), tl.load(lse + offset)
    dq = tl.full([QUERIES, WIDTH], 0.0, tl.float32)
    for start in run_time_range(low, high, KEYS):
        entry = start + tl.arange(0, KEYS)
        key = _listed_keys(entry, path_rows + path_start, first, depth, rows)
        end = tl.load(ends + key, mask=entry < high, other=0).to(tl.int32)
        distance = position[:, None] - tl.load(positions + key).to(tl.int32)[None, :]
        visible = _visible(row[:, None], key[None, :], end[None, :], distance, window)
        keys = _load(k + kv_head * D, key.to(tl.int64) * k_stride * D, D, WIDTH)
        scores, dcap = _scores(dot(queries, tl.trans(keys), None), visible, scale, softcap)
        values = _load(v + kv_head * D, key.to(tl.int64) * v_stride * D, D, WIDTH)
        dp_minus_delta = dot(do, tl.trans(values), None) - delta[:, None]
        dq = dot(tl.exp2(scores - row_lse[:, None]) * dp_minus_delta * dcap, keys, dq)
    _store(grad_q, offset * D, dq * scale, valid, D)


@triton.jit
def _distant_keys(
    tile: tl.tensor, positions: tl.tensor, path_rows: tl.tensor, path_starts: tl.tensor,
    span: tl.tensor, max_distant: tl.tensor, KEYS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return the first row of a tile's span, its keys, which of them exist, and its first row in the partial sums."""
    tiles_per_span = (max_distant + KEYS - 1) // KEYS
    first, first_entry = (tile // tiles_per_span + 2) * span, tile % tiles_per_span * KEYS
    entry = first_entry + tl.arange(0, KEYS)
    listed = entry < tl.minimum(tl.load(positions + first).to(tl.int32), max_distant)
    key = tl.load(path_rows + tl.load(path_starts + first) + entry, mask=listed, other=0).to(tl.int32)
    return first, key, listed & (key < first - span), tile // tiles_per_span * max_distant + first_entry


@_kernel
def key_gradient_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    positions: tl.tensor, ends: tl.tensor, path_rows: tl.tensor, path_starts: tl.tensor,
    rows: tl.tensor, scale: tl.tensor, window: tl.tensor, softcap: tl.tensor,
    lse: tl.tensor, grad_output: tl.tensor, deltas: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor,
    partial_sums: tl.tensor, span: tl.tensor, later_spans: tl.tensor, max_distant: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Store `grad_v = sum(p * grad_output)` and `grad_k = scale * sum(p * (grad_p - delta) * q)`.

    A tile is [keys, queries]. The tiles of distant keys come first, and write to `partial_sums`.
    """
    kv_head, tile = tl.program_id(0) % KV, tl.program_id(0) // KV
    distant_tiles = later_spans * ((max_distant + KEYS - 1) // KEYS)
    if tile < distant_tiles:
        first, key, mask, target_row = _distant_keys(tile, positions, path_rows, path_starts, span, max_distant, KEYS)
        stop = tl.full([KEYS], 0, tl.int32) + first + span
    else:
        first = (tile - distant_tiles) * KEYS
        key = first + tl.arange(0, KEYS)
        mask, target_row, stop = key < rows, first, (key // span + 2) * span
    key_row = tl.minimum(key, rows - 1).to(tl.int64)
    end = tl.minimum(tl.load(ends + key_row, mask=mask, other=0).to(tl.int32), stop)
    position = tl.load(positions + key_row).to(tl.int32)
    keys = _load(k + kv_head * D, key_row * k_stride * D, D, WIDTH)
    values = _load(v + kv_head * D, key_row * v_stride * D, D, WIDTH)
    dk, dv = tl.full([KEYS, WIDTH], 0.0, tl.float32), tl.full([KEYS, WIDTH], 0.0, tl.float32)
    for start in run_time_range(first * GROUP, tl.max(end, 0) * GROUP, QUERIES):
        row, offset = _queries(start, kv_head, rows, KV, GROUP, QUERIES)
        distance = tl.load(positions + tl.minimum(row, rows - 1)).to(tl.int32)[None, :] - position[:, None]
        visible = _visible(row[None, :], key[:, None], end[:, None], distance, window)
        queries, do = _load(q, offset * D, D, WIDTH), _load(grad_output, offset * D, D, WIDTH)
        scores, dcap = _scores(dot(keys, tl.trans(queries), None), visible, scale, softcap)
        probs = tl.exp2(scores - tl.load(lse + offset)[None, :])
        dv = dot(probs, do, dv)
        dp_minus_delta = dot(values, tl.trans(do), None) - tl.load(deltas + offset)[None, :]
        dk = dot(probs * dp_minus_delta * dcap, queries, dk)
    # Worked out only now, since the loop has no register to spare.
    head, mask = ((target_row + tl.arange(0, KEYS)).to(tl.int64) * KV + kv_head) * D, end > 0
    if tile < distant_tiles:
        _store(partial_sums, 2 * head, dk * scale, mask, D)
        _store(partial_sums + D, 2 * head, dv, mask, D)
    else:
        _store(grad_k, head, dk * scale, mask, D)
        _store(grad_v, head, dv, mask, D)


@_kernel
def add_partial_sums_kernel(
    grad_k: tl.tensor, grad_v: tl.tensor, partial_sums: tl.tensor,
    positions: tl.tensor, ends: tl.tensor, path_rows: tl.tensor, path_starts: tl.tensor,
    span: tl.tensor, max_distant: tl.tensor, KV: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Add each distant key's partial sums to its gradients.

    A key is the same entry in every span's list. The program of the first span that it is distant from adds them all.
    """
    kv_head, tile = tl.program_id(0) % KV, tl.program_id(0) // KV
    first, key, valid, sum_row = _distant_keys(tile, positions, path_rows, path_starts, span, max_distant, KEYS)
    end = tl.load(ends + key, mask=valid & (key >= first - 2 * span), other=0).to(tl.int32)
    columns = tl.arange(0, WIDTH)[None, :]
    offset, mask = (key.to(tl.int64)[:, None] * KV + kv_head) * D + columns, (end > 0)[:, None] & (columns < D)
    dk = tl.load(grad_k + offset, mask=mask, other=0.0).to(tl.float32)
    dv = tl.load(grad_v + offset, mask=mask, other=0.0).to(tl.float32)
    sums = partial_sums + ((sum_row + tl.arange(0, KEYS)).to(tl.int64)[:, None] * KV + kv_head) * 2 * D + columns
    for row in run_time_range(first, tl.max(end, 0), span):
        dk += tl.load(sums, mask=mask & (row < end)[:, None], other=0.0)
        dv += tl.load(sums + D, mask=mask & (row < end)[:, None], other=0.0)
        sums += max_distant * KV * 2 * D
    tl.debug_barrier()  # where the tile is small, several warps read each number
    tl.store(grad_k + offset, dk, mask=mask)
    tl.store(grad_v + offset, dv, mask=mask)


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


class Spans(NamedTuple):
    """How the rows are cut into spans for the gradient of keys and values."""

    length: int  # in rows
    later: int  # how many follow the first two
    max_distant: int  # how many distant keys one of those has at most

    @classmethod
    def from_positions(cls, positions: Tensor) -> "Spans":
        """`positions` is on the host. A span is 2/3 of the deepest row or more, which bounds the partial sums."""
        rows = len(positions)
        length = max(_MIN_SPAN, triton.cdiv(rows, _MAX_SPANS), 2 * int(positions.max()) // 3 if rows else 0)
        later = max(0, triton.cdiv(rows, length) - 2)
        # The shallowest row from one span's start to the next's has just the ancestors that lie before them all.
        return cls(length, later, int(positions[length:].unfold(0, length + 1, length).amin(1).max()) if later else 0)

    def tiles(self, keys: int) -> int:
        return self.later * triton.cdiv(self.max_distant, keys)


def _launch(
    kernel: Any, count_tiles: Callable[[Tiles], int], q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, *rest: Any
) -> None:
    rows, kv_heads, head_dim = k.shape
    width = max(16, triton.next_power_of_2(head_dim))
    launch(
        kernel,
        _INTERPRETER_TILES or tile_choices(kernel, width, q.dtype),
        lambda tiles: count_tiles(tiles) * kv_heads,
        *(q, k, v, k.stride(0) // head_dim, v.stride(0) // head_dim, *mask[:4]),
        *(rows, mask.scale, mask.window, mask.softcap, *rest),
        KV=kv_heads,
        GROUP=q.shape[1] // kv_heads,
        D=head_dim,
        WIDTH=width,
    )


def _query_tiles(q: Tensor, k: Tensor) -> Callable[[Tiles], int]:
    return lambda tiles: triton.cdiv(len(q) * q.shape[1] // k.shape[1], tiles["QUERIES"])


def _align_inputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Align the inputs. Keys and values that are slices of one projection's output are read in place."""

    def readable(x: Tensor) -> Tensor:
        is_strided_by_heads = x[:1].is_contiguous() and x.stride(0) % x.shape[2] == 0
        return x if is_strided_by_heads and x.data_ptr() % 16 == 0 else aligned(x)

    return aligned(q), readable(k), readable(v)


def forward(q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, out: Tensor, lse: Tensor) -> None:
    _launch(attention_kernel, _query_tiles(q, k), *_align_inputs(q, k, v), mask, out, lse)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AttentionMask,
    out: Tensor,
    lse: Tensor,
    grad_output: Tensor,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
) -> None:
    inputs, shared = _align_inputs(q, k, v), (lse, aligned(grad_output), torch.empty_like(lse))
    _launch(query_gradient_kernel, _query_tiles(q, k), *inputs, mask, out, *shared, grad_q)
    (rows, kv_heads, head_dim), spans = k.shape, Spans.from_positions(mask.host_copy[1])
    outputs = grad_k, grad_v, lse.new_empty(spans.later * spans.max_distant, kv_heads, 2, head_dim)

    def key_tiles(tiles: Tiles) -> int:
        return spans.tiles(tiles["KEYS"]) + triton.cdiv(rows, tiles["KEYS"])

    _launch(key_gradient_kernel, key_tiles, *inputs, mask, *shared, *outputs, *spans)
    if spans.max_distant:
        launch(
            add_partial_sums_kernel,
            [{"KEYS": 16, "num_warps": 4}],
            lambda tiles: spans.tiles(tiles["KEYS"]) * kv_heads,
            *(*outputs, *mask[:4], spans.length, spans.max_distant),
            KV=kv_heads,
            D=head_dim,
            WIDTH=triton.next_power_of_2(head_dim),
        )
