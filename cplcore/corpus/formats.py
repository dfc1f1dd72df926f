"""The table of formats, which tells what a file is and who reads it; and plain text, which is whatever is left.

To add a format, write a function from a path and `CorpusFiles` to `Segment`s, and give it a line in `FORMATS`.
"""

import re
from collections.abc import Callable, Container, Iterator
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from cplcore.corpus.columns import is_column_name
from cplcore.corpus.corpus import Segment, number_documents
from cplcore.corpus.excel import read_workbook
from cplcore.corpus.json_rows import read_json_corpus, read_objects
from cplcore.corpus.languages import same_language
from cplcore.corpus.markup import read_xml
from cplcore.corpus.tables import find_tab_header, read_csv, read_tsv
from cplcore.corpus.tmx import read_tmx
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.text import PARQUET, START_LENGTH, WORKBOOK, InMemory, binary_format, first_characters, read_lines
from cplcore.settings import CorpusFiles

# A format's name is how messages speak of it.
TEXT, JSON, CSV, TSV, XML, TMX, SGML = "plain text", "JSON", "a CSV table", "a TSV table", "XML", "TMX", "SGML"
XLIFF, TABBED = "XLIFF", "a table, with a tab in every line"


class Format(NamedTuple):
    reader: Callable[[Path, CorpusFiles], Iterator[Segment]] | None  # None: the format is refused by name
    suffixes: str = ""  # between spaces
    start: str = ""  # a pattern for the first lines, where the suffix does not tell. The first that matches counts


def _read_text_or_table(path: Path, files: CorpusFiles) -> Iterator[Segment]:
    if not (files.ref or files.docs):
        if files.columns or find_tab_header(path, files):  # a spreadsheet's "Unicode text" is a TSV file named .txt
            return read_tsv(path, files)
        if detect_format(path) == TABBED:
            message = "%s: every line has a tab, and is read whole; if it is a table, give --columns, such as 1,2"
            log.warning(message, path)
    return _read_parallel_text(path, files)


def _read_xml_or_sgml(path: Path, files: CorpusFiles) -> Iterator[Segment]:
    return read_xml(path, files, [file for file in (path, files.ref) if file and detect_format(file) == SGML])


_XML_PROLOGUE = r"\A(<[?!][^<>]*>\s*)*"
FORMATS = {
    TEXT: Format(_read_text_or_table),
    TABBED: Format(_read_text_or_table),
    CSV: Format(read_csv, "csv"),
    TSV: Format(read_tsv, "tsv"),
    JSON: Format(read_json_corpus, "jsonl json ndjson"),
    PARQUET: Format(read_json_corpus),
    WORKBOOK: Format(read_workbook),
    TMX: Format(read_tmx, "tmx", _XML_PROLOGUE + r"<tmx\b"),
    XLIFF: Format(None, "xlf xliff", _XML_PROLOGUE + r"<xliff\b"),
    "HTML": Format(None, "html htm", r"\A<(!doctype )?html\b"),
    XML: Format(_read_xml_or_sgml, "", r"\A<(\?xml|dataset|mteval)\b"),
    SGML: Format(_read_xml_or_sgml, "sgm sgml", r"\A<(srcset|refset|tstset)\b|^<seg[ >]"),
    "subtitles": Format(None, "srt vtt", r"\AWEBVTT\b|\A\[Script Info\]|^\d+:\d\d[:,.\d]* *--> *\d+:\d\d"),
    "a gettext catalogue": Format(None, "", r'^msgstr "'),
}


def read_any_format(path: Path, files: CorpusFiles) -> Iterator[Segment]:
    """Check that the options suit the file's format, and call its reader."""
    name = detect_format(path)
    reader = FORMATS[name].reader if name in FORMATS else None
    if not reader:
        raise UserError(f"{path} is {name}, which is not read as a corpus; save its texts one a line, or as a table")
    if name in (XML, SGML) and files.ref and (ref_format := detect_format(files.ref)) not in (XML, SGML):
        raise UserError(f"{path} is {name}, so --ref must be too; {files.ref} is {ref_format}")
    if name != TEXT and (files.docs or (files.ref and name not in (XML, SGML))):
        raise UserError(f"{path} is {name}, but {'--docs' if files.docs else '--ref'} goes with a plain source file")
    if files.columns and (files.ref or files.docs or name in (XML, SGML, TMX)):
        raise UserError(f"{path} is {name}, which has no columns; leave out --columns")
    return reader(path, files)


