"""`cpl corpus`: print a corpus or its statistics, or split it by whole documents, for each corpus and direction."""

import json
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, combinations, groupby, islice
from operator import attrgetter
from typing import Any

from cplcore.corpus.columns import RESERVED_COLUMNS
from cplcore.corpus.corpus import CONTEXT_ONLY, Fields, Segment, no_references, normalize_column
from cplcore.corpus.directions import direction_by_name, direction_names, group_documents, with_reverses
from cplcore.corpus.reading import read_segments, stream_corpora
from cplcore.defaults import DOCUMENT_SENTENCES, PAPER_SPLIT, SPLIT_OPTIONS, as_flags, split_sizes
from cplcore.runtime.errors import UserError, log, without_log
from cplcore.runtime.files import json_line
from cplcore.runtime.run_folder import RunFolder
from cplcore.settings import CorpusFiles, Direction

_MIN_PASSAGES = 16  # into which a corpus with too few documents is cut
_Directions = frozenset[Direction]  # those that occur in one document


def print_corpus(corpora: list[CorpusFiles], both_directions: bool, only_statistics: bool) -> None:
    segments, counts = chain.from_iterable(_streams(corpora)), CorpusCounts()
    for segment in counts.count(with_reverses(segments) if both_directions else segments):
        if not only_statistics:
            sys.stdout.buffer.write(f"{json_line(_as_row(segment))}\n".encode())  # UTF-8, whatever the locale
    sys.stdout.flush()
    name = ", ".join(dict.fromkeys(str(files.data) for files in corpora))
    if not counts.segments:
        raise UserError(f"{name}: the corpus is empty")
    if only_statistics:
        print(json.dumps(asdict(counts), indent=2))
    else:
        log.info("%s: %s", name, counts)


def write_split(corpora: list[CorpusFiles], sizes: dict[str, int], folder: RunFolder) -> None:
    assert folder.path
    splits, direction = split_corpora(corpora, sizes), corpora[0].direction
    if len(corpora) == 1:  # the rows of several have their languages already
        direction = direction.or_else(direction_by_name(corpora[0], direction))
        for rows in splits.values():
            rows[:] = [row._replace(direction=row.direction.or_else(direction)) for row in rows]

    def as_line(row: Segment) -> str:
        fields = {name: value for name, value in row.fields.items() if normalize_column(name) not in RESERVED_COLUMNS}
        return json_line(_as_row(row) | fields)

    counts = {name: CorpusCounts() for name in splits}
    folder.claim([f"{name}.jsonl" for name in splits])
    for name, rows in splits.items():
        folder.write([(f"{name}.jsonl", map(as_line, counts[name].count(rows)))])
        log.info("%s: %s", folder.path / f"{name}.jsonl", counts[name])
    folder.save_record(counts={name: asdict(counts[name]) for name in splits}, leaks=_count_leaks(splits))


def _streams(corpora: Sequence[CorpusFiles]) -> list[Iterator[Segment]]:
    """Return each corpus's segments. They carry directions only in a mix, or where the file states them."""
    files = corpora[0]
    if len(corpora) > 1 or files.both_directions:
        return stream_corpora(corpora)
    rows = read_segments(files)
    return [(r._replace(direction=r.direction.or_else(files.direction)) if any(r.direction) else r for r in rows)]


def _as_row(segment: Segment) -> dict[str, Any]:
    return {"doc": segment.doc, "src": segment.src, "ref": segment.ref, **segment.direction.languages}


# ---- Statistics ----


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
        """Yield the segments, and count them as they pass."""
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


def _normalize(text: str | None) -> str:
    return " ".join(unicodedata.normalize("NFC", text or "").casefold().split())


