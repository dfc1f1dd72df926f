"""Which groups make up each step, each rank's share and each micro-batch, and at what learning rate.

All of it follows from the data and the settings, so every rank computes the same plan and a resumed run needs
only its step number.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, groupby, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cplcore.method import KINDS
from cplcore.model.packing import pack, packed_tokens
from cplcore.settings import Direction
from cplcore.training.examples import Group, concatenate_groups, count_examples, extract_examples, fingerprint


@dataclass(frozen=True)
class Plan:
    """What a run trains and validates on, and for how many steps."""

    groups: list[Group]
    validation: list[Group]
    batch_size: int
    steps: int
    warmup: float  # as a fraction of the steps
    dropped: int = 0  # examples that were too long
    chosen_defaults: dict[str, Any] = field(default_factory=dict)  # chosen for this data, in place of the paper's

    @property
    def directions(self) -> set[Direction]:
        return {group.direction for group in self.groups if all(group.direction)}

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {"data": fingerprint(self.groups), "valid_data": fingerprint(self.validation)}


def learning_rate(step: int, total: int, peak: float, warmup: float, schedule: str) -> float:
    """Return the rate of a step, counted from 1. A decay to 0 would get there one step after the last."""
    warmup_steps = math.ceil(round(warmup * total, 9))
    if step <= warmup_steps:
        return peak * step / warmup_steps
    if schedule == "inverse-sqrt":
        return peak * math.sqrt(max(warmup_steps, 1) / step)
    progress = (step - warmup_steps - 1) / (total - warmup_steps)
    return peak * (1 - progress if schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2)


# ---- From epochs to steps ----


def steps_per_epoch(groups: list[Group], batch_size: int) -> int:
    return min(math.ceil(count_examples(groups) / batch_size), len(groups))


def endless_steps(groups: list[Group], batch_size: int, seed: int) -> Iterator[list[Group]]:
    """Yield each step's groups. A step ends where the epoch's count of examples is nearest a multiple of the batch."""
    examples, full_steps = count_examples(groups), steps_per_epoch(groups, batch_size)
    for epoch in _shuffled_epochs(groups, seed):
        sizes = np.array([len(group.examples) for group in epoch])
        midpoints = np.cumsum(sizes) - sizes / 2
        step_size = batch_size * (sizes.sum() / examples)  # a mix's epoch is only about as long as the data
        start, steps = 0, min(full_steps, len(epoch))
        for step in range(1, steps + 1):
            nearest = int(np.searchsorted(midpoints, step * step_size)) if step < steps else len(epoch)
            stop = min(max(nearest, start + 1), len(epoch) - (steps - step))  # no step is left empty
            yield epoch[start:stop]
            start = stop


def _shuffled_epochs(groups: list[Group], seed: int) -> Iterator[list[Group]]:
    runs, is_mix = split_into_runs(groups), any(group.weight != 1 for group in groups)
    for epoch in count():
        indices = np.arange(len(runs)).repeat(_repeats(runs, seed, epoch) if is_mix else 1)
        order = np.random.default_rng([seed, epoch]).permutation(len(indices))
        yield [group for index in indices[order] for group in runs[index]]


def _repeats(runs: list[list[Group]], seed: int, epoch: int) -> NDArray[np.int64]:
    """Return how often each run comes in this epoch. Its total stays within one of its weight times the epochs."""
    weights = np.array([sum(group.weight for group in run) / len(run) for run in runs])
    directions = np.unique([str(run[0].direction) for run in runs], return_inverse=True)[1]
    order = np.lexsort((np.random.default_rng(seed).random(len(runs)), directions, weights))
    # Systematic sampling: each run starts where the last one ends, so the roundings cancel out in every epoch.
    starts = np.empty(len(runs))
    starts[order] = 0.5 + np.cumsum(weights[order]) - weights[order]
    return (np.floor(starts + (epoch + 1) * weights) - np.floor(starts + epoch * weights)).astype(np.int64)


# ---- From a step to ranks and micro-batches ----


def passes_by_rank(step: list[Group], ranks: int, budget: int) -> list[list[list[Group]]]:
    """Return each rank's micro-batches."""
    shares = balance(step, ranks) if step[0].run is None else _balance_runs(step, ranks, budget)
    return [micro_batches(share, budget) for share in shares]


def balance(groups: list[Group], ranks: int) -> list[list[Group]]:
    """Return each rank's share of a step. The step lasts as long as the heaviest share, so swaps lighten that one."""
    shares = _deal_longest_first(groups, ranks)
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


