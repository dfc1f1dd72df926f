"""Each kind of tokenizer file, against sentencepiece and transformers."""

import shutil

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from cplcore.model.hub import SMALL_FILES, local_folder
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.tokens import Turn
from cplcore.runtime.errors import UserError
from tests.support.commands import shared
from tests.support.tiny_models import SMOLLM, write_tiny_model
from tests.support.word_marks import (
    CONVERSATION,
    DEMO_TEXTS,
    LLAMA_STYLE,
    transformers_prompt,
    transformers_tokenizer,
    write_sentencepiece,
)

TEXTS = st.lists(st.sampled_from([*" ".join(DEMO_TEXTS[:8]).split(), *" \n\t中ﬁ12'<>", "  ", "e\u0301", "</s>"])).map(
    "".join
)


@pytest.fixture(scope="module", params=[LLAMA_STYLE, {"model_type": "bpe"}, {}], ids=["llama", "nfkc", "unigram"])
def pieces(request, tmp_path_factory):
    folder = write_sentencepiece(tmp_path_factory.mktemp("pieces"), **request.param)
    return ChatTokenizer(folder), sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))


@given(text=TEXTS)
def test_a_sentencepiece_model_gives_sentencepieces_tokens(pieces, text):
    ours, theirs = pieces
    assert ours.encode_documents([text])[0].tolist() == theirs.encode(text, add_bos=True, add_eos=True)
    assert ours.decode(theirs.encode(text)).strip() == theirs.decode(theirs.encode(text)).strip()


@pytest.mark.parametrize("legacy", [True, False])
def test_a_sentencepiece_model_gives_transformers_prompts(tmp_path, monkeypatch, legacy):
    from transformers.utils import sentencepiece_model_pb2_new

    # sentencepiece's copy of the schema does not import beside COMET's protobuf; transformers has its own.
    monkeypatch.setattr(sentencepiece, "sentencepiece_model_pb2", sentencepiece_model_pb2_new, raising=False)
    folder = write_sentencepiece(tmp_path, legacy, control_symbols=["[INST]", "[/INST]"], **LLAMA_STYLE)
    ours, theirs = ChatTokenizer(folder), transformers_tokenizer(folder)
    assert ours.encode_prompts([CONVERSATION])[0].tolist() == transformers_prompt(theirs, CONVERSATION)
    assert ours.end_of_turn == theirs.eos_token_id


def test_a_sentencepiece_model_is_exported_with_a_tokenizer_json(cpl, tmp_path):
    model = write_tiny_model(tmp_path / "model", "mistral", spare_rows=100)
    for name in ("tokenizer.json", "special_tokens_map.json", "chat_template.jinja"):
        (model / name).unlink()
    cpl("export", model=write_sentencepiece(model, **LLAMA_STYLE), out=tmp_path / "out")
    ours = ChatTokenizer(model).encode_prompts([CONVERSATION])[0].tolist()
    assert transformers_prompt(transformers_tokenizer(tmp_path / "out"), CONVERSATION) == ours


@pytest.fixture(scope="module", params=[pytest.param("qwen3-8b", marks=pytest.mark.slow), SMOLLM])
def merges(request, tmp_path_factory):
    if request.param == SMOLLM:
        folder = tmp_path_factory.mktemp("merges")
        for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
            shutil.copyfile(local_folder(SMOLLM, SMALL_FILES) / name, folder / name)
    else:
        folder = shared("models/qwen3-8b")
    ours, theirs = ChatTokenizer(folder), transformers_tokenizer(folder)
    assert len(ours.known_ids) == len(theirs)
    return ours, theirs


@given(text=TEXTS)
def test_vocab_and_merges_give_transformers_tokens(merges, text):
    ours, theirs = merges
    turns = (*CONVERSATION[:-1], Turn("user", text))
    assert ours.encode_prompts([turns])[0].tolist() == transformers_prompt(theirs, turns)
    assert ours.decode(theirs.encode(text)) == theirs.decode(theirs.encode(text), clean_up_tokenization_spaces=False)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model", "merges.txt"])
def test_a_damaged_tokenizer_is_named(tmp_path, name):
    (tmp_path / name).write_text("not a tokenizer")
    with pytest.raises(UserError, match=f"{name}: not a usable tokenizer"):
        ChatTokenizer(tmp_path)
