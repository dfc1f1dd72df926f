"""The data types. A reader yields `Segment`s. A `Corpus` holds them as `Sentence`s, which know their documents."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import StrPath
from cplcore.runtime.text import InMemory
from cplcore.settings import CorpusFiles, Direction

Data = StrPath | CorpusFiles | Iterable[Any]  # a file, several that make one corpus, or items in memory
CONTEXT_ONLY = "context_only"  # the field that marks a row as no more than its neighbours' context
FIRST_REFERENCE = "The first is used, except by `cpl eval --all-references`"
_TRUE = "true", "1", "1.0"  # as JSON, a spreadsheet or pandas writes it
_SUSPICIOUS_DOCUMENT_LENGTH = 2000  # segments between blank lines, on average


def normalize_column(name: str) -> str:
    """Return a column's name without case, spaces and punctuation, as names are compared."""
    return re.sub(r"[\W_]", "", name).casefold()


def _as_json(cell: Any) -> Any:
    return to_jsonable_python(cell, bytes_mode="hex", inf_nan_mode="null", fallback=str)  # NaN is pandas's empty cell


class Fields(dict[str, Any]):
    """A row's other columns, which a prompt file may use. `where` names the row in messages."""

    __slots__ = ("where",)

    def __init__(self, where: str = "", values: Iterable[tuple[str, Any]] = ()) -> None:
        super().__init__((name, value if isinstance(value, str) else _as_json(value)) for name, value in values)
        self.where = where

    def text(self, name: str) -> str:
        """Return a column's value as text, or "" if it has none. Case and punctuation in the name do not matter."""
        if name not in self:
            name = next((key for key in self if normalize_column(key) == normalize_column(name)), "")
        value = self.get(name)
        if isinstance(value, str):
            return value if value.strip() else ""
        return "" if value in (None, [], {}) else json.dumps(value, ensure_ascii=False)


class Segment(NamedTuple):
    """One row of a corpus. `doc` is None where the corpus has no documents, `ref` where it has no references."""

    doc: str | None
    src: str
    ref: str | None
    line: int | None = None  # counted from 1 in a plain-text source file; None in other formats
    more_refs: tuple[str, ...] = ()  # where the corpus itself holds several
    direction: Direction = Direction()  # as far as the file states it and the options do not
    fields: Fields = Fields()

    @property
    def has_text(self) -> bool:
        return bool(self.src or self.ref)

    @property
    def is_complete(self) -> bool:
        return bool(self.src.strip() and self.ref and self.ref.strip())


class Document(list[Segment]):
    """A document's segments. It is hashed by identity, so that it can be the key of a weak cache."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[assignment]


@dataclass(frozen=True, slots=True)
class Sentence:
    """A segment in its document."""

    doc: str | None
    index: int  # in its document; in the corpus where there are no documents
    src: str
    ref: str | None
    document: Document = field(repr=False, compare=False)
    line: int | None = None
    direction: Direction = field(default=Direction(), repr=False)
    fields: Fields = field(default_factory=Fields, repr=False, compare=False)

    @property
    def src_lang(self) -> str | None:
        return self.direction.src_lang

    @property
    def tgt_lang(self) -> str | None:
        return self.direction.tgt_lang

    @property
    def segment(self) -> Segment:
        return self.document[self.index]

    @property
    def name(self) -> str:
        return f"{self.doc or ''}#{self.index}"

    @property
    def is_context_only(self) -> bool:
        return self.fields.text(CONTEXT_ONLY).lower() in _TRUE

    def preceding(self) -> Iterator[Segment]:
        """Yield the document's earlier segments that have a source, nearest first."""
        earlier = range(self.index - 1, -1, -1) if self.doc is not None else ()
        return (self.document[index] for index in earlier if self.document[index].src.strip())

    def following(self) -> Iterator[Segment]:
        """Yield the document's later segments that have a source, nearest first."""
        later = range(self.index + 1, len(self.document)) if self.doc is not None else ()
        return (self.document[index] for index in later if self.document[index].src.strip())


