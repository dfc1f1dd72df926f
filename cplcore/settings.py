"""Every setting. Each field is a keyword in Python, a flag, and a key in recipes.

A class's docstring is the heading of its fields in `--help`. Values are validated once, by `Settings.checked`, where
they enter: in `api.py` or `cli/parsing.py`. The code below those takes the parts that it needs with `Settings.part`.
"""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from cplcore.method import CONDITIONS, LOSSES, Condition, PairFilters
from cplcore.metrics import (
    COMET_FAMILY,
    COMET_WITH_CONTEXT,
    DEFAULT_MODELS,
    UnsupportedDirection,
    metric_model_key,
    weighted_parts,
)
from cplcore.prompts.prompt_file import Wording, read_prompt_file
from cplcore.runtime.errors import UserError, did_you_mean, flag

_Part = TypeVar("_Part", bound="Settings")
Preset = Literal["paper", "released"]
File = Annotated[Path, BeforeValidator(lambda value: Path(value) if isinstance(value, str) else value)]


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def _split_at_commas(value: Any) -> Any:
    return [part for item in _as_list(value) for part in (item.split(",") if isinstance(item, str) else [item])]


Files = Annotated[list[File], BeforeValidator(_as_list)]
Texts = Annotated[list[str], BeforeValidator(_as_list)]
# Numbers with no natural upper bound. Counts must fit NumPy's integers, and products of factors float32.
Count = Annotated[int, Field(lt=2**63)]
Factor = Annotated[float, Field(le=1e12)]
Numbers = Annotated[list[Annotated[Factor, Field(ge=1e-12)]], BeforeValidator(_split_at_commas)]
Names = Annotated[list[str], BeforeValidator(_split_at_commas)]

# Where the authors' released code differs from their paper. The defaults below are those of --preset paper.
RELEASED = {
    "prompts": "released",
    "samples": 8,
    "greedy": True,
    "max_words": 200,
    "floor_on": "chosen",
    "cross_losers": "below",
    "step_loss": "pairs",
    "comet_context": "released",
}

# How a stage is run. These move its result by rounding at most, so they may change when it resumes.
EXECUTION_SETTINGS = {
    *("device", "backend", "compile", "micro_batch_tokens", "activation_checkpointing", "cache_gb"),
    *("out", "save_every", "tensorboard", "wandb", "profile", "peak_tflops", "dry_run", "gpu_memory"),
}


def option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Settings(BaseModel):
    """A subclass's docstring heads its fields in `--help`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def require_known(cls, keys: Iterable[str], where: str = "") -> None:
        for key in keys:
            if key not in cls.model_fields:
                # In Python, these two are a function's own arguments and no field.
                known = {*cls.model_fields, "out", "valid_data"} - {key}
                raise UserError(f"{where}unknown key {key!r}{did_you_mean(key, known)}")

    @classmethod
    def checked(cls, values: dict[str, Any]) -> Self:
        cls.require_known(values)
        try:
            settings = cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = flag(str(problem["loc"][0]))
            if problem["type"] == "missing":
                raise UserError(f"{name} is required") from None
            raise UserError(f"{name}: {problem['msg']}, not {problem['input']!r}") from None
        for base in reversed(cls.__mro__):
            if "_check" in vars(base):
                vars(base)["_check"](settings)
        return settings

    def _check(self) -> None:
        """Refuse fields that contradict each other. `checked` calls this for each class that defines it."""

    def given(self, settings_class: type["Settings"]) -> dict[str, Any]:
        """Return the values of that class's fields that were not left to their defaults."""
        return {name: getattr(self, name) for name in settings_class.model_fields if name in self.model_fields_set}

    def part(self, settings_class: type[_Part], **changes: Any) -> _Part:
        """Return that class's share of these settings, without validating it again."""
        return settings_class.model_construct(**self.given(settings_class) | changes)

    def with_defaults(self, defaults: dict[str, Any]) -> Self:
        """Return these settings, with `defaults` wherever the user said nothing."""
        unset = type(self).model_fields.keys() - self.model_fields_set
        return self.model_copy(update={name: value for name, value in defaults.items() if name in unset})

    def require(self, *names: str) -> None:
        for name in names:
            if not getattr(self, name):
                raise UserError(f"{flag(name)} is required")


