"""SimPO (Meng et al., 2024): CPO's term on log-probabilities per token, which must differ by a target margin."""

import torch
from torch import Tensor

from cpl_kernels import preference_loss
from cplcore.training.losses.base import PairLogprobs


def simpo(pairs: PairLogprobs) -> Tensor:
    means = torch.cat([pairs.chosen, pairs.rejected]) / pairs.lengths.flatten()
    chosen, rejected = torch.arange(len(means), device=means.device).chunk(2)
    term = preference_loss(means, chosen, rejected, beta=pairs.beta, margin=pairs.target_margin, backend=pairs.backend)
    return term + pairs.nll
