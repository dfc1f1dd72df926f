"""Language codes and names."""

import pytest

from cplcore.corpus.languages import language_code, language_name


@pytest.mark.parametrize(
    ("spellings", "code", "name"),
    [
        ("de deu ger de-DE de_AT deu_Latn German german DE Deutsch", "de", "German"),
        ("bho bho_Deva Bhojpuri", "bho", "Bhojpuri"),
        ("zh zho-CN zho_Hans cmn Chinese", "zh", "Chinese"),
        ("zh-TW zho_Hant", "zh", "Traditional Chinese"),
        ("sw swh_Latn Swahili", "sw", "Swahili"),
        ("ar arb_Arab", "ar", "Arabic"),
        ("ko kor_Hang", "ko", "Korean"),
        ("sr-Latn", "sr", "Serbian (Latin)"),
    ],
)
def test_every_common_spelling_gives_a_languages_code_and_name(spellings, code, name):
    assert {(language_code(spelling), language_name(spelling)) for spelling in spellings.split()} == {(code, name)}
