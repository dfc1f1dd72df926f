"""A model that is loaded once, and then trained, decoded and evaluated, with one adapter after another."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from cpl_kernels._common.backends import Kernels
from cplcore.corpus.corpus import Corpus, Data
from cplcore.corpus.languages import is_well_known, name_or_code, require_two_languages, same_language
from cplcore.corpus.reading import as_corpus
from cplcore.defaults import ENCODER_DECODER_WINDOW
from cplcore.method import Condition
from cplcore.model.adapter import ADAPTER_WEIGHTS_FILE, METADATA_FILE, Adapter, brings_tokenizer, read_adapter
from cplcore.model.backends import KernelChoice, Workload, choose_kernels, start_interpreter
from cplcore.model.checkpoint import Checkpoint
from cplcore.model.config import NetworkConfig
from cplcore.model.families import ENCODER_DECODER_TYPES
from cplcore.model.hub import SMALL_FILES, local_folder
from cplcore.model.lora import merge_lora
from cplcore.model.network import Network
from cplcore.model.token_tables import add_token_rows
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.new_tokens import read_tokens
from cplcore.prompts.tokens import NewTokens
from cplcore.runtime.cache import cached, evictable
from cplcore.runtime.devices import free_memory, pick_dtype
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import StrPath, digest, file_stamp
from cplcore.runtime.progress import stopwatch
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.text import optional_json_object
from cplcore.settings import ConditionSettings, Languages, ModelSettings, PromptSettings


def open_checkpoint(name: str, revision: str | None = None) -> Checkpoint:
    """Open a decoder-only model's or an encoder-decoder's checkpoint, from a folder or the hub."""
    folder = local_folder(name, SMALL_FILES, revision)
    if optional_json_object(folder / "config.json").get("model_type") in ENCODER_DECODER_TYPES:
        from cplcore.seq2seq.checkpoint import Seq2SeqCheckpoint

        return Seq2SeqCheckpoint(name, revision, folder)
    return Checkpoint(name, revision, folder)


def _shared_checkpoint(name: str, revision: str | None) -> Checkpoint:
    """Return a checkpoint that a recipe's next stage takes over, and whose weights make room for a metric's."""
    files = sorted(filter(Path.is_file, Path(name).iterdir())) if Path(name).is_dir() else []
    key = Path(name).resolve(), revision, list(map(file_stamp, files))  # a hub's snapshot never changes
    checkpoint = cached("checkpoint", key, partial(open_checkpoint, name, revision), Checkpoint.unload)
    checkpoint.name, evictable[checkpoint] = name, None  # as this stage spells it
    return checkpoint


def _with_tables(network: Network, adapter: Adapter | None, new_tokens: NewTokens | None) -> Network:
    """Give an empty network the shapes of the embedding and head that an adapter and new tokens make."""
    if adapter:
        adapter.saved.load_into(network)
    if new_tokens:
        add_token_rows(network, new_tokens.related)
    return network


class Model:
    """A checkpoint, from a folder or the hub, and its adapter. The weights are read when they are first needed.

    `options` are the commands' options for the model and its prompts, such as `dtype` and `src_lang`. Without
    `keep_loaded`, the weights make room for a metric's that do not fit beside them. Its attributes are not public.
    """

    def __init__(
        self,
        model: StrPath | ModelSettings,
        adapter: StrPath | None = None,
        *,
        ranks: Ranks | None = None,
        keep_loaded: bool = True,
        **options: Any,
    ) -> None:
        if isinstance(model, ModelSettings):  # a command has validated its options already
            settings = model
        else:
            settings = ModelSettings.checked(options | {"model": os.fspath(model)})
        self.settings, self.ranks = settings, ranks or Ranks(settings.device)
        device = self.ranks.device
        if settings.device not in ("auto", device.type):
            raise UserError(f"the ranks are on {device.type}, not {settings.device}; give the device to join_ranks")
        start_interpreter(settings.backend, device)
        self._open_checkpoint = open_checkpoint if keep_loaded else _shared_checkpoint
        self.checkpoint = self._open_checkpoint(settings.model, settings.revision)
        if settings.compile and not self.checkpoint.config.can_compile:
            raise UserError(f"--compile is only for decoder-only models, and {settings.model} is none")
        self.dtype = pick_dtype(settings.dtype, device)
        self.kernels = Kernels.all_on(settings.backend)
        self._choose_kernels = cache(partial(choose_kernels, settings.backend, ranks=self.ranks))
        self._training_network: Network | None = None
        self._logged: set[str] = set()
        self.use_adapter(adapter or settings.adapter)
        # Now, before a metric or a full fine-tune needs the room.
        self.checkpoint.unload_unless(device, self.dtype, self.is_quantized)

    def replace_checkpoint(self, folder: Path) -> None:
        """Go on from a full fine-tune's result, with no adapter."""
        self.checkpoint.unload()
        self.checkpoint = self._open_checkpoint(str(folder), None)
        self.use_adapter(None)

    def _log_once(self, level: int, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.log(level, "%s", message)

    # ---- The adapter, and the prompts that go with it ----

    def use_adapter(self, adapter: StrPath | Adapter | None) -> None:
        """Change to the adapter in a folder or on the hub, or go without one. The base model stays loaded."""
        if isinstance(adapter, str | os.PathLike):
            adapter = read_adapter(os.fspath(adapter), self.checkpoint.empty_network()) if adapter else None
        recorded = self.checkpoint.metadata.prompting | (adapter.metadata.prompting if adapter else {})
        prompting = self.settings.part(PromptSettings).with_recorded(recorded)
        # An encoder-decoder gets one sentence of context, unless the user or the adapter has set a window.
        sets_window = {"preset", "context_tokens", "context_stride", "source_before"} & prompting.model_fields_set
        self.chosen_window = (
            {} if sets_window or self.checkpoint.config.follows_instructions else ENCODER_DECODER_WINDOW
        )
        prompting = prompting.model_copy(update=self.chosen_window)
        if self.settings.languages:  # one may be the user's and the other the adapter's
            require_two_languages(prompting.src_lang, prompting.tgt_lang)
        quantize = self.settings.quantize or (adapter and adapter.metadata.quantize)
        if quantize == "nf4" and not self.checkpoint.config.can_quantize:
            raise UserError(f"--quantize is only for decoder-only models, and {self.checkpoint.name} is none")
        if quantize == "nf4" and self.settings.compile:
            raise UserError(
                "--compile could keep the weights that --quantize nf4 expands; give --no-compile or --quantize none"
            )
        self._use_vocabulary(adapter, None, prompting)
        self.adapter, self.recorded_prompting, self.is_quantized = adapter, recorded, quantize == "nf4"
        if self.is_quantized and not self.settings.quantize:
            self._log_once(logging.INFO, "the adapter was trained on NF4 weights, so chose --quantize nf4")

    def _use_vocabulary(self, adapter: Adapter | None, new_tokens: NewTokens | None, prompting: PromptSettings) -> None:
        """Set the tokenizer, the prompter, and the config with the size of the vocabulary."""
        files = new_tokens.files if new_tokens else adapter.tokenizer_files if adapter else ()
        has_new_tokens = bool(new_tokens or (adapter and adapter.saved.changes_tables))
        try:
            tokenizer = self.checkpoint.tokenizer(prompting.chat_template, files, has_new_tokens)
        except UserError as error:
            if adapter and files:
                raise UserError(f"with the chat template and tokenizer of {adapter.name}: {error}") from None
            raise
        config: NetworkConfig = self.checkpoint.config
        if has_new_tokens:
            config = _with_tables(self.checkpoint.empty_network(), adapter, new_tokens).config
        if (highest := tokenizer.known_ids[-1]) >= config.vocab_size:
            raise UserError(
                f"{self.checkpoint.name}: the tokenizer has id {highest}, but the model {config.vocab_size} rows"
            )
        if prompting.chat_template and isinstance(tokenizer, ChatTokenizer) and not tokenizer.uses_template:
            self._log_once(logging.INFO, f"{self.checkpoint.name} has no chat template, so its prompts are plain text")
        self.config, self.tokenizer, self.tokenizer_files, self._new_tokens = config, tokenizer, files, new_tokens
        self.prompting, self.prompter = prompting, self.checkpoint.prompter(prompting, tokenizer)

    @contextmanager
    def with_new_tokens(self, file: Path | None, languages: Sequence[str]) -> Iterator[None]:
        """Add tokens and language tags for a training run. They last only if the run gives the model its adapter."""
        tokens = read_tokens(file) if file else {}
        new_tokens = self.tokenizer.with_tokens(tokens, languages) if tokens or languages else None
        if new_tokens and new_tokens.related:
            if self.adapter and self.adapter.saved.has_whole_tables:
                raise UserError(
                    f"{self.adapter.name} holds a whole embedding or head; export it, and add tokens to that"
                )
            self._use_vocabulary(self.adapter, new_tokens, self.prompting)
            log.info("added %d tokens to the vocabulary", len(new_tokens.related))
        elif new_tokens:
            log.info("the vocabulary already has all the tokens and languages to add")
        try:
            yield
        finally:
            if self._new_tokens:
                self._use_vocabulary(self.adapter, None, self.prompting)

    def keep_window(self, recorded: dict[str, Any]) -> None:
        """Use a resumed run's context window in place of the default that `use_adapter` chose."""
        if self.chosen_window and "source_before" in recorded:
            self.prompting = self.prompting.model_copy(update={"source_before": recorded["source_before"]})
            self.prompter, self.chosen_window = self.checkpoint.prompter(self.prompting, self.tokenizer), {}

    def save(self, folder: StrPath) -> None:
        """Write the adapter in PEFT's format, to a new folder or over one of ours. Every rank must call this."""
        path = Path(folder).resolve()
        if not (adapter := self.adapter):
            raise UserError("this model has no adapter to save")
        self.ranks.require_joined()
        is_ours = all((path / name).is_file() for name in (METADATA_FILE, ADAPTER_WEIGHTS_FILE))
        if self.ranks.on_main(lambda: path.exists() and not is_ours and (path.is_file() or any(path.iterdir()))):
            raise UserError(f"{folder} is neither empty nor an adapter of ours; choose another folder")
        if not adapter.tokenizer_files and self.ranks.on_main(lambda: brings_tokenizer(path)):
            raise UserError(
                f"{folder} holds a chat template or tokens that are not this adapter's; choose another folder"
            )
        with self.ranks.atomic_folder(path, keep_others=True) as new_folder:
            self.ranks.on_main(lambda: adapter.write(new_folder))

    # ---- Corpora and conditions ----

    def read_corpus(self, data: Data, languages: Languages | None = None) -> Corpus:
        """Read `data` in the languages of a call's settings, or else in the model's."""
        given = self.settings.languages | (languages.languages if languages else {})
        return as_corpus(data, given, self.prompting.languages)

    @property
    def learned_context(self) -> bool:
        """Whether an encoder-decoder could use context at the end of its latest training."""
        return (self.adapter or self.checkpoint).metadata.learned_context

    @property
    def reads_context(self) -> bool:
        """Whether the model can tell a context from the sentence to translate."""
        return self.config.follows_instructions or self.learned_context

    def conditions_for(
        self, corpus: Corpus, settings: ConditionSettings, needs_both: bool = False
    ) -> tuple[Condition, ...]:
        """Return the conditions to decode under: those that the user named, or else those that the model can use."""
        conditions = self.prompter.conditions_for(corpus, settings)
        self._warn_of_other_targets(corpus)
        if "ctx" in conditions and not self.reads_context:
            if not (settings.condition or needs_both):
                log.info("this model has not learned to use context, so chose --condition sent")
                return ("sent",)
            log.warning("this model has not learned to use context, so under ctx it may translate the context instead")
        return conditions

    def _warn_of_other_targets(self, corpus: Corpus) -> None:
        """A model for one language pair cannot be told another, and would write its own without a word."""
        stated = self.tokenizer.stated_target
        if isinstance(stated, str) and is_well_known(stated) and not (self.adapter or self.recorded_prompting):
            for target in {sentence.direction.tgt_lang or self.prompting.tgt_lang or stated for sentence in corpus}:
                if not same_language(stated, target):
                    log.warning("this model was published to write %s, not %s", *map(name_or_code, (stated, target)))

    # ---- The network on the device ----

    def open_weights(self) -> Checkpoint:
        """Return the checkpoint, with its weights checked. This may download them, so check other inputs first."""
        checkpoint, adapter = self.checkpoint, self.adapter
        if checkpoint.stored_config.tie_word_embeddings != checkpoint.config.tie_word_embeddings:
            message = "lm_head.weight differs from the embedding, so it is used despite tie_word_embeddings"
            self._log_once(logging.WARNING, f"{checkpoint.folder}: {message}")
        if adapter and adapter.metadata.base_fingerprint not in (None, checkpoint.fingerprint):
            raise UserError(
                f"{adapter.name}: this adapter is for another model: {checkpoint.name} has the same shape but other "
                f"weights. If that is meant, remove base_fingerprint from the adapter's {METADATA_FILE}"
            )
        return checkpoint

    def check_kernels(self, trains_base: bool = False, label_smoothing: float = 0.0) -> KernelChoice:
        """Try the kernels, and agree on them. Every rank must call this, even one that will get no work."""
        workload = Workload(
            self.config, self.dtype, bool(self.settings.compile), trains_base, label_smoothing, self.is_quantized
        )
        with stopwatch.loading():
            choice = self._choose_kernels(workload)
        self.kernels = choice.kernels
        return choice

    def empty_network(self, quantized: bool) -> Network:
        """Return a network with the shapes of `training_network`, but without LoRA or memory."""
        return _with_tables(self.checkpoint.empty_network(quantized), self.adapter, self._new_tokens)

    @torch.inference_mode(False)  # weights that were made under a caller's could never be trained
    def training_network(self) -> Network:
        """Return the network with a copy of the adapter beside the base weights. `adapter` itself stays as it is."""
        with stopwatch.loading():
            network = self.open_weights().base_network(self.ranks.device, self.dtype, self.is_quantized)
            network.kernels, network.compiled = self.kernels, bool(self.settings.compile)
            if self.adapter:
                self.adapter.load_into(network)
            if self._new_tokens:
                add_token_rows(network, self._new_tokens.related)
        return network

    def inference_network(self) -> Network:
        """Return the network to decode and score with. In float32 the adapter is merged, which is faster."""
        if self._training_network:
            return self._training_network
        network = self.checkpoint.network
        if (
            network
            and self.adapter
            and network.inference_adapter is self.adapter
            and network.is_quantized == self.is_quantized
        ):
            return network
        network = self.training_network()
        if self.adapter and self.dtype == torch.float32 and not self.is_quantized:
            with stopwatch.loading():
                merge_lora(network)
        network.inference_adapter = self.adapter
        return network

    @contextmanager
    def using_training_network(self, network: Network) -> Iterator[None]:
        """Let inference use a trainer's network, without merging or replacing its adapter."""
        self._training_network = network
        try:
            yield
        finally:
            self._training_network = None
            free_memory(network.head.device)  # or the steps would pin the KV cache's block, which FSDP's streams need

    # ---- What a run records of its model ----

    @property
    def recorded_settings(self) -> dict[str, Any]:
        names = {"model": self.checkpoint.name, "adapter": self.adapter and self.adapter.name}
        return names | {"quantize": "nf4" if self.is_quantized else None} | self.prompting.model_dump(mode="json")

    @property
    def fingerprints(self) -> dict[str, str | None]:
        return {"model": self.open_weights().fingerprint, "adapter": self.adapter.fingerprint if self.adapter else None}

    @property
    def identity(self) -> str:
        """A hash of all that decides the model's outputs, but with only a sample of its weights."""
        checkpoint = self.open_weights()
        # Without defaults, so that a field which a later release adds leaves stored runs their identity.
        config = TypeAdapter(type(self.config)).dump_python(checkpoint.stored_config, exclude_defaults=True)
        return digest(
            [self.fingerprints, checkpoint.sampled_hash, config, self.tokenizer.identity, *["nf4"] * self.is_quantized]
        )

    @property
    def sampled_key(self) -> str:
        """The identity and the dtype, which are enough inside a run that has checked the `full_hash` already."""
        return digest([self.identity, str(self.dtype)])

    @property
    def journal_key(self) -> str:
        """The key of this model's results in a journal. It changes with any one weight."""
        return digest([self.sampled_key, self.open_weights().full_hash])
