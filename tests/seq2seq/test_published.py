"""Tokenizers as they are published and saved, and what an export tells transformers. The texts are model-written."""

import io
import json
import re
import shutil

import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from cplcore import Model, UserError, read_corpus, train, translate
from cplcore.seq2seq.tokenizer import two_sides
from cplcore.settings import Direction
from tests.seq2seq.test_prompts import sides
from tests.support.commands import write_jsonl
from tests.support.decoding import ROWS
from tests.support.translators import LANGUAGES, PRETRAINED

BHOJPURI = {"doc": "z", "src": "The door is open.", "ref": "दरवाजा खुलल बा।", "src_lang": "en", "tgt_lang": "bho"}


def changed(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def t5_with(translator, tmp_path):
    """A T5 without weights, and SentencePiece's own reading of its only vocabulary file."""

    def write(config=(), **how):
        ids, file = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}, io.BytesIO()
        texts = iter(["the red door is open", "la porte rouge ? .NET <2fr 0x41 >"] * 9)
        sizes = {"vocab_size": 400, "hard_vocab_limit": False, "character_coverage": 1.0}
        SentencePieceTrainer.train(sentence_iterator=texts, model_writer=file, minloglevel=2, **sizes, **ids, **how)
        (tmp_path / "spiece.model").write_bytes(file.getvalue())
        config = {"tokenizer_class": "T5Tokenizer", "extra_ids": 0, **dict(config)}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        changed(shutil.copyfile(translator("t5") / "config.json", tmp_path / "config.json"), vocab_size=500)
        return SentencePieceProcessor(model_proto=file.getvalue())

    return write


def test_madlad_is_told_its_target_by_one_tag_at_the_start(t5_with, tmp_path):
    own = t5_with(user_defined_symbols=["<2fr>", "<2de>", "<2zh_Hant>"])
    model, corpus = Model(tmp_path, **LANGUAGES), read_corpus(["the door", "is open", "<2de> red"], **LANGUAGES)
    assert sides(model, corpus[0], "sent")[0] == [*own.encode("<2fr> the door"), 1]
    assert sides(model, corpus[1])[0] == [*own.encode("<2fr> the door"), 1, *own.encode("is open"), 1]
    assert own.piece_to_id("<2de>") not in sides(model, corpus[2], "sent")[0]
    for brought, expected in (("the door", "<2fr> the door"), ("<2de> the door", "<2de> the door")):
        (tokens,) = model.tokenizer.encode_prompts([model.prompter.brought(brought)])
        assert two_sides(tokens)[0].tolist() == [*own.encode(expected), 1]
    assert model.prompter.brought("a", Direction("en", "zh-TW")) == "<2zh_Hant> a"
    with pytest.raises(UserError, match="no tag for Dutch"):
        translate(Model(tmp_path, src_lang="en", tgt_lang="nl"), ["the door"])


@pytest.mark.parametrize(("resaved", "legacy"), [(False, True), (True, True), (True, False)])
def test_added_tokens_are_read_as_transformers_reads_them(t5_with, tmp_path, monkeypatch, resaved, legacy):
    from transformers import T5Tokenizer
    from transformers.utils import sentencepiece_model_pb2_new

    monkeypatch.setattr("sentencepiece.sentencepiece_model_pb2", sentencepiece_model_pb2_new, raising=False)
    size = len(t5_with({"legacy": legacy}))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"ő": size, "Zebra": size + 1}))
    theirs = T5Tokenizer.from_pretrained(tmp_path)
    if resaved:
        theirs.save_pretrained(tmp_path)
    ours, texts = Model(tmp_path).tokenizer, ["the Zebra is red", "porőte", "la ő", "roő door"]
    assert [own.tolist() for own in ours.encode_answers(texts)] == theirs(texts)["input_ids"]
    assert ours.decode(theirs(texts[0])["input_ids"]) == texts[0]


