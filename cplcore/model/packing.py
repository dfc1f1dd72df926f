"""How a prompt is shared: all sequences of a micro-batch are laid out as one prefix tree, for one forward pass.

A sentence's four pairs hold only two prompts and four answers. The tree has one row for each token of each distinct
prefix, so a prompt is computed once, however many answers follow it:

    instruction -+- sent prompt -+- best answer
                 |               +- worst answer
                 +- ctx prompt --+- best answer
                                 +- worst answer

A row attends only to its ancestors (`cpl_kernels.tree_attention`), and its position is its depth. So every answer
gets the log-probabilities that it would get alone. `cpl_kernels.pack_sequences` builds the tree: see
kernels/cpl_kernels/attention/tree.py.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cpl_kernels import pack_sequences
from cpl_kernels.attention import Tree, count_rows
from cplcore.runtime.devices import to_device


class Completion(NamedTuple):
    """An answer under a prompt. The answer's last token is predicted, but never fed to the model."""

    prompt: NDArray[np.int32]
    answer: NDArray[np.int32]


def _input_ids(completions: Iterable[Completion]) -> Iterator[list[int]]:
    return (prompt.tolist() + answer[:-1].tolist() for prompt, answer in completions)


def pack(completions: Iterable[Completion]) -> Tree:
    """Build the completions' tree, on the host."""
    return pack_sequences(_input_ids(completions))


def packed_tokens(completions: Iterable[Completion]) -> int:
    """Count the rows of the completions' tree."""
    return count_rows(_input_ids(completions))


def unpacked_tokens(completions: Iterable[Completion]) -> int:
    """Count the tokens that the model would be fed if nothing were shared."""
    return sum(len(prompt) + len(answer) - 1 for prompt, answer in completions)


class PackedBatch:
    """Completions as the tensors that one forward pass needs.

    Answers that begin alike ask for the same token after the same row, so each such prediction is made once. The head
    scores `targets` after `rows`, and `prediction_indices` [completions, longest answer] maps each answer's token to
    its prediction.
    """

    def __init__(self, completions: Sequence[Completion], device: torch.device) -> None:
        rows = np.concatenate(self._lay_out(completions, device))
        targets = np.concatenate([completion.answer for completion in completions])
        # Each (row, target) is encoded as one int64, so that np.unique can merge equal ones.
        predictions, prediction_of_token = np.unique(rows << 32 | targets, return_inverse=True)
        self.rows, self.targets = to_device(predictions >> 32, device), to_device(predictions & 0xFFFFFFFF, device)

        lengths = np.array([len(completion.answer) for completion in completions])
        indices = np.full((len(lengths), lengths.max()), len(predictions))  # padding points past the end, at a zero
        indices[np.arange(lengths.max()) < lengths[:, None]] = prediction_of_token
        self.prediction_indices = to_device(indices, device)

    def _lay_out(self, completions: Sequence[Completion], device: torch.device) -> list[np.ndarray]:
        """Build the tree and set `size`, its number of rows. Return the row that predicts each token of each answer."""
        tree = pack(completions)
        self.tree, self._positions, self.size = tree.to(device), tree.positions.numpy(), len(tree.tokens)
        # An answer's first token is predicted from its prompt's last row.
        return [path[len(prompt) - 1 :].numpy() for path, (prompt, _) in zip(tree.paths, completions, strict=True)]

    def visible_keys(self, window: int | None) -> int:
        """Count the query-key products of one attention head."""
        return int((self._positions + 1).clip(1, window).sum())
