"""Continuous batching, on the host: which sequences run, and which KV slots each of them holds.

A request asks for several outputs of one prompt. Each output is a sequence, and all of them share the prompt's slots.
A sequence reserves slots up to its length limit when it starts, so none is ever preempted.
"""

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cplcore.decoding.sampler import GREEDY, NOT_FINITE, UNIFORMS_PER_TOKEN
from cplcore.model.network import Slots
from cplcore.prompts.tokens import Tokens

PADDING_SLOT = 0  # never allocated: the sequences that pad a batch write to it
_MIN_FREE = 1 / 16  # of the batch and of the cache, before prompts enter, so that a prefill is worth its pass


class BatchLimits(NamedTuple):
    max_prefill_tokens: int  # in one forward pass
    batch_sizes: Sequence[int]  # a batch is padded to one of these. Larger ones would be no more efficient
    steps_per_sync: int  # the host reads the new tokens only this often. A sequence that ends idles until then


CPU_LIMITS = BatchLimits(1024, range(1, 257), 1)
GPU_LIMITS = BatchLimits(8192, (16, 32, *range(64, 512, 64), *range(512, 1025, 128)), 4)


class Request(NamedTuple):
    prompt: Tokens
    limit: int  # on each output's tokens, its stop token included
    seeds: Sequence[int | None]  # one for each output; None decodes greedily
    forced_tokens: int = 0  # how many tokens at the prompt's end count in a beam's length
    keeps_stop_token: bool = False  # whether an output ends with the very stop token that was drawn

    def max_steps(self, steps_per_sync: int) -> int:
        """Return the limit, rounded up to the sync at which the host sees that it was reached."""
        return -(-self.limit // steps_per_sync) * steps_per_sync

    def slots_needed(self, steps_per_sync: int) -> int:
        # The prompt's last token is not in the prefix: it is each sequence's first input, so prefill never samples.
        return len(self.prompt) - 1 + len(self.seeds) * self.max_steps(steps_per_sync)


class Decoded(NamedTuple):
    tokens: list[int]  # without the stop token, unless the request keeps it
    cut_off: bool


class SlotAllocator:
    """Hands out the KV slots 1 to `size` from a stack. A slot holds one token, so any free slot serves any sequence."""

    def __init__(self, size: int) -> None:
        self.size = self.free_slots = size
        self._stack = np.arange(size, PADDING_SLOT, -1)

    def allocate(self, count: int) -> Slots:
        self.free_slots -= count
        return self._stack[self.free_slots : self.free_slots + count][::-1].copy()

    def free(self, slots: Slots) -> None:
        self._stack[self.free_slots : self.free_slots + len(slots)] = slots[::-1]
        self.free_slots += len(slots)


class SequenceGroup:
    """The sequences of one request, from its prefill until the last of them ends."""

    def __init__(self, request_id: int, request: Request, allocator: SlotAllocator, steps_per_sync: int) -> None:
        self.request_id, self.request = request_id, request
        self.allocator, self.steps_per_sync = allocator, steps_per_sync
        max_steps, count = request.max_steps(steps_per_sync), len(request.seeds)
        self.prefix_slots = allocator.allocate(len(request.prompt) - 1)
        self.outputs = [Decoded([], True) for _ in range(count)]
        self.steps = 0
        # These have a column for each sequence that is still running.
        self.running = list(range(count))
        self.last_tokens = [int(request.prompt[-1])] * count
        self._output_slots = allocator.allocate(max_steps * count).reshape(max_steps, count)
        self._uniforms = np.full((max_steps, count, UNIFORMS_PER_TOKEN), GREEDY)
        for column, seed in enumerate(request.seeds):
            if seed is not None:
                self._uniforms[:, column] = np.random.default_rng(seed).random((max_steps, UNIFORMS_PER_TOKEN))

    def slot_list(self) -> Slots:
        """Return the group's list for a `SlotTable`, long enough for the steps until the next sync."""
        return np.concatenate([self.prefix_slots, self._output_slots[: self.steps + self.steps_per_sync].ravel()])

    def next_uniforms(self) -> np.ndarray:
        return self._uniforms[self.steps : self.steps + self.steps_per_sync]

    def update(self, results: Sequence[list[Any]], stop_ids: Collection[int]) -> None:
        """Append each running sequence's tokens since the last sync, up to its end. One that ended frees its slots."""
        tokens_left, kept = self.request.limit - self.steps, []
        self.steps += self.steps_per_sync
        for column, (index, tokens) in enumerate(zip(self.running, results, strict=True)):
            for token in tokens[:tokens_left]:
                if token == NOT_FINITE:
                    raise FloatingPointError
                if token in stop_ids:
                    ending = [token] if self.request.keeps_stop_token else []
                    self.outputs[index] = Decoded(self.outputs[index].tokens + ending, cut_off=False)
                    break
                self.outputs[index].tokens.append(token)
            if self.outputs[index].cut_off and tokens_left > self.steps_per_sync:
                kept.append(column)
            else:
                self.allocator.free(self._output_slots[:, column])
        self.last_tokens = [results[column][-1] for column in kept]
        if len(kept) < len(self.running):
            self.running = [self.running[column] for column in kept]
            self._output_slots, self._uniforms = self._output_slots[:, kept], self._uniforms[:, kept]
            if not kept:
                self.allocator.free(self.prefix_slots)


def in_trie_order(prompts: Mapping[int, Tokens]) -> Iterator[tuple[int, int]]:
    """Sort prompts that start alike together. Yield each one's id, and how many tokens it adds to the one before."""
    previous: Tokens = np.empty(0, np.int32)
    for prompt_id in sorted(prompts, key=lambda prompt_id: prompts[prompt_id].tobytes()):
        prompt = prompts[prompt_id]
        differing = np.flatnonzero(prompt[: len(previous)] != previous[: len(prompt)])
        shared = int(differing[0]) if len(differing) else min(len(prompt), len(previous))
        yield prompt_id, len(prompt) - shared
        previous = prompt


class Scheduler:
    """Moves requests from `waiting` to `running`, as finished ones leave space in the batch and in the cache."""

    def __init__(
        self,
        requests: dict[int, Request],
        limits: BatchLimits,
        allocator: SlotAllocator,
        group_class: type[SequenceGroup],
    ) -> None:
        self.requests, self.limits, self.allocator, self.group_class = requests, limits, allocator, group_class
        self.waiting = deque(in_trie_order({request_id: request.prompt for request_id, request in requests.items()}))
        self.running: list[SequenceGroup] = []

    def admit(self) -> list[list[SequenceGroup]]:
        """Start as many waiting requests as fit, and return them, divided into prefill passes."""
        allocator, (max_prefill_tokens, batch_sizes, steps_per_sync) = self.allocator, self.limits
        free_sequences = batch_sizes[-1] - sum(len(group.running) for group in self.running)
        if free_sequences < _MIN_FREE * batch_sizes[-1] or allocator.free_slots < _MIN_FREE * allocator.size:
            return []
        passes: list[list[SequenceGroup]] = []
        pass_tokens = 0
        while self.waiting:
            request_id, new_tokens = self.waiting[0]
            request = self.requests[request_id]
            if len(request.seeds) > free_sequences or request.slots_needed(steps_per_sync) > allocator.free_slots:
                break
            self.waiting.popleft()
            free_sequences -= len(request.seeds)
            pass_tokens += new_tokens
            if not passes or pass_tokens > max_prefill_tokens:
                passes.append([])
                pass_tokens = len(request.prompt)  # the first prompt of a pass shares nothing
            self.running.append(self.group_class(request_id, request, allocator, steps_per_sync))
            passes[-1].append(self.running[-1])
        return passes

    def pop_finished(self) -> list[SequenceGroup]:
        finished = [group for group in self.running if not group.running]
        self.running = [group for group in self.running if group.running]
        return finished
