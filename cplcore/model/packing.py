"""The packed pass: the log-probabilities of many answers under their prompts, from one forward pass over a tree."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cpl_kernels import linear_logprobs, pack_sequences
from cpl_kernels.layers import Tree, count_rows
from cplcore.model.decoder import Decoder, among_ancestors
from cplcore.prompts.chat import Tokens
from cplcore.runtime.devices import to_device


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
        layout = pack(completions)
        self.tree, self._positions = layout.to(device), layout.positions.numpy()

        # An answer's first token is predicted from its prompt's last row.
        rows = np.concatenate(
            [path[len(c.prompt) - 1 :].numpy() for path, c in zip(layout.paths, completions, strict=True)]
        )
        targets = np.concatenate([completion.answer for completion in completions])
        distinct, term_of_token = np.unique(rows << 32 | targets, return_inverse=True)
        self.rows, self.targets = to_device(distinct >> 32, device), to_device(distinct & 0xFFFFFFFF, device)

        lengths = np.array([len(completion.answer) for completion in completions])
        terms = np.full((len(lengths), lengths.max()), len(distinct))  # past the end stands a zero
        terms[np.arange(lengths.max()) < lengths[:, None]] = term_of_token
        self.terms = to_device(terms, device)

    def visible_keys(self, window: int | None) -> int:
        return int((self._positions + 1).clip(1, window).sum())


class PackedPass(nn.Module):
    """The decoder with its fused head. As one module, so that FSDP gathers the head while it is in use."""

    def __init__(self, model: Decoder, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.model, self.label_smoothing = model, label_smoothing

    def forward(self, batch: PackedBatch) -> Tensor:
        """[completions, longest answer] float32: each answer token's log-probability, then zeros."""
        tree, config, kernels = batch.tree, self.model.config, self.model.kernels
        hidden = self.model(tree.tokens, tree.positions, among_ancestors(tree, config, kernels.attention), batch.rows)
        logprobs = linear_logprobs(
            hidden,
            self.model.head,
            batch.targets,
            temperature=1 / config.logit_scale,
            softcap=config.final_logit_softcapping,
            label_smoothing=self.label_smoothing,
            backend=kernels.head,
        )
        # A copy, because FSDP hooks the output, and warns about a view.
        return F.pad(logprobs, (0, 1)).gather(0, batch.terms.flatten()).view_as(batch.terms).clone()
