"""A corpus as sentences that know their place in their document."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter

from cplcore.data.formats.detect import read_format
from cplcore.data.formats.segment import Segment
from cplcore.data.records import CONDITIONS
from cplcore.errors import UserError, log
from cplcore.options.base import Condition
from cplcore.options.corpus import CorpusOptions
from cplcore.options.model import PromptOptions


@dataclass(frozen=True, slots=True)
class Sentence:
    doc: str | None
    index: int  # in its document; in the corpus where there are no documents
    src: str
    ref: str | None
    document: list[Segment] = field(repr=False, compare=False)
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


def read_segments(options: CorpusOptions) -> Iterator[Segment]:
    """The corpus row by row, without holding it in memory."""
    return _with_distinct_ids(read_format(options))


def place_in_documents(segments: Iterable[Segment]) -> list[Sentence]:
    sentences = []
    for doc, rows in groupby(_with_distinct_ids(segments), key=attrgetter("doc")):
        document = list(rows)
        sentences += [Sentence(doc, index, row.src, row.ref, document, row.line) for index, row in enumerate(document)]
    return sentences


def no_references(options: CorpusOptions) -> UserError:
    return UserError(
        f"{options.data}: the corpus has no reference translations; give them with --ref, "
        "or in a table as a column named ref or after --tgt-lang"
    )


def read_corpus(options: CorpusOptions, need_references: bool = True) -> list[Sentence]:
    sentences = place_in_documents(read_format(options))
    if not sentences:
        raise UserError(f"{options.data}: the corpus is empty")
    if need_references and all(sentence.ref is None for sentence in sentences):
        raise no_references(options)
    return sentences


def complete_sentences(sentences: list[Sentence], options: CorpusOptions) -> list[Sentence]:
    """The sentences to learn from. The others still serve as context."""
    complete = [sentence for sentence in sentences if sentence.document[sentence.index].is_complete]
    if not complete:
        raise UserError(f"{options.data}: no row has both a source and a reference")
    if dropped := len(sentences) - len(complete):
        log.warning("%s: dropped %d of %d rows with an empty side", options.data, dropped, len(sentences))
    return complete


def conditions_for(sentences: list[Sentence], options: PromptOptions) -> tuple[Condition, ...]:
    if options.condition != "sent" and all(sentence.doc is None for sentence in sentences):
        problem = f"{options.data} has no documents, so there is no context for the ctx condition"
        if options.condition:
            raise UserError(f"{problem}; give --docs, or use --condition sent")
        log.warning("%s: using sent alone", problem)
        return ("sent",)
    return tuple(condition for condition in CONDITIONS if options.condition in (None, "both", condition))
