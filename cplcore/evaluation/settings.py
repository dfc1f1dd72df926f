"""What scores depend on, and what an evaluation measures."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import field_serializer, field_validator

from cplcore.corpus.settings import Languages
from cplcore.decoding.settings import BeamSettings
from cplcore.metrics import (
    COMET_FAMILY,
    COMET_WITH_CONTEXT,
    DEFAULT_MODELS,
    NotForDirection,
    model_slot,
)
from cplcore.prompts.settings import CONDITIONS, Condition
from cplcore.runtime.errors import UserError, did_you_mean
from cplcore.runtime.settings import Count, Factor, Files, Names, Preset, PresetSettings, flag, option

DEFAULT_METRICS = ("bleu", "chrf")
RERANKINGS = ("prob", "qe", "oracle")
MBR_OPTIONS = ("mbr", "mbr_metric", "mbr_temperature", "mbr_top_p", "mbr_seed")
RANKING_DTYPES = {"cuda": "float16"}  # as in COMET's own command, `comet-score`


class MetricModels(PresetSettings, Languages):
    """Metrics"""

    metric_models: Names = option([], "other models for metrics, as METRIC=MODEL: a hub name or a local checkpoint")
    comet_context: Preset = option("paper", "d-COMET's context: 2 sentences as in the paper, or 5 as released")
    comet_dtype: Literal["float32", "float16", "bfloat16"] | None = option(
        None, "of the COMET models' encoders (default: float16 to rank candidates on a GPU, else float32)"
    )

    @field_validator("metric_models")
    @classmethod
    def _check_models(cls, entries: list[str]) -> list[str]:
        for entry in entries:
            name, _, model = entry.partition("=")
            if name not in DEFAULT_MODELS or not model:
                hint = "" if name in DEFAULT_MODELS else did_you_mean(name, DEFAULT_MODELS)
                raise ValueError(f"expected METRIC=MODEL with one of {', '.join(DEFAULT_MODELS)}{hint}")
        return entries

    def for_ranking(self, device_type: str) -> Self:
        """These settings for scores that only rank candidates, and are not reported."""
        return self.model_copy(update={"comet_dtype": self.comet_dtype or RANKING_DTYPES.get(device_type)})

    def metric_settings(self, name: str, with_defaults: bool = True) -> dict[str, str]:
        """The settings that bear on the metric `name`: all of them, or those alone that the user gave."""
        models = (DEFAULT_MODELS if with_defaults else {}) | dict(entry.split("=", 1) for entry in self.metric_models)
        settings = {}
        if model := models.get(model_slot(name)):
            settings["model"] = os.path.expanduser(model)  # the shell leaves a ~ after = alone
        if name in COMET_WITH_CONTEXT and (with_defaults or "comet_context" in self.model_fields_set):
            settings["context"] = self.comet_context
        # Where float32 is stored, it goes without saying.
        if name in COMET_FAMILY and self.comet_dtype and not (with_defaults and self.comet_dtype == "float32"):
            settings["dtype"] = self.comet_dtype
        return settings


class MetricSettings(MetricModels):
    """Metrics"""

    bleu_tokenizer: str | None = option(None, "one of sacrebleu's, such as flores200 (default: by target language)")
    comet_skip: Count = option(
        0, "leave each document's first N sentences out of d-COMET's mean (the authors: 5)", ge=0
    )
    judge_url: str | None = option(
        None, "the LLM judge's OpenAI-compatible endpoint; its key is read from CPL_JUDGE_KEY"
    )

    def language(self, option: Literal["src_lang", "tgt_lang"], metric: str) -> str:
        if not (spelling := getattr(self, option)):
            raise NotForDirection(f"the metric {metric} needs {flag(option)}")
        return spelling

    def _check(self) -> None:
        # Here, and not on the field, whose error would repeat the address with whatever secret it holds.
        with suppress(ValueError):
            url = urlsplit(self.judge_url or "http://unused")
            if (
                url.scheme in ("http", "https")
                and url.hostname
                and url.port != 0
                and not ("@" in url.netloc or url.query)
            ):
                return
        raise UserError("--judge-url takes http(s)://HOST[:PORT]/PATH alone; a key belongs in CPL_JUDGE_KEY")


class ScoreSettings(MetricSettings):
    """Metrics"""

    all_references: bool = option(False, "BLEU and chrF use every reference that --data holds, not only the first")
    resamples: int = option(1000, "bootstrap resamples behind the intervals and tests", ge=100, le=100_000)


class QualitySettings(MetricModels):
    """Metrics"""

    qe_metric: str = option("cometkiwi", "the reference-free metric behind --rerank qe")


class MbrSettings(BeamSettings, MetricModels):
    """MBR decoding"""

    # Not `seed` and `temperature`: a recipe's [common] would hand those to its finished eval stages.
    mbr: int | None = option(None, "draw N samples, and keep the one that agrees best with the others", ge=2, le=2**10)
    mbr_metric: str | Callable[..., Any] = option("chrf", "what measures that: a metric, or MODULE:FUNCTION")
    mbr_temperature: Factor = option(0.7, "of those samples", ge=1e-30)
    mbr_top_p: float | None = option(None, "draw from the likeliest tokens that hold this probability", gt=0, le=1)
    mbr_seed: Count = option(0, "seeds those samples", ge=0)

    @field_serializer("mbr_metric")
    def _by_name(self, metric: Any) -> str:
        return getattr(metric, "__name__", str(metric))

    def _check(self) -> None:
        if self.mbr and self.beams > 1:
            raise UserError("--mbr chooses among samples, and --beams searches; leave out one of them")
        for name in MBR_OPTIONS if not self.mbr else ():
            if getattr(self, name) != MbrSettings.model_fields[name].default:
                raise UserError(f"{flag(name)} goes with --mbr N")


class EvaluateSettings(ScoreSettings, QualitySettings, MbrSettings):
    """A model's use of context"""

    rerank: Names = option([], f"also choose between the two conditions' outputs, by any of: {', '.join(RERANKINGS)}")
    cxmi: bool = option(False, "measure how much context raises the references' probability")
    contrastive: Files = option([], "contrastive sets: the JSON files of DiscEvalMT, ContraPro or Voita et al.")

    def _check(self) -> None:
        for name in self.rerank:
            if name not in RERANKINGS:
                raise UserError(f"--rerank takes {', '.join(RERANKINGS)}, not {name!r}{did_you_mean(name, RERANKINGS)}")
        if (self.rerank or self.cxmi) and self.condition in CONDITIONS:
            raise UserError("--rerank and --cxmi compare the two conditions; leave out --condition")


class TranslateSettings(MbrSettings, QualitySettings):
    """Conditions"""

    condition: Condition | None = option(None, "translate sentences alone, or in context (default: ctx, in documents)")
    rerank: Literal["prob", "qe"] | None = option(
        None, "translate under both conditions, and keep the likelier output or the one that --qe-metric prefers"
    )
    split_sentences: bool = option(False, "take ordinary prose: translate by sentences, and give the paragraphs back")

    def _check(self) -> None:
        if self.rerank and self.condition:
            raise UserError("--rerank chooses between the two conditions; leave out --condition")
