"""Which groups make each step, each rank's share and each micro-batch, and at what learning rate.

All of it follows from the data and the options, so every rank computes the same plan and a resumed run needs
only its step number.
"""

import math
from collections.abc import Iterator
from itertools import count

import numpy as np

from cplcore.preference.records import KINDS
from cplcore.training.groups import Group, count_terms, halves
from cplcore.training.mixing import repeats
from cplcore.training.runs import balance_runs, in_runs


def steps_per_epoch(groups: list[Group], batch_size: int) -> int:
    return min(math.ceil(count_terms(groups) / batch_size), len(groups))


def endless_steps(groups: list[Group], batch_size: int, seed: int) -> Iterator[list[Group]]:
    """Epoch after epoch of shuffled runs, cut where the count of examples is nearest a multiple of the batch."""
    usual_steps, runs = steps_per_epoch(groups, batch_size), in_runs(groups)
    is_weighted, examples = any(group.weight != 1 for group in groups), count_terms(groups)
    for epoch in count():
        drawn = (
            [r for r, n in zip(runs, repeats(runs, seed, epoch), strict=True) for _ in range(n)]
            if is_weighted
            else runs
        )
        order = np.random.default_rng([seed, epoch]).permutation(len(drawn))
        shuffled = [group for number in order for group in drawn[number]]
        sizes = np.array([len(group.terms) for group in shuffled])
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
    if group.tokens <= budget or len(group.terms) <= len(KINDS):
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
