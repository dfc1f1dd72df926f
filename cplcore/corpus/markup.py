"""XML and SGML: a streaming parser, and WMT's and IWSLT's corpora on top of it.

The parser drives expat itself, because ElementTree gives no line numbers and expands entities, and a tree could be held
to the limits only once it was built. No entity is ever defined, so none is expanded.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from operator import attrgetter, setitem
from pathlib import Path
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from cplcore.corpus.corpus import FIRST_REFERENCE, Segment
from cplcore.corpus.directions import AMBIGUOUS, may_be_language, stated_direction
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.text import MAX_LINE, MAX_NESTING, join_surrogates, read_chunks, read_lines
from cplcore.settings import CorpusFiles

_Item = TypeVar("_Item")

# ---- Mending what tools export, so that it is valid XML ----

_SEG_TAG = re.compile(r"(</?seg\b[^<>]*>)", re.I)
_BARE_AMPERSAND = re.compile(r"&(?!(?:amp|lt|gt|quot|apos|#\d+|#x[\da-fA-F]+);)")
_ATTRIBUTE = re.compile(r"""="[^"]*"|='[^']*'|=([\w.:-]+)""")
_FORBIDDEN = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_CHARACTER_REFERENCE = re.compile(r"&#0*(?:x0*([\da-fA-F]{1,4})|(\d{1,5}));")
_CHARACTER_REFERENCES = re.compile(rf"(?:{_CHARACTER_REFERENCE.pattern})+")


def _sgml_as_xml(lines: Iterable[str]) -> Iterator[str]:
    """Escape the & and < that WMT's old SGML leaves bare in its texts, and quote its bare attributes."""
    in_segment = False
    for line in lines:
        parts = _SEG_TAG.split(_BARE_AMPERSAND.sub("&amp;", line))  # the odd parts are the tags
        for index, part in enumerate(parts):
            if in_segment and index % 2 == 0:
                parts[index] = part.replace("<", "&lt;").replace(">", "&gt;")
            else:
                parts[index] = _ATTRIBUTE.sub(lambda match: f'="{match[1]}"' if match[1] else match[0], part)
                in_segment = index % 2 == 1 and part[1] != "/" and part[-2] != "/"
        yield "".join(parts) + "\n"


def _cut_after_tags(chunks: Iterable[str]) -> Iterator[str]:
    """Yield the same text in chunks that cut no character reference in two."""
    rest = ""
    for chunk in chunks:
        end = chunk.rfind(">") + 1 or len(chunk)
        yield rest + chunk[:end]
        rest = chunk[end:]
    yield rest


def _expand_forbidden(references: re.Match[str]) -> str:
    """Join the surrogate pairs in a run of character references, and write out the characters that XML forbids."""
    codes = _CHARACTER_REFERENCE.findall(references[0])
    text = "".join(chr(int(hexadecimal, 16) if hexadecimal else int(decimal)) for hexadecimal, decimal in codes)
    if not _FORBIDDEN.search(text):
        return references[0]
    return "".join(c if _FORBIDDEN.match(c) else f"&#{ord(c)};" for c in join_surrogates(text, "surrogatepass"))


def _without_forbidden_characters(chunks: Iterable[str], path: Path) -> Iterator[str]:
    """Replace each character that XML forbids by a space. Most are a word processor's breaks."""
    total = 0
    for chunk in _cut_after_tags(chunks):
        text, count = _FORBIDDEN.subn(" ", _CHARACTER_REFERENCES.sub(_expand_forbidden, chunk))
        total += count
        yield text
    if total:
        log.warning("%s: read %d control characters, which XML forbids, as spaces", path, total)


# ---- The parser ----

# An inline code may separate two words: by its type, such as TMX's line break, or by the original markup that it holds.
_SPACING_TYPE = re.compile(r"(x-)?([lpc]b|br|tab|nbsp|.*(break|space|newline|return))", re.I)
_SPACING_MARKUP = re.compile(
    r"""\A\s+\Z | &(nbsp|ensp|emsp|thinsp|\#0*(9|10|13|32|160)|\#x0*([9ad]|20|a0));
    | </?(\w+:)?(br|cr|tab|line-break|hr|p|div|li|td|th|h[1-6])[\s/>]
    | \\(line|tab|par|page|column|cell|[nrt])\b | \\~ | <mq:ch\ val="\s"  """,
    re.I | re.X,
)
_SPACE = "\0"  # stands where such a code stood; XML has no NUL
_SPACES = re.compile(r"(?<!\s)\s*\0[\s\0]*")


