"""Validating by the loss and by translating, keeping the best step, and stopping early."""

import json
from pathlib import Path

import pytest
import torch
from sacrebleu import corpus_chrf

import cplcore
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.library import interrupted
from tests.support.oracle import Oracle, example_pairs
from tests.support.tiny_models import DEMO
from tests.support.training import assert_identical, read_metrics, scripted_metric, weights

LANGUAGES = {"src_lang": "en", "tgt_lang": "fr"}


def test_validation_scores_what_eval_would_and_leaves_training_alone(cpl, job, tmp_path):
    job |= LANGUAGES | {"max_steps": 4, "lora_dropout": 0.1}
    validating = {"valid_corpus": DEMO["test"], "valid_every": 2, "max_new_tokens": 8}
    cpl("train", **job, out=tmp_path / "plain")
    cpl("train", **job, **validating, out=tmp_path / "whole")
    torch.testing.assert_close(weights(tmp_path / "whole"), weights(tmp_path / "plain"), atol=0, rtol=0)

    trained = {"model": job["model"], "adapter": tmp_path / "whole/adapter"}
    cpl("eval", **trained, data=DEMO["test"], max_new_tokens=8, out=tmp_path / "eval")
    references = [row["ref"] for row in read_jsonl(DEMO["test"])]
    last = read_jsonl(tmp_path / "whole/metrics.jsonl")[-1]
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


def test_the_metric_picks_the_best_step_and_ends_the_run(job, tmp_path):
    model = cplcore.Model(job["model"], **LANGUAGES)
    options = {"objective": "sft", "condition": "sent", "batch_size": 2, "valid_every": 1, "patience": 2}
    options |= {"valid_data": DEMO["test"], "valid_metric": scripted_metric(0.1, 0.5, 0.2, 0.3), "max_new_tokens": 2}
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


def test_validation_keeps_the_best_adapter_and_stops_early(cpl, job, tmp_path):
    held_out = example_pairs(16)[-8:]
    options = {"valid_data": write_jsonl(tmp_path / "valid.jsonl", held_out), "valid_every": 2, "patience": 2}
    cpl("train", **job | {"lr": 0.05}, **options, max_steps=200, warmup=0, out=tmp_path)
    lines = [line for line in read_metrics(tmp_path) if "valid/loss" in line]
    best = min(lines, key=lambda line: line["valid/loss"])
    assert [line["step"] for line in lines] == list(range(2, best["step"] + 5, 2))
    oracle = Oracle(job["model"], tmp_path / "best")
    assert oracle.step_loss(held_out).item() == pytest.approx(best["valid/loss"], rel=1e-4)
    margins = torch.cat([rows[:, 2] for rows in oracle.pair_terms(held_out).values()])
    assert best["valid/accuracy"] == pytest.approx((margins > 0).float().mean().item())


def test_without_a_folder_stopping_early_leaves_the_model_at_its_best(tiny, tmp_path):
    job = {"objective": "cpl", "valid_data": example_pairs(16)[-8:], "valid_every": 2, "patience": 2, "batch_size": 8}
    job |= {"lr": 0.05, "max_steps": 200, "warmup": 0}
    cplcore.train(model := cplcore.Model(tiny()), example_pairs(6), **job)
    model.save(tmp_path / "memory/adapter")
    cplcore.train(cplcore.Model(tiny()), example_pairs(6), **job, out=tmp_path / "disk")
    kept, best, last = (
        Path(tmp_path, name, "adapter_model.safetensors").read_bytes()
        for name in ("memory/adapter", "disk/best", "disk/adapter")
    )
    assert kept == best != last


def test_an_empty_metric_is_recorded_as_none(cpl, job, tmp_path):
    cpl("train", **job, valid_metric="", max_steps=1, out=tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["valid_metric"] is None
