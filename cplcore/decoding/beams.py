"""Beam search, with the scoring and stopping that transformers has by default.

A request's sequences are its beams. A beam that continues another takes over that one's list of slots, so no key is
ever copied. Which beams continue does not depend on those that have ended. So the device picks them at each step, and
at each sync the host replays its picks, collects the outputs that ended, and decides whether to stop.
"""

import heapq
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cplcore.decoding.batch import Batch
from cplcore.decoding.engine import Engine
from cplcore.decoding.scheduler import Decoded, Request, SequenceGroup, SlotAllocator
from cplcore.runtime.devices import to_device


class _BeamGroup(SequenceGroup):
    """The beams of one request. They end together, and have one output."""

    def __init__(self, request_id: int, request: Request, allocator: SlotAllocator, steps_per_sync: int) -> None:
        super().__init__(request_id, request, allocator, steps_per_sync)
        self._all_slots = np.concatenate([self.prefix_slots, self._output_slots.ravel()])
        self._paths = np.stack([self._output_slots, np.zeros_like(self._output_slots)])  # [2, steps, beams]
        self._output_slots, self._tokens = self._paths
        # Summed log-probabilities. The beams start alike, so only one counts.
        self.sums = [0.0] + [-math.inf] * (len(self.running) - 1)
        self._best_means = [-math.inf] * len(self.running)  # a heap of the ended outputs' mean log-probabilities

    def update(self, results: Sequence[list[Any]], stop_ids: Collection[int]) -> None:
        """Follow each step since the last sync, from its `_BeamBatch.results`."""
        for step_results in zip(*results, strict=True):
            continuing, best = zip(*step_results, strict=True)
            self.steps += 1
            is_last, length = self.steps == self.request.limit, self.steps + self.request.forced_tokens
            for total, parent, token in best:
                if math.isnan(total):
                    raise FloatingPointError
                if int(token) in stop_ids:
                    self._add_output(total / length, int(parent), [], cut_off=False)
                elif is_last:
                    self._add_output(total / length, int(parent), [int(token)], cut_off=True)
            self.sums, parents, tokens = map(list, zip(*continuing, strict=True))
            # A heuristic: a longer output could still reach a better mean.
            if is_last or self.sums[0] / length <= self._best_means[0]:
                self.running = []
                self.allocator.free(self._all_slots)
                return
            self.last_tokens = list(map(int, tokens))
            self._paths[:, : self.steps] = self._paths[:, : self.steps, list(map(int, parents))]
            self._tokens[self.steps - 1] = self.last_tokens

    def _add_output(self, mean: float, parent: int, ending: list[int], cut_off: bool) -> None:
        if mean > max(self._best_means):
            self.outputs = [Decoded(self._tokens[: self.steps - 1, parent].tolist() + ending, cut_off)]
        heapq.heappushpop(self._best_means, mean)


class _BeamBatch(Batch):
    def __init__(self, engine: Engine, slots: int, max_size: int, beams: int) -> None:
        super().__init__(engine.model, engine.sampler, slots, max_size, beams, engine.limits.steps_per_sync)
        stops = np.isin(np.arange(self.sampler.vocabulary), list(engine.stop_ids))
        self._is_stop = to_device(stops, self.device).bool()
        # Enough for one beam to be every next beam's parent, even if it likes the stop tokens best.
        self._top_k = min(beams + int(stops.sum()), len(stops))
        # Each beam's likeliest tokens, and the bits of their log-probabilities: a graph has one output.
        self.outputs = self.outputs.new_zeros(max_size, 2, self._top_k, dtype=torch.int32)

    def load(self, groups: Sequence[Any], size: int) -> Tensor:
        self._sums = to_device([group.sums for group in groups], self.device, torch.float32)
        self._steps = torch.arange(max(group.steps for group in groups) + self.steps_per_sync, device=self.device)
        return super().load(groups, size)

    def step(self, size: int) -> None:
        logprobs, tokens = self.sampler.top_logprobs(self._hidden_states(size), self._top_k)
        self.outputs[:size, 0], self.outputs[:size, 1] = tokens, logprobs.view(torch.int32)

    def results(self, count: int) -> Tensor:
        """Return [count, 2, 3]: each request's best continuations without a stop token, and its best of all.

        Both are sorted, best first. A continuation is a summed log-probability, a parent beam and a token.
        """
        tokens, logprobs = self.outputs[:count].view(*self._sums.shape, 2, -1).unbind(2)
        tokens, sums = tokens.flatten(1), (self._sums[:, :, None] + logprobs.view(torch.float32)).flatten(1)
        without_stops = sums.masked_fill(self._is_stop[tokens], -torch.inf)
        sums, indices = torch.stack([without_stops, sums]).topk(self.max_group_size)
        parents, tokens = indices // self._top_k, tokens.expand(2, -1, -1).gather(2, indices)
        self._sums, self._parents, self._tokens = sums[0], parents[0].flatten(), tokens[0].flatten()
        return torch.stack([sums.double(), parents.double(), tokens.double()], 3).flatten(1, 2).transpose(0, 1)

    def advance(self) -> None:
        """Give each beam its parent's slots so far. Those further down the list are still unwritten, and stay."""
        _, starts, prefix_lengths, beam, beams, positions = self.inputs[:, : len(self._tokens), None]
        step_starts = starts + prefix_lengths + self._steps.minimum(positions - prefix_lengths) * beams
        self.slot_lists[step_starts + beam] = self.slot_lists[step_starts + self._parents[:, None]]
        self.inputs[0, : len(self._tokens)] = self._tokens
        self.inputs[-1] += 1


class BeamEngine(Engine):
    """Every request must have a seed of None for each beam, and all must have equally many."""

    group_class = _BeamGroup

    def _new_batch(self, slots: int, max_size: int, max_group_size: int) -> Batch:
        return _BeamBatch(self, slots, max_size, max_group_size)
