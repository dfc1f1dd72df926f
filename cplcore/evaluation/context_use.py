"""Whether a model uses its context: CXMI, and accuracy on contrastive sets in their authors' formats."""

import json
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field, TypeAdapter, ValidationError

from cplcore.corpus.corpus import Document, Segment, Sentence, place_in_documents
from cplcore.corpus.directions import direction_by_name, direction_names
from cplcore.corpus.languages import language_code, same_language
from cplcore.evaluation.results import Accuracy
from cplcore.evaluation.significance import Bootstrap, are_enough_documents, ratio
from cplcore.method import Condition
from cplcore.metrics.base import Statistics
from cplcore.prompts.prompter import Prompter
from cplcore.prompts.tokens import Prompt
from cplcore.runtime.errors import UserError, first_problem, log
from cplcore.runtime.text import read_lines
from cplcore.settings import CorpusFiles, Direction, EvaluateSettings

# Takes (prompt, answer) pairs and a label for the progress bar, and returns each answer's summed log-probability.
Logprobs = Callable[[Sequence[tuple[Prompt, str]], str], NDArray[np.float64]]

_VOITA_SEPARATOR = "_eos"
_CONTRAPRO_MAX_DISTANCE = 3  # ContraPro's script pools all greater distances

# ---- CXMI ----


def cxmi_statistics(sentences: Sequence[Sentence], prompter: Prompter, logprobs: Logprobs) -> dict[str, Statistics]:
    """Return [segments, 2] for each context: what it adds to the reference's log-probability, and the token count."""
    references = [sentence.ref or "" for sentence in sentences]
    tokens = [len(answer) for answer in prompter.tokenizer.encode_answers(references)]

    def reference_logprobs(sentences: Sequence[Sentence], condition: Condition, label: str) -> NDArray[np.float64]:
        prompts = (prompter.prompt(sentence, condition) for sentence in sentences)
        return logprobs(list(zip(prompts, references, strict=True)), f"cxmi ({label})")

    without_context = reference_logprobs(sentences, "sent", "sent")
    return {
        label: np.stack([reference_logprobs(placed, "ctx", label) - without_context, tokens], 1)
        for label, placed in {"own document": sentences, "other document": with_wrong_context(sentences)}.items()
    }


def with_wrong_context(sentences: Sequence[Sentence]) -> list[Sentence]:
    """Return CXMI's control: each sentence with as much context as before, but taken from the following documents.

    In a mix, those are documents in the same directions if there are any: another language would be too easy to ignore.
    """
    groups = [list(group) for _, group in groupby(sentences, lambda sentence: id(sentence.document))]
    documents = [group[0].document for group in groups]
    names = direction_names({sentence.direction for sentence in sentences})
    directions, moved = [{names[sentence.direction] for sentence in group} for group in groups], []
    for index, group in enumerate(groups):
        following = [*range(index + 1, len(groups)), *range(index)]
        donors = [other for other in following if directions[other] == directions[index]] or following
        segments = cycle(chain.from_iterable(documents[donor] for donor in donors))
        document = Document(islice(segments, len(documents[index])))
        moved += [replace(sentence, document=document) for sentence in group]
    return moved


# ---- Contrastive accuracy ----


class ContrastiveItem(NamedTuple):
    sentence: Sentence  # the last of a small document; its reference is the right translation
    wrong: list[str]
    block: str  # items that were built from the same text share a block, and are resampled together
    parts: list[str]  # the subsets that it is in, such as a phenomenon and a distance


