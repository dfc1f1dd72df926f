"""Continuous batching: each prompt is read once for all its samples, and finished ones make room for waiting ones."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpl_kernels import pack_sequences
from cplcore.decoding.cache import KeyValueCache, bytes_per_position
from cplcore.decoding.sampler import UNIFORMS_PER_TOKEN, Sampler
from cplcore.model.decoder import Decoder
from cplcore.model.lora import adapter_cast_once
from cplcore.prompts.chat import Tokens
from cplcore.runtime.devices import to_device

_PREFILL_TOKENS = {"cpu": 1024, "cuda": 8192}
# More rows than this make the products no more efficient.
_MOST_ROWS = {"cpu": 256, "cuda": 2048}


class Request(NamedTuple):
    prompt: Tokens
    limit: int  # on each output's tokens, its stop token included
    seeds: Sequence[int | None]  # one for each output; None decodes greedily

    @property
    def positions(self) -> int:
        return len(self.prompt) + len(self.seeds) * self.limit


class Decoded(NamedTuple):
    tokens: list[int]  # without the stop token
    cut_off: bool


class _Lane:
    """One output while it grows."""

    def __init__(self, seed: int | None, limit: int) -> None:
        self.tokens: list[int] = []
        self.limit, self.stopped = limit, False
        self._uniforms = None if seed is None else np.random.default_rng(seed).random((limit, UNIFORMS_PER_TOKEN))

    @property
    def is_running(self) -> bool:
        return not self.stopped and len(self.tokens) < self.limit

    def uniforms(self) -> NDArray[np.float64] | None:
        return None if self._uniforms is None else self._uniforms[len(self.tokens)]


class _Slot(NamedTuple):
    number: int  # of the request
    prompt_length: int
    lanes: list[_Lane]


@dataclass
class Engine:
    model: Decoder
    sampler: Sampler
    stop_ids: Collection[int]
    cache_bytes: int

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, list[Decoded]]]:
        """Each request's number and outputs, as it finishes."""
        waiting = deque(sorted(enumerate(requests), key=lambda item: -item[1].positions))
        while waiting:
            # A cache is sized for its largest request. Much smaller ones get a new one, if it would hold more.
            largest, lanes = waiting[0][1].positions, max(len(request.seeds) for _, request in waiting)
            fitting = self.cache_bytes // (largest * bytes_per_position(self.model.config, self.model.head.dtype))
            wanted = min(len(waiting), max(1, _MOST_ROWS[self.model.head.device.type] // lanes))
            slots = max(1, min(fitting, wanted))
            batch = deque[tuple[int, Request]]()
            while waiting and (slots == wanted or len(batch) < slots or 2 * waiting[0][1].positions > largest):
                batch.append(waiting.popleft())
            with adapter_cast_once(self.model):
                yield from self._run(batch, slots, largest, lanes)

    @torch.inference_mode()
    def _run(
        self, waiting: deque[tuple[int, Request]], size: int, positions: int, lanes: int
    ) -> Iterator[tuple[int, list[Decoded]]]:
        cache = KeyValueCache(self.model.config, size, positions, lanes, self.model.head)
        slots: list[_Slot] = []
        while waiting or slots:
            if waiting and size - len(slots) > size // 8:  # several at a time, so that a pass is worth its weights
                while waiting and len(slots) < size:
                    slots += self._prefill(waiting, size - len(slots), cache)
            else:
                self._step(slots, cache)
            for place in reversed(range(len(slots))):
                if not any(lane.is_running for lane in slots[place].lanes):
                    finished, slots[place] = slots[place], slots[-1]
                    slots.pop()
                    cache.release(place)
                    yield finished.number, [Decoded(lane.tokens, not lane.stopped) for lane in finished.lanes]

    def _prefill(self, waiting: deque[tuple[int, Request]], room: int, cache: KeyValueCache) -> list[_Slot]:
        slots: list[_Slot] = []
        prompts, tokens = [], 0
        while waiting and len(slots) < room and tokens < _PREFILL_TOKENS[cache.device.type]:
            number, (prompt, limit, seeds) = waiting.popleft()
            slots.append(_Slot(number, len(prompt), [_Lane(seed, limit) for seed in seeds]))
            prompts.append(prompt)
            tokens += len(prompt)
        tree = pack_sequences(prompts, cache.device)
        last_rows = tree.path_rows[to_device(np.cumsum(tree.lengths) - 1, cache.device)]
        hidden = self.model(
            tree.tokens, tree.positions, cache.add_prompts(tree, self.model.kernels.attention), last_rows
        )
        prompt_of_lane = to_device([place for place, slot in enumerate(slots) for _ in slot.lanes], cache.device)
        self._extend([lane for slot in slots for lane in slot.lanes], hidden[prompt_of_lane])
        return slots

    def _step(self, slots: list[_Slot], cache: KeyValueCache) -> None:
        running = [
            (lane, place, number, lane.tokens[-1], slot.prompt_length + len(lane.tokens) - 1)
            for place, slot in enumerate(slots)
            for number, lane in enumerate(slot.lanes)
            if lane.is_running
        ]
        lanes, places, numbers, tokens, positions = map(list, zip(*running, strict=True))
        attend = cache.add_tokens(places, numbers)
        self._extend(lanes, self.model(*to_device([tokens, positions], cache.device), attend))

    def _extend(self, lanes: list[_Lane], hidden: Tensor) -> None:
        for lane, token in zip(lanes, self.sampler(hidden, [lane.uniforms() for lane in lanes]), strict=True):
            lane.stopped = token in self.stop_ids
            if not lane.stopped:
                lane.tokens.append(token)