class XmlParser(ABC, Generic[_Item]):
    """Iterates over a file's items. A subclass sees the tags outside texts, and adds each item to `finished`."""

    structure_tags: tuple[str, ...]  # a text cannot hold these
    code_tags: tuple[str, ...] = ()  # their content is left out of a text

    def __init__(self, path: Path, encoding: str, is_sgml: bool = False) -> None:
        from xml.parsers import expat  # other formats need not wait for it

        self.path, self._encoding, self._is_sgml = path, encoding, is_sgml
        self.finished: list[_Item] = []
        self.codes_seen = self._open_codes = self._depth = self._characters_since_tag = 0
        self._pieces: list[str] | None = None  # of the text that is being read
        self._code: list[str] = []  # the content of the code that is open
        self._expat = parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._on_start, self._on_end
        parser.CharacterDataHandler = self._on_text
        parser.EntityDeclHandler = parser.SkippedEntityHandler = self._on_entity

    @abstractmethod
    def start(self, tag: str, attributes: dict[str, str]) -> None: ...

    @abstractmethod
    def end(self, tag: str) -> None: ...

    def read_segment(self, store: Callable[[str], None]) -> None:
        """Collect the text of the <seg> that has just begun, and pass it to `store` when it ends."""
        self._pieces, self._store = [], store

    @property
    def line(self) -> int:
        return self._expat.CurrentLineNumber

    def fail(self, problem: str) -> NoReturn:
        raise UserError(f"{self.path}:{self.line}: {problem}")

    def __iter__(self) -> Iterator[_Item]:
        path, encoding = self.path, self._encoding
        chunks = _sgml_as_xml(read_lines(path, encoding)) if self._is_sgml else read_chunks(path, encoding)
        for index, chunk in enumerate(_without_forbidden_characters(chunks, path)):
            if index == 0 and chunk.lstrip().startswith("<?"):  # XML allows nothing before its declaration
                chunk = chunk.lstrip()
            yield from self._feed(chunk)
        yield from self._feed("", is_last=True)

    def _feed(self, text: str, is_last: bool = False) -> list[_Item]:
        from xml.parsers import expat

        self._characters_since_tag += len(text)
        try:
            self._expat.Parse(text, is_last)
        except expat.ExpatError as error:
            raise UserError(f"{self.path}:{error.lineno}: not valid XML: {expat.ErrorString(error.code)}") from None
        if self._characters_since_tag > MAX_LINE:
            self.fail(f"an element is over the limit of {MAX_LINE:,} characters")
        finished, self.finished = self.finished, []
        return finished

    def _on_start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth > MAX_NESTING:
            self.fail(f"nested over the limit of {MAX_NESTING} levels")
        tag = tag.lower()
        if self._pieces is None:
            self._characters_since_tag = 0
            self.start(tag, {name.lower(): value for name, value in attributes.items()})
        elif tag in self.structure_tags:
            self.fail(f"<{tag}> inside <seg>")
        elif tag in self.code_tags:
            self.codes_seen += 1
            self._open_codes += 1
            if self._open_codes == 1 and _SPACING_TYPE.fullmatch(attributes.get("type", "")):
                self._pieces.append(_SPACE)
        elif tag == "br" and not self._open_codes:
            self._pieces.append(_SPACE)

    def _on_end(self, tag: str) -> None:
        self._depth -= 1
        tag = tag.lower()
        if self._pieces is None:
            self.end(tag)
        elif tag in self.code_tags:
            self._open_codes -= 1
            if not self._open_codes:
                self._pieces.append(_SPACE if _SPACING_MARKUP.search("".join(self._code)) else "")
                self._code = []
        elif tag == "seg":
            self._store(_SPACES.sub(" ", "".join(self._pieces)).strip())
            self._pieces = None

    def _on_text(self, text: str) -> None:
        if self._pieces is not None:
            (self._code if self._open_codes else self._pieces).append(text)

    def _on_entity(self, name: str, *_: Any) -> None:
        self.fail(f"the entity {name!r} is not one of XML's own, and is not expanded")


# ---- WMT's XML has both sides in one file. IWSLT's XML and WMT's old SGML have a file for each side ----

_SET_TAGS = ("srcset", "refset", "tstset")  # one of them encloses the documents of a file with one side


@dataclass
class _Side:
    tag: str  # src, ref or hyp; or the tag of the enclosing set
    language: str
    translator: str = ""
    segments: dict[str, str] = field(default_factory=dict)  # by id


class _Document(NamedTuple):
    id: str
    line: int
    sides: list[_Side]

    def find(self, tag: str, language: str | None = None) -> list[_Side]:
        return [side for side in self.sides if side.tag == tag and may_be_language(side.language, language)]


class _DocumentParser(XmlParser[_Document]):
    structure_tags = ("seg", "doc", "src", "ref", "hyp")
    _set: _Side | None = None
    _document: _Document | None = None
    _side: _Side | None = None

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        get = attributes.get
        if tag in _SET_TAGS:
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
            self.read_segment(partial(setitem, self._side.segments, name))
        elif tag == "seg" and not self._document:
            self.fail("<seg> outside any <doc>")

    def end(self, tag: str) -> None:
        if tag == "doc" and self._document:
            self.finished.append(self._document)
            self._document = self._side = None
        elif self._side and tag == self._side.tag:
            self._side = None


