"""The sigmoid preference term over pairs of sequence log-probabilities.

With L = logprobs - reference, label smoothing e and z = beta * (L[chosen] - L[rejected]) - margin:

    loss        = weight * ((1 - e) * softplus(-z) + e * softplus(z))
    grad_chosen = d loss / d L[chosen] = -d loss / d L[rejected] = weight * beta * (e - sigmoid(-z))

Forward saves `grad_chosen`. In backward each sequence sums it over the pairs that name the sequence, in a fixed order:
atomic adds would give other bits on each run.
"""

from typing import Any

import torch
from torch import Tensor

from .._common import (
    FLOATS,
    INDICES,
    NAMESPACE,
    keep_for_backward_only,
    refuse_second_derivative,
    require_in_range,
    require_options,
    require_tensor,
)
from .._common.backends import Backend, Kernel
from . import reference
from .reference import Pairs

PREFERENCE = Kernel("pairs", reference, reference.check_preference)


def preference_loss(
    logprobs: Tensor,
    chosen: Tensor,
    rejected: Tensor,
    beta: Tensor | float = 0.1,
    *,
    weights: Tensor | float = 1.0,
    margin: Tensor | float = 0.0,
    label_smoothing: float = 0.0,
    reference: Tensor | None = None,
    check: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """Return `-weights * logsigmoid(beta * (L[chosen] - L[rejected]) - margin)` for each pair, in float32.

    L is `logprobs - reference`. Only `logprobs` gets a gradient.

    Args:
        logprobs: [S] sequence log-probabilities, in float32, bfloat16 or float16.
        chosen: [P] indices into `logprobs`. A sequence may be in any number of pairs.
        rejected: [P] indices into `logprobs`.
        beta: One number, or [P].
        weights: One number, or [P].
        margin: One number, or [P]. SimPO's gamma.
        label_smoothing: The probability that a pair's order is wrong, as in conservative DPO.
        reference: [S] log-probabilities under a reference model, as in DPO.
        check: On a GPU, synchronise and raise for an index outside `logprobs`, which otherwise gives NaN.
            On a CPU such an index always raises.
        backend: "auto" is "triton" on CUDA and "torch" elsewhere.
    """
    require_options(backend, label_smoothing)
    require_tensor("logprobs", logprobs, FLOATS)
    require_tensor("chosen", chosen, INDICES, device=logprobs.device)
    if logprobs.ndim != 1 or chosen.ndim != 1:
        raise ValueError(
            f"logprobs and chosen must have shapes [S] and [P], not {list(logprobs.shape)} and {list(chosen.shape)}"
        )
    require_tensor("rejected", rejected, INDICES, chosen.shape, logprobs.device)
    losses, _ = _forward_op(
        logprobs.float(),
        None if reference is None else _constant("reference", reference, logprobs),
        chosen.long(),
        rejected.long(),
        *_vector_or_number("beta", beta, chosen),
        *_vector_or_number("margin", margin, chosen),
        *_vector_or_number("weights", weights, chosen),
        float(label_smoothing),
        check,
        backend,
    )
    return losses


def _constant(name: str, value: Tensor, like: Tensor) -> Tensor:
    require_tensor(name, value, FLOATS, like.shape, like.device)
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but preference_loss differentiates only logprobs: detach it")
    return value.float()


def _vector_or_number(name: str, value: Tensor | float, chosen: Tensor) -> tuple[Tensor | None, float]:
    """An operator's schema has no unions, so such a setting travels as two arguments."""
    return (None, float(value)) if isinstance(value, (int, float)) else (_constant(name, value, chosen), 0.0)


@torch.library.custom_op(f"{NAMESPACE}::preference_loss", mutates_args=())
def _forward_op(
    logprobs: Tensor,
    reference: Tensor | None,
    chosen: Tensor,
    rejected: Tensor,
    betas: Tensor | None,
    beta: float,
    margins: Tensor | None,
    margin: float,
    weights: Tensor | None,
    weight: float,
    smoothing: float,
    check: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    check = check or len(logprobs) == 0  # with no sequences there is no index to clamp a stray one to
    require_in_range("chosen", chosen, len(logprobs), check)
    require_in_range("rejected", rejected, len(logprobs), check)
    vectors = reference, betas, margins, weights
    kernels = PREFERENCE.choose(backend, logprobs.device, tuple(vector is not None for vector in vectors))
    reference, betas, margins, weights = (None if vector is None else vector.contiguous() for vector in vectors)
    pairs = Pairs(chosen.contiguous(), rejected.contiguous(), betas, beta, margins, margin, weights, weight, smoothing)
    return kernels.forward(logprobs.contiguous(), reference, pairs)


@torch.library.custom_op(f"{NAMESPACE}::preference_loss_backward", mutates_args=())
def _backward_op(
    grad_output: Tensor, grad_chosen: Tensor, chosen: Tensor, rejected: Tensor, sequences: int, backend: str
) -> Tensor:
    kernels = PREFERENCE.choose(backend, grad_chosen.device, (False,) * 4)  # backward reads no optional vector
    return kernels.backward(grad_output, grad_chosen, chosen.contiguous(), rejected.contiguous(), sequences)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logprobs, _, chosen, rejected, *_, backend = inputs
    _, grad_chosen = output
    keep_for_backward_only(ctx, grad_chosen)
    ctx.save_for_backward(grad_chosen, chosen, rejected)
    ctx.options = logprobs.shape[0], backend


def _backward(ctx: Any, grad_output: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    refuse_second_derivative()
    grad_logprobs = None if grad_output is None else _backward_op(grad_output, *ctx.saved_tensors, *ctx.options)
    return grad_logprobs, *(None,) * 12


@_forward_op.register_fake
def _(logprobs: Tensor, reference: Tensor | None, chosen: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return logprobs.new_empty(chosen.shape), logprobs.new_empty(chosen.shape)


@_backward_op.register_fake
def _(grad_output: Tensor, grad_chosen: Tensor, chosen: Tensor, rejected: Tensor, sequences: int, _: str) -> Tensor:
    return grad_chosen.new_empty(sequences)


_forward_op.register_autograd(_backward, setup_context=_setup)
