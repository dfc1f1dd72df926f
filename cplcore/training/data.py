"""Reading what each objective trains on (pairs, post-edits, corpora, conversations or text), and mixing sources."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from cplcore.corpus.corpus import Corpus, Data, Sentence
from cplcore.corpus.directions import direction_names
from cplcore.corpus.formats import read_plain_lines
from cplcore.corpus.reading import as_corpus, check_language_labels
from cplcore.preference.pairs import read_pairs
from cplcore.preference.post_edits import edited_sentences, holds_post_edits
from cplcore.preference.records import Pair, Records
from cplcore.prompts.conversations import holds_conversations, read_conversations
from cplcore.prompts.prompter import Prompter
from cplcore.prompts.tokens import as_messages
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.text import InMemory
from cplcore.settings import CorpusFiles, TrainSettings
from cplcore.training.examples import SINGLE_RANK, Group, TextExample, count_examples, group_examples, group_plain_texts
from cplcore.training.schedule import assign_runs

TrainingData = CorpusFiles | Corpus | InMemory
_MAX_UNKNOWN_SHARE = 0.05  # of the characters. Less is a rare sign here and there, as NLLB meets in Chinese
_TEXTS_TO_CHECK = 2000


def as_training_data(source: Data) -> TrainingData:
    """Return the source in a form that can be read more than once."""
    if isinstance(source, Records):
        source.require_unchanged()
        source = source.source
    if isinstance(source, str | os.PathLike):
        return CorpusFiles(data=Path(source))
    return source if isinstance(source, CorpusFiles | Corpus) else InMemory(source)


def _rows(source: TrainingData) -> Path | InMemory:
    return InMemory(source) if isinstance(source, list) else Path(source.data or "")


def is_corpus(source: TrainingData, settings: TrainSettings, languages: dict[str, str] | None = None) -> bool:
    """Tell whether we write the prompts for this data. Conversations and pairs bring their own, and text has none."""
    if settings.objective == "sft":
        return not holds_conversations(_rows(source))
    if settings.on_pairs and not isinstance(source, Corpus):
        files = source if isinstance(source, CorpusFiles) else CorpusFiles()
        return holds_post_edits(_rows(source), files.with_defaults(languages or {}))
    return settings.objective != "lm"


def load_groups(
    sources: Sequence[TrainingData],
    settings: TrainSettings,
    prompter: Prompter,
    ranks: Ranks = SINGLE_RANK,
    flag: str = "--data",
    languages: dict[str, str] | None = None,
) -> tuple[list[Group], int]:
    """Return the groups of all sources, and how many examples were too long. `flag` names the data in errors.

    `languages` are those that the user gave. They select among the rows, which an adapter's languages do not.
    """
    reader = _Reader(settings, prompter, ranks, flag, languages or {})
    corpora = [source for source in sources if isinstance(source, CorpusFiles) and is_corpus(source, settings)]
    check_language_labels([files.with_adapter_languages(prompter.settings.languages) for files in corpora])
    if settings.objective != "lm":
        loaded = [reader.read_examples(source) for source in sources]
    elif settings.mix_temperature:
        loaded = [reader.read_plain_texts([source]) for source in sources]
    else:
        loaded = [reader.read_plain_texts(sources)]
    return mix_groups(loaded, sources, settings)


def mix_groups(
    loaded: list[tuple[list[Group], int]], sources: Sequence[TrainingData], settings: TrainSettings
) -> tuple[list[Group], int]:
    """Join the sources' groups, with their weights in a mix, and add up the counts of what was too long."""
    names = [str(source.name if isinstance(source, Corpus) else _rows(source)) for source in sources]
    by_source, dropped = [groups for groups, _ in loaded], sum(count for _, count in loaded)
    groups, cause = list(chain.from_iterable(by_source)), f"longer than --max-length {settings.max_length}"
    if not groups:
        raise UserError(f"{', '.join(names)}: nothing to train on: all {dropped} {settings.noun} are {cause}")
    if dropped:
        total = dropped + count_examples(groups)
        log.warning("%s: dropped %d of %d %s, %s", ", ".join(names), dropped, total, settings.noun, cause)
    if settings.mix_temperature or (settings.mix and settings.objective != "lm"):
        groups = _with_mix_weights(by_source, names, settings)
    return assign_runs(groups) if settings.shuffle == "runs" else groups, dropped


