"""Rows with named columns, from a table, a sheet, JSON or Parquet: which column holds what, and the rows' segments."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

from cplcore.corpus.corpus import CONTEXT_ONLY, FIRST_REFERENCE, Fields, Segment, normalize_column
from cplcore.corpus.directions import DirectionFilter
from cplcore.corpus.languages import find_language, in_language, is_well_known, language_pair
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.text import MAX_LINE, InMemory
from cplcore.settings import CorpusFiles, Direction

# The names that are recognised, as `normalize_column` spells them.
_TEXT = ("", "text", "txt", "sent", "sentence", "seg", "segment")
_SRC_WORDS, _REF_WORDS = ("src", "source"), ("ref", "reference", "tgt", "trg", "target", "translation")
_SEVERAL_REFERENCES = ("refs", "references")
_SRC = {word + text for word in _SRC_WORDS for text in _TEXT}
_REF = {*(word + text for word in _REF_WORDS for text in _TEXT), *_SEVERAL_REFERENCES}
_OUTPUT = {word + text for word in ("hyp", "hypothesis", "mt", "output", "prediction", "translation") for text in _TEXT}
MT_COLUMNS = {word + text for word in ("mt", "mtoutput", "machinetranslation", "rejected") for text in _TEXT}
POST_EDIT_COLUMNS = {
    word + text for word in ("pe", "postedit", "postedited", "postediting", "chosen") for text in _TEXT
}
_DOC = ("doc", "docid", "documentid", "document", "talkid")  # an earlier name wins
_SRC_LANG = {word + language for word in _SRC_WORDS for language in ("lang", "language")}
_TGT_LANG = {word + language for word in ("tgt", "trg", "target") for language in ("lang", "language")}
_DIRECTION = {"lp", "langpair", "languagepair"}
_ROW_NUMBERS = ("id", "no")  # more often than they are Indonesian and Norwegian
_ANY_TEXT = {*_TEXT, "input", "original"} - {""}
_COLUMN_NAMES = {*_SRC, *_REF, *_OUTPUT, *POST_EDIT_COLUMNS, *_DOC, *_ANY_TEXT, "id"}
RESERVED_COLUMNS = {"doc", "src", "ref", "translation", *_SRC_LANG, *_TGT_LANG, *_DIRECTION}  # in a split's files

BESIDE_TEXTS = " (beside translation)"  # marks a key that must not pass for a language
ASK_FOR_COLUMNS = "name the columns with --columns SRC,REF"
ROWS_SEARCHED = 20  # for a header, and for what the columns hold
_MAX_LABEL_WORDS, _MAX_UNREAD_NAMES = 3, 100


class Columns(NamedTuple):
    """The columns' names, and the index of each column that is read."""

    names: Sequence[str]
    doc: int | None = None
    src: int | None = None
    ref: int | None = None
    src_lang: int | None = None
    tgt_lang: int | None = None
    direction: int | None = None  # both languages in one cell, as en-de
    named_direction: Direction = Direction()  # what the names of the text columns add to the options

    @property
    def has_both_sides(self) -> bool:
        return self.src is not None and self.ref is not None

    @property
    def read(self) -> list[int]:
        return [index for index in self[1:-1] if index is not None]

    @property
    def unread(self) -> list[int]:
        read = self.read
        return [index for index, name in enumerate(self.names) if name and index not in read]


Row = tuple[str, Columns, Sequence[Any]]  # where it is in the file, its columns, and their values


class ColumnValues(list[str]):
    """A column's first non-empty values, as text. They decide where the column's name could mean two things."""

    def __init__(self, values: Iterable[object]) -> None:
        texts = (str(value).strip() for value in values if value is not None)
        super().__init__(text for text in texts if text not in ("", "nan"))  # NaN is pandas's empty cell

    @property
    def are_numbers(self) -> bool:
        return bool(self) and all(re.fullmatch(r"[\d\s.,:/+-]+", text) for text in self)

    @property
    def are_ids(self) -> bool:  # such as 17, or doc3-12
        return bool(self) and all(re.fullmatch(r"[!-~]+", text) and re.search(r"\d", text) for text in self)

    @property
    def are_labels(self) -> bool:  # such as news, Le Monde or an address, but no sentence
        return all(len(text.split()) <= _MAX_LABEL_WORDS and (text[-1].isalnum() or "://" in text) for text in self)

    @property
    def are_repetitive(self) -> bool:
        return 3 * len(set(self)) <= 2 * len(self)


