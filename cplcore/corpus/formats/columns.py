"""Which column of a table, or key of a JSON row, holds the source, the reference and the document id."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from cplcore.corpus.formats.contents import Contents
from cplcore.corpus.formats.segment import plain_name
from cplcore.corpus.languages import find_language, is_well_known, same_language
from cplcore.runtime.errors import UserError
from cplcore.settings import CorpusFiles, Direction

# Names are compared without case, spaces and punctuation.
_TEXT = ("", "text", "txt", "sent", "sentence", "seg", "segment")
_SRC_WORDS, _REF_WORDS = ("src", "source"), ("ref", "reference", "tgt", "trg", "target", "translation")
_SRC = {word + text for word in _SRC_WORDS for text in _TEXT}
SEVERAL_REFERENCES = ("refs", "references")
_REF = {*(word + text for word in _REF_WORDS for text in _TEXT), *SEVERAL_REFERENCES}
_OUTPUT = {word + text for word in ("hyp", "hypothesis", "mt", "output", "prediction", "translation") for text in _TEXT}
_DOC = ("doc", "docid", "documentid", "document", "talkid")  # an earlier name wins
_SRC_LANG = {word + language for word in _SRC_WORDS for language in ("lang", "language")}
_TGT_LANG = {word + language for word in ("tgt", "trg", "target") for language in ("lang", "language")}
_DIRECTION = {"lp", "langpair", "languagepair"}
_ROW_NUMBERS = ("id", "no")  # more often than they are Indonesian and Norwegian
_SOME_TEXT = {*_TEXT, "input", "original"} - {""}
_COLUMN_NAMES = {*_SRC, *_REF, *_OUTPUT, *_DOC, *_SOME_TEXT, "id"}

BESIDE_TEXTS = " (beside translation)"  # marks a key that must not pass for a language
ASK_FOR_COLUMNS = "name the columns with --columns SRC,REF"


class Columns(NamedTuple):
    names: Sequence[str]
    doc: int | None = None
    src: int | None = None
    ref: int | None = None
    src_lang: int | None = None
    tgt_lang: int | None = None
    direction: int | None = None  # both languages in one cell, as en-de
    named_direction: Direction = Direction()  # what the texts' own names add to the options

    @property
    def is_full(self) -> bool:
        return self.src is not None and self.ref is not None

    @property
    def read(self) -> list[int]:
        return [number for number in self[1:-1] if number is not None]

    @property
    def others(self) -> list[int]:
        read = self.read
        return [number for number, name in enumerate(self.names) if name and number not in read]

    @property
    def unread(self) -> list[str]:
        return [self.names[number] for number in self.others]


def is_taken(name: str) -> bool:
    """Whether a key of this name would be read, beside those that `cpl corpus` writes."""
    return plain_name(name) in {"doc", "src", "ref", "translation", *_SRC_LANG, *_TGT_LANG, *_DIRECTION}


def _language_in(name: str) -> str:
    """`en` for en_text or Source (en)."""
    words = re.findall(r"[^\W_]+", name)
    rest = "-".join(word for word in words if word.casefold() not in (*_TEXT, *_SRC_WORDS, *_REF_WORDS))
    if len(words) == 1 or rest.casefold() in _ROW_NUMBERS or (rest == "-".join(words) and find_language(name)):
        return name
    return rest


def is_column_name(cell: str) -> bool:
    """Whether a cell is more likely to be in a header than in a text."""
    return plain_name(cell).rstrip("0123456789") in _COLUMN_NAMES or bool(re.fullmatch(r'"?[^\W_]+(_[^\W_]+)+"?', cell))


def _only(matches: list[int], names: Sequence[str], where: str, way_out: str = ASK_FOR_COLUMNS) -> int | None:
    if len(distinct := sorted(set(matches))) > 1:
        raise UserError(f"{where}: both {names[distinct[0]]!r} and {names[distinct[1]]!r} fit; {way_out}")
    return matches[0] if matches else None


def _named(names: Sequence[str], aliases: Collection[str]) -> list[int]:
    return [number for number, name in enumerate(names) if plain_name(name) in aliases]


def in_language(labels: Sequence[str], language: str | None) -> list[int]:
    """The labels that are exactly this language; else those that are a variety of it."""
    close = [number for number, label in enumerate(labels) if language and same_language(label, language)]
    return [number for number in close if find_language(labels[number]) == find_language(language)] or close


def document_column(names: Sequence[str], where: str) -> int | None:
    return _only(next(filter(None, (_named(names, [alias]) for alias in _DOC)), []), names, where)


def _named_language(name: str) -> str | None:
    is_a_word = plain_name(name) in {*_SRC, *_REF, *_ROW_NUMBERS}
    return None if is_a_word or not is_well_known(_language_in(name)) else _language_in(name)


def _with_languages(columns: Columns, wanted: Direction, where: str) -> Columns:
    """Adds the columns that give each row's direction, unless the texts' own names give it."""
    source, reference = ("" if at is None else columns.names[at] for at in (columns.src, columns.ref))
    named = (None if own else _named_language(name) for name, own in zip((source, reference), wanted, strict=True))
    columns = columns._replace(named_direction=Direction(*named))
    if plain_name(source) not in _SRC | _REF and find_language(_language_in(source)):
        return columns
    src_lang, tgt_lang, direction = (
        _only(_named(columns.names, aliases), columns.names, where, "rename one")
        for aliases in (_SRC_LANG, _TGT_LANG, _DIRECTION)
    )
    if plain_name(source) in _REF:  # --columns turns the corpus round
        src_lang, tgt_lang = tgt_lang, src_lang
    return columns._replace(src_lang=src_lang, tgt_lang=tgt_lang, direction=direction)


def _as_given(names: Sequence[str], wanted: Sequence[str], where: str) -> Columns:
    found = [[number for number, name in enumerate(names) if name.strip() == one] if one else [] for one in wanted]
    if any(one and not numbers for one, numbers in zip(wanted, found, strict=True)):
        return Columns(names)
    src, ref, doc = (_only(numbers, names, where, "rename one") for numbers in found)
    return Columns(names, document_column(names, where) if doc is None else doc, src, ref)


def _language_label(name: str, held: Contents) -> str:
    """`id`, `no`, `nr` and `ts` are languages' codes too, but numbers are no language's text."""
    return "" if held.are_numbers or (plain_name(name) in _ROW_NUMBERS and held.are_ids) else _language_in(name)


def _require_texts(columns: Columns, contents: Sequence[Contents], where: str) -> None:
    """`source` may be where a text comes from, `target` a class, and `ref` a row's number."""
    names, sides = columns.names, [at for at in (columns.src, columns.ref) if at is not None]
    for at in sides:
        held = contents[at]
        if plain_name(names[at]) not in (*_SRC_WORDS, *_REF_WORDS) or not (held and held.are_labels):
            continue
        found = f"{where}: {names[at]!r} holds {listed(list(dict.fromkeys(held))[:3])}"
        for other in columns.others:
            is_named = plain_name(names[other]) in _SOME_TEXT and contents[other] and not contents[other].are_ids
            if is_named or (held.repeat and not (contents[other].are_labels or contents[other].repeat)):
                raise UserError(f"{found}, so the text may be in {names[other]!r}; {ASK_FOR_COLUMNS}")
        if len(held) > 1 and held.are_numbers and not all(contents[side].are_numbers for side in sides):
            raise UserError(f"{found}, which are numbers and no text; {ASK_FOR_COLUMNS}")