# ---- Presets and languages ----


class PresetSettings(Settings):
    """Presets"""

    preset: Preset = option("paper", "follow the paper's text, or the authors' released code")

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "preset" not in values:
            return values
        released = values["preset"] == "released"
        names = RELEASED.keys() & cls.model_fields.keys()
        return {name: RELEASED[name] if released else cls.model_fields[name].default for name in names} | values


class Direction(NamedTuple):
    """A source and a target language, each as a code or a name, or None where it is not known."""

    src_lang: str | None = None
    tgt_lang: str | None = None

    @property
    def languages(self) -> dict[str, Any]:
        """The known languages, as settings."""
        return {key: language for key, language in self._asdict().items() if language}

    @property
    def reverse(self) -> "Direction":
        return Direction(self.tgt_lang, self.src_lang)

    def or_else(self, other: "Direction") -> "Direction":
        return Direction(self.src_lang or other.src_lang, self.tgt_lang or other.tgt_lang) if any(self) else other


class Languages(Settings):
    """Languages"""

    src_lang: str | None = option(None, "source language, as a code or a name; selects rows that name theirs")
    tgt_lang: str | None = option(None, "target language, likewise (default: as the corpus says)")

    @field_validator("src_lang", "tgt_lang")
    @classmethod
    def _empty_is_none(cls, language: str | None) -> str | None:
        """Let an empty flag set aside the language that an adapter recorded."""
        return language or None

    def _check(self) -> None:
        if self.src_lang and self.tgt_lang:
            from cplcore.corpus.languages import require_two_languages  # its tables are slow to load

            require_two_languages(self.src_lang, self.tgt_lang)

    @property
    def languages(self) -> dict[str, Any]:
        """The known languages, as defaults for other settings."""
        return self.model_dump(include=set(Languages.model_fields), exclude_none=True)

    @property
    def direction(self) -> Direction:
        return Direction(self.src_lang, self.tgt_lang)


class TermbaseSettings(Languages):
    """Languages"""

    termbase: File | None = option(
        None, "a table with a column for each language: for the metric terms, and for {terms} in a prompt file"
    )

    @property
    def languages_and_termbase(self) -> dict[str, Any]:
        """What a model's metrics take from it, unless they are given their own."""
        return self.model_dump(include=set(TermbaseSettings.model_fields), exclude_none=True)


# ---- Corpora ----


class CorpusFiles(Languages):
    """The corpus"""

    data: File | None = option(None, "the corpus, or its source side")
    ref: File | None = option(None, "reference translations, one a line, beside a source file")
    docs: File | None = option(None, "document ids, one a line (the last tab-separated field), beside a source file")
    columns: str | None = option(
        None, "a table's columns or JSON's keys, as SRC,REF or SRC,REF,DOC; by number, from 1, if there is no header"
    )
    quoted: bool | None = option(None, "whether a table's quote marks are cell quoting (default: as they look)")
    encoding: str = option(
        "utf-8", "of the corpus's text files, tables and XML, such as cp1252; JSON is always Unicode"
    )
    both_directions: bool = option(False, "follow each document with its reverse")

    _given_direction: Direction | None = None

    def with_adapter_languages(self, languages: dict[str, Any]) -> Self:
        """Add an adapter's languages where the user gave none. Unlike the user's, they do not filter the rows."""
        files = self.with_defaults(languages)
        files._given_direction = self.given_direction
        return files

    def without_languages(self) -> "CorpusFiles":
        return CorpusFiles(**self.model_dump(exclude=set(Languages.model_fields)))

    @property
    def given_direction(self) -> Direction:
        """The languages that the user gave, without an adapter's."""
        return self.direction if self._given_direction is None else self._given_direction

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError("give an encoding that Python knows, such as cp1252 or shift_jis") from None
        return encoding

    @field_validator("columns")
    @classmethod
    def _check_columns(cls, columns: str | None) -> str | None:
        names = [] if columns is None else [name.strip() for name in columns.split(",")]
        given = list(filter(None, names))
        if names and (not names[0] or len(names) > 3 or len(set(given)) < len(given)):
            raise ValueError("give up to three different columns, as SRC,REF,DOC")
        return columns

    @property
    def column_names(self) -> list[str]:
        """The columns of the source, the reference and the document id; empty where not given."""
        return [name.strip() for name in f"{self.columns or ''},,".split(",")[:3]]

    @property
    def column_numbers(self) -> list[int]:
        """The same columns as numbers, with 0 where not given; empty unless all were given as numbers."""
        numbered = self.columns and all(re.fullmatch(r"([1-9]\d{0,3})?", name) for name in self.column_names)
        return [int(name or 0) for name in self.column_names] if numbered else []


