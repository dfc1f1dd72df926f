"""What a loss is given, and a user's own one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cpl_kernels._common.backends import Backend
from cplcore.runtime.errors import UserError


class PairLogprobs(NamedTuple):
    """A micro-batch of pairs. A loss of a user's may rely on the properties, `beta` and `nll`: each is [pairs]."""

    logprobs: Tensor  # of each distinct answer under its prompt, summed over its tokens
    sides: Tensor  # [2, pairs]: the chosen and the rejected answers' places in `logprobs`
    lengths: Tensor  # [2, pairs]
    beta: Tensor
    nll: Tensor  # the chosen answer's, pooled as --nll says
    backend: Backend
    reference: Tensor | None = None  # as `logprobs`, from before the first step
    target_margin: float = 0.0

    @property
    def chosen(self) -> Tensor:
        return self.logprobs.index_select(0, self.sides[0])

    @property
    def rejected(self) -> Tensor:
        return self.logprobs.index_select(0, self.sides[1])

    @property
    def chosen_length(self) -> Tensor:
        return self.lengths[0]

    @property
    def rejected_length(self) -> Tensor:
        return self.lengths[1]


# One loss for each pair, from that pair alone: how a step is cut into micro-batches must not matter.
PairLoss = Callable[[PairLogprobs], Tensor]


def describe_loss(loss: PairLoss, device: torch.device) -> str:
    """A user's function by its name and its values on three fixed pairs, so that no run resumes under another."""
    logprobs = torch.tensor([-7.0, -9.5, -31.0, -12.0], device=device, requires_grad=True)
    sides, beta = torch.tensor([[0, 2, 1], [1, 3, 2]], device=device), torch.full((3,), 0.1, device=device)
    lengths = torch.tensor([5.0, 8.0, 20.0, 6.0], device=device)[sides]
    values = loss(PairLogprobs(logprobs, sides, lengths, beta, -logprobs[sides[0]] / lengths[0], "torch"))
    name = getattr(loss, "__name__", type(loss).__name__)
    if not (isinstance(values, Tensor) and values.shape == beta.shape and values.requires_grad):
        raise UserError(f"the loss {name} must return a tensor with one value for each pair, and with its gradient")
    return f"{name} ({', '.join(f'{value:.4g}' for value in values.tolist())})"
