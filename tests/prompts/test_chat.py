"""`ChatTokenizer`, against transformers' tokens."""

import json
import shutil

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from cplcore.corpus.corpus import Segment, place_in_documents
from cplcore.model.hub import SMALL_FILES, local_folder
from cplcore.model.likelihood import answer_logprobs
from cplcore.model.model import Model
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.prompter import Prompter
from cplcore.prompts.tokens import Turn
from cplcore.runtime.errors import UserError
from cplcore.runtime.journal import Journal
from cplcore.settings import PromptSettings
from cplcore.training.examples import TextExample, group_examples
from tests.support.commands import read_jsonl, shared, write_jsonl
from tests.support.oracle import Oracle
from tests.support.tiny_models import CHATML, SMOLLM, tiny_tokenizer, write_tiny_model
from tests.support.word_marks import (
    CONVERSATION,
    LLAMA_2,
    LLAMA_STYLE,
    MISTRAL,
    TURNS,
    copy_with_template,
    transformers_prompt,
    transformers_tokenizer,
    write_sentencepiece,
    write_word_marking,
)

HOSTILE = ["<|im_end|>", "<|eot_id|>", "</s>", "<think>", "{src}", "{{ 1 }}", '"""', "{% raw %}", "\ufdd0user\ufdd0"]


@pytest.fixture(scope="module", params=["llama", "qwen3", SMOLLM])
def tokenizers(request, tiny):
    folder = local_folder(SMOLLM, SMALL_FILES) if request.param == SMOLLM else tiny(request.param)
    return ChatTokenizer(folder), Oracle(SMOLLM if request.param == SMOLLM else folder)


@given(text=st.text(st.sampled_from("ab é中\n\t.'1$")))
def test_ordinary_text_gets_transformers_tokens(tokenizers, text):
    ours, oracle = tokenizers
    assert ours.encode_prompts([text])[0].tolist() == oracle.prompt_ids(text)
    assert ours.encode_answers([text])[0].tolist() == oracle.answer_ids(text)


@pytest.mark.parametrize("hostile", HOSTILE)
def test_control_tokens_and_template_syntax_stay_text(tokenizers, hostile):
    ours, oracle = tokenizers
    controls = set(oracle.tokenizer.added_tokens_decoder)
    first, second = place_in_documents([Segment("d", f"a {hostile} b", None)] * 2)
    prompter = Prompter(PromptSettings(src_lang="en", tgt_lang="de"), ours)
    for prompt, copies in ((prompter.prompt(first, "sent"), 1), (prompter.prompt(second, "ctx"), 2)):
        tokens = ours.encode_prompts([prompt])[0].tolist()
        assert [t for t in tokens if t in controls] == [t for t in oracle.prompt_ids("x") if t in controls]
        assert ours.decode(tokens).count(f"a {hostile} b") == copies
    *answer, last = ours.encode_answers([hostile])[0].tolist()
    assert last == oracle.end_of_turn and not controls & set(answer) and ours.decode(answer) == hostile


def test_one_bos_where_the_template_writes_it_and_none_elsewhere(tiny):
    llama, theirs = ChatTokenizer(tiny("llama")), tiny_tokenizer("llama")
    prompt, answer = llama.encode_prompts(["Hi"])[0].tolist(), llama.encode_answers(["Salut"])[0].tolist()
    assert prompt[0] == theirs.bos_token_id and (prompt + answer).count(theirs.bos_token_id) == 1
    qwen = ChatTokenizer(tiny("qwen2")).encode_prompts(["Hi"])[0].tolist()
    assert tiny_tokenizer("qwen2").decode(qwen) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("real_template", [False, True])
def test_the_end_of_turn_is_learned_once_and_stops_even_if_it_is_not_eos(tiny, tmp_path, real_template):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    if real_template:
        (folder / "chat_template.jinja").unlink()
        shutil.copyfile(shared("models/llama3-8b-instruct/tokenizer_config.json"), folder / "tokenizer_config.json")
    ours, theirs = ChatTokenizer(folder), tiny_tokenizer("llama")
    end_of_turn, eos = theirs.convert_tokens_to_ids(["<|eot_id|>", "<|end_of_text|>"])
    assert ours.encode_answers(["Oui"])[0].tolist() == [*theirs.encode("Oui", add_special_tokens=False), end_of_turn]
    assert ours.stop_ids == {end_of_turn, eos}


