"""The counted targets of decoding, and the sharing of work between ranks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import decode_counts
from benchmarks.support import models
from cplcore.prompts.chat import ChatTokenizer
from cplcore.runtime.journal import equal_cost_shards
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
def test_real_prompts_are_balanced_over_eight_ranks_and_read_little_but_live_slots():
    tokenizer = ChatTokenizer(shared("models/qwen3-8b"))
    tasks, lengths = decode_counts.read_tasks(shared("cpl-wmt22/candidates.jsonl"), tokenizer, [1, 2])
    counted = decode_counts.measure_work(tasks, lengths, group=4, ranks=8)
    assert 1 <= counted["cache_reads_over_live_rows"] <= 1.1
    assert counted["slowest_rank_over_mean"] <= 1.05 < 1.3 < counted["slowest_rank_if_taken_in_turn"]


@given(st.lists(st.floats(1, 500), max_size=60), st.integers(1, 9))
def test_shards_keep_the_order_and_exceed_their_share_by_at_most_one_item(costs, count):
    shards = equal_cost_shards(range(len(costs)), costs, count)
    assert len(shards) == count and [item for shard in shards for item in shard] == list(range(len(costs)))
    assert max(sum(costs[item] for item in shard) for shard in shards) <= sum(costs) / count + max(costs, default=0)
