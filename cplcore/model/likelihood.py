"""How likely the model finds given translations, from the packed pass."""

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
_MOST_ANSWERS = 32  # in one tree, which is never split between passes
_Answers = tuple[Prompt, list[str]]  # a prompt and its answers


def _batches(
    model: Model, trees: Sequence[_Answers], cut_off: bool, numbers: list[int]
) -> Iterator[dict[int, list[Completion]]]:
    batch: dict[int, list[Completion]] = {}
    tokens, positions = 0, model.config.max_positions
    # Sorted, so that prompts that start alike share their start.
    for number in sorted(numbers, key=lambda number: [turn["content"] for turn in as_messages(trees[number][0])]):
        (prompt,) = model.tokenizer.encode_prompts([trees[number][0]])
        answers = model.tokenizer.encode_answers(trees[number][1], cut_off)
        if (longest := model.tokenizer.positions(prompt, max(map(len, answers)) - 1)) > positions:
            start = max(trees[number][1], key=len)[:40]
            raise UserError(f"with its prompt, {start!r}... has {longest} tokens; the model has {positions}")
        size = len(prompt) + sum(map(len, answers))
        if batch and tokens + size > BATCH_TOKENS:
            yield batch
            batch, tokens = {}, 0
        batch[number] = [Completion(prompt, answer) for answer in answers]
        tokens += size
    yield batch


def _summed(
    model: Model, trees: Sequence[_Answers], cut_off: bool, numbers: list[int]
) -> Iterator[tuple[int, list[float]]]:
    packed_pass = PackedPass(model.inference_network())
    for batch in _batches(model, trees, cut_off, numbers):
        completions = [completion for own in batch.values() for completion in own]
        with torch.inference_mode(), out_of_memory_advice("lower --cache-gb or --context-tokens"):
            sums = iter(packed_pass(packed_pass.network.pack(completions, model.ranks.device)).double().sum(1).tolist())
        for number, own in batch.items():
            yield number, [next(sums) for _ in own]


def answer_logprobs(
    model: Model, journal: Journal, completions: Sequence[tuple[Prompt, str]], description: str, cut_off: bool = False
) -> NDArray[np.float64]:
    """The summed log-probability of each (prompt, answer), end of turn included unless they were `cut_off`.

    Each distinct one is computed once, so equal texts tie exactly, whatever their batches.
    """
    answers = defaultdict(set)
    for prompt, answer in completions:
        answers[prompt].add(answer)
    whole = ((prompt, sorted(own)) for prompt, own in answers.items())
    trees = [(prompt, own[i : i + _MOST_ANSWERS]) for prompt, own in whole for i in range(0, len(own), _MOST_ANSWERS)]

    def keys(model_keys: Iterable[str]) -> Iterator[str]:
        return (digest(["logprobs", key, tree, *["cut off"] * cut_off]) for key in model_keys for tree in trees)

    former_keys = keys(legacy.former_model_keys(model, for_generation=False))
    work = partial(_summed, model, trees, cut_off)
    results = journal.map(list(keys([model.journal_key])), work, description, "prompt", former_keys)
    found = {
        (prompt, answer): value
        for (prompt, own), values in zip(trees, results, strict=True)
        for answer, value in zip(own, values, strict=True)
    }
    return np.array([found[completion] for completion in completions], np.float64)