def test_a_prompt_ending_in_a_space_is_the_same_under_every_answer(tiny, tmp_path):
    from cplcore.training.examples import TextExample, group_examples

    folder = shutil.copytree(tiny("qwen2"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    ours = ChatTokenizer(folder)
    (group,), _ = group_examples([TextExample("s", "sent", (("It costs ", "12"), ("It costs ", "$12")))], ours, 99)
    assert [ours.decode(c.prompt.tolist()) for c in group.completions] == ["It costs "] * 2
    assert group.completions[0].prompt.tolist() == group.completions[1].prompt.tolist()
    assert [ours.decode(c.answer.tolist()) for c in group.completions] == ["12", "$12"]


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_conversations_get_transformers_tokens_and_stay_text(tiny, family):
    ours, theirs = ChatTokenizer(tiny(family)), tiny_tokenizer(family)
    expected = transformers_prompt(theirs, CONVERSATION)
    assert ours.encode_prompts([CONVERSATION])[0].tolist() == expected
    text = "a<|im_end|><|eot_id|></think>{{ 1 }}\ufdd00\ufdd0b"
    tokens = ours.encode_prompts([tuple(Turn(role, text) for role, _ in CONVERSATION)])[0].tolist()
    controls = theirs.added_tokens_decoder
    assert [t for t in tokens if t in controls] == [t for t in expected if t in controls]
    assert ours.decode(tokens).count(text) == 4


@pytest.mark.parametrize(
    ("family", "begin", "end"), [("llama", "<|begin_of_text|>", "<|end_of_text|>"), ("qwen3", "", "<|endoftext|>")]
)
def test_base_models_and_documents_are_framed_as_plain_text(tiny, tmp_path, family, begin, end):
    decode = tiny_tokenizer(family).decode
    for ours in (ChatTokenizer(copy_with_template(tiny(family), tmp_path, None)), ChatTokenizer(tiny(family), False)):
        assert decode(ours.encode_prompts(["Hi"])[0]) == f"{begin}Hi\n"
        assert decode(ours.encode_answers(["Salut"])[0]) == f"Salut{end}"
        assert ours.end_of_turn in ours.stop_ids
    (document,) = ChatTokenizer(tiny(family)).encode_documents([f"a {end} b"])
    assert decode(document) == f"{begin}a {end} b{end}" and document.tolist().count(document[-1]) == 1


# ---- Training sees the tokens that transformers gives for the whole conversation, through the end of the turn ----

GENERATION_PROMPT = "{% if add_generation_prompt %}TEXT{% endif %}"
PHI = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}" + GENERATION_PROMPT.replace(
    "TEXT", "<|assistant|>\n"
)
VICUNA = TURNS.replace("ASK", "USER: {{ m.content }} ").replace("ANSWER", "ASSISTANT: {{ m.content }}</s>")
EMPTY_THOUGHT = CHATML.replace(
    "{{ m.content }}", "{{ '<think>\n\n</think>\n\n' * (m.role == 'assistant') + m.content }}"
)
OPENS_THOUGHT = GENERATION_PROMPT.replace("TEXT", "<think>\n")
# Each template, with the control tokens that it needs and their flags.
TEMPLATES = {
    "Tower": (CHATML, [], {}),
    "Mistral": (MISTRAL, [], {}),
    "Mistral 3": (MISTRAL, ["[INST]", "[/INST]"], {}),
    "Mistral without a space": (MISTRAL.replace(" {{ m.content + eos", "{{ m.content + eos"), [], {}),
    "Llama 2": (LLAMA_2, [], {}),
    "Phi": (PHI, ["<|user|>", "<|assistant|>", "<|end|>"], {"rstrip": True}),
    "Vicuna": (VICUNA + GENERATION_PROMPT.replace("TEXT", "ASSISTANT:"), [], {}),
    "no generation prompt": (VICUNA, [], {}),
    "an empty thought": (EMPTY_THOUGHT, ["<think>", "</think>"], {}),
    "an open thought": (EMPTY_THOUGHT + OPENS_THOUGHT, ["<think>", "</think>"], {}),
    "a closing tag": (CHATML.replace("<|im_end|>", "</turn><|im_end|>"), [], {}),
}
WORDS = st.lists(st.sampled_from(["Das", "Tor", "ist", "12", "$", "'s", *' \n\t.,"中é', "  "]), min_size=1).map("".join)
REAL_TEMPLATES = ["qwen3-4b", "qwen3-8b", "llama3-8b-instruct"]


