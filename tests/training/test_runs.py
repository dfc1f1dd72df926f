"""--shuffle runs."""

import random
from collections import Counter
from itertools import combinations, groupby, islice, pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cplcore.model.packing import Completion
from cplcore.prompts.chat import ChatTokenizer
from cplcore.training.examples import Example, Group, count_examples
from cplcore.training.schedule import endless_steps, in_runs, numbered_in_runs, passes_by_rank, steps_per_epoch
from tests.support.commands import write_jsonl
from tests.support.library import groups_of
from tests.support.oracle import example_pairs


def rows(groups):
    """Packed tokens, as the distinct starts of all that is fed."""
    fed = [(*prompt.tolist(), *answer[:-1].tolist()) for group in groups for prompt, answer in group.completions]
    return len({tokens[:length] for tokens in fed for length in range(1, len(tokens) + 1)})


def corpus(documents):
    """A document is a list of stretches: counts of sentences whose context has one start. Zero is a sent pair."""
    groups, chance = [], random.Random(0)

    def draw(count):
        return [chance.randrange(10**9) for _ in range(count)]

    for doc, stretches in enumerate(documents):
        for count in stretches:
            context = draw(20)
            for _ in range(count or 1):
                source = draw(chance.randint(1, 4))
                prompt = np.array([*context, 0, *source] if count else source, np.int32)
                completions = [Completion(prompt, np.array(draw(2), np.int32)) for _ in range(2)]
                terms = [Example("ctx" if count else "sent", (0, 1))]
                groups.append(Group(f"{doc}#{len(groups)}", completions, terms, len(prompt) + 2))
                context += source
    return numbered_in_runs(groups)


def examples(groups):
    return Counter(
        tuple(group.completions[side].answer.tobytes() for side in term.indices)
        for group in groups
        for term in group.examples
    )


def lengths(groups):
    return [len(run) for run in in_runs(groups)]


corpora = st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=3), min_size=1, max_size=4).map(corpus)


def test_a_run_ends_with_its_document_or_where_the_context_moves():
    assert lengths(corpus([[7, 5, 9], [2], [6]])) == [7, 5, 9, 2, 6]
    assert lengths(corpus([[2, 5, 4]])) == [7, 4]
    assert lengths(corpus([[70]])) == lengths(corpus([[0] * 70])) == [32, 32, 6]
    assert lengths(corpus([[1] * 10])) == [4, 4, 2]  # the paper's window


@given(corpora, st.integers(1, 30), st.integers(0, 9))
def test_an_epoch_holds_every_run_once_and_in_one_piece(groups, batch_size, seed):
    steps = list(islice(endless_steps(groups, batch_size, seed), steps_per_epoch(groups, batch_size)))
    assert all(count_examples(step) == batch_size for step in steps[:-1])
    epoch = [group for step in steps for group in step]
    found = [[group.name for group in run] for _, run in groupby(epoch, lambda group: group.run)]
    assert sorted(found) == sorted([group.name for group in run] for run in in_runs(groups))


def test_runs_are_shuffled_anew_in_each_epoch():
    groups = corpus([[4]] * 20)
    first, second = ([group.run for group in step] for step in islice(endless_steps(groups, 80, 0), 2))
    assert sorted(first) != first != second


@given(corpora, st.integers(1, 8), st.integers(1, 400))
def test_passes_hold_every_example_once_and_keep_the_budget_in_packed_tokens(groups, ranks, budget):
    plans = passes_by_rank(groups, ranks, budget)
    passes = [batch for own in plans for batch in own]
    assert len(plans) == ranks and examples(group for batch in passes for group in batch) == examples(groups)
    assert all(group.tokens == rows([group]) for batch in passes for group in batch)
    assert all(rows(batch) <= budget or count_examples(batch) == 1 for batch in passes)
    for run in in_runs(groups) if ranks == 1 else ():
        assert rows(run) > budget or any(examples(run) <= examples(batch) for batch in passes)


def test_a_run_is_cut_only_to_relieve_a_rank():
    even = corpus([[8]] * 4)
    assert [[count_examples([run]) for run in batch] for (batch,) in passes_by_rank(even, 2, 9999)] == [[8, 8]] * 2
    long = corpus([[16]])
    best = min(max(map(rows, (long[:a], long[a:b], long[b:]))) for a, b in combinations(range(16), 2))
    assert max(rows(batch) for (batch,) in passes_by_rank(long, 3, 9999)) <= 1.01 * best < 0.7 * rows(long)


def test_a_shuffled_pairs_file_gives_runs_of_consecutive_sentences(tiny, tmp_path):
    pairs = example_pairs(12)
    random.Random(0).shuffle(pairs)
    groups = groups_of(ChatTokenizer(tiny()), write_jsonl(tmp_path / "pairs.jsonl", pairs), shuffle="runs")
    assert count_examples(groups) == len(pairs) and max(lengths(groups)) >= 4
    for run in in_runs(groups):
        places = [group.name.split("#") for group in run]
        assert all(b == [doc, str(int(index) + 1)] for (doc, index), b in pairwise(places))
