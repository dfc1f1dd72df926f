"""The decoding loop, from prompts' tokens to outputs' tokens: admit requests, prefill them, and step the batch."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch

from cpl_kernels.layers import can_pack, pack_weight
from cplcore.decoding.batch import Batch, GraphRunner, cuda_capture
from cplcore.decoding.sampler import Sampler
from cplcore.decoding.scheduler import CPU_LIMITS, GPU_LIMITS, Decoded, Request, Scheduler, SequenceGroup
from cplcore.model.config import NetworkConfig
from cplcore.model.lora import Casts, adapter_cast_once, projections
from cplcore.model.network import Network
from cplcore.runtime.errors import UserError

_MAX_PREPACKED_BYTES = 4 * 2**30  # the packed weights are a second copy


def bytes_per_slot(config: NetworkConfig, dtype: torch.dtype) -> int:
    return math.prod(config.cache_shape) * dtype.itemsize


@dataclass
class Engine:
    model: Network
    sampler: Sampler
    stop_ids: Collection[int]
    cache_bytes: int
    on_fallback: Callable[[str, str], None]  # gets "cache" or "graphs", and what went wrong with it

    group_class = SequenceGroup

    def __post_init__(self) -> None:
        head = self.model.head
        self.limits = CPU_LIMITS if head.is_cpu else GPU_LIMITS
        # PyTorch's form of the attention asks the device for its shapes, which no graph can hold.
        self.capture = cuda_capture if head.is_cuda and self.model.kernels.decode == "triton" else None
        self._runner: GraphRunner | None = None
        self._prepared_weights: ExitStack | None = None
        self._casts: Casts = []

    def generate(self, requests: Sequence[Request], keep_open: bool = False) -> Iterator[tuple[int, list[Decoded]]]:
        """Yield each request's index and outputs, as it finishes.

        With `keep_open`, the cache takes all of `cache_bytes`, and it and its graphs serve later calls until `close`.
        """
        slot_bytes = bytes_per_slot(self.model.config, self.model.head.dtype)
        max_slots = self.cache_bytes // slot_bytes
        needs = [request.slots_needed(self.limits.steps_per_sync) for request in requests]
        fitting = {index: request for index, request in enumerate(requests) if needs[index] <= max_slots}
        too_long = {index: request for index, request in enumerate(requests) if needs[index] > max_slots}
        try:
            if fitting:
                peak_need = sum(sorted(needs[index] for index in fitting)[-self.limits.batch_sizes[-1] :])
                yield from self._run(fitting, max_slots if keep_open else min(max_slots, peak_need))
            if too_long:  # last, so that all else is done should the memory not suffice
                gigabytes = max(needs) * slot_bytes / 2**30
                problem = f"a prompt is too long for the cache, and gets one of {gigabytes:.3g} GB"
                self.on_fallback("cache", f"{problem}; raise --cache-gb, or lower --context-tokens or --max-new-tokens")
                yield from self._run(too_long, max(needs))
        finally:
            if not keep_open:
                self.close()

    @torch.inference_mode()
    def _run(self, requests: dict[int, Request], slots: int) -> Iterator[tuple[int, list[Decoded]]]:
        limits, max_group_size = self.limits, max(len(request.seeds) for request in requests.values())
        if max_group_size > limits.batch_sizes[-1]:  # a request's sequences start together
            limits = limits._replace(batch_sizes=[*limits.batch_sizes, max_group_size])
        runner = self._open(slots, limits.batch_sizes[-1], max_group_size)
        scheduler = Scheduler(requests, limits, runner.batch.allocator, self.group_class)
        while scheduler.waiting or scheduler.running:
            for groups in scheduler.admit():
                prefixes = [group.request.prompt[:-1] for group in groups]
                runner.batch.cache.prefill(prefixes, [group.prefix_slots for group in groups])
            self._decode(scheduler.running, limits.batch_sizes, runner)
            for group in scheduler.pop_finished():
                yield group.request_id, group.outputs

    def _decode(self, groups: list[SequenceGroup], batch_sizes: Sequence[int], runner: GraphRunner) -> None:
        """Run `steps_per_sync` steps, and only then wait for the device and give the groups their results."""
        count = sum(len(group.running) for group in groups)
        size = next(size for size in batch_sizes if size >= count)
        batch, steps = runner.batch, []
        for uniforms in batch.load(groups, size):
            batch.uniforms[:count] = uniforms
            runner.step(size, count)
            steps.append(batch.results(count))
            batch.advance()
        by_sequence = iter(torch.stack(steps, 1).tolist())
        try:
            for group in groups:
                group.update(list(islice(by_sequence, len(group.running))), self.stop_ids)
        except FloatingPointError:
            dtype = self.model.head.dtype
            raise UserError(f"the model's logits are not finite in {dtype}; check the weights and --dtype") from None

    def _open(self, slots: int, max_size: int, max_group_size: int) -> GraphRunner:
        """Make a cache, a batch and the adapter's cast, or keep all three: the graphs hold their addresses."""
        if not (self._runner and self._runner.batch.can_serve(slots, max_group_size)):
            self.close()  # first, so that two caches are never in memory together
            batch = self._new_batch(slots, max_size, max_group_size)
            self._runner = GraphRunner(batch, self.capture, partial(self.on_fallback, "graphs"))
        if not self._prepared_weights:
            self._prepared_weights = prepared = ExitStack()
            self._casts = prepared.enter_context(adapter_cast_once(self.model, self._casts))
            prepared.enter_context(prepacked_weights(self.model))
            if self.model.packed_head is not None:
                prepared.callback(setattr, self.sampler, "head", self.sampler.head)
                self.sampler.head = self.model.packed_head
        return self._runner

    def _new_batch(self, slots: int, max_size: int, max_group_size: int) -> Batch:
        return Batch(self.model, self.sampler, slots, max_size, max_group_size, self.limits.steps_per_sync)

    def release_weights(self) -> None:
        """Let the adapter be trained in place. The cache and the graphs stay, and the next call sees the update."""
        if self._prepared_weights:
            self._prepared_weights.close()
        self._prepared_weights = None

    def close(self) -> None:
        """Drop the cache and the graphs. Until this or `release_weights`, the model's weights must not change."""
        self.release_weights()
        self._runner, self._casts = None, []


@contextmanager
def prepacked_weights(model: Network) -> Iterator[None]:
    """Rearrange the weights once for a CPU, where a product with few rows would spend up to half its time on that.

    The weights must not change in the block. An inner block uses those of an outer one.
    """
    is_wanted = model.packed_head is None and can_pack(model.head) and not (model.compiled or model.is_quantized)
    if not is_wanted or sum(weight.nbytes for weight in model.parameters()) > _MAX_PREPACKED_BYTES:
        yield
        return
    is_fused = model.kernels.lora == "triton"  # the fused LoRA product takes only plain weights
    modules = [projection for projection, _ in projections(model) if not (is_fused and projection.lora)]
    try:
        model.packed_head = pack_weight(model.head)
        for projection in modules:
            projection.packed = pack_weight(projection.weight)
        yield
    finally:
        model.packed_head = None
        for projection in modules:
            projection.packed = None
