"""Validating by translating, and rounds that such a validation picks from."""

import json
from itertools import count
from unittest.mock import patch

import pytest
import torch
from sacrebleu import corpus_chrf

import cplcore
from cplcore.model.checkpoint import Checkpoint
from tests.support.commands import finish, read_jsonl, start
from tests.support.library import interrupted
from tests.support.oracle import write_peft_adapter
from tests.support.tiny_models import DEMO
from tests.support.training import assert_identical, weights

LANGUAGES = {"src_lang": "en", "tgt_lang": "fr"}
LOOSE = {"min_words": 0, "min_score": -1, "min_margin": 0, "max_margin": 1}


def test_validation_scores_what_eval_would_and_leaves_training_alone(cpl, job, tmp_path):
    job |= LANGUAGES | {"max_steps": 4, "lora_dropout": 0.1}
    validating = {"valid_corpus": DEMO["test"], "valid_every": 2, "max_new_tokens": 8}
    cpl("train", **job, out=tmp_path / "plain")
    cpl("train", **job, **validating, out=tmp_path / "whole")
    torch.testing.assert_close(weights(tmp_path / "whole"), weights(tmp_path / "plain"), atol=0, rtol=0)

    trained = {"model": job["model"], "adapter": tmp_path / "whole/adapter"}
    cpl("eval", **trained, data=DEMO["test"], max_new_tokens=8, out=tmp_path / "eval")
    references, last = (
        [row["ref"] for row in read_jsonl(DEMO["test"])],
        read_jsonl(tmp_path / "whole/metrics.jsonl")[-1],
    )
    scores = [
        corpus_chrf((tmp_path / f"eval/{name}.txt").read_text().split("\n")[:-1], [references]).score
        for name in ("sent", "ctx")
    ]
    assert [last["valid/sent/chrf"], last["valid/ctx/chrf"], last["valid/chrf"]] == pytest.approx(
        [*scores, sum(scores) / 2]
    )
    assert 0 < last["valid/length_ratio"] < 1 and last["valid/cut_off"] > 0.5 and min(scores) > 0

    with interrupted("train"):
        assert cpl._run(["train"], job | validating | {"out": tmp_path / "parts"})[0]
    assert "--valid-corpus" in cpl.fails("train", **job, **validating | {"max_new_tokens": 9}, out=tmp_path / "parts")
    cpl("train", **job, **validating, out=tmp_path / "parts")
    assert_identical(tmp_path / "parts", tmp_path / "whole")


def scripted(*scores):
    """A metric that gives these scores, one for each validation of one condition."""
    turns = count()

    def planned(sources, outputs, references):
        return [scores[next(turns)]] * len(outputs)

    return planned