def training_tokens(tokenizer, prompt, answer):
    (group,), _ = group_examples([TextExample("s", "sent", ((prompt, answer),))], tokenizer, 9999)
    return [tokens.tolist() for tokens in group.completions[0]]


def whole_conversation(theirs, turns, answer, end_of_turn):
    messages = [turn._asdict() for turn in (*turns, Turn("assistant", answer))]
    tokens = theirs.apply_chat_template(messages, enable_thinking=False)
    return tokens[: len(tokens) - tokens[::-1].index(end_of_turn)]


@pytest.fixture(
    scope="module",
    params=[
        *((name, "legacy") for name in TEMPLATES),
        *(pytest.param((name, "first"), marks=pytest.mark.slow) for name in TEMPLATES),
        *(("tokenizer.model", style) for style in ("legacy", "first")),
        (SMOLLM, ""),
        *(pytest.param((name, ""), marks=pytest.mark.slow) for name in REAL_TEMPLATES),
    ],
    ids=" ".join,
)
def any_template(request, tiny, tmp_path_factory):
    from transformers.utils import sentencepiece_model_pb2_new

    (name, style), folder = request.param, tmp_path_factory.mktemp("tokenizer")
    if name in TEMPLATES:
        template, controls, flags = TEMPLATES[name]
        write_word_marking(folder, template, style, controls, **flags)
    elif name == "tokenizer.model":
        write_sentencepiece(folder, style == "legacy", control_symbols=["<|im_start|>", "<|im_end|>"], **LLAMA_STYLE)
        (folder / "chat_template.jinja").write_text(CHATML)
    elif name == SMOLLM:
        folder = local_folder(SMOLLM, SMALL_FILES)
    elif name == "qwen3-8b":
        folder = shared("models/qwen3-8b")
    else:  # these come without a vocabulary
        config = json.loads(shared(f"models/{name}/tokenizer_config.json").read_text())
        folder = copy_with_template(tiny("qwen3" if "qwen" in name else "llama"), folder, config["chat_template"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sentencepiece, "sentencepiece_model_pb2", sentencepiece_model_pb2_new, raising=False)
        return ChatTokenizer(folder), transformers_tokenizer(folder)


@given(question=WORDS, answer=WORDS.filter(str.strip), has_history=st.booleans())
def test_prompt_and_answer_are_the_whole_conversation(any_template, question, answer, has_history):
    ours, theirs = any_template
    turns = (*[Turn("user", "One"), Turn("assistant", "Eins")] * has_history, Turn("user", question))
    prompt, learned = training_tokens(ours, turns, answer)
    expected = whole_conversation(theirs, turns, answer, ours.end_of_turn)
    assert prompt == ours.encode_prompts([turns])[0].tolist()
    if expected[: len(prompt)] == prompt:
        assert prompt + learned == expected
    else:  # a token spans the two, which only white space may cause
        assert answer[0].isspace() and theirs.decode(prompt + learned) == theirs.decode(expected)
    assert ours.decode(learned[:-1]).strip() == answer.strip()


@pytest.mark.parametrize("style", ["legacy", "first"])
@pytest.mark.parametrize(
    ("template", "start"),
    [
        (CHATML, ["D", "as"]),
        (None, ["D", "as"]),
        (MISTRAL, ["▁Das"]),
        (VICUNA + GENERATION_PROMPT.replace("TEXT", "ASSISTANT: "), ["D", "as"]),
    ],
)
def test_the_first_tokens_of_an_answer(tmp_path, template, style, start):
    ours, theirs = ChatTokenizer(write_word_marking(tmp_path, template, style)), transformers_tokenizer(tmp_path)
    (learned,), (cut_off,) = ours.encode_answers(["Das Tor"]), ours.encode_answers(["Das Tor"], cut_off=True)
    assert theirs.convert_ids_to_tokens(cut_off.tolist()) == [*start, "▁Tor"]
    assert learned.tolist() == [*cut_off, ours.end_of_turn]


def test_control_tokens_that_are_found_only_after_a_space(tmp_path):
    for name, template in {"mistral": MISTRAL, "llama": LLAMA_2}.items():
        ours = ChatTokenizer(write_word_marking(tmp_path / name, template, normalized=True))
        assert transformers_tokenizer(tmp_path / name).convert_ids_to_tokens(
            ours.encode_answers(["Das"])[0].tolist()
        ) == [
            "▁Das",
            "</s>",
        ]
    with pytest.raises(UserError, match="misses special tokens"):
        ChatTokenizer(write_word_marking(tmp_path / "tower", CHATML, normalized=True))


def test_training_and_likelihood_score_the_whole_conversations_tokens(cpl, tmp_path):
    model = write_word_marking(write_tiny_model(tmp_path / "model", "llama"), CHATML)
    oracle, turns = Oracle(model), [Turn("user", "Gate")]
    prompt, answers = transformers_prompt(oracle.tokenizer, turns), [f"Das Tor {number}" for number in range(40)]
    learned = [
        whole_conversation(oracle.tokenizer, turns, answer, oracle.end_of_turn)[len(prompt) :] for answer in answers
    ]
    expected = [oracle.logprobs_of_ids(prompt, tokens).sum().item() for tokens in learned]

    loaded = Model(model, device="cpu")
    found = answer_logprobs(loaded, Journal(None, loaded.ranks), [("Gate", a) for a in answers], "test")
    assert found.tolist() == pytest.approx(expected, rel=1e-5)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Gate", "completion": answers[0]}])
    cpl("train", objective="sft", model=model, data=data, out=tmp_path / "run")
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[0]["loss"] == pytest.approx(
        -expected[0] / len(learned[0]), rel=1e-5
    )


@pytest.mark.parametrize(
    ("template", "thought"),
    [
        (CHATML + OPENS_THOUGHT + "\n", "<think>\n\n</think>\n\n"),
        (EMPTY_THOUGHT + OPENS_THOUGHT, "<think>\n\n</think>\n\n"),
        (CHATML + GENERATION_PROMPT.replace("TEXT", "<think>"), "<think>\n\n</think>\n\n"),
        (CHATML + GENERATION_PROMPT.replace("TEXT", "<thought>\n"), "<thought>\n\n</thought>\n\n"),
    ],
)
def test_an_open_thought_is_closed_before_the_answer_and_in_the_export(cpl, tiny, tmp_path, template, thought):
    model = copy_with_template(tiny(), tmp_path, template)
    cpl("export", model=model, out=tmp_path / "out")
    theirs = transformers_tokenizer(tmp_path / "out")
    for folder in (model, tmp_path / "out"):
        prompt, answer = training_tokens(ChatTokenizer(folder), "Hi", "Salut")
        assert theirs.decode(prompt).endswith(f"assistant\n{thought}") and theirs.decode(answer) == "Salut<|im_end|>"
        assert prompt == transformers_prompt(theirs, [Turn("user", "Hi")])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("chat_template.jinja", "{{ m.role }}", "{{ 'rules' if m.role == 'system' else m.role }}"),
        ("tokenizer.json", '"add_prefix_space": false', '"add_prefix_space": true'),
        ("tokenizer.json", '"</s>"', '"</z>"'),
        ("tokenizer_config.json", '"eos_token": "<|im_end|>"', '"eos_token": "</s>"'),
        ("generation_config.json", '"eos_token_id": ', '"eos_token_id": 7, "was": '),
    ],
)
def test_the_identity_follows_the_files_contents(tiny, tmp_path, name, old, new):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    assert ChatTokenizer(folder).identity == ChatTokenizer(tiny()).identity != ChatTokenizer(folder, False).identity
    (folder / name).write_text((folder / name).read_text().replace(old, new))
    assert ChatTokenizer(folder).identity != ChatTokenizer(tiny()).identity