def micro_batches(groups: list[Group], budget: int) -> list[list[Group]]:
    """Return few micro-batches of even size within the token budget. A group that cannot fit goes alone."""
    groups = [part for group in groups for part in _split_to_fit(group, budget)]
    oversized = [[group] for group in groups if group.tokens > budget]
    rest = [group for group in groups if group.tokens <= budget]
    parts = math.ceil(_tokens(rest) / budget)
    while rest:
        batches = _deal_longest_first(rest, parts)
        if max(map(_tokens, batches)) <= budget:
            return oversized + [batch for batch in batches if batch]
        parts += max(1, parts // 16)
    return oversized


def _tokens(groups: list[Group]) -> int:
    return sum(group.tokens for group in groups)


def _deal_longest_first(groups: list[Group], parts: int) -> list[list[Group]]:
    shares: list[list[Group]] = [[] for _ in range(parts)]
    loads = [0] * parts
    for group in sorted(groups, key=lambda group: -group.tokens):
        lightest = loads.index(min(loads))
        shares[lightest].append(group)
        loads[lightest] += group.tokens
    return shares


def _split_to_fit(group: Group, budget: int) -> Iterator[Group]:
    """Halve a group until its parts fit the budget, or have no more than a sentence's four pairs."""
    if group.tokens <= budget or len(group.examples) <= len(KINDS):
        yield group
        return
    middle = len(group.examples) // 2
    for half in (group.examples[:middle], group.examples[middle:]):
        completions, examples = extract_examples(half, group.completions)
        yield from _split_to_fit(Group(group.name, completions, examples, packed_tokens(completions)), budget)


# ---- --shuffle runs: consecutive sentences stay in one pass, which computes their common context once ----

_MIN_RUN, _MAX_RUN = 4, 32  # sentences. Longer runs would leave a step with few documents
_SLACK = 1.05  # a rank may be this far over an even share before a run is cut to relieve it


def assign_runs(groups: list[Group]) -> list[Group]:
    """Give each group a `run`. One ends with its document, or where the context's start moves and a cut is free."""
    numbered, first = [], 0
    for index, (group, has_moved) in enumerate(zip(groups, _context_has_moved(groups), strict=True)):
        is_long_enough = index - first >= (_MIN_RUN if has_moved else _MAX_RUN)
        if is_long_enough or group.document != groups[first].document:
            first = index
        numbered.append(replace(group, run=first))
    return numbered


def _context_has_moved(groups: list[Group]) -> Iterator[bool]:
    """Yield whether each group's context has a new start. While it stays, each prompt repeats more of the last one.

    The tokens must show this, because a pairs file does not say how its prompts were made.
    """
    previous, previous_prefix = np.zeros(0, np.int32), 0
    for group in groups:
        if all(example.kind == "sent" for example in group.examples):
            yield False
            continue
        prompt = max((completion.prompt for completion in group.completions), key=len)
        length = min(len(previous), len(prompt))
        common_prefix = int(np.append(previous[:length] != prompt[:length], True).argmax())
        yield common_prefix <= previous_prefix
        previous, previous_prefix = prompt, common_prefix


def split_into_runs(groups: list[Group]) -> list[list[Group]]:
    if groups[0].run is None:  # without --shuffle runs
        return [[group] for group in groups]
    return [list(run) for _, run in groupby(groups, lambda group: group.run)]


@dataclass(frozen=True)
class _Span:
    """Consecutive groups of a run, with the packed size of every slice of them."""

    groups: list[Group]
    sizes: NDArray[np.int64]  # [first, last]: the packed tokens of groups[first : last + 1]

    @classmethod
    def measure(cls, groups: list[Group]) -> "_Span":
        tree = pack(completion for group in groups for completion in group.completions)
        paths, sizes = iter(tree.paths), np.zeros((len(groups), len(groups)), np.int64)
        last_user = np.full(len(tree.tokens), -1)  # for each packed token, the latest group so far that has it
        for last, group in enumerate(groups):
            for path in islice(paths, len(group.completions)):
                last_user[path.numpy()] = last
            # A slice that ends here holds the tokens whose latest group is in it.
            sizes[last::-1, last] = np.bincount(last - last_user, minlength=last + 1)[: last + 1].cumsum()
        return cls(groups, sizes)

    def __getitem__(self, part: slice) -> "_Span":
        return _Span(self.groups[part], self.sizes[part, part])

    @property
    def tokens(self) -> int:
        return int(self.sizes[0, -1])

    def count_fitting(self, budget: float) -> int:
        """Return how many of the first groups fit the budget together."""
        return int(np.searchsorted(self.sizes[0], budget, "right"))

    def split(self, budget: int) -> list["_Span"]:
        count = max(1, self.count_fitting(budget))
        return [self] if count == len(self.groups) else [self[:count], *self[count:].split(budget)]

    def as_group(self) -> Group:
        return Group(", ".join(group.name for group in self.groups), *concatenate_groups(self.groups), self.tokens)


def _balance_runs(step: list[Group], ranks: int, budget: int) -> list[list[Group]]:
    """Return each rank's share of a step, with each run as one group, or as several where it does not fit.

    A cut repeats a context, but a step has about as many runs as ranks, and whole ones would leave some ranks idle.
    """
    spans = [span for run in split_into_runs(step) for span in _Span.measure(run).split(budget)]
    spans.sort(key=lambda span: -span.tokens)
    capacity = _SLACK * sum(span.tokens for span in spans) / ranks
    while not (shares := _fill_ranks(spans, ranks, capacity)):
        capacity *= 1.01
    return [[span.as_group() for span in share] for share in shares]


def _fill_ranks(spans: list[_Span], ranks: int, capacity: float) -> list[list[_Span]] | None:
    """Deal out the spans that fit whole, and then the others in pieces. Return None if the capacity is too small."""
    shares: list[list[_Span]] = [[] for _ in range(ranks)]
    free_tokens = [capacity] * ranks

    def give_to_emptiest(span: _Span) -> None:
        rank = free_tokens.index(max(free_tokens))
        shares[rank].append(span)
        free_tokens[rank] -= span.tokens

    to_cut = []
    for span in spans:
        if span.tokens <= max(free_tokens):
            give_to_emptiest(span)
        else:
            to_cut.append(span)
    for span in to_cut:
        while span.groups:
            if not (count := span.count_fitting(max(free_tokens))):
                return None
            give_to_emptiest(span[:count])
            span = span[count:]
    return shares
