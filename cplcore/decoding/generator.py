"""From sentences to translated text, over all ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from cplcore.corpus.corpus import Sentence, with_references
from cplcore.decoding.engine import Engine, Request
from cplcore.decoding.sampler import Sampler, Sampling
from cplcore.decoding.settings import DecodeSettings
from cplcore.model.model import Model
from cplcore.prompts.settings import Condition
from cplcore.runtime.devices import usable_gpu_bytes
from cplcore.runtime.errors import UserError, log, out_of_memory_advice
from cplcore.runtime.files import digest
from cplcore.runtime.journal import Journal
from cplcore.runtime.text import one_line

LENGTH_ALLOWANCE = 32  # tokens on top of --length-ratio, for short sources
CPU_CACHE_BYTES = 2 * 2**30
_GPU_CACHE_SHARE = 0.7  # of the memory that the weights leave; activations and logits need the rest
_WINDOW = 4096  # prompts that are tokenised and sorted together


class Task(NamedTuple):
    prompt: str
    limit: int
    seeds: tuple[int | None, ...]


class Translation(NamedTuple):
    text: str
    cut_off: bool


def sample_seed(seed: int, sentence: Sentence, condition: Condition, number: int) -> int:
    return int(digest([seed, sentence.doc, sentence.index, condition, number]), 16)


def default_cache_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return CPU_CACHE_BYTES
    return int(_GPU_CACHE_SHARE * (usable_gpu_bytes(device) - torch.cuda.memory_allocated(device)))


def _count_cut_off(outputs: list[Translation]) -> None:
    if cut := sum(output.cut_off for output in outputs):
        log.warning("%d of %d outputs hit the length cap (see --length-ratio, --max-new-tokens)", cut, len(outputs))


class Generator:
    def __init__(self, model: Model, settings: DecodeSettings, sampling: Sampling | None = None) -> None:
        self.model, self.settings, self.sampling = model, settings, sampling or Sampling()
        self.tokenizer, self.prompter = model.tokenizer, model.prompter
        _ = self.prompter.languages  # so that a missing one is named before any work

    def engine(self) -> Engine:
        """Asked for only where there is work: a resumed run may have nothing left to load the model for."""
        decoder, gigabytes = self.model.loaded.for_inference(), self.settings.cache_gb
        cache_bytes = int(gigabytes * 2**30) if gigabytes else default_cache_bytes(self.model.ranks.device)
        sampler = Sampler(decoder.head, self.tokenizer.known_ids, self.sampling)
        return Engine(decoder, sampler, self.tokenizer.stop_ids, cache_bytes)

    def task(self, sentence: Sentence, condition: Condition, seeds: Sequence[int | None] = (None,)) -> Task:
        """The tokens are counted here, so that a prompt too long fails early, but only its text is kept."""
        name, prompt = sentence.name, self.prompter.prompt(sentence, condition)
        (source_tokens,) = self.tokenizer.encode_texts([sentence.src])
        (prompt_tokens,) = self.tokenizer.encode_prompts([prompt])
        by_source = math.ceil(self.settings.length_ratio * len(source_tokens)) + LENGTH_ALLOWANCE
        positions = self.model.source.config.max_positions
        if len(prompt_tokens) >= positions:
            raise UserError(f"the prompt of sentence {name} has {len(prompt_tokens)} tokens; the model has {positions}")
        limit = min(self.settings.max_new_tokens or by_source, positions - len(prompt_tokens))
        return Task(prompt, limit, tuple(seeds))

    def as_finished(self, tasks: Sequence[Task], numbers: Sequence[int]) -> Iterator[tuple[int, list[Translation]]]:
        """The translations of the tasks with these numbers, in the order in which they finish."""
        engine = self.engine()
        for start in range(0, len(numbers), _WINDOW):
            window = numbers[start : start + _WINDOW]
            prompts = self.tokenizer.encode_prompts([tasks[number].prompt for number in window])
            requests = [Request(p, tasks[n].limit, tasks[n].seeds) for p, n in zip(prompts, window, strict=True)]
            with out_of_memory_advice(f"lower --cache-gb (now {engine.cache_bytes / 2**30:.3g})"):
                for place, outputs in engine.generate(requests):
                    yield window[place], [Translation(self.tokenizer.decode(t).strip(), cut) for t, cut in outputs]

    def _keys(self, model_key: str, tasks: Sequence[Task]) -> Iterator[str]:
        return (digest([model_key, repr(self.sampling), task]) for task in tasks)

    def _keys_in_release_1(self, tasks: Sequence[Task]) -> Iterator[str]:
        """None where that release was wrong: it ignored a tied model's own head, and left a template's thought open."""
        model = self.model
        now, then = (
            own.encode_prompts(["a"])[0].tolist() for own in (self.tokenizer, self.tokenizer.as_in_release_1())
        )
        if now == then and model.source.weights.config == model.source.config:
            key = digest([model.fingerprints, model.prompting.chat_template, str(model.loaded.dtype)])
            yield from self._keys(key, tasks)

    def _run(self, tasks: Sequence[Task], journal: Journal, description: str) -> list[list[Translation]]:
        keys, former = list(self._keys(self.model.journal_key, tasks)), self._keys_in_release_1(tasks)
        results = journal.map(keys, partial(self.as_finished, tasks), description, "prompt", former)
        return [[Translation(*output) for output in outputs] for outputs in results]

    def run(self, tasks: Sequence[Task], journal: Journal, description: str) -> list[list[Translation]]:
        """Each task's translations, over all ranks, without redoing what the journal holds."""
        translations = self._run(tasks, journal, description)
        _count_cut_off([output for outputs in translations for output in outputs])
        return translations

    def translate(self, sentences: Sequence[Sentence], condition: Condition, journal: Journal) -> list[Translation]:
        """Greedy translations, in order and each on one line. An empty source gets an empty one."""
        translations = [Translation("", False)] * len(sentences)
        wanted = [number for number, sentence in enumerate(sentences) if sentence.src.strip()]
        waves = {0: wanted}
        if feeds_back := condition == "ctx" and self.model.prompting.target_before:
            # Each sentence waits for its predecessor's translation, so the documents advance side by side.
            # No reference may leak into a prompt.
            sentences, waves = with_references(sentences, [None] * len(sentences)), defaultdict(list)
            for number in wanted:
                waves[sentences[number].index].append(number)
        for place, numbers in sorted(waves.items()):
            label = (
                f"translate ({condition}, segment {place + 1} of each document)"
                if feeds_back
                else f"translate ({condition})"
            )
            tasks = [self.task(sentences[number], condition) for number in numbers]
            for number, (output,) in zip(numbers, self._run(tasks, journal, label), strict=True):
                translations[number], sentence = output._replace(text=one_line(output.text)), sentences[number]
                if feeds_back:
                    sentence.document[sentence.index] = sentence.segment._replace(ref=translations[number].text)
        _count_cut_off(translations)
        return translations
