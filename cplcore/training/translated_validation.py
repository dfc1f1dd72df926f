"""Validating by what a model is for: translating a held-out corpus greedily, and scoring that."""

import math
from statistics import fmean

from cplcore.corpus.corpus import Data
from cplcore.decoding.generator import Generator
from cplcore.decoding.tasks import make_tasks
from cplcore.evaluation.comparison import length_ratio
from cplcore.metrics.loading import MetricChoice, metric_name
from cplcore.evaluation.scorecard import Scorecard
from cplcore.evaluation.settings import ScoreSettings
from cplcore.model.model import Model
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import digest
from cplcore.runtime.journal import Journal
from cplcore.runtime.settings import RELEASED, flag
from cplcore.training.settings import ONLY_TO_TRANSLATE, TrainAndTranslateSettings, TranslatingSettings


class TranslatedValidation:
    def __init__(
        self, model: Model, data: Data, metric: MetricChoice, settings: TranslatingSettings, is_sft: bool = False
    ) -> None:
        """Checks the corpus and the metric, and loads no weights. SFT teaches context, so it validates with it."""
        self.model, self.name, self.settings = model, metric_name(metric), settings
        corpus = model.corpus_of(data, settings.languages)
        self.card = Scorecard(corpus, [metric], settings.part(ScoreSettings, resamples=100), model.ranks)
        self.conditions = (model.prompter if is_sft else model).conditions_for(corpus, settings)
        self.metric = self.card.metrics[self.name]
        for direction, why in self.metric.left_out.items():
            raise UserError(f"--valid-metric {self.name} has no score for {direction}: {why}")
        make_tasks(
            model, settings, [(own, "sent", (None,)) for own in corpus if own.src.strip()]
        )  # one may be too long

    @property
    def fingerprint(self) -> str:
        rows = [(own.doc, own.src, own.ref, own.direction, own.fields) for own in self.card.sentences]
        lengths = self.settings.max_new_tokens, self.settings.length_ratio
        return digest([rows, self.name, self.settings.metric_settings(self.name), lengths])[:16]

    def figures(self) -> dict[str, float]:
        """Under each condition, and their mean."""
        card, ranks = self.card, self.model.ranks
        generator, journal = Generator(self.model, self.settings), Journal(None, ranks, shown=False)
        by_condition = {}
        for condition, outputs in generator.translate(card.sentences, self.conditions, journal).items():
            texts = card.add(condition, [output.text for output in outputs]).texts
            cut_off = fmean(output.cut_off for output in outputs)
            by_condition[condition] = {"length_ratio": length_ratio(texts, card.sentences), "cut_off": cut_off}
        card.score_all(journal)
        for condition, own in by_condition.items():
            own[self.name] = card.evaluation.outputs[condition].scores[self.name].score
        figures = {
            name: fmean(own[name] for own in by_condition.values()) for name in (self.name, "length_ratio", "cut_off")
        }
        return figures | {f"{key}/{name}": value for key, own in by_condition.items() for name, value in own.items()}

    def cost(self, figures: dict[str, float]) -> float:
        """Lower is better, as with a loss."""
        score = figures[self.name]
        return math.inf if math.isnan(score) else -score if self.metric.higher_is_better else score


def translated_validation(
    model: Model, data: Data | None, metric: MetricChoice | None, asked: TrainAndTranslateSettings
) -> TranslatedValidation | None:
    """A training run's, if it has one."""
    if any(language != getattr(model.prompting, side) for side, language in asked.languages.items()):
        raise UserError("the languages are options of the model: give them to `Model`")
    if metric and data is not None:
        return TranslatedValidation(model, data, metric, asked.part(TranslatingSettings), asked.objective == "sft")
    by_preset = RELEASED.keys() if "preset" in asked.model_fields_set else set()
    for name in sorted(asked.model_fields_set & ONLY_TO_TRANSLATE - by_preset):
        raise UserError(f"in training, {flag(name)} goes with --valid-corpus or --valid-metric")
    return None
