"""Counting a corpus, and the paper's split of it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations, groupby
from operator import attrgetter

from cplcore.corpus.corpus import no_references
from cplcore.corpus.formats.segment import Segment
from cplcore.corpus.reading import read_segments
from cplcore.corpus.settings import CorpusFiles
from cplcore.runtime.errors import UserError, log


@dataclass
class CorpusCounts:
    segments: int = 0
    documents: int = 0
    longest_document: int = 0  # in segments
    empty_sources: int = 0
    empty_references: int = 0
    complete: int = 0  # with both sides, and so used in training
    source_words: int = 0  # between white space
    reference_words: int = 0

    def count(self, segments: Iterable[Segment]) -> Iterator[Segment]:
        for doc, rows in groupby(segments, key=attrgetter("doc")):
            before = self.segments
            for row in rows:
                source, reference = len(row.src.split()), len((row.ref or "").split())
                self.segments += 1
                self.source_words += source
                self.reference_words += reference
                self.empty_sources += not source
                self.empty_references += not reference
                self.complete += bool(source and reference)
                yield row
            if doc is not None:
                self.documents += 1
                self.longest_document = max(self.longest_document, self.segments - before)

    def __str__(self) -> str:
        documents = f" in {self.documents:,} documents" if self.documents else ", no documents"
        return (
            f"{self.segments:,} segments{documents}; {self.empty_sources:,} without a source, "
            f"{self.empty_references:,} without a reference; {self.source_words:,} source words"
        )


def _usable_documents(corpus: CorpusFiles) -> Iterator[list[Segment]]:
    has_references = False
    for doc, rows in groupby(read_segments(corpus), key=attrgetter("doc")):
        if doc is None:
            log.warning("%s has no documents, so the split counts each sentence as one", corpus.data)
        for document in ([row] for row in rows) if doc is None else [list(rows)]:
            if any(row.is_complete for row in document):
                has_references = True
                yield document
    if not has_references:
        raise no_references(corpus.data)


def split_corpus(corpus: CorpusFiles, sizes: dict[str, int]) -> dict[str, list[Segment]]:
    """Whole documents in the corpus's order: `sizes` counts sentences for sft, else documents. The rest is not read."""
    documents, splits = _usable_documents(corpus), {}
    for name, wanted in sizes.items():
        rows: list[Segment] = []
        taken, unit = 0, "sentences" if name == "sft" else "documents"
        while taken < wanted:
            if (document := next(documents, None)) is None:
                raise UserError(
                    f"{corpus.data} is too small: the {name} split gets {taken:,} of {wanted:,} {unit}; "
                    "lower --sft-sentences, --preference-docs or --test-docs"
                )
            rows += document
            taken += sum(row.is_complete for row in document) if name == "sft" else 1
        splits[name] = rows
    return splits


def count_leaks(splits: dict[str, list[Segment]]) -> dict[str, int]:
    """How many source sentences of a later split are also in an earlier one, but for case and spacing."""
    sources = {name: [" ".join(row.src.casefold().split()) for row in rows] for name, rows in splits.items()}
    leaks = {}
    for earlier, later in combinations(splits, 2):
        seen = set(sources[earlier]) - {""}
        repeats = [row.src for row, text in zip(splits[later], sources[later], strict=True) if text in seen]
        leaks[f"{later} in {earlier}"] = len(repeats)
        if repeats:
            longest = max(repeats, key=len)
            log.warning("leak: %d %s sentences are also in %s, such as %r", len(repeats), later, earlier, longest[:80])
    return leaks
