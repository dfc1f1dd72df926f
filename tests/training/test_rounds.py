"""Rounds of sampling, selecting and training, from which validation picks one."""

import json
from unittest.mock import patch

import pytest
import torch

import cplcore
from cplcore.model.checkpoint import Checkpoint
from tests.support.commands import finish, start
from tests.support.oracle import write_peft_adapter
from tests.support.tiny_models import DEMO
from tests.support.training import assert_identical, scripted_metric, weights

LANGUAGES = {"src_lang": "en", "tgt_lang": "fr"}
LOOSE = {"min_words": 0, "min_score": -1, "min_margin": 0, "max_margin": 1}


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
    with patch.object(Checkpoint, "new_network", autospec=True, side_effect=Checkpoint.new_network) as load:
        printed = cpl("rounds", **options, rounds=2, out=out)
    assert load.call_count == 1 and "round-1/train is already finished" in printed.err

    second = {"model": rounds["model"], "adapter": out / "round-1/train/adapter", "seed": 1}
    cpl("sample", **second, data=DEMO["test"], metric="chrf", max_new_tokens=6, **LOOSE, out=tmp_path / "sample")
    pairs = tmp_path / "sample/pairs.jsonl"
    assert pairs.read_bytes() == (out / "round-2/sample/pairs.jsonl").read_bytes()
    cpl("train", **second, objective="cpl", loss="dpo", data=pairs, max_steps=2, lr=0.01, out=tmp_path / "train")
    assert_identical(out / "round-2/train", tmp_path / "train")
    record = json.loads((out / "run.json").read_text())
    assert list(record)[3:6] == ["settings", "chooses_defaults", "inputs"]
    assert record["kept_round"] == max(record["rounds"], key=lambda result: result["chrf"])["round"]


@pytest.mark.parametrize(("scores", "kept"), [((0.2, 0.4, 0.3), 1), ((0.4, 0.3), 0)])
def test_validation_picks_the_round_to_keep(rounds, tmp_path, scores, kept):
    start = rounds.pop("adapter")
    model, data = cplcore.Model(rounds.pop("model"), start, **LANGUAGES), rounds.pop("data")
    options = rounds | {
        "valid_metric": scripted_metric(*scores),
        "condition": "sent",
        "objective": "cpo",
        "patience": 1,
    }
    results = cplcore.train_rounds(model, data, data, rounds=5, out=tmp_path / "out", **options)
    assert [result["kept"] for result in results] == [number == kept for number in range(len(scores))]
    expected = cplcore.Model(model.checkpoint.name, tmp_path / "out/round-1/train/adapter" if kept else start)
    saved = cplcore.Model(model.checkpoint.name, tmp_path / "out/adapter")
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
    options = {"preset": "released", "samples": 2, "context_tokens": 8}
    cpl("rounds", **rounds, **options, valid_corpus=DEMO["test"], rounds=1, out=tmp_path / "out")
    metadata = json.loads((tmp_path / "out/round-1/train/adapter/cpl.json").read_text())
    assert [metadata[key] for key in ("tgt_lang", "prompts", "context_tokens")] == ["fr", "released", 8]


def test_float16_is_refused_before_any_sampling(cpl, rounds, tmp_path):
    error = cpl.fails("rounds", **rounds, valid_corpus=DEMO["test"], dtype="float16", out=tmp_path / "out")
    assert "would need loss scaling" in error and not (tmp_path / "out").exists()
