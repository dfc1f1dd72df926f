"""Validation: the loss on held-out data, and the score of a held-out corpus's greedy translations."""

import math
from pathlib import Path
from statistics import fmean

from cplcore.corpus.corpus import Data
from cplcore.decoding.generator import Generator, make_tasks
from cplcore.evaluation.faults import length_ratio
from cplcore.evaluation.scoring import Scorecard
from cplcore.metrics.loading import MetricChoice, metric_name
from cplcore.model.model import Model
from cplcore.runtime.errors import UserError, flag
from cplcore.runtime.files import digest, file_digest
from cplcore.runtime.journal import Journal
from cplcore.settings import (
    ONLY_TO_TRANSLATE,
    RELEASED,
    RoundSettings,
    ScoreSettings,
    TrainAndTranslateSettings,
)
from cplcore.training.checkpoints import TrainState
from cplcore.training.results import TrainedWeights
from cplcore.training.schedule import Plan
from cplcore.training.trainer import Trainer


class TranslatedValidation:
    """Validates by translating. Making one checks the corpus and the metric, and loads no weights."""

    def __init__(
        self, model: Model, data: Data, metric: MetricChoice, settings: TrainAndTranslateSettings | RoundSettings
    ) -> None:
        self.model, self.name = model, metric_name(metric)
        corpus = model.read_corpus(data, settings)
        self.settings = settings = settings.with_defaults({"termbase": model.prompting.termbase})
        self.card = Scorecard(corpus, [metric], settings.part(ScoreSettings, resamples=100), model.ranks)
        # SFT teaches context, so it validates with context even where the model cannot use it yet.
        self.conditions = (model.prompter if settings.objective == "sft" else model).conditions_for(corpus, settings)
        self.metric = self.card.metrics[self.name]
        if self.metric.left_out:
            direction, why = next(iter(self.metric.left_out.items()))
            raise UserError(f"--valid-metric {self.name} has no score for {direction}: {why}")
        # A sentence that is too long for the model shows now.
        make_tasks(model, settings, [(sentence, "sent", (None,)) for sentence in corpus if sentence.src.strip()])

    @property
    def fingerprint(self) -> str:
        rows = [(row.doc, row.src, row.ref, row.direction, row.fields) for row in self.card.sentences]
        lengths = self.settings.max_new_tokens, self.settings.length_ratio
        options = self.settings.metric_settings(self.name)
        options |= {key: file_digest(Path(path)) for key, path in options.items() if key.endswith("termbase")}
        return digest([rows, self.name, options, lengths])[:16]

    def measure(self) -> dict[str, float]:
        """Return the score, the length ratio and the share cut off: under each condition, and their means."""
        card = self.card
        generator, journal = Generator(self.model, self.settings), Journal(None, self.model.ranks, shown=False)
        by_condition = {}
        for condition, outputs in generator.translate(card.sentences, self.conditions, journal).items():
            texts = card.add(condition, [output.text for output in outputs]).texts
            cut_off = fmean(output.cut_off for output in outputs)
            by_condition[condition] = {"length_ratio": length_ratio(texts, card.sentences), "cut_off": cut_off}
        card.score_all(journal)
        for condition, metrics in by_condition.items():
            metrics[self.name] = card.evaluation.outputs[condition].scores[self.name].score
        names = self.name, "length_ratio", "cut_off"
        results = {name: fmean(metrics[name] for metrics in by_condition.values()) for name in names}
        for condition, metrics in by_condition.items():
            results |= {f"{condition}/{name}": value for name, value in metrics.items()}
        return results

    def as_loss(self, metrics: dict[str, float]) -> float:
        """Return the score with the sign of a loss, so that lower is better."""
        score = metrics[self.name]
        if math.isnan(score):
            return math.inf
        return -score if self.metric.higher_is_better else score


def translated_validation(
    model: Model, data: Data | None, metric: MetricChoice | None, settings: TrainAndTranslateSettings
) -> TranslatedValidation | None:
    """Return a training run's validation by translating, if it has one."""
    if any(language != getattr(model.prompting, side) for side, language in settings.languages.items()):
        raise UserError("the languages are options of the model: give them to `Model`")
    if metric and data is not None:
        return TranslatedValidation(model, data, metric, settings)
    unused = set() if settings.is_online else settings.model_fields_set & ONLY_TO_TRANSLATE
    if "preset" in settings.model_fields_set:
        unused -= RELEASED.keys()
    if unused:
        raise UserError(f"in training, {flag(min(unused))} goes with --valid-corpus or --valid-metric")
    return None


def validate_step(
    trainer: Trainer, plan: Plan, translated: TranslatedValidation | None, weights: TrainedWeights, state: TrainState
) -> dict[str, float]:
    """Validate the current weights, and keep them if they are the best. A translation score outranks the loss."""
    metrics = trainer.validate(plan.validation) if plan.validation else {}
    if translated:
        with weights.model.using_training_network(weights.inference_network()):
            metrics |= translated.measure()
    loss = translated.as_loss(metrics) if translated else metrics["loss"]
    state.validations_since_best += 1
    if state.best_loss is None or loss < state.best_loss:
        state.best_loss, state.best_step, state.validations_since_best = loss, state.step, 0
        weights.keep_as_best()
    return {f"valid/{name}": value for name, value in metrics.items()}
