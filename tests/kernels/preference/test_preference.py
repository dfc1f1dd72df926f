from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from cpl_kernels import preference_loss
from tests.kernels.helpers import FLOATS, assert_close, assert_identical, plain_preference, run


def ours_and_exact(where, logprobs, chosen, rejected, grad_output, **options):
    options |= {"chosen": chosen, "rejected": rejected}
    ours = run(partial(preference_loss, backend=where.backend, **options), [logprobs], grad_output)
    return ours, run(partial(plain_preference, **options), [logprobs], grad_output, torch.float64)


@settings(max_examples=25, deadline=None)
@given(
    sequences=st.integers(8, 40),
    pairs=st.sampled_from([1, 5, 128, 300]),
    per_pair=st.sets(st.sampled_from(["beta", "weights", "margin"])),
    with_reference=st.booleans(),
    label_smoothing=st.sampled_from([0.0, 0.2]),
    seed=st.integers(0, 1000),
)
def test_values_and_gradients_equal_float64(where, sequences, pairs, per_pair, with_reference, label_smoothing, seed):
    # Every tensor is a column of a matrix, and so strided.
    logprobs, base = (3 * where.randn(sequences, 2, seed=seed) - 20).unbind(1)
    chosen, rejected = where.randint(sequences, pairs, 2, seed=seed).unbind(1)
    grad_output, *vectors = where.randn(pairs, 4, seed=seed + 1).unbind(1)
    options = {"beta": 0.3, "weights": 2, "margin": 0.5, "label_smoothing": label_smoothing}
    options |= dict(zip(sorted(per_pair), vectors, strict=False)) | {"reference": base if with_reference else None}
    assert_close(*ours_and_exact(where, logprobs, chosen, rejected, grad_output, **options))


@pytest.mark.parametrize("dtype", FLOATS)
def test_default_beta_and_other_types(where, dtype):
    logprobs = where.tensor([-3.0, -13.0]).to(dtype).requires_grad_()
    loss = preference_loss(logprobs, where.tensor([0]).int(), where.tensor([1]).int(), backend=where.backend)
    loss.sum().backward()
    assert (loss.dtype, logprobs.grad.dtype) == (torch.float32, dtype)
    assert loss.item() == pytest.approx(0.31326169)  # log(1 + 1/e)
    assert logprobs.grad.tolist() == pytest.approx([-0.02689414, 0.02689414], rel=torch.finfo(dtype).eps + 1e-6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy
def test_extreme_margins_keep_their_relative_precision(where):
    logprobs = where.tensor([0, -10_000, -60, -15, -1e-3, 1e-3, 15, 60, 10_000, -torch.inf])
    rejected = torch.arange(1, 10, device=where.device)
    pair = {"chosen": torch.zeros_like(rejected), "rejected": rejected}
    ours = run(partial(preference_loss, beta=1, backend=where.backend, **pair), [logprobs], torch.ones_like(rejected))
    exact = run(lambda x: -F.logsigmoid(x[0] - x[1:]), [logprobs], torch.ones_like(rejected), torch.float64)
    torch.testing.assert_close([x.double() for x in ours], exact, rtol=1e-5, atol=0)


def test_a_sequence_in_many_pairs_sums_its_gradients_to_the_same_bits(where, monkeypatch):
    monkeypatch.setattr("cpl_kernels.preference.reference._TABLE_ELEMENTS", 2000)
    logprobs, (chosen, rejected) = where.randn(5), where.randint(4, 2, 1000)
    function = partial(preference_loss, chosen=chosen, rejected=rejected, backend=where.backend)
    grad_output = where.tensor(1.0).expand(1000)  # of stride 0, as from a sum
    first, exact = ours_and_exact(where, logprobs, chosen, rejected, grad_output)
    assert_close(first, exact)
    assert first[1][4] == 0  # in no pair
    for _ in range(3):
        assert_identical(run(function, [logprobs], grad_output), first)


@pytest.mark.parametrize("sequences", [0, 3])
def test_no_pairs(where, sequences):
    none, logprobs = where.randint(1, 0), where.randn(sequences)
    ours = run(partial(preference_loss, chosen=none, rejected=none, backend=where.backend), [logprobs], none.float())
    assert_identical(ours, (none.float(), torch.zeros_like(logprobs)))
