"""Ordinary prose: from paragraphs to sentences, and from their translations back to paragraphs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import NamedTuple

import regex
import sentencex

from cplcore.corpus.corpus import Corpus, Sentence, place_in_documents
from cplcore.corpus.languages import language_code, require_language
from cplcore.corpus.markdown import Line, Literals, is_markdown, markdown_lines
from cplcore.corpus.wrapping import DOCUMENT_MARK, left_margin, unwrapped
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.text import read_lines
from cplcore.settings import Direction

_LETTER = regex.compile(r"\p{L}")
# Initials, and titles that sentencex lacks. Only for English does it tell "J. Smith" from "plan B. We". A wrong join
# costs little, and a wrong split costs both halves.
_BEFORE_A_NAME = regex.compile(
    r"(?<![\w°'’])(\p{Lu}|MM|Mmes?|Mlles?|Me|Mgr|Ste?|[DP]ra?|Profa?|Sra?|Srta|Dña|Dl|Dna|Mrs?|[Mm]evr|[Dd]hr|p)\.\s*$"
)
# Thai, Lao, Khmer and Burmese have no spaces between words, but do between sentences.
_SCRIPTS_WITHOUT_SPACES = ("Hans", "Hant", "Hani", "Jpan", "Hira", "Kana")


def sentences_of(paragraph: str, language: str) -> list[str]:
    """A piece with no letter, such as an item's number, stays with its neighbour, and an initial with its name."""
    sentences, held, code = [], "", language_code(language)
    for piece in sentencex.segment(code, paragraph):
        held += piece
        if _LETTER.search(piece) and (code == "en" or not _BEFORE_A_NAME.search(piece)):
            sentences.append(held)
            held = ""
    if _LETTER.search(held):
        sentences.append(held)
    else:
        sentences[-1:] = ["".join(sentences[-1:]) + held]
    return [sentence.strip() for sentence in sentences if sentence.strip()]


def _laid_out(lines: Sequence[str], language: str, path: Path | None = None) -> Iterator[Line]:
    if is_markdown(lines, path):
        yield from markdown_lines(lines)
        return
    for line in unwrapped(lines, lambda text: len(sentences_of(text, language))):
        margin = line if line.strip() == DOCUMENT_MARK else left_margin(line)
        yield Line.of(margin, line.removeprefix(margin))


class _Part(NamedTuple):
    kept: str  # such as a margin, or all of a text that has nothing to translate
    sentences: list[str]
    literals: Literals


def _parts(line: Line, language: str) -> Iterator[_Part]:
    for kept, text in zip_longest(line.parts[::2], line.parts[1::2], fillvalue=""):
        if _LETTER.search((literals := Literals(text)).rest):
            yield _Part(kept, sentences_of(literals.text, language), literals)
        else:
            yield _Part(kept + text, [], literals)


def _known(direction: Direction) -> tuple[str, str]:
    if not (direction.src_lang and direction.tgt_lang):
        raise UserError("--src-lang and --tgt-lang are required to split sentences")
    return direction.src_lang, direction.tgt_lang


def is_text_file(corpus: Corpus) -> bool:
    """Whether it is all of one plain file, with no other file whose lines would have to stay beside its own."""
    files = corpus.files
    return bool(files.data and corpus.is_whole and corpus[0].line and not (files.ref or files.docs))


def as_running_text(corpus: Corpus, usual: Direction) -> list[Sentence]:
    """A text file with a segment for each paragraph, and for each line between. Only `<d>` parts its documents."""
    first, path = corpus[0], corpus.files.data
    assert path
    language = _known(first.direction.or_else(usual))[0]
    lines = list(_laid_out(list(read_lines(path, corpus.files.encoding)), language, path))
    numbers = accumulate(int(line.strip() == DOCUMENT_MARK) for line in lines)
    return [replace(first, doc=str(number), src=line) for number, line in zip(numbers, lines, strict=True)]


class Prose:
    """Segments of any length as `sentences` in the same documents. `usual` stands in for languages that they lack."""

    def __init__(self, segments: Sequence[Sentence], usual: Direction) -> None:
        self._layouts: list[tuple[list[list[_Part]], str]] = []
        rows = []
        for number, segment in enumerate(segments):
            source, target = _known(direction := segment.direction.or_else(usual))
            lines = [segment.src] if isinstance(segment.src, Line) else _laid_out(segment.src.split("\n"), source)
            layout = [list(_parts(line, source)) for line in lines]
            is_spaced = require_language(target).maximize().script not in _SCRIPTS_WITHOUT_SPACES
            self._layouts.append((layout, " " * is_spaced))
            doc = str(number) if segment.doc is None else segment.doc
            row = segment.segment._replace(doc=doc, ref=None, more_refs=(), line=None, direction=direction)
            rows += [row._replace(src=text) for parts in layout for part in parts for text in part.sentences]
        self.sentences = place_in_documents(rows)

    def joined(self, translations: Sequence[str]) -> list[str]:
        """A text for each segment, with each of its paragraphs on one line."""
        if empty := [own.src for own, text in zip(self.sentences, translations, strict=True) if not text]:
            log.warning("%d sentences got no translation, and stay as they are, such as %r", len(empty), empty[0][:80])
        texts = iter(translations)

        def translated(part: _Part, space: str) -> str:
            return part.kept + space.join(part.literals.restored(own, next(texts) or own) for own in part.sentences)

        return [
            "\n".join("".join(translated(part, space) for part in parts) for parts in layout)
            for layout, space in self._layouts
        ]
