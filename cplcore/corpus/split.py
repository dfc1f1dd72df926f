"""The paper's split, by whole documents, for each corpus and direction."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from cplcore.corpus.corpus import no_references
from cplcore.corpus.counts import folded
from cplcore.corpus.directions import direction_names, documents_of, with_reverses
from cplcore.corpus.formats.segment import Direction, Segment
from cplcore.corpus.reading import labelled_parts
from cplcore.corpus.settings import CorpusFiles
from cplcore.runtime.errors import UserError, log, without_log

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
    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes, self.rows = sizes, {name: list[Segment]() for name in sizes}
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
        self, corpus: int, documents: Iterable[list[Segment]], shares: dict[_Directions, str], file: object
    ) -> None:
        """Reads only until every share is full."""
        wanted = {share: Counter(self.sizes) for share in shares.values()}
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
                size, unit = self.sizes[name], "sentences" if name == "sft" else "documents"
                raise UserError(
                    f"{file} is too small: the {name} split gets {size - missing:,} of {size:,} {unit}"
                    f"{f' in {share}' * (len(wanted) > 1)}; lower --sft-sentences, --preference-docs or --test-docs"
                )


def _all_directions(corpora: Sequence[CorpusFiles], number: int) -> Iterable[_Directions]:
    """The last row may bring another, so the whole file is read."""
    with without_log():
        return dict.fromkeys(map(_directions, _usable_documents(labelled_parts(corpora)[number])))


def split_corpora(corpora: Sequence[CorpusFiles], sizes: dict[str, int]) -> dict[str, list[Segment]]:
    """Whole documents in the corpora's order: `sizes` counts sentences for sft, else documents."""
    split = _Split(sizes)
    for number, (files, segments) in enumerate(zip(corpora, labelled_parts(corpora), strict=True)):
        documents = _usable_documents(segments)
        if (first := next(documents, None)) is None:
            raise no_references(files.data)
        if first[0].doc is None:
            log.warning("%s has no documents, so the split counts each sentence as one", files.data)
        may_be_a_mix = any(first[0].direction) and (files.both_directions or not all(files.direction))
        shares = _share_names(_all_directions(corpora, number) if may_be_a_mix else [_directions(first)])
        split.take(number, chain([first], documents), shares, files.data)
    both = corpora[0].both_directions
    return {name: list(with_reverses(rows)) if both else rows for name, rows in split.rows.items()}