def _by_names(names: Sequence[str], contents: Sequence[Contents], files: CorpusFiles, where: str) -> Columns:
    doc, labels = document_column(names, where), list(map(_language_label, names, contents))
    sources, references = _named(names, ["src"]), _named(names, ["ref"])
    if not (is_ours := bool(sources and references)):  # together they are our own layout, whatever lies beside them
        sources, references = _named(names, _SRC), _named(names, _REF)
        in_source, in_target = in_language(labels, files.src_lang), in_language(labels, files.tgt_lang)
        if both := set(in_source) & set(in_target):
            raise UserError(f"{where}: {names[min(both)]!r} fits both --src-lang and --tgt-lang; {ASK_FOR_COLUMNS}")
        # Of two languages, the one that no option names is the other side.
        others = [
            n for n, own in enumerate(names) if labels[n] and _named_language(own) and n not in in_source + in_target
        ]
        if len(others) == len(files.languages) == 1 and not (sources or references) and (in_source or in_target):
            in_source, in_target = in_source or others, in_target or others
        if in_source and in_target and not (sources and references):  # a lone `source` here is a provenance
            sources, references = in_source, in_target
        else:
            sources += [n for n in in_source if not sources or plain_name(names[n]) not in _ROW_NUMBERS]
            references += [n for n in in_target if plain_name(names[n]) not in _ROW_NUMBERS]
    columns = Columns(names, doc, _only(sources, names, where), _only(references, names, where))
    if columns.src is not None and not is_ours:
        _require_texts(columns, contents, where)
    return columns


def find_columns(names: Sequence[str], contents: Sequence[Contents], files: CorpusFiles, where: str) -> Columns:
    found = _as_given(names, files.column_names, where) if files.columns else _by_names(names, contents, files, where)
    return _with_languages(found, files.direction, where)


def find_output_columns(names: Sequence[str], where: str) -> Columns:
    """In a system's output file. Its text takes the reference's place."""
    output = _only(_named(names, {*_OUTPUT, "predict"}), names, where, "keep one, or save its texts one a line")
    if output is None:
        raise UserError(f"{where}: no key is named 'hypothesis', 'hyp', 'mt' or 'output'; found {listed(names)}")
    source = next(iter(_named(names, ["src", "srctext"])), None)
    return _with_languages(Columns(names, document_column(names, where), source, output), Direction(), where)


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:30]) for name in names[:8]) + ", ..." * (len(names) > 8) or "nothing"


def no_source(names: Sequence[str], files: CorpusFiles, where: str) -> UserError:
    if files.columns:
        return UserError(f"{where}: --columns names {files.columns}, but found {listed(names)}")
    if not files.src_lang and sum(find_language(_language_in(name)) is not None for name in names) > 1:
        return UserError(f"{where}: the direction is ambiguous ({listed(names)}); give --src-lang and --tgt-lang")
    language = f" or {files.src_lang!r}" if files.src_lang else ""
    return UserError(
        f"{where}: no column or key is named 'src', 'source'{language}; found {listed(names)}; {ASK_FOR_COLUMNS}"
    )
