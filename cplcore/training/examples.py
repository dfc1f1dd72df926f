"""Training examples, tokenised once and grouped by sentence."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cplcore.model.packing import Completion, packed_tokens
from cplcore.prompts.tokens import ModelTokenizer
from cplcore.runtime.ranks import Ranks
from cplcore.settings import Direction

SINGLE_RANK, _UNKNOWN_DIRECTION = Ranks(), Direction()


class TextExample(NamedTuple):
    """An example before it is tokenised."""

    sentence: str  # its name, as document#index
    kind: str
    completions: tuple[tuple[Any, str], ...]  # (prompt, answer): the chosen and the rejected, or just one in SFT
    beta: float = 0.0
    rejected_cut_off: bool = False
    direction: Direction = _UNKNOWN_DIRECTION


class Example(NamedTuple):
    """A tokenised example, as indices into its group's completions."""

    kind: str
    indices: tuple[int, ...]
    beta: float = 0.0
    advantage: float = 0.0  # in GRPO


@dataclass(frozen=True, slots=True)
class Group:
    """A sentence's examples. They stay in one forward pass, because they share prompts and answers."""

    name: str
    completions: list[Completion]
    examples: list[Example]
    tokens: int  # once packed
    run: int | None = None  # with --shuffle runs, it has this number in common with its neighbours
    direction: Direction = _UNKNOWN_DIRECTION
    weight: float = 1.0  # how often it comes in an epoch

    @property
    def document(self) -> str:
        return self.name.rpartition("#")[0]


def count_examples(groups: Iterable[Group]) -> int:
    return sum(len(group.examples) for group in groups)


def concatenate_groups(groups: Iterable[Group]) -> tuple[list[Completion], list[Example]]:
    """Return all the groups' completions, and their examples with indices into that one list."""
    completions: list[Completion] = []
    examples = []
    for group in groups:
        for example in group.examples:
            examples.append(example._replace(indices=tuple(len(completions) + index for index in example.indices)))
        completions += group.completions
    return completions, examples


def extract_examples(examples: list[Example], completions: list[Completion]) -> tuple[list[Completion], list[Example]]:
    """Return just the completions that the examples use, and the examples with indices into that shorter list."""
    used = dict.fromkeys(index for example in examples for index in example.indices)
    new_index = {old: new for new, old in enumerate(used)}
    renumbered = [example._replace(indices=tuple(new_index[old] for old in example.indices)) for example in examples]
    return [completions[index] for index in used], renumbered


# ---- From texts to groups. Every rank brings the same texts, and tokenises a shard of them ----


def group_examples(
    texts: Sequence[TextExample],
    tokenizer: ModelTokenizer,
    max_length: int,
    max_group_size: int | None = None,
    ranks: Ranks = SINGLE_RANK,
) -> tuple[list[Group], int]:
    """Return a group for each sentence, and the number of examples dropped as too long. No text is truncated.

    A sentence with more than `max_group_size` examples gets a group for each of them.
    """
    completions, examples = _tokenise(texts, tokenizer, ranks)
    lengths = [tokenizer.positions(prompt, len(answer)) for prompt, answer in completions]
    kept = [
        (text.sentence, example)
        for text, example in zip(texts, examples, strict=True)
        if all(lengths[index] <= max_length for index in example.indices)
    ]
    sizes, members = Counter(sentence for sentence, _ in kept), defaultdict(list)
    for number, (sentence, example) in enumerate(kept):
        goes_alone = max_group_size and sizes[sentence] > max_group_size
        members[sentence, number if goes_alone else None].append(example)
    contents = [extract_examples(together, completions) for together in members.values()]
    tokens = ranks.map_shards(contents, lambda shard: [packed_tokens(used) for used, _ in shard])
    directions = {text.sentence: text.direction for text in texts}
    groups = [
        Group(sentence, *content, count, direction=directions[sentence])
        for (sentence, _), content, count in zip(members, contents, tokens, strict=True)
    ]
    return groups, len(texts) - len(kept)


def _tokenise(
    texts: Sequence[TextExample], tokenizer: ModelTokenizer, ranks: Ranks
) -> tuple[list[Completion], list[Example]]:
    """Return the distinct completions, and each example as indices into them. No text is tokenised twice."""
    index_of: dict[tuple[Any, str, bool], int] = {}
    examples = []
    for text in texts:
        flagged = zip(text.completions, (False, text.rejected_cut_off), strict=False)
        indices = tuple(index_of.setdefault((*completion, cut_off), len(index_of)) for completion, cut_off in flagged)
        examples.append(Example(text.kind, indices, text.beta))
    prompts = list(dict.fromkeys(prompt for prompt, _, _ in index_of))
    prompt_tokens = dict(zip(prompts, ranks.map_shards(prompts, tokenizer.encode_prompts), strict=True))
    answer_tokens = {}
    for cut_off in (False, True):
        answers = list(dict.fromkeys(answer for _, answer, is_cut_off in index_of if is_cut_off == cut_off))
        encoded = ranks.map_shards(answers, partial(tokenizer.encode_answers, cut_off=cut_off))
        answer_tokens[cut_off] = dict(zip(answers, encoded, strict=True))
    return [Completion(prompt_tokens[p], answer_tokens[cut_off][a]) for p, a, cut_off in index_of], examples


def group_plain_texts(
    texts: Sequence[tuple[str, str]], tokenizer: ModelTokenizer, max_length: int, ranks: Ranks
) -> tuple[list[Group], int]:
    """Do as `group_examples` does, for each (name, text). Every token but the first is scored."""
    encoded = ranks.map_shards([text for _, text in texts], tokenizer.encode_documents)
    groups = [
        Group(name, [Completion(tokens[:1], tokens[1:])], [Example("text", (0,))], len(tokens) - 1)
        for (name, _), tokens in zip(texts, encoded, strict=True)
        if len(tokens) <= max_length
    ]
    return groups, len(texts) - len(groups)


# ---- Hashes. Runs store these, so they must not change ----


def completion_key(completion: Completion) -> str:
    prompt_length = np.int32(len(completion.prompt))
    return hashlib.sha256(prompt_length.tobytes() + np.concatenate(completion).tobytes()).hexdigest()[:24]


def fingerprint(groups: Iterable[Group]) -> str:
    """Return a hash of every example and token that training would see."""
    summary = hashlib.sha256()
    for group in groups:
        summary.update(repr([example[:3] for example in group.examples]).encode())
        for prompt, answer in group.completions:
            summary.update(prompt.tobytes() + b"|" + answer.tobytes() + b";")
    return summary.hexdigest()[:16]
