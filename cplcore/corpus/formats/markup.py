"""WMT's XML, with both sides in one file, and IWSLT's XML and WMT's old SGML, with one file a side."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from operator import attrgetter
from pathlib import Path

from cplcore.corpus.formats.rows import may_be, stated
from cplcore.corpus.formats.segment import AMBIGUOUS, FIRST_REFERENCE, Segment
from cplcore.corpus.formats.xml_parser import XmlParser
from cplcore.runtime.errors import UserError, log
from cplcore.settings import CorpusFiles

_SETS = ("srcset", "refset", "tstset")  # IWSLT: around all documents


@dataclass
class _Side:
    tag: str  # src, ref or hyp in a WMT document; the enclosing set's in an IWSLT one
    language: str
    translator: str = ""
    segments: dict[str, str] = field(default_factory=dict)


@dataclass
class _Document:
    id: str
    line: int
    sides: list[_Side]

    def all(self, tag: str) -> list[_Side]:
        return [side for side in self.sides if side.tag == tag]


class _Documents(XmlParser[_Document]):
    structure = ("seg", "doc", "src", "ref", "hyp")
    _set: _Side | None = None
    _document: _Document | None = None
    _side: _Side | None = None

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        get = attributes.get
        if tag in _SETS:
            if self._set:
                self.fail("a second set of documents; keep each side in its own file")
            self._set = _Side(tag, get("srclang", "") if tag == "srcset" else get("trglang", get("tgtlang", "")))
        elif tag == "doc":
            if self._document or not (name := get("docid", get("id"))):
                self.fail("<doc> has no id, or lies inside another")
            self._document = _Document(name, self.line, [])
            if self._set:
                self._side = _Side(self._set.tag, self._set.language)
                self._document.sides.append(self._side)
        elif tag in ("src", "ref", "hyp") and self._document and not self._set:
            self._side = _Side(tag, get("lang", ""), get("translator", ""))
            self._document.sides.append(self._side)
        elif tag == "seg" and self._side:
            name = get("id", str(len(self._side.segments) + 1)).strip()
            if name in self._side.segments:
                self.fail(f"a second <seg> with the id {name!r}")
            self.read_text_into(self._side.segments, name)
        elif tag == "seg" and not self._document:
            self.fail("<seg> outside any <doc>")

    def end(self, tag: str) -> None:
        if tag == "doc" and self._document:
            self.finished.append(self._document)
            self._document = self._side = None
        elif self._side and tag == self._side.tag:
            self._side = None


def _only_side(document: _Document, path: Path, language: str | None, option: str) -> _Side:
    if len(document.sides) != 1 or document.sides[0].tag not in _SETS:
        raise UserError(f"{path}:{document.line}: this is not one side of an IWSLT corpus, so --ref does not apply")
    if not may_be((side := document.sides[0]).language, language):
        raise UserError(f"{path} is in {side.language}, but {option} is {language}")
    return side


def _iwslt(path: Path, files: CorpusFiles) -> Iterator[Segment]:
    others = _Documents(files.ref, files.encoding) if files.ref else ()
    for document, other in zip_longest(_Documents(path, files.encoding), others):
        source = _only_side(document, path, files.src_lang, "--src-lang") if document else _Side("", "")
        reference = _Side("", "")
        if files.ref:
            if not (document and other and document.id == other.id):
                ours, theirs = (repr(one.id) if one else "none" for one in (document, other))
                raise UserError(f"{path} has the document {ours} where {files.ref} has {theirs}")
            reference = _only_side(other, files.ref, files.tgt_lang, "--tgt-lang")
            if (sources := source.segments).keys() != (references := reference.segments).keys():
                raise UserError(
                    f"{path}:{document.line}: the document {document.id!r} has {len(sources)} segments, and in "
                    f"{files.ref} {len(references)}; the id {min(sources.keys() ^ references.keys())!r} is unpaired"
                )
        direction = stated((source.language, reference.language), files.direction)
        for name, text in source.segments.items():
            yield Segment(document.id, text, reference.segments.get(name), direction=direction)


def _check_wmt_direction(path: Path, files: CorpusFiles) -> None:
    """A file may hold many directions. An option must leave exactly one language on its side."""
    held, sources, targets, translators = set(), set(), set(), set()
    for document in _Documents(path, files.encoding):
        if len(source := document.all("src")) != 1:
            raise UserError(f"{path}:{document.line}: the document {document.id!r} needs exactly one <src>")
        references = document.all("ref")
        held |= {f"{source[0].language}-{side.language}" for side in references}
        if may_be(source[0].language, files.src_lang):
            fitting = [side for side in references if may_be(side.language, files.tgt_lang)]
            sources.add(source[0].language)
            targets |= {side.language for side in fitting}
            translators |= {side.translator for side in fitting}
    holds = f"{path} holds {', '.join(sorted(held)) or 'no references'}"
    if (files.src_lang and len(sources) > 1) or (files.tgt_lang and len(targets) > 1):
        raise UserError(f"{holds}, {AMBIGUOUS}")
    if not sources or (held and not targets):
        raise UserError(f"{holds}, and nothing from {files.src_lang or 'any'} to {files.tgt_lang or 'any'}")
    if len(translators) > 1:
        log.info("%s has the references %s. %s", path, ", ".join(sorted(translators)), FIRST_REFERENCE)


def _wmt(path: Path, files: CorpusFiles) -> Iterator[Segment]:
    _check_wmt_direction(path, files)
    skipped = 0
    try:
        for document in _Documents(path, files.encoding):
            (source,), references = document.all("src"), document.all("ref")
            fitting = [side for side in references if may_be(side.language, files.tgt_lang)]
            if not may_be(source.language, files.src_lang) or (references and not fitting):
                skipped += len(source.segments)
                continue
            languages = list(dict.fromkeys(side.language for side in fitting)) or [""]
            for language in languages:
                own = sorted((side for side in fitting if side.language == language), key=attrgetter("translator"))
                first, *more = [side.segments for side in own] or [{}]
                if strays := set(first).union(*more) - source.segments.keys():
                    raise UserError(f"{path}:{document.line}: the reference's segment {min(strays)!r} has no source")
                doc = f"{document.id}~{language}" if len(languages) > 1 else document.id
                direction = stated((source.language, language), files.direction)
                for name, text in source.segments.items():
                    yield Segment(
                        doc, text, first.get(name), None, tuple(o[name] for o in more if name in o), direction
                    )
    finally:  # a split stops reading early
        if skipped:
            log.warning("%s: skipped %d segments in other directions", path, skipped)


def read_xml(path: Path, files: CorpusFiles) -> Iterator[Segment]:
    first = next(iter(_Documents(path, files.encoding)), None)
    if first is None:
        raise UserError(f"{path}: no <doc> in it; of XML formats, WMT's, IWSLT's and TMX are read")
    is_iwslt = files.ref or any(side.tag in _SETS for side in first.sides)
    return _iwslt(path, files) if is_iwslt else _wmt(path, files)