def test_the_metric_picks_the_best_step_and_ends_the_run(job, tmp_path):
    model = cplcore.Model(job["model"], **LANGUAGES)
    options = {"objective": "sft", "condition": "sent", "batch_size": 2, "valid_every": 1, "patience": 2}
    options |= {"valid_data": DEMO["test"], "valid_metric": scripted(0.1, 0.5, 0.2, 0.3), "max_new_tokens": 2}
    lines = cplcore.train(model, DEMO["sft"], **options, out=tmp_path)
    assert [line["valid/planned"] for line in lines] == pytest.approx([10, 50, 20, 30])
    assert lines[-1]["valid/loss"] < lines[1]["valid/loss"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"valid_metric": "chrf"}, "needs a corpus to translate"),
        ({"max_new_tokens": 5}, "goes with --valid-corpus"),
        ({"valid_corpus": DEMO["test"], "valid_metric": "chfr"}, "did you mean 'chrf'"),
    ],
)
def test_a_validation_that_cannot_work_is_refused_first(cpl, job, tmp_path, options, cause):
    assert cause in cpl.fails("train", **job, **LANGUAGES, **options, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def rounds(tiny, tmp_path):
    model = tiny(terse=True)
    options = {
        "model": model,
        "adapter": write_peft_adapter(model, tmp_path / "start", size=0.01),
        "data": DEMO["test"],
    }
    return options | LANGUAGES | {"metric": "chrf", "max_new_tokens": 6, "max_steps": 2, "lr": 0.01} | LOOSE


def test_a_round_is_the_commands_on_the_last_rounds_adapter(cpl, rounds, tmp_path):
    out, options = tmp_path / "rounds", rounds | {"valid_corpus": DEMO["preference"], "loss": "dpo"}
    cpl("rounds", **options, rounds=1, out=out)
    assert "--lr" in cpl.fails("rounds", **options | {"lr": 0.1}, out=out)
    with patch.object(Checkpoint, "load", autospec=True, side_effect=Checkpoint.load) as load:
        printed = cpl("rounds", **options, rounds=2, out=out)
    assert load.call_count == 1 and "round-1/train is already finished" in printed.err

    second = {"model": rounds["model"], "adapter": out / "round-1/train/adapter", "seed": 1}
    cpl("sample", **second, data=DEMO["test"], metric="chrf", max_new_tokens=6, **LOOSE, out=tmp_path / "sample")
    pairs = tmp_path / "sample/pairs.jsonl"
    assert pairs.read_bytes() == (out / "round-2/sample/pairs.jsonl").read_bytes()
    cpl("train", **second, objective="cpl", loss="dpo", data=pairs, max_steps=2, lr=0.01, out=tmp_path / "train")
    assert_identical(out / "round-2/train", tmp_path / "train")
    record = json.loads((out / "run.json").read_text())
    assert record["kept_round"] == max(record["rounds"], key=lambda own: own["chrf"])["round"]


@pytest.mark.parametrize(("scores", "kept"), [((0.2, 0.4, 0.3), 1), ((0.4, 0.3), 0)])
def test_validation_picks_the_round_to_keep(rounds, tmp_path, scores, kept):
    start = rounds.pop("adapter")
    model, data = cplcore.Model(rounds.pop("model"), start, **LANGUAGES), rounds.pop("data")
    options = rounds | {"valid_metric": scripted(*scores), "condition": "sent", "objective": "cpo", "patience": 1}
    results = cplcore.train_rounds(model, data, data, rounds=5, out=tmp_path / "out", **options)
    assert [own["kept"] for own in results] == [number == kept for number in range(len(scores))]
    expected = cplcore.Model(model.source.name, tmp_path / "out/round-1/train/adapter" if kept else start)
    saved = cplcore.Model(model.source.name, tmp_path / "out/adapter")
    assert model.adapter.fingerprint == saved.adapter.fingerprint == expected.adapter.fingerprint


@pytest.mark.slow
def test_rounds_on_two_ranks_equal_one_ranks(cpl, rounds, tmp_path):
    options = rounds | {"valid_corpus": DEMO["test"], "rounds": 2, "lr": 1e-4, "loss": "dpo"}
    cpl("rounds", **options, out=tmp_path / "one")
    finish(start("rounds", ranks=2, **options, out=tmp_path / "two"))
    one, two = (json.loads((tmp_path / name / "run.json").read_text())["rounds"] for name in ("one", "two"))
    assert two == one and len(one) == 3
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=2e-5, rtol=0)


def test_a_round_records_the_prompts_that_it_sampled_with(cpl, rounds, tmp_path):
    recorded = {"format_version": 1, "src_lang": "en", "tgt_lang": "de", "prompts": "paper", "context_tokens": 256}
    (rounds["adapter"] / "cpl.json").write_text(json.dumps(recorded))
    own = {"preset": "released", "samples": 2, "context_tokens": 8}
    cpl("rounds", **rounds, **own, valid_corpus=DEMO["test"], rounds=1, out=tmp_path / "out")
    notes = json.loads((tmp_path / "out/round-1/train/adapter/cpl.json").read_text())
    assert [notes[key] for key in ("tgt_lang", "prompts", "context_tokens")] == ["fr", "released", 8]
