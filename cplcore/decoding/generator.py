"""From sentences to translated text: write the prompts, decode them over all ranks, and journal the results."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from cplcore import legacy
from cplcore.corpus.corpus import Sentence, with_references
from cplcore.decoding.beams import BeamEngine
from cplcore.decoding.engine import Engine
from cplcore.decoding.sampler import Sampler, Sampling
from cplcore.decoding.scheduler import Request, in_trie_order
from cplcore.method import Condition
from cplcore.model.model import Model
from cplcore.prompts.tokens import Prompt
from cplcore.runtime.cache import evictable
from cplcore.runtime.devices import free_bytes, has_room
from cplcore.runtime.errors import UserError, log, out_of_memory_advice
from cplcore.runtime.files import digest
from cplcore.runtime.journal import Journal
from cplcore.runtime.text import one_line
from cplcore.settings import DecodeSettings

LENGTH_ALLOWANCE = 32  # tokens on top of --length-ratio, for short sources
_TYPICAL_LENGTH_RATIO = 1.5  # of German to English in Qwen3's tokens. Only the ranks' balance depends on it
_CPU_CACHE_BYTES = 2 * 2**30
_GPU_CACHE_SHARE = 0.7  # of the memory that the weights leave; activations and logits need the rest

TaskSpec = tuple[Sentence, Condition, tuple[int | None, ...]]  # with a seed for each output


class Task(NamedTuple):
    """A sentence under one condition, ready for the engine."""

    prompt: Prompt
    request: Request
    source_tokens: int


class Translation(NamedTuple):
    text: str
    cut_off: bool


def sample_seed(seed: int, sentence: Sentence, condition: Condition, number: int) -> int:
    return int(digest([seed, sentence.doc, sentence.index, condition, number]), 16)


def make_tasks(model: Model, settings: DecodeSettings, specs: Sequence[TaskSpec]) -> list[Task]:
    """Write and tokenize each prompt, and give its outputs their length limit."""
    tokenizer, max_positions, tasks = model.tokenizer, model.config.max_positions, []
    prompts = [model.prompter.prompt(sentence, condition) for sentence, condition, _ in specs]
    sources = tokenizer.encode_texts([sentence.src for sentence, *_ in specs])
    encoded = zip(specs, prompts, tokenizer.encode_prompts(prompts), sources, strict=True)
    for (sentence, _, seeds), prompt, tokens, source in encoded:
        if tokenizer.positions(tokens, 1) > max_positions:
            other_remedy = ", or lower --context-tokens" if model.config.follows_instructions else ""
            raise UserError(
                f"the prompt of sentence {sentence.name} has {tokenizer.positions(tokens, 0)} tokens; the model has "
                f"{max_positions}. Shorten the sentence{other_remedy}"
            )
        limit = settings.max_new_tokens or math.ceil(settings.length_ratio * len(source)) + LENGTH_ALLOWANCE
        limit = min(limit, max_positions - tokenizer.answer_start(tokens))
        tasks.append(Task(prompt, Request(tokens, limit, seeds, tokenizer.forced_tokens), len(source)))
    return tasks


def expected_tokens(tasks: Sequence[Task], indices: Sequence[int]) -> list[float]:
    """Estimate how many tokens each of these tasks will send through the model, if shared prefixes are read once."""
    prompt_tokens = dict(in_trie_order({index: tasks[index].request.prompt for index in indices}))

    def output_tokens(task: Task) -> float:
        return len(task.request.seeds) * min(task.request.limit, _TYPICAL_LENGTH_RATIO * task.source_tokens + 1)

    return [prompt_tokens[index] + output_tokens(tasks[index]) for index in indices]


def default_cache_bytes(device: torch.device) -> int:
    return int(_GPU_CACHE_SHARE * free_bytes(device)) if device.type == "cuda" else _CPU_CACHE_BYTES


def _warn_of_cut_offs(translations: Iterable[list[Translation]]) -> None:
    cut_off = [output.cut_off for outputs in translations for output in outputs]
    if count := sum(cut_off):
        log.warning("%d of %d outputs hit the length cap (see --length-ratio, --max-new-tokens)", count, len(cut_off))


class Generator:
    """Decodes with a model. Every rank makes the same calls, decodes its share, and gets all the results."""

    def __init__(
        self, model: Model, settings: DecodeSettings, sampling: Sampling | None = None, beams: int = 1
    ) -> None:
        self.model, self.settings, self.sampling, self.beams = model, settings, sampling or Sampling(), beams
        self.tokenizer, self.prompter = model.tokenizer, model.prompter
        self._fallbacks: dict[str, str] = {}
        self._reported: set[str] = set()
        self._keeps_engine = False
        self._kept_engine: Engine | None = None

    def translate(
        self, sentences: Sequence[Sentence], conditions: Sequence[Condition], journal: Journal
    ) -> dict[Condition, list[Translation]]:
        """Return, under each condition, a one-line translation of each sentence. An empty source gets an empty one.

        The conditions share their batches. With target context, a sentence waits for its predecessor's translation
        under `ctx`, so the documents advance side by side, in waves.
        """
        self.require_same_texts(sentences)
        feeds_back = "ctx" in conditions and self.model.prompting.target_before > 0
        if feeds_back:
            sentences = with_references(sentences, [None] * len(sentences))  # none may leak into a prompt
        waves = defaultdict[int, list[tuple[int, Condition]]](list)
        for index, sentence in enumerate(sentences):
            if sentence.src.strip():
                for condition in conditions:
                    waves[sentence.index if feeds_back and condition == "ctx" else 0].append((index, condition))
        translations = {condition: [Translation("", False)] * len(sentences) for condition in conditions}
        self._keeps_engine = len(waves) > 1  # so that all waves share one cache and its graphs
        evictable[self] = None  # see `evict_unless_fits`
        try:
            for number, wave in sorted(waves.items()):
                label = f"translate ({', '.join(conditions)}{f'; wave {number + 1}' if feeds_back else ''})"
                outputs = self.translate_wave(
                    [(sentences[index], condition) for index, condition in wave], journal, label
                )
                for (index, condition), output in zip(wave, outputs, strict=True):
                    sentence, text = sentences[index], one_line(output.text)
                    translations[condition][index] = output._replace(text=text)
                    if feeds_back and condition == "ctx":
                        sentence.document[sentence.index] = sentence.segment._replace(ref=text)
        finally:
            self._keeps_engine = False
            self._drop_engine()
        _warn_of_cut_offs(translations.values())
        return translations

    def translate_wave(
        self, wave: Sequence[tuple[Sentence, Condition]], journal: Journal, label: str
    ) -> list[Translation]:
        """Return one translation of each sentence under its condition. MBR decoding overrides this."""
        # A sequence for each beam, which also gives each number of beams different keys in the journal.
        tasks = self.tasks([(sentence, condition, (None,) * self.beams) for sentence, condition in wave])
        return [output for (output,) in self.decode(tasks, journal, label)]

    def require_same_texts(self, sentences: Sequence[Sentence]) -> None:
        """Check that all ranks have the same sentences, before each writes its share of the prompts."""
        if self.model.ranks.size > 1:
            documents = list(dict.fromkeys(sentence.document for sentence in sentences))
            texts = documents, [sentence.name for sentence in sentences], self.model.prompting.model_dump(mode="json")
            self.model.ranks.require_same([("the corpus or its prompts", digest(texts))])

    def tasks(self, specs: Sequence[TaskSpec]) -> list[Task]:
        return self.model.ranks.map_shards(specs, partial(make_tasks, self.model, self.settings))

    def run(self, tasks: Sequence[Task], journal: Journal, description: str) -> list[list[Translation]]:
        """Do as `decode` does, and warn of outputs that were cut off."""
        translations = self.decode(tasks, journal, description)
        _warn_of_cut_offs(translations)
        return translations

    def decode(self, tasks: Sequence[Task], journal: Journal, description: str) -> list[list[Translation]]:
        """Return each task's translations, without redoing what the journal holds."""
        keys = list(self._journal_keys([self.model.journal_key], tasks))
        former_keys = self._journal_keys(legacy.former_model_keys(self.model, for_generation=True), tasks)
        work, costs = partial(self.as_finished, tasks), partial(expected_tokens, tasks)
        results = journal.map(keys, work, description, "prompt", former_keys, costs)
        self.report_fallbacks()
        return [[Translation(*output) for output in outputs] for outputs in results]

    def report_fallbacks(self) -> None:
        """Tell all ranks what any engine has had to go without, and warn of each thing once."""
        for fallbacks in self.model.ranks.gather(self._fallbacks):
            self._fallbacks = fallbacks | self._fallbacks
        for name in sorted(self._fallbacks.keys() - self._reported):
            log.warning("%s", self._fallbacks[name])
        self._reported = set(self._fallbacks)

    def _journal_keys(self, model_keys: Iterable[str], tasks: Sequence[Task]) -> Iterator[str]:
        for model_key in model_keys:
            for prompt, request, _ in tasks:
                yield digest([model_key, repr(self.sampling), [prompt, request.limit, request.seeds]])

    def as_finished(self, tasks: Sequence[Task], indices: Sequence[int]) -> Iterator[tuple[int, list[Translation]]]:
        """Decode the tasks with these indices on this rank. Yield each one's index and translations as it finishes."""
        engine, requests = self.engine(), [tasks[index].request for index in indices]
        advice = f"lower --cache-gb (now {engine.cache_bytes / 2**30:.3g}), --context-tokens or --max-new-tokens"
        if self.beams > 1:
            advice += ", or use fewer --beams"
        with out_of_memory_advice(advice):
            for request_id, outputs in engine.generate(requests, keep_open=self._keeps_engine):
                texts = [Translation(self.tokenizer.decode(tokens).strip(), cut_off) for tokens, cut_off in outputs]
                yield indices[request_id], texts

    def engine(self) -> Engine:
        """Load the weights, and return an engine for them. A resumed run with nothing left to do never calls this."""
        if self._kept_engine:
            return self._kept_engine
        network, gigabytes = self.model.inference_network(), self.settings.cache_gb
        cache_bytes = int(gigabytes * 2**30) if gigabytes else default_cache_bytes(self.model.ranks.device)
        scale, softcap = network.config.logit_scale, network.config.final_logit_softcapping
        sampler = Sampler(network.head, self.tokenizer.known_ids, self.sampling, scale, softcap, network.head_bias)
        engine_class = BeamEngine if self.beams > 1 else Engine
        engine = engine_class(network, sampler, self.tokenizer.stop_ids, cache_bytes, self._note_fallback)
        if "graphs" in self._fallbacks:
            engine.capture = None
        if self._keeps_engine:
            self._kept_engine = engine
        return engine

    def _drop_engine(self) -> None:
        if self._kept_engine:
            self._kept_engine.close()
        self._kept_engine = None

    def evict_unless_fits(self, needed_bytes: float) -> None:
        """Give up the cache if MBR's metric, which scores between two waves, needs its memory."""
        if self._kept_engine and not has_room(self.model.ranks.device, needed_bytes):
            self._drop_engine()

    def _note_fallback(self, name: str, message: str) -> None:
        if name == "graphs" and self.model.settings.backend == "triton":
            raise UserError(f"pass --backend auto, not triton, to go on: {message}")
        self._fallbacks[name] = message

    def record(self) -> dict[str, Any]:
        """Return the entries for run.json: the kernels in use, and the fallbacks so far."""
        return self.model.check_kernels().record({"fallbacks": self._fallbacks})
