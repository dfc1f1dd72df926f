"""Log-probabilities of target tokens: from logits, or from hidden states with the head fused in.

With z = logits / temperature, p = softmax(z), target t, label smoothing e and V classes:

    logprob        = (1 - e) * log p[t] + e * mean(log p)
    d logprob / dz = (1 - e) * onehot(t) + e / V - p

Under a soft cap c, a logit x first becomes c * tanh(x / c), and its derivative is multiplied by 1 - tanh^2.

Forward saves three float32 `stats` for each row, from which backward can rebuild any slice of that derivative: the
largest logit, the sum of exp((logit - largest) / temperature), and p[t]. The first two stay apart because adding them
up would round the sum away beside a logit of 10,000. The fused head recomputes its logits, and in 16 bits they can come
out one step apart. That would swamp 1 - p[t] for a confident target, so p[t] is kept; and it could lift a logit above
the largest, so logits are clamped there.

The fused head holds the logits one chunk at a time:

    grad_hidden = grad_logits @ weight,  grad_weight = grad_logits^T @ hidden

A row's log-probability depends on that row's hidden state alone. So forward computes `grad_hidden` for a `grad_output`
of 1 while it has the chunk, and backward only scales it: two vocabulary products in all. `grad_weight` mixes the rows,
so it has to wait for `grad_output`, and costs two more products.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._common import (
    FLOATS,
    INDICES,
    NAMESPACE,
    chunk_slices,
    keep_for_backward_only,
    matmul_dtypes,
    refuse_second_derivative,
    require_in_range,
    require_options,
    require_positive,
    require_tensor,
)
from .._common.backends import Backend, Kernel
from .._common.matmul import mm_float32
from . import reference
from .reference import GRAD_SCALE, IGNORE_INDEX, Scores, Softmax, chunk_length, logits_into

LOGPROBS = Kernel("rows", reference, reference.check_logprobs)


def _choose(backend: str, like: Tensor, vocab: int, softmax: Softmax) -> ModuleType:
    return LOGPROBS.choose(backend, like.device, like.dtype, vocab, softmax.smoothing > 0, softmax.softcap is not None)


def gather_logprobs(
    logits: Tensor,
    targets: Tensor,
    *,
    temperature: float = 1.0,
    label_smoothing: float = 0.0,
    check: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """Return each target's log-probability under `softmax(logits / temperature)`, in float32.

    Args:
        logits: [..., V] in float32, bfloat16 or float16. Never written to.
        targets: [...] class indices. -100 gives 0 and no gradient.
        temperature: Divides the logits.
        label_smoothing: As in `F.cross_entropy`, whose unreduced loss is minus this function's result.
        check: On a GPU, synchronise and raise for a target outside the vocabulary, which otherwise gives NaN.
            On a CPU such a target always raises.
        backend: "auto" is "triton" on CUDA and "torch" elsewhere.
    """
    require_options(backend, label_smoothing, temperature)
    require_tensor("logits", logits, FLOATS)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits must have shape [..., V] with V at least 1, not {list(logits.shape)}")
    require_tensor("targets", targets, INDICES, logits.shape[:-1], logits.device)
    logprobs, _ = _gather_op(logits, targets.long(), float(temperature), float(label_smoothing), check, backend)
    return logprobs.view(targets.shape)


def _matrices(logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield the logits as matrices with adjacent classes, each with the rows that it covers."""
    if logits.stride(-1) != 1:
        logits = logits.contiguous()
    # The usual `logits[:, :-1]` is no single matrix, and reshaping it would copy gigabytes.
    sliced = logits.ndim == 3 and logits.shape[1] > 1 and logits.stride(0) != logits.shape[1] * logits.stride(1)
    for index, matrix in enumerate(logits.unbind() if sliced else [logits.reshape(-1, logits.shape[-1])]):
        yield slice(index * len(matrix), (index + 1) * len(matrix)), matrix


@torch.library.custom_op(f"{NAMESPACE}::gather_logprobs", mutates_args=())
def _gather_op(
    logits: Tensor, targets: Tensor, temperature: float, smoothing: float, check: bool, backend: str
) -> tuple[Tensor, Tensor]:
    vocab, softmax = logits.shape[-1], Softmax(temperature, smoothing)
    require_in_range("targets", targets, vocab, check, IGNORE_INDEX)
    kernels = _choose(backend, logits, vocab, softmax)
    flat_targets = targets.contiguous().view(-1)
    scores = Scores.empty(targets)
    for rows, matrix in _matrices(logits):
        kernels.forward(matrix, flat_targets[rows], softmax, scores.rows(rows))
    return scores.logprobs, scores.stats


@torch.library.custom_op(f"{NAMESPACE}::gather_logprobs_backward", mutates_args=())
def _gather_backward_op(
    grad_output: Tensor,
    logits: Tensor,
    targets: Tensor,
    stats: Tensor,
    temperature: float,
    smoothing: float,
    backend: str,
) -> Tensor:
    vocab, softmax = logits.shape[-1], Softmax(temperature, smoothing)
    kernels = _choose(backend, logits, vocab, softmax)
    targets, scales = targets.contiguous().view(-1), (grad_output / temperature).contiguous()
    grad_logits = logits.new_empty(logits.shape)
    grad_rows = grad_logits.view(-1, vocab)
    for rows, matrix in _matrices(logits):
        kernels.backward(matrix, targets[rows], stats[rows], scales[rows], softmax, 0, vocab, grad_rows[rows])
    return grad_logits


