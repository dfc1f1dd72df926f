"""Runs of consecutive sentences. In one pass, the context that they have in common is computed once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, islice

import numpy as np
from numpy.typing import NDArray

from cplcore.model.packing import Completion, pack
from cplcore.prompts.tokens import Tokens
from cplcore.training.groups import Group, Term

# In sentences. Longer runs would leave a step with few documents.
SHORTEST_RUN, LONGEST_RUN = 4, 32
_SLACK = 1.05  # a rank may be this far over an even share before a run is cut to relieve it


def _common_start(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())


def _context_moves(groups: list[Group]) -> Iterator[bool]:
    """Whether each group's context starts anew. While the start stays, each prompt repeats more of the last one.

    It is told from the tokens, because a pairs file does not say how its prompts were made.
    """
    previous: Tokens = np.zeros(0, np.int32)
    repeated_before = 0
    for group in groups:
        if all(term.kind == "sent" for term in group.terms):
            yield False
            continue
        prompt = max((completion.prompt for completion in group.completions), key=len)
        repeated = _common_start(previous, prompt)
        yield repeated <= repeated_before
        previous, repeated_before = prompt, repeated


def numbered_in_runs(groups: list[Group]) -> list[Group]:
    """A run ends with its document, or where the context's start moves, since a cut there costs nothing."""
    numbered: list[Group] = []
    first = 0
    for group, moves in zip(groups, _context_moves(groups), strict=True):
        is_long_enough = len(numbered) - first >= (SHORTEST_RUN if moves else LONGEST_RUN)
        if is_long_enough or group.document != groups[first].document:
            first = len(numbered)
        numbered.append(replace(group, run=first))
    return numbered


def in_runs(groups: list[Group]) -> list[list[Group]]:
    """Without --shuffle runs, each group is a run of its own."""
    if groups[0].run is None:
        return [[group] for group in groups]
    return [list(run) for _, run in groupby(groups, lambda group: group.run)]


@dataclass(frozen=True)
class _Run:
    groups: list[Group]
    counts: NDArray[np.int64]  # [first, last]: the packed tokens of each stretch of the groups

    @classmethod
    def of(cls, groups: list[Group]) -> "_Run":
        tree = pack(completion for group in groups for completion in group.completions)
        paths, counts = iter(tree.paths), np.zeros((len(groups), len(groups)), np.int64)
        last_user = np.full(len(tree.tokens), -1)  # of each row, among the groups so far
        for last, group in enumerate(groups):
            for path in islice(paths, len(group.completions)):
                last_user[path.numpy()] = last
            # A stretch holds the rows that were last used by one of its groups.
            counts[last::-1, last] = np.bincount(last - last_user)[: last + 1].cumsum()
        return cls(groups, counts)

    def __getitem__(self, stretch: slice) -> "_Run":
        return _Run(self.groups[stretch], self.counts[stretch, stretch])

    @property
    def tokens(self) -> int:
        return int(self.counts[0, -1])

    def fitting(self, room: float) -> int:
        """How many of the first groups fit."""
        return int(np.searchsorted(self.counts[0], room, "right"))

    def pieces(self, budget: int) -> list["_Run"]:
        count = max(1, self.fitting(budget))
        return [self] if count == len(self.groups) else [self[:count], *self[count:].pieces(budget)]

    def as_group(self) -> Group:
        completions: list[Completion] = []
        terms: list[Term] = []
        for group in self.groups:
            terms += [
                term._replace(sides=tuple(len(completions) + side for side in term.sides)) for term in group.terms
            ]
            completions += group.completions
        return Group(", ".join(group.name for group in self.groups), completions, terms, self.tokens)


def _shares_within(runs: list[_Run], ranks: int, capacity: float) -> list[list[_Run]] | None:
    """Every run that fits whole, and then the others in pieces, in the room that is left. None if it is too little."""
    shares: list[list[_Run]] = [[] for _ in range(ranks)]
    rooms = [capacity] * ranks

    def place(run: _Run) -> None:
        rank = rooms.index(max(rooms))
        shares[rank].append(run)
        rooms[rank] -= run.tokens

    to_cut = []
    for run in runs:
        if run.tokens <= max(rooms):
            place(run)
        else:
            to_cut.append(run)
    for run in to_cut:
        while run.groups:
            if not (count := run.fitting(max(rooms))):
                return None
            place(run[:count])
            run = run[count:]
    return shares


def balance_runs(step: list[Group], ranks: int, budget: int) -> list[list[Group]]:
    """Each rank's share of a step, with each run as one group, or as several where it does not fit.

    A cut repeats a context, but a step has about as many runs as ranks, and whole ones would leave some of them idle.
    """
    runs = [piece for groups in in_runs(step) for piece in _Run.of(groups).pieces(budget)]
    runs.sort(key=lambda run: -run.tokens)
    capacity = _SLACK * sum(run.tokens for run in runs) / ranks
    while not (shares := _shares_within(runs, ranks, capacity)):
        capacity *= 1.01
    return [[run.as_group() for run in share] for share in shares]
