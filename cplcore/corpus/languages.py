"""Language codes and names."""

import re
from collections.abc import Container
from contextlib import suppress
from functools import cache, lru_cache

from langcodes import Language
from language_data.names import load_trie, normalize_name
from language_data.util import data_filename

from cplcore.runtime.errors import UserError

_LONGEST_SPELLING = 60
_CODE = r"[a-z]{2,3}(?:_[a-z]{2,4})?"
_LANGUAGE_PAIR = re.compile(rf"(?<![a-z])(?=({_CODE})-({_CODE})(?![a-z]))", re.I)
# Where the standard's name is not the one that prompts and test sets use.
_USUAL_NAMES = {"bn": "Bengali"}


@cache
def _names(written_in: str) -> Container[str]:
    """The exact names. `Language.find` alone would take any text that begins with one."""
    return load_trie(data_filename(f"trie/{written_in}/name_to_language.marisa"))


@lru_cache(maxsize=4096)
def find_language(spelling: str) -> Language | None:
    """The language of a code or a name. FLORES's `arb`, `swh` and their kin count as Arabic and Swahili."""
    spelling = spelling.strip()
    if not 1 < len(spelling) <= _LONGEST_SPELLING or not spelling[0].isalpha():
        return None
    with suppress(ValueError, KeyError):
        language = Language.get(spelling)
        if language.language and language.is_valid():
            return None if language.language_name("en").startswith("Unknown") else language.prefer_macrolanguage()
    for written_in in ("en", "und"):  # English, then any language
        if normalize_name(spelling) in _names(written_in):
            return Language.find(spelling, written_in).prefer_macrolanguage()
    return None


def require_language(spelling: str) -> Language:
    if (language := find_language(spelling)) is None:
        raise UserError(f"unknown language {spelling!r}; give a code such as de or deu, or an English name")
    return language


def is_well_known(spelling: str) -> bool:
    """Whether it is a language with a two-letter code. Most three-letter words are some language's code."""
    return (language := find_language(spelling)) is not None and len(str(language.language)) == 2


def same_language(found: str, wanted: str) -> bool:
    """Whether a label in a file names the language of an option. zh is zh-TW, but zh-CN is not."""
    label, option = find_language(found), require_language(wanted)
    if label is None or label.language != option.language:
        return False
    both_specific = all(language.script or language.territory for language in (label, option))
    return not both_specific or label.maximize().script == option.maximize().script


def language_code(spelling: str) -> str:
    """The shortest ISO 639 code: `de` for de, deu, de-DE, deu_Latn or German."""
    return str(require_language(spelling).language)


@lru_cache(maxsize=4096)
def language_name(spelling: str) -> str:
    """The English name, as prompts have it: with no region, and with the script only where it is not the usual one."""
    language = require_language(spelling)
    bare, written = Language.make(language.language), language.maximize()
    name = _USUAL_NAMES.get(str(language.language)) or bare.language_name("en").partition(" (")[0]
    usual_scripts = (bare.maximize().script, "Hang")  # FLORES calls Korean's script Hang, and CLDR Kore
    if written.script in usual_scripts or not (language.script or language.language == "zh"):
        return name
    return "Traditional Chinese" if written.script == "Hant" else f"{name} ({written.script_name('en')})"


@lru_cache(maxsize=4096)
def language_pair(name: str) -> tuple[str, str] | None:
    """('de', 'en') for de-en or news-commentary-v18.de-en.tsv.gz."""
    if len(whole := name.split("-")) == 2 and all(map(find_language, whole)):  # such as zho_Hant-en or English-German
        return whole[0], whole[1]
    pairs = [pair for pair in _LANGUAGE_PAIR.findall(name) if all(map(find_language, pair))]
    return pairs[-1] if pairs else None


def require_two_languages(source: str | None, target: str | None) -> None:
    """Two varieties, such as pt-BR and pt-PT, are two."""
    if source and target and (language := find_language(source)) and language == find_language(target):
        raise UserError(f"--src-lang {source} and --tgt-lang {target} are the same language")
