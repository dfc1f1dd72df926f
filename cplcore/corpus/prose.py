"""Running text and Markdown: from paragraphs to sentences, and from their translations back to paragraphs."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, count, groupby, pairwise, zip_longest
from pathlib import Path
from typing import NamedTuple

import regex
import sentencex
from markdown_it import MarkdownIt

from cplcore.corpus.corpus import Corpus, Sentence, place_in_documents
from cplcore.corpus.formats import file_suffix
from cplcore.corpus.languages import language_code, require_language
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.text import read_lines
from cplcore.settings import Direction

_DOCUMENT_MARK = "<d>"
_LETTER = regex.compile(r"\p{L}")
_FENCE = regex.compile(r"[\s>]*```[^`]*")  # not ~~~, which may separate the scenes of a story
# Thai, Lao, Khmer and Burmese have no spaces between words, but do between sentences.
_SCRIPTS_WITHOUT_SPACES = ("Hans", "Hant", "Hani", "Jpan", "Hira", "Kana")


class _Line(str):
    """A line of the output. Its `parts` are by turns copied and translated."""

    parts: Sequence[str]

    @classmethod
    def from_parts(cls, *parts: str) -> "_Line":
        line = cls("".join(parts))
        line.parts = parts
        return line


class _Span(NamedTuple):
    """A stretch of a line: text that is copied, and then sentences that are translated."""

    copied: str  # such as a margin, or all of a text that has nothing to translate
    sentences: list[str]
    placeholders: "_Placeholders"


class Prose:
    """Splits segments of any length into `sentences`, in the same documents, and joins their translations."""

    def __init__(self, segments: Sequence[Sentence], default_direction: Direction) -> None:
        self._layouts: list[tuple[list[list[_Span]], str]] = []  # each segment's lines, and what separates sentences
        rows = []
        for index, segment in enumerate(segments):
            source, target = _require_both(direction := segment.direction.or_else(default_direction))
            lines = [segment.src] if isinstance(segment.src, _Line) else _lay_out(segment.src.split("\n"), source)
            layout = [list(_spans(line, source)) for line in lines]
            space = "" if require_language(target).maximize().script in _SCRIPTS_WITHOUT_SPACES else " "
            self._layouts.append((layout, space))
            doc = str(index) if segment.doc is None else segment.doc
            row = segment.segment._replace(doc=doc, ref=None, more_refs=(), line=None, direction=direction)
            rows += [row._replace(src=text) for spans in layout for span in spans for text in span.sentences]
        self.sentences = place_in_documents(rows)

    def joined(self, translations: Sequence[str]) -> list[str]:
        """Return a text for each segment, with each of its paragraphs on one line."""
        if empty := [sentence.src for sentence, text in zip(self.sentences, translations, strict=True) if not text]:
            log.warning("%d sentences got no translation, and stay as they are, such as %r", len(empty), empty[0][:80])
        texts = iter(translations)

        def translated(span: _Span, space: str) -> str:
            sentences = (span.placeholders.restore(source, next(texts) or source) for source in span.sentences)
            return span.copied + space.join(sentences)

        return [
            "\n".join("".join(translated(span, space) for span in spans) for spans in layout)
            for layout, space in self._layouts
        ]


def is_text_file(corpus: Corpus) -> bool:
    """Return whether the corpus is all of one plain file, with no other file that is aligned with its lines."""
    files = corpus.files
    return bool(files.data and corpus.is_whole and corpus[0].line and not (files.ref or files.docs))


def as_running_text(corpus: Corpus, default_direction: Direction) -> list[Sentence]:
    """Read a text file again, with a segment for each paragraph and each line between. Only `<d>` ends a document."""
    first, path = corpus[0], corpus.files.data
    assert path
    language, _ = _require_both(first.direction.or_else(default_direction))
    lines = list(_lay_out(list(read_lines(path, corpus.files.encoding)), language, path))
    numbers = accumulate(int(line.strip() == _DOCUMENT_MARK) for line in lines)
    return [replace(first, doc=str(number), src=line) for number, line in zip(numbers, lines, strict=True)]


def _require_both(direction: Direction) -> tuple[str, str]:
    if not (direction.src_lang and direction.tgt_lang):
        raise UserError("--src-lang and --tgt-lang are required to split sentences")
    return direction.src_lang, direction.tgt_lang


def _lay_out(lines: Sequence[str], language: str, path: Path | None = None) -> Iterator[_Line]:
    """Yield the lines of the output, with each paragraph on one."""
    if (path and file_suffix(path) in ("md", "markdown", "mdx")) or any(map(_FENCE.fullmatch, lines)):
        yield from _markdown_lines(lines)
        return
    for line in _unwrap(lines, language):
        if line.strip() == _DOCUMENT_MARK:
            margin = line
        elif bullet := _BULLET_OR_HEADING.match(line):
            margin = bullet[0]
        else:
            margin = line.removesuffix(line.lstrip())
        yield _Line.from_parts(margin, line.removeprefix(margin))


def _spans(line: _Line, language: str) -> Iterator[_Span]:
    for copied, text in zip_longest(line.parts[::2], line.parts[1::2], fillvalue=""):
        placeholders = _Placeholders(text)
        if _LETTER.search(_LITERAL.sub("", text)):
            yield _Span(copied, _split_sentences(placeholders.text, language), placeholders)
        else:
            yield _Span(copied + text, [], placeholders)


# ---- Sentences ----

# Initials, and titles that sentencex lacks. Only for English does it tell "J. Smith" from "plan B. We". A wrong join
# costs little, and a wrong split costs both halves.
_BEFORE_A_NAME = regex.compile(
    r"(?<![\w°'’])(\p{Lu}|MM|Mmes?|Mlles?|Me|Mgr|Ste?|[DP]ra?|Profa?|Sra?|Srta|Dña|Dl|Dna|Mrs?|[Mm]evr|[Dd]hr|p)\.\s*$"
)
# Code, a link's target, and an address. A backtick may also be an opening quote mark, or an apostrophe.
_LITERAL = regex.compile(
    r"""(?<![\w`])(`+)(?:[^`\s](?:.*?[^`\s])?|\ .+?\ )\1(?![\w`])
    | (?<=\]\()(?:[^()]|\([^()]*\))+(?=\))
    | <https?://[^\s<>]+>(?!\d) | \bhttps?://(?:[!#-'*-;=?-Z^-z~]|\([!-'*-~]*\))+(?<![.,:;!?'*])""",
    regex.X,
)
_PLACEHOLDER = regex.compile(r"X\d+", regex.I)


def _split_sentences(paragraph: str, language: str) -> list[str]:
    """A piece with no letter, such as an item's number, stays with its neighbour, and an initial with its name."""
    sentences, pending, code = [], "", language_code(language)
    for piece in sentencex.segment(code, paragraph):
        pending += piece
        if _LETTER.search(piece) and (code == "en" or not _BEFORE_A_NAME.search(piece)):
            sentences.append(pending)
            pending = ""
    if _LETTER.search(pending) or not sentences:
        sentences.append(pending)
    else:
        sentences[-1] += pending
    return [sentence.strip() for sentence in sentences if sentence.strip()]


class _Placeholders:
    """A paragraph's `text`, in which a word such as X1, which models copy, replaces each piece of code or address."""

    def __init__(self, paragraph: str) -> None:
        taken = {name.upper() for name in _PLACEHOLDER.findall(paragraph)}
        free_names = (f"X{number}" for number in count(1) if f"X{number}" not in taken)
        self._literals: dict[str, str] = {}

        def hide(literal: regex.Match[str]) -> str:
            name = next(free_names)
            self._literals[name] = literal[0]
            return name

        self.text = _LITERAL.sub(hide, paragraph)

    def restore(self, source: str, translation: str) -> str:
        """Put the literals back into a sentence's translation. Those that the model dropped go after it."""
        kept = {name.upper() for name in _PLACEHOLDER.findall(translation)}
        dropped = [name for name in _PLACEHOLDER.findall(source) if name in self._literals and name not in kept]
        text = " ".join([translation, *dropped])
        return _PLACEHOLDER.sub(lambda name: self._literals.get(name[0].upper(), name[0]), text)


# ---- Hard wrapping: which line breaks only fit a paragraph to a width, and which end it ----

_HEADING = regex.compile(r"\s*#{1,6}\s+")
_BULLET_OR_HEADING = regex.compile(rf"\s*[-*+•◦▪]\s+|{_HEADING.pattern}")
_NUMBERED = regex.compile(r"\s*\(?\d{1,3}[.)]\s")
_HAS_TEXT = regex.compile(r"[\p{L}\p{N}]")
_UNSPACED = r"\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\uff00-\uff65"
_WORD_END = regex.compile(rf"[\s{_UNSPACED}]")
_NO_SPACE_AT_BREAK = regex.compile(rf"[{_UNSPACED}][\p{{P}}\d]*\n[\p{{P}}\d]*[{_UNSPACED}]|\p{{L}}-\n")
_WRAP_WIDTHS = range(40, 133)
_FULL_LINE = 0.85  # as a share of the widest line, which may be short of the width that the text was wrapped at


class _LineBreak(NamedTuple):
    after_full_line: bool = False  # the next word would not have fitted before it
    cuts_a_sentence: bool = False
    before_lower_case: bool = False


def _unwrap(lines: Iterable[str], language: str) -> Iterator[str]:
    blocks = []
    for block in _blocks(line.rstrip() for line in lines):
        width = max(map(_display_width, block)) if len(block) > 1 else 0
        blocks.append((block, width, list(_line_breaks(block, width, language))))
    # A full line that ends with a sentence may be a whole paragraph, unless others show wrapping at such a width.
    wrap_widths = {width for _, width, breaks in blocks if any(b.after_full_line and b.cuts_a_sentence for b in breaks)}
    for (paragraph, *rest), width, breaks in blocks:
        is_wrapped = any(_FULL_LINE * other <= width <= other / _FULL_LINE for other in wrap_widths)
        for line, (after_full_line, cuts_a_sentence, before_lower_case) in zip(rest, breaks, strict=True):
            if (after_full_line and is_wrapped) or (cuts_a_sentence and before_lower_case):
                paragraph = _join_lines(paragraph, line)
            else:
                yield paragraph
                paragraph = line
        yield paragraph


def _blocks(lines: Iterable[str]) -> Iterator[list[str]]:
    """Yield each run of lines with text. Blank lines, rules such as `***` and document marks each stand alone."""
    for is_text, run in groupby(lines, lambda line: bool(_HAS_TEXT.search(line)) and line.strip() != _DOCUMENT_MARK):
        if is_text:
            yield list(run)
        else:
            yield from ([line] for line in run)


def _line_breaks(block: list[str], width: int, language: str) -> Iterator[_LineBreak]:
    is_list = sum(bool(_NUMBERED.match(line)) for line in block) > 1
    has_long_lines = sum(len(line) > _WRAP_WIDTHS[-1] for line in block) > 1  # one may be an address, or an edit
    for line, following in pairwise(block):
        is_item = _BULLET_OR_HEADING.match(following) or (is_list and _NUMBERED.match(following))
        if has_long_lines or is_item or _HEADING.match(line):
            yield _LineBreak()
            continue
        word = _WORD_END.split(following.lstrip(), 1)[0]
        is_full = width in _WRAP_WIDTHS and _display_width(f"{line} {word}") >= _FULL_LINE * width
        apart = len(_split_sentences(line, language)) + len(_split_sentences(following, language))
        together = len(_split_sentences(_join_lines(line, following), language))
        yield _LineBreak(is_full, together < apart, word[:1].islower())


def _display_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text if unicodedata.category(c) != "Mn")


def _join_lines(line: str, following: str) -> str:
    line, following = line.rstrip(), following.lstrip()
    return line + ("" if _NO_SPACE_AT_BREAK.search(f"{line[-8:]}\n{following[:8]}") else " ") + following


# ---- Markdown: its prose is translated, and the rest, such as code, is copied ----

# Front matter, document marks, and characters that the parser would rewrite.
_NOT_MARKDOWN = regex.compile(rf"\A---\n[\w-]+:(?s:.*?)\n---$|^ *{_DOCUMENT_MARK} *$|[\r\0]", regex.M)
_CHECKBOX = regex.compile(r"\A\[[ xX]\] ")


def _markdown_lines(lines: Sequence[str]) -> Iterator[_Line]:
    text, parts, position = "\n".join(lines), list[str](), 0
    for start, end, is_continuation in [*_find_prose(text), (len(text), len(text), False)]:
        if is_continuation:
            parts[-1] = _join_lines(parts[-1], text[start:end])
        else:
            *line_ends, margin = text[position:start].split("\n")
            for copied in line_ends:
                yield _Line.from_parts(*parts, copied)
                parts = []
            parts += [margin, text[start:end]]
        position = end
    yield _Line.from_parts(*parts)


def _find_prose(text: str) -> Iterator[tuple[int, int, bool]]:
    """Yield where each line of prose starts and ends, and whether it continues the one before."""
    text = _NOT_MARKDOWN.sub(lambda match: regex.sub(r"[^\n]", " ", match[0]), text)
    line_starts, end, in_table = [0, *accumulate(len(line) + 1 for line in text.split("\n"))], 0, False
    for token in MarkdownIt().enable("table").disable("inline").parse(text):
        if token.type in ("table_open", "table_close"):
            in_table = token.type == "table_open"
        elif token.type == "inline" and token.map:
            content, is_continuation = token.content.replace("|", r"\|") if in_table else token.content, False
            for line in _CHECKBOX.sub("", content).split("\n"):
                prose = line.strip().removesuffix("\\")
                start = text.index(prose, max(end, line_starts[token.map[0]]))
                end = start + len(prose)
                yield start, end, is_continuation
                is_continuation = not line.endswith(("  ", "\\"))  # these ask for a line break
