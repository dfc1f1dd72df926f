"""One adapter for several directions, and each part's share of an epoch."""

import json
from collections import Counter
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cplcore
from cplcore.prompts.chat import ChatTokenizer
from cplcore.training.examples import Example, Group
from cplcore.training.schedule import endless_steps, steps_per_epoch
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.library import groups_of, interrupted
from tests.support.oracle import Oracle
from tests.support.tiny_models import DEMO
from tests.support.training import assert_identical, read_metrics

NAMES = {"en": "English", "fr": "French"}


@given(
    parts=st.lists(st.tuples(st.integers(1, 30), st.floats(0.05, 4)), min_size=1, max_size=3, unique_by=lambda p: p[1]),
    batch_size=st.integers(1, 9),
)
def test_every_sentence_comes_as_often_as_its_weight_says(parts, batch_size):
    mean = sum(size * weight for size, weight in parts) / sum(size for size, _ in parts)
    groups = [
        Group(f"{part}#{n}", [], [Example("sent", (0,))], 1, weight=weight / mean)
        for part, (size, weight) in enumerate(parts)
        for n in range(size)
    ]
    steps = list(islice(endless_steps(groups, batch_size, 0), 7 * steps_per_epoch(groups, batch_size)))
    seen = Counter(group.name for step in steps for group in step)
    assert all(0 < len(step) <= batch_size + 1 for step in steps)
    assert all(abs(seen[group.name] - 7 * group.weight) <= 2 for group in groups)


def rows_of(src_lang, tgt_lang, docs):
    languages = {"src_lang": src_lang, "tgt_lang": tgt_lang}
    return [
        {"doc": f"{src_lang}{tgt_lang}{doc}", "src": f"{src_lang} {doc} {n}", "ref": f"{tgt_lang} {doc} {n}"}
        | languages
        for doc in docs
        for n in range(2)
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (64, 16, 4)),
        ({"mix": "1,1"}, (33.6, 8.4, 42)),  # a file's share is spread over its directions
        ({"mix_temperature": 2}, (48, 24, 12)),  # as 8 to 4 to 2
        ({"mix_temperature": 1e9, "shuffle": "runs"}, (28, 28, 28)),
    ],
)
def test_an_epoch_has_the_shares_that_were_asked_for(tiny, tmp_path, options, expected):
    first = write_jsonl(tmp_path / "a.jsonl", rows_of("en", "de", range(32)) + rows_of("en", "fr", range(8)))
    second = write_jsonl(tmp_path / "b.jsonl", rows_of("de", "en", range(2)))
    groups = groups_of(ChatTokenizer(tiny()), [first, second], objective="sft", **options)
    for epoch in islice(endless_steps(groups, 999, 0), 3):
        seen = Counter(tuple(group.direction) for group in epoch)
        assert [seen["en", "de"], seen["en", "fr"], seen["de", "en"]] == pytest.approx(expected, abs=2)


@pytest.fixture
def chat(tmp_path):
    """Documents that change direction at every turn."""
    rows = [row | {"src_lang": "en", "tgt_lang": "fr"} for row in read_jsonl(DEMO["test"])]
    turned = [row | {"src": row["ref"], "ref": row["src"], "src_lang": "fr", "tgt_lang": "en"} for row in rows]
    return write_jsonl(tmp_path / "chat.jsonl", [pair[n % 2] for n, pair in enumerate(zip(rows, turned, strict=True))])


def test_each_turn_is_learnt_under_its_own_languages(cpl, tiny, chat, tmp_path):
    cpl("train", objective="sft", model=tiny(), data=chat, condition="sent", batch_size=12, out=tmp_path / "sft")
    prompt = 'Translate the text enclosed in triple quotes from {0} into {1} without any explanation.\n{0}: """{2}"""'
    oracle = Oracle(tiny())
    losses = [
        -oracle.logprobs(prompt.format(NAMES[row["src_lang"]], NAMES[row["tgt_lang"]], row["src"]), row["ref"])
        for row in read_jsonl(chat)
    ]
    assert read_jsonl(tmp_path / "sft/metrics.jsonl")[0]["loss"] == pytest.approx(torch.cat(losses).mean().item())


