"""The counted targets of decoding, and the sharing of work between ranks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import decode_counts, models
from cpl_kernels.attention import count_rows
from cplcore.decoding.sharing import in_trie_order
from cplcore.prompts.chat import ChatTokenizer
from cplcore.runtime.journal import equal_stretches
from tests.support.commands import shared


def test_a_step_of_qwen3_8b_meets_its_targets_and_never_waits_for_the_device():
    counted = decode_counts.launches(models.shape_config(models.SHAPES["Qwen3-8B"] | {"num_hidden_layers": 2}))
    assert 9 <= counted["launches_a_layer_without_an_adapter"] <= 12
    assert 17 <= counted["launches_a_layer_with_an_adapter"] <= 20


@pytest.mark.parametrize("name", decode_counts.SAMPLINGS)
def test_a_draw_passes_over_the_logits_at_most_four_times(name):
    passes = decode_counts.passes_over_logits(151_669, decode_counts.SAMPLINGS[name])
    assert 1 <= passes <= (2 if name == "temperature" else 4)


@pytest.mark.slow
def test_real_prompts_are_balanced_over_eight_ranks_and_read_little_but_live_rows():
    tokenizer = ChatTokenizer(shared("models/qwen3-8b"))
    tasks, lengths = decode_counts.read_tasks(shared("cpl-wmt22/candidates.jsonl"), tokenizer, [1, 2])
    counted = decode_counts.measure_work(tasks, lengths, group=4, ranks=8)
    assert 1 <= counted["cache_reads_over_live_rows"] <= 1.1
    assert counted["slowest_rank_over_mean"] <= 1.05 < 1.3 < counted["slowest_rank_if_taken_in_turn"]


@given(st.lists(st.lists(st.sampled_from([0, 1, 256, 70_000]), min_size=1, max_size=6), max_size=12))
def test_the_unshared_tokens_add_up_to_the_trie(prompts):
    order = dict(in_trie_order({number: np.array(own, np.int32) for number, own in enumerate(prompts)}))
    assert sorted(order) == list(range(len(prompts)))
    assert sum(order.values()) == len({tuple(own[: end + 1]) for own in prompts for end in range(len(own))})
    assert sum(order.values()) == count_rows(prompts)


@given(st.lists(st.floats(1, 500), max_size=60), st.integers(1, 9))
def test_stretches_keep_the_order_and_exceed_their_share_by_at_most_one_item(costs, count):
    stretches = equal_stretches(range(len(costs)), costs, count)
    assert len(stretches) == count and [item for own in stretches for item in own] == list(range(len(costs)))
    assert max(sum(costs[item] for item in own) for own in stretches) <= sum(costs) / count + max(costs, default=0)