_PER_CORPUS = ("data", "ref", "docs", "directions")


class SeveralCorpora(CorpusFiles):
    """The corpus, or several: give each of the first four options once for all of them, or once for each"""

    data: Files = option([], "the corpus, or its source side")  # type: ignore[assignment]
    ref: Files = option([], str(CorpusFiles.model_fields["ref"].description))  # type: ignore[assignment]
    docs: Files = option([], str(CorpusFiles.model_fields["docs"].description))  # type: ignore[assignment]
    directions: Names = option([], "in place of --src-lang and --tgt-lang, as in en-de,en-fr")

    recorded_as_list: ClassVar[str] = ""

    @model_validator(mode="before")
    @classmethod
    def _set_other_languages_aside(cls, values: dict[str, Any]) -> dict[str, Any]:
        """With --directions, ignore the languages that an adapter recorded, which would filter the directions."""
        return {"src_lang": None, "tgt_lang": None} | values if values.get("directions") else values

    @field_serializer("data", "ref", "docs", when_used="json")
    def _recorded(self, files: list[Any], info: Any) -> Any:
        """In run.json, a single file is a string, except under the one option that is `recorded_as_list`."""
        names = list(map(str, files))
        return names if len(names) > 1 or info.field_name == self.recorded_as_list else next(iter(names), None)

    def _check(self) -> None:
        if self.directions and self.languages:
            raise UserError("give --directions, or --src-lang and --tgt-lang, not both")
        self.corpora()

    def _columns(self) -> dict[str, list[Any]]:
        return {name: getattr(self, name) for name in _PER_CORPUS}

    def corpora(self) -> list[CorpusFiles]:
        columns = {name: values for name, values in self._columns().items() if values}
        longest = max(columns, key=lambda name: len(columns[name]), default="")
        count = len(columns.get(longest, [None]))
        for name, values in columns.items():
            if len(values) not in (1, count):
                raise UserError(
                    f"{flag(longest)} has {count} values, so {flag(name)} needs {count} or 1, not {len(values)}"
                )
        corpora = []
        for number in range(count):
            files = dict.fromkeys(_PER_CORPUS) | {
                name: values[number % len(values)] for name, values in columns.items()
            }
            direction = files.pop("directions")
            corpora.append(self.part(CorpusFiles, **files, **(_languages_of(direction) if direction else {})))
        return corpora


def _languages_of(direction: str) -> dict[str, str]:
    from cplcore.corpus.languages import language_pair, require_two_languages  # its tables are slow to load

    if not (pair := language_pair(direction)) or "-".join(pair) != direction:
        raise UserError(f"--directions: {direction!r} is not two languages, as in en-de or en-pt_BR")
    require_two_languages(*pair)
    return {"src_lang": pair[0], "tgt_lang": pair[1]}


# ---- Prompts ----


