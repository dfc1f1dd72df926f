"""Batching: it changes no output, reads each prompt once, and loses no slot."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cpl_kernels.attention import count_rows
from cplcore.decoding.sampler import Sampling
from cplcore.decoding.scheduler import CPU_LIMITS, Request, in_trie_order
from tests.support.decoding import LIKE_A_GPU, free_slots_of, generate, make_generator, size_cache


@pytest.fixture(scope="module")
def engine(tiny):
    engine = make_generator(tiny(), Sampling(0.9)).engine()
    engine.stop_ids = range(0, 500, 7)  # so that outputs end at many lengths
    return engine


REQUESTS = st.builds(
    Request,
    st.lists(st.integers(0, 2), min_size=1, max_size=40).map(lambda tokens: np.array(tokens, np.int32)),
    st.integers(1, 12),
    st.lists(st.none() | st.integers(0, 99), min_size=1, max_size=4),
)


@settings(max_examples=15)
@given(st.lists(REQUESTS, min_size=1, max_size=8), st.integers(1, 400), st.sampled_from([CPU_LIMITS, LIKE_A_GPU]))
def test_an_output_does_not_depend_on_its_batch_the_cache_or_the_limits(engine, requests, slots, limits):
    size_cache(engine, 999)
    alone = [
        [generate(engine, [request._replace(seeds=[seed])])[0][0] for seed in request.seeds] for request in requests
    ]
    assert generate(size_cache(engine, slots, limits), requests) == alone


def test_a_prompt_may_have_more_samples_than_the_largest_batch(engine):
    requests = [Request(np.arange(size, dtype=np.int32), 5, range(11)) for size in (1, 4)]
    assert generate(size_cache(engine, 999, LIKE_A_GPU), requests) == generate(size_cache(engine, 999), requests)


def test_no_unwritten_slot_is_read_and_every_slot_is_freed(engine, request):
    requests = [Request(np.arange(size, dtype=np.int32), 9, [size, None]) for size in range(1, 12)]
    expected = generate(size_cache(engine, 999), requests)
    poisoned_batches = request.getfixturevalue("poisoned_batches")
    assert generate(size_cache(engine, 90, LIKE_A_GPU), requests) == expected
    assert list(map(free_slots_of, poisoned_batches)) == [list(range(1, 91))]


def passes_over(requests, engine):
    passes = []
    with engine.model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0]))):
        return [output for outputs in generate(engine, requests) for output in outputs], passes


def test_prompts_are_read_once_and_finished_sequences_let_waiting_ones_in(engine):
    requests = [
        Request(np.arange(first, first + 30, dtype=np.int32), 20, range(4 * first, 4 * first + 4)) for first in range(9)
    ]
    outputs, passes = passes_over(requests, size_cache(engine, 3 * (29 + 4 * 20)))
    assert sum(passes) == 9 * 29 + sum(len(output.tokens) + (not output.cut_off) for output in outputs)
    assert passes[0] == 3 * 29 and 29 in passes  # the cache holds three prompts, and a later one entered alone
    assert max(size for size in passes if size < 29) == 12


def test_a_prefix_that_prompts_share_is_computed_once_wherever_they_stand(engine):
    requests = [Request(np.array([n % 2] * 40 + [n, n, 0], np.int32), 1, [None]) for n in range(2, 10)]
    _, passes = passes_over(requests, size_cache(engine, 999, CPU_LIMITS._replace(max_prefill_tokens=52)))
    assert passes == [40 + 4 * 2] * 2 + [8]


@given(st.lists(st.lists(st.sampled_from([0, 1, 256, 70_000]), min_size=1, max_size=6), max_size=12))
def test_the_unshared_tokens_add_up_to_the_trie(prompts):
    order = dict(in_trie_order({number: np.array(prompt, np.int32) for number, prompt in enumerate(prompts)}))
    assert sorted(order) == list(range(len(prompts)))
    assert sum(order.values()) == len({tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))})
    assert sum(order.values()) == count_rows(prompts)
