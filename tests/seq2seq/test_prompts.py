"""What the encoder and the decoder are given: tokens, language tags and context."""

import json
import re
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cplcore import Model, Translator, UserError, build_prompt, read_corpus, train, translate
from tests.support.commands import write_jsonl
from tests.support.decoding import ROWS, SENTENCES
from tests.support.translators import (
    IN_TRANSFORMERS,
    LANGUAGES,
    PRETRAINED,
    REAL,
    REQUEST,
    Seq2SeqOracle,
    as_prompt,
    our_logprobs,
    source_and_prefix,
    write_translator,
)

TEXTS = [*(row["ref"] for row in ROWS), "Wait , it 's  ﬁne … 12½ 你好 🙂", "a"]


def assert_tokens_match(folder, family, oracle):
    model = Model(folder, **LANGUAGES)
    for text, answer in zip(TEXTS, model.tokenizer.encode_answers(TEXTS), strict=True):
        source, prefix = source_and_prefix(model, read_corpus([text], **LANGUAGES)[0], "sent")
        theirs = oracle.tokenizer(as_prompt(family, text), text_target=text)
        labels, shift = theirs["labels"], getattr(oracle.model, "prepare_decoder_input_ids_from_labels", None)
        decoder_input = shift(torch.tensor([labels]))[0].tolist() if shift else [2, *labels[:-1]]
        assert source == theirs["input_ids"]
        assert [*prefix, *answer] == [*decoder_input, *labels[-1:] * (family != "mbart")]
        expected = oracle.tokenizer.decode(answer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert model.tokenizer.decode(answer.tolist()).split() == expected.split()


@pytest.mark.parametrize("family", [*IN_TRANSFORMERS, *REAL])
def test_both_sides_have_the_tokens_of_transformers(translator, family):
    assert_tokens_match(translator(family), family, Seq2SeqOracle(translator(family), family))


@pytest.mark.parametrize("family", ["mt5", "mbart", "mbart50", "m2m_100", "nllb"])
def test_a_sentencepiece_model_alone_gives_the_tokens_of_transformers(translator, tmp_path, family):
    folder = shutil.copytree(translator(family), tmp_path / "bare")
    (folder / "tokenizer.json").unlink(missing_ok=True)
    if family != "nllb":  # whose tags are nowhere else
        for name in ("added_tokens.json", "special_tokens_map.json"):
            (folder / name).unlink(missing_ok=True)
        (folder / "tokenizer_config.json").write_text(
            json.dumps({"tokenizer_class": f"{PRETRAINED[family][2]}Tokenizer"})
        )
    assert_tokens_match(folder, family, Seq2SeqOracle(translator(family), family))


@pytest.mark.parametrize("family", ["t5", "mbart50", "m2m_100", "nllb", "transformer-base"])
def test_a_users_text_holds_no_control_token(translator, family):
    tokenizer = Model(translator(family)).tokenizer
    names = ["</s>", "<s>", "<pad>", "<sep>", "<mask>", "<extra_id_0>", "fr_XX", "__fr__", "fra_Latn"]
    controls = set(Seq2SeqOracle(translator(family), family).tokenizer.convert_tokens_to_ids(names))
    controls -= set(tokenizer.encode_texts(["你"])[0]) | {2 if family == "transformer-base" else None}

    @given(st.lists(st.sampled_from([*names, " ", "le", "<", "s>"]), max_size=6).map("".join))
    def check(text):
        assert controls and not controls & set(tokenizer.encode_texts([text])[0].tolist())

    check()


@pytest.mark.parametrize(
    ("family", "separator", "window"),
    [
        ("t5", "</s>", {"context_tokens": 256}),
        ("nllb", "</s>", {"source_before": 1, "source_after": 1}),
        ("mbart", "</s>", {"source_before": 1, "target_before": 1}),
        ("transformer-base", "<sep>", {"source_before": 0, "target_before": 1}),
    ],
)
def test_a_separator_joins_the_context_and_only_the_sentence_is_scored(translator, family, separator, window):
    model, oracle = Model(translator(family), **LANGUAGES, **window), Seq2SeqOracle(translator(family), family)
    first, before, now, after = ROWS[:4]
    parts = {None: [f"{first['src']} {before['src']}"], 1: [before["src"]], 0: []}[window.get("source_before")]
    source = separator.join([*parts, now["src"], *([after["src"]] if "source_after" in window else [])])
    earlier = (before["ref"] + separator) * window.get("target_before", 0)
    with torch.no_grad():
        (ours,) = our_logprobs(model, [(model.prompter.prompt(SENTENCES[2], "ctx"), now["ref"])])
        theirs = oracle.logprobs(as_prompt(family, source), earlier + now["ref"])
    assert (len(theirs) > len(ours)) == bool(earlier)
    torch.testing.assert_close(ours.double(), theirs[-len(ours) :], atol=1e-4, rtol=0)


def test_the_decoder_continues_from_its_last_translation(translator):
    family, window = "mbart50", {"source_before": 0, "target_before": 1}
    model, oracle = Model(translator(family), **LANGUAGES, **window), Seq2SeqOracle(translator(family), family)
    ours, earlier = translate(model, ROWS[:3], condition="ctx", max_new_tokens=5), ""
    for row, output in zip(ROWS, ours, strict=False):
        prefix = torch.tensor([[2, *oracle.tokenizer(text_target=earlier)["input_ids"]]])
        options = {"decoder_input_ids": prefix, "max_new_tokens": 5, "forced_eos_token_id": None}
        written = oracle.model.generate(**oracle.tokenizer(row["src"], return_tensors="pt"), **options)[
            0, prefix.shape[1] :
        ]
        earlier = oracle.tokenizer.decode(written, skip_special_tokens=True).strip()
        assert output == earlier != ""


@pytest.mark.parametrize("command", ["translate", "train", "sample"])
def test_a_language_without_a_tag_is_refused_with_the_nearest(cpl, translator, tmp_path, command):
    job = {"model": translator("mbart"), "data": write_jsonl(tmp_path / "a.jsonl", ROWS), "src_lang": "en"}
    job |= {"translate": {}, "train": {"objective": "sft"}, "sample": {"metric": "chrf"}}[command]
    message = cpl.fails(command, **job, tgt_lang="af", out=tmp_path / "out")
    assert "no tag for Afrikaans" in message and "nearest are nl_XX (Dutch)" in message


@pytest.fixture(scope="module")
def short_model(tmp_path_factory):
    return write_translator(tmp_path_factory.mktemp("short"), "mbart50", max_position_embeddings=48)


@given(st.lists(st.integers(1, 45), min_size=2, max_size=6), st.integers(0, 2), st.sampled_from([0, 9]), st.data())
def test_a_long_prompt_loses_context_and_never_the_source(short_model, lengths, after, stride, data):
    model = Model(short_model, **LANGUAGES, source_after=after, context_stride=stride)
    corpus = read_corpus([" ".join(["le"] * length) for length in lengths[:-1]] + ["la"], **LANGUAGES)
    sentence = data.draw(st.sampled_from(corpus))
    (source, _), (alone, _) = source_and_prefix(model, sentence), source_and_prefix(model, sentence, "sent")
    assert len(source) <= 48 and len(alone) == len(sentence.src.split()) + 2
    assert f" {' '.join(map(str, alone[1:]))} " in f" {' '.join(map(str, source))} "
    whole = sum(len(earlier.src.split()) for earlier in corpus[: sentence.index + 1]) + 3
    if not after and len(alone) < 48:
        assert len(source) == min(whole, 48), "no more is lost than must be"


def test_a_shortened_context_is_warned_of_and_a_source_too_long_is_refused(cpl, short_model, tmp_path):
    rows = [{"doc": "a", "src": " ".join(["le"] * length), "ref": "la"} for length in (40, 40, 47)]
    job = {"model": short_model, **LANGUAGES, "data": write_jsonl(tmp_path / "a.jsonl", rows[:2])}
    printed = cpl("translate", **job, condition="ctx", out=tmp_path / "out.txt").err
    assert printed.count("context is shortened") == 1 and "48 positions, first in sentence a#1" in printed
    write_jsonl(job["data"], rows)
    assert "sentence a#2 has 49 tokens; the model has 48" in cpl.fails("translate", **job, out=tmp_path / "long.txt")
    printed = cpl("train", **job, objective="sft", out=tmp_path / "out").err
    assert "dropped 2 of 6 examples, longer than --max-length 48" in printed


def test_t5_takes_a_users_wording(translator, tmp_path):
    (path := tmp_path / "wording.toml").write_text('sent = "In {tgt_lang}: {src}"\nctx = "{context} | {src}"')
    model = Model(translator("t5"), **LANGUAGES, prompt_file=path)
    assert model.prompter.prompt(SENTENCES[1], "sent") == f"In French: {ROWS[1]['src']}"
    assert Model(translator("t5"), **LANGUAGES).prompter.prompt(SENTENCES[1], "sent") == REQUEST + ROWS[1]["src"]


@pytest.mark.parametrize(("source", "target"), [("en", "de"), ("fr", "en")])
def test_a_model_without_tags_refuses_other_directions(translator, source, target):
    languages, refusal = {"src_lang": source, "tgt_lang": target}, "translates only English into French"
    with pytest.raises(UserError, match=refusal):
        Translator(translator("transformer-base"), **languages)
    with pytest.raises(UserError, match=refusal):
        translate(Model(translator("transformer-base")), [ROWS[0] | LANGUAGES, ROWS[0] | languages])
    with pytest.raises(UserError, match=refusal):
        pair = {"prompt": "a", "chosen": "b", "rejected": "c"}
        train(Model(translator("transformer-base")), [pair | languages], objective="cpo")


def test_context_is_the_default_only_once_the_model_has_learned_it(cpl, translator, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", ROWS[:4])

    def translated(model, **options):
        job = {"model": model, "data": data, **LANGUAGES, "max_new_tokens": 5, "out": tmp_path / "out.txt"}
        return "has not learned to use context" in cpl("translate", **job, **options).err, job["out"].read_text()

    base = translator("nllb")
    (_, alone), (warned, in_context) = (translated(base, condition=name) for name in ("sent", "ctx"))
    assert warned and alone != in_context and translated(base) == (True, alone)
    sft = {"objective": "sft", "model": base, "data": data, **LANGUAGES, "max_steps": 1, "lr": 1e-9}
    cpl("train", **sft, condition="sent", out=tmp_path / "sent")
    assert translated(base, adapter=tmp_path / "sent/adapter") == (True, alone)
    # A random model is no worse with context than without, which passes.
    assert "it can use context" in cpl("train", **sft, out=tmp_path / "both").err
    more = cpl("train", **sft, condition="sent", adapter=tmp_path / "both/adapter", out=tmp_path / "more")
    assert "it can use context" in more.err
    cpl("export", model=base, adapter=tmp_path / "more/adapter", out=tmp_path / "export")
    assert translated(tmp_path / "export") == (False, in_context)


def test_each_side_loses_only_the_context_that_does_not_fit(short_model):
    def lengths(source, reference):
        rows = [
            {"doc": "a", "src": " ".join(["le"] * a), "ref": " ".join(["la"] * b)}
            for a, b in ((20, 20), (source, reference))
        ]
        return list(
            map(
                len,
                source_and_prefix(Model(short_model, **LANGUAGES, target_before=1), read_corpus(rows, **LANGUAGES)[1]),
            )
        )

    assert lengths(40, 1) == [48, 2 + 20 + 1]
    assert lengths(1, 40) == [24, 48 - 40 - 1]


def test_a_validation_source_that_is_too_long_is_refused_before_training(cpl, short_model, tmp_path):
    held_out = write_jsonl(tmp_path / "held-out.jsonl", [{"doc": "a", "src": " ".join(["le"] * 47), "ref": "la"}])
    job = {"objective": "sft", "model": short_model, **LANGUAGES, "data": write_jsonl(tmp_path / "a.jsonl", ROWS)}
    assert "the model has 48" in cpl.fails("train", **job, valid_corpus=held_out, out=tmp_path / "out")
    assert not (tmp_path / "out/metrics.jsonl").exists()


def test_there_are_no_chat_messages_to_serve(translator):
    with pytest.raises(UserError, match="takes no chat messages"):
        build_prompt(Model(translator("nllb"), **LANGUAGES), "Hello")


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
        source, prefix = source_and_prefix(model, read_corpus(ROWS[:2], **languages)[1], condition)
        assert inputs["input_ids"][0].tolist() == source
        assert theirs.generate(**inputs, max_new_tokens=3)[0, : len(prefix)].tolist() == prefix
