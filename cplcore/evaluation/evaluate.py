"""Evaluating a model: its translations under each condition, and its use of context."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from cplcore.corpus.corpus import Corpus, Data
from cplcore.decoding.generator import Translation
from cplcore.evaluation.context_use import contrastive_accuracy, cxmi_statistics
from cplcore.evaluation.contrastive import read_contrastive
from cplcore.evaluation.hypotheses import system_names
from cplcore.evaluation.mbr import generator_for
from cplcore.evaluation.report.report import Report
from cplcore.evaluation.reranking import by_probability, by_quality, chosen, quality_estimator, require_both
from cplcore.evaluation.results import Evaluation, Output
from cplcore.evaluation.scorecard import Scorecard
from cplcore.evaluation.scoring import finish_report
from cplcore.evaluation.significance import ratio
from cplcore.metrics.loading import MetricChoice
from cplcore.model.likelihood import answer_logprobs
from cplcore.model.model import Model
from cplcore.runtime.errors import UserError
from cplcore.runtime.run_folder import EVAL_FILES, RunFolder
from cplcore.settings import EvaluateSettings


class _ModelEvaluation:
    def __init__(
        self, model: Model, corpus: Corpus, metrics: Sequence[MetricChoice], settings: EvaluateSettings
    ) -> None:
        """Checks every input, and loads no weights."""
        self.model, self.settings, self.generator = model, settings, generator_for(model, settings, corpus)
        self.card = Scorecard(corpus, metrics, settings, model.ranks, settings.cxmi)
        self.conditions = model.conditions_for(corpus, settings, needs_both=bool(settings.rerank))
        if settings.rerank:
            require_both(self.conditions, corpus)
        if settings.cxmi and corpus[0].document is corpus[-1].document:
            raise UserError(f"--cxmi needs two documents or more, for its control; {corpus.name} has fewer")
        self.estimator = quality_estimator(settings, model.ranks, corpus) if "qe" in settings.rerank else None
        self.files = [f"{name}.txt" for name in (*self.conditions, *settings.rerank)]

    def _write(self, names: Iterable[str], folder: RunFolder) -> None:
        folder.write((f"{name}.txt", self.card.evaluation.outputs[name].texts) for name in names)

    def run(self, folder: RunFolder) -> None:
        model, card, journal, rerankings = self.model, self.card, folder.journal, self.settings.rerank

        def add(name: str, own: Sequence[Translation]) -> Output:
            return card.add(name, [output.text for output in own], [output.cut_off for output in own])

        outputs = self.generator.translate(card.sentences, self.conditions, journal)
        for condition, translations in outputs.items():
            add(condition, translations)
        folder.record |= self.generator.record()
        self._write(self.conditions, folder)  # now, so that they outlive a metric that fails

        def add_reranking(name: str, choices: Sequence[bool]) -> None:
            output = add(name, chosen(outputs, choices))
            pairs = zip(output.texts, outputs["sent"], strict=True)
            output.counts["taken from ctx"] = sum(text != sent.text for text, sent in pairs)

        if self.settings.cxmi:
            rows = cxmi_statistics(card.sentences, model.prompter, partial(answer_logprobs, model, journal))
            card.evaluation.cxmi = {key: card.resampling.estimate(own, ratio) for key, own in rows.items()}
        if "prob" in rerankings:
            add_reranking("prob", by_probability(model, card.sentences, outputs, journal))
        if self.estimator:
            add_reranking("qe", by_quality(self.estimator, card.sentences, outputs, journal))
        if "oracle" in rerankings:
            card.score(card.evaluation.lead_metric, journal)
            sent, ctx = (card.evaluation.outputs[condition].segment_merits for condition in ("sent", "ctx"))
            add_reranking("oracle", [b > a for a, b in zip(sent, ctx, strict=True)])
        self._write(rerankings, folder)
        card.score_all(journal)


def evaluate_model(
    model: Model, corpus: Data | None, metrics: Sequence[MetricChoice], settings: EvaluateSettings, folder: RunFolder
) -> Report:
    """Translate under both conditions and score. The corpus may be None where there are contrastive sets."""
    given, settings = settings, settings.with_defaults(model.prompting.languages)
    test_sets = {
        name.removesuffix(".json"): read_contrastive(path, *settings.direction)
        for name, path in zip(system_names(settings.contrastive), settings.contrastive, strict=True)
    }
    job = None
    if corpus is not None:
        job = _ModelEvaluation(model, model.read_corpus(corpus, given), metrics, settings)
    elif not test_sets or settings.rerank or settings.cxmi or settings.mbr or settings.beams > 1:
        raise UserError("a corpus is required")
    folder.claim([*EVAL_FILES, *(job.files if job else ())])
    folder.record |= model.check_kernels().record()

    evaluation = job.card.evaluation if job else Evaluation()
    likelihood = partial(answer_logprobs, model, folder.journal)
    for name, items in test_sets.items():
        evaluation.contrastive += contrastive_accuracy(name, items, settings, model.prompter, likelihood)
    if job:
        job.run(folder)
    label = "/".join(Path(model.adapter.name if model.adapter else model.checkpoint.name).parts[-2:])
    return finish_report(evaluation, label, folder, settings.model_dump(mode="json") | model.recorded_settings)
