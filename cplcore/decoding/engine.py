"""Continuous batching: each prompt is read once for all its samples, and finished ones make room for waiting ones."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch

from cplcore.decoding.batch import Batch
from cplcore.decoding.cache import KeyValueCache, bytes_per_row
from cplcore.decoding.graphs import Graphs, cuda_capture
from cplcore.decoding.outputs import Decoded, Lanes, Request
from cplcore.decoding.packed_weights import weights_prepacked
from cplcore.decoding.sampler import Sampler
from cplcore.decoding.sharing import in_trie_order
from cplcore.model.lora import adapter_cast_once
from cplcore.model.network import Network
from cplcore.runtime.errors import UserError


class Pace(NamedTuple):
    prefill_rows: int  # in one pass
    sizes: Sequence[int]  # that a batch may have. More lanes than the last make the products no more efficient
    burst: int  # steps from one look of the host at the tokens to the next. A lane that ends idles until then


CPU_PACE = Pace(1024, range(1, 257), 1)
GPU_PACE = Pace(8192, (16, 32, *range(64, 512, 64), *range(512, 1025, 128)), 4)
_LEAST_ROOM = 1 / 16  # of the batch and the cache, before prompts enter: so that a pass is worth reading the weights


@dataclass
class Engine:
    model: Network
    sampler: Sampler
    stop_ids: Collection[int]
    cache_bytes: int
    on_fallback: Callable[[str, str], None]  # gets "cache" or "graphs", and what went wrong with it
    stays_open: bool = False  # until `close`, all calls share one cache of all `cache_bytes`, and its graphs

    def __post_init__(self) -> None:
        head = self.model.head
        self.pace = CPU_PACE if head.is_cpu else GPU_PACE
        # PyTorch's form of the attention asks the device for its shapes, which no graph can hold.
        self.capture = cuda_capture if head.is_cuda and self.model.kernels.decode == "triton" else None
        self._opened: tuple[Batch, Graphs] | None = None
        self._weights_held = ExitStack()

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, list[Decoded]]]:
        """Each request's number and outputs, as it finishes."""
        row_bytes = bytes_per_row(self.model.config, self.model.head.dtype)
        rows, needs = self.cache_bytes // row_bytes, [request.rows(self.pace.burst) for request in requests]
        try:
            if fitting := {number: request for number, request in enumerate(requests) if needs[number] <= rows}:
                most = sum(sorted(needs[number] for number in fitting)[-self.pace.sizes[-1] :])
                yield from self._run(fitting, rows if self.stays_open else min(rows, most))
            # Last, so that all else is done should the memory not suffice.
            if too_long := {number: request for number, request in enumerate(requests) if needs[number] > rows}:
                gigabytes = max(needs) * row_bytes / 2**30
                problem = f"a prompt is too long for the cache, and gets one of {gigabytes:.3g} GB"
                self.on_fallback("cache", f"{problem}; raise --cache-gb, or lower --context-tokens or --max-new-tokens")
                yield from self._run(too_long, max(needs))
        finally:
            if not self.stays_open:
                self.close()

    def close(self) -> None:
        """Drop the cache and the graphs. Until then, the model's weights must not change."""
        self._opened = None
        self._weights_held.close()

    def _open(self, rows: int, sizes: list[int], lanes: list[int]) -> tuple[Batch, Graphs]:
        """A graph holds the addresses of the cache, the batch and the adapter's cast, so these go together."""
        if not (self._opened and rows <= self._opened[0].cache.size and max(lanes) == self._opened[0].most_lanes):
            self.close()  # first, so that two caches are never in memory together
            batch = self._new_batch(KeyValueCache(self.model, rows), sizes[-1], max(lanes))
            self._opened = batch, Graphs(batch.step, batch.chosen, self.capture, partial(self.on_fallback, "graphs"))
            self._weights_held.enter_context(adapter_cast_once(self.model))
            self._weights_held.enter_context(weights_prepacked(self.model, self.sampler, sum(lanes)))
        return self._opened

    @torch.inference_mode()
    def _run(self, requests: dict[int, Request], rows: int) -> Iterator[tuple[int, list[Decoded]]]:
        lane_counts = [len(request.seeds) for request in requests.values()]
        sizes = sorted({*self.pace.sizes, max(*lane_counts, self.pace.sizes[-1])})
        batch, graphs = self._open(rows, sizes, lane_counts)
        waiting = deque(in_trie_order({number: request.prompt for number, request in requests.items()}))
        running: list[Lanes] = []
        while waiting or running:
            room = sizes[-1] - sum(len(lanes.running) for lanes in running)
            if room >= _LEAST_ROOM * sizes[-1] and batch.cache.free >= _LEAST_ROOM * batch.cache.size:
                running += self._admit(waiting, requests, room, batch.cache)
            self._burst(running, sizes, batch, graphs)
            yield from ((lanes.number, lanes.outputs) for lanes in running if not lanes.running)
            running = [lanes for lanes in running if lanes.running]

    def _new_batch(self, cache: KeyValueCache, largest: int, most_lanes: int) -> Batch:
        return Batch(self.model, self.sampler, cache, largest, most_lanes, self.pace.burst)

    def _new_lanes(self, number: int, request: Request, cache: KeyValueCache) -> Lanes:
        return Lanes(number, request, cache, self.pace.burst)

    def _admit(
        self, waiting: deque[tuple[int, int]], requests: dict[int, Request], room: int, cache: KeyValueCache
    ) -> list[Lanes]:
        """Start as many of the waiting requests as there are lanes and rows for."""
        passes: list[list[Lanes]] = []
        packed = 0
        while waiting:
            number, unshared = waiting[0]
            request = requests[number]
            if len(request.seeds) > room or request.rows(self.pace.burst) > cache.free:
                break
            if not passes or packed + unshared > self.pace.prefill_rows:
                passes.append([])
                packed, unshared = 0, len(request.prompt)
            passes[-1].append(self._new_lanes(number, request, cache))
            room, packed = room - len(request.seeds), packed + unshared
            waiting.popleft()
        for together in passes:
            cache.states.prefill([own.request.prompt[:-1] for own in together], [own.shared_rows for own in together])
        return [lanes for together in passes for lanes in together]

    def _burst(self, running: list[Lanes], sizes: list[int], batch: Batch, graphs: Graphs) -> None:
        used, steps = sum(len(lanes.running) for lanes in running), []
        size = next(size for size in sizes if size >= used)
        for uniforms in batch.load(running, size):
            batch.uniforms[:used] = uniforms
            graphs.run(size, used)
            steps.append(batch.outcome(used))
            batch.advance()
        tokens = iter(torch.stack(steps, 1).tolist())  # the host's one wait
        try:
            for lanes in running:
                lanes.extend(list(islice(tokens, len(lanes.running))), self.stop_ids)
        except FloatingPointError:
            dtype = self.model.head.dtype
            raise UserError(f"the model's logits are not finite in {dtype}; check the weights and --dtype") from None
