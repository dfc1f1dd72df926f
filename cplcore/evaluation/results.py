"""details.json: all that `cpl eval` measured, from which a report can be made without a model.

Stored evaluations are combined in three ways: as the directions of one system, as its seeds, or as rival systems.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from cplcore import legacy
from cplcore.corpus.directions import direction_names
from cplcore.evaluation.significance import Estimate, mean_of_directions
from cplcore.runtime.errors import UserError, first_problem, log
from cplcore.runtime.files import digest
from cplcore.settings import Direction

DETAILS_FILE = "details.json"


class Output(BaseModel):
    """One translation of the whole corpus."""

    model_config = Estimate.model_config

    texts: list[str]
    counts: dict[str, int]
    scores: dict[str, Estimate] = {}
    segment_merits: list[float] = []  # the lead metric's scores, negated where lower is better; NaN where not scored
    cut_off: list[bool] = []  # for each segment; empty for a file, and in release 1
    passes: dict[str, list[bool | None]] = {}  # by each metric that only passes or fails a segment
    # These two are set for --hyp, where a model's folder gives one system with several conditions.
    system: str = ""
    condition: str = ""
    seeds: dict[str, "Output"] = Field(default={}, exclude=True)  # if `scores` are means over a recipe's seeds


class Accuracy(BaseModel):
    """The accuracy on one part of a contrastive set."""

    test_set: str
    part: str
    items: int
    by_context: dict[str, Estimate]


class Evaluation(BaseModel):
    model_config = Estimate.model_config

    of_files: bool = False  # True if the outputs came from --hyp, False if they are one model's conditions
    baseline: str = ""  # for --hyp: the system that the others are tested against, if not the first
    resampling: str = ""  # in words
    lead_metric: str = ""  # the one that compares single segments
    lower_is_better: list[str] = []
    directions: list[str] = []  # those that are scored
    segment_directions: list[str] = []
    docs: list[str | None] = []
    sources: list[str] = []
    references: list[str | None] = []
    context_only: list[bool] = []  # for each segment
    outputs: dict[str, Output] = {}
    cxmi: dict[str, Estimate] = {}
    contrastive: list[Accuracy] = []

    def sources_to_translate(self) -> list[str]:
        """Return the sources, with a blank in place of each that is only context."""
        return ["" if is_context else src for src, is_context in zip_longest(self.sources, self.context_only)]

    def in_direction(self, name: str) -> "Evaluation":
        """Return this evaluation with one direction's scores in place of the means."""
        if self.directions == [name]:
            return self

        def narrowed(means: Mapping[str, Estimate]) -> dict[str, Estimate]:
            return {key: mean.directions[name] for key, mean in means.items()}

        outputs = {key: out.model_copy(update={"scores": narrowed(out.scores)}) for key, out in self.outputs.items()}
        return self.model_copy(update={"directions": [name], "outputs": outputs, "cxmi": narrowed(self.cxmi)})

    @classmethod
    def read(cls, folder: Path) -> "Evaluation":
        try:
            stored = cls.model_validate_json((folder / DETAILS_FILE).read_bytes())
        except ValidationError as error:
            raise UserError(f"{folder / DETAILS_FILE}: {first_problem(error)}") from None
        if stored.outputs and not stored.directions:
            stored.directions = [*direction_names([Direction(*legacy.evaluation_languages(folder))]).values()]
            stored.segment_directions = stored.directions * len(stored.sources)
        stored.context_only = stored.context_only or [False] * len(stored.sources)
        return stored


# ---- One system's directions ----


def joined_evaluation(by_direction: Mapping[str, Evaluation]) -> Evaluation:
    """Join separate evaluations of directions. Their test sets count as independent, unless their sources are equal."""
    parts = []
    for name, part in by_direction.items():
        if len(part.directions) == 1:  # alone, en-pt_BR and en-pt_PT both call themselves en-pt
            segment_directions = [name] * len(part.segment_directions)
            part = part.model_copy(update={"directions": [name], "segment_directions": segment_directions})
        parts.append(part)
    directions = [name for part in parts for name in part.directions]
    if repeated := [name for name, count in Counter(directions).items() if count > 1]:
        raise UserError(f"{repeated[0]} was scored in two runs, so the report cannot take a mean")
    source_hashes = [digest([part.sources, part.resampling]) for part in parts]

    def means(scores_by_part: Sequence[Mapping[str, Estimate]]) -> dict[str, Estimate]:
        result = {}
        for key in scores_by_part[0]:
            estimates: dict[str, Estimate] = {}
            groups = defaultdict[str, list[Estimate]](list)
            for part, scores, source_hash in zip(parts, scores_by_part, source_hashes, strict=True):
                estimates |= scores[key].directions or {part.directions[0]: scores[key]}
                groups[source_hash] += [scores[key]] * len(part.directions)
            result[key] = mean_of_directions(estimates, list(groups.values()))
        return result

    outputs = {}
    for key in dict.fromkeys(key for part in parts for key in part.outputs):
        pieces = [part.outputs[key] for part in parts if key in part.outputs]
        if len(pieces) < len(parts):
            log.warning("the report leaves out the %s outputs, which not every direction has", key)
            continue
        outputs[key] = Output(
            texts=[text for piece in pieces for text in piece.texts],
            counts={name: sum(piece.counts.get(name, 0) for piece in pieces) for name in pieces[0].counts},
            scores=means([piece.scores for piece in pieces]),
            segment_merits=[merit for piece in pieces for merit in piece.segment_merits],
            cut_off=[cut for piece in pieces for cut in piece.cut_off] if all(p.cut_off for p in pieces) else [],
            system=pieces[0].system,
            condition=pieces[0].condition,
        )
    joined = {
        "resampling": "; ".join(dict.fromkeys(part.resampling for part in parts)) + " in each direction",
        "outputs": outputs,
        "cxmi": means([part.cxmi for part in parts]),
        "contrastive": [
            accuracy.model_copy(update={"test_set": f"{name}/{accuracy.test_set}"})
            for name, part in by_direction.items()
            for accuracy in part.contrastive
        ],
    }
    for field in ("directions", "segment_directions", "docs", "sources", "references", "context_only"):
        joined[field] = [value for part in parts for value in getattr(part, field)]
    return parts[0].model_copy(update=joined)