def _count_leaks(splits: dict[str, list[Segment]]) -> dict[str, int]:
    """Return, for each two splits, how many source sentences of the later one are in the earlier one too."""
    sources = {name: [_normalize(row.src) for row in rows if row.is_complete] for name, rows in splits.items()}
    distinct = {name: set(texts) for name, texts in sources.items()}
    return {f"{b} in {a}": sum(text in distinct[a] for text in sources[b]) for a, b in combinations(splits, 2)}


# ---- The split ----


def split_corpora(corpora: Sequence[CorpusFiles], given: dict[str, int]) -> dict[str, list[Segment]]:
    """Return each split's rows, in the corpora's order. The `given` sizes count sentences for sft, else documents."""
    splitter = _Splitter(given)
    for index, (files, segments) in enumerate(zip(corpora, _streams(corpora), strict=True)):
        to_measure: Iterable[Segment] = _streams(corpora)[index]
        documents = _usable_documents(segments)
        if not (head := list(islice(documents, len(PAPER_SPLIT)))):
            raise no_references(files.data)
        first_row = head[0][0]
        if first_row.doc is None:
            log.warning("%s has no documents, so the split counts each sentence as one", files.data)
        elif len(head) < len(PAPER_SPLIT) and not given:  # a book, or a stray blank line
            length = max(1, min(DOCUMENT_SENTENCES, sum(map(len, head)) // _MIN_PASSAGES))
            log.info("%s has too few documents to split, so each %d sentences count as one", files.data, length)
            to_measure = [
                row._replace(doc=f"{row.doc}.{position // length + 1}")
                for document in group_documents(chain.from_iterable(head))
                for position, row in enumerate(document)
            ]
            head = list(_usable_documents(to_measure))
        may_be_a_mix = any(first_row.direction) and (files.both_directions or not all(files.direction))
        with without_log():
            lengths = _document_lengths(to_measure, given, may_be_a_mix)
        splitter.add_corpus(index, files.data, chain(head, documents), lengths, first_row.doc is not None)
    splits = splitter.splits
    _hide_held_out_texts(splits)
    return {name: list(with_reverses(rows)) if corpora[0].both_directions else rows for name, rows in splits.items()}


def _usable_documents(segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    return (document for document in group_documents(segments) if any(row.is_complete for row in document))


def _directions_in(document: list[Segment]) -> _Directions:
    return frozenset(row.direction for row in document)


def _document_lengths(
    segments: Iterable[Segment], given: dict[str, int], may_be_a_mix: bool
) -> dict[_Directions, list[int]]:
    """Return the documents' numbers of complete sentences, until there are enough for every split.

    A mix is read to its end, since its last row may bring another direction.
    """
    sizes, lengths = PAPER_SPLIT | given, defaultdict[_Directions, list[int]](list)
    missing_sft = sizes.pop("sft")
    missing_others = DOCUMENT_SENTENCES * sum(sizes.values())  # in sentences, as for a corpus without documents
    for document in _usable_documents(segments):
        directions = _directions_in(document) if may_be_a_mix or not lengths else next(iter(lengths))
        lengths[directions].append(length := sum(row.is_complete for row in document))
        if missing_sft <= 0:
            missing_others -= 1 if document[0].doc is None else DOCUMENT_SENTENCES
        missing_sft -= length
        if max(missing_sft, missing_others) <= 0 and not may_be_a_mix:
            break
    return lengths


def _group_directions(direction_sets: list[_Directions]) -> dict[_Directions, str]:
    """Return the name of each set's group. Directions that meet in a document form one group, with one set of sizes."""
    names = direction_names(chain.from_iterable(direction_sets))
    groups: dict[str, set[str]] = {}  # for each direction's name
    for directions in direction_sets:
        merged = {member for direction in directions for member in groups.get(names[direction], [names[direction]])}
        groups |= dict.fromkeys(merged, merged)
    return {directions: " and ".join(sorted(groups[names[next(iter(directions))]])) for directions in direction_sets}


class _Splitter:
    """Deals documents out to the splits, and keeps all versions of a document in one."""

    def __init__(self, given: dict[str, int]) -> None:
        self.given, self.splits = given, {name: list[Segment]() for name in PAPER_SPLIT | given}
        # For each text that has been placed, its split under each (corpus, direction) that it came in.
        self._placed = defaultdict[str, dict[tuple[int, Direction], str]](dict)

    def add_corpus(
        self,
        corpus: int,
        path: object,
        documents: Iterable[list[Segment]],
        lengths: dict[_Directions, list[int]],
        has_documents: bool,
    ) -> None:
        """Choose the sizes for each group of directions, and read `documents` until every split has them."""
        groups, sizes = _group_directions(list(lengths)), {}
        for group in dict.fromkeys(groups.values()):
            in_group = [n for directions in lengths if groups[directions] == group for n in lengths[directions]]
            sizes[group], defaults = split_sizes(in_group, self.given, has_documents), PAPER_SPLIT | self.given
            if chosen := {SPLIT_OPTIONS[name]: size for name, size in sizes[group].items() if size != defaults[name]}:
                log.info("for %s, chose %s", group if len(set(groups.values())) > 1 else path, as_flags(chosen))

        missing = {group: Counter(sizes[group]) for group in sizes}  # `+counter` keeps the positive counts
        for document in documents:
            # Where the first row had no direction, there is only one group.
            quota = missing[groups.get(_directions_in(document)) or next(iter(missing))]
            name = self._split_of_other_version(corpus, document) or next(iter(+quota), "")
            if quota[name] > 0:
                quota[name] -= sum(row.is_complete for row in document) if name == "sft" else 1
                self.splits[name] += document
                for row in document:
                    for text in (row.src, row.ref):
                        self._placed[_normalize(text)].setdefault((corpus, row.direction), name)
            if not any(+quota for quota in missing.values()):
                return

        for group, quota in missing.items():
            for name, shortfall in (+quota).items():
                size, unit = sizes[group][name], "sentences" if name == "sft" else "documents"
                if name not in self.given and shortfall < size:  # another corpus has decided where some documents go
                    continue
                where = f" in {group}" if len(missing) > 1 else ""
                raise UserError(
                    f"{path} is too small: the {name} split gets {size - shortfall:,} of {size:,} {unit}{where}; "
                    "lower --sft-sentences, --preference-docs or --test-docs"
                )

    def _split_of_other_version(self, corpus: int, document: list[Segment]) -> str | None:
        """Return the split that has most of the document already: in another direction, or from another corpus."""
        votes, complete = Counter[str](), [row for row in document if row.is_complete]
        for row in complete:
            earlier = chain.from_iterable(self._placed.get(_normalize(text), {}).items() for text in (row.src, row.ref))
            votes.update({name: 1 for origin, name in earlier if origin != (corpus, row.direction)})
        return next((name for name, count in votes.most_common(1) if 2 * count > len(complete)), None)


def _hide_held_out_texts(splits: dict[str, list[Segment]]) -> None:
    """Keep a training row only as context if its source or reference is in the test or validation split."""
    held_out = [row for name in ("test", "validation") for row in splits.get(name, ()) if row.is_complete]
    texts = {_normalize(text) for row in held_out for text in (row.src, row.ref)}
    for name in ("sft", "preference"):
        rows, leaks = splits[name], 0
        for index, row in enumerate(rows):
            if row.is_complete and (_normalize(row.src) in texts or _normalize(row.ref) in texts):
                # Without the mark, a metric that needs no reference would have the row sampled.
                fields = Fields(row.fields.where, [*row.fields.items(), (CONTEXT_ONLY, True)])
                rows[index] = row._replace(ref=None, more_refs=(), fields=fields)
                leaks += 1
        if leaks and not any(row.is_complete for row in rows):
            raise UserError(f"all {leaks:,} sentences of the {name} split are among the held-out ones too")
        if leaks:
            log.info("%s: %d sentences are held out too, so they stay only as context", name, leaks)
