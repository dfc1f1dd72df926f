"""The data of a GRPO step: outputs sampled from the adapter that is being trained, scored by the metric.

The loss is in `method.py`, and the step is the same as for any other objective.
"""

import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
import torch

from cplcore.corpus.corpus import Corpus, Sentence, no_references
from cplcore.corpus.reading import check_language_labels
from cplcore.decoding.engine import bytes_per_slot
from cplcore.decoding.generator import Generator, Task, expected_tokens
from cplcore.decoding.sampler import Sampling
from cplcore.decoding.scheduler import Decoded
from cplcore.method import CONDITIONS, Condition, group_advantages
from cplcore.metrics.custom import code_digest
from cplcore.metrics.loading import MetricChoice
from cplcore.metrics.ranking import load_ranking_metric, try_metric
from cplcore.model.model import Model
from cplcore.model.packing import Completion, packed_tokens
from cplcore.preference.candidates import usable_sentences
from cplcore.preference.selection import reason_to_remove
from cplcore.runtime.errors import UserError, log, out_of_memory_advice
from cplcore.runtime.files import digest
from cplcore.runtime.journal import Journal
from cplcore.settings import CorpusFiles, TrainAndTranslateSettings
from cplcore.training.data import TrainingData
from cplcore.training.examples import Example, Group
from cplcore.training.schedule import Plan
from cplcore.training.trainer import Trainer

_CACHE_SHARE = 1 / 3  # of what decoding alone would take: here the cache stays beside training's activations
_IDLE_STEPS_TO_WARN = 3
_GRAPH_BYTES = 2**30  # allowed for the CUDA graphs' memory pool, which holds a chunk of logits


@dataclass(frozen=True, slots=True, kw_only=True)
class SentenceGroup(Group):
    """A sentence before it is sampled. It counts as one example, and its answers are its reference, or empty."""

    sentence: Sentence
    tasks: dict[Condition, Task]


class _Prompt(NamedTuple):
    sentence: Sentence
    condition: Condition
    task: Task


