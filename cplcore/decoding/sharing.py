"""What prompts share at their start, which prefill computes once."""

from collections.abc import Iterator, Mapping

import numpy as np

from cplcore.prompts.tokens import Tokens


def in_trie_order(prompts: Mapping[int, Tokens]) -> Iterator[tuple[int, int]]:
    """The prompts' numbers, with those that start alike side by side, and the tokens that each adds to the last."""
    previous: Tokens = np.empty(0, np.int32)
    for number in sorted(prompts, key=lambda number: prompts[number].tobytes()):
        prompt = prompts[number]
        differing = np.flatnonzero(prompt[: len(previous)] != previous[: len(prompt)])
        yield number, len(prompt) - int(differing[0] if len(differing) else min(len(prompt), len(previous)))
        previous = prompt
