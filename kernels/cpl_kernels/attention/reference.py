"""Tree attention in PyTorch, a batch of tiles at a time, and its self-check. `__init__.py` has the mathematics.

A batch's tensors are [tiles, heads, rows or keys, D], in float32 or wider. On a CPU it goes through SDPA's kernel.
Under a soft cap, which SDPA lacks, and on a GPU, where this is only the fallback, the attention is written out.
"""

from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.weak import WeakTensorKeyDictionary

from .._common import chunk_slices
from .._common.matmul import without_autocast
from .._common.self_check import FLOAT32_TOLERANCE, Comparison, compare_vectors, random_tensors
from .tree import Tree, pack_sequences

# Small tiles waste fewer scores. A GPU needs large ones, to hide the launches.
_CPU_TILE_ROWS = 64
_GPU_TILE_ROWS = 256
# On a CPU, tiles share a call until they would be padded by this many keys, or fill this many.
_MAX_PADDING, _MAX_KEYS = 48, 4096
# Every layer, forward and backward, goes through the same batches. They are cached as long as their tree lives, unless
# its sequences are so long that their masks would add up to a square.
_MAX_CACHED_SCORES = 2**23
_batches_by_tree = WeakTensorKeyDictionary()
# Called directly, because `F.scaled_dot_product_attention` does not return its log-sum-exp.
_SDPA = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_SDPA_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class AttentionMask(NamedTuple):
    """The tensors of a `Tree` that say which keys a query sees, and the options that shape its scores."""

    positions: Tensor
    ends: Tensor
    path_rows: Tensor
    path_starts: Tensor
    host_copy: Tensor
    scale: float
    window: int | None
    softcap: float | None

    @classmethod
    def from_tree(cls, tree: Tree, scale: float, window: int | None, softcap: float | None) -> "AttentionMask":
        return cls(tree.positions, tree.ends, tree.path_rows, tree.path_starts, tree.host_copy, scale, window, softcap)


class _Batch(NamedTuple):
    rows: Tensor  # [tiles, rows]
    keys: Tensor  # [tiles, keys], the rows that any query of a tile sees
    bias: Tensor  # [tiles, 1, rows, keys], 0 or -inf, to add to the scores


def forward(q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, out: Tensor, lse: Tensor) -> None:
    """Fill `out` [N, heads, D], and `lse` [N, heads] where backward needs it."""
    lse.zero_()
    with without_autocast(q):
        for rows, keys, bias in _cached_batches(mask, _compute_dtype(q)):
            tile_q, tile_k, tile_v = _to_tiles(q, rows), _to_tiles(k, keys), _to_tiles(v, keys)
            if q.is_cpu and not mask.softcap:
                tile_out, tile_lse = _SDPA(tile_q, tile_k, tile_v, attn_mask=bias, scale=mask.scale)
                lse.index_copy_(0, rows.flatten(), _to_rows(tile_lse, lse))
            else:
                tile_out = (_probs(tile_q, tile_k, bias, mask)[0] @ tile_v).view(tile_q.shape)
            out.index_copy_(0, rows.flatten(), _to_rows(tile_out, out))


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
    """Fill `grad_q`, `grad_k` and `grad_v`."""
    grad_k_sum, grad_v_sum = k.new_zeros(2, *k.shape, dtype=_compute_dtype(k))
    with without_autocast(q):
        for rows, keys, bias in _cached_batches(mask, _compute_dtype(q)):
            operands = _to_tiles(grad_output, rows), _to_tiles(q, rows), _to_tiles(k, keys), _to_tiles(v, keys)
            if q.is_cpu and not mask.softcap:
                saved = _to_tiles(out, rows), _to_tiles(lse, rows).to(bias.dtype)
                dq, dk, dv = _SDPA_BACKWARD(*operands, *saved, 0.0, False, attn_mask=bias, scale=mask.scale)
            else:
                dq, dk, dv = _backward_tiles(*operands, bias, mask)
            grad_q.index_copy_(0, rows.flatten(), _to_rows(dq, grad_q))
            # A GPU's batch is one tile, which names each key once, so a GPU too adds these in a fixed order.
            grad_k_sum.index_add_(0, keys.flatten(), _to_rows(dk, grad_k_sum))
            grad_v_sum.index_add_(0, keys.flatten(), _to_rows(dv, grad_v_sum))
    grad_k.copy_(grad_k_sum)
    grad_v.copy_(grad_v_sum)


def _probs(q: Tensor, k: Tensor, bias: Tensor, mask: AttentionMask) -> tuple[Tensor, Tensor | None]:
    """Return the softmax [tiles, kv_heads, group * rows, keys], and under a cap the tanh that made its scores."""
    scores = _fold_groups(q, k) @ k.mT
    tanh = scores.mul_(mask.scale / mask.softcap).tanh_() if mask.softcap else None
    masked = torch.add(bias, scores.view(*q.shape[:3], -1), alpha=mask.softcap or mask.scale)
    return masked.softmax(3).view(scores.shape), tanh


