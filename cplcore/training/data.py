"""What each objective trains on, from the user's files or objects."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from cplcore.corpus.corpus import Corpus, Data, Sentence
from cplcore.corpus.directions import direction_names
from cplcore.corpus.kinds import read_plain_lines
from cplcore.corpus.reading import as_corpus, require_rightly_labelled
from cplcore.preference.pairs import read_pairs
from cplcore.preference.records import Pair, Records
from cplcore.prompts.conversations import holds_conversations, read_conversations
from cplcore.prompts.tokens import as_messages
from cplcore.prompts.wording import Prompter
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.text import InMemory
from cplcore.settings import CorpusFiles, TrainSettings
from cplcore.training.examples import ALONE, Group, TextExample, count_examples, group_examples, group_texts
from cplcore.training.schedule import numbered_in_runs

TrainingData = CorpusFiles | Corpus | InMemory
_MOST_UNKNOWN = 0.05  # of the characters. Less is a rare sign here and there, as NLLB meets in Chinese
_SAMPLED_TEXTS = 2000


def as_training_data(source: Data) -> TrainingData:
    """In a form that can be read more than once."""
    if isinstance(source, Records):
        source.require_unchanged()
        source = source.source
    if isinstance(source, str | os.PathLike):
        return CorpusFiles(data=Path(source))
    return source if isinstance(source, CorpusFiles | Corpus) else InMemory(source)


def rows_of(source: TrainingData) -> Path | InMemory:
    return InMemory(source) if isinstance(source, list) else Path(source.data or "")


@dataclass(frozen=True)
class _Reader:
    settings: TrainSettings
    prompter: Prompter
    ranks: Ranks
    flag: str  # that names the data
    asked: dict[str, str]

    def _require_same(self, items: Iterable[object]) -> None:
        """Before the ranks share out work on them. Afterwards all would hold one mixture, and seem to agree."""
        if self.ranks.size > 1:
            settings, summary = self.settings, hashlib.sha256()
            grouping = settings.max_length, settings.batch_size, settings.shuffle
            for item in chain([self.prompter.settings, grouping], items):
                summary.update(repr(item).encode())
            self.ranks.require_same([(self.flag, summary.hexdigest())])

    def _require_spellable(self, what: str, texts: Sequence[str]) -> None:
        sample = texts[:: 1 + len(texts) // _SAMPLED_TEXTS]
        lacking = self.ranks.on_main(lambda: "".join(self.prompter.tokenizer.unknown_characters(sample).split()))
        if (share := len(lacking) / max(1, len("".join("".join(sample).split())))) > _MOST_UNKNOWN:
            commonest = " ".join(character for character, _ in Counter(lacking).most_common(5))
            raise UserError(
                f"{what}: the model's vocabulary lacks {share:.0%} of their characters, such as {commonest}, "
                "and would learn <unk> in their place; choose a model that has this script"
            )

    def _require_known_scripts(self, rows: Path | InMemory, examples: list[TextExample]) -> None:
        """Direction by direction, since a mix would hide a small one."""
        chosen = defaultdict(list)
        for example in examples:
            chosen[example.direction].append(example.sides[0])
        for direction, sides in chosen.items():
            source, target = (f" in {language}" if language else "" for language in direction)
            self._require_spellable(f"{rows}, the targets{target}", [answer for _, answer in sides])
            self._require_spellable(
                f"{rows}, the prompts{source}", [as_messages(own)[-1]["content"] for own, _ in sides]
            )

    def _beta(self, pair: Pair, rows: Path | InMemory) -> float:
        beta, by_difficulty = pair.beta or self.settings.beta, self.settings.beta_by_difficulty
        if not by_difficulty:
            return beta
        if pair.chosen_score is None or not 0 <= pair.chosen_score <= 1:
            raise UserError(f"{rows}: --beta-by-difficulty needs a chosen_score from 0 to 1; see {pair.name}")
        # A sentence is hard when even the best translation of it is poor.
        return beta * (1 + by_difficulty * (1 - pair.chosen_score))

    def _from_pairs(self, source: TrainingData) -> Iterator[TextExample]:
        rows, asked = (
            rows_of(source),
            (source if isinstance(source, CorpusFiles) else CorpusFiles()).with_defaults(self.asked),
        )
        if not (pairs := read_pairs(rows, self.prompter, asked)):
            raise UserError(f"{rows}: the file holds no pairs")
        if not (wanted := [pair for pair in pairs if self.settings.kind_weight(pair.kind)]):
            raise UserError(
                f"{rows}: --objective, --condition and the --weight options leave out all its {len(pairs)} pairs "
                f"(kinds: {', '.join(sorted({pair.kind for pair in pairs}))})"
            )
        if self.settings.shuffle == "runs":  # the file may have been shuffled
            wanted.sort(key=lambda pair: (pair.doc, pair.index))
        for pair in wanted:
            prompts = (self.prompter.brought(own, pair.direction) for own in (pair.chosen_prompt, pair.rejected_prompt))
            sides = tuple(zip(prompts, (pair.chosen, pair.rejected), strict=True))
            yield TextExample(
                pair.name, pair.kind, sides, self._beta(pair, rows), pair.rejected_cut_off, pair.direction
            )

    def _from_corpus(self, source: TrainingData) -> list[TextExample]:
        corpus = as_corpus(source, self.asked, self.prompter.settings.languages)
        sentences, conditions = corpus.complete_sentences(), self.prompter.conditions_for(corpus, self.settings)
        documents = dict.fromkeys(sentence.document for sentence in sentences)
        rows = ((row.src, row.ref, row.direction, row.fields) for own in documents for row in own)
        self._require_same(chain(conditions, sentences, rows))

        def examples(numbered: Sequence[tuple[int, Sentence]]) -> list[TextExample]:
            return [
                TextExample(
                    own.name,
                    condition,
                    ((self.prompter.prompt(own, condition, variant=number), own.ref or ""),),
                    direction=own.direction,
                )
                for number, own in numbered
                for condition in conditions
            ]

        return self.ranks.map_shards(list(enumerate(sentences)), examples)  # cutting a context tokenises it

    def _examples(self, source: TrainingData) -> Iterable[TextExample]:
        rows = rows_of(source)
        if self.settings.on_pairs:
            return self._from_pairs(source)
        if not holds_conversations(rows):
            return self._from_corpus(source)
        has_other_files = isinstance(source, CorpusFiles) and (source.ref or source.docs or source.both_directions)
        if has_other_files or self.settings.condition in ("ctx", "both"):
            raise UserError(
                f"{rows} brings its own prompts and answers, "
                "so --ref, --docs, --both-directions and the ctx condition do not apply"
            )
        read, brought = read_conversations(rows), self.prompter.brought
        return (TextExample(where, "sent", ((brought(prompt), answer),)) for where, prompt, answer in read)

    def example_groups(self, source: TrainingData) -> tuple[list[Group], int]:
        most_together = 1 if self.settings.shuffle == "pairs" else self.settings.batch_size
        examples = list(self._examples(source))
        # Without the names, which may hold a path that is another on each node. Only which are equal matters.
        numbers: dict[str, int] = {}
        self._require_same((numbers.setdefault(name, len(numbers)), *rest) for name, *rest in examples)
        self._require_known_scripts(rows_of(source), examples)
        return group_examples(examples, self.prompter.tokenizer, self.settings.max_length, most_together, self.ranks)

    def _lines(self, rows: Path | InMemory) -> list[tuple[str, str]]:
        if isinstance(rows, InMemory) and not all(isinstance(line, str) for line in rows):
            raise UserError(f"{rows}: the objective lm takes texts")
        if isinstance(rows, InMemory) and rows and all(map(os.path.isfile, rows)):
            raise UserError("a list of file names would be learnt as text; give each file as an argument of its own")
        lines = enumerate(rows if isinstance(rows, InMemory) else read_plain_lines(rows), 1)
        if not (named := [(f"{rows}:{number}", line) for number, line in lines if line.strip()]):
            raise UserError(f"{rows}: the file holds no text")
        return named

    def text_groups(self, sources: list[Path | InMemory]) -> tuple[list[Group], int]:
        """With --mix, of the largest sample that has those shares and repeats no line."""
        files, mix = list(map(self._lines, sources)), self.settings.mix
        if mix:
            lines_per_share = min(len(lines) / share for lines, share in zip(files, mix, strict=True))
            for source, lines, share in zip(sources, files, mix, strict=True):
                count = max(1, round(lines_per_share * share))
                log.info("%s: --mix takes %d of %d lines", source, count, len(lines))
                taken = np.random.default_rng(self.settings.seed).permutation(len(lines))[:count]
                lines[:] = [lines[number] for number in sorted(taken)]
        texts = list(dict.fromkeys(chain.from_iterable(files)))  # a file that is given twice counts once
        self._require_same(text for _, text in texts)
        groups = group_texts(texts, self.prompter.tokenizer, self.settings.max_length, self.ranks)
        self._require_spellable(f"{', '.join(map(str, sources))}, the texts", [text for _, text in texts])
        return groups


def load_groups(
    sources: Sequence[TrainingData],
    settings: TrainSettings,
    prompter: Prompter,
    ranks: Ranks = ALONE,
    flag: str = "--data",
    asked: dict[str, str] | None = None,
) -> tuple[list[Group], int]:
    """The groups of all sources, and how many examples were too long. The ranks share the tokenising.

    `asked` are the user's own languages, which select among rows as an adapter's do not.
    """
    reader, rows = _Reader(settings, prompter, ranks, flag, asked or {}), list(map(rows_of, sources))
    if settings.objective == "sft":
        files = (own for own in sources if isinstance(own, CorpusFiles) and not holds_conversations(rows_of(own)))
        require_rightly_labelled([own.with_usual(prompter.settings.languages) for own in files])
    if settings.objective != "lm":
        parts = list(map(reader.example_groups, sources))
    else:
        parts = [reader.text_groups(some) for some in ([[own] for own in rows] if settings.mix_temperature else [rows])]
    groups, dropped = [group for own, _ in parts for group in own], sum(count for _, count in parts)
    names, cause = ", ".join(map(str, rows)), f"longer than --max-length {settings.max_length}"
    if not groups:
        raise UserError(f"{names}: nothing to train on: all {dropped} {settings.noun} are {cause}")
    if dropped:
        log.warning(
            "%s: dropped %d of %d %s, %s", names, dropped, dropped + count_examples(groups), settings.noun, cause
        )
    if settings.mix_temperature or (settings.mix and settings.objective != "lm"):
        groups = weighted([own for own, _ in parts], rows, settings)
    return numbered_in_runs(groups) if settings.shuffle == "runs" else groups, dropped


def weighted(sources: Sequence[list[Group]], names: Sequence[object], settings: TrainSettings) -> list[Group]:
    """A part is one source's examples in one direction. An epoch stays as long as all sources together."""
    directions = direction_names({group.direction for own in sources for group in own})
    sizes = Counter[tuple[int, str]]()
    for number, own in enumerate(sources):
        if not own:
            raise UserError(f"{names[number]} has no {settings.noun} within --max-length, so it cannot take its share")
        for group in own:
            sizes[number, directions[group.direction]] += len(group.examples)
    if settings.mix:
        totals = [sum(size for (source, _), size in sizes.items() if source == n) for n in range(len(sources))]
        shares = {part: settings.mix[part[0]] * size / totals[part[0]] for part, size in sizes.items()}
    else:
        assert settings.mix_temperature
        shares = {part: (size / max(sizes.values())) ** (1 / settings.mix_temperature) for part, size in sizes.items()}
    weights = {part: share / sum(shares.values()) * sizes.total() / sizes[part] for part, share in shares.items()}
    for (number, direction), weight in weights.items():
        share, label = weight * sizes[number, direction] / sizes.total(), f" ({direction})" * (direction != "any-any")
        log.info("%s%s: %.1f%% of the mix, each %.2f times an epoch", names[number], label, 100 * share, weight)
    return [
        replace(group, weight=weights[number, directions[group.direction]])
        for number, own in enumerate(sources)
        for group in own
    ]
