"""A request, and its outputs while they grow. All on the host."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from cplcore.decoding.cache import KeyValueCache
from cplcore.decoding.sampler import GREEDY, NOT_FINITE, UNIFORMS_PER_TOKEN
from cplcore.model.network import Slots
from cplcore.prompts.tokens import Tokens


class Request(NamedTuple):
    prompt: Tokens
    limit: int  # on each output's tokens, its stop token included
    seeds: Sequence[int | None]  # one for each output; None decodes greedily
    forced: int = 0  # tokens at the prompt's end that count in a beam's length

    def steps(self, burst: int) -> int:
        """The most that an output takes, since it ends only with a burst."""
        return -(-self.limit // burst) * burst

    def rows(self, burst: int) -> int:
        """In the cache. The prompt's last token is each lane's first input, so that prefill need not sample."""
        return len(self.prompt) - 1 + len(self.seeds) * self.steps(burst)


class Decoded(NamedTuple):
    tokens: list[int]  # without the stop token
    cut_off: bool


class Lanes:
    """A request's outputs. Each holds rows of the cache up to its limit, so none ever has to wait for more."""

    def __init__(self, number: int, request: Request, cache: KeyValueCache, burst: int) -> None:
        self.number, self.request, self.cache, self.burst = number, request, cache, burst
        shape = request.steps(burst), len(request.seeds)
        self.shared_rows = cache.take(len(request.prompt) - 1)
        self.outputs = [Decoded([], True) for _ in request.seeds]
        self.steps = 0
        # These have a column for each lane that is still running.
        self.running = list(range(len(request.seeds)))
        self.inputs = [int(request.prompt[-1])] * len(request.seeds)
        self._own_rows = cache.take(shape[0] * shape[1]).reshape(shape)
        self._uniforms = np.full((*shape, UNIFORMS_PER_TOKEN), GREEDY)
        for lane, seed in enumerate(request.seeds):
            if seed is not None:
                self._uniforms[:, lane] = np.random.default_rng(seed).random((shape[0], UNIFORMS_PER_TOKEN))

    def listed_rows(self) -> Slots:
        """As `SlotTable` wants them, to the end of the next burst."""
        return np.concatenate([self.shared_rows, self._own_rows[: self.steps + self.burst].ravel()])

    def next_uniforms(self) -> np.ndarray:
        return self._uniforms[self.steps : self.steps + self.burst]

    def extend(self, bursts: Sequence[list[Any]], stop_ids: Collection[int]) -> None:
        """Take each running lane's new tokens. What follows an output's end is dropped, and its rows are freed."""
        room, kept = self.request.limit - self.steps, []
        self.steps += self.burst
        for column, (lane, tokens) in enumerate(zip(self.running, bursts, strict=True)):
            for token in tokens[:room]:
                if token == NOT_FINITE:
                    raise FloatingPointError
                if token in stop_ids:
                    self.outputs[lane] = self.outputs[lane]._replace(cut_off=False)
                    break
                self.outputs[lane].tokens.append(token)
            if self.outputs[lane].cut_off and room > self.burst:
                kept.append(column)
            else:
                self.cache.give_back(self._own_rows[:, column])
        self.inputs = [bursts[column][-1] for column in kept]
        if len(kept) < len(self.running):
            self.running = [self.running[column] for column in kept]
            self._own_rows, self._uniforms = self._own_rows[:, kept], self._uniforms[:, kept]
            if not kept:
                self.cache.give_back(self.shared_rows)