class PromptSettings(PresetSettings, TermbaseSettings):
    """Prompts (default: as the adapter was trained)"""

    prompts: Literal["paper", "released", "alpaca"] = option("paper", "wording of the prompts")
    prompt_file: File | Wording | None = option(None, "your own wording, as a TOML file, in place of --prompts")
    unit: Literal["sentence", "paragraph"] = option("sentence", "what the prompts call a segment")
    context_tokens: Count = option(256, "tokens of preceding text in a ctx prompt, for each language", ge=0)
    context_stride: Count = option(
        0, "move the source context's start this many tokens at a time, so it holds up to as many more; 0: off", ge=0
    )
    source_before: Count | None = option(
        None, "preceding source segments in a ctx prompt (default: all that fit)", ge=0
    )
    target_before: Count = option(0, "preceding translations in a ctx prompt", ge=0)
    source_after: Count = option(0, "following source segments in a ctx prompt", ge=0)
    chat_template: bool = option(True, "wrap prompts in the model's chat template, where it has one")

    @property
    def _names_a_wording(self) -> bool:
        """A preset sets `prompts` too, but only to choose between the paper's two."""
        given = self.model_fields_set
        return "prompts" in given and not ("preset" in given and self.prompts == self.preset)

    def _check(self) -> None:
        if self.prompt_file and self._names_a_wording:
            raise UserError("give --prompts or --prompt-file, not both")

    def with_recorded(self, recorded: dict[str, Any]) -> Self:
        """Return these settings with what a model recorded wherever the user said nothing, and the prompt file read."""
        settings = self.with_defaults(recorded | ({"prompt_file": None} if self._names_a_wording else {}))
        if isinstance(settings.prompt_file, Path):
            return settings.model_copy(update={"prompt_file": read_prompt_file(settings.prompt_file)})
        return settings


# What an adapter records, so that it is later prompted as it was trained.
RECORDED_PROMPTING = PromptSettings.model_fields.keys() - {"preset", "termbase"}


class ConditionSettings(Settings):
    """Conditions"""

    condition: Literal["sent", "ctx", "both"] | None = option(
        None, "translate sentences alone, with context, or both (default: both, where the corpus has documents)"
    )

    def includes(self, condition: str) -> bool:
        return self.condition in (None, "both", condition)


# ---- The model ----


class KernelSettings(Settings):
    """Speed and memory"""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option("auto", "auto: bfloat16 on a GPU, else float32")
    backend: Literal["auto", "triton", "torch"] = option(
        "auto", "kernels; auto: Triton on a GPU, where it works. triton on a CPU runs the interpreter"
    )
    compile: bool | None = option(False, "fuse the layers with torch.compile, in place of our kernels")
    device: Literal["auto", "cpu", "cuda"] = option("auto", "auto: a GPU where there is one")


class ModelFiles(Settings):
    """The model"""

    model: str = option("", "a Hugging Face checkpoint: a folder or a hub name")
    revision: str | None = option(None, "branch, tag or commit of a hub model")
    adapter: str | None = option(None, "a PEFT LoRA adapter: a folder or a hub name")
    quantize: Literal["nf4", "none"] | None = option(
        None, "hold a decoder's projections in 4 bits, as QLoRA does (default: as the adapter was trained)"
    )


class ModelSettings(KernelSettings, PromptSettings, ModelFiles):
    pass


class ExportSettings(Settings):
    """The export"""

    dtype: Literal["float32", "bfloat16", "float16"] = option("float32", "16 bits round part of the adapter away")


class ScratchSettings(Settings):
    """The model"""

    architecture: Literal["transformer-base", "transformer-big", "mega", "lightconv-base", "lightconv-big"] = option(
        "transformer-base", "what to build"
    )
    vocab_size: int = option(20_000, "SentencePiece pieces for both languages, at most", ge=300, le=2**20)
    seed: int = option(0, "seeds the weights; the vocabulary follows from the corpus alone", ge=0, lt=2**63)
    layers: int | None = option(None, "on each side (default: the architecture's)", ge=1, le=256)
    width: int | None = option(None, "a multiple of 64, which the inner sizes follow", ge=64, le=2**13, multiple_of=64)
    max_positions: int = option(1024, "the most tokens of a source, and of a translation", ge=16, le=2**16)


# ---- Decoding ----


class DecodeSettings(ConditionSettings):
    """Decoding"""

    max_new_tokens: Count | None = option(None, "one length cap for all outputs, in place of --length-ratio", ge=1)
    length_ratio: Factor = option(3.0, "cap an output at this many tokens a source token, plus 32", gt=0)
    cache_gb: Factor | None = option(None, "memory for the key-value cache (default: 2 on a CPU, else what fits)", gt=0)