class Rollouts:
    """Samples and scores each step's outputs. Every rank makes the same calls, does its share, and gets all results.

    Making one reads the corpora and checks the metric, and loads no weights.
    """

    def __init__(
        self, model: Model, sources: Sequence[TrainingData], metric: MetricChoice, settings: TrainAndTranslateSettings
    ) -> None:
        self.model, self.ranks, self._choice = model, model.ranks, metric
        self._idle_steps = 0  # in a row, in which no group had a better and a worse output
        self.settings = settings = settings.with_defaults(model.prompting.languages_and_termbase)
        files = [source for source in sources if isinstance(source, CorpusFiles)]
        check_language_labels([corpus.with_adapter_languages(model.prompting.languages) for corpus in files])
        self.corpora = list(map(model.read_corpus, sources))
        self.metric = load_ranking_metric(metric, settings, self.ranks, list(chain(*self.corpora)), consensus=False)
        self.generator = Generator(model, settings, Sampling(settings.temperature))

    def read(self, corpus: Corpus) -> tuple[list[Group], int]:
        """Return a group for each of a corpus's sentences, and how many were dropped for a prompt that is too long."""
        if self.metric.needs_reference and all(sentence.ref is None for sentence in corpus):
            raise UserError(f"{no_references(corpus.name)}; or use a --metric that needs none, such as cometkiwi")
        sentences = usable_sentences(corpus, self.metric.needs_reference)
        conditions, tokenizer = self.model.conditions_for(corpus, self.settings), self.model.tokenizer
        self.generator.require_same_texts(sentences)
        tasks = iter(self.generator.tasks([(s, condition, ()) for s in sentences for condition in conditions]))
        references = self.ranks.map_shards([sentence.ref or "" for sentence in sentences], tokenizer.encode_answers)
        groups: list[Group] = []
        for sentence, reference in zip(sentences, references, strict=True):
            by_condition = {condition: self._within_max_length(next(tasks)) for condition in conditions}
            if all(task.request.limit > 0 for task in by_condition.values()):
                answer = reference if sentence.segment.is_complete else reference[:0]
                completions = [Completion(task.request.prompt, answer) for task in by_condition.values()]
                example, tokens = Example(conditions[-1], tuple(range(len(conditions)))), packed_tokens(completions)
                contents = sentence.name, completions, [example], tokens
                groups.append(SentenceGroup(*contents, None, sentence.direction, sentence=sentence, tasks=by_condition))
        return groups, len(sentences) - len(groups)

    def _within_max_length(self, task: Task) -> Task:
        request = task.request
        limit = min(request.limit, self.settings.max_length - self.model.tokenizer.answer_start(request.prompt))
        return task._replace(request=request._replace(limit=limit))

    @property
    def fingerprints(self) -> dict[str, str]:
        """Hashes of what decides the rewards, besides the plan's tokens. A user's code has a key of its own."""
        rows = [(s.src, s.ref, s.fields if self.metric.needs_columns else None) for s in chain(*self.corpora)]
        lengths = self.settings.max_new_tokens, self.settings.length_ratio
        signature, *code = re.split(r"\|(?:file|imports):(\w+)", self.metric.signature)
        inputs = {"rewarded_data": [rows, lengths], "metric": [signature, *code[1::2]]}
        inputs["metric_code"] = [code_digest(self._choice)] if callable(self._choice) else code[::2]
        return {name: digest(value)[:16] for name, value in inputs.items() if value}

    # ---- Before the first step ----

    def try_metric(self, plan: Plan) -> None:
        """Score one sentence, so that a broken metric fails before the model loads. Its weights stay on the device."""
        try_metric(self.metric, _prompts(plan.groups[:1])[0].sentence)

    def attach(self, trainer: Trainer, plan: Plan) -> None:
        """Make the engine that decodes with the trainer's network, and shrink the micro-batches to leave it room."""
        network, device = trainer.network, self.ranks.device
        with self.model.using_training_network(network):
            self.engine = engine = self.generator.engine()
        if not self.settings.cache_gb:  # no more than a rank's share of a step can need
            sample = partial(_with_seeds, seeds=range(self.settings.samples))
            requests = (sample(prompt.task).request for prompt in _prompts(plan.groups))
            needs = sorted(request.slots_needed(engine.limits.steps_per_sync) for request in requests)
            share = math.ceil(len(CONDITIONS) * plan.batch_size / self.ranks.size)
            slot_bytes = bytes_per_slot(network.config, network.head.dtype)
            allowed = int(engine.cache_bytes * (_CACHE_SHARE if device.type == "cuda" else 1))
            engine.cache_bytes = min(max(allowed, needs[-1] * slot_bytes), sum(needs[-share:]) * slot_bytes)
        held = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
        metric_bytes = max(0, held - sum(weight.nbytes for weight in chain(network.parameters(), network.buffers())))
        trainer.reserve_memory(engine.cache_bytes + _GRAPH_BYTES + metric_bytes)

    def close(self) -> None:
        self.engine.close()
        self.metric.release()

    # ---- A step ----

    def __call__(self, sentences: list[Group], step: int) -> tuple[list[Group], dict[str, float]]:
        """Return a group of scored samples for each prompt of these sentences, and their line in metrics.jsonl."""
        prompts, started = _prompts(sentences), time.perf_counter()
        samples = self._sample(prompts, step)
        sampled = time.perf_counter()
        scored = self.ranks.map_shards(list(zip(prompts, samples, strict=True)), self._score)
        seconds = {"sample_seconds": sampled - started, "score_seconds": time.perf_counter() - sampled}

        groups, statistics = [], []
        for (sentence, condition, task), outputs, (scores, faults) in zip(prompts, samples, scored, strict=True):
            rewards, advantages = group_advantages(scores, faults)
            completions = [Completion(task.request.prompt, np.array(output.tokens, np.int32)) for output in outputs]
            examples = [Example(condition, (index,), advantage=value) for index, value in enumerate(advantages)]
            groups.append(Group(sentence.name, completions, examples, packed_tokens(completions)))
            statistics.append({
                "reward": fmean(rewards),
                "reward_std": stdev(rewards),
                "equal_rewards": min(rewards) == max(rewards),
                "output_tokens": fmean(len(output.tokens) for output in outputs),
                "cut_off": fmean(output.cut_off for output in outputs),
                "faulty": fmean(faults),
            })  # fmt: skip
        metrics = {name: fmean(row[name] for row in statistics) for name in statistics[0]}
        for condition in CONDITIONS:
            pairs = zip(prompts, statistics, strict=True)
            if rewards := [row["reward"] for prompt, row in pairs if prompt.condition == condition]:
                metrics[f"{condition}/reward"] = fmean(rewards)
        self._idle_steps = self._idle_steps + 1 if metrics["equal_rewards"] == 1 else 0
        if self._idle_steps == _IDLE_STEPS_TO_WARN:
            log.warning(
                "for %d steps, all outputs of each prompt have had equal rewards, so --metric teaches nothing. "
                "%.0f%% of them are faulty, and %.0f%% were cut off",
                *(self._idle_steps, 100 * metrics["faulty"], 100 * metrics["cut_off"]),
            )
        return groups, metrics | seconds

    def _sample(self, prompts: list[_Prompt], step: int) -> list[list[Decoded]]:
        """An output's random numbers follow from its place in the run, whichever rank draws it."""
        settings, engine = self.settings, self.engine
        tasks = [
            _with_seeds(
                prompt.task, [int(digest([settings.seed, step, place, n]), 16) for n in range(settings.samples)]
            )
            for place, prompt in enumerate(prompts)
        ]

        def decode(indices: list[int]) -> Iterator[tuple[int, list[Decoded]]]:
            with out_of_memory_advice(f"lower --cache-gb (now {engine.cache_bytes / 2**30:.3g}) or --samples"):
                for number, outputs in engine.generate([tasks[index].request for index in indices], keep_open=True):
                    yield indices[number], outputs
            engine.release_weights()

        keys, journal = list(map(str, range(len(tasks)))), Journal(None, self.ranks, shown=False)
        samples = journal.map(keys, decode, "sample", "prompt", costs=partial(expected_tokens, tasks))
        self.generator.report_fallbacks()
        return samples

    def _score(self, shard: Sequence[tuple[_Prompt, list[Decoded]]]) -> list[tuple[list[float], list[bool]]]:
        """Return the scores of each prompt's outputs, and which of them are no sound translation."""
        if not shard:
            return []
        sentences, texts, faults = [], [], []
        for (sentence, *_), outputs in shard:
            for tokens, cut_off in outputs:
                sentences.append(sentence)
                texts.append(self.model.tokenizer.decode(tokens if cut_off else tokens[:-1]).strip())
                faults.append(cut_off or bool(reason_to_remove(texts[-1], sentence.src, sentence.ref, self.settings)))
        scores = self.metric.score_candidates(sentences, texts)[self.metric.name]
        unread, size = (iter(scores), iter(faults)), self.settings.samples
        return [(list(islice(unread[0], size)), list(islice(unread[1], size))) for _ in shard]


def _prompts(groups: Sequence[Group]) -> list[_Prompt]:
    sentences = [group for group in groups if isinstance(group, SentenceGroup)]
    return [_Prompt(group.sentence, condition, task) for group in sentences for condition, task in group.tasks.items()]


def _with_seeds(task: Task, seeds: Sequence[int]) -> Task:
    return task._replace(request=task.request._replace(seeds=seeds, keeps_stop_token=True))


def expected_groups(sentences: list[Group], samples: int) -> list[Group]:
    """Return what sampling would give if all outputs differed, and were as long as the reference or else the source."""
    groups = []
    for group in sentences:
        for sentence, condition, task in _prompts([group]):
            length = len(group.completions[0].answer) or task.source_tokens + 1
            completions = [Completion(task.request.prompt, np.full(length, n, np.int32)) for n in range(samples)]
            examples = [Example(condition, (index,)) for index in range(samples)]
            groups.append(Group(sentence.name, completions, examples, packed_tokens(completions)))
    return groups