# ---- Which column holds what ----


def find_columns(names: Sequence[str], values: Sequence[ColumnValues], files: CorpusFiles, where: str) -> Columns:
    """Return a corpus's columns, as --columns gives them or else by their names. `src` is None if none fits."""
    if files.columns:
        columns = _given_columns(names, files.column_names, where)
    else:
        columns = _recognised_columns(names, values, files, where)
    return _with_languages(columns, files.direction, where)


def find_output_columns(names: Sequence[str], where: str) -> Columns:
    """Return the columns of a system's output file, with the output as `ref`."""
    output = _only(_matches(names, {*_OUTPUT, "predict"}), names, where, "keep one, or save its texts one a line")
    if output is None:
        raise UserError(f"{where}: no key is named 'hypothesis', 'hyp', 'mt' or 'output'; found {quote_names(names)}")
    source = min(_matches(names, ["src", "srctext"]), default=None)
    return _with_languages(Columns(names, document_column(names, where), source, output), Direction(), where)


def document_column(names: Sequence[str], where: str) -> int | None:
    for alias in _DOC:
        if matches := _matches(names, [alias]):
            return _only(matches, names, where)
    return None


def _given_columns(names: Sequence[str], given: Sequence[str], where: str) -> Columns:
    matches = [[index for index, name in enumerate(names) if wanted and name.strip() == wanted] for wanted in given]
    if any(wanted and not indices for wanted, indices in zip(given, matches, strict=True)):
        return Columns(names)
    src, ref, doc = (_only(indices, names, where, "rename one") for indices in matches)
    return Columns(names, document_column(names, where) if doc is None else doc, src, ref)


def _recognised_columns(
    names: Sequence[str], values: Sequence[ColumnValues], files: CorpusFiles, where: str
) -> Columns:
    doc, sources, references = document_column(names, where), _matches(names, ["src"]), _matches(names, ["ref"])
    if sources and references:  # CPL's layout, whatever lies beside them
        return Columns(names, doc, _only(sources, names, where), _only(references, names, where))
    sources, references, ids = _matches(names, _SRC), _matches(names, _REF), _matches(names, _ROW_NUMBERS)
    # `id`, `no`, `nr` and `ts` are language codes too, but numbers are no language's text.
    labels = [
        "" if values[index].are_numbers or (index in ids and values[index].are_ids) else _language_part(name)
        for index, name in enumerate(names)
    ]
    outputs, post_edits = _post_edit_columns(names)
    labels = ["" if index in outputs + post_edits else label for index, label in enumerate(labels)]
    in_source, in_target = in_language(labels, files.src_lang), in_language(labels, files.tgt_lang)
    if both := set(in_source) & set(in_target):
        raise UserError(f"{where}: {names[min(both)]!r} fits both --src-lang and --tgt-lang; {ASK_FOR_COLUMNS}")
    # Of two languages, the one that no option names is the other side.
    wanted = in_source + in_target
    others = [index for index, name in enumerate(names) if labels[index] and _language(name) and index not in wanted]
    if wanted and len(others) == len(files.languages) == 1 and not (sources or references):
        in_source, in_target = in_source or others, in_target or others
    if in_source and in_target and not (sources and references):  # a lone `source` here is a provenance
        sources, references = in_source, in_target
    else:
        sources += [index for index in in_source if not sources or index not in ids]
        references += [index for index in in_target if index not in ids]
    columns = Columns(names, doc, _only(sources, names, where), _only(references or post_edits, names, where))
    if columns.src is not None:
        _require_texts(columns, values, where)
    return columns


def _post_edit_columns(names: Sequence[str]) -> tuple[list[int], list[int]]:
    """Return the columns of machine translations and of their post-edits, if there are both. Alone, `mt` is Maltese."""
    outputs, post_edits = _matches(names, MT_COLUMNS), _matches(names, POST_EDIT_COLUMNS)
    return (outputs, post_edits) if outputs and post_edits else ([], [])


