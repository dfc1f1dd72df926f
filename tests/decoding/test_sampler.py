"""The two-level draw, against one inverse distribution function at a time in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import profile

from cplcore.decoding.sampler import GREEDY, NOT_FINITE, Sampler, Sampling, _floors, draw
from tests.support.decoding import reference_draw
from tests.support.triton_on_a_cpu import ON_A_CPU

pytestmark = pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=ON_A_CPU)])


@settings(max_examples=20)
@given(st.integers(1, 20_000), st.sampled_from([0.05, 0.7, 3.0]), st.sampled_from([torch.float32, torch.bfloat16]))
def test_a_draw_inverts_the_distribution(backend, vocabulary, temperature, dtype):
    rng = np.random.default_rng(vocabulary)
    logits, uniforms = torch.tensor(3 * rng.normal(size=(6, vocabulary + 3))).to(dtype), rng.random((6, 2))
    uniforms[::3] = GREEDY
    expected = [
        reference_draw(row[:-3], pair, temperature) for row, pair in zip(logits.double().numpy(), uniforms, strict=True)
    ]
    assert draw(logits[:, :-3], torch.tensor(uniforms), Sampling(temperature), backend).tolist() == expected


def truncated(logits, sampling):
    """Apply top-k and top-p by a full sort. What ties with the last logit that is kept is kept too."""
    logits = np.where(logits < np.sort(logits)[::-1][: sampling.top_k][-1], -np.inf, logits)
    ranked = np.sort(logits)[::-1]
    running = np.exp((ranked - ranked[0]) / sampling.temperature).cumsum()
    last = np.argmax(running > sampling.top_p * running[-1]) if sampling.top_p else -1
    return np.where(logits < ranked[last], -np.inf, logits)


@settings(max_examples=30)
@given(
    vocabulary=st.sampled_from([1, 7, 300, 17_000]),
    top_k=st.sampled_from([None, None, 1, 5, 50, 299]),
    top_p=st.sampled_from([None, 0.01, 0.62, 0.93]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    mean=st.sampled_from([0, -30, 20]),
    spread=st.sampled_from([0.01, 3]),
)
def test_top_k_and_top_p_keep_what_a_full_sort_keeps(backend, vocabulary, top_k, top_p, dtype, mean, spread):
    """In 16 bits, a narrow spread makes most logits tie."""
    rng, sampling = np.random.default_rng(vocabulary), Sampling(0.7, top_k, top_p)
    logits, uniforms = torch.tensor(rng.normal(mean, spread, (3, vocabulary))).to(dtype), rng.random((3, 2))
    logits[:, 1::3], uniforms[0] = -torch.inf, GREEDY
    kept = np.stack([truncated(row, sampling) for row in logits.double().numpy()])
    assert np.array_equal((logits >= _floors(logits, sampling, backend, None)) & logits.isfinite(), np.isfinite(kept))
    expected = [reference_draw(row, pair, 0.7) for row, pair in zip(kept, uniforms, strict=True)]
    assert draw(logits, torch.tensor(uniforms), sampling, backend).tolist() == expected


@pytest.mark.parametrize("sampling", [Sampling(0.7, 50), Sampling(0.7, None, 0.9), Sampling(0.7, 50, 0.9)], ids=str)
def test_the_logits_are_never_sorted(backend, sampling):
    with profile(record_shapes=True) as recorded:
        draw(torch.randn(2, 5000), torch.rand(2, 2).double(), sampling, backend)
    ranked = [event.input_shapes[0][-1] for event in recorded.events() if event.name in ("aten::sort", "aten::topk")]
    assert bool(ranked) == bool(sampling.top_k) and max(ranked, default=0) <= 600


@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (None, 0.6), (299, 0.6)])
def test_a_draw_under_a_soft_cap(backend, top_k, top_p):
    rng = np.random.default_rng(0)
    logits, uniforms = 3 * rng.normal(size=(30, 300)), rng.random((30, 2))
    scores = 2 * np.tanh(logits / 2)
    logits[:, 5:60] = scores[:, 5:60] = -np.inf
    scores = [truncated(row, Sampling(0.7, None, top_p)) for row in scores]
    expected = [reference_draw(row, pair, 0.7) for row, pair in zip(scores, uniforms, strict=True)]
    logits[0, 100:102], uniforms[0], expected[0] = (80, 90), GREEDY, 101  # equal, once capped
    sampling = Sampling(0.7, top_k, top_p)
    assert draw(torch.tensor(logits).float(), torch.tensor(uniforms), sampling, backend, 2.0).tolist() == expected


def test_the_extremes_of_the_random_numbers_draw_only_possible_tokens_and_greedy_takes_the_first(backend):
    logits = torch.full((3, 11), -torch.inf).index_fill_(1, torch.tensor([4, 5, 10]), 0)
    uniforms = torch.tensor([[0.0] * 2, [np.nextafter(1, 0)] * 2, [GREEDY] * 2], dtype=torch.float64)
    assert draw(logits, uniforms, Sampling(), backend).tolist() == [4, 10, 4]


def test_a_gap_in_the_vocabulary_and_spare_rows_are_never_drawn(backend):
    sampler = Sampler(torch.tensor([[0.0], [9.0], [1.0], [9.0]]), np.array([0, 2]), Sampling())
    assert sampler(torch.ones(2, 1), torch.tensor([[GREEDY] * 2, [0.5] * 2]).double(), backend).tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(1.0, 2, 0.5), Sampling(1.0, 1), Sampling(1.0, None, 0.5)], ids=str
)
@pytest.mark.parametrize("uniform", [GREEDY, 0.5])
def test_a_row_that_is_not_finite_is_marked(backend, sampling, uniform):
    logits = torch.tensor([[0, 1, torch.nan, 2], [0, torch.inf, 1, 2], [-torch.inf] * 4, [0, 0, 0, 99]])
    assert draw(logits, torch.full((4, 2), uniform).double(), sampling, backend).tolist() == [*[NOT_FINITE] * 3, 3]