def test_one_adapter_serves_a_mix_through_every_stage(cpl, tiny, chat, tmp_path):
    model, short = tiny(terse=True), {"max_new_tokens": 6}

    def languages(run):
        metadata = json.loads((tmp_path / run / "adapter/cpl.json").read_text())
        return metadata.get("src_lang"), metadata.get("tgt_lang")

    cpl("train", objective="sft", model=model, data=DEMO["test"], directions="en-fr", max_steps=1, out=tmp_path / "sft")
    assert languages("sft") == ("en", "fr")
    trained = {"model": model, "adapter": tmp_path / "sft/adapter"}
    loose = {"metric": "chrf", "min_words": 0, "min_score": -1, "min_margin": 0, "max_margin": 1}
    cpl("sample", data=chat, out=tmp_path / "sample", **trained, **short, **loose)
    pairs = read_jsonl(tmp_path / "sample/pairs.jsonl")
    assert {pair["src_lang"] for pair in pairs} == {"en", "fr"}
    assert all(f"to {NAMES[pair['tgt_lang']]}" in pair["chosen_prompt"] for pair in pairs)

    cpl("sample", candidates=tmp_path / "sample/candidates.jsonl", tgt_lang="en", out=tmp_path / "again", **loose)
    assert read_jsonl(tmp_path / "again/pairs.jsonl") == [pair for pair in pairs if pair["tgt_lang"] == "en"]

    on_pairs = {"objective": "cpl", "data": tmp_path / "sample/pairs.jsonl", "max_steps": 1, **trained}
    cpl("train", tgt_lang="en", src_lang="fr", out=tmp_path / "selected", **on_pairs)
    counts = json.loads((tmp_path / "selected/run.json").read_text())["counts"]
    assert counts["examples"] == sum(pair["tgt_lang"] == "en" for pair in pairs)
    assert languages("selected") == (None, None)
    cpl("train", out=tmp_path / "cpl", **on_pairs)
    assert languages("cpl") == (None, None)

    trained["adapter"] = tmp_path / "cpl/adapter"
    cpl("translate", data=chat, condition="sent", out=tmp_path / "all", **trained, **short)
    cpl("translate", data=chat, condition="sent", src_lang="fr", out=tmp_path / "half", **trained, **short)
    assert (tmp_path / "all").read_text().splitlines()[1::2] == (tmp_path / "half").read_text().splitlines()
    mistyped = write_jsonl(
        tmp_path / "typo.jsonl", [*read_jsonl(chat)[:2], read_jsonl(chat)[2] | {"tgt_lang": "Frnch"}]
    )
    assert "typo.jsonl:3: this row" in cpl.fails("translate", data=mistyped, out=tmp_path / "x", **trained)
    (tmp_path / "plain").write_text("Hello\n")
    assert "--src-lang and --tgt-lang" in cpl.fails("translate", data=tmp_path / "plain", out=tmp_path / "x", **trained)


def test_a_weighted_mix_resumes_exactly(cpl, tiny, chat, tmp_path):
    options = {"objective": "sft", "model": tiny(), "data": [chat, DEMO["preference"]], "src_lang": "en"}
    options |= {"tgt_lang": "fr", "both_directions": True, "mix": "3,1", "batch_size": 64, "epochs": 2}
    options["context_tokens"] = 8
    cpl("train", out=tmp_path / "whole", **options)
    with interrupted("train"):
        assert cpl._run(["train"], options | {"out": tmp_path / "parts"})[0]
    assert "--mix" in cpl.fails("train", out=tmp_path / "parts", **options | {"mix": "1,1"})
    cpl("train", out=tmp_path / "parts", **options)
    assert_identical(tmp_path / "parts", tmp_path / "whole")


def test_rows_that_name_their_direction_outrank_an_adapter(tiny, chat):
    model, options = cplcore.Model(tiny()), {"objective": "sft", "condition": "sent", "batch_size": 12}
    cplcore.train(model, cplcore.read_corpus(DEMO["test"], src_lang="en", tgt_lang="fr"), **options)
    assert len(cplcore.translate(model, ["Hello"], max_new_tokens=1)) == 1
    for data in (chat, read_jsonl(chat), cplcore.read_corpus(chat)):
        assert len(cplcore.translate(model, data, max_new_tokens=1)) == 12
        assert len(cplcore.translate(model, data, max_new_tokens=1, tgt_lang="en")) == 6
    assert cplcore.train(model, chat, **options)[0]["examples"] == 12


def test_plain_text_in_two_languages_is_no_mislabelled_mix(cpl, tiny, tmp_path):
    for name in ("c.de", "c.en"):
        (tmp_path / name).write_text("one two\n")
    files = [tmp_path / "c.de", tmp_path / "c.en"]
    cpl("train", objective="lm", model=tiny(), data=files, src_lang="en", tgt_lang="de", out=tmp_path / "out")
    assert read_jsonl(tmp_path / "out/metrics.jsonl")[0]["examples"] == 2


def test_the_mix_takes_the_largest_sample_with_those_shares(cpl, tiny, tmp_path):
    for name, count in (("a", 14), ("b", 50)):
        (tmp_path / name).write_text("".join(f"{name} {number}\n" for number in range(count)))
    printed = cpl(
        "train", objective="lm", model=tiny(), data=[tmp_path / "a", tmp_path / "b"], mix="70,30", out=tmp_path
    )
    assert "takes 6 of 50 lines" in printed.err and sum(line["examples"] for line in read_metrics(tmp_path)) == 20
