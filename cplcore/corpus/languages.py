"""Languages as users and files spell them: finding, comparing and naming them, with langcodes."""

import re
from collections.abc import Container, Sequence
from contextlib import suppress
from functools import cache, lru_cache

from langcodes import Language
from language_data.names import load_trie, normalize_name
from language_data.util import data_filename

from cplcore.runtime.errors import UserError

_MAX_SPELLING_LENGTH = 60
_CODE = r"[a-z]{2,3}(?:_[a-z]{2,4})?"
_LANGUAGE_PAIR = re.compile(rf"(?<![a-z])(?=({_CODE})-({_CODE})(?![a-z]))", re.I)
# Where the standard's name is not the one that prompts and test sets use.
_COMMON_NAMES = {"bn": "Bengali", "prs": "Dari", "tw": "Twi"}
# A model's tag for a language, as mBART, NLLB, M2M-100, MADLAD-400 and OPUS-MT write it.
TAG_FORM = re.compile(r"[a-z]{2,3}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3}|__[a-z]{2,3}(-[A-Z][a-z]{3})?__")
TARGET_TAG_FORM = re.compile(r"<2[a-z]{2,3}(_[A-Za-z]+)*>|>>[a-z]{2,3}(_[A-Za-z]+)*<<")
_OTHER_SPELLINGS = {"__ns__": "nso", "zh-chs": "zh-Hans", "zh-cht": "zh-Hant"}  # M2M-100's, and those of Windows
_TWI = re.compile(r"twi?(?![a-z])", re.I)


@cache
def _names(written_in: str) -> Container[str]:
    """Return the languages' exact names. `Language.find` alone would take any text that begins with one."""
    return load_trie(data_filename(f"trie/{written_in}/name_to_language.marisa"))


def _is_tag(spelling: str) -> bool:
    return bool(TAG_FORM.fullmatch(spelling) or TARGET_TAG_FORM.fullmatch(spelling))


def _has_name(language: Language) -> bool:
    return not language.language_name("en").startswith("Unknown")


@lru_cache(maxsize=4096)
def find_language(spelling: str) -> Language | None:
    """Return the language of a code, a name or a model's tag. FLORES's `arb` and `swh` count as Arabic and Swahili.

    A tag may have a code that no standard lists, since users add such tags to their models.
    """
    spelling = spelling.strip()
    is_tag = _is_tag(spelling)
    spelling = _OTHER_SPELLINGS.get(spelling.lower().replace("zh_", "zh-"), spelling)
    spelling = spelling.removeprefix("<2").strip("_<>") if is_tag else spelling
    if not 1 < len(spelling) <= _MAX_SPELLING_LENGTH or not spelling[0].isalpha():
        return None
    with suppress(ValueError, KeyError):
        language = Language.get(spelling)
        is_model_tag = is_tag and Language.make(script=language.script).is_valid()
        if language.language and (is_model_tag or language.is_valid()):
            if _TWI.match(spelling):  # which langcodes merges into Akan
                return language.update_dict({"language": "tw"})
            return language.prefer_macrolanguage() if is_model_tag or _has_name(language) else None
    for written_in in ("en", "und"):  # English, then any language
        if normalize_name(spelling) in _names(written_in):
            return Language.find(spelling, written_in).prefer_macrolanguage()
    return None


def _unknown_language(spelling: str) -> UserError:
    return UserError(f"unknown language {spelling!r}; give a code such as de or deu, or an English name")


def require_language(spelling: str) -> Language:
    if (language := find_language(spelling)) is None:
        raise _unknown_language(spelling)
    return language


def exact_code(language: Language) -> str:
    """Return the language's code, with Dari apart from Persian, of which langcodes makes it a region."""
    return "prs" if (language.language, language.territory) == ("fa", "AF") else str(language.language)


def shared_code(language: Language) -> str:
    """Return one code for all those under which corpora and models have the same written language."""
    code = exact_code(language)
    return {"nb": "no", "tl": "fil"}.get(code, code)


def is_well_known(spelling: str) -> bool:
    """Return whether this is a language with a two-letter code. Most three-letter words are some language's code."""
    return (language := find_language(spelling)) is not None and len(str(language.language)) == 2


def same_language(found: str, wanted: str) -> bool:
    """Return whether a label in a file names the language of an option. zh is zh-TW, but zh-CN is not."""
    label, option = find_language(found), require_language(wanted)
    if label is None or shared_code(label) != shared_code(option):
        return False
    both_specific = all(language.script or language.territory for language in (label, option))
    return not both_specific or label.maximize().script == option.maximize().script


def in_language(labels: Sequence[str], language: str | None) -> list[int]:
    """Return the indices of the labels that are exactly this language, or else of those that are a variety of it."""
    close = [index for index, label in enumerate(labels) if language and same_language(label, language)]
    return [index for index in close if find_language(labels[index]) == find_language(language)] or close


def language_code(spelling: str) -> str:
    """Return the shortest ISO 639 code: `de` for de, deu, de-DE, deu_Latn or German."""
    return str(require_language(spelling).language)


@lru_cache(maxsize=4096)
def name_or_code(spelling: str) -> str:
    """Return the English name, with no region, and with the script only if it is unusual. A private code has none."""
    if not _has_name(language := require_language(spelling)):
        return str(language)
    bare, written = Language.make(language.language), language.maximize()
    name = _COMMON_NAMES.get(exact_code(language)) or bare.language_name("en").partition(" (")[0]
    default_scripts = (bare.maximize().script, "Hang")  # FLORES calls Korean's script Hang, and CLDR Kore
    if written.script in default_scripts or not (language.script or language.language == "zh"):
        return name
    return "Traditional Chinese" if written.script == "Hant" else f"{name} ({written.script_name('en')})"


@lru_cache(maxsize=4096)
def language_name(spelling: str) -> str:
    """Return the name for a prompt. A private code is refused, since it would tell a model nothing."""
    if not _has_name(require_language(spelling)):
        raise _unknown_language(spelling)
    return name_or_code(spelling)


@lru_cache(maxsize=4096)
def language_pair(name: str) -> tuple[str, str] | None:
    """Return ('de', 'en') for de-en or news-commentary-v18.de-en.tsv.gz."""
    if len(whole := name.split("-")) == 2 and all(map(find_language, whole)):  # such as zho_Hant-en or English-German
        return whole[0], whole[1]
    pairs = [pair for pair in _LANGUAGE_PAIR.findall(name) if all(map(find_language, pair))]
    return pairs[-1] if pairs else None


def require_two_languages(source: str | None, target: str | None) -> None:
    """Refuse a source and a target that are the same. Varieties such as pt-BR and pt-PT differ, as do two tags."""
    if not (source and target) or (source != target and _is_tag(source) and _is_tag(target)):
        return
    if (language := find_language(source)) and language == find_language(target):
        raise UserError(f"--src-lang {source} and --tgt-lang {target} are the same language")
