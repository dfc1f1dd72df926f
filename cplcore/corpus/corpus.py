"""A corpus as sentences that know their place in their document."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from cplcore.corpus.formats import FORMATS, SGML, TEXT, TMX, XML, Format
from cplcore.corpus.formats.json_rows import read_json_corpus
from cplcore.corpus.formats.segment import Segment
from cplcore.corpus.kinds import file_kind
from cplcore.corpus.languages import require_language, same_language
from cplcore.corpus.settings import CorpusFiles
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.settings import StrPath
from cplcore.runtime.text import InMemory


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


def _with_distinct_ids(segments: Iterable[Segment]) -> Iterator[Segment]:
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
    for doc, rows in groupby(_with_distinct_ids(segments), key=attrgetter("doc")):
        document = Document(rows)
        sentences += [Sentence(doc, index, row.src, row.ref, document, row.line) for index, row in enumerate(document)]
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
        part = Corpus(super().__getitem__(place), self.files)
        part._first_length = self._first_length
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
        if dropped := len(self) - len(complete):
            log.warning("%s: dropped %d of %d rows with an empty side", self.name, dropped, len(self))
        return complete


def no_references(name: object) -> UserError:
    return UserError(
        f"{name}: the corpus has no reference translations; give them with --ref, "
        "or in a table as a column named ref or after --tgt-lang"
    )


def _check_options(path: Path, kind: str, files: CorpusFiles) -> None:
    if not FORMATS.get(kind, Format()).reader:
        raise UserError(f"{path} is {kind}, which is not read as a corpus; save its texts one a line, or as a table")
    if kind in (XML, SGML) and files.ref and (other := file_kind(files.ref)) not in (XML, SGML):
        raise UserError(f"{path} is {kind}, so --ref must be too; {files.ref} is {other}")
    if kind != TEXT and (files.docs or (files.ref and kind not in (XML, SGML))):
        raise UserError(f"{path} is {kind}, but {'--docs' if files.docs else '--ref'} goes with a plain source file")
    if files.columns and (files.ref or files.docs or kind in (XML, SGML, TMX)):
        raise UserError(f"{path} is {kind}, which has no columns; leave out --columns")


def read_segments(files: CorpusFiles) -> Iterator[Segment]:
    """The corpus row by row, without holding it in memory."""
    path = files.data
    assert path
    for file in filter(None, (path, files.ref, files.docs)):
        if file.exists() and not (file.is_file() or file.is_dir()):
            raise UserError(f"{file} is a pipe or a device, but must be read more than once; save it to a file")
    for language in files.languages.values():
        require_language(language)
    _check_options(path, kind := file_kind(path), files)
    return _with_distinct_ids(resolve_name(f"cplcore.corpus.formats.{FORMATS[kind].reader}")(path, files))


def _sentences(items: InMemory, files: CorpusFiles) -> list[Sentence]:
    if all(isinstance(item, Sentence) for item in items):
        return items
    rows = InMemory({"doc": "1", "src": item} if isinstance(item, str) else item for item in items)
    return place_in_documents(read_json_corpus(rows, files))


def as_corpus(data: "Data", languages: dict[str, Any]) -> Corpus:
    """`languages` count where `data` names none."""
    if isinstance(data, Corpus) and data:
        for key, own in data.files.languages.items():
            if not same_language(own, languages.get(key, own)):
                raise UserError(f"{data.name} was read with {key} {own}, but here it is {languages[key]}")
        return data
    if isinstance(data, CorpusFiles):
        return read_corpus(**data.with_defaults(languages).given(CorpusFiles))
    return read_corpus(data, **languages)


def read_corpus(data: StrPath | Iterable[Any], **options: Any) -> Corpus:
    """A file in any format; or dicts with `src`, `ref` and `doc`; or the sentences of one document.

    `options` are `ref`, `docs`, `src_lang`, `tgt_lang`, `columns` and `quoted`.
    """
    if isinstance(data, str | os.PathLike):
        files = CorpusFiles.checked(options | {"data": Path(data)})
        corpus = Corpus(place_in_documents(read_segments(files)), files)
    else:
        files = CorpusFiles.checked(options)
        if files.ref or files.docs:
            raise UserError("`ref` and `docs` name files, and go with a source file")
        corpus = Corpus(_sentences(InMemory(data), files), files)
    if not corpus:
        raise UserError(f"{corpus.name}: the corpus is empty")
    return corpus


Data = StrPath | CorpusFiles | Iterable[Any]  # a file, several that make one corpus, or items in memory
