"""The kernels inside other people's programs."""

import copy
import importlib
import shutil
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from cpl_kernels import gather_logprobs, linear_logprobs, preference_loss
from tests.kernels.helpers import (
    ROOT,
    assert_close,
    assert_identical,
    plain_gather,
    plain_linear,
    plain_preference,
    python,
    run,
)
from tests.support import triton_on_a_cpu

PACKAGE = ROOT / "kernels/cpl_kernels"


def objective(hidden, weight, targets, functions):
    """CPO on neighbouring sequences, through both ways to score tokens."""
    gather, linear, preference = functions
    tokens = linear(hidden, weight, targets, temperature=0.9) + gather(hidden @ weight.T, targets)
    order = torch.arange(len(targets), device=targets.device)
    return preference(tokens.sum(1), order[:-1], order[1:], 0.2).mean() - tokens[0].mean()


def ours(backend):
    return [partial(function, backend=backend) for function in (gather_logprobs, linear_logprobs, preference_loss)]


def assert_right(where, wrapped_objective, sequences=2):
    inputs, targets = [where.randn(sequences, 2, 8), where.randn(37, 8, seed=1)], where.randint(37, sequences, 2)
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    loss = wrapped_objective(*leaves, targets)
    loss.backward()
    plain = partial(objective, targets=targets, functions=[plain_gather, plain_linear, plain_preference])
    assert_close([loss.detach(), *(leaf.grad for leaf in leaves)], run(plain, inputs, where.tensor(1), torch.float64))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_fullgraph_compilation_with_changing_shapes(where, compiler):
    torch.compiler.reset()
    compiled = torch.compile(partial(objective, functions=ours(where.backend)), fullgraph=True, backend=compiler)
    for sequences in (3, 4):
        assert_right(where, compiled, sequences)


def test_fullgraph_compilation_under_autocast_with_a_frozen_head(where):
    def function(hidden):
        with torch.autocast(where.device, torch.bfloat16):
            return linear_logprobs(hidden, weight, targets, label_smoothing=0.1, backend=where.backend)

    torch.compiler.reset()
    hidden, weight, targets = where.randn(3, 8), where.randn(37, 8, seed=1), where.randint(37, 3)
    compiled, grad_output = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager"), where.randn(3)
    assert_identical(run(compiled, [hidden], grad_output), run(function, [hidden], grad_output))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(where, reentrant):
    function = partial(objective, functions=ours(where.backend))
    assert_right(where, partial(checkpoint, function, use_reentrant=reentrant))


def test_packed_tokens_sum_into_sequences(where):
    hidden, weight, targets = where.randn(6, 8), where.randn(37, 8, seed=1), where.randint(37, 6)

    def summed(hidden):
        tokens = linear_logprobs(hidden, weight, targets, backend=where.backend)
        return torch.segment_reduce(tokens, "sum", lengths=where.tensor([1, 3, 2]), unsafe=True)

    def plain(hidden):
        return torch.stack([x.sum() for x in plain_linear(hidden, weight.double(), targets).split([1, 3, 2])])

    assert_close(run(summed, [hidden], where.randn(3)), run(plain, [hidden], where.randn(3), torch.float64))


