"""CPO's loss, which CPL also applies across conditions: -log sigmoid(beta * (chosen - rejected)), plus the NLL term."""

from torch import Tensor

from cpl_kernels import preference_loss
from cplcore.training.losses.base import PairLogprobs


def cpo(pairs: PairLogprobs) -> Tensor:
    chosen, rejected = pairs.sides
    return preference_loss(pairs.logprobs, chosen, rejected, beta=pairs.beta, backend=pairs.backend) + pairs.nll
