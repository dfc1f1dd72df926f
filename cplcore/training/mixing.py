"""How often each part of a mix comes in an epoch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cplcore.corpus.directions import direction_names
from cplcore.runtime.errors import UserError, log
from cplcore.training.groups import Group
from cplcore.training.settings import TrainSettings


def weighted(sources: Sequence[list[Group]], names: Sequence[object], settings: TrainSettings) -> list[Group]:
    """A part is one source's examples in one direction. An epoch stays as long as all sources together."""
    directions = direction_names({group.direction for own in sources for group in own})
    sizes = Counter[tuple[int, str]]()
    for number, own in enumerate(sources):
        if not own:
            raise UserError(f"{names[number]} has no {settings.noun} within --max-length, so it cannot take its share")
        for group in own:
            sizes[number, directions[group.direction]] += len(group.terms)
    if settings.mix:
        totals = [sum(size for (source, _), size in sizes.items() if source == n) for n in range(len(sources))]
        shares = {part: settings.mix[part[0]] * size / totals[part[0]] for part, size in sizes.items()}
    else:
        assert settings.mix_temperature
        shares = {part: (size / max(sizes.values())) ** (1 / settings.mix_temperature) for part, size in sizes.items()}
    weights = {part: share / sum(shares.values()) * sizes.total() / sizes[part] for part, share in shares.items()}
    for (number, direction), weight in weights.items():
        share, label = weight * sizes[number, direction] / sizes.total(), f" ({direction})" * (direction != "any-any")
        log.info("%s%s: %.1f%% of the mix, each %.2f times an epoch", names[number], label, 100 * share, weight)
    return [
        replace(group, weight=weights[number, directions[group.direction]])
        for number, own in enumerate(sources)
        for group in own
    ]


def repeats(runs: Sequence[list[Group]], seed: int, epoch: int) -> list[int]:
    """How often each run comes in this epoch. After any number of epochs, that is within one of its due."""
    weights = np.array([sum(group.weight for group in run) / len(run) for run in runs])
    directions = np.unique([str(run[0].direction) for run in runs], return_inverse=True)[1]
    order = np.lexsort((np.random.default_rng(seed).random(len(runs)), directions, weights))
    # Each begins where the one before it ends, so what one part's runs round away cancels out in every epoch.
    starts = np.empty(len(runs))
    starts[order] = 0.5 + np.cumsum(weights[order]) - weights[order]
    return (np.floor(starts + (epoch + 1) * weights) - np.floor(starts + epoch * weights)).astype(int).tolist()
