"""Which groups make up each step, each rank's share and each micro-batch, and at what learning rate."""

import math
import random
from collections import Counter
from itertools import combinations, groupby, islice, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cplcore.model.packing import Completion
from cplcore.prompts.chat import ChatTokenizer
from cplcore.training.examples import Example, Group, count_examples
from cplcore.training.schedule import (
    assign_runs,
    balance,
    endless_steps,
    learning_rate,
    micro_batches,
    passes_by_rank,
    split_into_runs,
    steps_per_epoch,
)
from tests.support.commands import write_jsonl
from tests.support.library import groups_of
from tests.support.oracle import example_pairs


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
    assert second != first != next(endless_steps(groups, 50, 1))
    assert first == next(endless_steps(groups, 50, 0))


@given(group_lists, st.integers(1, 8))
def test_ranks_share_all_groups_within_one_groups_size(groups, ranks):
    shares = balance(groups, ranks)
    assert len(shares) == ranks and names(shares) == names([groups])
    assert max(map(tokens, shares)) - min(map(tokens, shares)) <= max(group.tokens for group in groups)


def test_a_step_of_the_papers_size_is_balanced_to_two_percent():
    rng = np.random.default_rng(0)
    steps = [balance(make_groups((3, int(size)) for size in rng.uniform(100, 750, 43)), 8) for _ in range(20)]
    assert np.mean([max(map(tokens, shares)) / np.mean(list(map(tokens, shares))) for shares in steps]) < 1.02


@given(group_lists, st.integers(1, 3000))
def test_micro_batches_keep_the_budget(groups, budget):
    batches = micro_batches(groups, budget)
    assert names(batches) == names([groups])
    assert all(len(batch) == 1 or 0 < tokens(batch) <= budget for batch in batches)
    assert len(batches) == 1 or tokens(groups) > budget


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
@pytest.mark.parametrize(("total", "warmup", "warmup_steps"), [(1, 0.1, 1), (30, 0.1, 3), (157, 0.03, 5), (10, 0, 0)])
def test_the_rate_is_transformers_schedule_without_its_step_at_zero(schedule, total, warmup, warmup_steps):
    from transformers import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    (theirs,) = get_scheduler(schedule, optimizer, warmup_steps, total).lr_lambdas
    expected = [step / warmup_steps if step <= warmup_steps else theirs(step - 1) for step in range(1, total + 1)]
    ours = [learning_rate(step, total, 1.0, warmup, schedule) for step in range(1, total + 1)]
    assert ours == pytest.approx(expected) and min(ours) > 0


def test_the_steps_are_those_that_stored_runs_began_with():
    groups = make_groups((1 + n % 3, 1) for n in range(9))
    steps = ["".join(group.name for group in step) for step in islice(endless_steps(groups, 6, 3), 6)]
    assert steps == ["702", "146", "538", "51", "240", "7863"]


# ---- --shuffle runs ----


def packed_size(groups):
    """Count the packed tokens, as the distinct prefixes of all that the model is fed."""
    fed = [(*prompt.tolist(), *answer[:-1].tolist()) for group in groups for prompt, answer in group.completions]
    return len({tokens[:length] for tokens in fed for length in range(1, len(tokens) + 1)})


def corpus(documents):
    """A document is a list of stretches: counts of sentences whose context has one start. Zero is a sent pair."""
    groups, rng = [], random.Random(0)

    def draw(count):
        return [rng.randrange(10**9) for _ in range(count)]

    for doc, stretches in enumerate(documents):
        for count in stretches:
            context = draw(20)
            for _ in range(count or 1):
                source = draw(rng.randint(1, 4))
                prompt = np.array([*context, 0, *source] if count else source, np.int32)
                completions = [Completion(prompt, np.array(draw(2), np.int32)) for _ in range(2)]
                examples = [Example("ctx" if count else "sent", (0, 1))]
                groups.append(Group(f"{doc}#{len(groups)}", completions, examples, len(prompt) + 2))
                context += source
    return assign_runs(groups)