class BeamSettings(DecodeSettings):
    """Decoding"""

    beams: int = option(1, "beam search with this many beams; 1 is greedy", ge=1, le=2**8)


class TranslatorSettings(ModelSettings, BeamSettings):
    """What `Translator` takes."""


# ---- Metrics and evaluation ----


DEFAULT_METRICS = ("bleu", "chrf")
RERANKINGS = ("prob", "qe", "oracle")
MBR_OPTIONS = ("mbr", "mbr_metric", "mbr_temperature", "mbr_top_p", "mbr_seed")
RANKING_DTYPES = {"cuda": "float16"}  # as in COMET's own command, `comet-score`


class MetricModels(PresetSettings, TermbaseSettings):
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
        """Return these settings for scores that only rank candidates, and are not reported."""
        return self.model_copy(update={"comet_dtype": self.comet_dtype or RANKING_DTYPES.get(device_type)})

    def metric_settings(self, name: str, with_defaults: bool = True) -> dict[str, str]:
        """Return the settings that bear on the metric `name`: all of them, or only those that the user gave."""
        if parts := weighted_parts(name):
            by_part = {part: self.metric_settings(part, with_defaults) for _, part in parts}
            return {f"{part} {key}": value for part, settings in by_part.items() for key, value in settings.items()}
        models = (DEFAULT_MODELS if with_defaults else {}) | dict(entry.split("=", 1) for entry in self.metric_models)
        settings = {}
        if model := models.get(metric_model_key(name)):
            settings["model"] = os.path.expanduser(model)  # the shell leaves a ~ after = alone
        if name == "terms" and self.termbase:
            settings["termbase"] = str(self.termbase)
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
            raise UnsupportedDirection(f"the metric {metric} needs {flag(option)}")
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


# ---- Sampling and selecting pairs ----


DEFAULT_RANKING = "comet-mean"
_PAPER = PairFilters()


class SampleSettings(DecodeSettings, MetricModels):
    """Sampling"""

    samples: int = option(2, "samples a condition; with 0, only the other candidates", ge=0, le=2**16)
    greedy: bool = option(False, "add each condition's greedy output")
    temperature: Factor = option(0.7, "sampling temperature", ge=1e-30)
    top_k: Count | None = option(None, "sample from the k likeliest tokens", ge=1)
    top_p: float | None = option(None, "sample from the likeliest tokens that hold this probability", gt=0, le=1)
    seed: int = option(0, "seeds the samples", ge=0)
    add_reference: bool = option(False, "add the reference to the candidates")
    add_outputs: Files = option([], "add other systems' outputs to the candidates: files as for `cpl eval --hyp`")
    consensus: bool = option(False, "score a candidate against the other candidates (MBR), not against the reference")

    @property
    def decodes(self) -> bool:
        return bool(self.samples or self.greedy)

    def _check(self) -> None:
        if not self.decodes and self.add_reference + len(self.add_outputs) < 2:
            raise UserError("--samples 0 needs --greedy, or two candidates from --add-reference and --add-outputs")


class SelectSettings(MetricModels):
    """Selecting pairs"""

    min_words: Count = option(
        _PAPER.min_words, "shortest text in a pair; 1 for a small corpus or another metric than COMET", ge=0
    )
    max_words: Count = option(_PAPER.max_words, "longest text in a pair", ge=1)
    min_score: float = option(_PAPER.min_score, "scores must lie strictly above this; by default only with COMET")
    floor_on: Literal["both", "chosen"] = option(_PAPER.floor_on, "which side of a pair --min-score applies to")
    min_margin: float = option(_PAPER.min_margin, "smallest difference of scores in a pair", ge=0)
    max_margin: float = option(
        _PAPER.max_margin, "largest difference of scores in a pair; by default only with COMET", ge=0
    )
    cross_losers: Literal["all", "below"] = option("all", "take all the other condition, or those below the winner")
    min_length_ratio: Factor | None = option(
        None, "remove candidates with fewer words than this times the reference's, or else the source's", gt=0
    )
    max_length_ratio: Factor | None = option(None, "remove those with more words than this times as many", gt=0)
    max_repetition: float | None = option(
        None, "remove those that repeat this much more of themselves than that text does, such as 0.3", ge=0, lt=1
    )

    def _check(self) -> None:
        for low, high in ((f"min_{name}", f"max_{name}") for name in ("margin", "words", "length_ratio")):
            is_fixed = "preset" in self.model_fields_set or {low, high} <= self.model_fields_set  # or one gives way
            bounds = getattr(self, low), getattr(self, high)
            if is_fixed and None not in bounds and bounds[0] > bounds[1]:
                raise UserError(f"{flag(low)} {getattr(self, low):g} is above {flag(high)} {getattr(self, high):g}")


