"""Language tags, and the tokenizer files of published models."""

import io
import json
import shutil

import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from cplcore import Model, UserError, read_corpus, train, translate
from cplcore.corpus.languages import find_language, language_name, require_two_languages, same_language
from cplcore.prompts.tokens import write_tokenizer_files
from cplcore.seq2seq.prompts import split_prompt
from cplcore.seq2seq.vocabulary import M2M_TAGS, MBART_TAGS, NLLB_TAGS, find_tag
from cplcore.settings import Direction
from tests.support.commands import write_jsonl
from tests.support.decoding import ROWS
from tests.support.translators import (
    LANGUAGES,
    PRETRAINED,
    source_and_prefix,
)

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
def test_other_spellings_of_a_language_find_its_tag(tags, expected):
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


@pytest.mark.parametrize(
    ("spelling", "tags", "tag"),
    [
        ("German", MBART_TAGS, "de_DE"),
        ("pt-BR", MBART_TAGS, "pt_XX"),
        ("zh", M2M_TAGS, "__zh__"),
        ("nso", M2M_TAGS, "__ns__"),
        ("zh", ["zho_Hant", "zho_Hans"], "zho_Hans"),
        ("zh-TW", ["zho_Hans", "zho_Hant"], "zho_Hant"),
        ("ar", ["ary_Arab", "arb_Latn", "arb_Arab"], "arb_Arab"),
        ("ace_Arab", ["ace_Latn", "ace_Arab"], "ace_Arab"),
        ("nb", ["nno_Latn", "nob_Latn"], "nob_Latn"),
        ("no", ["nno_Latn", "nob_Latn"], "nob_Latn"),
        ("nb", M2M_TAGS, "__no__"),
        ("Pashto", ["pes_Arab", "pbt_Arab"], "pbt_Arab"),
        ("tw", ["aka_Latn", "twi_Latn"], "twi_Latn"),
        ("ak", ["aka_Latn", "twi_Latn"], "aka_Latn"),
        ("Dari", ["pes_Arab", "prs_Arab"], "prs_Arab"),
        ("fa", ["pes_Arab", "prs_Arab"], "pes_Arab"),
    ],
)
def test_a_language_finds_its_tag(spelling, tags, tag):
    assert find_tag(spelling, tuple(tags)) == tag


# ---- Tokenizers as they are published and saved. The texts are model-written ----

BHOJPURI = {"doc": "z", "src": "The door is open.", "ref": "दरवाजा खुलल बा।", "src_lang": "en", "tgt_lang": "bho"}


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def write_t5(translator, tmp_path):
    """Write a T5 without weights, and return a SentencePiece processor of its only vocabulary file."""

    def write(config=(), **options):
        ids, file = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}, io.BytesIO()
        texts = iter(["the red door is open", "la porte rouge ? .NET <2fr 0x41 >"] * 9)
        sizes = {"vocab_size": 400, "hard_vocab_limit": False, "character_coverage": 1.0}
        SentencePieceTrainer.train(sentence_iterator=texts, model_writer=file, minloglevel=2, **sizes, **ids, **options)
        (tmp_path / "spiece.model").write_bytes(file.getvalue())
        config = {"tokenizer_class": "T5Tokenizer", "extra_ids": 0, **dict(config)}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        update_json(shutil.copyfile(translator("t5") / "config.json", tmp_path / "config.json"), vocab_size=500)
        return SentencePieceProcessor(model_proto=file.getvalue())

    return write


def test_madlad_is_told_its_target_by_one_tag_at_the_start(write_t5, tmp_path):
    reference = write_t5(user_defined_symbols=["<2fr>", "<2de>", "<2zh_Hant>"])
    model, corpus = Model(tmp_path, **LANGUAGES), read_corpus(["the door", "is open", "<2de> red"], **LANGUAGES)
    assert source_and_prefix(model, corpus[0], "sent")[0] == [*reference.encode("<2fr> the door"), 1]
    assert source_and_prefix(model, corpus[1])[0] == [
        *reference.encode("<2fr> the door"),
        1,
        *reference.encode("is open"),
        1,
    ]
    assert reference.piece_to_id("<2de>") not in source_and_prefix(model, corpus[2], "sent")[0]
    for prompt, expected in (("the door", "<2fr> the door"), ("<2de> the door", "<2de> the door")):
        (tokens,) = model.tokenizer.encode_prompts([model.prompter.with_direction(prompt)])
        assert split_prompt(tokens)[0].tolist() == [*reference.encode(expected), 1]
    assert model.prompter.with_direction("a", Direction("en", "zh-TW")) == "<2zh_Hant> a"
    with pytest.raises(UserError, match="no tag for Dutch"):
        translate(Model(tmp_path, src_lang="en", tgt_lang="nl"), ["the door"])


