"""One system's evaluations, a run for each seed, as their mean."""

from collections.abc import Mapping

import numpy as np

from cplcore.evaluation.results import Estimate, Evaluation
from cplcore.runtime.errors import UserError


def _means(runs: Mapping[str, Mapping[str, Estimate]]) -> dict[str, Estimate]:
    """The runs met the same draws of documents, so the mean deviation is that of the mean in each resample."""
    means = {}
    for key, first in next(iter(runs.values())).items():
        each = {seed: own[key] for seed, own in runs.items()}
        means[key] = first.model_copy(
            update={
                "score": float(np.mean([own.score for own in each.values()])),
                "deviations": np.mean([own.deviations for own in each.values()], 0).tolist(),
                "directions": _means({seed: own.directions for seed, own in each.items()}),
                "seeds": {seed: own.score for seed, own in each.items()},
            }
        )
    return means


def _measured(run: Evaluation) -> list[dict[str, tuple[str, str]]]:
    groups = [*(own.scores for own in run.outputs.values()), run.cxmi, *(own.by_context for own in run.contrastive)]
    return [{key: (own.sample, own.signature) for key, own in group.items()} for group in groups]


def mean_of_seeds(system: str, runs: Mapping[str, Evaluation]) -> Evaluation:
    """What has no mean, such as the texts, is the first run's."""
    first, *others = runs.values()
    if not others:
        return first
    if any((list(own.outputs), _measured(own)) != (list(first.outputs), _measured(first)) for own in others):
        raise UserError(f"the seeds of {system} differ in their test set, conditions or metrics, so they have no mean")
    outputs = {}
    for key, output in first.outputs.items():
        each = {seed: own.outputs[key] for seed, own in runs.items()}
        scores = _means({seed: own.scores for seed, own in each.items()})
        outputs[key] = output.model_copy(update={"scores": scores, "seeds": each})
    contrastive = [
        part.model_copy(update={"by_context": _means({s: own.contrastive[n].by_context for s, own in runs.items()})})
        for n, part in enumerate(first.contrastive)
    ]
    cxmi = _means({seed: own.cxmi for seed, own in runs.items()})
    return first.model_copy(update={"outputs": outputs, "cxmi": cxmi, "contrastive": contrastive})
