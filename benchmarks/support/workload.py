"""The preference pairs that the benchmarks train on: generated or read, and the choice of one typical step."""

import argparse
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

import numpy as np

from cpl_kernels.attention import Tree
from cplcore.method import CONDITIONS
from cplcore.model.hub import SMALL_FILES, local_folder
from cplcore.model.packing import Completion, pack, packed_tokens
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.prompter import Prompter
from cplcore.prompts.tokens import Tokens
from cplcore.settings import PromptSettings, TrainSettings
from cplcore.training.data import as_training_data, load_groups
from cplcore.training.examples import Example, Group, count_examples

PAIRS_HELP = "a pairs file (default: a built-in workload of the same lengths as WMT22's)"
# WMT22's En-De news under Qwen3's tokenizer: a reference's length is log-normal, and a source has a share of it.
LOG_MEAN, LOG_DEVIATION, SOURCE_SHARE = 3.76, 0.47, 0.59
DOCUMENT_SENTENCES = 38
# A sentence's completions are (winning condition, best), (winning, worst), (other, best) and (other, worst).
_PAIR_INDICES = {"winner": (0, 1), "other": (2, 3), "cross-best": (0, 2), "cross-worst": (0, 3)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--pairs", type=Path, help=PAIRS_HELP)
    add("--tokenizer", help="the checkpoint whose tokenizer reads --pairs (default: --model)")
    add("--batch-size", type=int, default=16, help="pairs a step on each rank (%(default)s, as in the paper)")


def from_arguments(arguments: argparse.Namespace, vocab_size: int, ranks: int = 1) -> list[Group]:
    if arguments.pairs:
        return from_file(arguments.pairs, arguments.tokenizer or arguments.model)
    return built_in(max(500, arguments.batch_size * ranks), vocab_size)


def load_tokenizer(checkpoint: str) -> ChatTokenizer:
    """Read a checkpoint's tokenizer, without downloading its weights."""
    return ChatTokenizer(local_folder(checkpoint, SMALL_FILES))


def from_file(path: Path, tokenizer: str) -> list[Group]:
    return tokenize_pairs(path, Prompter(PromptSettings.checked({}), load_tokenizer(tokenizer)))


def tokenize_pairs(path: Path, prompter: Prompter) -> list[Group]:
    return load_groups([as_training_data(path)], TrainSettings.checked({"objective": "cpl"}), prompter)[0]


def built_in(sentences: int, vocab_size: int) -> list[Group]:
    """Return pairs of random tokens, with the lengths and shared prefixes of WMT22's En-De news pairs."""
    rng = np.random.default_rng(0)

    def tokens(count: float) -> Tokens:
        return rng.integers(vocab_size, size=max(1, round(count)), dtype=np.int32)

    header, instruction, groups = tokens(3), tokens(19), []
    for number in range(sentences):
        answer = rng.lognormal(LOG_MEAN, LOG_DEVIATION)
        source, context = SOURCE_SHARE * answer + 11, min(257, rng.uniform(0, 440))
        prompts = {"sent": [header, instruction, tokens(source)], "ctx": [header, tokens(context + 19 + source)]}
        winner, other = map(str, rng.permutation(CONDITIONS))
        prefixes = {condition: tokens(min(0.9, rng.exponential(0.23)) * answer) for condition in prompts}
        completions = []
        for condition in (winner, winner, other, other):
            prompt, prefix = np.concatenate(prompts[condition]), prefixes[condition]
            completions.append(Completion(prompt, np.concatenate([prefix, tokens(answer - len(prefix))])))
        kinds = rng.choice(list(_PAIR_INDICES), rng.choice([1, 2, 3, 4], p=[0.12, 0.2, 0.25, 0.43]), replace=False)
        conditions = {"winner": winner, "other": other}
        pairs = [Example(conditions.get(kind, str(kind)), _PAIR_INDICES[kind], 0.1) for kind in kinds]
        groups.append(_with_pairs(Group(f"built-in#{number}", completions, [], 0), pairs))
    return groups


def random_corpus(words: list[str], sentences: int, seed: int = 0) -> list[dict[str, str]]:
    """Return rows of random words, with the lengths of WMT22's news if each word is one token."""
    rng = np.random.default_rng(seed)

    def text(length: float) -> str:
        return " ".join(words[number] for number in rng.integers(len(words), size=max(1, round(length))))

    return [
        {"doc": f"{seed} {number // DOCUMENT_SENTENCES}", "src": text(SOURCE_SHARE * length), "ref": text(length)}
        for number, length in enumerate(rng.lognormal(LOG_MEAN, LOG_DEVIATION, sentences))
    ]


def _with_pairs(group: Group, pairs: list[Example]) -> Group:
    """Return the group with just these pairs, and the completions that they use."""
    used = sorted({index for pair in pairs for index in pair.indices})
    completions = [group.completions[index] for index in used]
    pairs = [pair._replace(indices=tuple(map(used.index, pair.indices))) for pair in pairs]
    return replace(group, completions=completions, examples=pairs, tokens=packed_tokens(completions))


def intra_pairs(groups: list[Group], conditions: Container[str] = CONDITIONS) -> list[Group]:
    """Keep the pairs whose two answers have one prompt, which is all that TRL can express."""
    kept = [(group, [pair for pair in group.examples if pair.kind in conditions]) for group in groups]
    return [_with_pairs(group, pairs) for group, pairs in kept if pairs]


def single_pairs(groups: list[Group]) -> list[Group]:
    """Return a group for each pair, with the size that it has when nothing is shared."""
    singles = [_with_pairs(group, [pair]) for group in groups for pair in group.examples]
    return [replace(single, tokens=_unshared_tokens([single])) for single in singles]


def packed_tree(groups: list[Group]) -> Tree:
    return pack(completion for group in groups for completion in group.completions)


def _unshared_tokens(groups: list[Group]) -> int:
    return sum(sum(map(len, g.completions[index])) for g in groups for pair in g.examples for index in pair.indices)


def _prompt_shared_tokens(groups: list[Group]) -> int:
    prompts = sum(sum({c.prompt.tobytes(): len(c.prompt) for c in g.completions}.values()) for g in groups)
    return prompts + sum(len(completion.answer) for group in groups for completion in group.completions)


def describe(groups: list[Group]) -> dict[str, float]:
    """Return the pairs' sizes, and the factors by which sharing cuts their tokens.

    `token_ratio` is for sharing whole prompts, and `packed_ratio` for sharing every prefix within a sentence.
    """
    pairs, pairwise, intra = count_examples(groups), _unshared_tokens(groups), intra_pairs(groups)
    return {
        "pairs": pairs,
        "pairwise_tokens_a_pair": pairwise / pairs,
        "token_ratio": pairwise / _prompt_shared_tokens(groups),
        "packed_ratio": pairwise / sum(group.tokens for group in groups),
        "intra_packed_ratio": _unshared_tokens(intra) / max(1, sum(group.tokens for group in intra)),
        "answer_share": sum(len(c.answer) for group in groups for c in group.completions) / pairwise,
    }


def typical_slice(groups: list[Group], pairs: int) -> list[Group]:
    """Draw whole sentences with about that many pairs many times, and return the draw most like all of `groups`."""
    if pairs > count_examples(groups):
        raise SystemExit(f"the workload has {count_examples(groups)} pairs, fewer than the {pairs} of a step")
    rng, overall, draws = np.random.default_rng(0), describe(groups) | {"pairs": pairs}, []
    for _ in range(max(10, 20_000 // pairs)):
        order = rng.permutation(len(groups))
        count = np.searchsorted(np.cumsum([len(groups[number].examples) for number in order]), pairs) + 1
        draws.append([groups[number] for number in order[:count]])
    return min(draws, key=lambda draw: max(abs(value / overall[name] - 1) for name, value in describe(draw).items()))
