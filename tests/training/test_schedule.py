import math
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cplcore.training.examples import Example, Group, count_examples
from cplcore.training.schedule import balance, endless_steps, learning_rate, micro_batches, steps_per_epoch


def make_groups(sizes):
    return [Group(str(n), [], [Example("sent", (0, 1))] * pairs, tokens) for n, (pairs, tokens) in enumerate(sizes)]


def names(parts):
    return sorted(group.name for part in parts for group in part)


def tokens(part):
    return sum(group.tokens for group in part)


group_lists = st.lists(st.tuples(st.integers(1, 4), st.integers(1, 900)), min_size=1, max_size=60).map(make_groups)


@given(group_lists, st.integers(1, 40), st.integers(0, 9))
def test_an_epoch_holds_every_sentence_once_in_the_stated_number_of_steps(groups, batch_size, seed):
    count = min(math.ceil(count_examples(groups) / batch_size), len(groups))
    assert steps_per_epoch(groups, batch_size) == count
    steps = list(islice(endless_steps(groups, batch_size, seed), 2 * count))
    assert all(steps) and names(steps[:count]) == names(steps[count:]) == names([groups])
    if batch_size >= 8:
        assert all(abs(count_examples(step) - batch_size) <= 4 for step in steps[: count - 1])


def test_epochs_and_seeds_shuffle_differently():
    groups = make_groups([(1, 1)] * 50)
    first, second = islice(endless_steps(groups, 50, 0), 2)
    assert (
        first != second and first != next(endless_steps(groups, 50, 1)) and first == next(endless_steps(groups, 50, 0))
    )


@given(group_lists, st.integers(1, 8))
def test_ranks_share_all_groups_within_one_groups_size(groups, ranks):
    shares = balance(groups, ranks)
    assert len(shares) == ranks and names(shares) == names([groups])
    assert max(map(tokens, shares)) - min(map(tokens, shares)) <= max(group.tokens for group in groups)


def test_a_step_of_the_papers_size_is_balanced_to_two_percent():
    chance = np.random.default_rng(0)
    steps = [balance(make_groups((3, int(size)) for size in chance.uniform(100, 750, 43)), 8) for _ in range(20)]
    assert np.mean([max(map(tokens, shares)) / np.mean(list(map(tokens, shares))) for shares in steps]) < 1.02


@given(group_lists, st.integers(1, 3000))
def test_micro_batches_keep_the_budget(groups, budget):
    batches = micro_batches(groups, budget)
    assert names(batches) == names([groups])
    assert all(len(batch) == 1 or 0 < tokens(batch) <= budget for batch in batches)
    assert len(batches) == 1 or tokens(groups) > budget


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
@pytest.mark.parametrize(("total", "warmup", "rising"), [(1, 0.1, 1), (30, 0.1, 3), (157, 0.03, 5), (10, 0, 0)])
def test_the_rate_is_transformers_schedule_without_its_step_at_zero(schedule, total, warmup, rising):
    from transformers import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    (theirs,) = get_scheduler(schedule, optimizer, rising, total).lr_lambdas
    expected = [step / rising if step <= rising else theirs(step - 1) for step in range(1, total + 1)]
    ours = [learning_rate(step, total, 1.0, warmup, schedule) for step in range(1, total + 1)]
    assert ours == pytest.approx(expected) and min(ours) > 0


def test_the_steps_are_those_that_stored_runs_began_with():
    groups = make_groups((1 + n % 3, 1) for n in range(9))
    steps = ["".join(group.name for group in step) for step in islice(endless_steps(groups, 6, 3), 6)]
    assert steps == ["702", "146", "538", "51", "240", "7863"]
