"""Lines of text, which may turn out to be a table."""

from collections.abc import Iterator
from pathlib import Path

from cplcore.corpus.formats import CSV, TABBED, TSV
from cplcore.corpus.formats.news_commentary import read_news_commentary
from cplcore.corpus.formats.plain import read_plain
from cplcore.corpus.formats.segment import Segment
from cplcore.corpus.formats.tables import find_header, read_table, tab_header
from cplcore.corpus.kinds import file_kind, suffix
from cplcore.corpus.languages import language_pair, same_language
from cplcore.corpus.settings import CorpusFiles
from cplcore.runtime.errors import log


def _warn_if_swapped(src: Path, ref: Path, src_lang: str, tgt_lang: str) -> None:
    if same_language(suffix(src), tgt_lang) and same_language(suffix(ref), src_lang) and suffix(src) != suffix(ref):
        log.warning("by their names, %s is the reference and %s the source; check the direction", src, ref)


def read_text_or_table(path: Path, files: CorpusFiles) -> Iterator[Segment]:
    if files.ref and files.src_lang and files.tgt_lang:
        _warn_if_swapped(path, files.ref, files.src_lang, files.tgt_lang)
    if files.ref or files.docs:
        return read_plain(path, files.ref, files.docs)
    kind = file_kind(path)
    if files.columns or kind == CSV:
        return read_table(path, find_header(path, files), files)
    # A spreadsheet's "Unicode text" is a TSV file named .txt.
    if header := tab_header(path, files):
        return read_table(path, header, files)
    if kind == TSV:
        languages = language_pair(path.name)
        # A header of these languages says the columns' order, even where the options give only one of them.
        if languages and not tab_header(path, CorpusFiles(src_lang=languages[0], tgt_lang=languages[1])):
            return read_news_commentary(path, languages, files)
        return read_table(path, find_header(path, files), files)
    if kind == TABBED:
        log.warning("%s: every line has a tab, and is read whole; if it is a table, give --columns, such as 1,2", path)
    return read_plain(path, None, None)
