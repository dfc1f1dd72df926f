"""From sentences to translated text, over all ranks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from cplcore import legacy
from cplcore.corpus.corpus import Sentence, with_references
from cplcore.decoding.beams import BeamEngine
from cplcore.decoding.engine import Engine
from cplcore.decoding.sampler import Sampler, Sampling
from cplcore.decoding.tasks import Task, Wanted, expected_rows, make_tasks
from cplcore.method import Condition
from cplcore.model.model import Model
from cplcore.runtime.cache import evictable
from cplcore.runtime.devices import has_room, usable_gpu_bytes
from cplcore.runtime.errors import UserError, log, out_of_memory_advice
from cplcore.runtime.files import digest
from cplcore.runtime.journal import Journal
from cplcore.runtime.text import one_line
from cplcore.settings import DecodeSettings

CPU_CACHE_BYTES = 2 * 2**30
_GPU_CACHE_SHARE = 0.7  # of the memory that the weights leave; activations and logits need the rest


class Translation(NamedTuple):
    text: str
    cut_off: bool


def default_cache_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return CPU_CACHE_BYTES
    return int(_GPU_CACHE_SHARE * (usable_gpu_bytes(device) - torch.cuda.memory_allocated(device)))


def _count_cut_off(outputs: list[Translation]) -> None:
    if cut := sum(output.cut_off for output in outputs):
        log.warning("%d of %d outputs hit the length cap (see --length-ratio, --max-new-tokens)", cut, len(outputs))


class Generator:
    def __init__(
        self, model: Model, settings: DecodeSettings, sampling: Sampling | None = None, beams: int = 1
    ) -> None:
        self.beams = beams
        self.model, self.settings, self.sampling = model, settings, sampling or Sampling()
        self.tokenizer, self.prompter = model.tokenizer, model.prompter
        self._fallbacks: dict[str, str] = {}
        self._keeps_engine = False
        self._kept: Engine | None = None

    def engine(self) -> Engine:
        """Asked for only where there is work: a resumed run may have nothing left to load the model for."""
        if self._kept:
            return self._kept
        network, gigabytes = self.model.inference_network(), self.settings.cache_gb
        cache_bytes = int(gigabytes * 2**30) if gigabytes else default_cache_bytes(self.model.ranks.device)
        scale, softcap = network.config.logit_scale, network.config.final_logit_softcapping
        sampler = Sampler(network.head, self.tokenizer.known_ids, self.sampling, scale, softcap, network.head_bias)
        kind = BeamEngine if self.beams > 1 else Engine
        engine = kind(network, sampler, self.tokenizer.stop_ids, cache_bytes, self._note_fallback, self._keeps_engine)
        if "graphs" in self._fallbacks:
            engine.capture = None
        self._kept = engine if self._keeps_engine else None
        return engine

    @contextmanager
    def _one_engine(self) -> Iterator[None]:
        """All decoding inside shares one cache and one set of graphs."""
        self._keeps_engine, evictable[self] = True, None
        try:
            yield
        finally:
            self._keeps_engine = False
            self._drop_engine()

    def _drop_engine(self) -> None:
        if self._kept:
            self._kept.close()
        self._kept = None

    def evict_unless_fits(self, needed_bytes: float) -> None:
        """To MBR's metric, which scores between two waves."""
        if self._kept and not has_room(self.model.ranks.device, needed_bytes):
            self._drop_engine()

    def _note_fallback(self, name: str, message: str) -> None:
        if name == "graphs" and self.model.settings.backend == "triton":
            raise UserError(f"pass --backend auto, not triton, to go on: {message}")
        self._fallbacks[name] = message

    def record(self) -> dict[str, Any]:
        """For run.json: the kernels, and what could not be used so far."""
        return self.model.check_kernels().record({"fallbacks": self._fallbacks})

    def require_same_texts(self, sentences: Sequence[Sentence]) -> None:
        """Before the ranks share out the writing of the prompts."""
        if self.model.ranks.size > 1:
            documents = list(dict.fromkeys(sentence.document for sentence in sentences))
            texts = documents, [sentence.name for sentence in sentences], self.model.prompting.model_dump(mode="json")
            self.model.ranks.require_same([("the corpus or its prompts", digest(texts))])

    def tasks(self, wanted: Sequence[Wanted]) -> list[Task]:
        return self.model.ranks.map_shards(wanted, partial(make_tasks, self.model, self.settings))

    def as_finished(self, tasks: Sequence[Task], numbers: Sequence[int]) -> Iterator[tuple[int, list[Translation]]]:
        """The translations of the tasks with these numbers, in the order in which they finish."""
        engine = self.engine()
        advice = f"lower --cache-gb (now {engine.cache_bytes / 2**30:.3g}), --context-tokens or --max-new-tokens"
        advice += ", or use fewer --beams" * (self.beams > 1)
        with out_of_memory_advice(advice):
            for place, outputs in engine.generate([tasks[number].request for number in numbers]):
                yield numbers[place], [Translation(self.tokenizer.decode(t).strip(), cut) for t, cut in outputs]

    def _keys(self, model_keys: Iterable[str], tasks: Sequence[Task]) -> Iterator[str]:
        for model_key in model_keys:
            for prompt, request, _ in tasks:
                yield digest([model_key, repr(self.sampling), [prompt, request.limit, request.seeds]])

    def _run(self, tasks: Sequence[Task], journal: Journal, description: str) -> list[list[Translation]]:
        keys = list(self._keys([self.model.journal_key], tasks))
        former = self._keys(legacy.former_model_keys(self.model, for_generation=True), tasks)
        told, work = set(self._fallbacks), partial(self.as_finished, tasks)
        results = journal.map(keys, work, description, "prompt", former, partial(expected_rows, tasks))
        for fallbacks in self.model.ranks.gather(self._fallbacks):
            self._fallbacks = fallbacks | self._fallbacks
        for name in sorted(self._fallbacks.keys() - told):
            log.warning("%s", self._fallbacks[name])
        return [[Translation(*output) for output in outputs] for outputs in results]

    def run(self, tasks: Sequence[Task], journal: Journal, description: str) -> list[list[Translation]]:
        """Each task's translations, over all ranks, without redoing what the journal holds."""
        translations = self._run(tasks, journal, description)
        _count_cut_off([output for outputs in translations for output in outputs])
        return translations

    def _one_each(self, asked: Sequence[tuple[Sentence, Condition]], journal: Journal, label: str) -> list[Translation]:
        # A lane for each beam, which also gives each number of beams its own keys in the journal.
        tasks = self.tasks([(sentence, condition, (None,) * self.beams) for sentence, condition in asked])
        return [output for (output,) in self._run(tasks, journal, label)]

    def translate(
        self, sentences: Sequence[Sentence], conditions: Sequence[Condition], journal: Journal
    ) -> dict[Condition, list[Translation]]:
        """Under each condition, a translation of each sentence, on one line. An empty source gets an empty one.

        The conditions share their batches. With target context, a sentence waits for its predecessor's translation
        under `ctx`, so the documents advance side by side, in waves.
        """
        self.require_same_texts(sentences)
        if feeds_back := "ctx" in conditions and self.model.prompting.target_before:
            sentences = with_references(sentences, [None] * len(sentences))  # none may leak into a prompt
        waves = defaultdict[int, list[tuple[int, Condition]]](list)
        for number, sentence in enumerate(sentences):
            for condition in conditions if sentence.src.strip() else ():
                waves[sentence.index if feeds_back and condition == "ctx" else 0].append((number, condition))
        translations = {condition: [Translation("", False)] * len(sentences) for condition in conditions}
        with self._one_engine() if len(waves) > 1 else nullcontext():
            for place, wave in sorted(waves.items()):
                label = f"translate ({', '.join(conditions)}{f'; wave {place + 1}' * bool(feeds_back)})"
                outputs = self._one_each([(sentences[number], condition) for number, condition in wave], journal, label)
                for (number, condition), output in zip(wave, outputs, strict=True):
                    sentence, text = sentences[number], one_line(output.text)
                    translations[condition][number] = output._replace(text=text)
                    if feeds_back and condition == "ctx":
                        sentence.document[sentence.index] = sentence.segment._replace(ref=text)
        _count_cut_off([output for outputs in translations.values() for output in outputs])
        return translations
