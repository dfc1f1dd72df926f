"""Many answers under their prompts, laid out as a tree for one forward pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpl_kernels import pack_sequences
from cpl_kernels.attention import Tree, count_rows
from cplcore.prompts.tokens import Tokens
from cplcore.runtime.devices import to_device

# (layer number, queries [N, heads, D], keys [N, kv_heads, D], values [N, kv_heads, D]) -> [N, heads * D]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Completion(NamedTuple):
    """An answer under a prompt. The answer's last token is predicted, but never fed to the model."""

    prompt: Tokens
    answer: Tokens


def _fed(completions: Iterable[Completion]) -> Iterator[list[int]]:
    return (prompt.tolist() + answer[:-1].tolist() for prompt, answer in completions)


def pack(completions: Iterable[Completion]) -> Tree:
    """On the host."""
    return pack_sequences(_fed(completions))


def packed_tokens(completions: Iterable[Completion]) -> int:
    return count_rows(_fed(completions))


def unpacked_tokens(completions: Iterable[Completion]) -> int:
    """What the model would be fed if nothing were shared."""
    return sum(len(prompt) + len(answer) - 1 for prompt, answer in completions)


class PackedBatch:
    """Completions as the tensors that one forward pass needs."""

    def __init__(self, completions: Sequence[Completion], device: torch.device) -> None:
        rows = np.concatenate(self._lay_out(completions, device))
        targets = np.concatenate([completion.answer for completion in completions])
        distinct, term_of_token = np.unique(rows << 32 | targets, return_inverse=True)
        self.rows, self.targets = to_device(distinct >> 32, device), to_device(distinct & 0xFFFFFFFF, device)

        lengths = np.array([len(completion.answer) for completion in completions])
        terms = np.full((len(lengths), lengths.max()), len(distinct))  # past the end stands a zero
        terms[np.arange(lengths.max()) < lengths[:, None]] = term_of_token
        self.terms = to_device(terms, device)

    def _lay_out(self, completions: Sequence[Completion], device: torch.device) -> list[np.ndarray]:
        """Sets `size`, the rows that are fed. Returns the row that predicts each token of each answer."""
        layout = pack(completions)
        self.tree, self._positions, self.size = layout.to(device), layout.positions.numpy(), len(layout.tokens)
        # An answer's first token is predicted from its prompt's last row.
        return [path[len(c.prompt) - 1 :].numpy() for path, c in zip(layout.paths, completions, strict=True)]

    def visible_keys(self, window: int | None) -> int:
        return int((self._positions + 1).clip(1, window).sum())
