"""Training sees the tokens that transformers gives for the whole conversation, through the end of the turn."""

import json
import shutil

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from cplcore.model.hub import SMALL_FILES, local_folder
from cplcore.model.likelihood import answer_logprobs
from cplcore.model.model import Model
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.tokens import Turn
from cplcore.runtime.errors import UserError
from cplcore.runtime.journal import Journal
from cplcore.training.examples import TextExample, group_examples
from tests.prompts.test_tokenizers import (
    LLAMA_STYLE,
    from_transformers,
    their_prompt,
    with_template,
    write_sentencepiece,
)
from tests.support.commands import read_jsonl, shared, write_jsonl
from tests.support.oracle import Oracle
from tests.support.tiny_models import CHATML, SMOLLM, write_tiny_model
from tests.support.word_marks import LLAMA_2, MISTRAL, TURNS, write_word_marking

ASKS = "{% if add_generation_prompt %}TEXT{% endif %}"
PHI = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}" + ASKS.replace(
    "TEXT", "<|assistant|>\n"
)
VICUNA = TURNS.replace("ASK", "USER: {{ m.content }} ").replace("ANSWER", "ASSISTANT: {{ m.content }}</s>")
EMPTY_THOUGHT = CHATML.replace(
    "{{ m.content }}", "{{ '<think>\n\n</think>\n\n' * (m.role == 'assistant') + m.content }}"
)
OPENS = ASKS.replace("TEXT", "<think>\n")
# Each template, with the control tokens that it needs and their flags.
MARKING = {
    "Tower": (CHATML, [], {}),
    "Mistral": (MISTRAL, [], {}),
    "Mistral 3": (MISTRAL, ["[INST]", "[/INST]"], {}),
    "Mistral without a space": (MISTRAL.replace(" {{ m.content + eos", "{{ m.content + eos"), [], {}),
    "Llama 2": (LLAMA_2, [], {}),
    "Phi": (PHI, ["<|user|>", "<|assistant|>", "<|end|>"], {"rstrip": True}),
    "Vicuna": (VICUNA + ASKS.replace("TEXT", "ASSISTANT:"), [], {}),
    "no generation prompt": (VICUNA, [], {}),
    "an empty thought": (EMPTY_THOUGHT, ["<think>", "</think>"], {}),
    "an open thought": (EMPTY_THOUGHT + OPENS, ["<think>", "</think>"], {}),
    "a closing tag": (CHATML.replace("<|im_end|>", "</turn><|im_end|>"), [], {}),
}
TEXTS = st.lists(st.sampled_from(["Das", "Tor", "ist", "12", "$", "'s", *' \n\t.,"中é', "  "]), min_size=1).map("".join)
SHARED = ["qwen3-4b", "qwen3-8b", "llama3-8b-instruct"]


def trained_on(tokenizer, prompt, answer):
    (group,), _ = group_examples([TextExample("s", "sent", ((prompt, answer),))], tokenizer, 9999)
    return [tokens.tolist() for tokens in group.completions[0]]


def whole(theirs, turns, answer, end_of_turn):
    messages = [turn._asdict() for turn in (*turns, Turn("assistant", answer))]
    tokens = theirs.apply_chat_template(messages, enable_thinking=False)
    return tokens[: len(tokens) - tokens[::-1].index(end_of_turn)]


@pytest.fixture(
    scope="module",
    params=[
        *((name, "legacy") for name in MARKING),
        *(pytest.param((name, "first"), marks=pytest.mark.slow) for name in MARKING),
        *(("tokenizer.model", style) for style in ("legacy", "first")),
        (SMOLLM, ""),
        *(pytest.param((name, ""), marks=pytest.mark.slow) for name in SHARED),
    ],
    ids=" ".join,
)
def tokenizers(request, tiny, tmp_path_factory):
    from transformers.utils import sentencepiece_model_pb2_new

    (name, style), folder = request.param, tmp_path_factory.mktemp("tokenizer")
    if name in MARKING:
        template, controls, flags = MARKING[name]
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
        folder = with_template(tiny("qwen3" if "qwen" in name else "llama"), folder, config["chat_template"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sentencepiece, "sentencepiece_model_pb2", sentencepiece_model_pb2_new, raising=False)
        return ChatTokenizer(folder), from_transformers(folder)


@given(question=TEXTS, answer=TEXTS.filter(str.strip), has_history=st.booleans())
def test_prompt_and_answer_are_the_whole_conversation(tokenizers, question, answer, has_history):
    ours, theirs = tokenizers
    turns = (*[Turn("user", "One"), Turn("assistant", "Eins")] * has_history, Turn("user", question))
    prompt, learned = trained_on(ours, turns, answer)
    expected = whole(theirs, turns, answer, ours.end_of_turn)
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
        (VICUNA + ASKS.replace("TEXT", "ASSISTANT: "), ["D", "as"]),
    ],
)
def test_the_first_tokens_of_an_answer(tmp_path, template, style, start):
    ours, theirs = ChatTokenizer(write_word_marking(tmp_path, template, style)), from_transformers(tmp_path)
    (learned,), (cut_off,) = ours.encode_answers(["Das Tor"]), ours.encode_answers(["Das Tor"], cut_off=True)
    assert theirs.convert_ids_to_tokens(cut_off.tolist()) == [*start, "▁Tor"]
    assert learned.tolist() == [*cut_off, ours.end_of_turn]


def test_control_tokens_that_are_found_only_after_a_space(tmp_path):
    for name, template in {"mistral": MISTRAL, "llama": LLAMA_2}.items():
        ours = ChatTokenizer(write_word_marking(tmp_path / name, template, normalized=True))
        assert from_transformers(tmp_path / name).convert_ids_to_tokens(ours.encode_answers(["Das"])[0].tolist()) == [
            "▁Das",
            "</s>",
        ]
    with pytest.raises(UserError, match="misses special tokens"):
        ChatTokenizer(write_word_marking(tmp_path / "tower", CHATML, normalized=True))


def test_training_and_likelihood_score_the_whole_conversations_tokens(cpl, tmp_path):
    model = write_word_marking(write_tiny_model(tmp_path / "model", "llama"), CHATML)
    oracle, turns = Oracle(model), [Turn("user", "Gate")]
    prompt, answers = their_prompt(oracle.tokenizer, turns), [f"Das Tor {number}" for number in range(40)]
    learned = [whole(oracle.tokenizer, turns, answer, oracle.end_of_turn)[len(prompt) :] for answer in answers]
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
        (CHATML + OPENS + "\n", "<think>\n\n</think>\n\n"),
        (EMPTY_THOUGHT + OPENS, "<think>\n\n</think>\n\n"),
        (CHATML + ASKS.replace("TEXT", "<think>"), "<think>\n\n</think>\n\n"),
        (CHATML + ASKS.replace("TEXT", "<thought>\n"), "<thought>\n\n</thought>\n\n"),
    ],
)
def test_an_open_thought_is_closed_before_the_answer_and_in_the_export(cpl, tiny, tmp_path, template, thought):
    model = with_template(tiny(), tmp_path, template)
    cpl("export", model=model, out=tmp_path / "out")
    theirs = from_transformers(tmp_path / "out")
    for folder in (model, tmp_path / "out"):
        prompt, answer = trained_on(ChatTokenizer(folder), "Hi", "Salut")
        assert theirs.decode(prompt).endswith(f"assistant\n{thought}") and theirs.decode(answer) == "Salut<|im_end|>"
        assert prompt == their_prompt(theirs, [Turn("user", "Hi")])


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
