"""Which groups make each step, each rank's share and each micro-batch, and at what learning rate.

All of it follows from the data and the settings, so every rank computes the same plan and a resumed run needs
only its step number.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, groupby, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cplcore.method import KINDS
from cplcore.model.packing import pack
from cplcore.prompts.tokens import Tokens
from cplcore.settings import Direction
from cplcore.training.examples import Group, concatenate_groups, count_examples, fingerprint, halves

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
        if all(term.kind == "sent" for term in group.examples):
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
        return Group(", ".join(group.name for group in self.groups), *concatenate_groups(self.groups), self.tokens)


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


def steps_per_epoch(groups: list[Group], batch_size: int) -> int:
    return min(math.ceil(count_examples(groups) / batch_size), len(groups))


def endless_steps(groups: list[Group], batch_size: int, seed: int) -> Iterator[list[Group]]:
    """Epoch after epoch of shuffled runs, cut where the count of examples is nearest a multiple of the batch."""
    usual_steps, runs = steps_per_epoch(groups, batch_size), in_runs(groups)
    is_weighted, examples = any(group.weight != 1 for group in groups), count_examples(groups)
    for epoch in count():
        drawn = (
            [r for r, n in zip(runs, repeats(runs, seed, epoch), strict=True) for _ in range(n)]
            if is_weighted
            else runs
        )
        order = np.random.default_rng([seed, epoch]).permutation(len(drawn))
        shuffled = [group for number in order for group in drawn[number]]
        sizes = np.array([len(group.examples) for group in shuffled])
        # A mix's epoch is only about as long as the data, and its steps share the difference.
        middles, size = np.cumsum(sizes) - sizes / 2, batch_size * (sizes.sum() / examples)
        start, steps = 0, min(usual_steps, len(shuffled))
        for step in range(1, steps + 1):
            nearest = int(np.searchsorted(middles, step * size)) if step < steps else len(shuffled)
            stop = min(max(nearest, start + 1), len(shuffled) - (steps - step))  # no step is left empty
            yield shuffled[start:stop]
            start = stop


def learning_rate(step: int, total: int, peak: float, warmup: float, schedule: str) -> float:
    """For steps counted from 1: a linear rise, then a fall, which ends one step after the last if it reaches 0."""
    rising = math.ceil(round(warmup * total, 9))
    if step <= rising:
        return peak * step / rising
    if schedule == "inverse-sqrt":
        return peak * math.sqrt(max(rising, 1) / step)
    fallen = (step - rising - 1) / (total - rising)
    return peak * (1 - fallen if schedule == "linear" else (1 + math.cos(math.pi * fallen)) / 2)


def _tokens(groups: list[Group]) -> int:
    return sum(group.tokens for group in groups)


def _longest_first(groups: list[Group], parts: int) -> list[list[Group]]:
    shares: list[list[Group]] = [[] for _ in range(parts)]
    loads = [0] * parts
    for group in sorted(groups, key=lambda group: -group.tokens):
        lightest = loads.index(min(loads))
        shares[lightest].append(group)
        loads[lightest] += group.tokens
    return shares


def balance(groups: list[Group], ranks: int) -> list[list[Group]]:
    """Each rank's share of a step. The step lasts as long as the heaviest share, so swaps go on to lighten that."""
    shares = _longest_first(groups, ranks)
    for _ in range(2 * ranks):
        heavy, light = max(shares, key=_tokens), min(shares, key=_tokens)
        gap = _tokens(heavy) - _tokens(light)
        if not (gap and light):
            break
        moved = np.subtract.outer([group.tokens for group in heavy], [group.tokens for group in light])
        give, take = divmod(int(np.abs(gap - 2 * moved).argmin()), len(light))
        if not 0 < moved[give, take] < gap:
            break
        heavy[give], light[take] = light[take], heavy[give]
    return shares


def _within(group: Group, budget: int) -> list[Group]:
    if group.tokens <= budget or len(group.examples) <= len(KINDS):
        return [group]
    return [part for half in halves(group) for part in _within(half, budget)]


def micro_batches(groups: list[Group], budget: int) -> list[list[Group]]:
    """Few micro-batches of even size within the token budget.

    A group over the budget is split, but not below a usual sentence's pairs, which then go alone.
    """
    groups = [part for group in groups for part in _within(group, budget)]
    batches = [[group] for group in groups if group.tokens > budget]
    rest = [group for group in groups if group.tokens <= budget]
    parts = math.ceil(_tokens(rest) / budget)
    while rest:
        even = _longest_first(rest, parts)
        if max(map(_tokens, even)) <= budget:
            return batches + [batch for batch in even if batch]
        parts += max(1, parts // 16)
    return batches


def passes_by_rank(step: list[Group], ranks: int, budget: int) -> list[list[list[Group]]]:
    """Each rank's micro-batches."""
    shares = balance(step, ranks) if step[0].run is None else balance_runs(step, ranks, budget)
    return [micro_batches(share, budget) for share in shares]


def repeats(runs: Sequence[list[Group]], seed: int, epoch: int) -> list[int]:
    """How often each run comes in this epoch. After any number of epochs, that is within one of its due."""
    weights = np.array([sum(group.weight for group in run) / len(run) for run in runs])
    directions = np.unique([str(run[0].direction) for run in runs], return_inverse=True)[1]
    order = np.lexsort((np.random.default_rng(seed).random(len(runs)), directions, weights))
    # Each begins where the one before it ends, so what one part's runs round away cancels out in every epoch.
    starts = np.empty(len(runs))
    starts[order] = 0.5 + np.cumsum(weights[order]) - weights[order]
    return (np.floor(starts + (epoch + 1) * weights) - np.floor(starts + epoch * weights)).astype(int).tolist()


@dataclass(frozen=True)
class Plan:
    groups: list[Group]
    validation: list[Group]
    batch_size: int
    steps: int
    warmup: float
    dropped: int = 0  # examples that were too long
    chosen: dict[str, Any] = field(default_factory=dict)  # settings that the data decided, in place of the paper's

    @property
    def directions(self) -> set[Direction]:
        """Those that the data names."""
        return {group.direction for group in self.groups if all(group.direction)}

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {"data": fingerprint(self.groups), "valid_data": fingerprint(self.validation)}
