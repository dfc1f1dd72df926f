"""News Commentary's TSV: two columns with no header, whose languages are in the file's name."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from cplcore.corpus.formats.headers import NO_HEADER, refuse_unknown_header
from cplcore.corpus.formats.quoting import read_cells, survey_quote_marks
from cplcore.corpus.formats.segment import AMBIGUOUS, Segment, between_breaks
from cplcore.corpus.languages import same_language
from cplcore.runtime.errors import UserError, log
from cplcore.settings import CorpusFiles

_MOST_ROWS_WITH_EXTRA_TABS = 0.01


def _source_is_first(path: Path, languages: tuple[str, str], files: CorpusFiles) -> bool:
    def fits(source: str, target: str) -> bool:
        wanted = (source, files.src_lang), (target, files.tgt_lang)
        return all(same_language(found, option) for found, option in wanted if option)

    forward, backward = fits(*languages), fits(*languages[::-1])
    holds = f"{path}: by its name, the columns are {languages[0]} and {languages[1]}"
    if forward and backward:
        raise UserError(f"{holds}, {AMBIGUOUS}")
    if not (forward or backward):
        raise UserError(f"{holds}, not {files.src_lang or 'any'} and {files.tgt_lang or 'any'}")
    return forward


def _cells(path: Path, files: CorpusFiles) -> Iterator[tuple[int, list[str]]]:
    """Each row up to its last text."""
    for number, cells in read_cells(path, files.encoding, 0, "\t", bool(files.quoted)):
        while cells and not cells[-1].strip():
            cells.pop()
        yield number, cells


def _rows(path: Path, files: CorpusFiles, source_first: bool) -> Iterator[Segment | None]:
    for _, cells in _cells(path, files):
        if not cells:
            yield None
        elif len(cells) > 2:
            yield Segment(None, "", "")  # no telling which tab parts the sides
        else:
            first, second = cells if len(cells) == 2 else (cells[0], "")
            yield Segment(None, first, second) if source_first else Segment(None, second, first)


def _check_quote_marks_are_text(path: Path, encoding: str) -> None:
    marks = survey_quote_marks(path, encoding, 0, 2)
    if marks.first_quoted and not marks.in_text and (marks.doubled or marks.everywhere):
        raise UserError(f"{path}: its cells look quoted, as by a spreadsheet; give --quoted or --no-quoted")
    marks.warn_of_reading(path, quoted=False)


def read_news_commentary(path: Path, languages: tuple[str, str], files: CorpusFiles) -> Iterator[Segment]:
    source_first = _source_is_first(path, languages, files)
    rows = with_tab = unclear = first_unclear = 0
    for number, cells in _cells(path, files):
        if cells and not rows:
            refuse_unknown_header(cells, f"{path}:{number}")
        if len(cells) > 2 and not unclear:
            first_unclear = number
        rows += bool(cells)
        with_tab += len(cells) > 1
        unclear += len(cells) > 2
    if rows and not with_tab:
        raise UserError(f"{path}: no line has two texts with a tab between them, and there is no header")
    if files.quoted is None:
        _check_quote_marks_are_text(path, files.encoding)
    if unclear > _MOST_ROWS_WITH_EXTRA_TABS * rows:
        raise UserError(f"{path}:{first_unclear}: more than two columns, and no header that names them; {NO_HEADER}")
    if unclear:
        log.warning("%s:%d: a tab inside a text; the %d such rows are read as empty", path, first_unclear, unclear)
    return between_breaks(path, partial(_rows, path, files, source_first))
