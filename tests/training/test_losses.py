"""DPO and SimPO, against float64 and one sequence at a time."""

import math
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from cplcore.training.trainer import Trainer
from tests.support.commands import finish, read_jsonl, start
from tests.support.library import interrupted
from tests.support.oracle import Oracle, write_peft_adapter
from tests.support.training import assert_equal_to_rounding, assert_identical
from tests.training.test_objective import PAIRS, PLACES, assert_step_matches


def sides(oracle, pair):
    return [oracle.logprobs(pair[f"{side}_prompt"], pair[side]) for side in ("chosen", "rejected")]


def step_loss(cost):
    kinds = {pair["kind"] for pair in PAIRS}
    return sum(torch.stack([cost(pair) for pair in PAIRS if pair["kind"] == kind]).mean() for kind in kinds)


@pytest.mark.parametrize(("backend", "device"), PLACES)
def test_simpo_and_its_gradients(tiny, tmp_path, backend, device):
    def cost(oracle, pair):
        chosen, rejected = sides(oracle, pair)
        return -F.logsigmoid(2 * (chosen.mean() - rejected.mean()) - 0.7)

    options = {"loss": "simpo", "beta": 2, "target_margin": 0.7, "backend": backend}
    figures, oracle = assert_step_matches(
        tiny(), tmp_path, lambda o: step_loss(lambda pair: cost(o, pair)), device, **options
    )
    both = [sides(oracle, pair) for pair in PAIRS]
    expected = [[2 * (a.mean() - b.mean()).item(), a.sum().item(), b.sum().item()] for a, b in both]
    ours = [figures[name] for name in ("margin", "chosen_logprob", "rejected_logprob")]
    assert ours == pytest.approx(torch.tensor(expected).mean(0).tolist(), rel=1e-4)


@pytest.mark.parametrize(("backend", "device"), PLACES)
def test_dpo_and_its_gradients(tiny, tmp_path, backend, device):
    """The reference is another adapter than the one whose gradients are taken, so that the margins are not 0."""
    first = write_peft_adapter(tiny(), tmp_path / "first", size=0.2)
    reference = Oracle(tiny(), first, torch.float64)

    def cost(oracle, pair):
        chosen, rejected = sides(oracle, pair)
        before = [side.sum().item() for side in sides(reference, pair)]
        return -F.logsigmoid(0.1 * (chosen.sum() - before[0] - rejected.sum() + before[1])) - chosen.mean()

    options = {"loss": "dpo", "nll": "mean", "backend": backend, "micro_batch_tokens": 1, "reference": first}
    assert_step_matches(tiny(), tmp_path, lambda o: step_loss(lambda pair: cost(o, pair)), device, **options)


@pytest.fixture
def dpo(job, tmp_path):
    return job | {
        "loss": "dpo",
        "adapter": write_peft_adapter(job["model"], tmp_path / "start"),
        "valid_data": job["data"],
    }


def test_dpos_reference_is_the_starting_adapter_and_is_computed_once(cpl, dpo, tmp_path):
    cpl("train", **dpo, step_loss="pairs", out=tmp_path / "whole")
    lines = read_jsonl(tmp_path / "whole/metrics.jsonl")
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-5) and lines[-1]["valid/loss"] < 0.68

    for name in ("kept", "damaged"):
        with interrupted("train"):
            assert cpl._run(["train"], dpo | {"step_loss": "pairs", "out": tmp_path / name})[0]
    with patch.object(Trainer, "logprobs", side_effect=AssertionError):
        cpl("train", **dpo, step_loss="pairs", out=tmp_path / "kept")
    stored = tmp_path / "damaged/checkpoints/reference.json"
    stored.write_text(stored.read_text().replace(": -", ": -1", 1))
    assert "computed again" in cpl("train", **dpo, step_loss="pairs", out=tmp_path / "damaged").err
    for name in ("kept", "damaged"):
        assert_identical(tmp_path / name, tmp_path / "whole")


@pytest.mark.slow
def test_dpo_on_sharded_ranks_equals_one_ranks(cpl, job, tmp_path):
    job = job | {"loss": "dpo", "lora_rank": 0, "epochs": 1}
    cpl("train", **job, out=tmp_path / "one")
    finish(start("train", ranks=2, **job, micro_batch_tokens=1, out=tmp_path / "many"))
    assert_equal_to_rounding(tmp_path / "many", tmp_path / "one")


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"objective": "sft", "loss": "dpo"}, "compares pairs"), ({"target_margin": 1}, "goes with --loss simpo")],
)
def test_options_that_would_be_ignored_are_refused(cpl, job, tmp_path, options, cause):
    assert cause in cpl.fails("train", **job | options, out=tmp_path)