class Model(torch.nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions, self.body, self.head = functions, torch.nn.Linear(8, 8), torch.nn.Linear(8, 37, bias=False)

    def forward(self, inputs, targets):
        return objective(self.body(inputs), self.head.weight, targets, self.functions)


def check_ddp_rank(rank, where, rendezvous):
    triton_on_a_cpu.start()
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = Model(ours(where.backend)).to(where.device)
    plain = copy.deepcopy(model).double()
    plain.functions = [plain_gather, plain_linear, plain_preference]
    wrapped = DistributedDataParallel(model)
    for step in range(2):  # DDP reports a parameter without a gradient only in the next step
        inputs, targets = where.randn(2, 2, 2, 8, seed=step), where.randint(37, 2, 2, 2, seed=step)
        wrapped(inputs[rank], targets[rank]).backward()
        (sum(map(plain, inputs.double(), targets)) / 2).backward()
        assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    dist.destroy_process_group()


@pytest.mark.slow
def test_ddp_averages_the_gradients_of_two_ranks(where, tmp_path):
    torch.multiprocessing.spawn(check_ddp_rank, (where, tmp_path / "rendezvous"), nprocs=2)


WITHOUT_TRITON = """
import sys
sys.modules["triton"] = sys.modules["cplcore"] = None
import torch, first.cpl_kernels, second.cpl_kernels
for kernels in first.cpl_kernels, second.cpl_kernels:
    hidden = torch.zeros(2, 4, requires_grad=True)
    tokens = kernels.linear_logprobs(hidden, torch.eye(4), torch.tensor([0, 1]))
    kernels.preference_loss(tokens, torch.tensor([0]), torch.tensor([1]), 1.0).backward()
    print(hidden.grad[0].tolist())
try:
    kernels.gather_logprobs(hidden, torch.tensor([0, 1]), backend="triton")
except RuntimeError as error:
    print(error)
"""


@pytest.mark.slow
def test_two_copies_of_the_package_work_in_one_process_without_triton(tmp_path):
    for library in ("first", "second"):
        shutil.copytree(PACKAGE, tmp_path / library / "cpl_kernels")
    first, second, refusal = python("-c", WITHOUT_TRITON, cwd=tmp_path).splitlines()
    assert first == second == "[-0.375, 0.125, 0.125, 0.125]"
    assert refusal.startswith('backend="triton" needs the triton package')


def call_decode(module, x, index, backend):
    table = module.SlotTable(index, index, index, index, index + 1, index, max_sequences=1)
    return module.decode_attention(x[None], torch.stack([x, x])[None], table, backend)


CALLS = {
    "logprobs": lambda module, x, index, backend: module.linear_logprobs(x[:1], x, index, backend=backend),
    "preference": lambda module, x, index, backend: module.preference_loss(x[0], index, index + 1, backend=backend),
    "attention": lambda module, x, index, backend: module.tree_attention(
        *[x[:, None]] * 3, module.pack_sequences([[5, 6]], x.device), backend=backend
    ),
    "layers": lambda module, x, index, backend: module.swiglu(x, backend),
    "decode": call_decode,
}


@pytest.mark.parametrize("operation", CALLS)
def test_one_operation_copied_with_common_works_alone(where, operation, tmp_path, monkeypatch):
    package = f"my_{operation}_{where.backend}_{where.device}"
    for folder in (operation, "_common"):
        shutil.copytree(PACKAGE / folder, tmp_path / package / folder)
    arguments = where.randn(2, 16), where.tensor([0]), where.backend
    expected = CALLS[operation](importlib.import_module(f"cpl_kernels.{operation}"), *arguments)
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.startswith(("cpl_kernels", "cplcore"))]:
        monkeypatch.setitem(sys.modules, name, None)  # so that importing it fails
    assert_close([CALLS[operation](importlib.import_module(f"{package}.{operation}"), *arguments)], [expected])


COMPILED_TRITON_ON_A_CPU = """
import os, sys, types, torch, cpl_kernels, cpl_kernels.decode, cpl_kernels.layers
print("triton" in sys.modules)

def print_refusal():
    try:
        cpl_kernels.gather_logprobs(torch.zeros(1, 4), torch.tensor([0]), backend="triton")
    except RuntimeError as error:
        print(repr(error))

import triton
os.environ["TRITON_INTERPRET"] = "1"  # too late
print_refusal()
triton.runtime.driver.set_active(types.SimpleNamespace(get_active_torch_device=lambda: torch.device("xpu")))
print_refusal()
"""


@pytest.mark.slow
def test_triton_is_imported_late_and_without_its_interpreter_runs_only_on_its_drivers_device():
    imported, too_late, other_driver = python("-c", COMPILED_TRITON_ON_A_CPU).splitlines()
    assert imported == "False"
    assert "set TRITON_INTERPRET=1 before triton is first imported" in too_late
    assert "got tensors on cpu: move them to xpu" in other_driver