# ---- Detecting a file's format ----

_LINES_READ, _LINES_EXAMINED = 100, 20  # the second counts only those that are not blank
_JSON_ROW = re.compile(r"""(\[\s*)?\{\s*("[^"\n]*"|'[^'\n]*')\s*:""")
_JSON_LIST = re.compile(r'\[\s*(\[\s*)?"([^"\\\n]|\\.)*"\s*[,\]]')
_LANGUAGE_CODE = re.compile("[a-z]{2}(-[A-Z]{2})?")
_BARE_NAMES = re.compile(r'("?[\w-]*"?[,;|])+"?[\w-]+"?')  # running text has spaces after its commas


def detect_format(path: Path) -> str:
    """Return a key of `FORMATS`, or another binary format's name. A pipe is left unread, and passes for plain text."""
    if path.exists() and not path.is_file():
        return TEXT
    return binary_format(path) or _format_by_suffix(path) or _format_by_start(path, first_characters(path))


def file_suffix(path: Path) -> str:
    """Return the suffix in lower case, without the dot and without that of a compression."""
    return re.sub(r"\.(gz|xz|bz2|zst)$", "", path.name.lower()).rpartition(".")[2]


def _format_by_suffix(path: Path) -> str | None:
    suffix = file_suffix(path) if "." in path.name else None
    return next((name for name, entry in FORMATS.items() if suffix in entry.suffixes.split()), None)


def _format_by_start(path: Path, start: str) -> str:
    lines = [line.strip() for line in start.split("\n") if line.strip()][:_LINES_EXAMINED]
    head = "\n".join(lines)
    matches = (name for name, entry in FORMATS.items() if entry.start and re.search(entry.start, head, re.I | re.M))
    name = next(matches, None)
    if file_suffix(path) == "xml":
        return name if name in (TMX, XLIFF) else XML
    if name or not lines:
        return name or TEXT
    if _is_json(lines):
        return JSON
    if _BARE_NAMES.fullmatch(lines[0]) and _are_column_names(re.split("[,;|]", lines[0])):
        return CSV
    if _are_column_names(lines[0].split("\t")):
        return TSV
    return TABBED if len(lines) > 1 and all("\t" in line for line in lines) else TEXT


def _is_json(lines: list[str]) -> bool:
    """Return whether at least half the lines look like JSON. A model's output may well be JSON now and then."""
    if any(pattern.match("\n".join(lines)) for pattern in (_JSON_ROW, _JSON_LIST)):
        return 2 * sum(line[0] in '{}[]"' for line in lines) >= len(lines)
    return 2 * sum(bool(_JSON_ROW.match(line)) for line in lines) > len(lines)


def _are_column_names(cells: list[str]) -> bool:
    return sum(is_column_name(cell) or bool(_LANGUAGE_CODE.fullmatch(cell)) for cell in cells) > 1


# ---- Files that must have a certain format. Any other is refused by name ----


def read_json_rows(path: Path | InMemory) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the rows of a JSONL, JSON or Parquet file, each after the words that name it in messages."""
    if isinstance(path, Path) and path.is_file() and binary_format(path) != PARQUET:
        name = JSON if first_characters(path).startswith(("[", "{")) else detect_format(path)
        if name not in (JSON, TEXT):  # for these two, the parser's error says more
            raise UserError(f"{path} is {name}, where JSON or Parquet is expected")
    yield from read_objects(path)


def read_plain_lines(path: Path, encoding: str | None = None, allowed: Container[str] = (TEXT,)) -> Iterator[str]:
    lines = read_lines(path, encoding)  # in one pass, since the file may be a pipe
    head = list(islice(lines, _LINES_READ))
    name = _format_by_suffix(path) or _format_by_start(path, "\n".join(head)[:START_LENGTH])
    if name not in allowed:
        raise UserError(f"{path} is {name}, where plain text is expected; save its texts one a line, as .txt")
    yield from chain(head, lines)


def read_document_ids(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield each line's last tab-separated field."""
    return (line.rstrip().rpartition("\t")[2].strip() for line in read_plain_lines(path, encoding, (TEXT, TABBED, TSV)))