def _with_mix_weights(by_source: list[list[Group]], names: list[str], settings: TrainSettings) -> list[Group]:
    """Weigh each part, which is one source's groups in one direction. An epoch stays as long as all the sources."""
    directions = direction_names({group.direction for groups in by_source for group in groups})
    sizes = Counter[tuple[int, str]]()
    for source, groups in enumerate(by_source):
        if not groups:
            raise UserError(f"{names[source]} has no {settings.noun} within --max-length, so it cannot take its share")
        for group in groups:
            sizes[source, directions[group.direction]] += len(group.examples)
    if settings.mix_temperature:
        shares = {part: (size / max(sizes.values())) ** (1 / settings.mix_temperature) for part, size in sizes.items()}
    else:
        totals = list(map(count_examples, by_source))
        shares = {part: settings.mix[part[0]] * size / totals[part[0]] for part, size in sizes.items()}
    weights = {part: share / sum(shares.values()) * sizes.total() / sizes[part] for part, share in shares.items()}
    for (source, direction), weight in weights.items():
        name = names[source] if direction == "any-any" else f"{names[source]} ({direction})"
        share = weight * sizes[source, direction] / sizes.total()
        log.info("%s: %.1f%% of the mix, each %.2f times an epoch", name, 100 * share, weight)
    return [
        replace(group, weight=weights[source, directions[group.direction]])
        for source, groups in enumerate(by_source)
        for group in groups
    ]