def _gather_setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, targets, temperature, smoothing, _, backend = inputs
    _, stats = output
    keep_for_backward_only(ctx, stats)
    ctx.save_for_backward(logits, targets, stats)
    ctx.options = temperature, smoothing, backend


def _gather_backward(ctx: Any, grad_output: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    refuse_second_derivative()
    grad_logits = None if grad_output is None else _gather_backward_op(grad_output, *ctx.saved_tensors, *ctx.options)
    return grad_logits, None, None, None, None, None


_gather_op.register_fake(lambda logits, targets, *_: tuple(Scores.empty(targets)))
_gather_backward_op.register_fake(lambda grad_output, logits, *_: logits.new_empty(logits.shape))
_gather_op.register_autograd(_gather_backward, setup_context=_gather_setup)


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    check: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """Return `gather_logprobs(F.linear(hidden, weight, bias), targets)` without holding all the logits.

    Args:
        hidden: [..., H] in float32, bfloat16 or float16.
        weight: [V, H], frozen or trainable. Of the type of `hidden`, unless autocast is on.
        targets: [...] class indices. -100 gives 0 and no gradient, though its row is still multiplied.
        bias: [V], frozen or trainable.
        temperature: Divides the logits.
        label_smoothing: As in `F.cross_entropy`, whose unreduced loss is minus this function's result.
        softcap: Turns a logit z into `softcap * tanh(z / softcap)` before the temperature divides it, as in Gemma 2.
        check: On a GPU, synchronise and raise for a target outside the vocabulary, which otherwise gives NaN.
            On a CPU such a target always raises.
        backend: "auto" is "triton" on CUDA and "torch" elsewhere.
    """
    require_options(backend, label_smoothing, temperature)
    if softcap is not None:
        require_positive("softcap", softcap)
    require_tensor("hidden", hidden, FLOATS)
    dtype, head_dtypes = matmul_dtypes(hidden)
    require_tensor("weight", weight, head_dtypes, device=hidden.device)
    if hidden.ndim == 0 or weight.ndim != 2 or weight.shape[1] != hidden.shape[-1] or weight.numel() == 0:
        raise ValueError(
            "hidden and weight must have shapes [..., H] and [V, H] with V and H at least 1, "
            f"not {list(hidden.shape)} and {list(weight.shape)}"
        )
    require_tensor("targets", targets, INDICES, hidden.shape[:-1], hidden.device)
    if bias is not None:
        require_tensor("bias", bias, head_dtypes, weight.shape[:1], hidden.device)
        bias = bias.to(dtype)
    logprobs, _, _ = _linear_op(
        hidden.reshape(-1, hidden.shape[-1]).to(dtype),
        weight.to(dtype),
        bias,
        targets.reshape(-1).long(),
        float(temperature),
        float(label_smoothing),
        softcap and float(softcap),
        hidden.requires_grad and torch.is_grad_enabled(),
        check,
        backend,
    )
    return logprobs.view(targets.shape)


def _empty_outputs(hidden: Tensor, targets: Tensor, with_grad_hidden: bool) -> tuple[Tensor, Tensor, Tensor]:
    return *Scores.empty(targets), hidden.new_empty(hidden.shape if with_grad_hidden else (0,), dtype=torch.float32)


@torch.library.custom_op(f"{NAMESPACE}::linear_logprobs", mutates_args=())
def _linear_op(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    smoothing: float,
    softcap: float | None,
    with_grad_hidden: bool,
    check: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    vocab, softmax, targets = len(weight), Softmax(temperature, smoothing, softcap), targets.contiguous()
    require_in_range("targets", targets, vocab, check, IGNORE_INDEX)
    kernels = _choose(backend, hidden, vocab, softmax)
    logprobs, stats, grad_hidden = _empty_outputs(hidden, targets, with_grad_hidden)
    scores = Scores(logprobs, stats)
    kernels.linear_forward(hidden, weight, bias, targets, softmax, scores, grad_hidden if with_grad_hidden else None)
    return logprobs, stats, grad_hidden


def _empty_head_grads(weight: Tensor, with_weight: bool) -> tuple[Tensor, Tensor]:
    return weight.new_empty(weight.shape if with_weight else (0,)), weight.new_empty(weight.shape[0])


@torch.library.custom_op(f"{NAMESPACE}::linear_logprobs_head_backward", mutates_args=())
def _head_backward_op(
    grad_output: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    stats: Tensor,
    temperature: float,
    smoothing: float,
    softcap: float | None,
    with_weight: bool,
    backend: str,
    vocab: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the weight (empty unless `with_weight`) and of the bias (zero without one).

    Given a `vocab`, the weight and the bias are just those of its first classes.

    The chunks are of classes, not of rows: each finishes its part of the gradient in one product, so there
    is no float32 accumulator as large as the head, and no repeated rounding.
    """
    vocab, softmax, targets = vocab or len(weight), Softmax(temperature, smoothing, softcap), targets.contiguous()
    kernels = _choose(backend, hidden, vocab, softmax)
    grad_weight, grad_bias = _empty_head_grads(weight, with_weight)
    if len(hidden) == 0:
        return grad_weight.zero_(), grad_bias.zero_()
    # Whatever the loss scale, the largest entry of grad_output is brought to GRAD_SCALE.
    largest = grad_output.abs().max().clamp_min(torch.finfo(torch.float32).tiny)
    scales = (grad_output / largest * GRAD_SCALE).contiguous()
    unscale = largest / (GRAD_SCALE * temperature)
    # The float32 product, of 4 bytes an entry, shares the budget with the logits.
    step = chunk_length(len(weight), len(hidden) * hidden.element_size() + hidden.shape[1] * 4, hidden.device)
    step += -step % 8  # the Triton kernel takes eight classes at once
    scratch = hidden.new_empty(len(hidden) * step)
    for classes in chunk_slices(len(weight), step):
        logits = logits_into(scratch, hidden, weight[classes], None if bias is None else bias[classes])
        grad_logits = logits  # overwritten in place
        kernels.backward(logits, targets, stats, scales, softmax, classes.start, vocab, grad_logits)
        if with_weight:
            torch.mul(mm_float32(grad_logits.T, hidden), unscale, out=grad_weight[classes])
        grad_bias[classes] = 0 if bias is None else grad_logits.sum(0, dtype=torch.float32) * unscale
    return grad_weight, grad_bias


def _linear_setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    hidden, weight, bias, targets, temperature, smoothing, softcap, _, _, backend = inputs
    _, stats, grad_hidden = output
    keep_for_backward_only(ctx, stats, grad_hidden)
    trains_head = weight.requires_grad or (bias is not None and bias.requires_grad)
    ctx.save_for_backward(targets, grad_hidden, *((hidden, weight, bias, stats) if trains_head else ()))
    ctx.trains = hidden.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad
    ctx.options = hidden.dtype, (temperature, smoothing, softcap), backend


def _linear_backward(ctx: Any, grad_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    refuse_second_derivative()
    if grad_output is None:
        return (None,) * 10
    targets, grad_hidden, *head_inputs = ctx.saved_tensors
    trains_hidden, trains_weight, trains_bias = ctx.trains
    dtype, softmax, backend = ctx.options
    grad_output = grad_output.masked_fill(targets == IGNORE_INDEX, 0)
    grad_weight = grad_bias = None
    if head_inputs:
        hidden, weight, bias, stats = head_inputs
        grad_weight, grad_bias = _head_backward_op(
            grad_output, hidden, weight, bias, targets, stats, *softmax, trains_weight, backend
        )
    return (
        (grad_hidden * grad_output[:, None]).to(dtype) if trains_hidden else None,
        grad_weight if trains_weight else None,
        grad_bias if trains_bias else None,
        *(None,) * 7,
    )


@_linear_op.register_fake
def _(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *options: Any) -> tuple[Tensor, ...]:
    *_, with_grad_hidden, _, _ = options
    return _empty_outputs(hidden, targets, with_grad_hidden)


@_head_backward_op.register_fake
def _(grad_output: Tensor, hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    with_weight = rest[6]  # counted from the front, since `vocab` may be left out
    return _empty_head_grads(weight, with_weight)


_linear_op.register_autograd(_linear_backward, setup_context=_linear_setup)


# ---- A frozen head with a few trained rows. This serves CPL's new tokens, and is not public ----


class _RowGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logprobs: Tensor, rows: Tensor, head_backward: Any) -> Tensor:
        ctx.head_backward, ctx.count = head_backward, len(rows)
        return logprobs.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return grad_output, ctx.head_backward(grad_output)[: ctx.count].float(), None


def logprobs_with_trained_rows(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    ids: Tensor,
    rows: Tensor,
    *,
    bias: Tensor | None,
    temperature: float,
    label_smoothing: float,
    softcap: float | None,
    backend: Backend,
) -> Tensor:
    """Do as `linear_logprobs` does, for a frozen `weight` that holds `rows` at `ids`, and give `rows` their gradient.

    Backward treats those rows as the head's first classes, and so multiplies by them alone.
    """
    vocab, softmax = len(weight), (float(temperature), float(label_smoothing), softcap)
    logprobs, stats, _ = _linear_op(hidden, weight, bias, targets, *softmax, hidden.requires_grad, False, backend)
    padded = torch.cat([ids, ids[:1].expand(-len(ids) % 8)])  # the Triton kernel takes eight classes at once
    classes = targets.new_full((vocab,), vocab - 1).scatter_(0, ids, torch.arange(len(ids), device=ids.device))
    inputs = hidden.detach(), weight[padded], None if bias is None else bias[padded], classes[targets], stats

    def head_backward(grad_output: Tensor) -> Tensor:
        return _head_backward_op(grad_output, *inputs, *softmax, True, backend, vocab)[0]

    return _RowGradient.apply(logprobs, rows, head_backward)