def contrastive_accuracy(
    name: str, items: Sequence[ContrastiveItem], settings: EvaluateSettings, prompter: Prompter, logprobs: Logprobs
) -> list[Accuracy]:
    """Return the accuracy with each kind of context, on the whole set and on each of its parts."""
    whole_context = max(item.sentence.index for item in items)
    contexts: dict[str, tuple[Condition, int]] = {
        "sent": ("sent", 0),
        "ctx": ("ctx", 0),
        "ctx+target": ("ctx", prompter.settings.target_before or whole_context),
    }
    answers = [[item.sentence.ref or "", *item.wrong] for item in items]
    statistics = {}
    for label, (condition, target_before) in contexts.items():
        if settings.includes(condition) and (condition == "sent" or settings.condition or prompter.wording.ctx):
            context_prompter = prompter.with_settings(target_before=target_before)
            prompts = [context_prompter.prompt(item.sentence, condition) for item in items]
            completions = [(prompt, text) for prompt, texts in zip(prompts, answers, strict=True) for text in texts]
            by_item = np.split(logprobs(completions, f"{name} ({label})"), np.cumsum(list(map(len, answers)))[:-1])
            # A tie is wrong. Some sets always list the right translation first, so it would pass for knowledge.
            statistics[label] = np.array([(100.0 * (scores[0] > scores[1:].max()), 1) for scores in by_item])

    parts = {"all": list(range(len(items)))}
    for part in sorted({part for item in items for part in item.parts}, key=lambda p: (p.startswith("distance"), p)):
        parts[part] = [index for index, item in enumerate(items) if part in item.parts]
    accuracies = []
    for part, indices in parts.items():
        test_data = [(items[index].sentence.src, items[index].wrong) for index in indices]
        blocks = [items[index].block for index in indices]
        bootstrap = Bootstrap(blocks if are_enough_documents(blocks) else indices, settings.resamples, test_data)
        estimates = {label: bootstrap.estimate(rows[indices], ratio) for label, rows in statistics.items()}
        accuracies.append(Accuracy(test_set=name, part=part, items=len(indices), by_context=estimates))
    return accuracies


def read_contrastive(path: Path, direction: Direction) -> list[ContrastiveItem]:
    """Read a set in the format that its content shows. `direction` holds the languages that are known, if any."""
    try:
        content = json.loads(path.read_bytes())
        members = list(content.values()) if isinstance(content, dict) else content
        first = members[0] if isinstance(members, list) and members and isinstance(members[0], dict) else {}
        items: list[ContrastiveItem] = []
        if isinstance(content, dict) and first.keys() & {"trg", "examples"}:
            direction = _complete_direction(path, direction, Direction("en", "fr"))
            items += _discevalmt_items(content)
        elif isinstance(content, list) and "dst" in first:
            direction = _complete_direction(path, direction, Direction("en", "ru"))
            items += _voita_items(content)
        elif isinstance(content, list) and "errors" in first:
            direction = _complete_direction(path, direction, Direction("en", "de"))
            items += _contrapro_items(content, path, direction)
    except ValidationError as error:
        raise UserError(f"{path}: {first_problem(error)}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not a valid contrastive set: {error}") from None
    if not items:
        raise UserError(f"{path}: found no items in the JSON format of DiscEvalMT, ContraPro or Voita et al.")
    return _without_repeats([i._replace(sentence=replace(i.sentence, direction=direction)) for i in items], path)


def _complete_direction(path: Path, given: Direction, published: Direction) -> Direction:
    """Take missing languages from the file's name, or else from the direction in which the set was published."""
    direction = given.or_else(direction_by_name(CorpusFiles(data=path), given))
    if not all(direction):
        if not all(same_language(a, b) for a, b in zip(direction, published, strict=True) if a and b):
            raise UserError(f"{path}: give the direction of this contrastive set with --src-lang and --tgt-lang")
        direction = direction.or_else(published)
    if direction != given:
        message = "%s: taken to be from %s into %s; for another direction, give --src-lang and --tgt-lang"
        log.info(message, path, *direction)
    return direction


def _without_repeats(items: Sequence[ContrastiveItem], path: Path) -> list[ContrastiveItem]:
    """Drop "wrong" translations that repeat the right one. They would tie with it, so every model would fail."""

    def words(text: str | None) -> list[str]:
        return unicodedata.normalize("NFC", text or "").split()

    cleaned = [item._replace(wrong=[t for t in item.wrong if words(t) != words(item.sentence.ref)]) for item in items]
    kept = [item for item in cleaned if item.wrong]
    if not kept:
        raise UserError(f"{path}: in every item, the wrong translations only repeat the right one")
    if repeats := sum(len(item.wrong) for item in items) - sum(len(item.wrong) for item in kept):
        message = "%s: ignored %d wrong translations that repeat the right one; dropped %d of %d items with no other"
        log.warning(message, path, repeats, len(items) - len(kept), len(items))
    return kept


def _last_sentence(sources: Sequence[str], targets: Sequence[str]) -> Sentence:
    if len(sources) != len(targets):
        raise ValueError(f"{sources[-1]!r} ends {len(sources)} source sentences, but {len(targets)} target sentences")
    rows = zip(sources, targets, strict=True)
    return place_in_documents(Segment("item", src.strip(), ref.strip()) for src, ref in rows)[-1]