def answers(groups):
    return Counter(
        tuple(group.completions[index].answer.tobytes() for index in example.indices)
        for group in groups
        for example in group.examples
    )


def run_lengths(groups):
    return [len(run) for run in split_into_runs(groups)]


corpora = st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=3), min_size=1, max_size=4).map(corpus)


def test_a_run_ends_with_its_document_or_where_the_context_moves():
    assert run_lengths(corpus([[7, 5, 9], [2], [6]])) == [7, 5, 9, 2, 6]
    assert run_lengths(corpus([[2, 5, 4]])) == [7, 4]
    assert run_lengths(corpus([[70]])) == run_lengths(corpus([[0] * 70])) == [32, 32, 6]
    assert run_lengths(corpus([[1] * 10])) == [4, 4, 2]  # the paper's window


@given(corpora, st.integers(1, 30), st.integers(0, 9))
def test_an_epoch_holds_every_run_once_and_in_one_piece(groups, batch_size, seed):
    steps = list(islice(endless_steps(groups, batch_size, seed), steps_per_epoch(groups, batch_size)))
    assert all(count_examples(step) == batch_size for step in steps[:-1])
    epoch = [group for step in steps for group in step]
    found = [[group.name for group in run] for _, run in groupby(epoch, lambda group: group.run)]
    assert sorted(found) == sorted([group.name for group in run] for run in split_into_runs(groups))


def test_runs_are_shuffled_anew_in_each_epoch():
    groups = corpus([[4]] * 20)
    first, second = ([group.run for group in step] for step in islice(endless_steps(groups, 80, 0), 2))
    assert sorted(first) != first != second


@given(corpora, st.integers(1, 8), st.integers(1, 400))
def test_passes_hold_every_example_once_and_keep_the_budget_in_packed_tokens(groups, ranks, budget):
    plans = passes_by_rank(groups, ranks, budget)
    passes = [batch for plan in plans for batch in plan]
    assert len(plans) == ranks and answers(group for batch in passes for group in batch) == answers(groups)
    assert all(group.tokens == packed_size([group]) for batch in passes for group in batch)
    assert all(packed_size(batch) <= budget or count_examples(batch) == 1 for batch in passes)
    if ranks == 1:
        for run in split_into_runs(groups):
            assert packed_size(run) > budget or any(answers(run) <= answers(batch) for batch in passes)


def test_a_run_is_cut_only_to_relieve_a_rank():
    even = corpus([[8]] * 4)
    assert [[count_examples([run]) for run in batch] for (batch,) in passes_by_rank(even, 2, 9999)] == [[8, 8]] * 2
    long = corpus([[16]])
    best = min(max(map(packed_size, (long[:a], long[a:b], long[b:]))) for a, b in combinations(range(16), 2))
    heaviest = max(packed_size(batch) for (batch,) in passes_by_rank(long, 3, 9999))
    assert heaviest <= 1.01 * best < 0.7 * packed_size(long)


def test_a_mix_may_draw_one_run_twice_in_a_row():
    run = corpus([[4]])
    (((group,),),) = passes_by_rank(run * 2, 1, 9999)
    assert answers([group]) == answers(run * 2) and group.tokens == packed_size(run)


def test_a_shuffled_pairs_file_gives_runs_of_consecutive_sentences(tiny, tmp_path):
    pairs = example_pairs(12)
    random.Random(0).shuffle(pairs)
    groups = groups_of(ChatTokenizer(tiny()), write_jsonl(tmp_path / "pairs.jsonl", pairs), shuffle="runs")
    assert count_examples(groups) == len(pairs) and max(run_lengths(groups)) >= 4
    for run in split_into_runs(groups):
        positions = [group.name.split("#") for group in run]
        assert all(b == [doc, str(int(index) + 1)] for (doc, index), b in pairwise(positions))
