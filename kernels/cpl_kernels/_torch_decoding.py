"""A decode step's two pieces in PyTorch: the twins of `_triton_decode` and `_triton_sampler`."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakTensorKeyDictionary

from ._listing import Listing

# Prompts share a call while their lists are this close to the longest. A CPU's gathered keys should stay in cache.
_LEAST_FILLED = 0.85
_MOST_CPU_KEYS, _MOST_GPU_KEYS = 2048, 65_536
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # it plans for every shape
_plan_of_step = WeakTensorKeyDictionary()  # all layers go through the same


class _Batch(NamedTuple):
    queries: Tensor  # [prompts, kv_heads, lanes * group], places among the heads of all rows
    keys: Tensor  # [prompts * keys], rows of the cache
    mask: Tensor  # [prompts, 1, lanes * group, keys], to add to the scores


def attend(q: Tensor, cache: Tensor, listing: Listing) -> Tensor:
    """Each step must bring a new `listing.positions`, which may be a view of the same buffer."""
    if listing.positions not in _plan_of_step:
        batches = list(_batches(listing, q, cache.shape[2]))
        order = torch.cat([batch.queries.flatten() for batch in batches]).argsort()
        _plan_of_step[listing.positions] = batches, order[: q.shape[0] * q.shape[1]]
    (batches, order), mixed = _plan_of_step[listing.positions], []
    heads = torch.cat([q, q[:1]]).flatten(0, 1)
    with nullcontext() if q.is_cpu else sdpa_kernel(_NOT_CUDNN):
        for queries, keys, mask in batches:
            k, v = cache.index_select(0, keys).to(q.dtype).view(len(mask), -1, *cache.shape[1:]).permute(2, 0, 3, 1, 4)
            mixed.append(F.scaled_dot_product_attention(torch.embedding(heads, queries), k, v, mask).flatten(0, 2))
    return torch.cat(mixed).index_select(0, order).view(q.shape)


def _batches(listing: Listing, q: Tensor, kv_heads: int) -> Iterator[_Batch]:
    """A shorter list repeats its last row, unseen. The lanes that a prompt lacks are a spare query after the last."""
    lengths = listing.shared + listing.lanes * (listing.positions - listing.shared + 1)
    length_of, lanes_of = lengths.tolist(), listing.lanes.tolist()
    waiting = sorted((row for row, lane in enumerate(listing.lane.tolist()) if not lane), key=length_of.__getitem__)
    heads = torch.arange(q.shape[1], device=q.device).view(kv_heads, 1, -1)
    while waiting:
        together = [waiting.pop()]
        longest = length_of[together[0]]
        most = (_MOST_CPU_KEYS if q.is_cpu else _MOST_GPU_KEYS) // longest
        while waiting and len(together) < most and length_of[waiting[-1]] >= _LEAST_FILLED * longest:
            together.append(waiting.pop())
        first = torch.tensor(together, device=q.device)[:, None, None]
        slot, shared, lanes = torch.arange(longest, device=q.device), listing.shared[first], listing.lanes[first]
        lane = torch.arange(max(lanes_of[row] for row in together), device=q.device)[:, None]
        visible = (slot < lengths[first]) & ((slot < shared) | ((slot - shared) % lanes == lane % lanes))
        yield _Batch(
            ((first + lane).where(lane < lanes, len(q))[:, None] * q.shape[1] + heads).flatten(2),
            listing.rows[listing.starts[first] + slot.minimum(lengths[first] - 1)].flatten(),
            torch.where(visible, 0.0, -torch.inf).to(q.dtype).repeat_interleave(heads.shape[2], 1)[:, None],
        )


def block_weights(logits: Tensor, width: int, temperature: float) -> tuple[Tensor, Tensor]:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    blocks = F.pad(wide, (0, -logits.shape[1] % width), value=-torch.inf).unflatten(1, (-1, width))
    peaks = blocks.amax(2).clamp_(min=-1e30)  # finite, since -inf minus -inf is NaN
    return peaks, blocks.sub_(peaks[:, :, None]).div_(temperature).exp_().sum(2)
