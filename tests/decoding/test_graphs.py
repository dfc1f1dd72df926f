"""The step that a CUDA graph holds. Without a GPU, a recording of its operators stands in for the graph."""

import json
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from cplcore.decoding.engine import Engine
from cplcore.decoding.graphs import cuda_capture
from cplcore.decoding.outputs import Request
from cplcore.decoding.sampler import Sampling
from cplcore.runtime.errors import UserError
from tests.support.decoding import LIKE_A_GPU, generate, make_generator
from tests.support.oracle import write_peft_adapter
from tests.support.tiny_models import DEMO
from tests.support.triton_on_a_cpu import INTERPRETED

BATCH = [Request(np.arange(size, dtype=np.int32), size + 2, [size, None]) for size in (3, 7, 8)]


class Recording(TorchDispatchMode):
    """Like a graph, it repeats the launches on the same memory, and none of the Python between them."""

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


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=INTERPRETED), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_replayed_steps_give_the_outputs_of_pytorchs_eager_ones(tiny, device):
    make = partial(make_generator, tiny(), Sampling(0.9), torch.device(device), dtype="float32")
    expected, generator = generate(make(backend="torch").engine(), BATCH), make(backend="triton")
    engine, graphs = generator.engine(), []
    assert engine.capture is (cuda_capture if device == "cuda" else None)
    capture = engine.capture or Recording
    engine.pace, engine.capture = LIKE_A_GPU, lambda *arguments: graphs.append(capture(*arguments)) or graphs[-1]
    assert generate(engine, BATCH) == expected and not generator.record()["fallbacks"]
    assert len(graphs) == 2 and (device == "cuda" or sum(graph.replays for graph in graphs) == 12 - 2)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"compile": True}], ids=str)
def test_graphs_change_no_bit_with_an_adapter_in_bfloat16(tiny, tmp_path, options):
    adapter = str(write_peft_adapter(tiny(), tmp_path))
    engine = make_generator(tiny(), None, torch.device("cuda"), adapter=adapter, backend="triton", **options).engine()
    batch = [Request(np.arange(size, dtype=np.int32), size, [size, None]) for size in range(3, 90)]
    replayed, engine.capture = generate(engine, batch), None
    assert replayed == generate(engine, batch)


class Stale:
    """A graph that holds its first result in place of the work."""

    def __init__(self, work, earlier):
        self.out = work.func.__self__.chosen
        self.first = self.out.clone()

    def replay(self):
        self.out.copy_(self.first)


def refused(work, earlier):
    work.func.__self__.chosen.fill_(3)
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


@INTERPRETED
def test_asked_for_by_name_it_is_an_error(tiny):
    engine = make_generator(tiny(), backend="triton").engine()
    engine.capture = refused
    with pytest.raises(UserError, match=r"pass --backend auto.*not permitted"):
        generate(engine, BATCH[:1])
