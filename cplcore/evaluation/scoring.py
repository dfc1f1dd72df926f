"""Scoring any systems' translations. With BLEU and chrF alone, this imports no PyTorch."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cplcore.corpus.corpus import Corpus, Data
from cplcore.corpus.reading import as_corpus
from cplcore.evaluation.hypotheses import aligned_outputs
from cplcore.metrics.loading import MetricChoice
from cplcore.evaluation.report.report import Report
from cplcore.evaluation.results import Evaluation
from cplcore.evaluation.scorecard import Scorecard
from cplcore.evaluation.settings import DEFAULT_METRICS, ScoreSettings
from cplcore.evaluation.stored import is_folder, outputs_as, read_evaluation, require_same_sentences, stored_scores
from cplcore.runtime.errors import UserError
from cplcore.runtime.out_folder import Out, OutFolder
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.run_record import EVAL_FILES
from cplcore.runtime.settings import StrPath, flag

_Translations = StrPath | Iterable[str]


def metric_choices(metrics: MetricChoice | Sequence[MetricChoice]) -> Sequence[MetricChoice]:
    return metrics.split(",") if isinstance(metrics, str) else [metrics] if callable(metrics) else metrics


def finish_report(evaluation: Evaluation, label: str, folder: OutFolder, settings: dict[str, Any]) -> Report:
    report = Report({label: evaluation}, baselines=[label] * evaluation.of_files, own_folder=True)
    folder.on_main(evaluation.write)
    folder.on_main(report.write)
    folder.record(settings)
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


def score(
    translations: _Translations | Mapping[str, _Translations],
    corpus: Data | None,
    *,
    metrics: MetricChoice | Sequence[MetricChoice] = DEFAULT_METRICS,
    baseline: str | None = None,
    ranks: Ranks | None = None,
    out: Out = None,
    **options: Any,
) -> Report:
    """Score a list of translations, a file of them or an evaluation's folder, or several by name.

    `baseline` names the one that the others are compared with, by default the first. Folders alone need no corpus:
    with None, their own scores are compared.
    A metric is a name, or a function from sources, outputs and references to a score for each output.
    """
    settings = ScoreSettings.checked(options)
    systems: Any = translations if isinstance(translations, Mapping) and translations else {"output": translations}
    with OutFolder.of(out, "eval", ranks or Ranks()) as folder:
        card = None
        if corpus is not None:
            test_set = as_corpus(corpus, settings.languages)
            settings = settings.with_defaults(test_set.files.languages)
            card = Scorecard(test_set, metric_choices(metrics), settings, folder.ranks)
            for name, given in systems.items():
                _add(card, name, given, test_set, folder.path)
        elif not all(map(is_folder, systems.values())):
            raise UserError("a corpus is required, unless every system is a folder that an evaluation wrote")
        elif options or metrics is not DEFAULT_METRICS:
            given = flag(next(iter(options), "metrics"))
            raise UserError(f"the folders' own scores are compared; to score again with {given}, give --data too")
        evaluation = card.evaluation if card else stored_scores({n: Path(f) for n, f in systems.items()}, folder.path)
        evaluation.of_files, evaluation.baseline = True, _baseline_among(evaluation, baseline, systems)
        folder.claim(EVAL_FILES)
        if card:
            card.score_all(folder.journal)
        return finish_report(evaluation, "", folder, settings.model_dump(mode="json"))