def read_xml(path: Path, files: CorpusFiles, sgml_files: Collection[Path]) -> Iterator[Segment]:
    """Read a WMT or IWSLT corpus. Of `path` and `files.ref`, those in `sgml_files` are parsed as SGML."""

    def parse(file: Path) -> Iterator[_Document]:
        return iter(_DocumentParser(file, files.encoding, file in sgml_files))

    first = next(parse(path), None)
    if first is None:
        raise UserError(f"{path}: no <doc> in it; of XML formats, WMT's, IWSLT's and TMX are read")
    if files.ref or any(side.tag in _SET_TAGS for side in first.sides):
        return _read_iwslt(path, files, parse)
    return _read_wmt(path, files, parse)


def _read_iwslt(path: Path, files: CorpusFiles, parse: Callable[[Path], Iterator[_Document]]) -> Iterator[Segment]:
    for document, translation in zip_longest(parse(path), parse(files.ref) if files.ref else ()):
        source = _only_side(document, path, files.src_lang, "--src-lang") if document else _Side("", "")
        reference = _Side("", "")
        if files.ref:
            if not (document and translation and document.id == translation.id):
                src_id, ref_id = (repr(side.id) if side else "none" for side in (document, translation))
                raise UserError(f"{path} has the document {src_id} where {files.ref} has {ref_id}")
            reference = _only_side(translation, files.ref, files.tgt_lang, "--tgt-lang")
            if unpaired := source.segments.keys() ^ reference.segments.keys():
                raise UserError(
                    f"{path}:{document.line}: the document {document.id!r} has {len(source.segments)} segments, and in "
                    f"{files.ref} {len(reference.segments)}; the id {min(unpaired)!r} is unpaired"
                )
        direction = stated_direction((source.language, reference.language), files.direction)
        for name, text in source.segments.items():
            yield Segment(document.id, text, reference.segments.get(name), direction=direction)


def _only_side(document: _Document, path: Path, language: str | None, option: str) -> _Side:
    if len(document.sides) != 1 or document.sides[0].tag not in _SET_TAGS:
        raise UserError(f"{path}:{document.line}: this is not one side of an IWSLT corpus, so --ref does not apply")
    (side,) = document.sides
    if not may_be_language(side.language, language):
        raise UserError(f"{path} is in {side.language}, but {option} is {language}")
    return side


def _read_wmt(path: Path, files: CorpusFiles, parse: Callable[[Path], Iterator[_Document]]) -> Iterator[Segment]:
    _check_wmt_direction(path, files, parse(path))
    skipped = 0
    try:
        for document in parse(path):
            (source,), wanted = document.find("src"), document.find("ref", files.tgt_lang)
            if not may_be_language(source.language, files.src_lang) or (document.find("ref") and not wanted):
                skipped += len(source.segments)
                continue
            languages = list(dict.fromkeys(side.language for side in wanted)) or [""]
            for language in languages:
                sides = sorted((side for side in wanted if side.language == language), key=attrgetter("translator"))
                first, *more = [side.segments for side in sides] or [{}]
                if strays := set(first).union(*more) - source.segments.keys():
                    raise UserError(f"{path}:{document.line}: the reference's segment {min(strays)!r} has no source")
                doc = f"{document.id}~{language}" if len(languages) > 1 else document.id
                direction = stated_direction((source.language, language), files.direction)
                for name, text in source.segments.items():
                    more_refs = tuple(segments[name] for segments in more if name in segments)
                    yield Segment(doc, text, first.get(name), None, more_refs, direction)
    finally:  # a split stops reading early
        if skipped:
            log.warning("%s: skipped %d segments in other directions", path, skipped)


def _check_wmt_direction(path: Path, files: CorpusFiles, documents: Iterable[_Document]) -> None:
    """Check that each language option leaves exactly one language on its side, since a file may hold many."""
    directions, sources, targets, translators = set(), set(), set(), set()
    for document in documents:
        if len(document.find("src")) != 1:
            raise UserError(f"{path}:{document.line}: the document {document.id!r} needs exactly one <src>")
        (source,) = document.find("src")
        directions |= {f"{source.language}-{side.language}" for side in document.find("ref")}
        if may_be_language(source.language, files.src_lang):
            sources.add(source.language)
            for side in document.find("ref", files.tgt_lang):
                targets.add(side.language)
                translators.add(side.translator)
    holds = f"{path} holds {', '.join(sorted(directions)) or 'no references'}"
    if (files.src_lang and len(sources) > 1) or (files.tgt_lang and len(targets) > 1):
        raise UserError(f"{holds}, {AMBIGUOUS}")
    if not sources or (directions and not targets):
        raise UserError(f"{holds}, and nothing from {files.src_lang or 'any'} to {files.tgt_lang or 'any'}")
    if len(translators) > 1:
        log.info("%s has the references %s. %s", path, ", ".join(sorted(translators)), FIRST_REFERENCE)
