"""--add-tokens and --add-language, against transformers and peft."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cplcore import Model, UserError, train, translate
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.tokens import write_tokenizer_files
from cplcore.runtime.ranks import Ranks
from cplcore.seq2seq.vocabulary import M2M_TAGS, MBART_TAGS, NLLB_TAGS, find_tag, related_tags, tag_like
from tests.support.commands import finish, start, write_jsonl
from tests.support.library import interrupted
from tests.support.new_tokens import (
    PAIRS,
    TEXTS,
    assert_others_load_a_decoders_tokens,
    assert_others_load_a_translators_tokens,
    with_tokens_added,
    write_tokens,
)
from tests.support.oracle import Oracle
from tests.support.tiny_models import write_tiny_model
from tests.support.training import (
    PLACES,
    assert_equal_to_rounding,
    assert_identical,
    assert_loss_and_gradients_match,
    trainer_and_step,
    weights,
)
from tests.support.translators import IN_TRANSFORMERS, LANGUAGES, write_adapter
from tests.support.word_marks import LLAMA_STYLE, transformers_tokenizer, write_sentencepiece

ROWS = [{"src": "hello world", "ref": TEXTS[0]}, {"src": "the world", "ref": "दुनिया"}]


@pytest.mark.parametrize("family", ["qwen3", "llama", "gemma3"])
def test_a_decoders_adapter_loads_in_peft_and_its_export_in_transformers(tiny, cpl, tmp_path, family):
    assert_others_load_a_decoders_tokens(tiny(family), cpl, tmp_path)


def test_spare_rows_of_the_tables_are_used_first(cpl, tmp_path):
    base = write_tiny_model(tmp_path / "base", "qwen2", spare_rows=64)
    assert_others_load_a_decoders_tokens(base, cpl, tmp_path)
    assert Model(tmp_path / "out").config.vocab_size == Model(base).config.vocab_size


@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_a_translators_adapter_loads_in_peft_and_its_export_in_transformers(translator, cpl, tmp_path, family):
    assert_others_load_a_translators_tokens(translator(family), family, cpl, tmp_path)


@pytest.mark.parametrize("family", ["mt5", "nllb", "mbart50"])
def test_a_folder_with_only_a_sentencepiece_model_can_be_extended(translator, cpl, tmp_path, family):
    base = shutil.copytree(translator(family), tmp_path / "base", ignore=shutil.ignore_patterns("tokenizer.json"))
    assert_others_load_a_translators_tokens(base, family, cpl, tmp_path)


@pytest.mark.parametrize(("backend", "device"), PLACES)
@pytest.mark.parametrize("family", ["gemma2", "llama"])  # tied, scaled and capped; and untied
def test_the_rows_have_pefts_gradients(tiny, tmp_path, family, backend, device):
    _, adapter = with_tokens_added(tiny(family), tmp_path)
    options = {"objective": "cpo", "dtype": "float32", "max_grad_norm": 1e9, "backend": backend}
    data = write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    trainer, step = trainer_and_step(tiny(family), adapter, Ranks(device), data, **options)
    metrics, oracle = trainer.finish(trainer.launch(step, lr=0.0)), Oracle(tiny(family), adapter, torch.float64)
    assert all(weight.grad is None for weight, _ in trainer.network.checkpoint_layout())
    assert_loss_and_gradients_match(trainer, metrics, oracle, oracle.step_loss(PAIRS), 1e-4)


def test_a_row_starts_from_those_of_the_pieces_that_it_replaces(tiny, tmp_path):
    model, oracle = Model(tiny("llama"), device="cpu"), Oracle(tiny("llama"))
    pieces = oracle.tokenizer.encode("Zorblax", add_special_tokens=False)
    with model.with_new_tokens(write_tokens(tmp_path, ["Zorblax"]), []):
        network = model.training_network()
    for ours, theirs in ((network.embedding, oracle.model.model.embed_tokens), (network.head, oracle.model.lm_head)):
        torch.testing.assert_close(ours, torch.cat([theirs.weight, theirs.weight[pieces].mean(0, keepdim=True)]))


@pytest.fixture(scope="module", params=["byte-level", "llama", "t5", "nllb", "opus"])
def tokenizer(request, tiny, translator, tmp_path_factory):
    if request.param == "llama":
        return ChatTokenizer(write_sentencepiece(tmp_path_factory.mktemp("llama"), **LLAMA_STYLE))
    return Model(tiny() if request.param == "byte-level" else translator(request.param)).tokenizer


WORDS = st.text("elaéüñжकि猫", min_size=1, max_size=4)


@settings(max_examples=10)
@given(tokens=st.lists(WORDS, min_size=1, max_size=4), data=st.data())
def test_any_text_of_the_new_tokens_decodes_to_itself(tokenizer, tokens, data):
    characters = dict.fromkeys("".join(tokens), "here")
    try:
        new = tokenizer.with_tokens(characters | dict.fromkeys(tokens, "here"), [])
    except UserError as error:  # a byte-level tokenizer splits a word at a vowel sign
        assert "several words" in str(error) and "ि" in str(error)
        return
    is_chat = isinstance(tokenizer, ChatTokenizer)
    extended = type(tokenizer)(
        tokenizer.folder, *((True, new.files, True) if is_chat else (tokenizer.model_config, new.files))
    )
    words = data.draw(
        st.lists(st.lists(st.sampled_from([*tokens, "le"]), min_size=1, max_size=2), min_size=1, max_size=4)
    )
    text = " ".join(map("".join, words))
    assert extended.decode(extended.encode_texts([text])[0].tolist()) == text
    assert (
        extended.encode_texts(["The train."])[0].max() <= extended.known_ids[-1]
        and not extended.with_tokens(dict.fromkeys(tokens, ""), []).related
    )


@pytest.mark.parametrize(
    ("spelling", "tags", "tag", "related"),
    [
        ("Bhojpuri", M2M_TAGS, "__bho__", ["__hi__", "__mr__", "__ne__"]),
        ("bho", MBART_TAGS, "bho_XX", ["hi_IN", "ne_NP", "mr_IN"]),
        ("af_NA", MBART_TAGS[:25], "af_NA", ["nl_XX"]),
        ("Arabic", NLLB_TAGS, "arb_Arab", ["arb_Arab"]),
        ("gsw", NLLB_TAGS, "gsw_Latn", ["deu_Latn"]),
        ("br", NLLB_TAGS, "bre_Latn", ["fra_Latn"]),
        ("sr-Latn", ["<2sr>", "<2hr>"], "<2sr_Latn>", ["<2hr>"]),
        ("qaa_Grek", NLLB_TAGS, "qaa_Grek", ["ell_Grek"]),
        ("ca", [">>fra<<", ">>spa<<"], ">>cat<<", [">>spa<<"]),
    ],
)
def test_a_new_tag_has_the_form_of_the_models_and_starts_from_a_related_one(spelling, tags, tag, related):
    assert (tag_like(spelling, tuple(tags)), related_tags(spelling, tuple(tags))) == (tag, related)


def test_a_tag_that_cannot_be_made_is_refused_and_a_regions_leaves_the_language_its_own():
    for spelling, tags in (("sr-Latn", MBART_TAGS), ("xx_YY", NLLB_TAGS)):
        with pytest.raises(UserError, match="give the tag itself"):
            tag_like(spelling, tuple(tags))
    assert [find_tag(name, ("pt_BR", *MBART_TAGS)) for name in ("pt", "pt-BR")] == ["pt_XX", "pt_BR"]


@pytest.mark.parametrize("family", ["byte-level", "llama", "t5"])
def test_transformers_reads_the_new_tokenizer_as_we_do(tiny, translator, tmp_path, family):
    """With words that the chat template has too, and a key for which some classes want their SentencePiece model."""
    base = shutil.copytree(translator("t5") if family == "t5" else tiny(), tmp_path / "base")
    if family == "llama":
        base = write_sentencepiece(base.parent, **LLAMA_STYLE)
    config = base / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"add_prefix_space": family != "byte-level"}))
    original = Model(base).tokenizer if family == "t5" else ChatTokenizer(base)
    new = original.with_tokens(dict.fromkeys(["generation", "role", "ﷺ"], "here"), [])
    ours = type(original)(base, *((original.model_config, new.files) if family == "t5" else (True, new.files, True)))
    (tmp_path / "new").mkdir()
    write_tokenizer_files(tmp_path / "new", new.files)
    text = "role generation ﷺ"
    (tokens,) = ours.encode_texts([text])
    assert tokens.tolist() == transformers_tokenizer(tmp_path / "new").encode(text, add_special_tokens=False)
    assert tokens[0] in new.related and ours.unknown_id not in tokens


def test_a_plain_adapter_is_not_saved_beside_anothers_tokens(translator, tmp_path):
    model, adapter = with_tokens_added(translator("t5"), tmp_path)
    model.use_adapter(write_adapter(translator("t5"), "t5", tmp_path / "plain"))
    with pytest.raises(UserError, match="tokens that are not this adapter's"):
        model.save(adapter)


def test_the_related_language_may_be_named(translator):
    model = Model(translator("nllb"), device="cpu")
    with model.with_new_tokens(None, ["tyv_Cyrl=Kyrgyz"]):
        table, ids = model.training_network().embedding, model.tokenizer._ids
    assert torch.equal(table[ids["tyv_Cyrl"]], table[ids["kir_Cyrl"]])


def test_a_missing_script_or_language_leads_to_the_option_with_which_it_is_learned(translator, tmp_path):
    model = Model(translator("nllb"), device="cpu", src_lang="en", tgt_lang="anp_Deva")
    options = {"objective": "sft", "max_steps": 40, "lr": 0.01}
    with pytest.raises(UserError, match="train with --add-language"):
        train(model, ROWS, **options)
    with pytest.raises(UserError, match="for --add-tokens"):
        train(model, ROWS, **options, add_language="anp_Deva")
    assert model.config == model.checkpoint.config  # a run that failed has added nothing
    train(model, ROWS, **options, add_language="anp_Deva", add_tokens=write_tokens(tmp_path), valid_corpus=ROWS)
    assert translate(model, ROWS) == [row["ref"] for row in ROWS]


def test_more_tokens_join_an_adapters_and_those_that_it_has_go_on_training(tiny, tmp_path):
    model, _ = with_tokens_added(tiny(), tmp_path)
    (key,) = [key for key in weights(tmp_path) if "token_adapter" in key]
    more = write_tokens(tmp_path, ["Zorblax", "Quuxly"])
    train(model, PAIRS, objective="cpo", add_tokens=more, max_steps=1, lr=1e-4, warmup=0, out=tmp_path / "more")
    before, after = weights(tmp_path)[key], weights(tmp_path / "more")[key]
    assert len(after) == len(before) + 1 and 0 < (after[:-1] - before).abs().max() < 0.01
    assert len(Oracle(tiny(), tmp_path / "more/adapter").answer_ids("Quuxly")) == 2


@pytest.fixture
def job(tiny, tmp_path):
    options = {"objective": "sft", "model": tiny("llama"), "data": write_jsonl(tmp_path / "rows.jsonl", ROWS)}
    return options | LANGUAGES | {"add_tokens": write_tokens(tmp_path), "max_steps": 3, "lr": 0.003, "device": "cpu"}


@pytest.mark.parametrize(
    "options",
    [{}, {"objective": "grpo", "metric": "chrf", "max_new_tokens": 4, "max_length_ratio": 9}],
    ids=["sft", "grpo"],
)
def test_a_run_resumes_bit_for_bit_and_only_with_the_same_tokens(cpl, job, tmp_path, options):
    job |= options
    cpl("train", **job, out=tmp_path / "whole")
    with interrupted("train"):
        cpl._run(["train"], job | {"out": tmp_path / "again"})
    (tmp_path / "other.txt").write_text("Quuxly")
    assert "contents of --add-tokens" in cpl.fails(
        "train", **job | {"add_tokens": tmp_path / "other.txt"}, out=tmp_path / "again"
    )
    assert "resuming after step 1" in cpl("train", **job, out=tmp_path / "again").err
    assert_identical(tmp_path / "again", tmp_path / "whole")


@pytest.mark.slow
def test_two_ranks_train_the_same_rows(cpl, job, tmp_path):
    cpl("train", **job, out=tmp_path / "one")
    finish(start("train", ranks=2, **job, out=tmp_path / "two"))
    assert_equal_to_rounding(tmp_path / "two", tmp_path / "one")


def test_what_cannot_be_added_is_refused(cpl, job, translator, tmp_path):
    (tmp_path / "phrase.txt").write_text("one\ntwo words\n")
    (tmp_path / "empty.txt").write_text("\n \n")
    for changes, message in [
        ({"add_language": "bho"}, "no language tags"),
        ({"add_language": "bho", "model": translator("t5")}, "no language tags"),
        ({"add_language": "nonsense!", "model": translator("nllb")}, "unknown language"),
        ({"add_tokens": tmp_path / "phrase.txt", "model": translator("t5")}, "phrase.txt:2: "),
        ({"add_tokens": tmp_path / "empty.txt"}, "holds no token"),
        ({"add_tokens": tmp_path / "absent.txt"}, "absent.txt"),
        ({"lora_rank": 0}, "beside an adapter"),
    ]:
        assert message in cpl.fails("train", **job | changes, out=tmp_path / "out")
    assert "tokens to the vocabulary" in cpl("train", **job, dry_run=True, out=tmp_path / "out").err
    assert not (tmp_path / "out").exists()
