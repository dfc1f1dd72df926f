"""Preference files from elsewhere. The rows are model-written, in each project's layout."""

import json

import pytest
import torch

from cplcore.preference.pairs import read_pairs
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.prompter import Prompter
from cplcore.runtime.errors import UserError
from cplcore.settings import CorpusFiles, PromptSettings
from tests.support.commands import read_jsonl, shared, write_jsonl
from tests.support.oracle import Oracle, example_pairs
from tests.support.preference import said


def pairs_in(path):
    return read_pairs(path, None, CorpusFiles())  # rows with prompts use no prompter


def in_parts(*turns):
    return [{"role": role, "content": [{"type": "text", "value": text}], "loss_weight": 0.0} for role, text in turns]


def both(prompt):
    return {"chosen": [*prompt, said("assistant", "good")], "rejected": [*prompt, said("assistant", "bad")]}


ANSWERS = {"chosen": "good", "rejected": "bad"}
LAYOUTS = {
    "strings": lambda p: {"prompt": p, "chosen": "good", "rejected": "bad"},
    "messages": lambda p: {"prompt": [said("user", p)], **both([])},
    "implicit prompt": lambda p: both([said("user", p)]),
    "prompt given twice": lambda p: {"prompt": p, **both([said("user", p)])},
    "prompt in messages too": lambda p: {"prompt": [said("user", p)], **both([said("user", p)])},
    "UltraFeedback": lambda p: {"prompt": p, "messages": both([said("user", p)])["chosen"], **both([said("user", p)])},
    "Alpaca": lambda p: {"instruction": p, "input": "", "system": None, "history": [], **ANSWERS},
    "Orca": lambda p: {"system": "", "question": p, **ANSWERS},
    "ShareGPT": lambda p: {
        "conversations": [{"from": "human", "value": p}],
        **{key: {"from": "gpt", "value": text} for key, text in ANSWERS.items()},
    },
    "ms-swift": lambda p: {"messages": both([said("user", p)])["chosen"], "rejected_response": "bad"},
    "ms-swift's lists": lambda p: dict(
        zip(("messages", "rejected_messages"), both([said("user", p)]).values(), strict=True)
    ),
    "ms-swift's strings": lambda p: {"query": p, "response": "good", "rejected_response": "bad"},
    "LLaMA-Factory": lambda p: {
        "chosen_messages": in_parts(("user", p), ("assistant", "good")),
        "rejected_messages": in_parts(("user", p), ("assistant", "bad")),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("as_array", [False, True])
def test_pairs_that_share_a_prompt_are_one_sentence(tmp_path, layout, as_array):
    path = write_jsonl(tmp_path / "p.json", map(LAYOUTS[layout], "aba"))
    if as_array:
        path.write_text(json.dumps(read_jsonl(path), indent=2))
    pairs = pairs_in(path)
    expected = [(prompt, prompt, "good", "bad", "sent") for prompt in "aba"]
    assert [(p.chosen_prompt, p.rejected_prompt, p.chosen, p.rejected, p.kind) for p in pairs] == expected
    first, second, third = ((pair.doc, pair.index) for pair in pairs)
    assert first == third != second


TASK, SOURCE = "Translate into German.", "The gate is open."
TURNS = (("system", "Be brief."), ("user", "One"), ("assistant", "Eins"), ("user", f"{TASK}\n{SOURCE}"))
EARLIER = {"system": "Be brief.", "history": [["One", "Eins"]]}
MESSAGES = [said(*turn) for turn in TURNS]


@pytest.mark.parametrize(
    "row",
    [
        EARLIER | {"instruction": TASK, "input": SOURCE} | ANSWERS,
        EARLIER | {"prompt": TASK, "input": SOURCE} | ANSWERS,
        EARLIER | {"prompt": TURNS[-1][1], "instruction": TASK, "input": SOURCE} | ANSWERS,
        EARLIER | {"prompt": TASK, "input": SOURCE} | both([]),
        EARLIER | {"query": TURNS[-1][1], "response": "good", "rejected_response": "bad"},
        EARLIER | both(MESSAGES[-1:]),
        EARLIER | both(MESSAGES),
        {"system_prompt": "Be brief.", "conversations": MESSAGES[1:]} | ANSWERS,
        {"messages": MESSAGES[:3], "question": TURNS[-1][1]} | ANSWERS,
        {"messages": [*MESSAGES, said("assistant", "good")]} | ANSWERS,
    ],
)
def test_every_part_of_the_prompt_is_in_it_once(tmp_path, row):
    (pair,) = pairs_in(write_jsonl(tmp_path / "p.jsonl", [row]))
    assert (pair.chosen_prompt, pair.rejected_prompt, pair.chosen, pair.rejected) == (TURNS, TURNS, "good", "bad")


def test_an_input_that_is_a_word_of_the_instruction_is_still_added(tmp_path):
    (pair,) = pairs_in(write_jsonl(tmp_path / "p.jsonl", [{"prompt": TASK, "input": "German"} | ANSWERS]))
    assert pair.chosen_prompt == f"{TASK}\nGerman"


def test_keys_that_are_not_used_are_counted(cpl, tiny, tmp_path):
    data = write_jsonl(tmp_path / "p.jsonl", [LAYOUTS["strings"](p) | {"topic": "gates"} for p in "ab"])
    assert "'topic' (2)" in cpl("train", objective="cpo", model=tiny(), data=data, out=tmp_path / "o", dry_run=True).err


def test_a_conversation_trains_with_transformers_loss(cpl, tiny, tmp_path):
    history = [said("system", "Be brief."), said("user", "One"), said("assistant", "Un"), said("user", "Two")]
    data = write_jsonl(tmp_path / "p.jsonl", [both(history) | {"beta": 0.5}])
    cpl("train", objective="cpo", model=tiny("llama"), data=data, out=tmp_path / "run", max_steps=1)
    oracle = Oracle(tiny("llama"))
    prompt = oracle.tokenizer.apply_chat_template(history, add_generation_prompt=True)
    good, bad = (oracle.logprobs_of_ids(prompt, oracle.answer_ids(text)) for text in ("good", "bad"))
    loss = -torch.nn.functional.logsigmoid(0.5 * (good.sum() - bad.sum())) - good.mean()
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_the_authors_rows_give_our_pairs_in_any_order(tmp_path):
    ours = example_pairs(1) + example_pairs(5)[-4:]
    for pair in ours:
        pair |= {"chosen_score": 0.9, "rejected_score": 0.7 if pair["kind"] == "cross-worst" else 0.8}
    ours.sort(key=lambda pair: pair["kind"], reverse=True)
    theirs = [
        {"x_win": p["chosen_prompt"], "x_lose": p["rejected_prompt"], "y_win": p["chosen"], "y_lose": p["rejected"]}
        | {"win_value": p["chosen_score"], "lose_value": p["rejected_score"], "rule": "weighted"}
        | {"mission": "cross" if "cross" in p["kind"] else "intra"}
        | {
            "meta": {
                "doc_id": p["doc"],
                "src_sent_id": p["index"],
                "task_prefix": "sent" if p["kind"] == "sent" else "ctx",
            }
        }
        for p in ours
    ]
    assert pairs_in(write_jsonl(tmp_path / "theirs", theirs)) == pairs_in(write_jsonl(tmp_path / "ours", ours))


def triplet(scores, **changes):
    row = {"language_pair": "de-en", "required_directions": "", "Delta": 0.0}
    for code in ("de", "en"):
        row |= {code: f"ref {code}", f"gpt4_{code}": f"gpt4 {code}", f"alma_{code}": f"alma {code}"}
        for system, score in zip(("ref", "gpt4", "alma"), scores, strict=True):
            row[f"{system}_{code}_kiwi_xcomet"] = score if code == "de" else 1 - score
    return {"translation": row | changes}


def test_alma_rs_triplets_give_the_best_against_the_worst(tiny, tmp_path):
    rows = [triplet((0.8, 0.9, 0.7)), triplet((0.9, 0.8, 0.7), Delta=-2.0), triplet((0.5, 0.5, 0.5))]
    rows += [triplet((0.9, 0.7, 0.8), required_directions="de-en"), triplet((0.1, 0.2, 0.3), language_pair="cs-en")]
    path = write_jsonl(tmp_path / "p.jsonl", rows)

    def read(src_lang, tgt_lang):
        prompter = Prompter(PromptSettings(src_lang=src_lang, tgt_lang=tgt_lang), ChatTokenizer(tiny()))
        return read_pairs(path, prompter, CorpusFiles())

    pairs = read("eng", "German")
    assert [(p.chosen, p.rejected, p.chosen_score) for p in pairs] == [
        ("gpt4 de", "alma de", 0.9),
        ("alma de", "gpt4 de", None),
    ]
    assert pairs[0].chosen_prompt.endswith('into German without any explanation.\nEnglish: """ref en"""')
    assert [(p.chosen, p.rejected) for p in read("de", "en")] == [("alma en", "gpt4 en")] * 2 + [("gpt4 en", "ref en")]
    with pytest.raises(UserError, match="5 for another direction"):
        read("en", "fr")
    write_jsonl(path, [rows[0], rows[3]])
    both = [("de", "en", "alma en"), ("en", "de", "gpt4 de"), ("de", "en", "gpt4 en")]
    assert [(*pair.direction, pair.chosen) for pair in read(None, None)] == both


def test_public_preference_files():
    assert len(pairs_in(shared("cpl-wmt22/pairs.jsonl"))) == 1388
    pairs = pairs_in(shared("llamafactory/v1_dpo_demo.jsonl"))
    assert [[turn.role for turn in pair.chosen_prompt] for pair in pairs] == [["system", "user"]] * 10


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"chosen": "a", "rejected": "b"}, "'prompt' is missing"),
        ({"prompt": "p", "chosen": "a", "rejected": "b", "beta": 0}, "'beta'"),
        ({"src": "a", "ref": "b"}, "not a preference pair"),
        ({"prompt": "p", "chosen": "a"}, "'rejected' is missing"),
        ({"prompt": "p", "tools": [{"name": "f"}]} | ANSWERS, "'tools' has no place"),
        ({"prompt": "p", "images": ["a.png"]} | ANSWERS, "'images' has no place"),
        ({"prompt": "p", "context": "Earlier."} | ANSWERS, "'context' has no place"),
        ({"instruction": TASK, "src": SOURCE} | ANSWERS, "'src' has no place"),
        ({"prompt": "p", "history": "Earlier."} | ANSWERS, "'history' has no place"),
        ({"prompt": "p", "input": {"en": "a"}} | ANSWERS, "'input' must be text"),
        ({"input": SOURCE} | both([said("user", TASK)]), "'input' has no place"),
        ({"system": "Be kind."} | both(MESSAGES), "'system' has no place"),
        ({"system": "Be kind."} | example_pairs(1)[0], "'system' has no place"),
        (both([]), "must end with a user's message"),
        (both([said("tool", "x")]), "role"),
        (both([said("user", [{"type": "image"}])]), "only parts of type 'text'"),
        (both([said("user", "a")]) | {"rejected": both([said("user", "b")])["rejected"]}, "differ only in their last"),
        ({"x_win": "a", "x_lose": "a", "y_win": "b", "y_lose": "c", "mission": "other"}, "'mission'"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    with pytest.raises(UserError, match=f"p.jsonl:2: .*{cause}"):
        pairs_in(write_jsonl(tmp_path / "p.jsonl", [LAYOUTS["strings"]("p"), row]))
