"""TMX translation memories. A unit is a segment, and there are no documents."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cplcore.corpus.corpus import FIRST_REFERENCE, Segment
from cplcore.corpus.directions import AMBIGUOUS, DirectionFilter
from cplcore.corpus.languages import in_language
from cplcore.corpus.markup import XmlParser
from cplcore.runtime.errors import UserError, log
from cplcore.settings import CorpusFiles

_MAX_VARIANTS = 1000


class _Unit(NamedTuple):
    line: int
    source_language: str
    languages: list[str]
    texts: list[str]  # one for each of `languages`


class _UnitParser(XmlParser[_Unit]):
    structure_tags = ("seg", "tuv", "tu")
    code_tags = ("bpt", "ept", "it", "ph", "ut")  # these hold the original file's formatting, not its text
    _source_language = _language = ""
    _unit: _Unit | None = None

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "header":
            self._source_language = attributes.get("srclang", "")
        elif tag == "tu":
            if self._unit:
                self.fail("<tu> inside <tu>")
            self._unit = _Unit(self.line, attributes.get("srclang", self._source_language), [], [])
        elif tag == "tuv":
            self._language = attributes.get("xml:lang", attributes.get("lang", ""))  # `lang` until TMX 1.2
        elif tag == "seg":
            if not (self._unit and self._language):
                self.fail("<seg> outside a <tu>, or in a <tuv> that names no language")
            if len(self._unit.languages) == _MAX_VARIANTS:
                self.fail(f"a unit is over the limit of {_MAX_VARIANTS:,} texts")
            self.read_segment(self._unit.texts.append)
            self._unit.languages.append(self._language)
            self._language = ""

    def end(self, tag: str) -> None:
        if tag == "tu" and self._unit:
            self.finished.append(self._unit)
            self._unit = None


def read_tmx(path: Path, files: CorpusFiles) -> Iterator[Segment]:
    parser, multi_reference_units = _UnitParser(path, files.encoding), 0
    directions = DirectionFilter(path, files.direction, files.both_directions)
    try:
        for unit in parser:
            sources, targets = _choose_sides(unit, files, f"{path}:{unit.line}")
            if not sources or (not targets and len(unit.languages) > 1):
                directions.skip("-".join(unit.languages)[:40] or "empty")
                continue
            direction = directions.keep(unit.languages[sources[0]], unit.languages[targets[0]] if targets else "")
            if direction is not None:
                references = [unit.texts[index] for index in targets]
                multi_reference_units += len(references) > 1
                first = references[0] if references else None
                yield Segment(None, unit.texts[sources[0]], first, None, tuple(references[1:]), direction)
        directions.require_some()
    finally:  # a split stops reading early
        directions.report()
        if parser.codes_seen:
            log.info("%s: left out %d inline formatting codes", path, parser.codes_seen)
        if multi_reference_units:
            log.info("%s: %d units have several references. %s", path, multi_reference_units, FIRST_REFERENCE)


def _choose_sides(unit: _Unit, files: CorpusFiles, where: str) -> tuple[list[int], list[int]]:
    """Return the indices of a unit's source and of its references.

    Without --src-lang, the file's source language counts. A side that nothing names takes the texts that are left.
    """
    labels, indices = unit.languages, range(len(unit.languages))
    sources, targets = in_language(labels, files.src_lang), in_language(labels, files.tgt_lang)
    if not files.src_lang:
        left = [index for index in indices if index not in targets]
        sources = [index for index in left if labels[index].lower() == unit.source_language.lower()] or left
    if not files.tgt_lang:
        targets = [index for index in indices if index not in sources]
    for side in (sources, targets):
        if len(languages := sorted({labels[index].lower() for index in side})) > 1:
            raise UserError(f"{where}: both {languages[0]} and {languages[1]} fit, {AMBIGUOUS} as the file has them")
    if len(sources) > 1 or set(sources) & set(targets):
        raise UserError(f"{where}: the unit has two sources, or one text that fits both --src-lang and --tgt-lang")
    return sources, targets
