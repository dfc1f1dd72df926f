"""Wrong arguments get a clear exception, and a stray index never a stray read."""

import pytest
import torch

from cpl_kernels import gather_logprobs, linear_logprobs, preference_loss
from tests.kernels.helpers import assert_close, plain_linear, run

INDICES = torch.tensor([0, 1])
VALID = {
    gather_logprobs: {"logits": torch.zeros(2, 5), "targets": INDICES},
    linear_logprobs: {"hidden": torch.zeros(2, 4), "weight": torch.zeros(5, 4), "targets": INDICES},
    preference_loss: {"logprobs": torch.zeros(3), "chosen": INDICES, "rejected": INDICES},
}


@pytest.mark.parametrize(
    ("function", "change", "exception", "message"),
    [
        (gather_logprobs, {"logits": [[0.0]]}, TypeError, "logits must be a tensor, not list"),
        (gather_logprobs, {"logits": torch.zeros(2, 5).double()}, TypeError, "logits must be .* not torch.float64"),
        (gather_logprobs, {"logits": torch.zeros(2, 0)}, ValueError, "V at least 1"),
        (gather_logprobs, {"targets": INDICES.float()}, TypeError, "targets must be torch.int64"),
        (gather_logprobs, {"targets": INDICES[:, None]}, ValueError, r"targets must have shape \[2\], not \[2, 1\]"),
        (gather_logprobs, {"targets": INDICES.to("meta")}, ValueError, "targets must be on cpu"),
        (gather_logprobs, {"targets": INDICES + 4}, IndexError, "targets holds 5, but must be 0 to 4, or -100"),
        (gather_logprobs, {"temperature": 0}, ValueError, "temperature must be positive"),
        (gather_logprobs, {"temperature": torch.ones(())}, TypeError, "temperature must be a number"),
        (gather_logprobs, {"backend": "cuda"}, ValueError, "backend must be"),
        (linear_logprobs, {"weight": torch.zeros(4, 5)}, ValueError, r"\[V, H\] .* not \[2, 4\] and \[4, 5\]"),
        (linear_logprobs, {"weight": torch.zeros(5, 4).half()}, TypeError, "weight must be torch.float32, not"),
        (linear_logprobs, {"weight": torch.zeros(5, 4, device="meta")}, ValueError, "weight must be on cpu"),
        (linear_logprobs, {"bias": torch.zeros(4)}, ValueError, r"bias must have shape \[5\]"),
        (linear_logprobs, {"targets": INDICES[:1]}, ValueError, r"targets must have shape \[2\]"),
        (linear_logprobs, {"targets": INDICES - 1}, IndexError, "targets holds -1"),
        (linear_logprobs, {"label_smoothing": 1.5}, ValueError, "label_smoothing must be between 0 and 1"),
        (linear_logprobs, {"softcap": 0}, ValueError, "softcap must be positive"),
        (preference_loss, {"logprobs": torch.zeros(3, 1)}, ValueError, r"shapes \[S\] and \[P\]"),
        (preference_loss, {"chosen": INDICES.bool()}, TypeError, "chosen must be torch.int64"),
        (preference_loss, {"chosen": INDICES - 1}, IndexError, "chosen holds -1"),
        (preference_loss, {"rejected": INDICES + 2}, IndexError, "rejected holds 3, but must be 0 to 2"),
        (preference_loss, {"rejected": INDICES[:1]}, ValueError, r"rejected must have shape \[2\]"),
        (preference_loss, {"weights": torch.ones(3)}, ValueError, r"weights must have shape \[2\]"),
        (preference_loss, {"reference": torch.ones(2)}, ValueError, r"reference must have shape \[3\]"),
        (preference_loss, {"beta": torch.ones(2, requires_grad=True)}, ValueError, "beta requires a gradient"),
    ],
)
def test_wrong_arguments(function, change, exception, message):
    with pytest.raises(exception, match=message):
        function(**VALID[function] | change)


@pytest.mark.parametrize("function", VALID)
def test_a_second_derivative_is_refused(function):
    first, *rest = VALID[function].values()
    leaf = first.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(function(leaf, *rest).sum(), leaf, create_graph=True)


@pytest.mark.parametrize("function", VALID)
def test_check_raises_on_every_device(where, function):
    *floats, indices = (tensor.to(where.device) for tensor in VALID[function].values())
    with pytest.raises(IndexError, match="holds 99"):
        function(*floats, indices + 99, check=True, backend=where.backend)


@pytest.fixture
def unchecked(where, monkeypatch):
    """Let a CPU skip the range check, as a GPU does."""
    if where.device == "cpu":
        for operation in ("logprobs", "preference"):
            monkeypatch.setattr(f"cpl_kernels.{operation}.require_in_range", lambda *_: None)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy
@pytest.mark.parametrize("fused", [False, True])
def test_an_unchecked_stray_target_makes_its_row_nan(where, unchecked, fused):
    hidden, weight, grad_output = where.randn(5, 8), where.randn(37, 8, seed=1), where.randn(5, seed=2)
    targets = where.tensor([3, 37, -1, 2**32 + 3, -(2**40)])

    def ours(hidden):
        if fused:
            return linear_logprobs(hidden, weight, targets, backend=where.backend)
        return gather_logprobs(hidden @ weight.T, targets, backend=where.backend)

    results = run(ours, [hidden], grad_output)
    assert all(result[1:].isnan().all() for result in results)
    exact = run(lambda x: plain_linear(x, weight.double(), targets[:1]), [hidden[:1]], grad_output[:1], torch.float64)
    assert_close([result[:1] for result in results], exact)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_unchecked_stray_sequence_makes_its_pair_nan(where, unchecked):
    chosen, rejected = where.tensor([0, 3, 0, 2**32]), where.tensor([1, 0, -1, 0])
    losses = preference_loss(where.randn(3), chosen, rejected, backend=where.backend)
    assert losses.isnan().tolist() == [False, True, True, True]