def test_bytes_are_characters_although_the_converted_file_has_lost_that(t5_with, tmp_path):
    own, text = t5_with(byte_fallback=True), "la 猫 rouge🙂 <0x41>"
    converted = Tokenizer(models.Unigram([(own.id_to_piece(n), own.get_score(n)) for n in range(len(own))], 2, False))
    converted.pre_tokenizer, converted.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    converted.save(str(tmp_path / "tokenizer.json"))
    ours = Model(tmp_path).tokenizer
    assert ours.encode_texts([text])[0].tolist() == own.encode(text) and ours.decode(own.encode(text)) == text
    (out := tmp_path / "out").mkdir()
    ours.write_files(out, Direction())
    assert Tokenizer.from_file(str(out / "tokenizer.json")).decode(own.encode(text)) == text


def test_an_output_keeps_the_spaces_that_the_model_wrote(t5_with, tmp_path):
    own, text = t5_with({"clean_up_tokenization_spaces": True}), "la porte ? the .NET"
    assert Model(tmp_path).tokenizer.decode(own.encode(text)) == text


def test_nllb_whose_files_give_its_tags_no_ids_has_the_published_ones(translator, cpl, tmp_path):
    from transformers import NllbTokenizer
    from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as CODES

    folder = shutil.copytree(translator("nllb"), tmp_path / "old", ignore=shutil.ignore_patterns("*token*"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "NllbTokenizer"}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"additional_special_tokens": CODES}))
    first = len(SentencePieceProcessor(str(folder / "sentencepiece.bpe.model"))) + 1
    published = [first + CODES.index(tag) for tag in PRETRAINED["nllb"][3]]
    source, start = sides(Model(folder, **LANGUAGES), read_corpus(["le"], **LANGUAGES)[0], "sent")
    assert [source[0], start[1]] == published
    cpl("export", model=folder, out=tmp_path / "out")
    assert NllbTokenizer.from_pretrained(tmp_path / "out").convert_tokens_to_ids(PRETRAINED["nllb"][3]) == published


@pytest.mark.parametrize("family", ["t5", "mbart", "mbart50", "m2m_100", "nllb"])
def test_the_cards_text_and_an_exports_defaults_give_transformers_the_trained_direction(
    translator, cpl, tmp_path, family
):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    languages, out = {"src_lang": "de", "tgt_lang": "fr"}, tmp_path / "out"
    job = {"model": translator(family), "data": write_jsonl(tmp_path / "a.jsonl", ROWS[:2]), **languages}
    cpl("train", **job, objective="sft", max_steps=1, out=tmp_path / "run")
    cpl("export", model=translator(family), adapter=tmp_path / "run/adapter", out=out)
    card, model = (out / "README.md").read_text(), Model(out)
    tokenizer, theirs = AutoTokenizer.from_pretrained(out), AutoModelForSeq2SeqLM.from_pretrained(out)
    texts = re.findall(r"this text:\n\n`(.*)`", card)
    assert "build_prompt" not in card and texts[0] == "translate German to French: " * (family == "t5") + "{source}"
    for text, condition in zip(texts, ("sent", "ctx"), strict=True):
        inputs = tokenizer(text.format(context=ROWS[0]["src"], source=ROWS[1]["src"]), return_tensors="pt")
        source, start = sides(model, read_corpus(ROWS[:2], **languages)[1], condition)
        assert inputs["input_ids"][0].tolist() == source
        assert theirs.generate(**inputs, max_new_tokens=3)[0, : len(start)].tolist() == start


@pytest.mark.parametrize(("family", "key"), [("mbart", "decoder_start_token_id"), ("nllb", "forced_bos_token_id")])
def test_an_export_without_a_recorded_target_keeps_the_bases(translator, cpl, tmp_path, family, key):
    from transformers import GenerationConfig

    folder = shutil.copytree(translator(family), tmp_path / "base")
    tag = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(PRETRAINED[family][3][1])
    changed(folder / "generation_config.json", **{key: tag})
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