# ---- DiscEvalMT (Bawden et al., 2018) ----


class _Translations(BaseModel):
    correct: list[str] = Field(validation_alias=AliasChoices("correct", "semi-correct"), min_length=1)
    incorrect: list[str] = Field(min_length=1)
    type: str = ""


class _Anaphora(BaseModel):
    src: list[str] = Field(min_length=1)
    trg: list[_Translations]


class _Example(BaseModel):
    src: list[str] = Field(min_length=1)
    trg: _Translations


class _LexicalChoice(BaseModel):
    type: str = ""
    examples: list[_Example]


def _discevalmt_items(blocks: dict[str, Any]) -> Iterator[ContrastiveItem]:
    if "examples" in next(iter(blocks.values())):
        lexical = TypeAdapter(dict[str, _LexicalChoice]).validate_python(blocks)
        rows = [(name, e.src, e.trg, block.type) for name, block in lexical.items() for e in block.examples]
    else:
        anaphora = TypeAdapter(dict[str, _Anaphora]).validate_python(blocks)
        rows = [(name, block.src, trg, trg.type) for name, block in anaphora.items() for trg in block.trg]
    for name, sources, targets, phenomenon in rows:
        sentence, wrong = _last_sentence(sources, targets.correct), [targets.incorrect[-1].strip()]
        yield ContrastiveItem(sentence, wrong, name, [phenomenon] if phenomenon else [])


# ---- Voita et al. (2019) ----


class _VoitaItem(BaseModel):
    src: str
    dst: list[str] = Field(min_length=2)
    true_ind: int = Field(ge=0)
    ctx_dist: int | None = None


def _voita_items(rows: list[Any]) -> Iterator[ContrastiveItem]:
    for index, row in enumerate(TypeAdapter(list[_VoitaItem]).validate_python(rows)):
        if row.true_ind >= len(row.dst):
            raise ValueError(f"'{index}.true_ind' is {row.true_ind}, but there are {len(row.dst)} translations")
        translations = [text.split(_VOITA_SEPARATOR) for text in row.dst]
        sentence = _last_sentence(row.src.split(_VOITA_SEPARATOR), translations.pop(row.true_ind))
        parts = [] if row.ctx_dist is None else [f"distance {row.ctx_dist}"]
        yield ContrastiveItem(sentence, [wrong[-1].strip() for wrong in translations], row.src, parts)


# ---- ContraPro (Müller et al., 2018) ----


class _Error(BaseModel):
    contrastive: str


class _ContraProItem(BaseModel):
    src: str = Field(alias="src segment")
    ref: str = Field(alias="ref segment")
    src_pronoun: str = Field(alias="src pronoun")
    ref_pronoun: str = Field(alias="ref pronoun")
    distance: int = Field(alias="ante distance")
    document: str = Field(alias="document id")
    errors: list[_Error] = Field(min_length=1)


def _contrapro_items(rows: list[Any], path: Path, direction: Direction) -> Iterator[ContrastiveItem]:
    """The context is in two files that ContraPro's script writes, with N lines for each right or wrong translation."""
    items = TypeAdapter(list[_ContraProItem]).validate_python(rows)
    files = [path.with_suffix(f".context.{language_code(language)}") for language in direction.languages.values()]
    for file in files:
        if not file.is_file():
            raise UserError(f"{path} needs its context in {file}; ContraPro's json2text_and_context.pl writes it")
    sources, targets = (list(read_lines(file)) for file in files)
    translations = sum(1 + len(item.errors) for item in items)
    if len(sources) != len(targets) or not sources or len(sources) % translations:
        raise UserError(
            f"{files[0]} has {len(sources)} lines and {files[1]} has {len(targets)}, but both must have the same "
            f"multiple of the {translations} translations in {path}"
        )
    start, size = 0, len(sources) // translations
    for item in items:
        context = slice(start, start + size)
        sentence = _last_sentence([*sources[context], item.src], [*targets[context], item.ref])
        distance = item.distance if item.distance <= _CONTRAPRO_MAX_DISTANCE else f">{_CONTRAPRO_MAX_DISTANCE}"
        parts = [f"{item.src_pronoun}:{item.ref_pronoun}".lower(), f"distance {distance}"]
        yield ContrastiveItem(sentence, [error.contrastive.strip() for error in item.errors], item.document, parts)
        start += size * (1 + len(item.errors))
