"""Language tags, and finding a language's among a model's."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher
from functools import lru_cache

from langcodes import tag_distance

from cplcore.corpus.languages import find_language, language_code, language_name, require_language
from cplcore.runtime.errors import UserError

# In the order of their ids. mBART-25 has the first 25.
_MBART_CODES = """
ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV my_MM ne_NP nl_XX
ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN
pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI
"""
_M2M_CODES = """
af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr ht hu hy id
ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps pt ro ru sd si
sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu
"""
MBART_TAGS, M2M_TAGS = _MBART_CODES.split(), [f"__{code}__" for code in _M2M_CODES.split()]
TAG_FORM = re.compile(r"[a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3}|__[a-z]{2,3}(-[A-Z][a-z]{3})?__")
# langcodes merges Twi into Akan, and Dari into Persian, which NLLB keeps apart.
_OWN_CODES = {"tw": "twi", "twi": "twi", "prs": "prs", "dari": "prs", "fa-af": "prs", "fa_af": "prs"}
_STANDARD_FORMS = {"ps": "pbt", "no": "nb", "nb": "no"}  # under which another model has the same language
_NEAREST = 3
_UNRELATED = 80  # as langcodes measures distance


def new_tag(spelling: str) -> str:
    """In M2M-100's form, with the script where it is not the usual one."""
    code = language_code(spelling)
    is_usual = language_name(code) == language_name(spelling)
    return f"__{code}__" if is_usual else f"__{code}-{require_language(spelling).maximize().script}__"


def _spelling(tag: str) -> str:
    return "nso" if tag == "__ns__" else tag.strip("_").removesuffix("_XX")


def _nearest(spelling: str, tags: Collection[str]) -> list[str]:
    """Related languages first, and then those whose name or code is spelt alike."""

    def farness(tag: str) -> tuple[int, float]:
        own = _spelling(tag)
        distance = tag_distance(language_code(spelling), language_code(own))
        alike = max(SequenceMatcher(None, form(spelling), form(own)).ratio() for form in (language_name, language_code))
        return min(distance, _UNRELATED), -alike

    return sorted(tags, key=farness)[:_NEAREST]


@lru_cache(maxsize=4096)
def find_tag(spelling: str, tags: tuple[str, ...]) -> str:
    known = [tag for tag in tags if find_language(_spelling(tag))]
    for tag in (tag for tag in known if tag.partition("_")[0] == _OWN_CODES.get(spelling.casefold())):
        return tag
    codes = {tag: language_code(_spelling(tag)) for tag in known}
    of_language = [tag for tag in known if codes[tag] == language_code(spelling)]
    if not of_language and (standard := _STANDARD_FORMS.get(language_code(spelling), "")) in codes.values():
        return find_tag(standard, tags)
    in_script = [tag for tag in of_language if language_name(_spelling(tag)) == language_name(spelling)]
    names_no_script = (
        language_name(spelling) == language_name(language_code(spelling)) and not require_language(spelling).script
    )
    if found := in_script or (of_language if len(of_language) == 1 and names_no_script else []):
        return spelling if spelling in found else found[0]
    nearest = ", ".join(f"{_spelling(tag)} ({language_name(_spelling(tag))})" for tag in _nearest(spelling, known))
    raise UserError(f"the model has no tag for {language_name(spelling)} ({spelling}); the nearest are {nearest}")
