"""Scoring given answers: their log-probabilities under a model, from the packed pass."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from cplcore import legacy
from cplcore.model.model import Model
from cplcore.model.network import PackedPass
from cplcore.model.packing import Completion
from cplcore.prompts.tokens import Prompt, as_messages
from cplcore.runtime.errors import UserError, out_of_memory_advice
from cplcore.runtime.files import digest
from cplcore.runtime.journal import Journal

BATCH_TOKENS = 4096
_MAX_ANSWERS = 32  # in one group, which is never split between passes
_Group = tuple[Prompt, list[str]]  # a prompt and its answers


def answer_logprobs(
    model: Model, journal: Journal, completions: Sequence[tuple[Prompt, str]], description: str, cut_off: bool = False
) -> NDArray[np.float64]:
    """Return the summed log-probability of each (prompt, answer), with its end of turn unless they were `cut_off`.

    Each distinct completion is computed once, so equal texts tie exactly, whatever their batches.
    """
    by_prompt = defaultdict(set)
    for prompt, answer in completions:
        by_prompt[prompt].add(answer)
    groups: list[_Group] = []
    for prompt, distinct in by_prompt.items():
        answers = sorted(distinct)
        groups += [(prompt, answers[i : i + _MAX_ANSWERS]) for i in range(0, len(answers), _MAX_ANSWERS)]

    def keys(model_keys: Iterable[str]) -> Iterator[str]:
        suffix = ["cut off"] if cut_off else []
        return (digest(["logprobs", key, group, *suffix]) for key in model_keys for group in groups)

    former_keys = keys(legacy.former_model_keys(model, for_generation=False))
    work = partial(_score_groups, model, groups, cut_off)
    results = journal.map(list(keys([model.journal_key])), work, description, "prompt", former_keys)
    logprobs = {
        (prompt, answer): logprob
        for (prompt, answers), result in zip(groups, results, strict=True)
        for answer, logprob in zip(answers, result, strict=True)
    }
    return np.array([logprobs[completion] for completion in completions], np.float64)


def _score_groups(
    model: Model, groups: Sequence[_Group], cut_off: bool, indices: list[int]
) -> Iterator[tuple[int, list[float]]]:
    """Yield each of the `indices`, with the log-probabilities of that group's answers."""
    network = model.inference_network()
    for batch in _batches(model, groups, cut_off, indices):
        completions = [completion for group in batch.values() for completion in group]
        with torch.inference_mode(), out_of_memory_advice("lower --cache-gb or --context-tokens"):
            token_logprobs = PackedPass(network)(network.pack(completions, model.ranks.device))
            sums = iter(token_logprobs.double().sum(1).tolist())
        for index, group in batch.items():
            yield index, [next(sums) for _ in group]


def _batches(
    model: Model, groups: Sequence[_Group], cut_off: bool, indices: list[int]
) -> Iterator[dict[int, list[Completion]]]:
    """Tokenize the groups, and yield batches of them by index."""
    batch: dict[int, list[Completion]] = {}
    tokens, positions = 0, model.config.max_positions
    # Sorted, so that prompts that start alike share their start.
    for index in sorted(indices, key=lambda index: [turn["content"] for turn in as_messages(groups[index][0])]):
        prompt, answers = groups[index]
        (prompt_ids,) = model.tokenizer.encode_prompts([prompt])
        answer_ids = model.tokenizer.encode_answers(answers, cut_off)
        if (longest := model.tokenizer.positions(prompt_ids, max(map(len, answer_ids)) - 1)) > positions:
            start = max(answers, key=len)[:40]
            raise UserError(f"with its prompt, {start!r}... has {longest} tokens; the model has {positions}")
        size = len(prompt_ids) + sum(map(len, answer_ids))
        if batch and tokens + size > BATCH_TOKENS:
            yield batch
            batch, tokens = {}, 0
        batch[index] = [Completion(prompt_ids, ids) for ids in answer_ids]
        tokens += size
    yield batch
