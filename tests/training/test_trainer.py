"""A step compiles once, and never waits for the device. All of this is counted, and none of it timed."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.support import models
from benchmarks.support.steps import LORA, make_trainer
from benchmarks.support.workload import built_in
from cplcore.model.backends import planned_kernels
from cplcore.model.lora import initialise_lora, inject_lora
from cplcore.runtime.ranks import Ranks
from tests.support.oracle import example_pairs
from tests.support.training import assert_step_matches

PAIRS, gpu = example_pairs(4), pytest.mark.gpu
DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=gpu)]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.seen.add(operator.overloadpacket.__name__)
        return operator(*arguments, **options or {})


def tiny_trainer(device, dtype=torch.float32):
    model, _ = models.build_model("tiny", torch.device(device), dtype)
    inject_lora(model, LORA)
    initialise_lora(model, 0)
    model.kernels = planned_kernels("auto", torch.device(device), compiled=False)
    return make_trainer(model, Ranks(device), 1000)


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_layers_are_right_and_never_compile_again(tiny, tmp_path, device):
    torch.compiler.reset()
    assert_step_matches(tiny(), tmp_path, lambda oracle: oracle.step_loss(PAIRS), device, compile=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_step_matches(tiny(), tmp_path, lambda o: o.step_loss(PAIRS), device, compile=True, micro_batch_tokens=1)


def test_the_host_reads_no_tensor_while_it_launches_a_step(monkeypatch):
    trainer, groups = tiny_trainer("cpu"), built_in(4, 1024)
    # On a CPU, and only there, the kernels read their indices to check them.
    monkeypatch.setattr("cplcore.model.network.linear_logprobs", lambda hidden, *_, **__: hidden.sum(1))
    monkeypatch.setattr("cpl_kernels.preference_loss", lambda values, chosen, *_, **__: values[chosen])
    with Operators() as operators:
        trainer.launch(trainer.prepare(groups), lr=1e-3)
    assert "tree_attention" in operators.seen
    assert not operators.seen & {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal"}


@gpu
def test_a_step_never_waits_for_the_gpu():
    trainer, groups = tiny_trainer("cuda", torch.bfloat16), built_in(6, 1024)
    trainer.launch(trainer.prepare(groups), lr=1e-3)  # the kernels check themselves on first use
    torch.cuda.set_sync_debug_mode("error")
    try:
        with Operators() as operators:
            queued = trainer.launch(trainer.prepare(groups), lr=1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert "tree_attention" in operators.seen and "silu" not in operators.seen
    assert trainer.finish(queued)["grad_norm"] > 0
