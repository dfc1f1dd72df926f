"""The step that a CUDA graph holds. Without a GPU, a recording of its operators stands in for the graph."""

import gc
import json
import weakref
from contextlib import nullcontext
from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import cplcore
from cplcore.decoding import batch as batch_module
from cplcore.decoding.batch import Batch, cuda_capture
from cplcore.decoding.engine import Engine
from cplcore.decoding.sampler import Sampling
from cplcore.decoding.scheduler import Request
from cplcore.model.network import KVCache
from cplcore.runtime.cache import make_room
from cplcore.runtime.errors import UserError
from tests.support.decoding import LIKE_A_GPU, ROWS, RecordedGraph, generate, make_generator
from tests.support.oracle import write_peft_adapter
from tests.support.tiny_models import DEMO
from tests.support.triton_on_a_cpu import INTERPRETED

REQUESTS = [Request(np.arange(size, dtype=np.int32), size + 2, [size, None]) for size in (3, 7, 8)]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=INTERPRETED), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_replayed_steps_give_the_outputs_of_pytorchs_eager_ones(tiny, device, quantize):
    make = partial(make_generator, tiny(), Sampling(0.9), torch.device(device), dtype="float32", quantize=quantize)
    expected, generator = generate(make(backend="torch").engine(), REQUESTS), make(backend="triton")
    engine, graphs = generator.engine(), []
    assert engine.capture is (cuda_capture if device == "cuda" else None)
    capture = engine.capture or RecordedGraph
    engine.limits, engine.capture = LIKE_A_GPU, lambda *arguments: graphs.append(capture(*arguments)) or graphs[-1]
    assert generate(engine, REQUESTS) == expected and not generator.record()["fallbacks"]
    assert len(graphs) == 2 and (device == "cuda" or sum(graph.replays for graph in graphs) == 12 - 2)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"compile": True}, {"quantize": "nf4"}], ids=str)
def test_graphs_change_no_bit_with_an_adapter_in_bfloat16(tiny, tmp_path, options):
    adapter = str(write_peft_adapter(tiny(), tmp_path))
    engine = make_generator(tiny(), None, torch.device("cuda"), adapter=adapter, backend="triton", **options).engine()
    requests = [Request(np.arange(size, dtype=np.int32), size, [size, None]) for size in range(3, 90)]
    replayed, engine.capture = generate(engine, requests), None
    assert replayed == generate(engine, requests)


class Stale:
    """A graph that holds its first result in place of the work."""

    def __init__(self, work, earlier):
        self.out = work.func.__self__.outputs
        self.first = self.out.clone()

    def replay(self):
        self.out.copy_(self.first)


def refused(work, earlier):
    work.func.__self__.outputs.fill_(3)
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("capture", "cause"), [(Stale, "chose other tokens"), (refused, "not permitted")])
def test_a_graph_that_fails_is_dropped_with_a_warning_and_a_record(cpl, tiny, tmp_path, monkeypatch, capture, cause):
    job = {"model": tiny(), "data": DEMO["test"], "src_lang": "en", "tgt_lang": "fr", "max_new_tokens": 5}
    cpl("eval", **job, device="cpu", out=tmp_path / "eager")
    start = Engine.__post_init__
    monkeypatch.setattr(Engine, "__post_init__", lambda engine: start(engine) or setattr(engine, "capture", capture))
    assert cpl("eval", **job, device="cpu", out=tmp_path / "out").err.count("warning: decoding cannot use CUDA") == 1
    assert cause in json.loads((tmp_path / "out/run.json").read_text())["fallbacks"]["graphs"]
    for name in ("sent.txt", "ctx.txt"):
        assert (tmp_path / "out" / name).read_text() == (tmp_path / "eager" / name).read_text()


def test_a_translator_tries_a_failed_graph_only_once(tiny, monkeypatch, caplog):
    start = Engine.__post_init__
    monkeypatch.setattr(Engine, "__post_init__", lambda engine: start(engine) or setattr(engine, "capture", refused))
    translator = cplcore.Translator(tiny(), src_lang="en", tgt_lang="fr", max_new_tokens=5, device="cpu")
    assert translator.translate(["Hello."]) == translator.translate(["Hello."])
    assert caplog.text.count("decoding cannot use CUDA") == 1


@INTERPRETED
def test_a_graph_that_fails_is_an_error_under_backend_triton(tiny):
    engine = make_generator(tiny(), backend="triton").engine()
    engine.capture = refused
    with pytest.raises(UserError, match=r"pass --backend auto.*not permitted"):
        generate(engine, REQUESTS[:1])


# ---- The lifetimes of graphs and their memory pools, against a stand-in for CUDA's API ----

OPTIONS = {"max_new_tokens": 9}


class FakeCuda:
    """PyTorch's rules: a pool outlives its graphs until `empty_cache`, and can then take no new one."""

    def __init__(self):
        self.pools, self.handles = {}, count()  # the graphs that are alive, by the handle of each pool that has memory
        self.capturing, self.captured, self.replays, self.most_pools = None, [], 0, 0

    def empty_cache(self):
        assert not self.capturing
        self.pools = {handle: alive for handle, alive in self.pools.items() if alive}


class FakeGraph:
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
    """Decode as on a GPU, and without the cycle collector, so that whatever is freed is freed at once."""
    cuda, step, start, create = FakeCuda(), Batch.step, Engine.__post_init__, KVCache.__init__
    cuda.caches, cuda.live_caches = 0, weakref.WeakSet()

    def step_or_record(batch, size):
        if not cuda.capturing:
            return step(batch, size)
        cuda.capturing.batch, cuda.capturing.size = weakref.ref(batch), size
        cuda.captured.append(size)

    def as_on_a_gpu(engine):
        start(engine)
        engine.limits, engine.capture = LIKE_A_GPU, cuda_capture

    def one_at_a_time(cache, *arguments):
        assert not cuda.live_caches
        create(cache, *arguments)
        cuda.live_caches.add(cache)
        cuda.caches += 1

    api = {"CUDAGraph": lambda: FakeGraph(cuda), "empty_cache": cuda.empty_cache, "stream": nullcontext}
    api |= {"synchronize": lambda: None, "current_device": lambda: 0}
    monkeypatch.setattr(batch_module, "torch", SimpleNamespace(**vars(torch) | {"cuda": SimpleNamespace(**api)}))
    monkeypatch.setattr(batch_module, "_side_stream", lambda device: SimpleNamespace(synchronize=lambda: None))
    monkeypatch.setattr(Batch, "step", step_or_record)
    monkeypatch.setattr(Engine, "__post_init__", as_on_a_gpu)
    monkeypatch.setattr(KVCache, "__init__", one_at_a_time)
    gc.disable()
    yield cuda
    gc.enable()


@pytest.fixture(scope="module")
def model(tiny):
    return cplcore.Model(tiny(), src_lang="en", tgt_lang="fr", target_before=1, device="cpu")


@pytest.fixture(scope="module")
def expected(model):
    """The translations under each condition alone, and without graphs."""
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
        Engine, "_run", lambda engine, requests, slots: runs.append(len(requests)) or run(engine, requests, slots)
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
