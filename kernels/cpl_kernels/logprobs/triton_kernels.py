"""Log-probabilities in Triton. `__init__.py` has the mathematics, and `reference.py` describes each function.

A row's classes are adjacent. Where the vocabulary is a multiple of 8, the kernels load and store 16 bytes at once, so
each row must start at a multiple of 16 bytes. Inputs that do not are copied. Targets, scales and scores are contiguous.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common import chunk_slices
from .._common.matmul import mm_float32
from .._common.triton_math import LOG2_E, VERY_NEGATIVE, tanh
from .._common.tuning import aligned, jit
from .reference import GRAD_SCALE, IGNORE_INDEX, NUM_STATS, Scores, Softmax, chunk_length, logits_into

NUM_WARPS = 16
# A tile is VECTORS vectors of VEC adjacent classes. A vector of 16-bit logits is one 16-byte load by one thread.
VECTORS = tl.constexpr(1024)
VEC = tl.constexpr(8)
TILE = tl.constexpr(VECTORS.value * VEC.value)

_IGNORE_INDEX = tl.constexpr(IGNORE_INDEX)
_NUM_STATS = tl.constexpr(NUM_STATS)
_LOWEST_FLOAT = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def _row(matrix: tl.tensor, offset: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    row = matrix + offset
    if VOCAB % VEC.value == 0:
        row = tl.multiple_of(row, 16)
    return row


@triton.jit
def _softcap(logits: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the logits in float32 under the soft cap, if there is one, and the cap's derivative at each."""
    capped, dcap = logits.to(tl.float32), 1.0
    if softcap is not None:
        tanh_x = tanh(capped / softcap)
        capped, dcap = tanh_x * softcap, 1 - tanh_x * tanh_x
    return capped, dcap


