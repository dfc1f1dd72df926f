"""Scoring any systems' translations. With BLEU and chrF alone, this imports no PyTorch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cplcore.corpus.corpus import Data
from cplcore.corpus.reading import as_corpus
from cplcore.evaluation.hypotheses import aligned_outputs
from cplcore.evaluation.metrics.loading import MetricChoice
from cplcore.evaluation.report.report import Report
from cplcore.evaluation.results import Evaluation
from cplcore.evaluation.scorecard import Scorecard
from cplcore.evaluation.settings import DEFAULT_METRICS, ScoreSettings
from cplcore.runtime.out_folder import Out, OutFolder
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.run_record import EVAL_FILES
from cplcore.runtime.settings import StrPath

_Translations = StrPath | Iterable[str]


def metric_choices(metrics: MetricChoice | Sequence[MetricChoice]) -> Sequence[MetricChoice]:
    return metrics.split(",") if isinstance(metrics, str) else [metrics] if callable(metrics) else metrics


def finish_report(evaluation: Evaluation, label: str, folder: OutFolder, settings: dict[str, Any]) -> Report:
    report = Report({label: evaluation}, baselines=[label] * evaluation.of_files, own_folder=True)
    folder.on_main(evaluation.write)
    folder.on_main(report.write)
    folder.record(settings)
    return report


def score(
    translations: _Translations | Mapping[str, _Translations],
    corpus: Data,
    *,
    metrics: MetricChoice | Sequence[MetricChoice] = DEFAULT_METRICS,
    ranks: Ranks | None = None,
    out: Out = None,
    **options: Any,
) -> Report:
    """Score a list of translations or a file of them, or several by name, of which the first is the baseline.

    A metric is a name, or a function from sources, outputs and references to a score for each output.
    """
    settings = ScoreSettings.checked(options)
    with OutFolder.of(out, "eval", ranks or Ranks()) as folder:
        test_set = as_corpus(corpus, settings.languages)
        settings = settings.with_defaults(test_set.files.languages)
        card = Scorecard(test_set, metric_choices(metrics), settings, folder.ranks)
        card.evaluation.of_files = True
        systems = translations if isinstance(translations, Mapping) and translations else {"output": translations}
        for name, texts in systems.items():
            card.add(name, aligned_outputs(name, texts, test_set))
        folder.claim(EVAL_FILES)
        card.score_all(folder.journal)
        return finish_report(card.evaluation, "", folder, settings.model_dump(mode="json"))
