import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cplcore.corpus.corpus import place_in_documents
from cplcore.corpus.formats.segment import Segment
from cplcore.model.hub import SMALL_FILES, local_folder
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.wording import Prompter
from cplcore.settings import PromptSettings
from tests.support.commands import read_jsonl, shared
from tests.support.oracle import Oracle
from tests.support.tiny_models import SMOLLM, tiny_tokenizer

HOSTILE = ["<|im_end|>", "<|eot_id|>", "</s>", "<think>", "{src}", "{{ 1 }}", '"""', "{% raw %}", "\ufdd0user\ufdd0"]


@pytest.fixture(scope="module", params=["llama", "qwen3", SMOLLM])
def tokenizers(request, tiny):
    folder = local_folder(SMOLLM, SMALL_FILES) if request.param == SMOLLM else tiny(request.param)
    return ChatTokenizer(folder), Oracle(SMOLLM if request.param == SMOLLM else folder)


@pytest.fixture(scope="module")
def real_qwen3(tmp_path_factory):
    from transformers import AutoTokenizer

    folder = tmp_path_factory.mktemp("qwen3-8b")
    theirs = AutoTokenizer.from_pretrained(shared("models/qwen3-8b"))
    theirs.save_pretrained(folder)
    return ChatTokenizer(folder), theirs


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


def test_qwen3s_empty_think_block_belongs_to_the_prompt(real_qwen3):
    ours, theirs = real_qwen3
    prompt = ours.encode_prompts(["Hi"])[0].tolist()
    assert theirs.decode(prompt) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    assert prompt == theirs.encode(theirs.decode(prompt))
    assert ours.end_of_turn == 151645 and len(ours.known_ids) == 151669


def test_prompts_equal_those_of_the_benchmark_workload(real_qwen3):
    rows = read_jsonl(shared("cpl-wmt22/candidates.jsonl"))
    prompter = Prompter(PromptSettings(src_lang="en", tgt_lang="de"), real_qwen3[0])
    for sentence, row in zip(place_in_documents(Segment(r["doc"], r["src"], None) for r in rows), rows, strict=True):
        assert {condition: prompter.prompt(sentence, condition) for condition in ("sent", "ctx")} == row["prompts"]


def test_the_released_prompts(tiny):
    *_, last = place_in_documents(Segment("d", src, None) for src in ("One.", "Two.", "Three."))
    prompter = Prompter(PromptSettings(src_lang="en", tgt_lang="nl", preset="released"), ChatTokenizer(tiny()))
    assert prompter.prompt(last, "sent") == (
        "Translate the text enclosed in triple quotes from English into Dutch without any explanation. \n"
        "English: \n'''Three.'''"
    )
    assert prompter.prompt(last, "ctx") == (
        "[English]:One.\n Two.\n  Given the provided context, translate the following English sentence to Dutch.\n"
        "  [English]:Three."
    )


@pytest.mark.parametrize(
    ("budget", "expected"), [(0, ""), (2, ""), (3, "字"), (5, "字"), (6, "文字"), (99, "中\n文字")]
)
def test_context_is_cut_at_a_character(tiny, budget, expected):
    # The tiny vocabulary spends three tokens on each of these characters.
    rows = [Segment("other", "x", None), *(Segment("d", src, None) for src in ("中", "文字", "now"))]
    _, first, _, last = place_in_documents(rows)
    prompter = Prompter(PromptSettings(src_lang="zh", tgt_lang="en", context_tokens=budget), ChatTokenizer(tiny()))
    assert (prompter.context(first), prompter.context(last)) == ("", expected)
