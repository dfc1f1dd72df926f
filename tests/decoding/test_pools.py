"""The lifetimes of CUDA graphs and their memory pools, against a stand-in for CUDA's API."""

import gc
import weakref
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

import pytest
import torch

import cplcore
from cplcore.decoding import graphs
from cplcore.decoding.batch import Batch
from cplcore.decoding.cache import KeyValueCache
from cplcore.decoding.engine import Engine
from cplcore.runtime.cache import make_room
from tests.support.decoding import LIKE_A_GPU, ROWS

OPTIONS = {"max_new_tokens": 9}


class Cuda:
    """PyTorch's rules: a pool outlives its graphs until `empty_cache`, and can then take no new one."""

    def __init__(self):
        self.pools, self.handles = {}, count()  # the graphs that are alive, by the handle of each pool that has memory
        self.capturing, self.captured, self.replays, self.most_pools = None, [], 0, 0

    def empty_cache(self):
        assert not self.capturing
        self.pools = {handle: alive for handle, alive in self.pools.items() if alive}


class Graph:
    def __init__(self, cuda):
        self.cuda = cuda

    def pool(self):
        return self.handle

    def capture_begin(self, pool, capture_error_mode):
        cuda = self.cuda
        assert pool is None or cuda.pools[pool], "a dead pool's handle was used again"
        self.handle = (next(cuda.handles),) if pool is None else pool
        cuda.pools.setdefault(self.handle, weakref.WeakSet()).add(self)
        cuda.capturing, cuda.most_pools = self, max(cuda.most_pools, len(cuda.pools))

    def capture_end(self):
        self.cuda.capturing = None

    def replay(self):
        """A graph holds only addresses, so all that its step uses must still be there."""
        self.cuda.replays += 1
        self.batch().step(self.size)


@pytest.fixture
def cuda(monkeypatch):
    """Without the cycle collector, so that whatever is freed is freed at once."""
    cuda, step, start, create = Cuda(), Batch.step, Engine.__post_init__, KeyValueCache.__init__
    cuda.caches, cuda.live_caches = 0, weakref.WeakSet()

    def step_or_record(batch, size):
        if not cuda.capturing:
            return step(batch, size)
        cuda.capturing.batch, cuda.capturing.size = weakref.ref(batch), size
        cuda.captured.append(size)

    def as_on_a_gpu(engine):
        start(engine)
        engine.pace, engine.capture = LIKE_A_GPU, graphs.cuda_capture

    def one_at_a_time(cache, *arguments):
        assert not cuda.live_caches
        create(cache, *arguments)
        cuda.live_caches.add(cache)
        cuda.caches += 1

    api = {"CUDAGraph": lambda: Graph(cuda), "empty_cache": cuda.empty_cache, "stream": nullcontext}
    api |= {"synchronize": lambda: None, "current_device": lambda: 0}
    monkeypatch.setattr(graphs, "torch", SimpleNamespace(**vars(torch) | {"cuda": SimpleNamespace(**api)}))
    monkeypatch.setattr(graphs, "_side_stream", lambda device: SimpleNamespace(synchronize=lambda: None))
    monkeypatch.setattr(Batch, "step", step_or_record)
    monkeypatch.setattr(Engine, "__post_init__", as_on_a_gpu)
    monkeypatch.setattr(KeyValueCache, "__init__", one_at_a_time)
    gc.disable()
    yield cuda
    gc.enable()


@pytest.fixture(scope="module")
def model(tiny):
    return cplcore.Model(tiny(), src_lang="en", tgt_lang="fr", target_before=1, device="cpu")


@pytest.fixture(scope="module")
def expected(model):
    """Each condition alone, and without graphs."""
    return {name: cplcore.translate(model, ROWS, condition=name, **OPTIONS) for name in ("sent", "ctx")}


def test_one_cache_and_one_set_of_graphs_serve_all_waves_and_both_conditions(model, expected, cuda, tmp_path):
    cplcore.evaluate(model, ROWS, resamples=100, out=tmp_path, **OPTIONS)
    assert {name: (tmp_path / f"{name}.txt").read_text().split("\n")[:-1] for name in expected} == expected
    assert cuda.caches == cuda.most_pools == 1 and cuda.replays > 10
    assert len(cuda.captured) == len(set(cuda.captured)) > 1
    assert not cuda.live_caches and not any(cuda.pools.values())


def test_the_conditions_share_their_batches(tiny, cuda, monkeypatch):
    runs, run = [], Engine._run
    monkeypatch.setattr(
        Engine, "_run", lambda engine, requests, rows: runs.append(len(requests)) or run(engine, requests, rows)
    )
    cplcore.evaluate(cplcore.Model(tiny(), src_lang="en", tgt_lang="fr"), ROWS, resamples=100, **OPTIONS)
    assert runs == [2 * len(ROWS)]


def test_a_capture_never_finds_the_pool_of_an_earlier_call(model, cuda):
    for rows in (ROWS[:1], ROWS[:2], ROWS[2:3]):
        cplcore.translate(model, rows, **OPTIONS)
    assert (cuda.caches, next(cuda.handles), cuda.most_pools) == (3, 3, 1)


def test_a_prompt_too_long_for_the_cache_replaces_it_with_its_graphs(model, expected, cuda):
    assert cplcore.translate(model, ROWS, cache_gb=1e-9, **OPTIONS) == expected["ctx"]
    assert cuda.caches > 1 == cuda.most_pools


@pytest.mark.parametrize("has_room", [True, False])
def test_between_waves_the_cache_gives_way_to_a_metric_that_needs_its_memory(model, cuda, monkeypatch, has_room):
    def metric(sources, outputs, references):
        make_room(1)
        beside_the_cache.append(bool(cuda.live_caches))
        return list(map(len, outputs))

    beside_the_cache = []
    monkeypatch.setattr("cplcore.decoding.generator.has_room", lambda *_: has_room)
    cplcore.translate(model, ROWS[:3], mbr=2, mbr_metric=metric, **OPTIONS)
    assert beside_the_cache[1:] == [has_room] * 3
    assert (cuda.caches, cuda.most_pools) == (1 if has_room else 3, 1)
