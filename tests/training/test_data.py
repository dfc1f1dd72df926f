"""From files to groups: other projects' layouts, joined files, huge sentences, and the ranks' shared work."""

import json
import random
from collections import Counter
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from cplcore.api import read_corpus
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.prompter import Prompter
from cplcore.runtime.ranks import Ranks
from cplcore.settings import PromptSettings, TrainSettings
from cplcore.training.data import as_training_data, load_groups
from cplcore.training.examples import count_examples, fingerprint
from cplcore.training.schedule import endless_steps, micro_batches, steps_per_epoch
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.library import groups_of
from tests.support.oracle import Oracle, example_pairs
from tests.support.threaded_ranks import on_ranks
from tests.support.tiny_models import DEMO
from tests.support.training import assert_step_matches, read_metrics

FILES = Path(__file__).parent / "files"
TEXTS = [
    ("The gate is open.", "Das Tor ist offen.", "Das Tor sein auf."),
    ("It was shut all winter.", "Es war den ganzen Winter zu.", "Er war allen Winter geschlossen."),
]


def first_metrics(cpl, tmp_path, **options):
    cpl("train", **options, max_steps=1, out=tmp_path / "run")
    return read_jsonl(tmp_path / "run/metrics.jsonl")[0]


@pytest.mark.parametrize(
    ("name", "separator"),
    [("alpaca.json", ".\n"), ("input-column.jsonl", ".\n"), ("sharegpt.json", ": "), ("swift.jsonl", ": ")],
)
def test_other_projects_pairs_train_with_transformers_loss(cpl, tiny, tmp_path, name, separator):
    step = first_metrics(cpl, tmp_path, objective="cpo", model=tiny(), data=FILES / f"pairs-{name}")
    pairs = [
        dict.fromkeys(("chosen_prompt", "rejected_prompt"), f"Translate into German{separator}{src}")
        | {"kind": "sent", "chosen": good, "rejected": bad}
        for src, good, bad in TEXTS
    ]
    assert step["pairs"] == 2 and step["loss"] == pytest.approx(Oracle(tiny()).step_loss(pairs).item(), rel=1e-5)