def _require_texts(columns: Columns, values: Sequence[ColumnValues], where: str) -> None:
    """Refuse a `source` that says where a text comes from, a `target` that is a class, or a `ref` that is a number."""
    names, sides = columns.names, [index for index in (columns.src, columns.ref) if index is not None]
    for side in sides:
        labels = values[side]
        if normalize_column(names[side]) not in (*_SRC_WORDS, *_REF_WORDS) or not (labels and labels.are_labels):
            continue
        problem = f"{where}: {names[side]!r} holds {quote_names(list(dict.fromkeys(labels))[:3])}"
        for index in columns.unread:
            other = values[index]
            is_named_as_text = normalize_column(names[index]) in _ANY_TEXT and other and not other.are_ids
            if is_named_as_text or (labels.are_repetitive and not (other.are_labels or other.are_repetitive)):
                raise UserError(f"{problem}, so the text may be in {names[index]!r}; {ASK_FOR_COLUMNS}")
        if len(labels) > 1 and labels.are_numbers and not all(values[index].are_numbers for index in sides):
            raise UserError(f"{problem}, which are numbers and no text; {ASK_FOR_COLUMNS}")


def _with_languages(columns: Columns, wanted: Direction, where: str) -> Columns:
    """Add the columns that give each row's direction, unless the source column is named after its language."""
    source, reference = ("" if index is None else columns.names[index] for index in (columns.src, columns.ref))
    named = Direction(None if wanted.src_lang else _language(source), None if wanted.tgt_lang else _language(reference))
    if normalize_column(source) not in _SRC | _REF and find_language(_language_part(source)):
        return columns._replace(named_direction=named)
    src_lang, tgt_lang, direction = (
        _only(_matches(columns.names, aliases), columns.names, where, "rename one")
        for aliases in (_SRC_LANG, _TGT_LANG, _DIRECTION)
    )
    if normalize_column(source) in _REF:  # --columns reverses the corpus
        src_lang, tgt_lang = tgt_lang, src_lang
    return columns._replace(src_lang=src_lang, tgt_lang=tgt_lang, direction=direction, named_direction=named)


def _matches(names: Sequence[str], aliases: Collection[str]) -> list[int]:
    return [index for index, name in enumerate(names) if normalize_column(name) in aliases]


def _only(matches: list[int], names: Sequence[str], where: str, advice: str = ASK_FOR_COLUMNS) -> int | None:
    if len(distinct := sorted(set(matches))) > 1:
        raise UserError(f"{where}: both {names[distinct[0]]!r} and {names[distinct[1]]!r} fit; {advice}")
    return matches[0] if matches else None


def _language_part(name: str) -> str:
    """Return the part of a column's name that could be a language: `en` for en_text or Source (en)."""
    words = re.findall(r"[^\W_]+", name)
    rest = "-".join(word for word in words if word.casefold() not in (*_TEXT, *_SRC_WORDS, *_REF_WORDS))
    if len(words) == 1 or rest.casefold() in _ROW_NUMBERS or (rest == "-".join(words) and find_language(name)):
        return name
    return rest


def _language(name: str) -> str | None:
    """Return the well-known language that a column is named after, if any."""
    is_keyword = normalize_column(name) in {*_SRC, *_REF, *_ROW_NUMBERS}
    return None if is_keyword or not is_well_known(_language_part(name)) else _language_part(name)


def is_column_name(cell: str) -> bool:
    """Return whether a cell is more likely to be in a header than in a text."""
    is_snake_case = bool(re.fullmatch(r'"?[^\W_]+(_[^\W_]+)+"?', cell))
    return is_snake_case or normalize_column(cell).rstrip("0123456789") in _COLUMN_NAMES


def quote_names(names: Sequence[str]) -> str:
    quoted = ", ".join(repr(name[:30]) for name in names[:8]) or "nothing"
    return f"{quoted}, ..." if len(names) > 8 else quoted


def no_source(names: Sequence[str], files: CorpusFiles, where: str) -> UserError:
    found = quote_names(names)
    if files.columns:
        return UserError(f"{where}: --columns names {files.columns}, but found {found}")
    if not files.src_lang and sum(find_language(_language_part(name)) is not None for name in names) > 1:
        return UserError(f"{where}: the direction is ambiguous ({found}); give --src-lang and --tgt-lang")
    language = f" or {files.src_lang!r}" if files.src_lang else ""
    return UserError(f"{where}: no column or key is named 'src', 'source'{language}; found {found}; {ASK_FOR_COLUMNS}")


# ---- From rows to segments ----


