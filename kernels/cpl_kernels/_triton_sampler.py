"""The sampler's one pass over the logits. `layers.block_weights` says what it gives."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._triton_maths import FAR_BELOW, INTERPRETED, run_time_range, tanh
from ._tuning import launch

# The interpreter takes as long for a large tile as for a small one.
_CHOICES = [{"BLOCKS": 256}] if INTERPRETED else [{"BLOCKS": 8, "num_warps": 4}, {"BLOCKS": 16, "num_warps": 8}]
_COLUMNS = tl.constexpr(128)


@triton.jit
def _capped(logits: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    if softcap is not None:
        logits = tl.where(logits == -float("inf"), logits, softcap * tanh(logits / softcap))
    return logits


# One binary serves every vocabulary, so it can be checked before a tokenizer is read.
@triton.jit(do_not_specialize=["count", "stride", "vocab", "width"])
def block_weights_kernel(
    logits: tl.tensor, peaks: tl.tensor, sums: tl.tensor, count: tl.tensor, stride: tl.tensor, vocab: tl.tensor,
    width: tl.tensor, temperature: tl.tensor, softcap: tl.tensor, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """`count` is the number of blocks in all rows."""
    block, across = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS), (vocab + width - 1) // width
    first = block % across * width
    starts, lengths = logits + (block // across).to(tl.int64) * stride + first, tl.minimum(width, vocab - first)
    peak, total = tl.full([BLOCKS], FAR_BELOW, tl.float32), tl.full([BLOCKS], 0.0, tl.float32)
    for start in run_time_range(0, width, _COLUMNS):
        column = start + tl.arange(0, _COLUMNS)[None, :]
        inside = (block < count)[:, None] & (column < lengths[:, None])
        values = tl.load(starts[:, None] + column, mask=inside, other=-float("inf")).to(tl.float32)
        raised = tl.maximum(peak, tl.max(values, 1))
        top = _capped(raised, softcap)
        added = tl.sum(tl.exp((_capped(values, softcap) - top[:, None]) / temperature), 1)
        peak, total = raised, total * tl.exp((_capped(peak, softcap) - top) / temperature) + added
    tl.store(peaks + block, peak, mask=block < count)
    tl.store(sums + block, total, mask=block < count)


def block_weights(logits: Tensor, width: int, temperature: float, softcap: float | None) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    peaks, sums = (logits.new_empty(rows, triton.cdiv(vocab, width), dtype=torch.float32) for _ in range(2))
    numbers = float(temperature), softcap and float(softcap)
    arguments = logits, peaks, sums, peaks.numel(), logits.stride(0), vocab, width, *numbers
    launch(block_weights_kernel, _CHOICES, lambda tiles: triton.cdiv(peaks.numel(), tiles["BLOCKS"]), *arguments)
    return peaks, sums
