import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpl_kernels import pack_sequences
from cpl_kernels.attention import count_rows

sequence_lists = st.lists(st.lists(st.sampled_from([0, 1, 256]), max_size=9), max_size=10)


@given(sequence_lists)
def test_a_tree_holds_each_distinct_prefix_once(sequences):
    tree = pack_sequences(sequences)
    prefixes = {tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)}
    assert len(tree.tokens) == len(prefixes) == count_rows(sequences)
    for path, ids in zip(tree.paths, sequences, strict=True):
        assert tree.tokens[path].tolist() == ids
        assert tree.positions[path].tolist() == list(range(len(ids)))
        for depth, row in enumerate(path.tolist()):
            assert [key for key in range(row + 1) if tree.ends[key] > row] == path[: depth + 1].tolist()
            assert torch.equal(tree.path_rows[tree.path_starts[row] :][:depth], path[:depth])


@pytest.mark.parametrize("container", [tuple, bytes, torch.tensor, lambda ids: np.array(ids, np.int32)])
def test_any_sequence_of_ids_will_do(container):
    tree = pack_sequences(container(ids) for ids in ([5, 6, 7], [5, 6, 2]))
    assert [tree.tokens[path].tolist() for path in tree.paths] == [[5, 6, 7], [5, 6, 2]]
    assert {tensor.dtype for tensor in (tree.tokens, tree.positions, *tree.paths)} == {torch.int64}


def test_a_tree_goes_to_its_device():
    tree = pack_sequences([[1, 2], [1, 3]], "meta")
    assert all(tensor.is_meta for tensor in (tree.tokens, tree.positions, *tree.paths))


@pytest.mark.parametrize("second", [3, "text", [1.5], [[1]], [2**70]])
def test_what_is_no_list_of_ids_is_named(second):
    with pytest.raises(TypeError, match=r"sequences\[1\] must be a list of token ids"):
        pack_sequences([[1], second])
