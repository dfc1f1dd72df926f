"""The two-level draw, against one inverse distribution function at a time in float64."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cplcore.decoding.sampler import GREEDY, NOT_FINITE, Sampler, Sampling, draw
from tests.training.test_objective import INTERPRETED

pytestmark = pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=INTERPRETED)])


def drawn(logits, uniforms, temperature):
    if uniforms[0] == GREEDY:
        return logits.argmax()
    weights, width = np.exp((logits - logits.max()) / temperature), math.isqrt(len(logits))
    blocks = [weights[start : start + width] for start in range(0, len(weights), width)]
    block = np.argmax(np.cumsum([own.sum() for own in blocks]) > uniforms[0] * weights.sum())
    return block * width + np.argmax(blocks[block].cumsum() > uniforms[1] * blocks[block].sum())


@settings(max_examples=20)
@given(st.integers(1, 20_000), st.sampled_from([0.05, 0.7, 3.0]), st.sampled_from([torch.float32, torch.bfloat16]))
def test_a_draw_inverts_the_distribution(backend, vocabulary, temperature, dtype):
    chance = np.random.default_rng(vocabulary)
    logits, uniforms = torch.tensor(3 * chance.normal(size=(6, vocabulary + 3))).to(dtype), chance.random((6, 2))
    uniforms[::3] = GREEDY
    expected = [drawn(row[:-3], own, temperature) for row, own in zip(logits.double().numpy(), uniforms, strict=True)]
    assert draw(logits[:, :-3], torch.tensor(uniforms), Sampling(temperature), backend).tolist() == expected


@pytest.mark.parametrize("top_p", [None, 0.6])
def test_a_draw_under_a_soft_cap(backend, top_p):
    chance = np.random.default_rng(0)
    logits, uniforms = 3 * chance.normal(size=(30, 300)), chance.random((30, 2))
    scores = 2 * np.tanh(logits / 2)
    logits[:, 5:60] = scores[:, 5:60] = -np.inf
    for row in scores if top_p else ():
        ranked = np.sort(row)[::-1]
        row[row < ranked[np.argmax(np.exp(ranked / 0.7).cumsum() > top_p * np.exp(ranked / 0.7).sum())]] = -np.inf
    expected = [drawn(row, own, 0.7) for row, own in zip(scores, uniforms, strict=True)]
    logits[0, 100:102], uniforms[0], expected[0] = (80, 90), GREEDY, 101  # equal, once capped
    sampling = Sampling(0.7, top_p=top_p)
    assert draw(torch.tensor(logits).float(), torch.tensor(uniforms), sampling, backend, 2.0).tolist() == expected


def test_the_extremes_of_the_random_numbers_draw_only_possible_tokens_and_greedy_takes_the_first(backend):
    logits = torch.full((3, 11), -torch.inf).index_fill_(1, torch.tensor([4, 5, 10]), 0)
    uniforms = torch.tensor([[0.0] * 2, [np.nextafter(1, 0)] * 2, [GREEDY] * 2], dtype=torch.float64)
    assert draw(logits, uniforms, Sampling(), backend).tolist() == [4, 10, 4]


def test_a_gap_in_the_vocabulary_and_spare_rows_are_never_drawn(backend):
    sampler = Sampler(torch.tensor([[0.0], [9.0], [1.0], [9.0]]), np.array([0, 2]), Sampling())
    assert sampler(torch.ones(2, 1), torch.tensor([[GREEDY] * 2, [0.5] * 2]).double(), backend).tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0, 2, 0.5)], ids=str)
@pytest.mark.parametrize("uniform", [GREEDY, 0.5])
def test_a_row_that_is_not_finite_is_marked(backend, sampling, uniform):
    logits = torch.tensor([[0, 1, torch.nan, 2], [0, torch.inf, 1, 2], [-torch.inf] * 4, [0, 0, 0, 99]])
    assert draw(logits, torch.full((4, 2), uniform).double(), sampling, backend).tolist() == [*[NOT_FINITE] * 3, 3]
