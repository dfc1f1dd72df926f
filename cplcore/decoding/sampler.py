"""From hidden states to next tokens. The caller brings the random numbers, so no batch can change them."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from cpl_kernels.layers import linear
from cplcore.runtime.devices import to_device
from cplcore.runtime.errors import UserError

UNIFORMS_PER_TOKEN = 2
_ROWS_AT_ONCE = 256  # bounds the memory of the logits


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None


def _invert(weights: Tensor, uniform: Tensor) -> Tensor:
    """For each row, the index at which the running sum of `weights` passes the fraction `uniform` of their total."""
    running = weights.double().cumsum(1)
    index = torch.searchsorted(running, uniform[:, None] * running[:, -1:], right=True)
    return index.squeeze(1).clamp(max=weights.shape[1] - 1)


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
    """One token for each row of float32 logits [rows, V], from uniform numbers [rows, 2]. Overwrites `logits`."""
    weights = logits.sub_(logits.amax(1, keepdim=True)).div_(sampling.temperature).exp_()
    if sampling.top_k and sampling.top_k < weights.shape[1]:
        weights.masked_fill_(weights < weights.topk(sampling.top_k).values[:, -1:], 0)
    if sampling.top_p and sampling.top_p < 1:
        ranked = weights.sort(1, descending=True).values
        last = _invert(ranked, torch.full_like(uniforms[:, 0], sampling.top_p))
        weights.masked_fill_(weights < ranked.gather(1, last[:, None]), 0)
    # First a block, then a token in it. With sqrt(V) boundaries in place of V, rounding rarely moves a draw.
    width = math.isqrt(weights.shape[1])
    blocks = F.pad(weights, (0, -weights.shape[1] % width)).unflatten(1, (-1, width))
    block = _invert(blocks.sum(2), uniforms[:, 0])
    return block * width + _invert(blocks[torch.arange(len(block), device=block.device), block], uniforms[:, 1])


class Sampler:
    def __init__(self, head: Tensor, known_ids: NDArray[np.int64], sampling: Sampling) -> None:
        # A head may have more rows than the tokenizer has tokens.
        self.head, self.sampling = head[: known_ids[-1] + 1], sampling
        self.gaps = to_device(np.setdiff1d(np.arange(len(self.head)), known_ids, assume_unique=True), head.device)

    def __call__(self, hidden: Tensor, uniforms: list[NDArray[np.float64] | None]) -> list[int]:
        """The next token of each row: the likeliest where its `uniforms` are None, else a sample."""
        tokens = self.on_device(hidden, uniforms).tolist()
        if min(tokens) < 0:
            raise UserError(f"the model's logits are not finite in {self.head.dtype}; check the weights and --dtype")
        return tokens

    def on_device(self, hidden: Tensor, uniforms: list[NDArray[np.float64] | None]) -> Tensor:
        """The same without waiting for the device. A row whose logits are not finite gets -1."""
        chunks = []
        for start in range(0, len(hidden), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            logits = linear(hidden[rows], self.head).float().index_fill_(1, self.gaps, -torch.inf)
            chunks.append(self._choose(logits, uniforms[rows]))
        return torch.cat(chunks)

    def _choose(self, logits: Tensor, uniforms: list[NDArray[np.float64] | None]) -> Tensor:
        is_broken = ~logits.amax(1).isfinite()
        greedy = to_device([row for row, own in enumerate(uniforms) if own is None], logits.device)
        tokens = likeliest = logits[greedy].argmax(1)
        if len(greedy) < len(logits):
            numbers = [np.zeros(UNIFORMS_PER_TOKEN) if own is None else own for own in uniforms]
            tokens = draw(logits, to_device(numbers, logits.device, torch.float64), self.sampling)
            tokens[greedy] = likeliest
        return tokens.masked_fill_(is_broken, -1)