@dataclass(frozen=True)
class _Reader:
    """Turns sources into groups. The fields are the arguments of `load_groups`."""

    settings: TrainSettings
    prompter: Prompter
    ranks: Ranks
    flag: str
    languages: dict[str, str]

    def read_examples(self, source: TrainingData) -> tuple[list[Group], int]:
        if is_corpus(source, self.settings, self.prompter.settings.languages):
            examples = self._from_corpus(source)
        else:
            examples = list(self._from_pairs(source)) if self.settings.on_pairs else self._from_conversations(source)
        # Numbers stand for the names, which may hold a path that differs from node to node.
        numbers: dict[str, int] = {}
        self._require_same_on_all_ranks((numbers.setdefault(name, len(numbers)), *rest) for name, *rest in examples)

        by_direction = defaultdict(list)  # checked apart, since a mix would hide a small direction
        for example in examples:
            by_direction[example.direction].append(example.completions[0])
        rows = _rows(source)
        for direction, completions in by_direction.items():
            in_source, in_target = (f" in {language}" if language else "" for language in direction)
            self._require_in_vocabulary(
                f"{rows}, the targets{in_target}", [answer for _, answer in completions], are_targets=True
            )
            last_turns = [as_messages(prompt)[-1]["content"] for prompt, _ in completions]
            self._require_in_vocabulary(f"{rows}, the prompts{in_source}", last_turns)

        max_group_size = 1 if self.settings.shuffle == "pairs" else self.settings.batch_size
        return group_examples(examples, self.prompter.tokenizer, self.settings.max_length, max_group_size, self.ranks)

    def _from_pairs(self, source: TrainingData) -> Iterator[TextExample]:
        rows, files = _rows(source), source if isinstance(source, CorpusFiles) else CorpusFiles()
        if not (pairs := read_pairs(rows, self.prompter, files.with_defaults(self.languages))):
            raise UserError(f"{rows}: the file holds no pairs")
        if not (kept := [pair for pair in pairs if self.settings.kind_weight(pair.kind)]):
            raise UserError(
                f"{rows}: --objective, --condition and the --weight options leave out all its {len(pairs)} pairs "
                f"(kinds: {', '.join(sorted({pair.kind for pair in pairs}))})"
            )
        if self.settings.shuffle == "runs":  # the file may have been shuffled
            kept.sort(key=lambda pair: (pair.doc, pair.index))
        for pair in kept:
            chosen = self.prompter.with_direction(pair.chosen_prompt, pair.direction), pair.chosen
            prompt = pair.chosen_prompt if self.settings.cross_prompt == "chosen" else pair.rejected_prompt
            rejected = self.prompter.with_direction(prompt, pair.direction), pair.rejected
            beta = self._beta(pair, rows)
            yield TextExample(pair.name, pair.kind, (chosen, rejected), beta, pair.rejected_cut_off, pair.direction)

    def _beta(self, pair: Pair, rows: Path | InMemory) -> float:
        beta, by_difficulty = pair.beta or self.settings.beta, self.settings.beta_by_difficulty
        if not by_difficulty:
            return beta
        if pair.chosen_score is None or not 0 <= pair.chosen_score <= 1:
            raise UserError(f"{rows}: --beta-by-difficulty needs a chosen_score from 0 to 1; see {pair.name}")
        # A sentence is hard when even the best translation of it is poor.
        return beta * (1 + by_difficulty * (1 - pair.chosen_score))

    def _from_corpus(self, source: TrainingData) -> list[TextExample]:
        corpus = as_corpus(source, self.languages, self.prompter.settings.languages)
        if not self.settings.on_pairs:
            answers = [(sentence, [sentence.ref]) for sentence in corpus.complete_sentences()]
        elif self.settings.beta_by_difficulty:
            raise UserError(f"{corpus.name}: --beta-by-difficulty needs scores, and post-edits have none")
        else:
            answers = [(sentence, [sentence.ref, output]) for sentence, output in edited_sentences(corpus)]
        sentences, beta = [sentence for sentence, _ in answers], self.settings.beta if self.settings.on_pairs else 0.0
        if not (
            conditions := list(filter(self.settings.kind_weight, self.prompter.conditions_for(corpus, self.settings)))
        ):
            raise UserError(f"{corpus.name}: --condition and the --weight options leave out all its pairs")
        documents = dict.fromkeys(sentence.document for sentence in sentences)
        rows = ((row.src, row.ref, row.direction, row.fields) for document in documents for row in document)
        self._require_same_on_all_ranks(chain(conditions, sentences, rows))

        def write_prompts(shard: Sequence[tuple[int, tuple[Sentence, list[Any]]]]) -> list[TextExample]:
            examples = []
            for number, (sentence, texts) in shard:
                for condition in conditions:
                    prompt = self.prompter.prompt(sentence, condition, variant=number)
                    completions = tuple((prompt, text) for text in texts)
                    examples.append(TextExample(sentence.name, condition, completions, beta, False, sentence.direction))
            return examples

        return self.ranks.map_shards(list(enumerate(answers)), write_prompts)  # cutting a context tokenises it

    def _from_conversations(self, source: TrainingData) -> list[TextExample]:
        has_other_files = isinstance(source, CorpusFiles) and (source.ref or source.docs or source.both_directions)
        if has_other_files or self.settings.condition in ("ctx", "both"):
            raise UserError(
                f"{_rows(source)} brings its own prompts and answers, "
                "so --ref, --docs, --both-directions and the ctx condition do not apply"
            )
        rows = read_conversations(_rows(source))
        return [
            TextExample(name, "sent", ((self.prompter.with_direction(prompt), answer),))
            for name, prompt, answer in rows
        ]

    def read_plain_texts(self, sources: Sequence[TrainingData]) -> tuple[list[Group], int]:
        """Read every line, or with --mix the largest sample that has those shares and repeats no line."""
        inputs, mix = list(map(_rows, sources)), self.settings.mix
        files = list(map(_named_lines, inputs))
        if mix:
            lines_per_share = min(len(lines) / share for lines, share in zip(files, mix, strict=True))
            for rows, lines, share in zip(inputs, files, mix, strict=True):
                count = max(1, round(lines_per_share * share))
                log.info("%s: --mix takes %d of %d lines", rows, count, len(lines))
                sample = np.random.default_rng(self.settings.seed).permutation(len(lines))[:count]
                lines[:] = [lines[index] for index in sorted(sample)]
        texts = list(dict.fromkeys(chain.from_iterable(files)))  # a file that is given twice counts once
        self._require_same_on_all_ranks(text for _, text in texts)
        loaded = group_plain_texts(texts, self.prompter.tokenizer, self.settings.max_length, self.ranks)
        self._require_in_vocabulary(f"{', '.join(map(str, inputs))}, the texts", [text for _, text in texts])
        return loaded

    def _require_same_on_all_ranks(self, items: Iterable[object]) -> None:
        """Call this before the ranks share out work on the items. Afterwards all would hold one blend, and agree."""
        if self.ranks.size > 1:
            settings, summary = self.settings, hashlib.sha256()
            grouping = settings.max_length, settings.batch_size, settings.shuffle
            for item in chain([self.prompter.settings, grouping], items):
                summary.update(repr(item).encode())
            self.ranks.require_same([(self.flag, summary.hexdigest())])

    def _require_in_vocabulary(self, name: str, texts: Sequence[str], are_targets: bool = False) -> None:
        tokenizer = self.prompter.tokenizer.target_side if are_targets else self.prompter.tokenizer
        sample = texts[:: 1 + len(texts) // _TEXTS_TO_CHECK]
        unknown = self.ranks.on_main(lambda: "".join(tokenizer.unknown_characters(sample).split()))
        share = len(unknown) / max(1, len("".join("".join(sample).split())))
        if share > _MAX_UNKNOWN_SHARE:
            commonest = " ".join(character for character, _ in Counter(unknown).most_common(5))
            raise UserError(
                f"{name}: the model's vocabulary lacks {share:.0%} of their characters, such as {commonest}, "
                "and would learn <unk> in their place. Choose a model that has this script, or list the characters "
                "in a file, one a line, for --add-tokens"
            )


def _named_lines(rows: Path | InMemory) -> list[tuple[str, str]]:
    if isinstance(rows, InMemory) and not all(isinstance(line, str) for line in rows):
        raise UserError(f"{rows}: the objective lm takes texts")
    if isinstance(rows, InMemory) and rows and all(map(os.path.isfile, rows)):
        raise UserError("a list of file names would be learnt as text; give each file as an argument of its own")
    lines = enumerate(rows if isinstance(rows, InMemory) else read_plain_lines(rows), 1)
    if not (named := [(f"{rows}:{number}", line) for number, line in lines if line.strip()]):
        raise UserError(f"{rows}: the file holds no text")
    return named
