"""A corpus as sentences that know their place in their document."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import attrgetter
from typing import Any

from cplcore.corpus.formats.segment import CONTEXT_ONLY, Fields, Segment
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import StrPath
from cplcore.runtime.text import InMemory
from cplcore.settings import CorpusFiles, Direction


class Document(list[Segment]):
    """Known by its identity, so that what is worked out for it can be looked up at once, and goes when it does."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[assignment]


@dataclass(frozen=True, slots=True)
class Sentence:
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

    def preceding(self) -> Iterator[Segment]:
        """The document's earlier segments that have a source, nearest first."""
        earlier = range(self.index - 1, -1, -1) if self.doc is not None else ()
        return (self.document[index] for index in earlier if self.document[index].src.strip())

    def following(self) -> Iterator[Segment]:
        """The document's later segments that have a source, nearest first."""
        later = range(self.index + 1, len(self.document)) if self.doc is not None else ()
        return (self.document[index] for index in later if self.document[index].src.strip())

    @property
    def segment(self) -> Segment:
        return self.document[self.index]

    @property
    def name(self) -> str:
        return f"{self.doc or ''}#{self.index}"


def with_distinct_ids(segments: Iterable[Segment]) -> Iterator[Segment]:
    """An id that comes back after another document names a new one, `id~2`: its rows are not one running text."""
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
    """The same sentences, in copies of their documents that have `texts` as their only references."""
    copies = {id(s.document): s.document for s in sentences}
    copies = {key: Document(row._replace(ref=None, more_refs=()) for row in own) for key, own in copies.items()}
    placed = [replace(s, ref=text, document=copies[id(s.document)]) for s, text in zip(sentences, texts, strict=True)]
    for sentence in placed:
        sentence.document[sentence.index] = sentence.segment._replace(ref=sentence.ref)
    return placed


class Corpus(list[Sentence]):
    """Sentences in their order, with where they came from."""

    def __init__(self, sentences: Iterable[Sentence], files: CorpusFiles) -> None:
        super().__init__(sentences)
        self.files, self.name = files, files.data or files.ref or str(InMemory())
        self.has_sources = bool(files.data or not files.ref)  # outputs may be scored against a reference file alone
        self.further_references: list[Sequence[str | None]] = []  # each with a text for every sentence
        self._first_length = len(self)

    def __getitem__(self, place: Any) -> Any:
        """A slice still knows its files and languages."""
        if not isinstance(place, slice):
            return super().__getitem__(place)
        return self.with_sentences(super().__getitem__(place))

    def with_sentences(self, sentences: Iterable[Sentence]) -> "Corpus":
        part = Corpus(sentences, self.files)
        part.name, part.has_sources, part._first_length = self.name, self.has_sources, self._first_length
        part.further_references = self.further_references if part.is_whole else []
        return part

    @property
    def is_whole(self) -> bool:
        return len(self) == self._first_length

    @property
    def has_documents(self) -> bool:
        return any(sentence.doc is not None for sentence in self)

    def require_references(self) -> None:
        if all(sentence.ref is None for sentence in self):
            raise no_references(self.name)

    def complete_sentences(self) -> list[Sentence]:
        """The sentences to learn from. The others still serve as context."""
        self.require_references()
        complete = [sentence for sentence in self if sentence.segment.is_complete]
        if not complete:
            raise UserError(f"{self.name}: no row has both a source and a reference")
        if dropped := sum(not (own.segment.is_complete or own.fields.get(CONTEXT_ONLY)) for own in self):
            log.warning("%s: dropped %d of %d rows with an empty side", self.name, dropped, len(self))
        return complete


def no_references(name: object) -> UserError:
    return UserError(
        f"{name}: the corpus has no reference translations; give them with --ref, "
        "or in a table as a column named ref or after --tgt-lang"
    )


Data = StrPath | CorpusFiles | Iterable[Any]  # a file, several that make one corpus, or items in memory