# ---- Training ----


class StepSettings(Settings):
    """Steps"""

    mix: Numbers = option([], "each --data file's share of the examples, such as 70,30 (default: each example once)")
    mix_temperature: Factor | None = option(
        None, "give each file and direction a share of its size to the power 1/T; a high T evens them out", ge=0.1
    )
    batch_size: Count | None = option(
        None,
        "pairs or examples a step, over all ranks (default: 128; lm, sft: 256; fewer for a small corpus; grpo: 16)",
        ge=1,
    )
    epochs: Count | None = option(None, "passes over the data (default: 2 on pairs, else 1)", ge=1)
    max_steps: Count | None = option(None, "train this many steps, or fewer if --epochs is given and ends first", ge=1)
    lr: Factor = option(5e-5, "peak learning rate; chosen higher for a small corpus or an encoder-decoder", gt=0)
    warmup: float | None = option(
        None, "fraction of the steps to warm up (default: 0.1 on pairs, else 0.03)", ge=0, le=1
    )
    warmup_steps: Count | None = option(None, "the warm-up as a number of steps", ge=1)
    schedule: Literal["cosine", "linear", "inverse-sqrt"] = option("cosine", "how the rate falls after the warm-up")
    adam_beta2: float = option(0.999, "how slowly AdamW's second moment moves", gt=0, lt=1)
    dropout: float = option(0.0, "for an encoder-decoder: on its embeddings and each sublayer's output", ge=0, lt=1)
    weight_decay: Factor = option(0.0, "AdamW's weight decay", ge=0)
    max_grad_norm: float = option(1.0, "clip the gradient to this norm", gt=0)
    seed: int = option(0, "seeds the adapter, its dropout and the order of the data", ge=0, lt=2**63)
    shuffle: Literal["sentences", "pairs", "runs"] = option(
        "sentences", "what is shuffled: sentences with all their pairs, single pairs, or runs of consecutive sentences"
    )
    max_length: Count = option(2048, "drop an example whose prompt and answer have more tokens", ge=2)
    lora_rank: int = option(16, "0 trains all weights, sharded by FSDP2", ge=0, le=2**16)
    lora_alpha: Factor = option(32.0, "the update is scaled by alpha / rank", gt=0)
    lora_dropout: float = option(0.0, "dropout on each target's input to LoRA; an --adapter brings its own", ge=0, lt=1)
    lora_targets: Names = option([], "the projections to adapt, such as q_proj,v_proj (default: all-linear)")

    @field_validator("lora_targets")
    @classmethod
    def _in_one_spelling(cls, names: list[str]) -> list[str]:
        return sorted({name.strip() for name in names})

    def _check(self) -> None:
        if self.warmup is not None and self.warmup_steps:
            raise UserError("give --warmup or --warmup-steps, not both")
        if not self.lora_rank and (self.lora_dropout or self.lora_targets):
            raise UserError("--lora-rank 0 trains all weights; leave out --lora-dropout and --lora-targets")


