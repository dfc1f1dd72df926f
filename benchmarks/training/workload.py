"""The pairs to measure on, and what they cost by arithmetic."""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from cplcore.method import CONDITIONS
from cplcore.model.hub import SMALL_FILES, local_folder
from cplcore.model.packing import Completion, packed_tokens
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.tokens import Tokens
from cplcore.prompts.wording import Prompter
from cplcore.settings import PromptSettings, TrainSettings
from cplcore.training.data import as_training_data, load_groups
from cplcore.training.examples import Example, Group, count_examples

# The completions are (winning condition, best), (winning, worst), (other, best) and (other, worst).
_SIDES = {"winner": (0, 1), "other": (2, 3), "cross-best": (0, 2), "cross-worst": (0, 3)}


def _regrouped(group: Group, terms: list[Example]) -> Group:
    used = sorted({side for term in terms for side in term.indices})
    completions = [group.completions[side] for side in used]
    terms = [term._replace(indices=tuple(map(used.index, term.indices))) for term in terms]
    return replace(group, completions=completions, examples=terms, tokens=packed_tokens(completions))


def built_in(sentences: int, vocabulary: int) -> list[Group]:
    """Random tokens with the lengths of WMT22's En-De news pairs under Qwen3's tokenizer."""
    chance = np.random.default_rng(0)

    def draw(count: float) -> Tokens:
        return chance.integers(vocabulary, size=max(1, round(count)), dtype=np.int32)

    opening, instruction, groups = draw(3), draw(19), []
    for number in range(sentences):
        answer = chance.lognormal(3.76, 0.47)
        source, context = 0.59 * answer + 11, min(257, chance.uniform(0, 440))
        prompts = {"sent": [opening, instruction, draw(source)], "ctx": [opening, draw(context + 19 + source)]}
        winner, other = map(str, chance.permutation(CONDITIONS))
        shared = {condition: draw(min(0.9, chance.exponential(0.23)) * answer) for condition in prompts}
        completions = [
            Completion(np.concatenate(prompts[c]), np.concatenate([shared[c], draw(answer - len(shared[c]))]))
            for c, _ in product((winner, other), range(2))
        ]
        kinds = chance.choice(list(_SIDES), chance.choice([1, 2, 3, 4], p=[0.12, 0.2, 0.25, 0.43]), replace=False)
        terms = [Example({"winner": winner, "other": other}.get(kind, str(kind)), _SIDES[kind], 0.1) for kind in kinds]
        groups.append(_regrouped(Group(f"built-in#{number}", completions, [], 0), terms))
    return groups


def from_file(path: Path, tokenizer: str) -> list[Group]:
    prompter = Prompter(PromptSettings.checked({}), ChatTokenizer(local_folder(tokenizer, SMALL_FILES)))
    return load_groups([as_training_data(path)], TrainSettings.checked({"objective": "cpl"}), prompter)[0]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--pairs", type=Path, help="a pairs file (default: a built-in workload of the same lengths as WMT22's)")
    add("--tokenizer", help="the checkpoint whose tokenizer reads --pairs (default: --model)")
    add("--batch-size", type=int, default=16, help="pairs a step on each rank (%(default)s, as in the paper)")


def from_arguments(arguments: argparse.Namespace, model: str, vocabulary: int, ranks: int = 1) -> list[Group]:
    if arguments.pairs:
        return from_file(arguments.pairs, arguments.tokenizer or model)
    return built_in(max(500, arguments.batch_size * ranks), vocabulary)


def intra_pairs(groups: list[Group]) -> list[Group]:
    """The pairs with one prompt, which is all that TRL can express."""
    kept = [(group, [term for term in group.examples if term.kind in CONDITIONS]) for group in groups]
    return [_regrouped(group, terms) for group, terms in kept if terms]


def single_pairs(groups: list[Group]) -> list[Group]:
    """Each pair on its own, with the size that it has when nothing is shared."""
    singles = [_regrouped(group, [term]) for group in groups for term in group.examples]
    return [replace(single, tokens=pairwise_tokens([single])) for single in singles]


def pairwise_tokens(groups: list[Group]) -> int:
    return sum(sum(map(len, g.completions[side])) for g in groups for term in g.examples for side in term.indices)


def _prompt_shared_tokens(groups: list[Group]) -> int:
    prompts = sum(sum({c.prompt.tobytes(): len(c.prompt) for c in g.completions}.values()) for g in groups)
    return prompts + sum(len(completion.answer) for group in groups for completion in group.completions)


def describe(groups: list[Group]) -> dict[str, float]:
    """`token_ratio` is what sharing whole prompts saves; `packed_ratio` adds the shared starts within a sentence."""
    pairs, pairwise, intra = count_examples(groups), pairwise_tokens(groups), intra_pairs(groups)
    return {
        "pairs": pairs,
        "pairwise_tokens_a_pair": pairwise / pairs,
        "token_ratio": pairwise / _prompt_shared_tokens(groups),
        "packed_ratio": pairwise / sum(group.tokens for group in groups),
        "intra_packed_ratio": pairwise_tokens(intra) / max(1, sum(group.tokens for group in intra)),
        "answer_share": sum(len(c.answer) for group in groups for c in group.completions) / pairwise,
    }


def typical_slice(groups: list[Group], pairs: int) -> list[Group]:
    """Whole sentences with about that many pairs: of many seeded draws, the one most like the whole workload."""
    if pairs > count_examples(groups):
        raise SystemExit(f"the workload has {count_examples(groups)} pairs, fewer than the {pairs} of a step")
    chance, wanted, draws = np.random.default_rng(0), describe(groups) | {"pairs": pairs}, []
    for _ in range(max(10, 20_000 // pairs)):
        order = chance.permutation(len(groups))
        count = np.searchsorted(np.cumsum([len(groups[number].examples) for number in order]), pairs) + 1
        draws.append([groups[number] for number in order[:count]])
    return min(draws, key=lambda draw: max(abs(value / wanted[name] - 1) for name, value in describe(draw).items()))
