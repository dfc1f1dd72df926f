"""An encoder-decoder's vocabulary: its language tags, and the model's id for each of its pieces."""

import json
import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from difflib import SequenceMatcher
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from langcodes import Language, tag_distance
from tokenizers import AddedToken, Tokenizer

from cplcore.corpus.languages import (
    TAG_FORM,
    exact_code,
    find_language,
    language_code,
    name_or_code,
    require_language,
    shared_code,
)
from cplcore.prompts.vocabulary import NEVER_CHOSEN, listed_tokens, named_tokens, read_sentencepiece
from cplcore.runtime.errors import UserError
from cplcore.runtime.text import read_json_object, refuse_lfs_pointers

# ---- Language tags ----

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
_NLLB_CODES = """
ace_Arab ace_Latn acm_Arab acq_Arab aeb_Arab afr_Latn ajp_Arab aka_Latn amh_Ethi apc_Arab arb_Arab ars_Arab ary_Arab
arz_Arab asm_Beng ast_Latn awa_Deva ayr_Latn azb_Arab azj_Latn bak_Cyrl bam_Latn ban_Latn bel_Cyrl bem_Latn ben_Beng
bho_Deva bjn_Arab bjn_Latn bod_Tibt bos_Latn bug_Latn bul_Cyrl cat_Latn ceb_Latn ces_Latn cjk_Latn ckb_Arab crh_Latn
cym_Latn dan_Latn deu_Latn dik_Latn dyu_Latn dzo_Tibt ell_Grek eng_Latn epo_Latn est_Latn eus_Latn ewe_Latn fao_Latn
pes_Arab fij_Latn fin_Latn fon_Latn fra_Latn fur_Latn fuv_Latn gla_Latn gle_Latn glg_Latn grn_Latn guj_Gujr hat_Latn
hau_Latn heb_Hebr hin_Deva hne_Deva hrv_Latn hun_Latn hye_Armn ibo_Latn ilo_Latn ind_Latn isl_Latn ita_Latn jav_Latn
jpn_Jpan kab_Latn kac_Latn kam_Latn kan_Knda kas_Arab kas_Deva kat_Geor knc_Arab knc_Latn kaz_Cyrl kbp_Latn kea_Latn
khm_Khmr kik_Latn kin_Latn kir_Cyrl kmb_Latn kon_Latn kor_Hang kmr_Latn lao_Laoo lvs_Latn lij_Latn lim_Latn lin_Latn
lit_Latn lmo_Latn ltg_Latn ltz_Latn lua_Latn lug_Latn luo_Latn lus_Latn mag_Deva mai_Deva mal_Mlym mar_Deva min_Latn
mkd_Cyrl plt_Latn mlt_Latn mni_Beng khk_Cyrl mos_Latn mri_Latn zsm_Latn mya_Mymr nld_Latn nno_Latn nob_Latn npi_Deva
nso_Latn nus_Latn nya_Latn oci_Latn gaz_Latn ory_Orya pag_Latn pan_Guru pap_Latn pol_Latn por_Latn prs_Arab pbt_Arab
quy_Latn ron_Latn run_Latn rus_Cyrl sag_Latn san_Deva sat_Beng scn_Latn shn_Mymr sin_Sinh slk_Latn slv_Latn smo_Latn
sna_Latn snd_Arab som_Latn sot_Latn spa_Latn als_Latn srd_Latn srp_Cyrl ssw_Latn sun_Latn swe_Latn swh_Latn szl_Latn
tam_Taml tat_Cyrl tel_Telu tgk_Cyrl tgl_Latn tha_Thai tir_Ethi taq_Latn taq_Tfng tpi_Latn tsn_Latn tso_Latn tuk_Latn
tum_Latn tur_Latn twi_Latn tzm_Tfng uig_Arab ukr_Cyrl umb_Latn urd_Arab uzn_Latn vec_Latn vie_Latn war_Latn wol_Latn
xho_Latn ydd_Hebr yor_Latn yue_Hant zho_Hans zho_Hant zul_Latn
"""
MBART_TAGS, NLLB_TAGS = _MBART_CODES.split(), _NLLB_CODES.split()
M2M_TAGS = [f"__{code}__" for code in _M2M_CODES.split()]
_MISNAMED = {"sat_Beng": "sat_Olck"}  # NLLB's Santali is in Ol Chiki
_FALLBACK_CODES = {"ps": "pbt", "tw": "ak", "prs": "fa"}  # where a model has no tag for the language itself
_UNRELATED = 80  # as langcodes measures distance


def new_tag(spelling: str) -> str:
    """Return a tag for a new model, in M2M-100's form. It names the script if that is not the usual one."""
    language = require_language(spelling)
    code = exact_code(language)
    has_usual_script = name_or_code(f"__{code}__") == name_or_code(spelling)
    return f"__{code}__" if has_usual_script else f"__{code}-{language.maximize().script}__"


def _script(spelling: str) -> str | None:
    """Return a language's script. As in prompts, a region implies one only in Chinese."""
    language = require_language(spelling)
    written = language if language.script or language.language == "zh" else Language.make(language.language)
    return "Kore" if (script := written.maximize().script) == "Hang" else script  # FLORES's name for Korean's