@triton.jit
def _forward_row(
    row: tl.tensor, target: tl.tensor, inv_temperature: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor,
    logprob: tl.tensor, stats: tl.tensor, VOCAB: tl.constexpr, SMOOTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Store one row's log-probability and stats, and return the stats."""
    to_base2 = inv_temperature * LOG2_E
    tile = tl.arange(0, VECTORS)[:, None] * VEC + tl.arange(0, VEC)[None, :]
    # Each vector keeps a running maximum, so the loop has no barrier. It starts finite: -inf minus -inf is NaN.
    maxima = tl.full([VECTORS], _LOWEST_FLOAT, tl.float32)
    exp_sums = tl.full([VECTORS], 0.0, tl.float32)
    logit_sums = tl.full([VECTORS], 0.0, tl.float32)
    for start in range(0, VOCAB, TILE):
        mask = start + tile < VOCAB
        logits, _ = _softcap(tl.load(row + start + tile, mask=mask, other=-float("inf")), softcap)
        if softcap is not None:  # the cap has made the padding finite
            logits = tl.where(mask, logits, -float("inf"))
        new_maxima = tl.maximum(maxima, tl.max(logits, 1))
        # The clamp changes no result. Without it, the product overflows, and the interpreter warns.
        exp_sums *= tl.exp2(tl.maximum(maxima - new_maxima, VERY_NEGATIVE) * to_base2)
        exp_sums += tl.sum(tl.exp2((logits - new_maxima[:, None]) * to_base2), 1)
        maxima = new_maxima
        if SMOOTH:
            logit_sums += tl.sum(tl.where(mask, logits, 0.0), 1)
    row_max = tl.max(maxima, 0)
    sum_exp = tl.sum(exp_sums * tl.exp2(tl.maximum(maxima - row_max, VERY_NEGATIVE) * to_base2), 0)

    in_range = (target >= 0) & (target < VOCAB)
    target_logit, _ = _softcap(tl.load(row + target, mask=in_range, other=0.0), softcap)
    shifted = tl.where(in_range, target_logit - row_max, float("nan"))
    target_prob = tl.exp2(shifted * to_base2) / sum_exp
    if SMOOTH:
        shifted = (1 - smoothing) * shifted + smoothing * (tl.sum(logit_sums, 0) / VOCAB - row_max)
    tl.store(logprob, tl.where(target == _IGNORE_INDEX, 0.0, shifted * inv_temperature - tl.log(sum_exp)))
    tl.store(stats, row_max)
    tl.store(stats + 1, sum_exp)
    tl.store(stats + 2, target_prob)
    return row_max, sum_exp, target_prob


@triton.jit
def _grad_logits(
    logits: tl.tensor, classes: tl.tensor, target: tl.tensor,
    row_max: tl.tensor, sum_exp: tl.tensor, target_prob: tl.tensor, scale: tl.tensor,
    inv_temperature: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor, VOCAB: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return `scale * ((1 - e) * onehot(t) + e / V - p) * dcap` for one tile of a row."""
    scale = tl.where((target >= 0) & (target < VOCAB), scale, float("nan"))
    logits, dcap = _softcap(logits, softcap)
    grad = tl.exp2(tl.minimum(logits - row_max, 0.0) * (inv_temperature * LOG2_E)) * (-scale / sum_exp)
    grad = tl.where(classes == target.to(tl.int32), scale * (1 - smoothing - target_prob), grad)
    return tl.where(target == _IGNORE_INDEX, 0.0, (grad + scale * smoothing / VOCAB) * dcap)


@jit()
def logprobs_kernel(
    logits: tl.tensor, row_stride: tl.tensor, targets: tl.tensor,
    inv_temperature: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor,
    logprobs: tl.tensor, stats: tl.tensor, VOCAB: tl.constexpr, SMOOTH: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)  # rows times classes can pass 2^31
    row = _row(logits, index * row_stride, VOCAB)
    target = tl.load(targets + index)
    if target == _IGNORE_INDEX:  # padding is often most of a batch: do not read it
        tl.store(logprobs + index, 0.0)
        for field in tl.static_range(_NUM_STATS):
            tl.store(stats + index * _NUM_STATS + field, 1.0)
    else:
        logprob, row_stats = logprobs + index, stats + index * _NUM_STATS
        _forward_row(row, target, inv_temperature, smoothing, softcap, logprob, row_stats, VOCAB, SMOOTH)


@jit()
def logprobs_forward_backward_kernel(
    logits: tl.tensor, row_stride: tl.tensor, targets: tl.tensor,
    inv_temperature: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor, scale: tl.tensor,
    logprobs: tl.tensor, stats: tl.tensor, VOCAB: tl.constexpr, SMOOTH: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row = _row(logits, index * row_stride, VOCAB)
    target = tl.load(targets + index)
    row_max, sum_exp, target_prob = _forward_row(
        row, target, inv_temperature, smoothing, softcap, logprobs + index, stats + index * _NUM_STATS, VOCAB, SMOOTH
    )
    tl.debug_barrier()  # every thread must have read the target's logit before one overwrites it
    # Last tile first: it is the likeliest to be in cache still.
    for done in range(0, VOCAB, TILE):
        classes = (VOCAB - 1) // TILE * TILE - done + tl.arange(0, TILE)
        tile = tl.load(row + classes, mask=classes < VOCAB, other=-float("inf"))
        grad = _grad_logits(
            tile, classes, target, row_max, sum_exp, target_prob, scale, inv_temperature, smoothing, softcap, VOCAB
        )
        tl.store(row + classes, grad, mask=classes < VOCAB)


@jit()
def logprobs_backward_kernel(
    logits: tl.tensor, row_stride: tl.tensor, targets: tl.tensor, stats: tl.tensor, scales: tl.tensor,
    inv_temperature: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor, first_class: tl.tensor, width: tl.tensor,
    grad_logits: tl.tensor, grad_stride: tl.tensor, VOCAB: tl.constexpr,
) -> None:  # fmt: skip
    if VOCAB % VEC.value == 0:
        width = width // VEC * VEC  # the same, but now the compiler knows that no mask ends within a vector
    # One program a tile, in memory order.
    tiles = (width + TILE - 1) // TILE
    index = (tl.program_id(0) // tiles).to(tl.int64)
    columns = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    target = tl.load(targets + index)
    needed = columns < tl.where(target == _IGNORE_INDEX, 0, width)
    tile = tl.load(_row(logits, index * row_stride, VOCAB) + columns, mask=needed, other=-float("inf"))
    stats += index * _NUM_STATS
    row_max, sum_exp, target_prob = tl.load(stats), tl.load(stats + 1), tl.load(stats + 2)
    scale = tl.load(scales + index)
    classes = first_class + columns
    grad = _grad_logits(
        tile, classes, target, row_max, sum_exp, target_prob, scale, inv_temperature, smoothing, softcap, VOCAB
    )
    tl.store(_row(grad_logits, index * grad_stride, VOCAB) + columns, grad, mask=columns < width)


def _aligned_rows(logits: Tensor, vocab: int) -> Tensor:
    is_vectorised = vocab % VEC.value == 0
    is_aligned = logits.data_ptr() % 16 == 0 and logits.stride(0) % VEC.value == 0
    return aligned(logits) if is_vectorised and not is_aligned else logits


def _options(softmax: Softmax) -> tuple[float, float, float | None]:
    return 1 / softmax.temperature, softmax.smoothing, softmax.softcap


def forward(logits: Tensor, targets: Tensor, softmax: Softmax, out: Scores) -> None:
    rows, vocab = logits.shape
    logits = _aligned_rows(logits, vocab)
    arguments = logits, logits.stride(0), targets, *_options(softmax), out.logprobs, out.stats
    with torch.cuda.device_of(logits):
        logprobs_kernel[(rows,)](*arguments, VOCAB=vocab, SMOOTH=softmax.smoothing > 0, num_warps=NUM_WARPS)


def forward_backward(logits: Tensor, targets: Tensor, softmax: Softmax, scale: float, out: Scores) -> None:
    rows, vocab = logits.shape
    arguments = logits, logits.stride(0), targets, *_options(softmax), scale, out.logprobs, out.stats
    with torch.cuda.device_of(logits):
        logprobs_forward_backward_kernel[(rows,)](
            *arguments, VOCAB=vocab, SMOOTH=softmax.smoothing > 0, num_warps=NUM_WARPS
        )


def backward(
    logits: Tensor,
    targets: Tensor,
    stats: Tensor,
    scales: Tensor,
    softmax: Softmax,
    first_class: int,
    vocab: int,
    grad_logits: Tensor,
) -> None:
    """If `vocab` is a multiple of 8, the number of classes in `logits` must be one too."""
    rows, width = logits.shape
    logits = _aligned_rows(logits, vocab)
    inputs = logits, logits.stride(0), targets, stats, scales, *_options(softmax), first_class, width
    with torch.cuda.device_of(logits):
        logprobs_backward_kernel[(rows * triton.cdiv(width, TILE.value),)](
            *inputs, grad_logits, grad_logits.stride(0), VOCAB=vocab, num_warps=NUM_WARPS
        )


def linear_forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    softmax: Softmax,
    out: Scores,
    grad_hidden: Tensor | None,
) -> None:
    """Each chunk of rows takes one product for its logits, one kernel, and one product for `grad_hidden`."""
    step = chunk_length(len(hidden), len(weight) * hidden.element_size(), hidden.device)
    scratch = hidden.new_empty(step * len(weight))
    for rows in chunk_slices(len(hidden), step):
        logits = logits_into(scratch, hidden[rows], weight, bias)
        if grad_hidden is None:
            forward(logits, targets[rows], softmax, out.rows(rows))
        else:
            forward_backward(logits, targets[rows], softmax, GRAD_SCALE, out.rows(rows))
            grad_logits = logits  # overwritten in place
            torch.div(mm_float32(grad_logits, weight), GRAD_SCALE * softmax.temperature, out=grad_hidden[rows])
