"""Log-probabilities in PyTorch, what both backends share, and the self-check. `__init__.py` has the mathematics."""

from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from .._common import chunk_slices
from .._common.matmul import mm_float32, onednn_linear, uses_onednn
from .._common.self_check import Comparison, compare_entries, random_tensors

IGNORE_INDEX = -100
NUM_STATS = 3
# Most of `grad_logits` would underflow in float16, so the head stores it times this. Other dtypes lose nothing by it.
GRAD_SCALE = 2.0**14

# A GPU multiplies large chunks of logits faster. On a CPU the chunk should stay in cache from one product to the next.
GPU_SCRATCH_BYTES = 640 * 2**20
CPU_SCRATCH_BYTES = 16 * 2**20
_CHUNK_ALIGNMENT = 128
_HEAD_ROWS_AT_ONCE = 2048
# In PyTorch each step is a separate pass, so on a CPU a group of rows should stay in cache between the steps.
# On a GPU the group only bounds the float32 copy, and has to be large enough to hide the launches.
_CPU_GROUP_ELEMENTS = 2**21
_GPU_GROUP_ELEMENTS = 2**25


class Softmax(NamedTuple):
    temperature: float
    smoothing: float
    softcap: float | None = None

    def cap_(self, logits: Tensor) -> Tensor:
        """Apply the soft cap, if there is one, to float32 logits in place."""
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits

    def cap_derivative(self, capped: Tensor) -> Tensor | None:
        return 1 - (capped / self.softcap).square_() if self.softcap else None

    def shift_(self, logits: Tensor, row_max: Tensor) -> Tensor:
        """Turn logits into (logits - row_max) / temperature, in place."""
        logits.sub_(row_max)
        return logits if self.temperature == 1 else logits.div_(self.temperature)


class Scores(NamedTuple):
    logprobs: Tensor  # [N]
    stats: Tensor  # [N, NUM_STATS]: the largest logit, the sum of exponentials, and the target's probability

    @classmethod
    def empty(cls, targets: Tensor) -> "Scores":
        logprobs = targets.new_empty(targets.numel(), dtype=torch.float32)
        return cls(logprobs, targets.new_empty(targets.numel(), NUM_STATS, dtype=torch.float32))

    def rows(self, rows: slice) -> "Scores":
        return Scores(self.logprobs[rows], self.stats[rows])


