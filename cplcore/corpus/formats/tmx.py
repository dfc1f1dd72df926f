"""TMX translation memories. A unit is a segment, and there are no documents."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cplcore.corpus.formats.columns import in_language
from cplcore.corpus.formats.rows import DirectionFilter
from cplcore.corpus.formats.segment import AMBIGUOUS, FIRST_REFERENCE, Segment
from cplcore.corpus.formats.xml_parser import XmlParser
from cplcore.runtime.errors import UserError, log
from cplcore.settings import CorpusFiles

_MOST_VARIANTS = 1000


class _Unit(NamedTuple):
    line: int
    source_language: str
    languages: list[str]
    texts: dict[int, str]  # by their places in `languages`


class _Parser(XmlParser[_Unit]):
    structure = ("seg", "tuv", "tu")
    codes = ("bpt", "ept", "it", "ph", "ut")  # these hold the original file's formatting, not its text
    _source_language = _language = ""
    _unit: _Unit | None = None

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "header":
            self._source_language = attributes.get("srclang", "")
        elif tag == "tu":
            if self._unit:
                self.fail("<tu> inside <tu>")
            self._unit = _Unit(self.line, attributes.get("srclang", self._source_language), [], {})
        elif tag == "tuv":
            self._language = attributes.get("xml:lang", attributes.get("lang", ""))  # `lang` until TMX 1.2
        elif tag == "seg":
            if not (self._unit and self._language):
                self.fail("<seg> outside a <tu>, or in a <tuv> that names no language")
            if len(self._unit.languages) == _MOST_VARIANTS:
                self.fail(f"a unit is over the limit of {_MOST_VARIANTS:,} texts")
            self.read_text_into(self._unit.texts, len(self._unit.languages))
            self._unit.languages.append(self._language)
            self._language = ""

    def end(self, tag: str) -> None:
        if tag == "tu" and self._unit:
            self.finished.append(self._unit)
            self._unit = None


def _sides(unit: _Unit, files: CorpusFiles, where: str) -> tuple[list[int], list[int]]:
    """Where an option is missing, the file's own source language stands in for it, or else what is left."""
    labels, everything = unit.languages, range(len(unit.languages))
    sources, targets = in_language(labels, files.src_lang), in_language(labels, files.tgt_lang)
    if not files.src_lang:
        left = [number for number in everything if number not in targets]
        sources = [number for number in left if labels[number].lower() == unit.source_language.lower()] or left
    if not files.tgt_lang:
        targets = [number for number in everything if number not in sources]
    for side in (sources, targets):
        if len(found := sorted({labels[number].lower() for number in side})) > 1:
            raise UserError(f"{where}: both {found[0]} and {found[1]} fit, {AMBIGUOUS} as the file has them")
    if len(sources) > 1 or set(sources) & set(targets):
        raise UserError(f"{where}: the unit has two sources, or one text that fits both --src-lang and --tgt-lang")
    return sources, targets


def read_tmx(path: Path, files: CorpusFiles) -> Iterator[Segment]:
    parser, with_more = _Parser(path, files.encoding), 0
    directions = DirectionFilter(path, files.direction, files.both_directions)
    try:
        for unit in parser:
            sources, targets = _sides(unit, files, f"{path}:{unit.line}")
            if not sources or (not targets and len(unit.languages) > 1):
                directions.skip("-".join(unit.languages)[:40] or "empty")
                continue
            direction = directions.keep(unit.languages[sources[0]], unit.languages[targets[0]] if targets else "")
            if direction is not None:
                references = [unit.texts[number] for number in targets]
                with_more += len(references) > 1
                first = next(iter(references), None)
                yield Segment(None, unit.texts[sources[0]], first, None, tuple(references[1:]), direction)
        directions.require_some()
    finally:  # a split stops reading early
        directions.report()
        if parser.codes_seen:
            log.info("%s: left out %d inline formatting codes", path, parser.codes_seen)
        if with_more:
            log.info("%s: %d units have several references. %s", path, with_more, FIRST_REFERENCE)