def _nearest_tags(spelling: str, tags: Collection[str]) -> list[str]:
    """Return three tags to suggest: related languages first, and then those whose name or code is spelt alike."""

    def sort_key(tag: str) -> tuple[int, float]:
        distance = tag_distance(language_code(spelling), language_code(tag))
        forms = name_or_code, language_code
        similarity = max(SequenceMatcher(None, form(spelling), form(tag)).ratio() for form in forms)
        return min(distance, _UNRELATED), -similarity

    return sorted(tags, key=sort_key)[:3]


@lru_cache(maxsize=4096)
def find_tag(spelling: str, tags: tuple[str, ...]) -> str:
    """Return the model's tag for a language in any spelling. Refuse a language that it has no tag for."""
    for tag in (spelling, f"__{spelling}__", f"<2{spelling}>", f">>{spelling}<<"):
        if tag in tags:
            return tag
    wanted = require_language(spelling)
    languages = {tag: language for tag in tags if (language := find_language(tag))}
    codes = {tag: shared_code(language) for tag, language in languages.items()}
    code = shared_code(wanted)
    if code not in codes.values():
        code = _FALLBACK_CODES.get(code, code)
    same_language = [tag for tag in languages if codes[tag] == code]
    same_script = [tag for tag in same_language if _script(_MISNAMED.get(tag, tag)) == _script(spelling)]
    names_no_script = not wanted.script and _script(spelling) == _script(f"__{wanted.language}__")

    def mismatch(tag: str) -> tuple[bool, bool, bool]:
        language = languages[tag]
        territory = None if tag.endswith("_XX") else language.territory  # mBART's way to name none
        return language.language != wanted.language, territory != wanted.territory, bool(territory)

    if same_script:
        return min(same_script, key=mismatch)
    if len(same_language) == 1 and names_no_script:
        return same_language[0]
    suggestions = _nearest_tags(spelling, languages)
    nearest = ", ".join(f"{tag} ({name_or_code(_MISNAMED.get(tag, tag))})" for tag in suggestions)
    raise UserError(
        f"the model has no tag for {name_or_code(spelling)} ({spelling}); the nearest are {nearest}. "
        "To teach it a new language, train with --add-language"
    )


def tag_like(spelling: str, tags: tuple[str, ...]) -> str:
    """Return the model's tag for a language, or else a new one in the same form. Such a tag itself stays as it is."""
    language = require_language(spelling)
    code, script = exact_code(language), _script(spelling)
    long_code = language.to_alpha3() if len(code) == 2 and Language.make(code).is_valid() else code
    unusual_script = "" if name_or_code(f"__{code}__") == name_or_code(spelling) else f"_{script}"
    forms = {
        "__.+__": new_tag(spelling),
        "<2.+>": f"<2{code}{unusual_script}>",
        ">>.+<<": f">>{long_code}{unusual_script}<<",
        "[a-z]{3}_[A-Z][a-z]{3}": f"{long_code}_{script}",
        "[a-z]{2,3}_[A-Z]{2}": f"{code}_{language.territory or 'XX'}",
    }
    form = next(form for form in forms if re.fullmatch(form, tags[0]))
    if re.fullmatch(form, spelling):
        return spelling
    for known in (tags, (*tags, forms[form])):
        with suppress(UserError):
            return find_tag(spelling, known)
    raise UserError(f"--add-language cannot make a tag for {spelling}; give the tag itself, in the form of {tags[0]}")


def related_tags(spelling: str, tags: tuple[str, ...]) -> list[str]:
    """Return the tag that a new language's readers most likely understand, or else all those of its script."""
    known = [tag for tag in tags if find_language(tag)]
    same_script = [tag for tag in known if _script(tag) == _script(spelling)] or known
    # English is the fallback of many languages that it has nothing in common with.
    candidates = [tag for tag in same_script if language_code(tag) != "en"]
    distances = {tag: tag_distance(language_code(spelling), language_code(tag)) for tag in candidates}
    nearest = sorted(distances, key=distances.__getitem__)[:1]
    return nearest if nearest and distances[nearest[0]] < _UNRELATED else same_script


# ---- Pieces and their ids ----

PIECE_FILES = "tokenizer.json", "spiece.model", "sentencepiece.bpe.model"
_FAIRSEQ_FIRST = "<s>", "<pad>", "</s>", "<unk>"  # in place of SentencePiece's first three
CONTROL_FORM = re.compile(r"</?s>|<(pad|unk|mask|sep|extra_id_\d+)>")
_BYTE_PIECES = {f"<0x{byte:02X}>" for byte in range(256)}


class Vocabulary(NamedTuple):
    tokenizer: Tokenizer
    ids: dict[str, int]  # the model's id for each piece
    added: dict[str, int]  # the words that only the files beside the vocabulary name
    restored_bytes: bool  # whether we turned on the byte fallback that tokenizer.json had lost


def _ids_from(pieces: list[str], first: int = 0) -> dict[str, int]:
    return {piece: token_id for token_id, piece in enumerate(pieces, first)}


