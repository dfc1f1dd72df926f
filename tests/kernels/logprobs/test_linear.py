from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

from cpl_kernels import linear_logprobs
from cpl_kernels.logprobs import reference
from tests.kernels.helpers import assert_close, assert_identical, error, plain_linear, run

# A CPU's float32 product of a few rows adds all the classes one by one, in eager PyTorch too.
LONG_PRODUCT_TOLERANCE = 5e-4


def bind(function, targets, **options):
    return lambda hidden, weight, bias=None: function(hidden, weight, targets, bias=bias, **options)


def ours_and_exact(where, inputs, targets, grad_output, **options):
    ours = run(bind(linear_logprobs, targets, backend=where.backend, **options), inputs, grad_output)
    return ours, run(bind(plain_linear, targets, **options), inputs, grad_output, torch.float64)


def random_head(where, shape=(5,), vocab=37, width=8, dtype=torch.float32, seed=0):
    hidden, weight = where.randn(*shape, width, seed=seed), where.randn(vocab, width, seed=seed + 1) * 2 / width**0.5
    inputs = [tensor.to(dtype) for tensor in (hidden, weight, where.randn(vocab, seed=seed + 2))]
    return inputs, where.randint(vocab, *shape, seed=seed), where.randn(*shape, seed=seed + 3)


def shrink_chunks(patch, scratch_bytes):
    patch.setattr(reference, "CPU_SCRATCH_BYTES", scratch_bytes)
    patch.setattr(reference, "GPU_SCRATCH_BYTES", scratch_bytes)
    patch.setattr(reference, "_HEAD_ROWS_AT_ONCE", 4)


@settings(max_examples=20, deadline=None)
@given(
    shape=st.lists(st.integers(1, 3), max_size=2),
    width=st.integers(1, 9),
    with_bias=st.booleans(),
    temperature=st.floats(0.5, 4),
    label_smoothing=st.sampled_from([0.0, 0.1, 1.0]),
    softcap=st.sampled_from([None, 0.5, 30]),
    scratch_bytes=st.sampled_from([400, 700, 10**6]),
    seed=st.integers(0, 1000),
)
def test_values_and_gradients_equal_float64_however_chunked(
    where, shape, width, with_bias, temperature, label_smoothing, softcap, scratch_bytes, seed
):
    inputs, targets, grad_output = random_head(where, shape, width=width, seed=seed)
    targets = targets.masked_fill(where.randint(4, *shape, seed=seed + 1) == 0, -100)
    options = {"temperature": temperature, "label_smoothing": label_smoothing, "softcap": softcap}
    with pytest.MonkeyPatch.context() as patch:
        shrink_chunks(patch, scratch_bytes)
        assert_close(*ours_and_exact(where, inputs[: 2 + with_bias], targets, grad_output, **options), 3e-5)


@given(length=st.integers(0, 10**6), bytes_each=st.integers(1, 10**6))
def test_chunks_fit_the_scratch(length, bytes_each):
    step = reference.chunk_length(length, bytes_each, torch.device("cuda"))
    assert 0 < step * bytes_each <= reference.GPU_SCRATCH_BYTES


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"label_smoothing": 0.1}),
        (torch.bfloat16, {}),
        (torch.bfloat16, {"label_smoothing": 0.1, "softcap": 8.0}),
        (torch.float16, {"label_smoothing": 0.1}),
        (torch.float16, {"label_smoothing": 0.1, "softcap": 8.0}),
    ],
    ids=str,
)
def test_error_is_within_twice_that_of_eager_pytorch(where, dtype, options):
    inputs, targets, grad_output = random_head(where, (16,), vocab=8193, width=32, dtype=dtype)
    inputs[0][:8] += 3 * inputs[1][targets[:8]]  # half of the targets are likely
    ours, exact = ours_and_exact(where, inputs, targets, grad_output, **options)
    eager = run(bind(plain_linear, targets, **options), inputs, grad_output)
    assert [tensor.dtype for tensor in ours] == [torch.float32, dtype, dtype, dtype]
    for got, plain, wanted in zip(ours, eager, exact, strict=True):
        assert error(got, wanted) <= 2 * error(plain, wanted)


@pytest.mark.parametrize(("vocab", "softcap"), [(1, None), (50_257, None), (151_936, None), (50_257, 9.0)])
def test_padding_stays_out_of_the_sum(where, vocab, softcap):
    (hidden, weight, bias), _, grad_output = random_head(where, (2,), vocab)
    ours, exact = ours_and_exact(
        where, [hidden, weight, bias - 10], where.tensor([0, vocab - 1]), grad_output, softcap=softcap
    )
    assert_close(ours[:1], exact[:1])
    assert_close(ours[1:], exact[1:], LONG_PRODUCT_TOLERANCE)


@pytest.mark.parametrize("trained", [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2)], ids=str)
def test_any_part_may_be_frozen_under_the_stride_0_gradient_of_a_sum(where, trained):
    inputs, targets, grad_output = random_head(where)
    _, *exact = run(bind(plain_linear, targets), inputs, torch.ones_like(grad_output), torch.float64)
    leaves = [inputs[index].requires_grad_() for index in trained]
    bind(linear_logprobs, targets, backend=where.backend)(*inputs).sum().backward()
    assert_close([leaf.grad for leaf in leaves], [exact[index] for index in trained])


