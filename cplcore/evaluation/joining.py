"""One system's evaluations in several directions, each of them made on its own, as one."""

from collections import Counter
from collections.abc import Mapping, Sequence

from cplcore.evaluation.results import Estimate, Evaluation, Output
from cplcore.evaluation.significance import mean_estimate
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import digest


def joined_evaluation(parts: Mapping[str, Evaluation]) -> Evaluation:
    """`parts` are by direction. Their test sets count as independent, unless they have the very same sources."""
    evaluations = list(parts.values())
    # Alone, en-pt_BR and en-pt_PT both call themselves en-pt.
    names = [[name] if len(own.directions) == 1 else own.directions for name, own in parts.items()]
    directions = [name for own in names for name in own]
    if twice := [name for name, count in Counter(directions).items() if count > 1]:
        raise UserError(f"{twice[0]} was scored in two runs, so the report cannot take a mean")
    texts = [digest([own.sources, own.resampling]) for own in evaluations]

    def means(estimates: Sequence[Mapping[str, Estimate]]) -> dict[str, Estimate]:
        found = {}
        for key in estimates[0]:
            by_direction: dict[str, Estimate] = {}
            groups: dict[str, list[Estimate]] = {}
            for own, own_names, text in zip(estimates, names, texts, strict=True):
                by_direction |= own[key].directions or {own_names[0]: own[key]}
                groups.setdefault(text, []).extend([own[key]] * len(own_names))
            found[key] = mean_estimate(by_direction, list(groups.values()))
        return found

    outputs = {}
    for key in dict.fromkeys(key for own in evaluations for key in own.outputs):
        if len(each := [own.outputs[key] for own in evaluations if key in own.outputs]) < len(evaluations):
            log.warning("the report leaves out the %s outputs, which not every direction has", key)
            continue
        outputs[key] = Output(
            texts=[text for own in each for text in own.texts],
            counts={kind: sum(own.counts.get(kind, 0) for own in each) for kind in each[0].counts},
            scores=means([own.scores for own in each]),
            segment_merits=[merit for own in each for merit in own.segment_merits],
            cut_off=[is_cut for own in each for is_cut in own.cut_off] if all(own.cut_off for own in each) else [],
            system=each[0].system,
            condition=each[0].condition,
        )
    columns = {
        field: [item for own in evaluations for item in getattr(own, field)]
        for field in ("docs", "sources", "references")
    }
    return evaluations[0].model_copy(
        update=columns
        | {
            "resampling": "; ".join(dict.fromkeys(own.resampling for own in evaluations)) + " in each direction",
            "directions": directions,
            "segment_directions": [
                own_names[0] if len(own_names) == 1 else name
                for own, own_names in zip(evaluations, names, strict=True)
                for name in own.segment_directions
            ],
            "outputs": outputs,
            "cxmi": means([own.cxmi for own in evaluations]),
            "contrastive": [
                accuracy.model_copy(update={"test_set": f"{name}/{accuracy.test_set}"})
                for name, own in parts.items()
                for accuracy in own.contrastive
            ],
        }
    )
