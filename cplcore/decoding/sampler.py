"""From hidden states to next tokens. The caller supplies the random numbers, so batching cannot change a sample."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpl_kernels._common.backends import Backend
from cpl_kernels.decode import apply_softcap, block_weights, byte_weights, logits_from_keys
from cpl_kernels.layers import linear
from cplcore.runtime.devices import to_device

UNIFORMS_PER_TOKEN = 2
GREEDY = -1.0  # in place of a row's uniform numbers
NOT_FINITE = -1  # in place of its token
_CHUNK_ROWS = 256  # bounds the memory of the logits


@dataclass(frozen=True)
class Sampling:
    # The repr is part of each output's key in a journal, so renaming anything here would stop runs from resuming.
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None


def _inverse_cdf(weights: Tensor, uniform: Tensor | float) -> Tensor:
    """Return the index [rows, 1] at which each row's running sum passes the fraction `uniform` of its total."""
    running = weights.double().cumsum(1)
    return torch.searchsorted(running, uniform * running[:, -1:], right=True).clamp(max=weights.shape[1] - 1)


def _top_k(logits: Tensor, count: int) -> Tensor:
    """Return each row's `count` largest logits, sorted. They lie in the `count` blocks with the largest maxima."""
    width = math.isqrt(logits.shape[1] // count)
    blocks, rows = logits.unfold(1, width, width), torch.arange(len(logits), device=logits.device)[:, None]
    best = blocks[rows, blocks.amax(2).topk(count, sorted=False).indices].flatten(1)
    return torch.cat([best, logits[:, blocks.shape[1] * width :]], 1).topk(count).values.float()


def _top_p_floors(
    logits: Tensor, sampling: Sampling, share: Tensor | float, backend: Backend, softcap: float | None
) -> Tensor:
    """Return the logit at which each row's weights, from the largest down, pass that `share` of their total.

    A radix selection finds it byte by byte, with one pass over the logits for each byte.
    """
    keys = logits.new_zeros(len(logits), 1, dtype=torch.int64)
    for shift in reversed(range(0, 8 * logits.itemsize, 8)):
        weights = byte_weights(logits, keys, shift, sampling.temperature, backend, softcap)
        running = weights.cumsum(1, dtype=torch.float64)
        target = share * running[:, -1:]
        byte = torch.searchsorted(running, target, right=True).clamp(max=255)
        # What is left to pass, as a share of that byte's weight. Below 1, so that the next byte has a logit too.
        share = (1 - (running.gather(1, byte) - target) / weights.gather(1, byte)).clamp(0, 1 - 1e-9)
        keys = keys * 256 + byte
    return logits_from_keys(keys, logits.dtype).float()


def _floors(logits: Tensor, sampling: Sampling, backend: Backend, softcap: float | None) -> Tensor:
    """Return the least logit [rows, 1] that top-k, and then top-p, keeps. Logits that tie with it are all kept."""
    top_p = sampling.top_p if sampling.top_p and sampling.top_p < 1 else None
    if not sampling.top_k or sampling.top_k >= logits.shape[1]:
        if top_p:
            return _top_p_floors(logits, sampling, top_p, backend, softcap)
        return logits.new_full((len(logits), 1), -torch.inf, dtype=torch.float32)
    largest = _top_k(logits, sampling.top_k)
    if not top_p:
        return largest[:, -1:]
    # The total takes a pass, since any number of logits may tie with the last of the largest.
    width = math.isqrt(logits.shape[1])
    peaks, sums = block_weights(logits, largest[:, -1:], width, sampling.temperature, backend, softcap)
    weights, peak_weights = (_weights(values, largest[:, :1], sampling, softcap) for values in (largest, peaks))
    target = top_p * (sums * peak_weights).sum(1, keepdim=True, dtype=torch.float64)
    last = torch.searchsorted(weights.cumsum(1, dtype=torch.float64), target, right=True)
    return largest.gather(1, last.clamp(max=sampling.top_k - 1))


def _weights(logits: Tensor, top: Tensor, sampling: Sampling, softcap: float | None) -> Tensor:
    return ((apply_softcap(logits, softcap) - apply_softcap(top, softcap)) / sampling.temperature).exp()


def draw(
    logits: Tensor, uniforms: Tensor, sampling: Sampling, backend: Backend, softcap: float | None = None
) -> Tensor:
    """Draw one token for each row of logits [rows, V], from uniform numbers [rows, 2].

    The first number picks a block, and the second a token in it: one pass weighs the blocks, and only the chosen one is
    read again. With sqrt(V) boundaries in place of V, rounding also rarely moves a draw.
    """
    if logits.is_cpu and backend != "triton" and (uniforms == GREEDY).all():  # a CPU can look at no cost
        tokens = torch.from_numpy(logits.float().numpy().argmax(1))  # several times faster than PyTorch's
        return tokens.where(logits.gather(1, tokens[:, None])[:, 0].isfinite(), NOT_FINITE)
    width, vocabulary = math.isqrt(logits.shape[1]), logits.shape[1]
    floors = _floors(logits, sampling, backend, softcap)
    peaks, sums = block_weights(logits, floors, width, sampling.temperature, backend, softcap)
    top = peaks.amax(1, keepdim=True)
    # A greedy row draws the first of its likeliest tokens.
    floors, uniforms = top.where(uniforms[:, :1] == GREEDY, floors), uniforms.clamp(min=0)

    def weights(values: Tensor) -> Tensor:
        return _weights(values, top, sampling, softcap) * (values >= floors)

    tokens = _inverse_cdf(sums * weights(peaks), uniforms[:, :1]) * width + torch.arange(width, device=logits.device)
    in_block = weights(logits.gather(1, tokens.clamp(max=vocabulary - 1)).float()) * (tokens < vocabulary)
    return tokens.gather(1, _inverse_cdf(in_block, uniforms[:, 1:]))[:, 0].where(sums.sum(1) > 0, NOT_FINITE)


class Sampler:
    def __init__(
        self,
        head: Tensor,
        known_ids: NDArray[np.int64],
        sampling: Sampling,
        scale: float = 1.0,
        softcap: float | None = None,
        bias: Tensor | None = None,
    ) -> None:
        """The model's logits are the head's products plus `bias`, times `scale` or else under `softcap`."""
        self.sampling, self.softcap = replace(sampling, temperature=sampling.temperature / scale), softcap
        self.scale, self.bias = scale, bias
        # A head may have more rows than the tokenizer has tokens. All are multiplied, since their number is round.
        self.head, self.vocabulary = head, min(int(known_ids[-1]) + 1, len(head))
        unused_ids = np.setdiff1d(np.arange(self.vocabulary), known_ids, assume_unique=True)
        self.unused_ids = to_device(unused_ids, head.device)

    def __call__(self, hidden: Tensor, uniforms: Tensor, backend: Backend) -> Tensor:
        """Return the next token of each row, without waiting for the device."""
        chunks = []
        for rows, numbers in zip(hidden.split(_CHUNK_ROWS), uniforms.split(_CHUNK_ROWS), strict=True):
            logits = linear(rows, self.head, self.bias)[:, : self.vocabulary].index_fill_(
                1, self.unused_ids, -torch.inf
            )
            chunks.append(draw(logits, numbers, self.sampling, backend, self.softcap))
        return torch.cat(chunks)

    def top_logprobs(self, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the float32 log-probabilities [rows, count] of each row's likeliest tokens, and those tokens.

        As in transformers, ids without a token have their share of the probability. Here they come last.
        """
        chunks = []
        for rows in hidden.split(_CHUNK_ROWS):
            logits = apply_softcap(linear(rows, self.head, self.bias), self.softcap)
            logprobs = (logits if self.scale == 1 else logits * self.scale).log_softmax(1, dtype=torch.float32)
            chunks.append(logprobs[:, : self.vocabulary].index_fill_(1, self.unused_ids, -torch.inf).topk(count))
        return torch.cat([chunk.values for chunk in chunks]), torch.cat([chunk.indices for chunk in chunks])