class LossSettings(PresetSettings):
    """The loss"""

    loss: Literal[*LOSSES] = option("cpo", "what a pair costs")  # type: ignore[valid-type]
    target_margin: Factor = option(0.5, "for simpo: taken from the margin inside the sigmoid", ge=0)
    label_smoothing: float = option(0.0, "for lm and sft, as in PyTorch's cross-entropy", ge=0, lt=1)
    beta: Factor = option(0.1, "scale of the margin inside the sigmoid", gt=0)
    beta_by_difficulty: Factor = option(0.0, "a pair's beta is times 1 + this * (1 - its chosen_score)", ge=0)
    nll: Literal["mean", "sum", "none"] = option(
        "mean", "how the NLL term pools the chosen answer's tokens; dpo and simpo have none unless it is given"
    )
    step_loss: Literal["kinds", "pairs"] = option("kinds", "the sum of each kind's mean, or one mean over all pairs")
    cross_prompt: Literal["own", "chosen"] = option("own", "the prompt under which a cross pair's loser is scored")
    weight_sent: Factor = option(1.0, "weight of sent pairs; 0 leaves them out", ge=0)
    weight_ctx: Factor = option(1.0, "weight of ctx pairs; 0 leaves them out", ge=0)
    weight_cross_best: Factor = option(1.0, "weight of cross-best pairs; 0 leaves them out", ge=0)
    weight_cross_worst: Factor = option(1.0, "weight of cross-worst pairs; 0 leaves them out", ge=0)


class GrpoSettings(Settings):
    """Online training (--objective grpo)"""

    metric: str = option(DEFAULT_RANKING, "the reward: a metric, a sum such as comet+0.2*terms, or MODULE:FUNCTION")
    samples: int = option(8, "outputs for each sentence and condition", ge=2, le=2**16)
    temperature: Factor = option(1.0, "of those samples", ge=1e-3)
    kl: Factor = option(0.2, "weight of the distance from the starting model; 0 skips its pass", ge=0)
    min_length_ratio: Factor = option(
        0.5, "an output with fewer words than this times the reference's, or the source's, gets the lowest reward", ge=0
    )
    max_length_ratio: Factor = option(2.0, "and so does one with more words than this times as many", gt=0)
    max_repetition: float = option(0.3, "and one that repeats this much more of itself than that text does", ge=0, le=1)


class ValidationSettings(Settings):
    """Validation"""

    valid_every: Count = option(50, "steps between validations; the last step is validated too", ge=1)
    patience: Count | None = option(None, "stop after this many validations without a better one", ge=1)
    valid_metric: str | None = option(
        None, "also validate by translating, and scoring with this (default with --valid-corpus: chrf; grpo: --metric)"
    )


class PassSettings(Settings):
    """Speed and memory"""

    save_every: Count = option(100, "steps between checkpoints; 0 saves only on a signal", ge=0)
    micro_batch_tokens: Count | None = option(None, "packed tokens a forward pass (default: what fits)", ge=1)
    activation_checkpointing: bool = option(
        False, "recompute each layer in backward, to save memory (default: if a GPU is too small without)"
    )
    tensorboard: bool = option(False, "also log to OUT/tensorboard")
    wandb: str | None = option(None, "also log to this Weights & Biases project")
    profile: bool = option(False, "write a trace and the top operators of three steps to OUT/profile")
    peak_tflops: Factor | None = option(None, "of one device, for MFU (default: known for A100, H100, H200)", ge=1e-6)


class TokenSettings(Settings):
    """New languages and tokens"""

    add_language: Names = option([], "language tags to add, such as bho_Deva; TAG=RELATED names the one to start from")
    add_tokens: File | None = option(None, "a file with characters or words to add to the vocabulary, one a line")


