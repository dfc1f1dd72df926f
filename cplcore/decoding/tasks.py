"""What to decode for a sentence, and what that will cost."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cplcore.corpus.corpus import Sentence
from cplcore.decoding.outputs import Request
from cplcore.decoding.sharing import in_trie_order
from cplcore.method import Condition
from cplcore.model.model import Model
from cplcore.prompts.tokens import Prompt
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import digest
from cplcore.settings import DecodeSettings

LENGTH_ALLOWANCE = 32  # tokens on top of --length-ratio, for short sources
_USUAL_LENGTH_RATIO = 1.5  # of German to English in Qwen3's tokens. Only the ranks' balance depends on it
Wanted = tuple[Sentence, Condition, tuple[int | None, ...]]  # with a seed for each output


class Task(NamedTuple):
    prompt: Prompt
    request: Request
    source_tokens: int


def sample_seed(seed: int, sentence: Sentence, condition: Condition, number: int) -> int:
    return int(digest([seed, sentence.doc, sentence.index, condition, number]), 16)


def make_tasks(model: Model, settings: DecodeSettings, wanted: Sequence[Wanted]) -> list[Task]:
    prompts = [model.prompter.prompt(sentence, condition) for sentence, condition, _ in wanted]
    sources = model.tokenizer.encode_texts([sentence.src for sentence, *_ in wanted])
    tasks, tokenizer, config = [], model.tokenizer, model.config
    positions = config.max_positions
    encoded = zip(wanted, prompts, tokenizer.encode_prompts(prompts), sources, strict=True)
    for (sentence, _, seeds), prompt, tokens, source in encoded:
        if tokenizer.positions(tokens, 1) > positions:
            raise UserError(
                f"the prompt of sentence {sentence.name} has {tokenizer.positions(tokens, 0)} tokens; the model has "
                f"{positions}. Shorten the sentence{', or lower --context-tokens' * config.follows_instructions}"
            )
        limit = settings.max_new_tokens or math.ceil(settings.length_ratio * len(source)) + LENGTH_ALLOWANCE
        limit = min(limit, positions - tokenizer.answer_start(tokens))
        tasks.append(Task(prompt, Request(tokens, limit, seeds, tokenizer.forced_tokens), len(source)))
    return tasks


def expected_rows(tasks: Sequence[Task], numbers: Sequence[int]) -> list[float]:
    """That each of these tasks will send through the model, where prompts that start alike are read together."""
    unshared = dict(in_trie_order({number: tasks[number].request.prompt for number in numbers}))

    def output_rows(task: Task) -> float:
        return len(task.request.seeds) * min(task.request.limit, _USUAL_LENGTH_RATIO * task.source_tokens + 1)

    return [unshared[number] + output_rows(tasks[number]) for number in numbers]