def _backward_tiles(
    grad_output: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: AttentionMask
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v, through `grad_scores = p * (grad_p - sum(p * grad_p))`."""
    (probs, tanh), grad_output = _probs(q, k, bias, mask), _fold_groups(grad_output, k)
    grad_scores = (grad_output @ v.mT).mul_(probs)
    grad_scores.addcmul_(probs, grad_scores.sum(3, keepdim=True), value=-1)
    if tanh is not None:
        grad_scores.mul_(1 - tanh.square_())
    grad_q, grad_k = (grad_scores @ k).view(q.shape), grad_scores.mT @ _fold_groups(q, k)
    return grad_q.mul_(mask.scale), grad_k.mul_(mask.scale), probs.mT @ grad_output


def _cached_batches(mask: AttentionMask, dtype: torch.dtype) -> Iterable[_Batch]:
    cache, key = _batches_by_tree.setdefault(mask.host_copy, {}), (mask.window, mask.ends.device, dtype)
    if key not in cache and sum(mask.host_copy[1].tolist()) <= _MAX_CACHED_SCORES:
        cache[key] = list(_batches(mask, dtype))
    return cache.get(key) or _batches(mask, dtype)


def _batches(mask: AttentionMask, dtype: torch.dtype) -> Iterator[_Batch]:
    (path_starts, positions), tiles = mask.host_copy.tolist(), []
    for chunk in chunk_slices(len(positions), _CPU_TILE_ROWS if mask.ends.is_cpu else _GPU_TILE_ROWS):
        before_window = max(0, min(positions[chunk]) - mask.window + 1) if mask.window else 0
        start, rows = path_starts[chunk.start], torch.arange(chunk.start, chunk.stop, device=mask.ends.device)
        ancestors = mask.path_rows[start + before_window : start + positions[chunk.start]]
        tiles.append((rows, torch.cat([ancestors, rows])))
    tiles.sort(key=lambda tile: (len(tile[0]), len(tile[1])))
    while tiles:
        batch = [tiles.pop()]
        height, width = map(len, batch[0])
        max_tiles = _MAX_KEYS // width if mask.ends.is_cpu else 1
        while tiles and len(batch) < max_tiles:
            next_height, next_width = map(len, tiles[-1])
            if next_height != height or next_width + _MAX_PADDING < width:
                break
            batch.append(tiles.pop())
        rows = torch.stack([rows for rows, _ in batch])
        keys = pad_sequence([keys for _, keys in batch], batch_first=True, padding_value=-1)
        row, key = rows[:, None, :, None], keys[:, None, None, :]
        visible = (key >= 0) & (key <= row) & (row < mask.ends[key])
        if mask.window:
            visible &= mask.positions[row] - mask.positions[key] < mask.window
        yield _Batch(rows, keys.clamp(min=0), torch.where(visible, 0.0, -torch.inf).to(dtype))


def _compute_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _to_tiles(x: Tensor, rows: Tensor) -> Tensor:
    """Gather [N, heads, ...] into [tiles, heads, rows, ...]."""
    return x.index_select(0, rows.flatten()).to(_compute_dtype(x)).unflatten(0, rows.shape).transpose(1, 2)


def _to_rows(tiles: Tensor, like: Tensor) -> Tensor:
    return tiles.transpose(1, 2).flatten(0, 1).to(like.dtype)


def _fold_groups(q: Tensor, k: Tensor) -> Tensor:
    """Stack the query heads that share a key head, so that they take one product with their keys."""
    return q.reshape(*k.shape[:2], -1, q.shape[3])


def check_attention(
    device: torch.device,
    large: bool,
    dtype: torch.dtype,
    heads: int,
    head_dim: int,
    kv_heads: int,
    has_window: bool,
    has_softcap: bool,
) -> Iterator[Comparison]:
    # Prompts with a common start and two answers each. Even the small tree has distant keys in two spans.
    prompts, answer = ((45, 290, 50, 180, 40, 300, 55, 270), 47) if large else ((3, 8, 66, 5, 12, 9, 4), 7)
    sequences = [[0] * 3 + [prompt] * prompt + [side] * answer for prompt in prompts for side in (1, 2)]
    tree = pack_sequences(sequences, device)
    window = max(tree.lengths) // 2 if has_window else None
    mask = AttentionMask.from_tree(tree, head_dim**-0.5, window, 2.0 if has_softcap else None)
    shapes = [(len(tree.tokens), count, head_dim) for count in (heads, kv_heads, kv_heads, heads)]

    def run(kernels: ModuleType, q: Tensor, k: Tensor, v: Tensor, grad_output: Tensor) -> list[Tensor]:
        out, *grads = map(torch.empty_like, (q, q, k, v))
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        kernels.forward(q, k, v, mask, out, lse)
        kernels.backward(q, k, v, mask, out, lse, grad_output, *grads)
        return [out, *grads]

    # A query with two or three keys has a gradient that can cancel, while the error from the rounded `out` stays.
    min_tolerance = max(FLOAT32_TOLERANCE, 6 * torch.finfo(dtype).eps)
    yield compare_vectors("attention", run, random_tensors(shapes, device, dtype), min_tolerance)
