"""The decode step, on the device. It touches only fixed buffers, so a CUDA graph can replay its launches as one."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpl_kernels.decode import SlotTable
from cplcore.decoding.sampler import UNIFORMS_PER_TOKEN, Sampler
from cplcore.decoding.scheduler import PADDING_SLOT, SequenceGroup, SlotAllocator
from cplcore.model.backends import describe_failure
from cplcore.model.network import Network
from cplcore.runtime.devices import to_device

_PADDING_INPUT = 0, 0, 0, 0, 1, 0  # a lone sequence without a prefix, which reads the first of the slot lists


class Batch:
    """The KV cache, the allocator of its slots, and the buffers for a step of up to `max_size` sequences."""

    def __init__(
        self, model: Network, sampler: Sampler, slots: int, max_size: int, max_group_size: int, steps_per_sync: int
    ) -> None:
        self.model, self.sampler, self.device = model, sampler, model.head.device
        self.max_group_size, self.steps_per_sync = max_group_size, steps_per_sync
        self.cache = model.new_cache(slots + 1)  # with the padding slot
        self.allocator = SlotAllocator(slots)
        self.slot_lists = torch.zeros(steps_per_sync + slots, dtype=torch.int64, device=self.device)
        # A column for each sequence: its token, then its entries in a `SlotTable`, of which the position is the last.
        self.inputs = self.slot_lists.new_zeros(len(_PADDING_INPUT), max_size)
        self.uniforms = self.slot_lists.new_zeros(max_size, UNIFORMS_PER_TOKEN, dtype=torch.float64)
        self.outputs = self.slot_lists.new_zeros(max_size)

    def can_serve(self, slots: int, max_group_size: int) -> bool:
        return slots <= self.allocator.size and max_group_size == self.max_group_size

    def load(self, groups: Sequence[SequenceGroup], size: int) -> Tensor:
        """Fill the buffers, padded to `size`. Return the uniform numbers [steps, sequences, 2] until the next sync."""
        lists, inputs, start = [np.full(self.steps_per_sync, PADDING_SLOT)], [], self.steps_per_sync
        for group in groups:
            prefix, count = len(group.prefix_slots), len(group.last_tokens)
            position = prefix + group.steps
            inputs += [(token, start, prefix, index, count, position) for index, token in enumerate(group.last_tokens)]
            lists.append(group.slot_list())
            start += len(lists[-1])
        self.slot_lists[:start] = to_device(np.concatenate(lists), self.device)
        self.inputs[:, :size] = to_device(inputs + [_PADDING_INPUT] * (size - len(inputs)), self.device).T
        return to_device(np.concatenate([group.next_uniforms() for group in groups], 1), self.device, torch.float64)

    def _hidden_states(self, size: int) -> Tensor:
        tokens, *entries = self.inputs[:, :size]
        return self.cache.step(tokens, SlotTable._make([self.slot_lists, *entries, self.max_group_size]))

    def step(self, size: int) -> None:
        """Sample the next token of the first `size` sequences. This is what a graph holds."""
        self.outputs[:size] = self.sampler(self._hidden_states(size), self.uniforms[:size], self.model.kernels.sampler)

    def results(self, count: int) -> Tensor:
        """Return what `SequenceGroup.update` needs of this step, for each of the `count` real sequences."""
        return self.outputs[:count].clone()

    def advance(self) -> None:
        """Make the sampled tokens the next inputs."""
        torch.clamp(self.outputs, min=0, out=self.inputs[0])  # NOT_FINITE is no token
        self.inputs[-1] += 1


# ---- CUDA graphs ----


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """Return the same stream for every capture, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def cuda_capture(work: Callable[[], None], earlier: Iterable[torch.cuda.CUDAGraph]) -> torch.cuda.CUDAGraph:
    """Capture `work` in the memory pool of the `earlier` graphs. They can share it, since no two run at once."""
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
    pool = next((other.pool() for other in earlier), None)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        if pool is None:  # what a library sets up at its first call on a stream cannot be captured
            work()
            stream.synchronize()
        # During a capture the allocator can free nothing, neither cached blocks nor the pools of dropped graphs.
        torch.cuda.empty_cache()
        # Other threads, such as NCCL's watchdog, go on calling CUDA.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph


class GraphRunner:
    """Runs a batch's step, with a graph for each batch size. Running a step twice on one input must change nothing.

    A size is captured at its first use. At its second, on other inputs, the graph must repeat the eager step's result.
    After a failure `on_failure` gets the cause, and all steps run eagerly, as they do without a `capture`.
    """

    def __init__(self, batch: Batch, capture: Callable[..., Any] | None, on_failure: Callable[[str], None]) -> None:
        self.batch, self.capture, self.on_failure = batch, capture, on_failure
        self._graphs: dict[int, Any] = {}
        self._checked: set[int] = set()

    def step(self, size: int, count: int) -> None:
        """Run a step of `size` sequences, of which the first `count` are real and the rest are padding."""
        if size in self._checked:
            self._graphs[size].replay()
            return
        self.batch.step(size)
        if not self.capture:
            return
        expected = self.batch.outputs[:count].clone()
        try:
            if size in self._graphs:
                self._check(size, expected)
            else:
                self._graphs[size] = self.capture(partial(self.batch.step, size), self._graphs.values())
        except torch.OutOfMemoryError:
            raise  # the cache is too large, which the caller can say
        except RuntimeError as error:
            self.capture, self._graphs, self._checked = None, {}, set()
            cause = describe_failure("CUDA graph", error, self.batch.device)
            self.on_failure(f"decoding cannot use CUDA graphs, and is slower without. {cause}")
        self.batch.outputs[:count] = expected

    def _check(self, size: int, expected: Tensor) -> None:
        self.batch.outputs[: len(expected)] = ~expected  # so that a graph that writes nothing fails
        self._graphs[size].replay()
        if not torch.equal(self.batch.outputs[: len(expected)], expected):
            raise RuntimeError("a replayed step chose other tokens than the step itself")
        self._checked.add(size)
