"""Translation directions: selecting rows by theirs, taking one from file names, reversing, and naming."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path

from cplcore.corpus.corpus import Segment, Sentence
from cplcore.corpus.languages import (
    find_language,
    is_well_known,
    language_code,
    language_pair,
    require_language,
    same_language,
)
from cplcore.runtime.errors import UserError, flag, log
from cplcore.settings import CorpusFiles, Direction

AMBIGUOUS = "so the direction is ambiguous; give --src-lang and --tgt-lang"
_LANGUAGE_SUFFIX = re.compile(r"\.([a-z]{2,3}(?:[_-][A-Za-z]{2,4})?)(?:\.txt)?(?:\.(?:gz|xz|bz2|zst))?$")
_MAX_REPEATED_TURNS = 0.8  # as a share of a chat's turns, which may return a greeting in the other language


# ---- The language labels in a file, against the options ----


@lru_cache(maxsize=4096)
def _language_and_script(label: str) -> tuple[str | None, str | None] | None:
    language = None if label == "any" else find_language(label)  # WMT's `any` is not Anyin
    return (language.language, language.maximize().script) if language else None


@lru_cache(maxsize=4096)
def may_be_language(label: str, wanted: str | None) -> bool:
    """Return whether a label agrees with an option. One that names no language agrees with any."""
    return not wanted or not _language_and_script(label) or same_language(label, wanted)


@lru_cache(maxsize=4096)
def _may_be_variety(label: str, wanted: str | None) -> bool:
    """Return whether a label agrees with an option in its region too. Test sets hold pt_BR beside pt_PT."""
    if not (wanted and _language_and_script(label)):
        return True
    regions = {require_language(name).territory for name in (label, wanted)} - {None, "XX"}  # mBART writes en_XX
    return same_language(label, wanted) and len(regions) < 2


def stated_direction(labels: Sequence[str], wanted: Direction) -> Direction:
    """Return the languages that a file's source and target labels state, and that the options do not."""
    sides = zip(labels, wanted, strict=True)
    return Direction(*(label if not option and _language_and_script(label) else None for label, option in sides))


class DirectionFilter:
    """Selects a file's rows by their language labels, and counts those that it skips."""

    def __init__(self, path: object, wanted: Direction, both_directions: bool) -> None:
        self.path, self._wanted = path, wanted
        self._accepted = [wanted, wanted.reverse] if both_directions else [wanted]
        self._first_labels: dict[str, str] = {}  # for each wanted language, the first label that matched it
        self._kept, self._skipped = 0, Counter[str]()
        self._cache: dict[tuple[str, ...], Direction | None] = {}

    def keep(self, *labels: str) -> Direction | None:
        """Return a row's direction, given its source and target label, or None if the options leave the row out."""
        if labels not in self._cache:
            self._cache[labels] = self._match(labels)
        if (direction := self._cache[labels]) is None:
            self.skip("-".join(label or "?" for label in labels))
        else:
            self._kept += 1
        return direction

    def _match(self, labels: tuple[str, ...]) -> Direction | None:
        wanted = next((option for option in self._accepted if all(map(_may_be_variety, labels, option))), None)
        if wanted is None:
            return None
        for side, label, language in zip(("sources", "targets"), labels, wanted, strict=True):
            if language and _language_and_script(label):
                first = self._first_labels.setdefault(language, label)
                if _language_and_script(label) != _language_and_script(first):
                    raise UserError(f"{self.path} has {side} in {first} and in {label}, {AMBIGUOUS}")
        return stated_direction(labels, wanted).or_else(Direction() if wanted is self._wanted else wanted)

    def skip(self, direction: str) -> None:
        self._skipped[direction] += 1

    def require_some(self) -> None:
        if self._skipped and not self._kept:
            source, target = (language or "any" for language in self._wanted)
            raise UserError(f"{self.path} has nothing from {source} to {target}; its rows are {self._summary()}")

    def report(self) -> None:
        if (skipped := self._skipped.total()) and self._kept:
            message = "%s: skipped %d of %d rows in other directions: %s"
            log.warning(message, self.path, skipped, skipped + self._kept, self._summary())

    def _summary(self) -> str:
        return ", ".join(f"{count} {name}" for name, count in self._skipped.most_common(8))


# ---- File names ----


def _suffix_language(path: Path | None) -> str | None:
    """Return `en` for corpus.en, and `deu` for ref.deu.txt."""
    match = path and _LANGUAGE_SUFFIX.search(path.name)
    return match[1] if match and is_well_known(match[1]) else None


def _pair_in_name(path: Path | None) -> tuple[str, ...]:
    pair = path and language_pair(path.name)
    return pair if pair and all(map(is_well_known, pair)) else ()