def rows_to_segments(path: Path | InMemory, rows: Iterable[Row], files: CorpusFiles) -> Iterator[Segment]:
    """Yield the segments of the rows in the wanted directions, and log what is left out."""
    directions, reported = DirectionFilter(path, files.given_direction, files.both_directions), {CONTEXT_ONLY}
    last_columns = has_ids = None
    multi_reference_rows = 0
    try:
        for columns, segment, labels in _parse_rows(rows):
            where = segment.fields.where
            if columns is not last_columns and len(reported) <= _MAX_UNREAD_NAMES:
                unread = [index for index in columns.unread if index not in chain(*_post_edit_columns(columns.names))]
                if new := [columns.names[index] for index in unread if columns.names[index] not in reported]:
                    message = "%s: %d of the columns or keys are not read: %s (but a prompt file or a metric may)"
                    log.info(message, where, len(new), quote_names(new))
                reported.update(new)
                last_columns = columns
            direction = directions.keep(*labels) if labels else segment.direction
            if direction is None:
                continue
            multi_reference_rows += bool(segment.more_refs)
            if has_ids is None:
                has_ids = segment.doc is not None
            if has_ids != (segment.doc is not None):  # a row without an id would be in no document
                has, have = ("no", "do") if has_ids else ("a", "do not")
                raise UserError(f"{where}: this row has {has} document id, but the rows before it {have}")
            yield segment._replace(direction=direction)
        directions.require_some()
    finally:  # a split stops reading early
        directions.report()
        if multi_reference_rows:
            log.info("%s: %d rows have several references. %s", path, multi_reference_rows, FIRST_REFERENCE)


def _parse_rows(rows: Iterable[Row]) -> Iterator[tuple[Columns, Segment, tuple[str, ...]]]:
    """Yield each row's columns, segment and language labels.

    A row without text takes the document and the direction of the row before it, or else of the first with text.
    """
    parsed, head = ((row[1], _segment(*row), _language_labels(*row)) for row in rows), []
    for columns, previous, previous_labels in parsed:
        head.append((columns, previous, previous_labels))
        if previous.has_text:
            break
    for columns, segment, labels in chain(head, parsed):
        if not segment.has_text:
            segment = segment._replace(doc=segment.doc or previous.doc, direction=previous.direction)
            labels = labels if any(labels) else previous_labels
        yield columns, segment, labels
        previous, previous_labels = segment, labels


def _segment(where: str, columns: Columns, values: Sequence[Any]) -> Segment:
    names, doc, src, ref = columns[:4]
    doc_id = None if doc is None else values[doc]
    if doc is not None:
        doc_id = str(doc_id) if isinstance(doc_id, date | UUID) else cell_text(doc_id, names[doc], where)
    source = None if src is None else cell_text(values[src], names[src], where)
    first, *more = [None] if ref is None else _references(values[ref], names[ref], where)
    unread = ((names[i].removesuffix(BESIDE_TEXTS), values[i]) for i in columns.unread if i < len(values))
    more_refs, fields = tuple(filter(None, more)), Fields(where, unread)
    return Segment(doc_id or None, source or "", first, None, more_refs, columns.named_direction, fields)


def _language_labels(where: str, columns: Columns, values: Sequence[Any]) -> tuple[str, ...]:
    """Return the row's source and target language, or () if there are no columns for them."""
    indices = columns.src_lang, columns.tgt_lang, columns.direction
    if indices == (None, None, None):
        return ()
    source, target, both = (
        "" if i is None else (cell_text(values[i], columns.names[i], where) or "").strip() for i in indices
    )
    pair = (both and language_pair(both)) or ("", "")
    return source or pair[0], target or pair[1]


def _references(value: Any, key: str, where: str) -> list[str | None]:
    """Return the references in a cell: one text, a list, or texts by name. WMT25 has {"refA": {"ref": ...}}."""
    if isinstance(value, dict):
        entries = (value[name] for name in sorted(value) if value[name] is not None)
        value = [entry.get("ref", entry) if isinstance(entry, dict) else entry for entry in entries]
    if isinstance(value, list):
        return [cell_text(entry, key, where) for entry in value] or [None]
    if isinstance(value, str) and value.startswith(("[", "{")) and normalize_column(key) in _SEVERAL_REFERENCES:
        raise UserError(f"{where}: {key!r} holds a list that was saved as text; save the corpus as JSONL")
    return [cell_text(value, key, where)]


def cell_text(value: Any, key: str, where: str) -> str | None:
    if isinstance(value, str) and len(value) > MAX_LINE:
        raise UserError(f"{where}: {key!r} is over the limit of {MAX_LINE:,} characters")
    if isinstance(value, str) or value is None:
        return value
    if type(value) not in (int, float):
        raise UserError(f"{where}: {key!r} must be text, not {type(value).__name__}")
    return None if isinstance(value, float) and math.isnan(value) else str(value)  # NaN is pandas's empty cell
