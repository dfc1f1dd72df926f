"""What a recipe needs from outside, checked before any stage starts: files, models, languages and metrics."""

from collections import deque
from pathlib import Path
from typing import Any

from cplcore.cli.download import is_url
from cplcore.cli.recipes.recipe import Stage
from cplcore.corpus.languages import language_code
from cplcore.corpus.reading import read_segments
from cplcore.corpus.settings import CorpusFiles, Languages
from cplcore.evaluation.metrics.loading import load_metric
from cplcore.evaluation.settings import MetricSettings
from cplcore.model.model import Model
from cplcore.model.settings import ModelFiles
from cplcore.prompts.conversations import holds_conversations, read_conversations
from cplcore.runtime.errors import UserError, require_extra
from cplcore.runtime.ranks import Ranks


def _check(stage: Stage, seen: set[str]) -> None:
    def is_at_hand(value: Any) -> bool:
        return not (is_url(str(value)) or any(Path(value).is_relative_to(stage.folder.parent / n) for n in stage.needs))

    def is_new(*thing: object) -> bool:
        known = repr(thing) in seen
        seen.add(repr(thing))
        return not known

    options, values = stage.options(), stage.values
    for language in options.given(Languages).values():
        language_code(language)
    for logger in filter(values.get, ("tensorboard", "wandb")):
        require_extra(f"--{logger}", logger, logger)
    model = {key: value for key, value in options.given(ModelFiles).items() if is_at_hand(value)}
    if "model" in model and is_new(model):
        Model(**model, device="cpu")

    sides = {key: values[key] for key in ("data", "ref", "docs") if key in values}
    reads_a_corpus = "data" in sides and (stage.command != "train" or options.objective == "sft")
    if reads_a_corpus and all(isinstance(value, str) and is_at_hand(value) for value in sides.values()):
        files = options.part(CorpusFiles, **{key: Path(value) for key, value in sides.items()})
        if stage.command == "train" and holds_conversations(files.data):
            deque(read_conversations(files.data), maxlen=0)
        elif is_new(files):
            deque(read_segments(files), maxlen=0)

    # Where only an adapter knows the language, any will do to see whether a metric can be had.
    settings = options.part(MetricSettings).with_defaults({"tgt_lang": "en"})
    for name in stage.metrics:
        if is_new(name, settings):
            load_metric(name, settings, Ranks("cpu"))


def check_stages(stages: list[Stage]) -> None:
    seen: set[str] = set()
    for stage in stages:
        try:
            _check(stage, seen)
        except UserError as error:
            raise UserError(f"stage {stage.name}: {error}") from None