class TrainSettings(
    StepSettings, TokenSettings, LossSettings, GrpoSettings, ValidationSettings, ConditionSettings, PassSettings
):
    objective: Literal["lm", "sft", "cpo", "cpl", "grpo"] = option(
        ..., "cpo takes post-edits or the pairs within a condition, cpl all pairs; grpo samples as it trains"
    )

    @property
    def is_online(self) -> bool:
        return self.objective == "grpo"

    @property
    def on_pairs(self) -> bool:
        return self.objective in ("cpo", "cpl")

    @property
    def noun(self) -> str:
        return "pairs" if self.on_pairs else "sentences" if self.is_online else "examples"

    def kind_weight(self, kind: str) -> float:
        if not self.on_pairs:
            return 1.0
        is_wanted = self.includes(kind) and (self.objective == "cpl" or kind in CONDITIONS)
        return getattr(self, "weight_" + kind.replace("-", "_")) if is_wanted else 0.0

    def _check(self) -> None:
        for name, field in GrpoSettings.model_fields.items():
            if not self.is_online and getattr(self, name) != field.default:
                raise UserError(f"{flag(name)} goes with --objective grpo")
        if (self.add_language or self.add_tokens) and not self.lora_rank:
            raise UserError(
                "new tokens are trained beside an adapter; train that first, and give its export --lora-rank 0"
            )
        if self.is_online and not self.lora_rank:
            raise UserError("--objective grpo samples from the adapter that it trains, so --lora-rank cannot be 0")
        if self.is_online and (self.label_smoothing or self.nll != "mean" or "beta" in self.model_fields_set):
            raise UserError("--objective grpo takes no --label-smoothing, --nll or --beta; its one weight is --kl")
        if self.is_online and (self.dropout or self.lora_dropout):
            raise UserError("--objective grpo must train the very model that it samples from, so it takes no dropout")
        if self.min_length_ratio > self.max_length_ratio:
            low, high = self.min_length_ratio, self.max_length_ratio
            raise UserError(f"--min-length-ratio {low:g} is above --max-length-ratio {high:g}")
        if self.nll == "none" and not self.on_pairs:
            raise UserError(f"--nll none leaves --objective {self.objective} without a loss")
        if self.loss != "cpo" and not self.on_pairs:
            raise UserError(f"--loss {self.loss} compares pairs, so it goes with --objective cpo or cpl")
        if "target_margin" in self.model_fields_set and self.loss != "simpo":
            raise UserError("--target-margin goes with --loss simpo")
        if self.label_smoothing and self.on_pairs:
            raise UserError("--label-smoothing goes with --objective lm or sft")
        if self.objective == "cpl" and self.condition in CONDITIONS:
            raise UserError("--objective cpl trains both conditions; for one, use --objective cpo")

    def check_against(self, sources: int, has_valid_data: bool, has_valid_corpus: bool, dtype: str) -> None:
        if dtype == "float16":
            raise UserError("--dtype float16 would need loss scaling; train in bfloat16 or float32")
        if self.is_online and has_valid_data:
            raise UserError("GRPO's loss says nothing on held-out data; give --valid-corpus in place of --valid-data")
        if self.patience and not (has_valid_data or has_valid_corpus):
            raise UserError("--patience needs --valid-data or --valid-corpus")
        if self.valid_metric and not (has_valid_corpus or (has_valid_data and self.objective == "sft")):
            raise UserError("--valid-metric needs a corpus to translate: --valid-corpus, or in SFT --valid-data")
        if self.mix and len(self.mix) != sources:
            raise UserError("--mix needs one share for each --data file")
        if self.mix and self.mix_temperature:
            raise UserError("give --mix or --mix-temperature, not both")


class TrainAndTranslateSettings(TrainSettings, MetricSettings, DecodeSettings):
    """What `train` takes: the settings of the run, and those of validating by translating."""


ONLY_TO_TRANSLATE = TrainAndTranslateSettings.model_fields.keys() - {
    *TrainSettings.model_fields,
    *TermbaseSettings.model_fields,
}


class RoundSettings(StepSettings, LossSettings, PassSettings, SampleSettings, SelectSettings, MetricSettings):
    """Rounds"""

    rounds: int = option(3, "how often to sample, select and train", ge=1, le=1000)
    patience: Count | None = option(None, "stop after this many rounds without a better one", ge=1)
    objective: Literal["cpo", "cpl"] = option("cpl", "cpo takes the pairs within a condition, cpl all")

    @property
    def train_settings(self) -> TrainAndTranslateSettings:
        """The settings of each round's training. It is the rounds that are validated, and not the steps."""
        given = self.given(TrainSettings) | {"objective": self.objective}
        others = "patience", "valid_metric", *GrpoSettings.model_fields
        values: dict[str, Any] = {name: given[name] for name in given if name not in others}
        return TrainAndTranslateSettings.model_construct(**values)

    def _check(self) -> None:
        TrainSettings._check(self.train_settings)
        if not self.lora_rank:
            raise UserError("rounds go from one adapter to the next, so --lora-rank cannot be 0")
        if self.mix:
            raise UserError("a round has one pairs file, so --mix does not apply; --mix-temperature does")
