"""A termbase: a table with a column for each language. It finds its terms in a source, and their translations."""

import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import regex

from cplcore.corpus.corpus import Segment
from cplcore.corpus.formats import read_any_format
from cplcore.corpus.languages import language_code, language_name
from cplcore.corpus.tables import NoHeader
from cplcore.runtime.errors import UserError, without_log
from cplcore.runtime.files import digest, file_stamp
from cplcore.settings import CorpusFiles, Direction

# In these scripts a word has no spaces around it, or in Korean takes its particle with it, so each letter stands alone.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
_TOKEN = regex.compile(rf"(?V1)[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+|[^\s\p{{Pd}}]")
_STEMMER_NAMES = {"nb": "norwegian", "nn": "norwegian"}  # where Snowball's name is not the language's English one

Words = tuple[str, ...]


class MissingLanguage(UserError):
    """The termbase has no terms for a direction, though it may have for others."""


class Term(NamedTuple):
    source: str
    translations: dict[Words, str]  # any of them will do. Each is under its stems

    def fits(self, text: str) -> bool:
        """An abbreviation, such as IT or US, must keep its case."""
        return not regex.fullmatch(r"\p{Lu}{1,4}", self.source) or self.source in text


def _word_splitter(language: str) -> Callable[[str], Words]:
    """Return a function from a text to its words, in lower case, and stemmed if Snowball knows the language."""
    import snowballstemmer  # it loads all its languages, which takes a while

    code = language_code(language)
    name = _STEMMER_NAMES.get(code, language_name(code).lower())
    stem = cache(snowballstemmer.stemmer(name).stemWord) if name in snowballstemmer.algorithms() else str

    def words(text: str) -> Words:
        text = unicodedata.normalize("NFKC", text).replace("’", "'")
        if code in ("tr", "az"):
            text = text.replace("I", "ı").replace("İ", "i")
        return tuple(map(stem, _TOKEN.findall(text.lower())))

    return words


def _rows(path: Path, direction: Direction) -> Iterator[Segment]:
    # The encoding is empty, since --encoding is the corpus's alone.
    return read_any_format(path, CorpusFiles.model_construct(data=path, encoding="", **direction.languages))


def _forms(cell: str | None) -> list[str]:
    return [form.strip() for form in regex.split("[;|；]", cell or "") if _TOKEN.search(form)]


class Termbase:
    def __init__(self, path: Path, direction: Direction) -> None:
        self._source_words, self._target_words = map(_word_splitter, map(str, direction))
        self._terms: dict[Words, Term] = {}
        has_unnamed_columns = False
        with without_log():
            with suppress(UserError):  # a table that can be read without the languages would serve every direction
                has_unnamed_columns = any(row.ref and not all(row.direction) for row in _rows(path, Direction()))
            rows = []
            with suppress(NoHeader):
                rows = [] if has_unnamed_columns else list(_rows(path, direction))
        for row in rows:
            translations = {self._target_words(form): form for form in _forms(row.ref)}
            for form in _forms(row.src) if translations else ():
                self._terms.setdefault(self._source_words(form), Term(form, {})).translations.update(translations)
        if not self._terms:
            raise (UserError if has_unnamed_columns else MissingLanguage)(
                f"{path}: a termbase is a table with a column for each language, and this one has no terms in columns "
                f"named {' and '.join(map(str, direction))}"
            )
        self._longest = max(map(len, self._terms))
        self.signature = digest([(words, list(term.translations)) for words, term in self._terms.items()])[:12]

    def find(self, source: str) -> list[Term]:
        """Return the distinct terms in a source. Where terms overlap, the first counts, and then the longest."""
        words, found, start = self._source_words(source), {}, 0
        while start < len(words):
            spans = (words[start:end] for end in range(min(len(words), start + self._longest), start, -1))
            if span := next((span for span in spans if span in self._terms and self._terms[span].fits(source)), ()):
                found[span] = self._terms[span]
            start += len(span) or 1
        return list(found.values())

    def count_translated(self, terms: list[Term], output: str) -> int:
        """Count the terms that have one of their translations in the output."""
        words = self._target_words(output)

        def occurs(span: Words) -> bool:
            return any(words[start : start + len(span)] == span for start in range(len(words)))

        return sum(any(map(occurs, term.translations)) for term in terms)

    def describe(self, source: str) -> str:
        """Return a source's terms for a prompt, as in `tire = Reifen; chain = Kette / Fahrradkette`."""
        return "; ".join(f"{term.source} = {' / '.join(term.translations.values())}" for term in self.find(source))


def read_termbase(path: Path, direction: Direction) -> Termbase:
    if not path.is_file():
        raise UserError(f"--termbase {path}: no such file")
    return _cached_termbase(path, direction, file_stamp(path))


@lru_cache(64)
def _cached_termbase(path: Path, direction: Direction, stamp: object) -> Termbase:
    return Termbase(path, direction)