def test_a_language_is_added_to_madlad_and_the_others_keep_their_tokens(write_t5, tmp_path):
    from transformers import AutoTokenizer

    reference = write_t5(user_defined_symbols=["<2fr>", "<2de>"])
    model = Model(tmp_path, **LANGUAGES)
    with model.with_new_tokens(None, ["gsw"]):
        (tmp_path / "new").mkdir()
        write_tokenizer_files(tmp_path / "new", model.tokenizer_files)
        (old,), (new,) = (
            read_corpus(["the door"], **LANGUAGES),
            read_corpus(["the door <2gsw>"], src_lang="en", tgt_lang="gsw"),
        )
        assert source_and_prefix(model, old, "sent")[0] == [*reference.encode("<2fr> the door"), 1]
        source, _ = source_and_prefix(model, new, "sent")
    assert source.count(len(reference)) == 1  # the one in the text stays text
    theirs = AutoTokenizer.from_pretrained(tmp_path / "new")("<2gsw> the door")["input_ids"][:-1]
    assert (
        source[: len(theirs)] == theirs == [reference.piece_to_id("▁"), len(reference), *reference.encode("the door")]
    )


@pytest.mark.parametrize(("resaved", "legacy"), [(False, True), (True, True), (True, False)])
def test_added_tokens_are_read_as_transformers_reads_them(write_t5, tmp_path, monkeypatch, resaved, legacy):
    from transformers import T5Tokenizer
    from transformers.utils import sentencepiece_model_pb2_new

    monkeypatch.setattr("sentencepiece.sentencepiece_model_pb2", sentencepiece_model_pb2_new, raising=False)
    size = len(write_t5({"legacy": legacy}))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"ő": size, "Zebra": size + 1}))
    theirs = T5Tokenizer.from_pretrained(tmp_path)
    if resaved:
        theirs.save_pretrained(tmp_path)
    ours, texts = Model(tmp_path).tokenizer, ["the Zebra is red", "porőte", "la ő", "roő door"]
    assert [tokens.tolist() for tokens in ours.encode_answers(texts)] == theirs(texts)["input_ids"]
    assert ours.decode(theirs(texts[0])["input_ids"]) == texts[0]


def test_bytes_are_characters_although_the_converted_file_has_lost_that(write_t5, tmp_path):
    reference, text = write_t5(byte_fallback=True), "la 猫 rouge🙂 <0x41>"
    converted = Tokenizer(
        models.Unigram([(reference.id_to_piece(n), reference.get_score(n)) for n in range(len(reference))], 2, False)
    )
    converted.pre_tokenizer, converted.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    converted.save(str(tmp_path / "tokenizer.json"))
    ours = Model(tmp_path).tokenizer
    assert (
        ours.encode_texts([text])[0].tolist() == reference.encode(text) and ours.decode(reference.encode(text)) == text
    )
    (out := tmp_path / "out").mkdir()
    ours.write_files(out, Direction())
    assert Tokenizer.from_file(str(out / "tokenizer.json")).decode(reference.encode(text)) == text


def test_an_output_keeps_the_spaces_that_the_model_wrote(write_t5, tmp_path):
    reference, text = write_t5({"clean_up_tokenization_spaces": True}), "la porte ? the .NET"
    assert Model(tmp_path).tokenizer.decode(reference.encode(text)) == text


def test_nllb_whose_files_give_its_tags_no_ids_has_the_published_ones(translator, cpl, tmp_path):
    from transformers import NllbTokenizer
    from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as CODES

    folder = shutil.copytree(translator("nllb"), tmp_path / "old", ignore=shutil.ignore_patterns("*token*"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "NllbTokenizer"}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"additional_special_tokens": CODES}))
    first = len(SentencePieceProcessor(str(folder / "sentencepiece.bpe.model"))) + 1
    published = [first + CODES.index(tag) for tag in PRETRAINED["nllb"][3]]
    source, prefix = source_and_prefix(Model(folder, **LANGUAGES), read_corpus(["le"], **LANGUAGES)[0], "sent")
    assert [source[0], prefix[1]] == published
    cpl("export", model=folder, out=tmp_path / "out")
    assert NllbTokenizer.from_pretrained(tmp_path / "out").convert_tokens_to_ids(PRETRAINED["nllb"][3]) == published


@pytest.mark.parametrize(("family", "key"), [("mbart", "decoder_start_token_id"), ("nllb", "forced_bos_token_id")])
def test_an_export_without_a_recorded_target_keeps_the_bases(translator, cpl, tmp_path, family, key):
    from transformers import GenerationConfig

    folder = shutil.copytree(translator(family), tmp_path / "base")
    tag = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(PRETRAINED[family][3][1])
    update_json(folder / "generation_config.json", **{key: tag})
    cpl("export", model=folder, out=tmp_path / "out")
    assert getattr(GenerationConfig.from_pretrained(tmp_path / "out"), key) == tag


def test_a_script_that_the_vocabulary_lacks_is_not_trained_on(translator, cpl, tmp_path):
    rows = [row | LANGUAGES for row in ROWS] * 9 + [BHOJPURI]
    job = {"objective": "sft", "model": translator("t5"), "max_steps": 1, "out": tmp_path / "out"}
    message = cpl.fails("train", **job, data=write_jsonl(tmp_path / "mix.jsonl", rows))
    assert "mix.jsonl, the targets in bho: the model's vocabulary lacks 100% of their characters" in message
    reverse = {"src": BHOJPURI["ref"], "ref": "la porte", "src_lang": "bho", "tgt_lang": "fr"}
    with pytest.raises(UserError, match="the prompts in bho: the model's vocabulary lacks"):
        train(Model(translator("t5")), [reverse], objective="sft")
    rare = [*ROWS, ROWS[0] | {"ref": "la porte 🙂"}]
    assert len(train(Model(translator("t5"), **LANGUAGES), rare, objective="sft", max_steps=1)) == 1
