"""From files to groups: other projects' layouts, joined files, huge sentences, and the groups of format 1."""

import random
from itertools import islice
from pathlib import Path

import pytest
import torch

from cplcore.prompts.chat import ChatTokenizer
from cplcore.training.examples import count_examples, fingerprint
from cplcore.training.schedule import endless_steps, micro_batches, steps_per_epoch
from tests.preference.test_pairs import said
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.library import groups_of
from tests.support.oracle import Oracle, example_pairs
from tests.training.test_objective import assert_step_matches

FILES = Path(__file__).parent / "files"
TEXTS = [
    ("The gate is open.", "Das Tor ist offen.", "Das Tor sein auf."),
    ("It was shut all winter.", "Es war den ganzen Winter zu.", "Er war allen Winter geschlossen."),
]


def first_step(cpl, tmp_path, **options):
    cpl("train", **options, max_steps=1, out=tmp_path / "run")
    return read_jsonl(tmp_path / "run/metrics.jsonl")[0]


@pytest.mark.parametrize(
    ("name", "joint"),
    [("alpaca.json", ".\n"), ("input-column.jsonl", ".\n"), ("sharegpt.json", ": "), ("swift.jsonl", ": ")],
)
def test_other_projects_pairs_train_with_transformers_loss(cpl, tiny, tmp_path, name, joint):
    step = first_step(cpl, tmp_path, objective="cpo", model=tiny(), data=FILES / f"pairs-{name}")
    pairs = [
        dict.fromkeys(("chosen_prompt", "rejected_prompt"), f"Translate into German{joint}{src}")
        | {"kind": "sent", "chosen": good, "rejected": bad}
        for src, good, bad in TEXTS
    ]
    assert step["pairs"] == 2 and step["loss"] == pytest.approx(Oracle(tiny()).step_loss(pairs).item(), rel=1e-5)


def test_sft_takes_conversations_with_their_own_prompts(cpl, tiny, tmp_path):
    step = first_step(cpl, tmp_path, objective="sft", model=tiny(), data=FILES / "corpus-messages.jsonl")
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
        ({"messages": [said("user", "a")]}, "'messages' must end"),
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
    assert (
        len({g.completions[term.indices[0]].answer.tobytes() for b in passes for g in b for term in g.examples}) == 4000
    )


def test_a_sentence_split_over_passes_has_the_same_loss_and_gradients(tiny, tmp_path):
    rows = one_prompt(11)
    pairs = [row | {"kind": "sent", "chosen_prompt": "Count.", "rejected_prompt": "Count."} for row in rows]
    data = write_jsonl(tmp_path / "many.jsonl", rows)
    assert_step_matches(tiny(), tmp_path, lambda oracle: oracle.step_loss(pairs), data=data, micro_batch_tokens=60)
