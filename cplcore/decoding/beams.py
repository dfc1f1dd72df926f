"""Beam search, with the scoring and stopping that transformers has by default.

A request's lanes are its beams. A beam that continues another takes over the numbers of that one's cache rows, so no
key is ever copied. Which beams go on does not depend on those that have ended: the device picks them, and the host
follows a burst later, collects the ended ones, and decides when to stop.
"""

import heapq
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cplcore.decoding.batch import Batch
from cplcore.decoding.cache import KeyValueCache
from cplcore.decoding.engine import Engine
from cplcore.decoding.outputs import Decoded, Lanes, Request
from cplcore.runtime.devices import to_device


class _Beams(Lanes):
    """They end together, and have one output."""

    def __init__(self, number: int, request: Request, cache: KeyValueCache, burst: int) -> None:
        super().__init__(number, request, cache, burst)
        self._held_rows = np.concatenate([self.shared_rows, self._own_rows.ravel()])
        self._paths = np.stack([self._own_rows, np.zeros_like(self._own_rows)])  # [2, steps, beams]
        self._own_rows, self._tokens = self._paths
        # Summed log-probabilities. The beams start alike, so only one counts.
        self.sums = [0.0] + [-math.inf] * (len(self.running) - 1)
        self._best_means = [-math.inf] * len(self.running)  # of ended outputs, as a heap

    def extend(self, bursts: Sequence[list[Any]], stop_ids: Collection[int]) -> None:
        """Takes `_BeamBatch.outcome` of each step."""
        for outcomes in zip(*bursts, strict=True):
            going_on, likeliest = zip(*outcomes, strict=True)
            self.steps += 1
            is_last, length = self.steps == self.request.limit, self.steps + self.request.forced
            for total, parent, token in likeliest:
                if math.isnan(total):
                    raise FloatingPointError
                if is_last or int(token) in stop_ids:
                    self._end(total / length, int(parent), [] if int(token) in stop_ids else [int(token)])
            self.sums, parents, tokens = map(list, zip(*going_on, strict=True))
            # A heuristic: a longer output could still reach a better mean.
            if is_last or self.sums[0] / length <= self._best_means[0]:
                self.running = []
                self.cache.give_back(self._held_rows)
                return
            self.inputs = list(map(int, tokens))
            self._paths[:, : self.steps] = self._paths[:, : self.steps, list(map(int, parents))]
            self._tokens[self.steps - 1] = self.inputs

    def _end(self, mean: float, parent: int, cut_off_at: list[int]) -> None:
        if mean > max(self._best_means):
            self.outputs = [Decoded(self._tokens[: self.steps - 1, parent].tolist() + cut_off_at, bool(cut_off_at))]
        heapq.heappushpop(self._best_means, mean)


class _BeamBatch(Batch):
    def __init__(self, engine: Engine, cache: KeyValueCache, largest: int, beams: int) -> None:
        super().__init__(engine.model, engine.sampler, cache, largest, beams, engine.pace.burst)
        stops = np.isin(np.arange(self.sampler.vocabulary), list(engine.stop_ids))
        self._is_stop = to_device(stops, self.device).bool()
        # Enough for one beam to be every next beam's parent, even if it likes the stop tokens best.
        self._width = min(beams + int(stops.sum()), len(stops))
        # Each query's likeliest tokens, and the bits of their log-probabilities: a graph has one output.
        self.chosen = self.chosen.new_zeros(len(self.chosen), 2, self._width, dtype=torch.int32)

    def load(self, requests: Sequence[Any], size: int) -> Tensor:
        self._sums = to_device([beams.sums for beams in requests], self.device, torch.float32)
        self._steps = torch.arange(max(beams.steps for beams in requests) + self.burst, device=self.device)
        return super().load(requests, size)

    def step(self, size: int) -> None:
        logprobs, tokens = self.sampler.likeliest(self._hidden(size), self._width)
        self.chosen[:size, 0], self.chosen[:size, 1] = tokens, logprobs.view(torch.int32)

    def outcome(self, used: int) -> Tensor:
        """[used, 2, 3]: each request's best continuations that are no stop, and its best of all, best first.

        Each is a summed log-probability, a parent beam and a token.
        """
        tokens, logprobs = self.chosen[:used].view(*self._sums.shape, 2, -1).unbind(2)
        tokens, sums = tokens.flatten(1), (self._sums[:, :, None] + logprobs.view(torch.float32)).flatten(1)
        sums, places = torch.stack([sums.masked_fill(self._is_stop[tokens], -torch.inf), sums]).topk(self.most_lanes)
        parents, tokens = places // self._width, tokens.expand(2, -1, -1).gather(2, places)
        self._sums, self._parents, self._tokens = sums[0], parents[0].flatten(), tokens[0].flatten()
        return torch.stack([sums.double(), parents.double(), tokens.double()], 3).flatten(1, 2).transpose(0, 1)

    def advance(self) -> None:
        """Give each beam its parent's rows so far. Those further down the list are still unwritten, and stay."""
        _, starts, shared, lane, lanes, positions = self.queries[:, : len(self._tokens), None]
        first_lane = starts + shared + self._steps.minimum(positions - shared) * lanes
        self.listed_rows[first_lane + lane] = self.listed_rows[first_lane + self._parents[:, None]]
        self.queries[0, : len(self._tokens)] = self._tokens
        self.queries[-1] += 1


class BeamEngine(Engine):
    """Every request must have a seed of None for each beam, and all equally many."""

    def _new_batch(self, cache: KeyValueCache, largest: int, most_lanes: int) -> Batch:
        return _BeamBatch(self, cache, largest, most_lanes)

    def _new_lanes(self, number: int, request: Request, cache: KeyValueCache) -> Lanes:
        return _Beams(number, request, cache, self.pace.burst)
