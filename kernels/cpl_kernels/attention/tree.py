"""Token sequences laid out as a trie, so that whatever they share at the start is computed once.

Rows are the trie's nodes in depth-first order. Row j is then row i or an ancestor of it exactly when
j <= i < ends[j], which is the whole attention mask.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Tree:
    """What `pack_sequences` returns. Only `tokens`, `positions`, `paths` and `to` are public."""

    tokens: Tensor  # [N]
    positions: Tensor  # [N], which is also each row's number of ancestors
    ends: Tensor  # [N], one past the last row that descends from each row
    path_rows: Tensor  # every sequence's rows, one sequence after another
    path_starts: Tensor  # [N], where in `path_rows` each row's ancestors begin
    host_copy: Tensor  # [2, N], `path_starts` and `positions` again, for the host to read without waiting
    lengths: list[int]

    @property
    def paths(self) -> list[Tensor]:
        """The rows of each sequence's tokens, with the sequences in the order that they were given."""
        return list(self.path_rows.split(self.lengths))

    def to(self, device: torch.device | str) -> "Tree":
        """Return a copy of the tree on `device`. The host does not wait for it."""
        names = [field.name for field in fields(self) if field.name not in ("host_copy", "lengths")]
        sent: dict[str, Any] = {name: send(getattr(self, name), torch.device(device)) for name in names}
        return replace(self, **sent)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor.to(device)`, without waiting for the work that a GPU has queued."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def pack_sequences(sequences: Iterable[Iterable[int]], device: torch.device | str = "cpu") -> Tree:
    """Lay sequences of token ids out as N rows, one for each distinct prefix.

    The result has `tokens` [N] and `positions` [N], to feed to a model, and `paths`, each sequence's rows. All are
    int64 tensors on `device`. Sequences may be empty, equal, or the start of one another.
    """
    lists = [_as_ids(index, sequence) for index, sequence in enumerate(sequences)]
    lengths = [len(ids) for ids in lists]
    offsets = [0, *accumulate(lengths)]
    tokens, positions, ends, path_starts, path = (array("q") for _ in range(5))
    paths = [path] * len(lists)
    for index, shared in _branches(lists):
        size, added = len(tokens), lengths[index] - shared
        for row in path[shared:]:
            ends[row] = size
        tokens += lists[index][shared:]
        positions.extend(range(shared, lengths[index]))
        path_starts += array("q", [offsets[index]]) * added
        ends += array("q", [0]) * added
        path = paths[index] = path[:shared] + array("q", range(size, size + added))
    for row in path:
        ends[row] = len(tokens)
    path_rows = _as_tensor(array("q", b"".join(paths)))
    host_copy = _as_tensor(path_starts + positions).view(2, len(tokens))
    tree = Tree(
        _as_tensor(tokens), _as_tensor(positions), _as_tensor(ends), path_rows, host_copy[0], host_copy, lengths
    )
    return tree.to(device)


def count_rows(sequences: Iterable[Iterable[int]]) -> int:
    """Return the number of rows that `pack_sequences` would make, at a fraction of its cost."""
    lists = [_as_ids(index, sequence) for index, sequence in enumerate(sequences)]
    return sum(len(lists[index]) - shared for index, shared in _branches(lists))


def _as_ids(index: int, sequence: Iterable[int]) -> "array[int]":
    try:
        return array("q", sequence.tolist() if hasattr(sequence, "tolist") else list(sequence))
    except (TypeError, OverflowError) as error:
        raise TypeError(f"sequences[{index}] must be a list of token ids: {error}") from None


def _branches(sequences: "list[array[int]]") -> Iterator[tuple[int, int]]:
    """Yield each sequence's index and the length of the prefix that it shares with the sequence before it.

    The sequences come in sorted order, in which no earlier one shares more.
    """
    previous = array("q")
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        yield index, _shared_length(previous, sequences[index])
        previous = sequences[index]


def _shared_length(a: "array[int]", b: "array[int]") -> int:
    # Bisection compares whole slices, which is several times faster than a loop over tokens.
    return bisect_left(range(1, min(len(a), len(b)) + 1), True, key=lambda length: a[:length] != b[:length])


def _as_tensor(values: "array[int]") -> Tensor:
    # Cloned for PyTorch's alignment: Triton compiles anew for pointers that lack it.
    return torch.frombuffer(values, dtype=torch.int64).clone() if values else torch.tensor([], device="cpu").long()
