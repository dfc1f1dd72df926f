"""Evaluating a model: its translations under each condition, and its use of context."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from cplcore.corpus.corpus import Corpus, Data
from cplcore.decoding.generator import Translation
from cplcore.evaluation.context_use import contrastive_accuracy, cxmi_statistics, read_contrastive
from cplcore.evaluation.hypotheses import system_names
from cplcore.evaluation.report import Report, write_report
from cplcore.evaluation.reranking import (
    generator_for,
    keep_better,
    load_qe_metric,
    rerank_by_probability,
    rerank_by_quality,
    usable_conditions,
)
from cplcore.evaluation.results import Evaluation, Output
from cplcore.evaluation.scoring import Scorecard
from cplcore.evaluation.significance import ratio
from cplcore.metrics.loading import MetricChoice
from cplcore.model.likelihood import answer_logprobs
from cplcore.model.model import Model
from cplcore.runtime.errors import UserError
from cplcore.runtime.run_folder import EVAL_FILES, RunFolder
from cplcore.settings import EvaluateSettings


def evaluate_model(
    model: Model, corpus: Data | None, metrics: Sequence[MetricChoice], settings: EvaluateSettings, folder: RunFolder
) -> Report:
    """Translate under both conditions and score. The corpus may be None where there are contrastive sets."""
    given_settings, settings = settings, settings.with_defaults(model.prompting.languages_and_termbase)
    contrastive_sets = {
        name.removesuffix(".json"): read_contrastive(path, settings.direction)
        for name, path in zip(system_names(settings.contrastive), settings.contrastive, strict=True)
    }
    job = None
    if corpus is not None:
        job = _CorpusEvaluation(model, model.read_corpus(corpus, given_settings), metrics, settings)
    elif not contrastive_sets or settings.rerank or settings.cxmi or settings.mbr or settings.beams > 1:
        raise UserError("a corpus is required")
    folder.claim([*EVAL_FILES, *(job.files if job else ())])
    folder.record |= model.check_kernels().record()

    evaluation = job.card.evaluation if job else Evaluation()
    logprobs = partial(answer_logprobs, model, folder.journal)
    for name, items in contrastive_sets.items():
        evaluation.contrastive += contrastive_accuracy(name, items, settings, model.prompter, logprobs)
    if job:
        job.run(folder)
    label = "/".join(Path(model.adapter.name if model.adapter else model.checkpoint.name).parts[-2:])
    return write_report(evaluation, label, folder, settings.model_dump(mode="json") | model.recorded_settings)


class _CorpusEvaluation:
    """Translates a corpus, reranks and scores. Making one checks every input, and loads no weights."""

    def __init__(
        self, model: Model, corpus: Corpus, metrics: Sequence[MetricChoice], settings: EvaluateSettings
    ) -> None:
        self.model, self.settings, self.generator = model, settings, generator_for(model, settings, corpus)
        self.card = Scorecard(corpus, metrics, settings, model.ranks, settings.cxmi)
        self.conditions = usable_conditions(model, corpus, settings)
        if settings.cxmi and corpus[0].document is corpus[-1].document:
            raise UserError(f"--cxmi needs two documents or more, for its control; {corpus.name} has fewer")
        self.qe_metric = load_qe_metric(settings, model.ranks, corpus) if "qe" in settings.rerank else None
        self.files = [f"{name}.txt" for name in (*self.conditions, *settings.rerank)]

    def run(self, folder: RunFolder) -> None:
        model, card, journal = self.model, self.card, folder.journal
        sentences = card.sentences
        # A row that is only context needs no translation, unless its neighbour's prompt or score reads that.
        reads_neighbours = any(metric.needs_documents or metric.rates_documents for metric in card.metrics.values())
        if not (model.prompting.target_before or reads_neighbours):
            sources = card.evaluation.sources_to_translate()
            sentences = [replace(sentence, src=src) for sentence, src in zip(sentences, sources, strict=True)]
        outputs = self.generator.translate(sentences, self.conditions, journal)
        for condition, translations in outputs.items():
            self._add(condition, translations)
        folder.record |= self.generator.record()
        self._write(self.conditions, folder)  # now, so that they outlive a metric that fails

        if self.settings.cxmi:
            statistics = cxmi_statistics(card.sentences, model.prompter, partial(answer_logprobs, model, journal))
            card.evaluation.cxmi = {key: card.resampling.estimate(rows, ratio) for key, rows in statistics.items()}

        def add_reranked(name: str, kept: Sequence[Translation]) -> None:
            changed = sum(output.text != sent.text for output, sent in zip(kept, outputs["sent"], strict=True))
            self._add(name, kept).counts["taken from ctx"] = changed

        if "prob" in self.settings.rerank:
            add_reranked("prob", rerank_by_probability(model, card.sentences, outputs, journal))
        if self.qe_metric:
            add_reranked("qe", rerank_by_quality(self.qe_metric, card.sentences, outputs, journal))
        if "oracle" in self.settings.rerank:
            card.score(card.evaluation.lead_metric, journal)
            scored = card.evaluation.outputs
            add_reranked("oracle", keep_better(outputs, scored["sent"].segment_merits, scored["ctx"].segment_merits))
        self._write(self.settings.rerank, folder)
        card.score_all(journal)

    def _add(self, name: str, translations: Sequence[Translation]) -> Output:
        return self.card.add(name, [t.text for t in translations], [t.cut_off for t in translations])

    def _write(self, names: Iterable[str], folder: RunFolder) -> None:
        folder.write((f"{name}.txt", self.card.evaluation.outputs[name].texts) for name in names)
