"""Chat templates that are faulty or hostile, and one that words the request itself."""

import shutil

import pytest

from cplcore import Model
from cplcore.corpus.corpus import Segment, place_in_documents
from cplcore.prompts.chat import ChatTokenizer
from cplcore.runtime.errors import UserError
from tests.support.commands import read_jsonl
from tests.support.oracle import Oracle
from tests.support.tiny_models import DEMO, make_terse, tiny_tokenizer
from tests.support.word_marks import CONVERSATION, copy_with_template

DOUBLING = "{% set n = namespace(s='xx') %}{% for _ in range(31) %}{% set n.s = STEP %}{% endfor %}"


DOUBLINGS = ["n.s + n.s", "n.s ~ n.s", "[n.s, n.s] | join"]


def test_a_template_may_mark_the_answer(tiny, tmp_path):
    marked = "{% for m in messages %}{% generation %}{{ m.content }}</s>{%- endgeneration %}{% endfor %}"
    assert (
        ChatTokenizer(copy_with_template(tiny(), tmp_path, marked)).end_of_turn == tiny_tokenizer("qwen3").vocab["</s>"]
    )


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
        ChatTokenizer(copy_with_template(tiny(), tmp_path, template))


def test_a_template_that_drops_the_system_turn_is_refused(tiny, tmp_path):
    ours = ChatTokenizer(
        copy_with_template(tiny(), tmp_path, "{{ (messages | rejectattr('role', 'eq', 'system') | first).content }}")
    )
    with pytest.raises(UserError, match="system, user exactly once"):
        ours.encode_prompts([CONVERSATION[:2]])


# ---- A template that takes a text and two language codes, as TranslateGemma's does ----

TAKES_LANGUAGES = """{%- set names = {"en": "English", "fr": "French", "pt-BR": "Brazilian",
  "zh": "Chinese", "sr": "Serbian", "zh-Hant": "Chinese"} -%}
{{ bos_token }}
{%- for m in messages -%}
  {%- if m.role == 'assistant' -%}{{ '<start_of_turn>model\\n' + m.content | trim }}
  {%- elif m.role != 'user' or m.content is string -%}{{ raise_exception('one item, please') }}
  {%- else -%}
    {%- set item = m.content[0] -%}
    {{ '<start_of_turn>user\\nPut this ' + names[item["source_lang_code"]] + ' into ' + names[item["target_lang_code"]]
      + ' (' + item["target_lang_code"] + '):\\n\\n\\n' + item["text"] | trim }}
  {%- endif -%}
  {{ '<end_of_turn>\\n' }}
{%- endfor -%}
{{ '<start_of_turn>model\\n' if add_generation_prompt else '' }}
"""
FIRST, SECOND = place_in_documents(Segment("a", text, None) for text in ("It rains.", " The bank\n\nis {{ 1 }}. "))


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("gemma3_text"), tmp_path_factory.mktemp("structured") / "model")
    (folder / "chat_template.jinja").write_text(TAKES_LANGUAGES)
    return make_terse(folder)


def structured(text, target):
    item = {"type": "text", "source_lang_code": "en", "target_lang_code": target, "text": text}
    return [{"role": "user", "content": [item]}]


def prompt_tokens(model, sentence):
    return model.tokenizer.encode_prompts([model.prompter.prompt(sentence, "sent")])[0].tolist()


@pytest.mark.parametrize(
    ("spelling", "code"), [("French", "fr"), ("fr-CA", "fr"), ("pt_BR", "pt-BR"), ("zh-TW", "zh-Hant")]
)
def test_a_prompt_and_its_answer_have_the_tokens_that_the_template_gives(folder, spelling, code):
    model, theirs = Model(folder, src_lang="eng_Latn", tgt_lang=spelling), Oracle(folder).tokenizer
    turns = [*structured(SECOND.src, code), {"role": "assistant", "content": "Oui."}]
    ours = prompt_tokens(model, SECOND) + model.tokenizer.encode_answers(["Oui."])[0].tolist()
    assert ours == theirs.apply_chat_template(turns, return_dict=False)[:-1]
    assert ours[-1] == model.tokenizer.end_of_turn == theirs.convert_tokens_to_ids("<end_of_turn>")


@pytest.mark.parametrize("language", ["de", "sr-Latn"])
def test_a_language_or_script_that_the_template_lacks_is_named(folder, language):
    with pytest.raises(UserError, match=f"no wording for en to {language}"):
        prompt_tokens(Model(folder, src_lang="en", tgt_lang=language), FIRST)


def test_context_goes_first_and_other_wordings_and_turns_are_framed_as_gemmas(folder):
    prompter = Model(folder, src_lang="en", tgt_lang="fr").prompter
    assert prompter.prompt(SECOND, "ctx") == "[English]:It rains.\n" + prompter.prompt(SECOND, "sent")
    model, decode = Model(folder, src_lang="en", tgt_lang="de", prompts="alpaca"), Oracle(folder).tokenizer.decode
    assert decode(prompt_tokens(model, FIRST)).startswith("<bos><start_of_turn>user\nInstruction: Translate")
    (tokens,) = model.tokenizer.encode_prompts([(("system", "Be brief."), ("user", "Hi"))])
    assert decode(tokens) == "<bos><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\n"


def test_every_command_works_and_the_export_takes_both_kinds_of_turn(folder, cpl, tmp_path):
    job = {"model": folder, "data": DEMO["test"]}
    cpl("train", **job, objective="sft", src_lang="en", tgt_lang="fr", max_steps=1, out=tmp_path / "sft")
    job |= {"adapter": tmp_path / "sft/adapter", "max_new_tokens": 12}
    cpl("sample", **job, metric="chrf", min_words=0, min_score=-1, max_margin=1, out=tmp_path / "sample")
    pairs = read_jsonl(tmp_path / "sample/pairs.jsonl")
    assert pairs and all("Put this English into French (fr)" in pair["chosen_prompt"] for pair in pairs)
    cpl("train", model=folder, data=tmp_path / "sample/pairs.jsonl", objective="cpl", max_steps=1, out=tmp_path / "cpl")
    cpl("eval", **job, metrics="chrf", out=tmp_path / "eval")
    cpl("export", model=folder, adapter=job["adapter"], out=tmp_path / "out")

    exported, theirs = Model(tmp_path / "out"), Oracle(tmp_path / "out").tokenizer
    assert exported.tokenizer.template == Model(folder).tokenizer.template
    for turns in (structured(FIRST.src, "fr"), [{"role": "user", "content": exported.prompter.prompt(FIRST, "sent")}]):
        assert theirs.apply_chat_template(turns, add_generation_prompt=True) == prompt_tokens(exported, FIRST)
    assert "Put this English into French (fr):\n\n\n{source}" in (tmp_path / "out/README.md").read_text()
