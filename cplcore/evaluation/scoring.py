"""Scoring any systems' translations. With BLEU and chrF alone, this imports no PyTorch."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from cplcore.corpus.corpus import Corpus, Data
from cplcore.corpus.reading import as_corpus
from cplcore.evaluation.hypotheses import aligned_outputs
from cplcore.evaluation.report.report import Report
from cplcore.evaluation.results import Evaluation
from cplcore.evaluation.scorecard import Scorecard
from cplcore.evaluation.stored import is_folder, outputs_as, read_evaluation, require_same_sentences, stored_scores
from cplcore.metrics.loading import MetricChoice
from cplcore.runtime.errors import UserError, flag
from cplcore.runtime.run_folder import EVAL_FILES, RunFolder
from cplcore.settings import DEFAULT_METRICS, ScoreSettings


def finish_report(evaluation: Evaluation, label: str, folder: RunFolder, settings: dict[str, Any]) -> Report:
    report = Report({label: evaluation}, baselines=[label] * evaluation.of_files, own_folder=True)
    folder.write(evaluation.files())
    folder.write(report.files())
    folder.save_record(settings)
    return report


def _add(card: Scorecard, name: str, given: Any, test_set: Corpus, out: Path | None) -> None:
    if not is_folder(given):
        card.add(name, aligned_outputs(name, given, test_set)).system = name
        return
    evaluation = read_evaluation(Path(given), out)
    require_same_sentences(Path(given), evaluation, test_set)
    for key, stored in outputs_as(name, evaluation).items():
        output = card.add(key, stored.texts, stored.cut_off)
        output.system, output.condition = stored.system, stored.condition
        output.counts |= {kind: n for kind, n in stored.counts.items() if kind in ("cut off", "taken from ctx")}


def _baseline_among(evaluation: Evaluation, name: str | None, given: Collection[str]) -> str:
    """A folder of several files' scores stands for the first of them."""
    if name is None:
        return ""
    if name not in given:
        raise UserError(f"--baseline {name} is none of the systems, which are {', '.join(given)}")
    systems = [output.system for output in evaluation.outputs.values()]
    return name if name in systems else next(own for own in systems if own.startswith(f"{name} ("))


def score_systems(
    systems: Mapping[str, Any],
    corpus: Data | None,
    metrics: Sequence[MetricChoice] | None,
    baseline: str | None,
    settings: ScoreSettings,
    folder: RunFolder,
) -> Report:
    """Score each system's texts, file or evaluation folder. Without a corpus, folders' stored scores are compared."""
    card = None
    if corpus is not None:
        test_set = as_corpus(corpus, settings.languages)
        settings = settings.with_defaults(test_set.files.languages)
        card = Scorecard(test_set, DEFAULT_METRICS if metrics is None else metrics, settings, folder.ranks)
        for name, given in systems.items():
            _add(card, name, given, test_set, folder.path)
    elif not all(map(is_folder, systems.values())):
        raise UserError("a corpus is required, unless every system is a folder that an evaluation wrote")
    elif settings.model_fields_set or metrics is not None:
        given = flag(next(iter(settings.given(ScoreSettings)), "metrics"))
        raise UserError(f"the folders' own scores are compared; to score again with {given}, give --data too")
    evaluation = card.evaluation if card else stored_scores({n: Path(f) for n, f in systems.items()}, folder.path)
    evaluation.of_files, evaluation.baseline = True, _baseline_among(evaluation, baseline, systems)
    folder.claim(EVAL_FILES)
    if card:
        card.score_all(folder.journal)
    return finish_report(evaluation, "", folder, settings.model_dump(mode="json"))
