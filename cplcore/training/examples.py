"""What each objective trains on, from the user's files or objects."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from cplcore.corpus.corpus import Corpus, Source, as_corpus
from cplcore.corpus.kinds import read_plain_lines
from cplcore.corpus.settings import CorpusFiles
from cplcore.preference.pairs import read_pairs
from cplcore.preference.records import Pair, Records
from cplcore.prompts.conversations import holds_conversations, read_conversations
from cplcore.prompts.wording import Prompter, conditions_for
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.text import InMemory, read_lines
from cplcore.training.groups import Example, Group, count_terms, group_examples, group_texts
from cplcore.training.settings import TrainSettings

TrainingData = CorpusFiles | Corpus | InMemory


def as_training_data(source: Source) -> TrainingData:
    """In a form that can be read more than once."""
    source = source.source if isinstance(source, Records) else source
    if isinstance(source, str | os.PathLike):
        return CorpusFiles(data=Path(source))
    return source if isinstance(source, CorpusFiles | Corpus) else InMemory(source)


def rows_of(source: TrainingData) -> Path | InMemory:
    return InMemory(source) if isinstance(source, list) else Path(source.data or "")


def _beta(pair: Pair, path: Path | InMemory, settings: TrainSettings) -> float:
    beta = pair.beta or settings.beta
    if not settings.beta_by_difficulty:
        return beta
    if pair.chosen_score is None or not 0 <= pair.chosen_score <= 1:
        raise UserError(f"{path}: --beta-by-difficulty needs a chosen_score from 0 to 1; see {pair.doc}#{pair.index}")
    # A sentence is hard when even the best translation of it is poor.
    return beta * (1 + settings.beta_by_difficulty * (1 - pair.chosen_score))


def _pair_examples(path: Path | InMemory, pairs: list[Pair], settings: TrainSettings) -> Iterator[Example]:
    wanted = [pair for pair in pairs if settings.kind_weight(pair.kind)]
    if not pairs:
        raise UserError(f"{path}: the file holds no pairs")
    if not wanted:
        raise UserError(
            f"{path}: --objective, --condition and the --weight options leave out all its {len(pairs)} pairs "
            f"(kinds: {', '.join(sorted({pair.kind for pair in pairs}))})"
        )
    for pair in wanted:
        sides = (pair.chosen_prompt, pair.chosen), (pair.rejected_prompt, pair.rejected)
        yield Example(f"{pair.doc}#{pair.index}", pair.kind, sides, _beta(pair, path, settings), pair.rejected_cut_off)


def _corpus_examples(source: TrainingData, settings: TrainSettings, prompter: Prompter) -> Iterator[Example]:
    corpus = as_corpus(source, prompter.settings.languages)
    sentences, conditions = corpus.complete_sentences(), conditions_for(corpus, settings)
    for number, sentence in enumerate(sentences):
        for condition in conditions:
            side = prompter.prompt(sentence, condition, variant=number), sentence.ref or ""
            yield Example(sentence.name, condition, (side,))


def _examples(
    source: TrainingData, settings: TrainSettings, prompter: Prompter, as_in_format_1: bool
) -> Iterator[Example]:
    rows = rows_of(source)
    if settings.on_pairs:
        return _pair_examples(rows, read_pairs(rows, prompter, as_in_format_1), settings)
    if as_in_format_1 or not holds_conversations(rows):
        return _corpus_examples(source, settings, prompter)
    if (isinstance(source, CorpusFiles) and (source.ref or source.docs)) or settings.condition in ("ctx", "both"):
        raise UserError(
            f"{rows} brings its own prompts and answers, so --ref, --docs and the ctx condition do not apply"
        )
    return (Example(where, "sent", ((prompt, answer),)) for where, prompt, answer in read_conversations(rows))


def _lines(source: Path | InMemory, as_in_format_1: bool) -> list[tuple[str, str]]:
    lines = source if isinstance(source, InMemory) else (read_lines if as_in_format_1 else read_plain_lines)(source)
    if isinstance(source, InMemory) and not all(isinstance(line, str) for line in source):
        raise UserError(f"{source}: the objective lm takes texts")
    if not (named := [(f"{source}:{number}", line) for number, line in enumerate(lines, 1) if line.strip()]):
        raise UserError(f"{source}: the file holds no text")
    return named


def _mixed_lines(
    sources: list[Path | InMemory], settings: TrainSettings, as_in_format_1: bool
) -> list[tuple[str, str]]:
    """Lines by file:number. With --mix, the largest sample that has those shares and repeats no line."""
    files = [_lines(source, as_in_format_1) for source in sources]
    if settings.mix:
        lines_per_share = min(len(lines) / share for lines, share in zip(files, settings.mix, strict=True))
        for source, lines, share in zip(sources, files, settings.mix, strict=True):
            count = max(1, round(lines_per_share * share))
            log.info("%s: --mix takes %d of %d lines", source, count, len(lines))
            lines[:] = [lines[i] for i in sorted(np.random.default_rng(settings.seed).permutation(len(lines))[:count])]
    return list(dict.fromkeys(chain.from_iterable(files)))  # a file that is given twice counts once


def load_groups(
    sources: Sequence[TrainingData], settings: TrainSettings, prompter: Prompter, as_in_format_1: bool = False
) -> tuple[list[Group], int]:
    """The groups of all sources, and how many examples were too long.

    `as_in_format_1` gives the prompts, tokens and groups that a run of that format began with.
    """
    if settings.objective == "lm":
        texts = _mixed_lines(list(map(rows_of, sources)), settings, as_in_format_1)
        groups, dropped = group_texts(texts, prompter.tokenizer, settings.max_length)
    else:
        most_together = 1 if settings.shuffle == "pairs" else None if as_in_format_1 else settings.batch_size
        tokenizer, groups, dropped = (
            prompter.tokenizer.as_in_format_1() if as_in_format_1 else prompter.tokenizer,
            [],
            0,
        )
        for source in sources:
            examples = list(_examples(source, settings, prompter, as_in_format_1))
            own, too_long = group_examples(examples, tokenizer, settings.max_length, most_together)
            groups, dropped = groups + own, dropped + too_long
    names, cause = (
        ", ".join(str(rows_of(source)) for source in sources),
        f"longer than --max-length {settings.max_length}",
    )
    if not groups:
        raise UserError(f"{names}: nothing to train on: all {dropped} {settings.noun} are {cause}")
    if dropped:
        log.warning("%s: dropped %d of %d %s, %s", names, dropped, dropped + count_terms(groups), settings.noun, cause)
    return groups, dropped
