from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpl_kernels import gather_logprobs
from tests.kernels.helpers import FLOATS, assert_close, assert_identical, misaligned, plain_gather, run


def ours_and_exact(where, logits, targets, grad_output, **options):
    ours = run(partial(gather_logprobs, targets=targets, backend=where.backend, **options), [logits], grad_output)
    return ours, run(partial(plain_gather, targets=targets, **options), [logits], grad_output, torch.float64)


@settings(max_examples=20, deadline=None)
@given(
    shape=st.lists(st.integers(1, 3), max_size=3),
    vocab=st.sampled_from([37, 8193]),
    temperature=st.floats(0.25, 4),
    label_smoothing=st.sampled_from([0.0, 0.1, 1.0]),
    seed=st.integers(0, 1000),
)
def test_values_and_gradients_equal_float64(where, shape, vocab, seed, temperature, label_smoothing):
    targets = where.randint(vocab, *shape, seed=seed).masked_fill(where.randint(4, *shape, seed=seed + 1) == 0, -100)
    logits, grad_output = where.randn(*shape, vocab, seed=seed), where.randn(*shape, seed=seed + 2)
    options = {"temperature": temperature, "label_smoothing": label_smoothing}
    assert_close(*ours_and_exact(where, logits, targets, grad_output, **options))


@pytest.mark.parametrize("vocab", [1, 50_257, 151_936])
def test_padding_stays_out_of_the_sum(where, vocab):
    logits = where.randn(2, vocab) - 30  # padding read as 0 would outweigh every class
    assert_close(*ours_and_exact(where, logits, where.tensor([0, vocab - 1]), where.randn(2, seed=1)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_gradient_entry_is_rounded_once(where, dtype):
    logits = where.randn(4, 37, dtype=dtype)
    (value, gradient), exact = ours_and_exact(where, logits, where.randint(37, 4), 64 * where.randn(4, seed=1))
    assert (value.dtype, gradient.dtype) == (torch.float32, dtype)
    assert_close([value], exact[:1], 1e-6)
    torch.testing.assert_close(gradient.double(), exact[1], rtol=where.rounding(dtype) + 4e-6, atol=0)


def test_the_stride_0_gradient_of_a_sum(where):
    logits, targets = where.randn(2, 3, 37), where.randint(37, 2, 3)
    ours = run(lambda x: gather_logprobs(x, targets, backend=where.backend).sum(), [logits], where.tensor(2.0))
    assert_close(ours, run(lambda x: plain_gather(x, targets).sum(), [logits], where.tensor(2.0), torch.float64))


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x[:, :-1, :37], id="shifted"),
        pytest.param(lambda x: x[:, 1:2, 3:40], id="one-position"),
        pytest.param(lambda x: x[..., ::2], id="every-other-class"),
        pytest.param(lambda x: x[..., :37].transpose(0, 1), id="time-major"),
        pytest.param(lambda x: x.view(-1)[:111].view(37, 3).T, id="class-major"),
        pytest.param(lambda x: x[0, 0, :37].expand(3, 37), id="expanded"),
    ],
)
def test_strided_inputs(where, view):
    logits = where.randn(2, 3, 74)
    shape = view(logits).shape[:-1]
    targets, grad_output = where.randint(37, *shape, 2)[..., 0], where.randn(*shape, 2, seed=1)[..., 1]
    ours = run(lambda x: gather_logprobs(view(x), targets, backend=where.backend), [logits], grad_output)
    assert_close(ours, run(lambda x: plain_gather(view(x), targets), [logits], grad_output, torch.float64))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_confident_target_keeps_its_gradient(where, dtype):
    logits = torch.zeros(1, 151_936, dtype=dtype, device=where.device)
    logits[0, 7] = 18.84
    # A float16 gradient cannot hold 7e-9, so it comes with a loss scale, as in training.
    (_, gradient), (value, exact) = ours_and_exact(where, logits, where.tensor([7]), where.tensor([2.0**16]))
    assert float(value.exp()) == pytest.approx(0.999, abs=1e-4)
    torch.testing.assert_close(gradient.double(), exact, rtol=where.rounding(dtype) + 2e-3, atol=0)


def test_the_logits_are_untouched_and_backward_runs_twice(where):
    logits, targets = where.randn(3, 37).requires_grad_(), where.randint(37, 3)
    before = logits.detach().clone()
    value = gather_logprobs(logits, targets, backend=where.backend)
    for grad_output in where.randn(2, 3, seed=1):
        _, exact = run(partial(plain_gather, targets=targets), [before], grad_output, torch.float64)
        assert_close(torch.autograd.grad(value, logits, grad_output, retain_graph=True), [exact])
        assert_identical(logits.detach(), before)


def test_logits_that_need_no_gradient(where):
    logits, targets = where.randn(3, 37), where.randint(37, 3).int()
    value = gather_logprobs(logits, targets, backend=where.backend)
    assert not value.requires_grad
    assert_close([value], [plain_gather(logits.double(), targets)])


@pytest.mark.parametrize("shape", [(3,), (0,), (2, 0), (0, 2)])
def test_ignored_rows_and_no_rows(where, shape):
    targets = torch.full(shape, -100, device=where.device)
    logits, grad_output = where.randn(*shape, 37) * torch.nan, where.randn(*shape) * torch.inf
    ours = run(partial(gather_logprobs, targets=targets, backend=where.backend), [logits], grad_output)
    assert_identical(ours, (torch.zeros_like(grad_output), torch.zeros_like(logits)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy
@pytest.mark.parametrize("dtype", FLOATS)
def test_huge_and_masked_logits(where, dtype):
    logits = where.randn(6, 50_257, dtype=dtype)
    logits[0] = 10_000 * logits[0].sign()
    logits[1] -= 10_000
    logits[2, :30_000] = -torch.inf
    logits[3, 5:] = -torch.inf
    logits[4, :30_000] = -torch.inf  # the target too
    logits[5] = torch.finfo(dtype).min
    targets = where.tensor([0, 1, 40_000, 3, 4, 5])
    ours, exact = ours_and_exact(where, logits, targets, where.randn(6, seed=1))
    torch.testing.assert_close(ours[0].double(), exact[0], rtol=1e-6, atol=1e-6)
    assert_close(ours[1:], exact[1:], where.rounding(dtype) + 1e-6)


def test_row_offsets_past_2_to_the_31(where):
    # The stride fits in 32 bits and the last row's offset does not. A CPU never maps the untouched pages between.
    logits = torch.empty_strided((3, 37), (2**30 + 16, 1), dtype=torch.float16, device=where.device)
    logits.copy_(where.randn(3, 37))
    assert_close(*ours_and_exact(where, logits, where.randint(37, 3), where.randn(3, seed=1)), 1e-3)


@pytest.mark.parametrize("vocab", [37, 40])
def test_rows_may_start_at_any_address(where, vocab):
    wider, targets, grad_output = where.randn(3, vocab + 1), where.randint(vocab, 3), where.randn(3)
    gather = partial(gather_logprobs, targets=misaligned(targets), backend=where.backend)
    expected = run(gather, [wider[:, :vocab].contiguous()], grad_output)
    for logits in (wider[:, :vocab], misaligned(wider[:, :vocab])):
        assert_close(run(gather, [logits], grad_output), expected, 1e-6)
