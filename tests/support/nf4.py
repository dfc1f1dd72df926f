"""NF4 from its definition in the QLoRA paper, in float64. It shares no code with the product."""

import torch


def levels():
    """Return evenly spaced quantiles of the normal distribution: eight above zero, and seven below."""
    top = 1 - (1 / 32 + 1 / 30) / 2
    above, below = (torch.special.ndtri(torch.linspace(top, 0.5, n, dtype=torch.float64)[:-1]) for n in (9, 8))
    return torch.cat([above, torch.zeros(1), -below]) / above[0]


def rounded_to_nf4(weight):
    blocks = weight.detach().double().reshape(-1, 64, 1)
    choices = blocks.abs().amax(1, keepdim=True) * levels()
    nearest = (blocks - choices).abs().argmin(2)
    return choices[:, 0].gather(1, nearest).view_as(weight)


def with_nf4_values(oracle):
    for name, weight in oracle.model.named_parameters():
        if name.endswith(("_proj.weight", "_proj.base_layer.weight")):
            weight.data.copy_(rounded_to_nf4(weight))
    return oracle