# ---- One system's seeds ----


def mean_of_seeds(system: str, runs: Mapping[str, Evaluation]) -> Evaluation:
    """Average the runs' scores. What has no mean, such as the texts, is taken from the first run."""
    first, *others = runs.values()
    if not others:
        return first
    if any(_what_was_measured(run) != _what_was_measured(first) for run in others):
        raise UserError(f"the seeds of {system} differ in their test set, conditions or metrics, so they have no mean")
    outputs = {}
    for key, output in first.outputs.items():
        seeds = {seed: run.outputs[key] for seed, run in runs.items()}
        scores = _seed_means({seed: seeds[seed].scores for seed in seeds})
        outputs[key] = output.model_copy(update={"scores": scores, "seeds": seeds})
    contrastive = []
    for index, accuracy in enumerate(first.contrastive):
        by_context = _seed_means({seed: run.contrastive[index].by_context for seed, run in runs.items()})
        contrastive.append(accuracy.model_copy(update={"by_context": by_context}))
    cxmi = _seed_means({seed: run.cxmi for seed, run in runs.items()})
    return first.model_copy(update={"outputs": outputs, "cxmi": cxmi, "contrastive": contrastive})


def _what_was_measured(run: Evaluation) -> object:
    groups = [*(out.scores for out in run.outputs.values()), run.cxmi, *(part.by_context for part in run.contrastive)]
    return list(run.outputs), [{key: (e.sample, e.signature) for key, e in group.items()} for group in groups]


def _seed_means(by_seed: Mapping[str, Mapping[str, Estimate]]) -> dict[str, Estimate]:
    """All runs were resampled with the same draws, so the mean of their deviations is the deviation of their mean."""
    means = {}
    for key, first in next(iter(by_seed.values())).items():
        estimates = {seed: scores[key] for seed, scores in by_seed.items()}
        means[key] = first.model_copy(
            update={
                "score": float(np.mean([estimate.score for estimate in estimates.values()])),
                "deviations": np.mean([estimate.deviations for estimate in estimates.values()], 0).tolist(),
                "directions": _seed_means({seed: estimate.directions for seed, estimate in estimates.items()}),
                "seeds": {seed: estimate.score for seed, estimate in estimates.items()},
            }
        )
    return means


# ---- Rival systems: the folders given to --hyp ----


def read_system_folder(name: str, folder: Path, out: Path | None) -> Evaluation:
    """Read an evaluation as the system `name`, with its outputs renamed to "name (output)"."""
    if out and out.exists() and out.samefile(folder):
        raise UserError(f"this would overwrite the evaluation in {folder}, which is compared; choose another --out")
    if not (folder / DETAILS_FILE).is_file():
        inside = min(folder.glob(f"*/{DETAILS_FILE}"), default=None)
        hint = f"; {inside.parent} is one" if inside else ""
        raise UserError(f"{folder} has no {DETAILS_FILE}, so it is no finished output of `cpl eval`{hint}")
    evaluation = Evaluation.read(folder)
    if not evaluation.outputs:
        raise UserError(f"{folder} holds no translations, only contrastive sets")
    for key, output in evaluation.outputs.items():
        if evaluation.of_files:
            output.system = f"{name} ({output.system or key})"
        else:  # a model stays one system, so that each condition is tested against the baseline's same condition
            output.system, output.condition = name, key
    evaluation.outputs = {f"{name} ({key})": output for key, output in evaluation.outputs.items()}
    return evaluation


def merge_system_folders(folders: Mapping[str, Path], out: Path | None) -> Evaluation:
    """Return one evaluation of all the folders' outputs, with their stored scores."""
    evaluations = {name: read_system_folder(name, folder, out) for name, folder in folders.items()}
    (first_name, first), *others = evaluations.items()
    for name, evaluation in others:
        for aspect, value in _setup(evaluation).items():
            if value != _setup(first)[aspect]:
                raise UserError(
                    f"{folders[first_name]} and {folders[name]} were evaluated with different {aspect}; "
                    "if they translate the same text, give it as --data to score both again"
                )
    outputs = {key: output for evaluation in evaluations.values() for key, output in evaluation.outputs.items()}
    return first.model_copy(update={"outputs": outputs, "cxmi": {}, "contrastive": []})


def _setup(evaluation: Evaluation) -> dict[str, object]:
    """Return what must be equal for stored scores to be comparable, under the words that an error uses for it."""
    scores = next(iter(evaluation.outputs.values())).scores
    return {
        "test sets": (evaluation.sources, evaluation.references, evaluation.segment_directions),
        "metrics": (set(scores), evaluation.lead_metric),
        "settings of the metrics": {metric: estimate.signature for metric, estimate in scores.items()},
        "documents, references or --resamples": {estimate.sample for estimate in scores.values()},
    }
