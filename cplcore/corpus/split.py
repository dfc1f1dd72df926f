"""The split, by whole documents, for each corpus and direction."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from cplcore.corpus.corpus import no_references
from cplcore.corpus.counts import folded
from cplcore.corpus.directions import direction_names, documents_of, with_reverses
from cplcore.corpus.formats.segment import CONTEXT_ONLY, Fields, Segment
from cplcore.corpus.reading import labelled_parts
from cplcore.defaults import DOCUMENT_SENTENCES, PAPER_SPLIT, SPLIT_OPTIONS, as_flags, split_sizes
from cplcore.runtime.errors import UserError, log, without_log
from cplcore.settings import CorpusFiles, Direction

_LEAST_PASSAGES = 16
_Directions = frozenset[Direction]  # of one document


def _usable_documents(segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    return (document for document in documents_of(segments) if any(row.is_complete for row in document))


def _directions(document: list[Segment]) -> _Directions:
    return frozenset(row.direction for row in document)


def _share_names(found: Iterable[_Directions]) -> dict[_Directions, str]:
    """The share of a corpus that each document counts towards. Directions that meet inside a document have one."""
    names = direction_names(chain.from_iterable(kinds := list(found)))
    shares: list[set[str]] = []
    for own in ({names[direction] for direction in kind} for kind in kinds):
        shares = [
            *(share for share in shares if not share & own),
            own.union(*(share for share in shares if share & own)),
        ]
    name_of = {name: " and ".join(sorted(share)) for share in shares for name in share}
    return {kind: name_of[names[next(iter(kind))]] for kind in kinds}


class _Split:
    def __init__(self, given: dict[str, int]) -> None:
        self.given, self.rows = given, {name: list[Segment]() for name in PAPER_SPLIT | given}
        # For each text that has been placed, its split under each corpus and direction that it came in.
        self._placed = defaultdict[str, dict[tuple[int, Direction], str]](dict)

    def _split_of_twin(self, corpus: int, document: list[Segment]) -> str | None:
        """Where most of the document already is: as its reverse, with another language, or from another corpus."""
        votes, complete = Counter[str](), [row for row in document if row.is_complete]
        for row in complete:
            places = chain.from_iterable(
                self._placed.get(folded(text or ""), {}).items() for text in (row.src, row.ref)
            )
            votes.update(dict.fromkeys((name for came_in, name in places if came_in != (corpus, row.direction)), 1))
        return next((name for name, count in votes.most_common(1) if 2 * count > len(complete)), None)

    def take(
        self,
        corpus: int,
        documents: Iterable[list[Segment]],
        shares: dict[_Directions, str],
        sizes: dict[str, dict[str, int]],
        file: object,
    ) -> None:
        """Reads only until every share is full."""
        wanted = {share: Counter(own) for share, own in sizes.items()}
        for document in documents:
            own = wanted[shares.get(_directions(document)) or next(iter(wanted))]  # where the first had no direction
            name = self._split_of_twin(corpus, document) or next(iter(+own), "")
            if own[name] > 0:
                own[name] -= sum(row.is_complete for row in document) if name == "sft" else 1
                self.rows[name] += document
                for row in document:
                    for text in (row.src, row.ref or ""):
                        self._placed[folded(text)].setdefault((corpus, row.direction), name)
            if not any(+left for left in wanted.values()):
                return
        for share, left in wanted.items():
            for name, missing in (+left).items():
                size, unit = sizes[share][name], "sentences" if name == "sft" else "documents"
                if name not in self.given and missing < size:  # another corpus has decided where some documents go
                    continue
                raise UserError(
                    f"{file} is too small: the {name} split gets {size - missing:,} of {size:,} {unit}"
                    f"{f' in {share}' * (len(wanted) > 1)}; lower --sft-sentences, --preference-docs or --test-docs"
                )


def _lengths(segments: Iterable[Segment], given: dict[str, int], may_be_a_mix: bool) -> dict[_Directions, list[int]]:
    """The complete sentences of each document. The last row of a mix may bring another direction, so all are read."""
    sizes, lengths = PAPER_SPLIT | given, defaultdict[_Directions, list[int]](list)
    sentences, documents = sizes.pop("sft"), DOCUMENT_SENTENCES * sum(sizes.values())  # which suffice in any case
    for document in _usable_documents(segments):
        kind = _directions(document) if may_be_a_mix or not lengths else next(iter(lengths))
        lengths[kind].append(length := sum(row.is_complete for row in document))
        documents -= (sentences <= 0) * (1 if document[0].doc is None else DOCUMENT_SENTENCES)
        sentences -= length
        if max(sentences, documents) <= 0 and not may_be_a_mix:
            break
    return lengths


def _in_passages(segments: Iterable[Segment], length: int) -> Iterator[Segment]:
    for document in documents_of(segments):
        yield from (row._replace(doc=f"{row.doc}.{place // length + 1}") for place, row in enumerate(document))


def _as_context(row: Segment) -> Segment:
    """Marked, because a metric that needs no reference would have it sampled."""
    return row._replace(
        ref=None, more_refs=(), fields=Fields(row.fields.where, [*row.fields.items(), (CONTEXT_ONLY, True)])
    )


def _without_held_out(splits: dict[str, list[Segment]]) -> dict[str, list[Segment]]:
    """A training row that shares a text with the test or validation split stays only as context."""
    held_out = [row for name in ("test", "validation") for row in splits.get(name, ()) if row.is_complete]
    texts = {folded(text or "") for row in held_out for text in (row.src, row.ref)}
    for name in ("sft", "preference"):
        rows = splits[name]
        leaks = [row.is_complete and not texts.isdisjoint(map(folded, (row.src, row.ref or ""))) for row in rows]
        splits[name] = [_as_context(row) if leak else row for row, leak in zip(rows, leaks, strict=True)]
        if any(leaks) and not any(row.is_complete for row in splits[name]):
            raise UserError(f"all {sum(leaks):,} sentences of the {name} split are among the held-out ones too")
        if any(leaks):
            log.info("%s: %d sentences are held out too, so they stay only as context", name, sum(leaks))
    return splits


def split_corpora(corpora: Sequence[CorpusFiles], given: dict[str, int]) -> dict[str, list[Segment]]:
    """Whole documents in the corpora's order. The `given` sizes count sentences for sft, else documents."""
    split = _Split(given)
    for number, (files, segments) in enumerate(zip(corpora, labelled_parts(corpora), strict=True)):
        again: Iterable[Segment] = labelled_parts(corpora)[number]
        documents = _usable_documents(segments)
        if not (begun := list(islice(documents, len(PAPER_SPLIT)))):
            raise no_references(files.data)
        first = begun[0]
        if first[0].doc is None:
            log.warning("%s has no documents, so the split counts each sentence as one", files.data)
        elif len(begun) < len(PAPER_SPLIT) and not given:  # a book, or a stray blank line
            length = max(1, min(DOCUMENT_SENTENCES, sum(map(len, begun)) // _LEAST_PASSAGES))
            log.info("%s has too few documents to split, so each %d sentences count as one", files.data, length)
            again = list(_in_passages(chain.from_iterable(begun), length))
            begun = list(_usable_documents(again))
        may_be_a_mix = any(first[0].direction) and (files.both_directions or not all(files.direction))
        with without_log():
            lengths = _lengths(again, given, may_be_a_mix)
        shares, sizes = _share_names(lengths), {}
        for share in dict.fromkeys(shares.values()):
            own = [length for kind in lengths if shares[kind] == share for length in lengths[kind]]
            sizes[share] = split_sizes(own, given, first[0].doc is not None)
            if chosen := {
                SPLIT_OPTIONS[name]: size for name, size in sizes[share].items() if size != (PAPER_SPLIT | given)[name]
            }:
                log.info("for %s, chose %s", share if len(set(shares.values())) > 1 else files.data, as_flags(chosen))
        split.take(number, chain(begun, documents), shares, sizes, files.data)
    splits, both = _without_held_out(split.rows), corpora[0].both_directions
    return {name: list(with_reverses(rows)) if both else rows for name, rows in splits.items()}
