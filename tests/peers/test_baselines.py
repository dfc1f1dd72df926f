"""--loss dpo and --loss simpo against TRL at one pair a batch, and the benchmarks that time TRL."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from benchmarks.support.steps import completion_pairs, trl_step
from benchmarks.support.trl_trainers import run_dpo
from benchmarks.training import __main__ as training
from benchmarks.training import dpo
from cplcore.prompts.chat import ChatTokenizer
from tests.support.benchmarks import run_benchmark
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.library import groups_of
from tests.support.oracle import example_pairs, write_peft_adapter

pytestmark = pytest.mark.peers
PAIRS = [pair for pair in example_pairs(4) if pair["kind"] in ("sent", "ctx")]


@pytest.fixture
def train(cpl, tiny, tmp_path):
    """Return a function that trains with CPL, and returns the losses, and the same adapter and tokens for TRL."""
    adapter, data = write_peft_adapter(tiny(), tmp_path / "adapter"), write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    out = tmp_path / "out"

    def run(**options):
        cpl("train", objective="cpo", model=tiny(), adapter=adapter, data=data, step_loss="pairs", out=out, **options)
        base = AutoModelForCausalLM.from_pretrained(tiny(), dtype=torch.float32)
        peer = PeftModel.from_pretrained(base, adapter, is_trainable=True)
        groups = groups_of(ChatTokenizer(tiny()), data)
        return [line["loss"] for line in read_jsonl(out / "metrics.jsonl")], peer, groups

    return run


def test_dpo_follows_trls_run_from_the_same_adapter(train):
    ours, peer, groups = train(loss="dpo", epochs=3, lr=0.01, warmup=0, schedule="linear")
    options = {"num_train_epochs": 3, "learning_rate": 0.01, "lr_scheduler_type": "linear"}
    theirs = run_dpo(peer, completion_pairs(groups), 1, len(PAIRS), **options).losses
    assert ours == pytest.approx(theirs, rel=1e-4) and ours[2] < 0.95 * ours[0]


def test_simpo_has_trls_loss(train):
    ours, peer, groups = train(loss="simpo", beta=2.5, target_margin=0.3, max_steps=1)
    theirs = trl_step(peer, groups, 1, loss_type="simpo", cpo_alpha=0.0, beta=2.5, simpo_gamma=0.3)()
    assert ours == pytest.approx([theirs], rel=1e-5)


def test_trl_at_one_pair_a_batch_computes_our_loss(tmp_path):
    result = run_benchmark(training, "--model tiny --batch-size 6 --peer-batch-sizes 1 --repeats 1", tmp_path)
    assert result["systems"]["TRL"]["loss_error"] < 1e-5


def test_the_dpo_benchmark_runs(tmp_path):
    result = run_benchmark(dpo, "--model tiny --batch-size 3 --peer-batch-sizes 1 --repeats 1", tmp_path)
    assert len(result["trl_tried"]) == 2