# ---- Plain text: parallel files with one segment a line ----

_DOCUMENT_MARK = re.compile(r"\s*<d>\s*")
# IWSLT's train.tags files have each talk's metadata on separate lines between the texts.
_TALK_START = re.compile(r"\s*<(doc |url>)")
_TALK_TAG = re.compile(r"\s*</?(doc|url|keywords|speaker|talkid|title|description|reviewer|translator)\b.*>\s*")


def _read_parallel_text(src: Path, files: CorpusFiles) -> Iterator[Segment]:
    """Documents come from the ids in --docs, or else from marks such as `<d>`, or else from blank lines."""
    if files.ref and files.src_lang and files.tgt_lang:
        _refuse_swapped_files(src, files.ref, files.src_lang, files.tgt_lang)
    marks = None
    if _TALK_START.match(first_characters(src)):
        marks = _TALK_TAG
    elif any("<d>" in line and _DOCUMENT_MARK.fullmatch(line) for line in read_lines(src, files.encoding)):
        marks = _DOCUMENT_MARK
    read = partial(_segments_and_breaks, src, files, marks)
    if not files.docs:
        return number_documents(src, read, has_marks=bool(marks))
    for _ in _parallel_lines(src, files):
        pass  # files of unequal length are refused before a row is yielded
    return filter(None, read())


def _refuse_swapped_files(src: Path, ref: Path, src_lang: str, tgt_lang: str) -> None:
    src_suffix, ref_suffix = file_suffix(src), file_suffix(ref)
    if same_language(src_suffix, tgt_lang) and same_language(ref_suffix, src_lang) and src_suffix != ref_suffix:
        raise UserError(
            f"by their names, {src} is in {tgt_lang} and {ref} in {src_lang}, but the direction is {src_lang} to "
            f"{tgt_lang}; swap the files or the languages, or rename the files"
        )


def _parallel_lines(src: Path, files: CorpusFiles) -> Iterator[tuple[str, ...]]:
    """Yield the files' lines side by side. Blank lines past the end of a shorter file shift nothing, and pass."""
    readers = (src, read_lines), (files.ref, read_plain_lines), (files.docs, read_document_ids)
    paths = [path for path, _ in readers if path]
    for row in zip_longest(*(read(path, files.encoding) for path, read in readers if path)):
        if None not in row:
            yield row
        elif any(line and line.strip() for line in row):
            counts = [sum(1 for _ in read_lines(path, files.encoding)) for path in paths]
            other = next(index for index, count in enumerate(counts) if count != counts[0])
            raise UserError(f"{paths[0]} has {counts[0]} lines, but {paths[other]} has {counts[other]}")


def _segments_and_breaks(src: Path, files: CorpusFiles, marks: re.Pattern[str] | None) -> Iterator[Segment | None]:
    is_mark, ref, docs = (marks or _DOCUMENT_MARK).fullmatch, files.ref, files.docs
    for number, lines in enumerate(_parallel_lines(src, files), 1):
        source, reference = lines[0], lines[1] if ref else None
        doc = lines[-1] if docs else None
        if reference is not None and "<" in source + reference and bool(is_mark(source)) != bool(is_mark(reference)):
            raise UserError(f"{src}:{number}: a document begins here in only one of this file and {ref}")
        if marks and is_mark(source):
            yield None
        elif not (doc or source.strip() or (reference and reference.strip())):
            if not marks:  # where marks separate the documents, a blank line does not
                yield None
        elif doc == "":
            raise UserError(f"{docs}:{number}: no document id")
        else:
            yield Segment(doc, source, reference, number)
