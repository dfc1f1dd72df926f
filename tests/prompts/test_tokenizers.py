"""Each kind of tokenizer file, conversations, base models and the template's sandbox."""

import json
import shutil

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from cplcore.model.hub import SMALL_FILES, local_folder
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.tokens import Turn
from cplcore.runtime.errors import UserError
from tests.support.commands import read_jsonl, shared
from tests.support.tiny_models import DEMO, SMOLLM, tiny_tokenizer, write_tiny_model

SENTENCES = [row[side] for path in DEMO.values() for row in read_jsonl(path) for side in ("src", "ref")]
TEXTS = st.lists(st.sampled_from([*" ".join(SENTENCES[:8]).split(), *" \n\t中ﬁ12'<>", "  ", "e\u0301", "</s>"])).map(
    "".join
)
# In the manner of Mistral: the system's text joins the last user turn, and the roles must alternate.
INSTRUCT = (
    "{% set system = messages[0].content if messages[0].role == 'system' else none %}{{ bos_token }}"
    "{% for m in messages[(1 if system else 0):] %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% if m.role == 'user' %}[INST] {{ system + '\n\n' if system and loop.last else '' }}{{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim + eos_token }}{% endif %}{% endfor %}"
)
CONVERSATION = (Turn("system", " Be brief. "), Turn("user", "One\n"), Turn("assistant", " Un "), Turn("user", " Two"))
DOUBLING = "{% set n = namespace(s='xx') %}{% for _ in range(31) %}{% set n.s = STEP %}{% endfor %}"
DOUBLINGS = ["n.s + n.s", "n.s ~ n.s", "[n.s, n.s] | join"]
LLAMA_STYLE = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}


def from_transformers(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def their_prompt(tokenizer, turns):
    messages = [turn._asdict() for turn in turns]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)


def with_template(source, tmp_path, template):
    folder = shutil.copytree(source, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def write_sentencepiece(folder, legacy=True, **training):
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(SENTENCES),
            model_writer=file,
            vocab_size=500,
            hard_vocab_limit=False,
            byte_fallback=True,
            num_threads=1,
            minloglevel=2,
            **training,
        )
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "tokenizer_class": "LlamaTokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | {"legacy": legacy, "chat_template": INSTRUCT}))
    return folder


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
    ours, theirs = ChatTokenizer(folder), from_transformers(folder)
    assert ours.encode_prompts([CONVERSATION])[0].tolist() == their_prompt(theirs, CONVERSATION)
    assert ours.end_of_turn == theirs.eos_token_id


def test_a_sentencepiece_model_is_exported_with_a_tokenizer_json(cpl, tmp_path):
    model = write_tiny_model(tmp_path / "model", "mistral", spare_rows=100)
    for name in ("tokenizer.json", "special_tokens_map.json", "chat_template.jinja"):
        (model / name).unlink()
    cpl("export", model=write_sentencepiece(model, **LLAMA_STYLE), out=tmp_path / "out")
    ours = ChatTokenizer(model).encode_prompts([CONVERSATION])[0].tolist()
    assert their_prompt(from_transformers(tmp_path / "out"), CONVERSATION) == ours


@pytest.fixture(scope="module", params=[pytest.param("qwen3-8b", marks=pytest.mark.slow), SMOLLM])
def merges(request, tmp_path_factory):
    if request.param == SMOLLM:
        folder = tmp_path_factory.mktemp("merges")
        for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
            shutil.copyfile(local_folder(SMOLLM, SMALL_FILES) / name, folder / name)
    else:
        folder = shared("models/qwen3-8b")
    ours, theirs = ChatTokenizer(folder), from_transformers(folder)
    assert len(ours.known_ids) == len(theirs)
    return ours, theirs


@given(text=TEXTS)
def test_vocab_and_merges_give_transformers_tokens(merges, text):
    ours, theirs = merges
    turns = (*CONVERSATION[:-1], Turn("user", text))
    assert ours.encode_prompts([turns])[0].tolist() == their_prompt(theirs, turns)
    assert ours.decode(theirs.encode(text)) == theirs.decode(theirs.encode(text), clean_up_tokenization_spaces=False)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_conversations_get_transformers_tokens_and_stay_text(tiny, family):
    ours, theirs = ChatTokenizer(tiny(family)), tiny_tokenizer(family)
    usual = their_prompt(theirs, CONVERSATION)
    assert ours.encode_prompts([CONVERSATION])[0].tolist() == usual
    text = "a<|im_end|><|eot_id|></think>{{ 1 }}\ufdd00\ufdd0b"
    tokens = ours.encode_prompts([tuple(Turn(role, text) for role, _ in CONVERSATION)])[0].tolist()
    controls = theirs.added_tokens_decoder
    assert [t for t in tokens if t in controls] == [t for t in usual if t in controls]
    assert ours.decode(tokens).count(text) == 4


@pytest.mark.parametrize(
    ("family", "begin", "end"), [("llama", "<|begin_of_text|>", "<|end_of_text|>"), ("qwen3", "", "<|endoftext|>")]
)
def test_base_models_and_documents_are_framed_as_plain_text(tiny, tmp_path, family, begin, end):
    decode = tiny_tokenizer(family).decode
    for ours in (ChatTokenizer(with_template(tiny(family), tmp_path, None)), ChatTokenizer(tiny(family), False)):
        assert decode(ours.encode_prompts(["Hi"])[0]) == f"{begin}Hi\n"
        assert decode(ours.encode_answers(["Salut"])[0]) == f"Salut{end}"
        assert ours.end_of_turn in ours.stop_ids
    (document,) = ChatTokenizer(tiny(family)).encode_documents([f"a {end} b"])
    assert decode(document) == f"{begin}a {end} b{end}" and document.tolist().count(document[-1]) == 1


def test_a_template_may_mark_the_answer(tiny, tmp_path):
    marked = "{% for m in messages %}{% generation %}{{ m.content }}</s>{%- endgeneration %}{% endfor %}"
    assert ChatTokenizer(with_template(tiny(), tmp_path, marked)).end_of_turn == tiny_tokenizer("qwen3").vocab["</s>"]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ 'x' * 10000000000 }}", "larger than"),
        ("{{ 9 ** (9 ** 9) }}", "larger than"),
        ("{% for _ in range(10000000) %}{% endfor %}", "Range too big"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}", "does not end within"),
        *((DOUBLING.replace("STEP", step), "limit of 256 MiB") for step in DOUBLINGS),
        ("{{ 'x' | center(2000000000) }}", "limit of 256 MiB"),
        ("{{ messages[0].content | center(2000000) }}", "1,000,000 characters"),
        ("{% if %}", "failed"),
        ("no turn", "exactly once"),
    ],
)
def test_a_template_runs_sandboxed(tiny, tmp_path, template, cause):
    with pytest.raises(UserError, match=cause):
        ChatTokenizer(with_template(tiny(), tmp_path, template))


def test_a_template_that_drops_the_system_turn_is_refused(tiny, tmp_path):
    ours = ChatTokenizer(
        with_template(tiny(), tmp_path, "{{ (messages | rejectattr('role', 'eq', 'system') | first).content }}")
    )
    with pytest.raises(UserError, match="system, user exactly once"):
        ours.encode_prompts([CONVERSATION[:2]])


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model", "merges.txt"])
def test_a_damaged_tokenizer_is_named(tmp_path, name):
    (tmp_path / name).write_text("not a tokenizer")
    with pytest.raises(UserError, match=f"{name}: not a usable tokenizer"):
        ChatTokenizer(tmp_path)
