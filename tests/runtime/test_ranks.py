"""Work that is split over the ranks."""

from hypothesis import given
from hypothesis import strategies as st

from cplcore.runtime.errors import UserError
from tests.support.threaded_ranks import on_ranks


@given(st.integers(0, 20), st.integers(1, 5))
def test_each_item_is_worked_on_once_and_every_rank_gets_all_in_order(count, size):
    first, *others = on_ranks(size, lambda r: r.map_shards(range(count), lambda shard: [(n, r.rank) for n in shard]))
    assert all(other == first for other in others) and [item for item, _ in first] == list(range(count))
    workers = [rank for _, rank in first]
    assert workers == sorted(workers) and all(abs(workers.count(rank) - count / size) < 1 for rank in range(size))


def test_every_rank_gets_the_error_of_the_first_bad_item():
    def work(shard):
        for item in shard:
            if item in (3, 5):
                raise UserError(f"item {item}")
        return list(shard)

    assert list(map(repr, on_ranks(3, lambda ranks: ranks.map_shards(range(6), work)))) == ["UserError('item 3')"] * 3
