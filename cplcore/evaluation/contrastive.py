"""Contrastive test sets in their authors' formats: DiscEvalMT, ContraPro and those of Voita et al."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, TypeAdapter, ValidationError

from cplcore.corpus.corpus import Sentence, place_in_documents
from cplcore.corpus.directions import direction_by_name
from cplcore.corpus.formats.segment import Segment
from cplcore.corpus.languages import language_code, same_language
from cplcore.runtime.errors import UserError, first_problem, log
from cplcore.runtime.text import read_lines
from cplcore.settings import CorpusFiles, Direction

_VOITA_SEPARATOR = "_eos"
_CONTRAPRO_FARTHEST = 3  # its own script pools all greater distances


class Item(NamedTuple):
    sentence: Sentence  # the last of a small document; its reference is the right translation
    wrong: list[str]
    block: str  # items that were built from the same text, and so are resampled together
    parts: list[str]  # of the set, such as a phenomenon and a distance


def _last_of(sources: Sequence[str], targets: Sequence[str]) -> Sentence:
    if len(sources) != len(targets):
        raise ValueError(f"{sources[-1]!r} ends {len(sources)} source sentences, but {len(targets)} target sentences")
    rows = zip(sources, targets, strict=True)
    return place_in_documents(Segment("item", src.strip(), ref.strip()) for src, ref in rows)[-1]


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


def _discevalmt(blocks: dict[str, Any]) -> Iterator[Item]:
    if "examples" in next(iter(blocks.values())):
        lexical = TypeAdapter(dict[str, _LexicalChoice]).validate_python(blocks)
        pairs = [(name, e.src, e.trg, block.type) for name, block in lexical.items() for e in block.examples]
    else:
        anaphora = TypeAdapter(dict[str, _Anaphora]).validate_python(blocks)
        pairs = [(name, block.src, trg, trg.type) for name, block in anaphora.items() for trg in block.trg]
    for name, sources, targets, kind in pairs:
        yield Item(_last_of(sources, targets.correct), [targets.incorrect[-1].strip()], name, [kind] if kind else [])


class _VoitaItem(BaseModel):
    src: str
    dst: list[str] = Field(min_length=2)
    true_ind: int = Field(ge=0)
    ctx_dist: int | None = None


def _voita(rows: list[Any]) -> Iterator[Item]:
    for number, row in enumerate(TypeAdapter(list[_VoitaItem]).validate_python(rows)):
        if row.true_ind >= len(row.dst):
            raise ValueError(f"'{number}.true_ind' is {row.true_ind}, but there are {len(row.dst)} translations")
        wrong = [text.split(_VOITA_SEPARATOR) for text in row.dst]
        sentence = _last_of(row.src.split(_VOITA_SEPARATOR), wrong.pop(row.true_ind))
        distance = [] if row.ctx_dist is None else [f"distance {row.ctx_dist}"]
        yield Item(sentence, [sentences[-1].strip() for sentences in wrong], row.src, distance)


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


def _contrapro(rows: list[Any], path: Path, languages: Iterable[str]) -> Iterator[Item]:
    """The context is in two files from ContraPro's own script: N lines for each right or wrong translation."""
    items = TypeAdapter(list[_ContraProItem]).validate_python(rows)
    files = [path.with_suffix(f".context.{language_code(language)}") for language in languages]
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
        sentence = _last_of([*sources[start : start + size], item.src], [*targets[start : start + size], item.ref])
        distance = item.distance if item.distance <= _CONTRAPRO_FARTHEST else f">{_CONTRAPRO_FARTHEST}"
        parts = [f"{item.src_pronoun}:{item.ref_pronoun}".lower(), f"distance {distance}"]
        yield Item(sentence, [error.contrastive.strip() for error in item.errors], item.document, parts)
        start += size * (1 + len(item.errors))


def _with_true_rivals(items: Sequence[Item], path: Path) -> list[Item]:
    """A repeat of the right translation would tie with it, and so make the item wrong for every model."""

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


def _direction(path: Path, given: Direction, published_in: str) -> Direction:
    """An adapter for a mix has no languages to give. The file's name may say them, and else the format does."""
    found = given.or_else(direction_by_name(CorpusFiles(data=path), given))
    if not all(found):
        usual = Direction("en", published_in)
        if not all(same_language(own, other) for own, other in zip(found, usual, strict=True) if own and other):
            raise UserError(f"{path}: give the direction of this contrastive set with --src-lang and --tgt-lang")
        found = found.or_else(usual)
    if found != given:
        log.info("%s: taken to be from %s into %s; for another direction, give --src-lang and --tgt-lang", path, *found)
    return found


def read_contrastive(path: Path, src_lang: str | None, tgt_lang: str | None) -> list[Item]:
    direction = Direction(src_lang, tgt_lang)
    try:
        content = json.loads(path.read_bytes())
        members = list(content.values()) if isinstance(content, dict) else content
        first = members[0] if isinstance(members, list) and members and isinstance(members[0], dict) else {}
        items: list[Item] = []
        if isinstance(content, dict) and first.keys() & {"trg", "examples"}:
            direction = _direction(path, direction, "fr")
            items += _discevalmt(content)
        elif isinstance(content, list) and "dst" in first:
            direction = _direction(path, direction, "ru")
            items += _voita(content)
        elif isinstance(content, list) and "errors" in first:
            direction = _direction(path, direction, "de")
            items += _contrapro(content, path, direction.languages.values())
    except ValidationError as error:
        raise UserError(f"{path}: {first_problem(error)}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not a valid contrastive set: {error}") from None
    if not items:
        raise UserError(f"{path}: found no items in the JSON format of DiscEvalMT, ContraPro or Voita et al.")
    return _with_true_rivals([i._replace(sentence=replace(i.sentence, direction=direction)) for i in items], path)
