"""Engines and requests for tests, a reference for the sampler, and a stand-in for a CUDA graph."""

import math
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from cplcore.corpus.corpus import Segment, place_in_documents
from cplcore.decoding.engine import bytes_per_slot
from cplcore.decoding.generator import Generator
from cplcore.decoding.sampler import GREEDY
from cplcore.decoding.scheduler import CPU_LIMITS, BatchLimits
from cplcore.model.model import Model
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from cplcore.settings import DecodeSettings
from tests.support.commands import read_jsonl
from tests.support.tiny_models import DEMO

LIKE_A_GPU = BatchLimits(max_prefill_tokens=50, batch_sizes=(2, 5, 8), steps_per_sync=4)
CPU = torch.device("cpu")
ROWS = read_jsonl(DEMO["test"])
SENTENCES = place_in_documents(Segment(row["doc"], row["src"], row["ref"]) for row in ROWS)
IN_MEMORY = Journal(None, Ranks("cpu"))


def make_generator(model, sampling=None, on=CPU, **options):
    decoding = {name: options.pop(name) for name in DecodeSettings.model_fields if name in options}
    loaded = Model(model, src_lang="en", tgt_lang="fr", device=on.type, **options)
    return Generator(loaded, DecodeSettings(**decoding), sampling)


def size_cache(engine, slots, limits=CPU_LIMITS):
    """Give a float32 engine a cache of that many slots, and return the engine."""
    engine.cache_bytes, engine.limits = slots * bytes_per_slot(engine.model.config, torch.float32), limits
    return engine


def free_slots_of(batch):
    return sorted(batch.allocator.allocate(batch.allocator.free_slots))


def generate(engine, requests):
    outputs = dict(engine.generate(requests))
    return [outputs[number] for number in range(len(requests))]


def reference_draw(logits, uniforms, temperature):
    """Draw as the sampler does, a block and then a token in it, for one row in float64."""
    if uniforms[0] == GREEDY:
        return logits.argmax()
    weights, width = np.exp((logits - logits.max()) / temperature), math.isqrt(len(logits))
    blocks = [weights[start : start + width] for start in range(0, len(weights), width)]
    block = np.argmax(np.cumsum([block.sum() for block in blocks]) > uniforms[0] * weights.sum())
    return block * width + np.argmax(blocks[block].cumsum() > uniforms[1] * blocks[block].sum())


class RecordedGraph(TorchDispatchMode):
    """A CUDA graph's stand-in: it repeats the launches on the same memory, and none of the Python between them."""

    def __init__(self, work, earlier):
        super().__init__()
        self.launches, self.replays = [], 0
        from triton.runtime import KernelInterface

        launcher = KernelInterface.__getitem__

        def launch(kernel, grid, *arguments, **options):
            self.launches.append((partial(launcher(kernel, grid), *arguments, **options), None))
            with _disable_current_modes():
                self.launches[-1][0]()

        with self, patch.object(KernelInterface, "__getitem__", lambda kernel, grid: partial(launch, kernel, grid)):
            work()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        assert all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)), f"{operator} waits for the device"
        self.launches.append((partial(operator, *arguments, **options or {}), result))
        return result

    def replay(self):
        self.replays += 1
        for launch, recorded in self.launches:
            for old, new in zip(tree_leaves(recorded), tree_leaves(launch()), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
