"""A model that is loaded once, and then trained, decoded and evaluated, with one adapter after another."""

import os
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from cplcore.corpus.corpus import Corpus, Data
from cplcore.corpus.formats.segment import Direction
from cplcore.corpus.languages import require_two_languages
from cplcore.corpus.reading import as_corpus
from cplcore.model.adapter import WEIGHTS_FILE, Adapter, read_adapter
from cplcore.model.backends import start_interpreter
from cplcore.seq2seq.source import open_source
from cplcore.model.loaded import LoadedNetwork
from cplcore.model.settings import ModelSettings
from cplcore.model.source import NOTES_FILE, ModelSource
from cplcore.prompts.chat_files import template_in
from cplcore.prompts.settings import Condition, ConditionSettings, PromptSettings
from cplcore.runtime.defaults import ENCODER_DECODER_WINDOW
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import digest
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.settings import StrPath


class Model:
    """A checkpoint, from a folder or the hub, and its adapter. The weights are read when they are first needed.

    `options` are the commands' options for the model and its prompts, such as `dtype` and `src_lang`. Without
    `keep_loaded`, the weights make room for a metric's that do not fit beside them. Its attributes are not public.
    """

    def __init__(
        self,
        model: StrPath,
        adapter: StrPath | None = None,
        *,
        ranks: Ranks | None = None,
        keep_loaded: bool = True,
        **options: Any,
    ) -> None:
        self.settings = settings = ModelSettings.checked(options | {"model": os.fspath(model)})
        self.ranks = ranks = ranks or Ranks(settings.device)
        if settings.device not in ("auto", ranks.device.type):
            raise UserError(
                f"the ranks are on {ranks.device.type}, not {settings.device}; give the device to join_ranks"
            )
        start_interpreter(settings.backend, ranks.device)
        self.loaded = LoadedNetwork(open_source(settings.model, settings.revision), settings, ranks, keep_loaded)
        self.use_adapter(adapter)

    def use_adapter(self, adapter: StrPath | Adapter | None) -> None:
        """Change to the adapter in a folder or on the hub, or go without one. The base model stays loaded."""
        if isinstance(adapter, str | os.PathLike):
            adapter = read_adapter(os.fspath(adapter), self.source.config) if adapter else None
        recorded = self.source.notes.prompting | (adapter.notes.prompting if adapter else {})
        prompting = self.settings.part(PromptSettings).after(recorded)
        named = {"preset", "context_tokens", "context_stride", "source_before"} & prompting.model_fields_set
        self.chosen_window = {} if named or self.source.config.follows_instructions else ENCODER_DECODER_WINDOW
        prompting = prompting.model_copy(update=self.chosen_window)
        if self.settings.languages:  # one may be the user's and the other the adapter's
            require_two_languages(prompting.src_lang, prompting.tgt_lang)
        try:
            self.tokenizer = self.source.tokenizer(prompting.chat_template, adapter.chat_files if adapter else ())
        except UserError as error:
            if adapter and adapter.chat_files:
                raise UserError(f"with the chat template and tokenizer of {adapter.name}: {error}") from None
            raise
        self.recorded_prompting, self.prompting = recorded, prompting
        self.loaded.adapter = adapter
        self.prompter = self.source.prompter(prompting, self.tokenizer)

    def keep_window(self, recorded: dict[str, Any]) -> None:
        """Take a resumed run's context window in place of one that was chosen."""
        if self.chosen_window and "source_before" in recorded:
            self.prompting = self.prompting.model_copy(update={"source_before": recorded["source_before"]})
            self.prompter, self.chosen_window = self.source.prompter(self.prompting, self.tokenizer), {}

    def save(self, folder: StrPath) -> None:
        """Write the adapter in PEFT's format, to a new folder or over one of ours. Every rank must call this."""
        path = Path(folder).resolve()
        if not (adapter := self.adapter):
            raise UserError("this model has no adapter to save")
        self.ranks.require_joined()
        is_ours = all((path / name).is_file() for name in (NOTES_FILE, WEIGHTS_FILE))
        if self.ranks.on_main(lambda: path.exists() and not is_ours and (path.is_file() or any(path.iterdir()))):
            raise UserError(f"{folder} is neither empty nor an adapter of ours; choose another folder")
        if not adapter.chat_files and self.ranks.on_main(lambda: template_in(path)):
            raise UserError(f"{folder} holds a chat template that is not this adapter's; choose another folder")
        with self.ranks.atomic_folder(path, keep_others=True) as partial:
            self.ranks.on_main(lambda: adapter.write(partial))

    def corpus_of(self, data: Data, options: dict[str, Any]) -> Corpus:
        """In the languages among a call's options, or else in the model's."""
        asked = {side: options[side] for side in Direction._fields if options.get(side)}
        return as_corpus(data, self.settings.languages | asked, self.prompting.languages)

    @property
    def source(self) -> ModelSource:
        return self.loaded.source

    @property
    def adapter(self) -> Adapter | None:
        return self.loaded.adapter

    @property
    def learned_context(self) -> bool:
        """As measured at the end of its latest training."""
        return (self.adapter or self.source).notes.learned_context

    @property
    def reads_context(self) -> bool:
        """Whether it can tell a context from its source."""
        return self.source.config.follows_instructions or self.learned_context

    def check_conditions(self, conditions: tuple[Condition, ...]) -> tuple[Condition, ...]:
        """Before it decodes under conditions that were named."""
        if "ctx" in conditions and not self.reads_context:
            log.warning("this model has not learned to use context, so under ctx it may translate the context instead")
        return conditions

    def conditions_for(
        self, corpus: Corpus, settings: ConditionSettings, needs_both: bool = False
    ) -> tuple[Condition, ...]:
        """To decode under: those that are named, and else those that the model can use."""
        conditions = self.prompter.conditions_for(corpus, settings)
        if "ctx" in conditions and not (self.reads_context or settings.condition or needs_both):
            log.info("this model has not learned to use context, so chose --condition sent")
            return ("sent",)
        return self.check_conditions(conditions)

    @property
    def described(self) -> dict[str, Any]:
        """For run.json."""
        names = {"model": self.source.name, "adapter": self.adapter and self.adapter.name}
        return names | self.prompting.model_dump(mode="json")

    @property
    def fingerprints(self) -> dict[str, str | None]:
        """What release 1 knew a model by."""
        return {
            "model": self.loaded.weights.fingerprint,
            "adapter": self.adapter.fingerprint if self.adapter else None,
        }

    @property
    def identity(self) -> str:
        """A hash of all that decides the model's outputs, but with only a sample of its weights."""
        weights = self.loaded.weights
        # Without defaults, so that a field which a later release adds leaves stored runs their identity.
        config = TypeAdapter(type(weights.config)).dump_python(weights.config, exclude_defaults=True)
        return digest([self.fingerprints, weights.identity, config, self.tokenizer.identity])

    @property
    def journal_key(self) -> str:
        return digest([self.coarse_key, self.loaded.weights.contents])

    @property
    def coarse_key(self) -> str:
        """Enough in a run that is held to its weights. Release 2 (dca7f56) kept its journals under it."""
        return digest([self.identity, str(self.loaded.dtype)])
