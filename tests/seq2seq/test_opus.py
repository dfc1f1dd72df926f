"""What OPUS-MT has of its own. The tests beside this file compare it with transformers as they do every family."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from cplcore import Model, UserError, translate
from tests.support.translators import LANGUAGES, Seq2SeqOracle, source_and_prefix, write_translator

ROWS = [{"doc": "1", "src": "The café is open.", "ref": "Le café est ouvert."}, {"doc": "1", "src": "It is ☃☃."}]


def test_each_side_has_its_own_pieces(translator):
    model, theirs = (
        Model(translator("opus"), target_before=1, source_before=0, **LANGUAGES),
        AutoTokenizer.from_pretrained(translator("opus")),
    )
    first, second = model.read_corpus(ROWS)
    assert theirs(first.ref)["input_ids"] != (target := theirs(text_target=first.ref)["input_ids"])
    assert source_and_prefix(model, first, "sent")[0] == theirs(first.src)["input_ids"]  # only the target's has an é
    assert source_and_prefix(model, second) == [theirs(second.src)["input_ids"], [theirs.pad_token_id, *target]]


def test_a_model_with_several_targets_gets_its_tag(cpl, tmp_path):
    folder = write_translator(tmp_path / "model", "opus", tags=[">>fra<<", ">>pt_BR<<", ">>por<<", ">>cmn_Hans<<"])
    oracle = Seq2SeqOracle(folder, "opus")
    for language, tag in {"French": ">>fra<<", "pt": ">>por<<", "pt-BR": ">>pt_BR<<", "zh": ">>cmn_Hans<<"}.items():
        model = Model(folder, src_lang="en", tgt_lang=language)
        source, _ = source_and_prefix(model, model.read_corpus(ROWS)[0], "sent")
        assert source == oracle.tokenizer(f"{tag} {ROWS[0]['src']}")["input_ids"]
    with pytest.raises(UserError, match="no tag for German"):
        translate(Model(folder, src_lang="en", tgt_lang="de"), ROWS)

    (data := tmp_path / "rows.jsonl").write_text(json.dumps(ROWS[0]))
    cpl(
        "train",
        objective="sft",
        model=folder,
        data=data,
        src_lang="en",
        tgt_lang="ca",
        add_language="ca",
        out=tmp_path / "run",
    )
    cpl("export", model=folder, adapter=tmp_path / "run/adapter", out=tmp_path / "out")
    model, theirs = Model(tmp_path / "out"), AutoTokenizer.from_pretrained(tmp_path / "out")
    source, _ = source_and_prefix(model, model.read_corpus(ROWS)[0], "sent")
    assert source == theirs(f">>cat<< {ROWS[0]['src']}")["input_ids"] and source[0] == len(theirs) - 1


def test_the_padding_is_never_written(translator, cpl, tmp_path):
    model = Model(translator("opus"), **LANGUAGES)
    expected, pad = translate(model, ROWS, max_new_tokens=5), model.config.start_token
    model.inference_network().logits_bias[0, pad] = 1e3
    assert translate(model, ROWS, max_new_tokens=5) == expected
    cpl("export", model=translator("opus"), out=tmp_path)
    assert json.loads((tmp_path / "generation_config.json").read_text())["bad_words_ids"] == [[pad]]


def test_another_target_than_the_published_one_is_named(translator, caplog):
    translate(Model(translator("opus"), **LANGUAGES), ROWS, max_new_tokens=1)
    assert "published" not in caplog.text
    translate(Model(translator("opus"), src_lang="en", tgt_lang="de"), ROWS, max_new_tokens=1)
    assert "published to write French, not German" in caplog.text


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("target.spm", None, "target.spm: not a usable tokenizer: no such file"),
        ("source.spm", "cut", "source.spm: not a usable"),
        ("vocab.json", '{"a": "b"}', "an id for each piece"),
        ("tokenizer_config.json", '{"separate_vocabs": true}', "separate_vocabs"),
    ],
)
def test_faulty_files_are_named(translator, tmp_path, name, contents, message):
    path = shutil.copytree(translator("opus"), tmp_path / "model") / name
    path.write_text(contents) if contents else path.unlink()
    with pytest.raises(UserError, match=message):
        Model(path.parent)
