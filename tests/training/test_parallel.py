"""A run on any number of ranks equals the run on one."""

import socket
import subprocess
import sys

import pytest
import torch

from tests.support.commands import ROOT, finish, flags, start, write_jsonl
from tests.support.oracle import example_pairs
from tests.support.tiny_models import DEMO
from tests.support.training import assert_equal_to_rounding, read_metrics

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("ranks", "lora_rank"),
    [(2, 16), *(pytest.param(*case, marks=slow) for case in [(3, 16), (8, 16), (2, 0), (3, 0)])],
)
def test_losses_and_weights_equal_one_ranks(cpl, job, tmp_path, ranks, lora_rank):
    # Each sentence is a micro-batch, so ranks have unequal numbers of them, and the last step leaves some with none.
    job = job | {"lora_rank": lora_rank, "batch_size": 12, "valid_data": job["data"], "valid_every": 4}
    cpl("train", **job, out=tmp_path / "one")
    finish(start("train", ranks=ranks, **job, micro_batch_tokens=1, out=tmp_path / "many"))
    assert_equal_to_rounding(tmp_path / "many", tmp_path / "one")
    pairs = [line["pairs"] for line in read_metrics(tmp_path / "many")]
    assert sum(pairs) == 2 * 25 and min(pairs) <= 4


@slow
def test_runs_with_strides_equal_one_ranks(cpl, job, tmp_path):
    job = job | {"objective": "sft", "data": DEMO["sft"], "src_lang": "en", "tgt_lang": "fr", "batch_size": 20}
    job |= {"context_tokens": 20, "context_stride": 60, "shuffle": "runs", "valid_data": DEMO["test"]}
    cpl("train", **job, out=tmp_path / "one")
    finish(start("train", ranks=2, **job, micro_batch_tokens=500, out=tmp_path / "many"))
    assert_equal_to_rounding(tmp_path / "many", tmp_path / "one")


@slow
def test_a_step_is_one_sum_over_ranks_and_only_asks_the_hosts_whether_to_stop(job, tmp_path):
    counting = """
import torch.distributed as dist
from cplcore.training.logs import StepLog
calls = []
for name in ("all_reduce", "all_gather", "all_gather_object", "broadcast", "barrier"):
    setattr(dist, name, lambda *a, _name=name, _real=getattr(dist, name), **k: (calls.append(_name), _real(*a, **k))[1])
StepLog.write = lambda _, step, metrics: (print(f"\\nstep {step}: {calls}\\n", end="", flush=True), calls.clear())
StepLog.sync = lambda _: None
"""
    printed = finish(start("train", ranks=2, prelude=counting, **job, micro_batch_tokens=1, out=tmp_path))
    assert all(printed.count(f"step {step}: ['all_reduce', 'all_gather_object']") == 2 for step in range(2, 8))


@slow
def test_two_nodes(cpl, job, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        rendezvous = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    command = ["train.py", *flags(job | {"out": tmp_path / "two"})]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    nodes = [
        subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--node-rank={n}", *command],
            cwd=ROOT,
            **output,
        )
        for n in range(2)
    ]
    for node in nodes:
        finish(node)
    cpl("train", **job, out=tmp_path / "one")
    assert_equal_to_rounding(tmp_path / "two", tmp_path / "one")


@slow
def test_a_non_finite_loss_ends_every_rank_with_the_sentences_name(job, tmp_path):
    pairs = example_pairs(4)
    write_jsonl(job["data"], [pair | {"beta": 1e300} if pair["index"] == 2 else pair for pair in pairs])
    printed = finish(start("train", ranks=2, **job | {"batch_size": 99}, out=tmp_path), None)
    assert "Sentences (document#index): bakery#2\n" in printed and not (tmp_path / "adapter").exists()


@slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_no_surviving_pair_ends_every_rank_with_the_cause(job, tmp_path, ranks):
    printed = finish(start("train", ranks=ranks, **job, max_length=5, out=tmp_path / "out"), None)
    assert "all 25 pairs are longer than --max-length 5" in printed and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_dpo_on_sharded_ranks_equals_one_ranks(cpl, job, tmp_path):
    job = job | {"loss": "dpo", "lora_rank": 0, "epochs": 1}
    cpl("train", **job, out=tmp_path / "one")
    finish(start("train", ranks=2, **job, micro_batch_tokens=1, out=tmp_path / "many"))
    assert_equal_to_rounding(tmp_path / "many", tmp_path / "one")


@pytest.mark.gpu
@pytest.mark.parametrize("lora_rank", [16, 0])
def test_all_gpus_over_nccl_equal_the_cpu(job, tmp_path, lora_rank):
    job = job | {"lora_rank": lora_rank, "dtype": "float32", "max_steps": 3, "save_every": 2}
    on_cpu = start("train", **job, out=tmp_path / "cpu")
    finish(
        start("train", ranks=torch.cuda.device_count(), torchrun=True, **job | {"device": "cuda"}, out=tmp_path / "gpu")
    )
    finish(on_cpu)
    assert len(read_metrics(tmp_path / "gpu")) == 3
    assert_equal_to_rounding(tmp_path / "gpu", tmp_path / "cpu")
