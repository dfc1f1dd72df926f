"""Folders that `cpl eval` wrote, as systems to compare without decoding again."""

import os
from collections.abc import Mapping
from pathlib import Path

from cplcore.corpus.corpus import Corpus
from cplcore.corpus.formats.rows import may_be
from cplcore.evaluation.results import DETAILS_FILE, Evaluation, Output
from cplcore.runtime.errors import UserError


def is_folder(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and os.path.isdir(given)


def read_evaluation(folder: Path, out: Path | None) -> Evaluation:
    if out and out.exists() and out.samefile(folder):
        raise UserError(f"this would overwrite the evaluation in {folder}, which is compared; choose another --out")
    if not (folder / DETAILS_FILE).is_file():
        inside = min(folder.glob(f"*/{DETAILS_FILE}"), default=None)
        hint = f"; {inside.parent} is one" if inside else ""
        raise UserError(f"{folder} has no {DETAILS_FILE}, so it is no finished output of `cpl eval`{hint}")
    if not (evaluation := Evaluation.read(folder)).outputs:
        raise UserError(f"{folder} holds no translations, only contrastive sets")
    return evaluation


def outputs_as(name: str, evaluation: Evaluation) -> dict[str, Output]:
    """A model's outputs stay one system's, so that each is set against the baseline's of the same condition."""
    outputs = {}
    for key, output in evaluation.outputs.items():
        system, condition = (
            (f"{name} ({output.system or key})", output.condition) if evaluation.of_files else (name, key)
        )
        outputs[f"{name} ({key})"] = output.model_copy(update={"system": system, "condition": condition})
    return outputs


def require_same_sentences(folder: Path, evaluation: Evaluation, corpus: Corpus) -> None:
    if (count := len(evaluation.sources)) != len(corpus):
        raise UserError(f"{folder} has {count} segments, but {corpus.name} has {len(corpus)}")
    for number, (source, sentence) in enumerate(zip(evaluation.sources, corpus, strict=True), 1):
        if source and sentence.src and source.split() != sentence.src.split():
            raise UserError(f"{folder}: segment {number} has the source {source[:40]!r}, unlike {corpus.name}")
    for number, (stored, sentence) in enumerate(zip(evaluation.segment_directions, corpus, strict=False), 1):
        if not may_be(target := stored.partition("-")[2], sentence.tgt_lang):
            raise UserError(f"{folder}: segment {number} is a translation into {target}, unlike that of {corpus.name}")


def _measured(evaluation: Evaluation) -> dict[str, object]:
    scores = next(iter(evaluation.outputs.values())).scores
    return {
        "test sets": (evaluation.sources, evaluation.references, evaluation.segment_directions),
        "metrics": (set(scores), evaluation.lead_metric),
        "settings of the metrics": {metric: own.signature for metric, own in scores.items()},
        "documents, references or --resamples": {own.sample for own in scores.values()},
    }


def stored_scores(folders: Mapping[str, Path], out: Path | None) -> Evaluation:
    """One evaluation of all the folders' outputs, with the scores that they hold."""
    evaluations = {name: read_evaluation(folder, out) for name, folder in folders.items()}
    (first_name, first), *others = evaluations.items()
    for name, own in others:
        for what, value in _measured(own).items():
            if value != _measured(first)[what]:
                raise UserError(
                    f"{folders[first_name]} and {folders[name]} were evaluated with different {what}; "
                    "if they translate the same text, give it as --data to score both again"
                )
    outputs = {key: output for name, own in evaluations.items() for key, output in outputs_as(name, own).items()}
    return first.model_copy(update={"of_files": True, "outputs": outputs, "cxmi": {}, "contrastive": []})
