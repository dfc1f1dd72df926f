"""What only a GPU can show. The other files' tests run there too, through the `where` fixture."""

from functools import partial

import pytest
import torch

from benchmarks.kernels import gpu_launches
from benchmarks.support.harness import peak_extra_bytes
from cpl_kernels import gather_logprobs, linear_logprobs, preference_loss
from tests.kernels.helpers import (
    Where,
    assert_close,
    assert_identical,
    error,
    forget_checks,
    plain_gather,
    plain_linear,
    run,
)

pytestmark = pytest.mark.gpu
GPU = Where("triton", "cuda")
QWEN3_VOCAB = 151_936


def cpo_step(where):
    """Return a function that takes a whole step's loss and gradients, with everything already on the device."""
    inputs = [where.randn(6, 8), where.randn(37, 8, seed=1)]
    targets, lengths, one = where.randint(37, 6), where.tensor([1, 3, 2]), where.tensor(1.0)
    chosen, rejected = where.tensor([0, 0]), where.tensor([1, 2])

    def loss(hidden, weight):
        tokens = linear_logprobs(hidden, weight, targets, backend=where.backend)
        tokens = tokens + gather_logprobs(hidden @ weight.T, targets, backend=where.backend)
        sums = torch.segment_reduce(tokens, "sum", lengths=lengths, unsafe=True)
        return preference_loss(sums, chosen, rejected, backend=where.backend).mean() - (sums / lengths)[0]

    return partial(run, loss, inputs, one)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_step_never_synchronises_after_the_first(backend):
    step = cpo_step(Where(backend, "cuda"))
    expected = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(again, expected)


def test_the_self_check_waits_out_graph_capture(monkeypatch):
    step = cpo_step(GPU)
    expected = step()
    checks = []
    monkeypatch.setattr("cpl_kernels._common.self_check.require_agreement", lambda check, *_: checks.append(check))
    forget_checks()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    assert not checks
    graph.replay()
    assert_close(captured, expected)
    step()
    assert [check.__name__ for check in checks] == ["check_logprobs", "check_preference"]
    forget_checks()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_launches_go_to_the_gpu_of_the_tensors():
    with torch.cuda.device(0):
        results = cpo_step(Where("triton", "cuda:1"))()
    assert_close([result.cpu() for result in results], cpo_step(Where("torch", "cpu"))())


def test_the_preference_term_is_one_launch_each_way():
    logprobs, (chosen, rejected), grad_output = GPU.randn(37).requires_grad_(), GPU.randint(37, 2, 128), GPU.randn(128)
    forward = partial(preference_loss, logprobs, chosen, rejected, weights=grad_output)
    losses = forward()
    backward = partial(torch.autograd.grad, losses, logprobs, grad_output, retain_graph=True)
    backward()
    assert (gpu_launches(forward), gpu_launches(backward)) == (1, 1)


def test_gradients_of_more_than_2_to_the_31_logits():
    rows, last = 14_200, slice(-4, None)
    logits = torch.empty(rows, QWEN3_VOCAB, dtype=torch.bfloat16, device="cuda").normal_()
    targets, grad_output = GPU.randint(QWEN3_VOCAB, rows), GPU.randn(rows)
    ours = run(partial(gather_logprobs, targets=targets), [logits], grad_output)
    exact = run(partial(plain_gather, targets=targets[last]), [logits[last]], grad_output[last], torch.float64)
    assert_close([result[last] for result in ours], exact, 4e-3)


def test_a_full_size_frozen_head_is_right_repeatable_and_within_1_gb():
    torch.manual_seed(0)
    hidden = torch.randn(8192, 4096, dtype=torch.bfloat16, device="cuda")
    weight = torch.randn(QWEN3_VOCAB, 4096, dtype=torch.bfloat16, device="cuda").div_(32)
    targets, grad_output, sample = GPU.randint(QWEN3_VOCAB, 8192), GPU.randn(8192), slice(None, None, 127)
    step = partial(run, lambda x: linear_logprobs(x, weight, targets), [hidden], grad_output)
    ours = step()
    assert_identical(step(), ours)
    assert peak_extra_bytes(step, hidden.device) - sum(result.nbytes for result in ours) <= 1e9

    def plain(x):
        return plain_linear(x, weight.to(x.dtype), targets[sample])

    eager, exact = (
        run(plain, [hidden[sample]], grad_output[sample], dtype) for dtype in (torch.bfloat16, torch.float64)
    )
    for got, peer, wanted in zip(ours, eager, exact, strict=True):
        assert error(got[sample], wanted) <= 2 * error(peer, wanted)