def _implied_ids(
    piece_ids: dict[str, int], path: Path, config: dict[str, Any], tokenizer_class: str, listed: Collection[str]
) -> dict[str, int]:
    """Return the ids for a bare SentencePiece model. No file holds them: they follow from transformers' class."""
    if path.name == "spiece.model":
        sentinels = [f"<extra_id_{index}>" for index in reversed(range(config.get("extra_ids", 100)))]
        return piece_ids | _ids_from(sentinels, len(piece_ids))
    if tokenizer_class == "M2M100":
        pieces = read_json_object(path.with_name("vocab.json"))
        return pieces | (_ids_from(M2M_TAGS, len(pieces)) if config.get("language_codes", "m2m100") == "m2m100" else {})
    added = {"MBart": [*MBART_TAGS[:25], "<mask>"], "MBart50": [*MBART_TAGS, "<mask>"]}.get(tokenizer_class, [])
    if tokenizer_class == "Nllb" and not set(listed) & set(NLLB_TAGS):  # as transformers saved it before 4.34
        added = [*NLLB_TAGS, "<mask>"]
    return _ids_from([*_FAIRSEQ_FIRST, *sorted(piece_ids, key=piece_ids.__getitem__)[3:], *added])


def _with_byte_fallback(tokenizer: Tokenizer) -> Tokenizer:
    """Turn byte fallback on. transformers' conversion of mT5's file keeps its bytes, but as ordinary pieces."""
    spec = json.loads(tokenizer.to_str())
    model = spec["model"] | {"byte_fallback": True}
    if isinstance(model["vocab"], list):  # so that `<0x41>` in a text stays text
        model["vocab"] = [[piece, NEVER_CHOSEN if piece in _BYTE_PIECES else score] for piece, score in model["vocab"]]
    decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, spec["decoder"]]}
    return Tokenizer.from_str(json.dumps(spec | {"model": model, "decoder": decoder}))


def _read_vocabulary(path: Path, config: dict[str, Any], tokenizer_class: str) -> Vocabulary:
    tokens = listed_tokens(path.parent, config)
    listed = {token.content: token_id for token_id, token in tokens.items()}
    words = {
        piece: token_id
        for piece, token_id in listed.items()
        if not (TAG_FORM.fullmatch(piece) or CONTROL_FORM.fullmatch(piece) or piece in named_tokens(config).values())
    }
    if path.suffix == ".json":
        tokenizer = Tokenizer.from_file(str(path))
        piece_ids = tokenizer.get_vocab()
        lost_bytes = piece_ids.keys() >= _BYTE_PIECES and '"ByteFallback"' not in tokenizer.to_str()
        if lost_bytes:
            tokenizer = _with_byte_fallback(tokenizer)
        ids = {piece: token_id for piece, token_id in listed.items() if not tokenizer.id_to_token(token_id)} | piece_ids
    else:
        # Unless it is `legacy`, T5's class puts no word mark on the text after an added token.
        unmarked = bool(words) and tokenizer_class == "T5" and config.get("legacy") is False
        tokenizer, lost_bytes = read_sentencepiece(path, {"legacy": not unmarked}, keeps_first_space=unmarked), False
        ids = listed | _implied_ids(tokenizer.get_vocab(), path, config, tokenizer_class, listed)
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    added = {piece: token_id for piece, token_id in words.items() if piece in ids and piece not in present}
    # Not normalized, which would put a word mark before each.
    tokenizer.add_tokens([AddedToken(word, special=tokens[n].special, normalized=False) for word, n in added.items()])
    return Vocabulary(tokenizer, ids, added, lost_bytes)


def read_vocabulary(folder: Path, config: dict[str, Any], tokenizer_class: str) -> Vocabulary:
    """Read a folder's vocabulary. `tokenizer_class` names transformers' class, as "T5" does T5Tokenizer."""
    path = next((folder / name for name in PIECE_FILES if (folder / name).is_file()), None)
    if path is None:
        raise UserError(f"{folder}: no {', '.join(PIECE_FILES[:-1])} or {PIECE_FILES[-1]}")
    refuse_lfs_pointers([path])
    try:
        return _read_vocabulary(path, config, tokenizer_class)
    except UserError:
        raise
    except Exception as error:  # the library raises no narrower type
        raise UserError(f"{path}: not a usable tokenizer: {error}") from None


def hide_control_tokens(controls: Collection[str], tokenizer: Tokenizer) -> Tokenizer:
    """Return a copy whose control tokens have secret names, so that `</s>` in a user's text stays text."""
    spec, secret = json.loads(tokenizer.to_str()), secrets.token_hex(8)

    def rename(piece: str) -> str:
        return secret + piece if piece in controls else piece

    for token in spec["added_tokens"]:
        token["content"] = rename(token["content"])
    model = spec["model"]
    if isinstance(model["vocab"], list):
        model["vocab"] = [[rename(piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {rename(piece): token_id for piece, token_id in model["vocab"].items()}
        model["unk_token"] = model.get("unk_token") and rename(model["unk_token"])
    return Tokenizer.from_str(json.dumps(spec | {"post_processor": None, "truncation": None, "padding": None}))