def chunk_length(length: int, bytes_each: int, device: torch.device) -> int:
    """Return the length that cuts one side of the logits into the fewest, near-equal chunks that fit the scratch."""
    budget = CPU_SCRATCH_BYTES if device.type == "cpu" else GPU_SCRATCH_BYTES
    longest = max(1, budget // max(1, bytes_each))
    if length <= longest:
        return max(1, length)
    unit = _CHUNK_ALIGNMENT if longest >= _CHUNK_ALIGNMENT else 1
    chunks = -(-length // (longest // unit * unit))
    return -(-length // (chunks * unit)) * unit


def logits_into(scratch: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if uses_onednn(hidden):  # oneDNN allocates the result itself
        return onednn_linear(hidden, weight, bias)
    out = scratch[: len(hidden) * len(weight)].view(len(hidden), len(weight))
    return torch.mm(hidden, weight.T, out=out) if bias is None else torch.addmm(bias, hidden, weight.T, out=out)


def _row_groups(logits: Tensor) -> list[slice]:
    elements = _CPU_GROUP_ELEMENTS if logits.is_cpu else _GPU_GROUP_ELEMENTS
    return chunk_slices(len(logits), max(1, elements // logits.shape[1]))


def forward(logits: Tensor, targets: Tensor, softmax: Softmax, out: Scores) -> None:
    """Fill `out` from logits [N, V], which stay untouched."""
    for rows in _row_groups(logits):
        z, target = softmax.cap_(logits[rows].to(torch.float32, copy=True)), targets[rows, None]
        column = target.clamp(0, z.shape[1] - 1)
        row_max = z.amax(1, keepdim=True)
        smoothed = z_target = softmax.shift_(z, row_max).gather(1, column).masked_fill_(column != target, torch.nan)
        if softmax.smoothing:
            smoothed = (1 - softmax.smoothing) * z_target + softmax.smoothing * z.mean(1, keepdim=True)
        sum_exp = z.exp_().sum(1, keepdim=True)
        out.logprobs[rows] = (smoothed - sum_exp.log()).masked_fill_(target == IGNORE_INDEX, 0)[:, 0]
        out.stats[rows] = torch.cat([row_max, sum_exp, z_target.exp() / sum_exp], dim=1)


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
    """Fill `grad_logits` with `scale * ((1 - e) * onehot(t) + e / V - p)`, for the classes from `first_class` on.

    Each row has its entry in `scales`. `grad_logits` may be `logits` itself.
    """
    scales = scales.masked_fill((targets < 0) | (targets >= vocab), torch.nan)
    for rows in _row_groups(logits):
        row_max, sum_exp, target_prob = stats[rows, :, None].unbind(1)
        target, scale, grad = targets[rows, None], scales[rows, None], grad_logits[rows]
        if grad.dtype != torch.float32:
            grad = torch.empty_like(grad, dtype=torch.float32)
        dcap = softmax.cap_derivative(softmax.cap_(grad.copy_(logits[rows])))
        softmax.shift_(grad, row_max).clamp_max_(0).exp_().mul_(-scale / sum_exp)
        column = (target - first_class).clamp(0, grad.shape[1] - 1)
        grad_target = scale * (1 - softmax.smoothing - target_prob)
        grad.scatter_(1, column, torch.where(column == target - first_class, grad_target, grad.gather(1, column)))
        if softmax.smoothing:
            grad.add_(scale * (softmax.smoothing / vocab))
        if dcap is not None:
            grad.mul_(dcap)
        # Filled, not multiplied by 0: padding may hold NaN.
        grad_logits[rows] = grad.masked_fill_(target == IGNORE_INDEX, 0)


def forward_backward(logits: Tensor, targets: Tensor, softmax: Softmax, scale: float, out: Scores) -> None:
    """Fill `out`, and overwrite the logits with their gradient times `scale`. Triton does both in one kernel."""
    forward(logits, targets, softmax, out)
    backward(logits, targets, out.stats, torch.full_like(out.logprobs, scale), softmax, 0, logits.shape[1], logits)


def linear_forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    softmax: Softmax,
    out: Scores,
    grad_hidden: Tensor | None,
) -> None:
    """Fill `out` from hidden [N, H], and `grad_hidden`, if given, with each log-probability's derivative by its row.

    A chunk of whole rows that fits a CPU's cache has too few rows to multiply fast, and reads the whole head again.
    So the rows go through chunks of classes together, keeping a running softmax and its weighted sum of the head's
    rows, as FlashAttention does. The target stays out of both sums, so nothing cancels when its probability is near 1.
    """
    for rows in chunk_slices(len(hidden), _HEAD_ROWS_AT_ONCE):
        grad_rows = None if grad_hidden is None else grad_hidden[rows]
        _linear_forward_rows(hidden[rows], weight, bias, targets[rows, None], softmax, out.rows(rows), grad_rows)


def _linear_forward_rows(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    softmax: Softmax,
    out: Scores,
    grad_hidden: Tensor | None,
) -> None:
    temperature, smoothing, softcap = softmax
    vocab = len(weight)
    # These are [N, 1]. The maximum starts finite, since -inf minus -inf is NaN. A target in no chunk stays NaN.
    row_max, target_logit, sum_exp_others, logit_sum = (
        torch.full_like(targets, start, dtype=torch.float32)
        for start in (torch.finfo(torch.float32).min, torch.nan, 0, 0)
    )
    if grad_hidden is not None:
        grad_hidden.zero_()
        # The sum of the head's rows, for smoothing. A cap weighs them differently for each row of the input.
        weight_sum = grad_hidden.new_zeros(len(hidden) if softcap and smoothing else 1, weight.shape[1])
    copies = 1 if hidden.dtype == torch.float32 else 2  # 16-bit logits are widened, then narrowed again
    step = chunk_length(vocab, len(hidden) * 4 * copies, hidden.device)
    scratch = hidden.new_empty(len(hidden) * step)
    for classes in chunk_slices(vocab, step):
        chunk = logits_into(scratch, hidden, weight[classes], None if bias is None else bias[classes]).float()
        dcap = softmax.cap_derivative(softmax.cap_(chunk))
        if smoothing:
            logit_sum += chunk.sum(1, keepdim=True)
        old_max, row_max = row_max, torch.maximum(row_max, chunk.amax(1, keepdim=True))
        column = targets.clamp(classes.start, classes.stop - 1) - classes.start
        gathered, is_target = chunk.gather(1, column), column + classes.start == targets
        target_logit = torch.where(is_target, gathered, target_logit)
        chunk.scatter_(1, column, gathered.masked_fill(is_target, -torch.inf))
        softmax.shift_(chunk, row_max).exp_()
        rescale = softmax.shift_(old_max, row_max).exp_()
        sum_exp_others = sum_exp_others * rescale + chunk.sum(1, keepdim=True)
        if grad_hidden is not None:
            _add_product(grad_hidden.mul_(rescale), chunk if dcap is None else chunk.mul_(dcap), weight[classes])
            if smoothing and dcap is None:
                weight_sum += weight[classes].sum(0, dtype=torch.float32)
            elif smoothing and dcap is not None:
                _add_product(weight_sum, dcap, weight[classes])

    target_dcap = softmax.cap_derivative(target_logit)
    smoothed = z_target = softmax.shift_(target_logit, row_max)
    sum_exp = sum_exp_others + z_target.exp()
    torch.cat([row_max, sum_exp, z_target.exp() / sum_exp], dim=1, out=out.stats)
    if smoothing:
        smoothed = (1 - smoothing) * z_target + smoothing * softmax.shift_(logit_sum / vocab, row_max)
    ignored = targets == IGNORE_INDEX
    out.logprobs.copy_((smoothed - sum_exp.log()).masked_fill_(ignored, 0)[:, 0])
    if grad_hidden is not None:
        grad_target = (sum_exp_others / sum_exp - smoothing) * (1 if target_dcap is None else target_dcap)
        grad_hidden.div_(-sum_exp).addcmul_(weight[targets[:, 0].clamp(0, vocab - 1)], grad_target)
        if smoothing:
            grad_hidden.add_(weight_sum, alpha=smoothing / vocab)
        grad_hidden.div_(temperature).masked_fill_(ignored, 0)


def _add_product(total: Tensor, coefficients: Tensor, weight: Tensor) -> None:
    if uses_onednn(weight):
        total.add_(onednn_linear(coefficients, weight.T))
    elif weight.dtype == torch.float32:
        total.addmm_(coefficients, weight)
    else:
        scaled = coefficients.mul_(GRAD_SCALE).to(weight.dtype)
        total.add_(mm_float32(scaled, weight), alpha=1 / GRAD_SCALE)


def check_logprobs(
    device: torch.device, large: bool, dtype: torch.dtype, vocab: int, has_smoothing: bool, has_softcap: bool
) -> Iterator[Comparison]:
    logits = 4 * random_tensors([(4, vocab)], device, dtype)[0]
    targets = torch.tensor([0, vocab - 1, IGNORE_INDEX, vocab // 2], device=device)
    scale = 1024.0
    scales = torch.full_like(targets, scale, dtype=torch.float32)
    softmax = Softmax(temperature=0.8, smoothing=0.1 if has_smoothing else 0.0, softcap=6.0 if has_softcap else None)

    def run(kernels: ModuleType) -> list[Tensor]:
        scores, grad_logits = Scores.empty(targets), torch.empty_like(logits)
        kernels.forward(logits, targets, softmax, scores)
        kernels.backward(logits, targets, scores.stats, scales, softmax, 0, vocab, grad_logits)
        fused_scores, fused_grad_logits = Scores.empty(targets), logits.clone()
        kernels.forward_backward(fused_grad_logits, targets, softmax, scale, fused_scores)
        return [grad_logits, scores.logprobs, fused_grad_logits, fused_scores.logprobs]

    # `atol` allows for entries that nearly cancel against the smoothing's 0.1 / vocab.
    yield compare_entries("log-probabilities or their gradient", run, atol=1e-3 + 1e-2 / vocab)
