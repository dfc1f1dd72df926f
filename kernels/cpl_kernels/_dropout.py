"""LoRA's dropout masks. They follow from a seed alone, so they are drawn again wherever they are needed again."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._operators import NAMESPACE


class Dropout(NamedTuple):
    probability: float
    seed: Tensor  # one integer, on the host. As a tensor, so that a compiled graph serves every seed


def draw_masks(x: Tensor, parts: int, probability: float, seed: Tensor) -> Tensor:
    """[parts, *x.shape]: True where a part keeps that input."""
    generator = None if x.is_meta else torch.Generator(x.device).manual_seed(int(seed))
    return x.new_empty(parts, *x.shape, dtype=torch.bool).bernoulli_(1 - probability, generator=generator)


# torch.compile cannot trace a generator, and calls this as it is.
traceable_masks = torch.library.custom_op(f"{NAMESPACE}::dropout_masks", draw_masks, mutates_args=())
traceable_masks.register_fake(lambda x, parts, *_: x.new_empty(parts, *x.shape, dtype=torch.bool))
