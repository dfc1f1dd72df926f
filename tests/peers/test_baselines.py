"""--loss dpo and --loss simpo, against TRL at one pair a batch."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from benchmarks.training import peers
from benchmarks.training.dpo import run_trl
from cplcore.prompts.chat import ChatTokenizer
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.library import groups_of
from tests.support.oracle import example_pairs, write_peft_adapter
from tests.test_benchmarks import run_benchmark

pytestmark = pytest.mark.peers
PAIRS = [pair for pair in example_pairs(4) if pair["kind"] in ("sent", "ctx")]


@pytest.fixture
def both(cpl, tiny, tmp_path):
    """Gives our steps' losses, and peft's model and the tokens for TRL."""
    adapter, data = write_peft_adapter(tiny(), tmp_path / "adapter"), write_jsonl(tmp_path / "pairs.jsonl", PAIRS)

    def run(**options):
        cpl(
            "train",
            objective="cpo",
            model=tiny(),
            adapter=adapter,
            data=data,
            step_loss="pairs",
            out=tmp_path / "out",
            **options,
        )
        base = AutoModelForCausalLM.from_pretrained(tiny(), dtype=torch.float32)
        twin, groups = (
            PeftModel.from_pretrained(base, adapter, is_trainable=True),
            groups_of(ChatTokenizer(tiny()), data),
        )
        return [line["loss"] for line in read_jsonl(tmp_path / "out/metrics.jsonl")], twin, groups

    return run


def test_dpo_follows_trls_run_from_the_same_adapter(both):
    ours, twin, groups = both(loss="dpo", epochs=3, lr=0.01, warmup=0, schedule="linear")
    _, theirs = run_trl(twin, groups, 1, len(PAIRS), num_train_epochs=3, learning_rate=0.01, lr_scheduler_type="linear")
    assert ours == pytest.approx(theirs, rel=1e-4) and ours[2] < 0.95 * ours[0]


def test_simpo_has_trls_loss(both):
    ours, twin, groups = both(loss="simpo", beta=2.5, target_margin=0.3, max_steps=1)
    theirs = peers.trl_step(twin, groups, 1, loss_type="simpo", cpo_alpha=0.0, beta=2.5, simpo_gamma=0.3)()
    assert ours == pytest.approx([theirs], rel=1e-5)


def test_the_dpo_benchmark_runs(tmp_path):
    words = "-m benchmarks.training.dpo --model tiny --batch-size 3 --peer-batch-sizes 1 --repeats 1"
    assert len(run_benchmark(words, tmp_path)["trl_tried"]) == 2