class Corpus(list[Sentence]):
    """A list of sentences that knows the files and languages that it was read with. So does a slice of it."""

    def __init__(self, sentences: Iterable[Sentence], files: CorpusFiles) -> None:
        super().__init__(sentences)
        self.files, self.name = files, files.data or files.ref or str(InMemory())
        self.has_sources = bool(files.data or not files.ref)  # outputs may be scored against a reference file alone
        self.further_references: list[Sequence[str | None]] = []  # each with a text for every sentence
        self._full_length = len(self)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        return self.with_sentences(super().__getitem__(index))

    def with_sentences(self, sentences: Iterable[Sentence]) -> "Corpus":
        part = Corpus(sentences, self.files)
        part.name, part.has_sources, part._full_length = self.name, self.has_sources, self._full_length
        part.further_references = self.further_references if part.is_whole else []
        return part

    @property
    def is_whole(self) -> bool:
        return len(self) == self._full_length

    @property
    def has_documents(self) -> bool:
        return any(sentence.doc is not None for sentence in self)

    def require_references(self) -> None:
        if all(sentence.ref is None for sentence in self):
            raise no_references(self.name)

    def complete_sentences(self) -> list[Sentence]:
        """Return the sentences to learn from, which have both sides. The others still serve as context."""
        self.require_references()
        complete = [sentence for sentence in self if sentence.segment.is_complete]
        if not complete:
            raise UserError(f"{self.name}: no row has both a source and a reference")
        if dropped := sum(not (sentence.segment.is_complete or sentence.is_context_only) for sentence in self):
            log.warning("%s: dropped %d of %d rows with an empty side", self.name, dropped, len(self))
        return complete


def no_references(name: object) -> UserError:
    return UserError(
        f"{name}: the corpus has no reference translations; give them with --ref, "
        "or in a table as a column named ref or after --tgt-lang"
    )


# ---- From segments to documents ----


def number_documents(
    path: Path, read: Callable[[], Iterable[Segment | None]], has_marks: bool = False
) -> Iterator[Segment]:
    """Yield the segments of `read()`, which has None at each break, in documents 1, 2, ...

    Without a break or a mark there are no documents. The first pass also raises any error before a row is yielded.
    """

    def documents() -> Iterator[Iterator[Segment]]:
        return (filter(None, rows) for is_text, rows in groupby(read(), key=bool) if is_text)

    sizes = [sum(1 for _ in document) for document in documents()]
    if len(sizes) < 2 and not has_marks:
        yield from filter(None, read())
        return
    if sum(sizes) > _SUSPICIOUS_DOCUMENT_LENGTH * len(sizes):
        log.warning("%s: %d rows make only %d documents; check that its breaks are meant", path, sum(sizes), len(sizes))
    for number, document in enumerate(documents(), 1):
        yield from (Segment(str(number), row.src, row.ref, row.line) for row in document)


def with_bad_sources_emptied(segments: Iterable[Segment], name: object) -> Iterator[Segment]:
    """Empty WMT's canary, and the rows that WMT24++ marks `is_bad_source`. They keep their positions."""
    count = 0
    try:
        for row in segments:
            is_marked = str(row.fields.get("is_bad_source")).lower() in _TRUE
            if is_marked or (row.src or row.ref or "").startswith("CANARY GUID"):
                count += 1
                row = row._replace(src="", ref=None, more_refs=())
            yield row
    finally:  # a split stops reading early
        if count:
            log.warning("%s: %d rows are a canary or marked is_bad_source, and are read as empty", name, count)


def with_distinct_ids(segments: Iterable[Segment]) -> Iterator[Segment]:
    """Rename an id that comes back after another document to `id~2`, since its rows are not one running text."""
    uses: Counter[str] = Counter()
    warned = False
    for doc, rows in groupby(segments, key=attrgetter("doc")):
        name = doc
        while doc is not None and name in uses:
            uses[doc] += 1
            name = f"{doc}~{uses[doc]}"
        if name is not None:
            uses[name] = 1
        if name != doc and not warned:
            log.warning("the document id %r comes back after another; each such run is a document of its own", doc)
            warned = True
        for row in rows:
            yield row if name == doc else row._replace(doc=name)


def place_in_documents(segments: Iterable[Segment]) -> list[Sentence]:
    sentences = []
    for doc, rows in groupby(with_distinct_ids(segments), key=attrgetter("doc")):
        document = Document(rows)
        sentences += [
            Sentence(doc, index, row.src, row.ref, document, row.line, row.direction, row.fields)
            for index, row in enumerate(document)
        ]
    return sentences


def with_references(sentences: Sequence[Sentence], texts: Sequence[str | None]) -> list[Sentence]:
    """Return the same sentences, in copies of their documents that have `texts` as their only references."""
    documents = {sentence.document for sentence in sentences}
    copies = {document: Document(row._replace(ref=None, more_refs=()) for row in document) for document in documents}
    placed = [replace(s, ref=text, document=copies[s.document]) for s, text in zip(sentences, texts, strict=True)]
    for sentence in placed:
        sentence.document[sentence.index] = sentence.segment._replace(ref=sentence.ref)
    return placed
