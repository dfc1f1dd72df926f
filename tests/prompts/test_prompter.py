"""The built-in prompts, and the context window with and without --context-stride."""

import gc
import json
import weakref
from functools import cache
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import cplcore
from cplcore.corpus.corpus import Segment, place_in_documents
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.prompter import Prompter
from cplcore.settings import PromptSettings
from tests.support.commands import read_jsonl, shared, write_jsonl
from tests.support.oracle import example_pairs
from tests.support.tiny_models import DEMO


@pytest.fixture(scope="module")
def real_qwen3(tmp_path_factory):
    from transformers import AutoTokenizer

    folder = tmp_path_factory.mktemp("qwen3-8b")
    theirs = AutoTokenizer.from_pretrained(shared("models/qwen3-8b"))
    theirs.save_pretrained(folder)
    return ChatTokenizer(folder), theirs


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


LANGUAGES = {"src_lang": "en", "tgt_lang": "fr"}
WORDS = ["The", "lamp", "is", "on", "bakery", "12", ".", "中文", "é"]
SOURCES = st.lists(st.lists(st.sampled_from(WORDS), max_size=6).map(" ".join), min_size=1, max_size=12)
chat_tokenizer, plain_tokenizer = (
    cache(ChatTokenizer),
    cache(lambda folder: Tokenizer.from_file(str(folder / "tokenizer.json"))),
)


def document(sources, name="d"):
    return place_in_documents(Segment(name, source, None) for source in sources)


def make_prompter(folder, **settings):
    return Prompter(PromptSettings(**LANGUAGES, **settings), chat_tokenizer(folder))


@given(SOURCES, st.integers(0, 12), st.integers(1, 12), st.sampled_from([("paper", "\n"), ("released", "\n ")]))
def test_whole_strides_are_dropped_from_the_preceding_text_alone(tiny, sources, budget, stride, wording):
    strided = make_prompter(tiny(), context_tokens=budget, context_stride=stride, prompts=wording[0])
    for sentence in reversed(document(sources)):
        ids = plain_tokenizer(tiny()).encode(wording[1].join(filter(None, sources[: sentence.index]))).ids
        while len(ids) >= budget + stride:
            ids = ids[stride:]
        # The bytes of a character that was cut are decoded as the replacement character.
        assert strided.context(sentence) == plain_tokenizer(tiny()).decode(ids).lstrip("\ufffd")


def test_source_before_still_limits_the_context_and_sentences_without_a_document_have_none(tiny):
    strided = make_prompter(tiny(), context_stride=8, source_before=2)
    assert [strided.context(sentence) for sentence in document("abcd")] == ["", "a", "a\nb", "b\nc"]
    assert [strided.context(sentence) for sentence in document("ab", None)] == ["", ""]
    assert make_prompter(tiny(), context_stride=8, source_before=0).context(document("ab")[1]) == ""


def test_each_document_is_tokenised_once_in_any_order_and_is_not_kept(tiny):
    strided, documents = make_prompter(tiny(), context_stride=8), [document([f"Line {n}."] * 200) for n in range(3)]
    with patch.object(strided.tokenizer, "spans", wraps=strided.tokenizer.spans) as spans:
        assert all(strided.context(sentence) for wave in list(zip(*documents, strict=True))[1:] for sentence in wave)
    assert [len(call.args[0]) for call in spans.call_args_list] == [200 * 8 - 1] * 3
    first = weakref.ref(documents[0][0].document)
    del documents
    gc.collect()
    assert first() is None


def test_the_stride_follows_the_adapter_until_it_is_turned_off(cpl, tiny, tmp_path):
    short, window = {"model": tiny(), "max_steps": 1, "batch_size": 2}, {"context_tokens": 6, "context_stride": 40}
    cpl("train", objective="sft", data=DEMO["test"], **LANGUAGES, **window, **short, out=tmp_path / "sft")
    pairs = write_jsonl(tmp_path / "pairs.jsonl", example_pairs(1))
    cpl("train", objective="cpl", data=pairs, adapter=tmp_path / "sft/adapter", **short, out=tmp_path / "cpl")
    adapter, sources = tmp_path / "cpl/adapter", [row["src"] for row in read_jsonl(DEMO["test"])[:5]]
    assert window.items() <= json.loads((adapter / "cpl.json").read_text()).items()
    cpl("export", model=tiny(), adapter=adapter, out=tmp_path / "merged")
    assert "multiple of 40 tokens that leaves at least 6" in (tmp_path / "merged/README.md").read_text()

    def prompts(work, *files, **options):
        model = cplcore.Model(*files, **options)
        with patch.object(model.tokenizer, "encode_prompts", wraps=model.tokenizer.encode_prompts) as encode:
            work(model, [{"doc": "d", "src": text, "ref": text} for text in sources])
        return {text for call in encode.call_args_list for text in call.args[0] if text.startswith("[English]")}

    brief = {"condition": "ctx", "max_new_tokens": 1}
    strided, sliding = (
        {make_prompter(tiny(), context_tokens=6, context_stride=stride).prompt(s, "ctx") for s in document(sources)}
        for stride in (40, 0)
    )
    assert strided != sliding
    for work in (
        lambda model, rows: cplcore.sample(model, rows, metric="chrf", **brief),
        lambda model, rows: cplcore.evaluate(model, rows, metrics="chrf", **brief),
        lambda model, rows: cplcore.translate(model, rows, **brief),
    ):
        assert prompts(work, tiny(), adapter) == strided
    assert prompts(work, tmp_path / "merged") == strided
    assert prompts(work, tiny(), adapter, context_stride=0) == sliding


def test_a_negative_stride_is_refused(tiny):
    with pytest.raises(cplcore.UserError, match="--context-stride"):
        cplcore.Model(tiny(), context_stride=-1)
