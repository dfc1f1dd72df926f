"""Which rows of a key-value cache each query of a decode step reads.

A cache is [rows, 2, kv_heads, D]: each row's key, then its value. A prompt's outputs, its lanes, are adjacent queries
and equally long. They have one list of cache rows: first those that they share, then each lane's first token, then each
lane's second, and so on. So a step reads the shared rows once, and the next step only reads further down the same list.
"""

from typing import NamedTuple

from torch import Tensor

NARROW_QUERIES, WIDE_QUERIES = 16, 64  # a tile's heads and lanes together


def tile_queries(group: int, most_lanes: int) -> int:
    """A tile holds at least one lane's `group` of heads."""
    return max(NARROW_QUERIES if group * most_lanes <= NARROW_QUERIES else WIDE_QUERIES, 1 << (group - 1).bit_length())


class Listing(NamedTuple):
    """The tensors are int64. All but the first have an entry for each query."""

    rows: Tensor  # every prompt's list, one after another
    starts: Tensor  # of the query's list in `rows`
    shared: Tensor  # how many rows all its lanes see
    lane: Tensor  # its place among them
    lanes: Tensor
    positions: Tensor  # its own, so it sees `positions - shared + 1` rows of its lane
    most_lanes: int  # only chooses the size of a tile

    def newest_rows(self) -> Tensor:
        """Where each query's own key and value belong."""
        return self.rows[self.starts + self.shared + (self.positions - self.shared) * self.lanes + self.lane]