def test_sft_takes_conversations_with_their_own_prompts(cpl, tiny, tmp_path):
    step = first_metrics(cpl, tmp_path, objective="sft", model=tiny(), data=FILES / "corpus-messages.jsonl")
    oracle = Oracle(tiny())
    loss = -torch.cat([oracle.logprobs(f"Translate into German: {src}", good) for src, good, _ in TEXTS]).mean()
    assert step["examples"] == 2 and step["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_sft_counts_or_names_the_rows_that_it_cannot_use(cpl, tiny, tmp_path):
    rows = [{"instruction": "Translate.", "input": "Gate", "output": answer} for answer in ("Tor", " ")]
    job = {
        "objective": "sft",
        "model": tiny(),
        "data": write_jsonl(tmp_path / "c.jsonl", rows),
        "out": tmp_path / "run",
    }
    assert "dropped 1 of 2 rows" in cpl("train", **job, dry_run=True).err
    assert "brings its own prompts" in cpl.fails("train", **job, condition="ctx")
    for row, cause in [
        ({"src": "a"}, "not a conversation"),
        ({"messages": [{"role": "user", "content": "a"}]}, "'messages' must end"),
    ]:
        write_jsonl(job["data"], [rows[0], row])
        assert f"c.jsonl:2: {cause}" in cpl.fails("train", **job)


def test_a_cut_off_answer_is_rejected_without_an_end_of_turn(tiny, tmp_path):
    # The same text is whole in one pair and cut off in the other.
    pairs = [pair | {"rejected_cut_off": pair["kind"].startswith("cross")} for pair in example_pairs(2)]
    data = write_jsonl(tmp_path / "cut.jsonl", pairs)
    assert_step_matches(tiny(), tmp_path, lambda oracle: oracle.step_loss(pairs), data=data)


def reworded(pairs, word):
    return [pair | {key: f"{word} {pair[key]}" for key in ("chosen_prompt", "rejected_prompt")} for pair in pairs]


@pytest.mark.parametrize(
    "parts",
    [
        [reworded(example_pairs(8), word) for word in "abc"],
        [example_pairs(8)] * 3,
        [reworded(example_pairs(1), word) for word in "abc"],
        [
            reworded([p for p in example_pairs(8) if p["kind"] in kinds], kinds[0])
            for kinds in (["sent"], ["ctx", "sent"])
        ],
    ],
    ids=["other sentences", "sampled again", "a sentence each", "other kinds"],
)
def test_joined_files_give_the_groups_of_the_separate_files(tiny, tmp_path, parts):
    files = [write_jsonl(tmp_path / f"{number}.jsonl", part) for number, part in enumerate(parts)]
    joined = write_jsonl(tmp_path / "joined.jsonl", [pair for part in parts for pair in part])
    ours, expected = (groups_of(ChatTokenizer(tiny()), data) for data in (joined, files))
    assert fingerprint(ours) == fingerprint(expected)


def test_a_shuffled_file_keeps_its_sentences(tiny, tmp_path):
    pairs = example_pairs(8)
    random.Random(0).shuffle(pairs)
    assert len(groups_of(ChatTokenizer(tiny()), write_jsonl(tmp_path / "p.jsonl", pairs))) == 8


def one_prompt(count):
    return [{"prompt": "Count.", "chosen": f"{number} good", "rejected": f"{number} bad"} for number in range(count)]


@pytest.mark.parametrize(("batch_size", "sizes"), [(128, [128] * 31 + [32]), (4000, [4000])])
def test_one_prompt_with_4000_pairs_is_split_into_steps_and_passes(tiny, tmp_path, batch_size, sizes):
    data = write_jsonl(tmp_path / "p.jsonl", one_prompt(4000))
    groups = groups_of(ChatTokenizer(tiny()), data, batch_size=batch_size)
    steps = list(islice(endless_steps(groups, batch_size, 0), steps_per_epoch(groups, batch_size)))
    assert list(map(count_examples, steps)) == sizes
    passes = [batch for step in steps for batch in micro_batches(step, 1024)]
    assert max(sum(group.tokens for group in batch) for batch in passes) <= 1024
    parts = [group for batch in passes for group in batch]
    chosen = [group.completions[example.indices[0]] for group in parts for example in group.examples]
    assert len({completion.answer.tobytes() for completion in chosen}) == 4000


def test_a_sentence_split_over_passes_has_the_same_loss_and_gradients(tiny, tmp_path):
    rows = one_prompt(11)
    pairs = [row | {"kind": "sent", "chosen_prompt": "Count.", "rejected_prompt": "Count."} for row in rows]
    data = write_jsonl(tmp_path / "many.jsonl", rows)
    assert_step_matches(tiny(), tmp_path, lambda oracle: oracle.step_loss(pairs), data=data, micro_batch_tokens=60)


def test_a_pair_with_an_overlong_answer_is_dropped_whole_and_counted(cpl, job, tmp_path):
    pairs = example_pairs(1)
    write_jsonl(job["data"], [*pairs, pairs[0] | {"rejected": "mot " * 5000}])
    assert "dropped 1 of 5 pairs" in cpl("train", **job, max_steps=1, out=tmp_path).err
    assert read_metrics(tmp_path)[0]["loss"] == pytest.approx(Oracle(job["model"]).step_loss(pairs).item(), rel=1e-5)
    assert json.loads((tmp_path / "run.json").read_text())["counts"]["dropped_too_long"] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_length": 5}, "all 25 pairs are longer than --max-length 5"),
        ({"weight_sent": 0, "weight_ctx": 0, "objective": "cpo"}, "leave out all its 25 pairs"),
    ],
)
def test_no_surviving_pair_is_an_error(cpl, job, tmp_path, options, cause):
    assert cause in cpl.fails("train", **job | options, out=tmp_path / "out")


def test_beta_by_pair_and_by_difficulty(cpl, job, tmp_path):
    first, second = example_pairs(1)[:2]
    write_jsonl(job["data"], [first | {"chosen_score": 0.75}, second | {"chosen_score": 0.25, "beta": 0.02}])
    cpl("train", **job, beta_by_difficulty=2, nll="none", max_steps=1, out=tmp_path)
    oracle = Oracle(job["model"])
    expected = oracle.step_loss([first], beta=0.15, nll="none") + oracle.step_loss([second], beta=0.05, nll="none")
    assert read_metrics(tmp_path)[0]["loss"] == pytest.approx(expected.item(), rel=1e-4)
    write_jsonl(job["data"], [first])
    assert "needs a chosen_score" in cpl.fails("train", **job, beta_by_difficulty=2, out=tmp_path / "other")


