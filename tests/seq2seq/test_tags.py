"""Naming a model's languages."""

import pytest

from cplcore import UserError
from cplcore.corpus.languages import find_language, language_name, require_two_languages, same_language
from cplcore.seq2seq.tags import M2M_TAGS, MBART_TAGS, NLLB_TAGS, find_tag

MADLAD = ["<2az_RU>", "<2az>", "<2fr_CA>", "<2fr>", "<2zh_Latn>", "<2zh_Hant>", "<2zh>", "<2prs>", "<2fa>", "<2no>"]
MADLAD += ["<2en_xx_simple>", "<2en>", "<2fil>", "<2sh>", "<2sr>"]
ADDED = [*NLLB_TAGS, "qaa_Latn", "qaa_Cyrl", "xyz_Latn", "fat_Latn", "sqi_Latn"]


def test_the_tags_are_those_of_transformers_in_their_order():
    from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

    assert NLLB_TAGS == FAIRSEQ_LANGUAGE_CODES


@pytest.mark.parametrize("tags", [MBART_TAGS, M2M_TAGS, ADDED, MADLAD])
def test_every_tag_names_itself_and_may_be_translated_into_every_other(tags):
    for tag in tags:
        assert find_language(tag) and find_tag(tag, tuple(tags)) == tag
        for other in set(tags) - {tag}:
            require_two_languages(tag, other)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        (ADDED, "sat_Olck sat_Beng, Santali sat_Beng, Tagalog tgl_Latn, Twi twi_Latn, Akan aka_Latn, zh-CHS zho_Hans"),
        (ADDED, "zh-CHT zho_Hant, nb-NO nob_Latn, sr-ME srp_Cyrl, Persian pes_Arab, fa-AF prs_Arab, Korean kor_Hang"),
        (M2M_TAGS, "Tagalog __tl__, fil __tl__, nb-NO __no__, Dari __fa__"),
        (MADLAD, "French <2fr>, fr-CA <2fr_CA>, fr-FR <2fr>, aze <2az>, zh-TW <2zh_Hant>, zho_Hans <2zh>, eng <2en>"),
        (MADLAD, "Persian <2fa>, Dari <2prs>, nob_Latn <2no>, tl <2fil>, sr-Latn <2sh>, Serbian <2sr>"),
    ],
)
def test_other_spellings_find_their_tag(tags, expected):
    expected = dict(pair.split() for pair in expected.split(", "))
    assert {spelling: find_tag(spelling, tuple(tags)) for spelling in expected} == expected


@pytest.mark.parametrize(("spelling", "tag"), [("fa", "prs_Arab"), ("zh-CHT", "zh_CN"), ("qab_Latn", "qaa_Latn")])
def test_a_neighbours_tag_is_not_taken(spelling, tag):
    with pytest.raises(UserError, match=f"no tag for .* nearest are {tag}"):
        find_tag(spelling, (tag,))


def test_which_labels_are_one_language():
    same = [("nb-NO", "no"), ("Tagalog", "tgl_Latn"), ("zh-CHS", "zh-CN"), ("zh_CHT", "zh-TW"), ("Dari", "prs_Arab")]
    other = [("zh-CHS", "zh-TW"), ("fa", "prs_Arab"), ("Persian", "Dari"), ("ak", "twi_Latn"), ("nn", "no")]
    for pair in same + other:
        assert same_language(*pair) == same_language(*pair[::-1]) == (pair in same), pair
    require_two_languages("Akan", "Twi")
    assert list(map(language_name, ["prs_Arab", "tw", "zh-CHT"])) == ["Dari", "Twi", "Traditional Chinese"]


def test_a_private_code_is_a_language_only_as_a_tag_and_never_in_a_prompt():
    assert not any(map(find_language, ["qty", "src_Text"]))
    with pytest.raises(UserError, match="unknown language 'qaa_Latn'"):
        language_name("qaa_Latn")