@pytest.mark.parametrize(
    ("trained", "grad_mode", "products"), [(0, True, 1), (2, False, 1), (1, True, 2), (2, True, 4)]
)
def test_no_product_is_spent_on_an_unwanted_gradient(where, monkeypatch, trained, grad_mode, products):
    monkeypatch.setattr("cpl_kernels._common.matmul.prefers_onednn", lambda: False)
    (hidden, weight, _), targets, _ = random_head(where)
    exact = plain_linear(hidden.double(), weight.double(), targets)
    for tensor in (hidden, weight)[:trained]:
        tensor.requires_grad_()
    with profile(activities=[ProfilerActivity.CPU]) as recorded, torch.set_grad_enabled(grad_mode):
        value = linear_logprobs(hidden, weight, targets, backend=where.backend)
        if value.requires_grad:
            (value.sum() + value[:2].mean()).backward()  # a second use of the tokens, as by the NLL term
    assert sum(event.name in ("aten::mm", "aten::addmm_") for event in recorded.events()) == products
    assert_close([value.detach()], [exact])


def test_strided_inputs(where):
    inputs = [where.randn(8, 4, 2), where.randn(8, 37, seed=1), where.randn(74, seed=2)]
    targets, grad_output = where.randint(37, 3, 2).T, where.randn(3, 2, seed=3).T

    def strided(function):
        return lambda hidden, weight, bias: function(hidden.permute(2, 1, 0)[:, :-1], weight.T, targets, bias=bias[::2])

    ours = run(strided(partial(linear_logprobs, backend=where.backend)), inputs, grad_output)
    assert_close(ours, run(strided(plain_linear), inputs, grad_output, torch.float64))


def test_strided_rows_that_need_no_reshaping(where):
    (hidden, weight, _), targets, grad_output = random_head(where, (6,), width=16)
    assert_close(*ours_and_exact(where, [hidden[::2, ::2], weight[:, 8:]], targets[::2], grad_output[::2]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_confident_target_keeps_its_gradient(where, dtype):
    # Column 0 makes the logits. Column 1 is reached only through the 151,935 classes of probability 7e-9.
    weight = where.tensor([0.0, 8.0]).to(dtype).repeat(151_936, 1)
    weight[7] = where.tensor([18.84, 0.0])
    inputs = [where.tensor([[1.0, 0.0]]).to(dtype), weight]
    ours, exact = ours_and_exact(where, inputs, where.tensor([7]), where.tensor([2.0**16]))
    assert float(exact[0].exp()) == pytest.approx(0.999, abs=1e-4)
    for got, wanted in zip(ours[1:], exact[1:], strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=2 * where.rounding(dtype) + 2e-3, atol=0)


def test_float16_survives_large_weights_and_a_large_loss_scale(where):
    (hidden, weight, _), targets, grad_output = random_head(where, dtype=torch.float16)
    assert_close(*ours_and_exact(where, [hidden / 32, weight * 32], targets, 128 * grad_output), 5e-3)
    assert_close(*ours_and_exact(where, [hidden / 32, weight / 32], targets, 2.0**17 * grad_output), 5e-3)


def test_inputs_are_untouched_and_backward_runs_twice_to_the_same_bits(where):
    inputs, targets, _ = random_head(where)
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    function = bind(linear_logprobs, targets, backend=where.backend)
    value = function(*leaves)
    for grad_output in where.randn(2, 5, seed=9):
        gradients = torch.autograd.grad(value, leaves, grad_output, retain_graph=True)
        assert_close(gradients, run(bind(plain_linear, targets), inputs, grad_output, torch.float64)[1:])
        assert_identical((value.detach(), *gradients), run(function, inputs, grad_output))
    assert_identical([leaf.detach() for leaf in leaves], inputs)


@pytest.mark.parametrize("shape", [(3,), (0,), (2, 0)])
def test_ignored_rows_and_no_rows(where, shape):
    inputs, targets, grad_output = random_head(where, shape)
    function = bind(linear_logprobs, targets.fill_(-100), backend=where.backend, label_smoothing=0.1)
    assert_identical(
        run(function, inputs, grad_output * torch.inf), [torch.zeros_like(x) for x in (grad_output, *inputs)]
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy
def test_huge_and_masked_logits(where, monkeypatch):
    shrink_chunks(monkeypatch, 2**17)
    weight, bias = where.randn(50_257, 2).sign(), torch.zeros(50_257, device=where.device)
    bias[:20_000] = bias[40_000:] = -torch.inf
    hidden = where.tensor([[10_000.0, 0.0], [0.0, -10_000.0], [1.0, 1.0], [1.0, 2.0]])
    targets = where.tensor([20_000, 30_000, 39_999, 0])
    ours, exact = ours_and_exact(where, [hidden, weight, bias], targets, where.randn(4))
    torch.testing.assert_close(ours[0].double(), exact[0], rtol=1e-6, atol=1e-6)
    assert_close(ours[1:], exact[1:], LONG_PRODUCT_TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_equals_casting_the_inputs(where, dtype):
    (hidden, weight, bias), targets, grad_output = random_head(where)
    inputs, function = [hidden.to(dtype), weight, bias], bind(linear_logprobs, targets, backend=where.backend)
    with torch.autocast(where.device, dtype):
        ours = run(function, inputs, grad_output)
    assert [gradient.dtype for gradient in ours[1:]] == [dtype, torch.float32, torch.float32]
    assert_identical([x.float() for x in ours], [x.float() for x in run(function, inputs, grad_output, dtype)])
