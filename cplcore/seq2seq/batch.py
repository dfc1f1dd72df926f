"""Completions for one pass: each distinct source once, and a tree of the translations that read it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpl_kernels import pack_sequences
from cplcore.model.packing import Completion, PackedBatch
from cplcore.prompts.tokens import Tokens
from cplcore.runtime.devices import to_device
from cplcore.seq2seq.sight import Lines, Sight
from cplcore.seq2seq.tokenizer import two_sides


class Fed(NamedTuple):
    """One stack's rows."""

    tokens: Tensor
    positions: Tensor
    own: Sight
    source: Sight | None = None


def fed_sources(sources: Sequence[Tokens], like: Tensor) -> tuple[Fed, Lines]:
    lines = Lines.in_a_row(list(map(len, sources)))
    positions = np.concatenate([np.arange(len(source)) for source in sources])
    tokens, at = (to_device(values, like.device) for values in (np.concatenate(sources), positions))
    return Fed(tokens, at, Sight.of(lines, lines, like)), lines


class TwoSidedBatch(PackedBatch):
    def _lay_out(self, completions: Sequence[Completion], device: torch.device) -> list[np.ndarray]:
        like, sides = torch.empty(0, device=device), [two_sides(prompt) for prompt, _ in completions]
        sources = {source.tobytes(): source for source, _ in sides}
        numbers = {key: number for number, key in enumerate(sources)}
        self.sources, source_lines = fed_sources(list(sources.values()), like)

        # A source's number takes the place of a first token, so that only its own translations share rows.
        roots: dict[tuple[int, int], int] = {}
        tree = pack_sequences(
            [roots.setdefault((numbers[source.tobytes()], start[0]), len(roots)), *start[1:], *answer[:-1]]
            for (source, start), (_, answer) in zip(sides, completions, strict=True)
        )
        tokens, positions = tree.tokens.numpy(), tree.positions.numpy()
        (firsts,), (read, first_tokens) = np.nonzero(positions == 0), np.transpose(list(roots))
        tokens[firsts] = first_tokens  # the tree has them in the order of their numbers
        paths = Lines.in_a_row(tree.lengths).through(tree.path_rows.numpy())
        readers = Lines.spans(firsts, np.diff(firsts, append=len(tokens)))
        self.translations = Fed(
            to_device(tokens, device),
            to_device(positions, device),
            Sight.of(paths, paths, like, causal=True),
            Sight.of(readers, source_lines.take(read), like, positions),
        )
        self.size = len(self.sources.tokens) + len(tokens)
        self.encoder_scores = int(source_lines.lengths @ source_lines.lengths)
        self.own_scores = int((positions + 1).sum())
        self.cross_scores = int(readers.lengths @ source_lines.lengths[read])
        return [path[len(start) - 1 :].numpy() for path, (_, start) in zip(tree.paths, sides, strict=True)]
