"""DPO (Rafailov et al., 2023): CPO's term, on how far each answer has moved since training began."""

from torch import Tensor

from cpl_kernels import preference_loss
from cplcore.training.losses.base import PairLogprobs


def dpo(pairs: PairLogprobs) -> Tensor:
    chosen, rejected = pairs.sides
    term = preference_loss(
        pairs.logprobs, chosen, rejected, beta=pairs.beta, reference=pairs.reference, backend=pairs.backend
    )
    return term + pairs.nll
