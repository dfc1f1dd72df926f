"""Directions: told from file names, turned round, and named."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path

from cplcore.corpus.corpus import Sentence
from cplcore.corpus.formats.segment import Segment
from cplcore.corpus.languages import is_well_known, language_code, language_pair, require_language, same_language
from cplcore.runtime.errors import UserError, flag, log
from cplcore.settings import CorpusFiles, Direction

_LANGUAGE_SUFFIX = re.compile(r"\.([a-z]{2,3}(?:[_-][A-Za-z]{2,4})?)(?:\.txt)?(?:\.(?:gz|xz|bz2|zst))?$")
_MOST_ECHOES = 0.8  # of a chat's turns, which may return a greeting in the other language


def _by_suffixes(files: CorpusFiles) -> Direction:
    """Of corpus.en and corpus.de, or of src.eng.txt and ref.deu.txt."""

    def language(path: Path | None) -> str | None:
        found = path and _LANGUAGE_SUFFIX.search(path.name)
        return found[1] if found and is_well_known(found[1]) else None

    return Direction(language(files.data), language(files.ref))


def direction_by_name(files: CorpusFiles, known: Direction) -> Direction:
    """What the files' names add to the `known` side, if any: by their suffixes, or by a pair such as en-de in one."""
    found = _by_suffixes(files)
    pair = language_pair(files.data.name) if files.data else None
    if pair and all(map(is_well_known, pair)):
        so_far = known.or_else(found)
        for option in (Direction(*pair), Direction(*pair).reverse):  # many such names are in alphabetical order
            if all(same_language(own, other) for own, other in zip(option, so_far, strict=True) if own and other):
                found = found.or_else(option)
                break
    source, target = known.or_else(found)
    if source and target and require_language(source) == require_language(target):
        return Direction()
    return Direction(*(None if own else new for own, new in zip(known, found, strict=True)))


def against_its_name(files: CorpusFiles) -> str | None:
    """How the languages that a corpus is read in contradict its files' names, if they do."""
    pair = [code for code in (files.data and language_pair(files.data.name)) or () if is_well_known(code)]
    named = zip(Direction._fields, (files.data, files.ref), _by_suffixes(files), files.direction, strict=True)
    for key, path, found, wanted in named:
        options = [found] if found else pair * (len(pair) == 2)
        if options and wanted and not any(same_language(option, wanted) for option in options):
            return (
                f"by its name, {path if found else files.data} is not in {wanted}, which an option or the adapter asks "
                f"for; give each corpus its own with --directions, or pass {flag(key)} '' to go by the names"
            )
    return None


def _says_it_twice(document: list[Segment]) -> bool:
    directions = defaultdict(set)
    for row in document:
        for text in (row.src, row.ref):
            directions[text].add(row.direction)
    again = sum(any(text and len(directions[text]) > 1 for text in (row.src, row.ref)) for row in document)
    return again > _MOST_ECHOES * len(document)


def with_versions_apart(segments: Iterable[Segment]) -> Iterator[Segment]:
    """One id for a text in several directions makes no chat: a row's context would hold its own translation."""
    warned = False
    for (doc, is_stated), rows in groupby(segments, key=lambda row: (row.doc, any(row.direction))):
        if doc is None or not is_stated:
            yield from rows
            continue
        if not _says_it_twice(document := list(rows)):
            yield from document
            continue
        if not warned:
            log.warning(
                "the document %r has the same text in several directions; each run is a document of its own", doc
            )
            warned = True
        for number, (_, run) in enumerate(groupby(document, key=attrgetter("direction")), 1):
            yield from (row._replace(doc=f"{doc}~{number}" if number > 1 else doc) for row in run)


def documents_of(segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    """Where there are no documents, each segment alone."""
    for doc, rows in groupby(segments, key=attrgetter("doc")):
        while document := list(islice(rows, 1 if doc is None else None)):
            yield document


def _reverse(row: Segment) -> Segment:
    if not all(row.direction):
        raise UserError("--both-directions needs to know both languages; give --src-lang and --tgt-lang")
    return Segment(
        row.doc and f"{row.doc}~reverse", row.ref or "", row.src, None, (), row.direction.reverse, row.fields
    )


def with_reverses(segments: Iterable[Segment]) -> Iterator[Segment]:
    """Each document and then its reverse, once: a corpus that already is so stays as it is."""
    added: list[tuple[str, str]] = []
    for document in documents_of(segments):
        if [(row.src, row.ref or "") for row in document] == added:
            added = []
            continue
        yield from (row._replace(line=None) for row in document)
        yield from map(_reverse, document)
        added = [(row.ref or "", row.src) for row in document]


def direction_names(directions: Iterable[Direction]) -> dict[Direction, str]:
    """`en-de`, however each is spelled. A script or region is added only to tell two varieties apart: `en-pt_BR`."""

    def in_full(language: str | None) -> str:
        return require_language(language).maximize().simplify_script().to_tag().replace("-", "_") if language else "any"

    short = {own: "-".join(language_code(side) if side else "any" for side in own) for own in directions}
    full = {own: tuple(map(in_full, own)) for own in short}
    varieties = Counter((name, side) for name, side, _ in {(short[d], n, full[d][n]) for d in short for n in (0, 1)})
    return {
        own: "-".join(full[own][n] if varieties[name, n] > 1 else code for n, code in enumerate(name.split("-")))
        for own, name in short.items()
    }


def by_direction(sentences: Sequence[Sentence]) -> dict[str, list[int]]:
    """The sentences' numbers under each direction's name, in the order in which the directions first come."""
    names, numbers = direction_names(dict.fromkeys(sentence.direction for sentence in sentences)), defaultdict(list)
    for number, sentence in enumerate(sentences):
        numbers[names[sentence.direction]].append(number)
    return dict(numbers)
