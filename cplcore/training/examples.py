"""Examples, tokenised once and grouped by sentence."""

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

ALONE, _UNKNOWN = Ranks(), Direction()


class TextExample(NamedTuple):
    """A pair, as two (prompt, answer) texts with the chosen first, or one such text for SFT."""

    sentence: str
    kind: str
    sides: tuple[tuple[Any, str], ...]
    beta: float = 0.0
    rejected_cut_off: bool = False
    direction: Direction = _UNKNOWN


class Example(NamedTuple):
    """An example, as indices into its group's completions."""

    kind: str
    indices: tuple[int, ...]
    beta: float = 0.0


@dataclass(frozen=True, slots=True)
class Group:
    """Examples that stay in one forward pass, because they share prompts and answers."""

    name: str
    completions: list[Completion]
    examples: list[Example]
    tokens: int  # once packed
    run: int | None = None  # with --shuffle runs, a number that it has in common with its neighbours
    direction: Direction = _UNKNOWN
    weight: float = 1.0  # times an epoch

    @property
    def document(self) -> str:
        return self.name.rpartition("#")[0]


def _with_own_completions(
    terms: Sequence[Example], completions: Sequence[Completion]
) -> tuple[list[Completion], list[Example]]:
    """Those of the completions that the terms name, and the terms as indices into these."""
    places = {side: place for place, side in enumerate(dict.fromkeys(side for term in terms for side in term.indices))}
    own = [completions[side] for side in places]
    return own, [term._replace(indices=tuple(places[side] for side in term.indices)) for term in terms]


def concatenate_groups(groups: Iterable[Group]) -> tuple[list[Completion], list[Example]]:
    """Return all the groups' completions, and their examples with indices into that one list."""
    completions: list[Completion] = []
    examples = []
    for group in groups:
        for example in group.examples:
            examples.append(example._replace(indices=tuple(len(completions) + index for index in example.indices)))
        completions += group.completions
    return completions, examples


def halves(group: Group) -> list[Group]:
    middle = len(group.examples) // 2
    parts = (
        _with_own_completions(terms, group.completions) for terms in (group.examples[:middle], group.examples[middle:])
    )
    return [Group(group.name, own, terms, packed_tokens(own)) for own, terms in parts]


def _tokenised(
    examples: Sequence[TextExample], tokenizer: ModelTokenizer, ranks: Ranks
) -> tuple[list[Example], list[Completion]]:
    """A term for each example, and the distinct completions that the terms name."""
    places: dict[tuple[Any, str, bool], int] = {}
    terms = []
    for example in examples:
        sides = (
            (*side, cut_off) for side, cut_off in zip(example.sides, (False, example.rejected_cut_off), strict=False)
        )
        terms.append(Example(example.kind, tuple(places.setdefault(side, len(places)) for side in sides), example.beta))
    prompts = list(dict.fromkeys(prompt for prompt, _, _ in places))
    prompt_tokens = dict(zip(prompts, ranks.map_shards(prompts, tokenizer.encode_prompts), strict=True))
    answer_tokens = {}
    for cut_off in (False, True):
        answers = list(dict.fromkeys(answer for _, answer, is_cut_off in places if is_cut_off == cut_off))
        encoded = ranks.map_shards(answers, partial(tokenizer.encode_answers, cut_off=cut_off))
        answer_tokens[cut_off] = dict(zip(answers, encoded, strict=True))
    return terms, [Completion(prompt_tokens[p], answer_tokens[cut_off][a]) for p, a, cut_off in places]


def group_examples(
    examples: Sequence[TextExample],
    tokenizer: ModelTokenizer,
    max_length: int,
    most_together: int | None = None,
    ranks: Ranks = ALONE,
) -> tuple[list[Group], int]:
    """The groups, and the number of examples dropped for their length. No text is ever cut.

    The examples of a sentence that has more than `most_together` each go alone. All ranks must bring the same.
    """
    terms, completions = _tokenised(examples, tokenizer, ranks)
    lengths = [tokenizer.positions(prompt, len(answer)) for prompt, answer in completions]
    kept = [
        (example.sentence, term)
        for example, term in zip(examples, terms, strict=True)
        if all(lengths[side] <= max_length for side in term.indices)
    ]
    sizes, members = Counter(sentence for sentence, _ in kept), defaultdict(list)
    for number, (sentence, term) in enumerate(kept):
        members[sentence, number if most_together and sizes[sentence] > most_together else None].append(term)
    parts = [_with_own_completions(own, completions) for own in members.values()]
    tokens = ranks.map_shards(parts, lambda some: [packed_tokens(own) for own, _ in some])
    directions = {example.sentence: example.direction for example in examples}
    groups = [
        Group(name, *part, count, direction=directions[name])
        for (name, _), part, count in zip(members, parts, tokens, strict=True)
    ]
    return groups, len(examples) - len(kept)


def group_texts(
    texts: Sequence[tuple[str, str]], tokenizer: ModelTokenizer, max_length: int, ranks: Ranks
) -> tuple[list[Group], int]:
    """As `group_examples`, for named plain texts, of which every token but the first is scored."""
    encoded = ranks.map_shards([text for _, text in texts], tokenizer.encode_documents)
    groups = [
        Group(name, [Completion(tokens[:1], tokens[1:])], [Example("text", (0,))], len(tokens) - 1)
        for (name, _), tokens in zip(texts, encoded, strict=True)
        if len(tokens) <= max_length
    ]
    return groups, len(texts) - len(groups)


def completion_key(completion: Completion) -> str:
    return hashlib.sha256(
        np.int32(len(completion.prompt)).tobytes() + np.concatenate(completion).tobytes()
    ).hexdigest()[:24]


def count_examples(groups: Iterable[Group]) -> int:
    return sum(len(group.examples) for group in groups)


def fingerprint(groups: Iterable[Group]) -> str:
    """Changes when any token that training would see does."""
    summary = hashlib.sha256()
    for group in groups:
        summary.update(repr([tuple(term) for term in group.examples]).encode())
        for prompt, answer in group.completions:
            summary.update(prompt.tobytes() + b"|" + answer.tobytes() + b";")
    return summary.hexdigest()[:16]
