"""What a recipe needs from outside, checked before any stage starts: files, models, languages and metrics."""

from collections import deque
from pathlib import Path
from typing import Any

from cplcore.cli.download import is_url
from cplcore.corpus.languages import language_code
from cplcore.corpus.reading import read_corpora, read_segments
from cplcore.metrics.consensus import Consensus
from cplcore.metrics.loading import load_metric
from cplcore.model.model import Model
from cplcore.preference.outside import outside_candidates
from cplcore.prompts.conversations import holds_conversations, read_conversations
from cplcore.prompts.prompt_file import read_prompt_file
from cplcore.recipes.recipe import Stage
from cplcore.runtime.errors import UserError, require_extra
from cplcore.runtime.ranks import Ranks
from cplcore.settings import Direction, Languages, MetricSettings, ModelFiles, ModelSettings


def _check(stage: Stage, seen: set[str]) -> None:
    def is_at_hand(value: Any) -> bool:
        return not (is_url(str(value)) or any(Path(value).is_relative_to(stage.folder.parent / n) for n in stage.needs))

    def is_new(*thing: object) -> bool:
        known = repr(thing) in seen
        seen.add(repr(thing))
        return not known

    options, values = stage.options(), stage.values
    for language in filter(None, options.given(Languages).values()):
        language_code(language)
    for logger in filter(values.get, ("tensorboard", "wandb")):
        require_extra(f"--{logger}", logger, logger)
    model = {key: value for key, value in options.given(ModelFiles).items() if is_at_hand(value)}
    if "model" in model and is_new(model):
        Model(ModelSettings.model_construct(**model, device="cpu"), keep_loaded=False)

    if "prompt_file" in values and is_at_hand(options.prompt_file):
        read_prompt_file(options.prompt_file)
    reads_corpora = "data" in values and (stage.command != "train" or options.objective == "sft")
    for files in options.corpora() if reads_corpora else ():
        if all(map(is_at_hand, filter(None, (files.data, files.ref, files.docs)))):
            files = files.model_copy(update={"data": Path(files.data)})
            if stage.command == "train" and holds_conversations(files.data):
                deque(read_conversations(files.data), maxlen=0)
            elif is_new(files):
                deque(read_segments(files), maxlen=0)
    adds_candidates = stage.command in ("sample", "rounds") and (options.add_reference or options.add_outputs)
    # An adapter's languages may select among the rows, so without our own the count is not known yet.
    if adds_candidates and (options.languages or options.directions or not options.adapter):
        read = *options.data, *options.ref, *options.docs, *options.add_outputs
        if all(map(is_at_hand, read)):
            outside_candidates(read_corpora(options.corpora(), {}), [], options, None)

    # Where only an adapter or the corpus knows the languages, any will do to see whether a metric can be had.
    given = options.part(MetricSettings)
    settings = given.model_copy(update=given.direction.or_else(Direction("fr", "en")).languages)
    for name in stage.metrics:
        if is_new(name, settings):
            load_metric(name, settings, Ranks("cpu"))
    if values.get("consensus") or values.get("mbr"):
        Consensus(load_metric(options.mbr_metric if "mbr" in values else options.metric, settings, Ranks("cpu")))


def check_stages(stages: list[Stage]) -> None:
    seen: set[str] = set()
    for stage in stages:
        try:
            _check(stage, seen)
        except UserError as error:
            raise UserError(f"stage {stage.label}: {error}") from None