def direction_by_name(files: CorpusFiles, known: Direction) -> Direction:
    """Return the languages that the file names add to `known`: by their suffixes, or by a pair such as en-de."""
    named = Direction(_suffix_language(files.data), _suffix_language(files.ref))
    if pair := _pair_in_name(files.data):
        for order in (Direction(*pair), Direction(*pair).reverse):  # many such names are in alphabetical order
            if all(same_language(a, b) for a, b in zip(order, known.or_else(named), strict=True) if a and b):
                named = named.or_else(order)
                break
    source, target = known.or_else(named)
    if source and target and require_language(source) == require_language(target):
        return Direction()
    return Direction(*(None if old else new for old, new in zip(known, named, strict=True)))


def conflict_with_names(files: CorpusFiles) -> str | None:
    """Return an error message if the languages that a corpus is read in contradict its file names."""
    for key, path, wanted in ("src_lang", files.data, files.src_lang), ("tgt_lang", files.ref, files.tgt_lang):
        suffix = _suffix_language(path)
        named = (suffix,) if suffix else _pair_in_name(files.data)
        if named and wanted and not any(same_language(language, wanted) for language in named):
            return (
                f"by its name, {path if suffix else files.data} is not in {wanted}, which an option or the adapter "
                f"asks for; give each corpus its own with --directions, or pass {flag(key)} '' to go by the names"
            )
    return None


# ---- Documents in several directions ----


def _repeats_in_another_direction(document: list[Segment]) -> bool:
    directions = defaultdict(set)
    for row in document:
        for text in (row.src, row.ref):
            directions[text].add(row.direction)
    repeated = sum(any(text and len(directions[text]) > 1 for text in (row.src, row.ref)) for row in document)
    return repeated > _MAX_REPEATED_TURNS * len(document)


def with_versions_apart(segments: Iterable[Segment]) -> Iterator[Segment]:
    """Split a document that holds one text in several directions, lest a row's context hold its translation."""
    warned = False
    for (doc, has_direction), rows in groupby(segments, key=lambda row: (row.doc, any(row.direction))):
        if doc is None or not has_direction:
            yield from rows
            continue
        if not _repeats_in_another_direction(document := list(rows)):
            yield from document
            continue
        if not warned:
            log.warning(
                "the document %r has the same text in several directions; each run is a document of its own", doc
            )
            warned = True
        for number, (_, version) in enumerate(groupby(document, key=attrgetter("direction")), 1):
            yield from (row._replace(doc=f"{doc}~{number}" if number > 1 else doc) for row in version)


def group_documents(segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    """Yield each document. Where there are none, each segment counts as one."""
    for doc, rows in groupby(segments, key=attrgetter("doc")):
        while document := list(islice(rows, 1 if doc is None else None)):
            yield document


def with_reverses(segments: Iterable[Segment]) -> Iterator[Segment]:
    """Yield each document and then its reverse. A reverse that the corpus already has there is not doubled."""
    last_reverse: list[tuple[str, str]] = []
    for document in group_documents(segments):
        if [(row.src, row.ref or "") for row in document] == last_reverse:
            last_reverse = []
            continue
        yield from (row._replace(line=None) for row in document)
        for row in document:
            if not all(row.direction):
                raise UserError("--both-directions needs to know both languages; give --src-lang and --tgt-lang")
            doc = row.doc and f"{row.doc}~reverse"
            yield Segment(doc, row.ref or "", row.src, direction=row.direction.reverse, fields=row.fields)
        last_reverse = [(row.ref or "", row.src) for row in document]


# ---- Names ----


def direction_names(directions: Iterable[Direction]) -> dict[Direction, str]:
    """Name each direction as in `en-de`. A script or region is added only to tell two varieties apart: `en-pt_BR`."""

    def full_code(language: str | None) -> str:
        return require_language(language).maximize().simplify_script().to_tag().replace("-", "_") if language else "any"

    codes = {direction: tuple(language_code(x) if x else "any" for x in direction) for direction in directions}
    varieties = defaultdict(set)
    for direction, pair in codes.items():
        for side in (0, 1):
            varieties[pair, side].add(full_code(direction[side]))
    return {
        direction: "-".join(full_code(direction[s]) if len(varieties[pair, s]) > 1 else pair[s] for s in (0, 1))
        for direction, pair in codes.items()
    }


def by_direction(sentences: Sequence[Sentence]) -> dict[str, list[int]]:
    """Return the sentences' indices under each direction's name, in the order in which the directions first occur."""
    names, indices = direction_names(dict.fromkeys(sentence.direction for sentence in sentences)), defaultdict(list)
    for index, sentence in enumerate(sentences):
        indices[names[sentence.direction]].append(index)
    return dict(indices)