def test_alpaca_sft_varies_its_instruction(tiny, tmp_path):
    settings = {"prompts": "alpaca", "condition": "sent", "src_lang": "en", "tgt_lang": "bho", "out": tmp_path}
    tokenizer, instructions = ChatTokenizer(tiny()), set()
    groups = groups_of(tokenizer, DEMO["sft"], objective="sft", **settings)
    for group, row in zip(groups, read_jsonl(DEMO["sft"]), strict=True):
        _, instruction, source, output, *_ = tokenizer.decode(group.completions[0].prompt.tolist()).splitlines()
        assert "Bhojpuri" in instruction and (source, output) == (f"Input: {row['src']}", "Output:")
        instructions.add(instruction)
    assert len(instructions) == 6


# ---- The ranks tokenise the data once between them ----


ROWS = read_jsonl(DEMO["sft"])
DATA = {"sft": ROWS, "cpl": example_pairs(7), "lm": [row["src"] for row in ROWS]}


@pytest.fixture
def tokenizer(tiny):
    return ChatTokenizer(tiny())


def load(tokenizer, objective, data, ranks, flag="--data", **prompting):
    prompter = Prompter(PromptSettings(src_lang="en", tgt_lang="fr", context_tokens=20, **prompting), tokenizer)
    settings = TrainSettings.checked({"objective": objective, "max_length": 140})
    groups, dropped = load_groups([as_training_data(data)], settings, prompter, ranks=ranks, flag=flag)
    return fingerprint(groups), [(group.name, group.tokens) for group in groups], dropped


@pytest.mark.parametrize(
    ("objective", "prompting"),
    [("sft", {"prompts": "alpaca"}), ("sft", {"context_stride": 30}), ("cpl", {}), ("lm", {})],
)
def test_three_ranks_get_one_ranks_groups_and_tokenise_no_text_more_often(tokenizer, objective, prompting):
    def outcome(size):
        with patch.object(tokenizer, "encode_texts", wraps=tokenizer.encode_texts) as encode:
            loaded = on_ranks(size, lambda ranks: load(tokenizer, objective, DATA[objective], ranks, **prompting))
        texts = (text for call in encode.call_args_list for text in call.args[0])
        return loaded, Counter(text for text in texts if text != tokenizer._before_answer)

    (alone, texts), (shared, shared_texts) = outcome(1), outcome(3)
    assert shared == alone * 3 and len(alone[0][1]) > 3
    assert shared_texts == texts != Counter()


def test_the_ranks_share_the_cutting_of_contexts(tokenizer):
    with patch.object(tokenizer, "tail", wraps=tokenizer.tail) as tail:
        load(tokenizer, "sft", ROWS, Ranks())
        alone = len(tail.call_args_list)
        on_ranks(3, lambda ranks: load(tokenizer, "sft", ROWS, ranks))
    assert len(tail.call_args_list) == 2 * alone > 0


@pytest.mark.parametrize(
    ("objective", "first", "second"),
    [
        ("sft", ROWS, [ROWS[0] | {"ref": "Non."}, *ROWS[1:]]),
        ("sft", read_corpus(ROWS)[1:], read_corpus([ROWS[0] | {"src": "Only context."}, *ROWS[1:]])[1:]),
        ("cpl", DATA["cpl"], [DATA["cpl"][0] | {"rejected": "Non."}, *DATA["cpl"][1:]]),
        ("lm", DATA["lm"], DATA["lm"][:-1]),
    ],
)
def test_ranks_with_different_data_are_refused(tokenizer, objective, first, second):
    errors = on_ranks(2, lambda ranks: load(tokenizer, objective, (first, second)[ranks.rank], ranks, "--valid-data"))
    assert all("ranks 0 and 1 read different contents for --valid-data" in str(error) for error in errors)


def test_equal_copies_may_lie_in_different_places(tokenizer, tmp_path):
    rows = [{"prompt": row["src"], "completion": row["ref"]} for row in ROWS]
    paths = [write_jsonl(tmp_path / f"{rank}.jsonl", rows) for rank in range(2)]
    first, second = on_ranks(2, lambda ranks: load(tokenizer, "sft", paths[ranks.rank], ranks)[0])
    assert first == second == load(tokenizer, "sft", paths[0], Ranks())[0]
