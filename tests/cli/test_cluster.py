"""What goes wrong on a first run on a cluster is named, early and once."""

import socket
import subprocess
import sys

import pytest
import torch

from cplcore.runtime import devices
from cplcore.runtime.errors import UserError
from tests.support.commands import ROOT, finish, flags, start, write_jsonl
from tests.support.oracle import example_pairs
from tests.support.tiny_models import DEMO


@pytest.fixture
def job(tiny, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", example_pairs(2))
    return {"objective": "cpl", "model": tiny(), "data": data, "max_steps": 1, "out": tmp_path / "out"}


def pretend(monkeypatch, gpus, works=True, name="NVIDIA A100-SXM4-80GB", capability=(8, 0)):
    answers = {"device_count": gpus, "is_available": works and gpus > 0, "set_device": None}
    for function, answer in (answers | {"get_device_name": name, "get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)


@pytest.mark.parametrize("verb", ["train", "sample", "eval", "translate"])
def test_a_driver_that_is_too_old_is_an_error_not_a_run_on_the_cpu(cpl, job, monkeypatch, verb):
    pretend(monkeypatch, 8, works=False)
    options = job if verb == "train" else {"model": job["model"], "data": DEMO["test"], "out": job["out"]}
    message = cpl.fails(verb, **options)
    assert "driver is too old" in message and "nvidia-smi" in message and "--device cpu" in message
    assert not job["out"].exists() and devices.pick_device("cpu").type == "cpu"


def test_a_build_without_cuda_beside_a_gpu_is_pointed_out(cpl, job, monkeypatch):
    pretend(monkeypatch, 0)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(devices, "_DRIVER_FILE", job["data"])
    assert "built without CUDA" in cpl("train", **job).err


def test_more_processes_than_gpus_is_every_ranks_error(monkeypatch):
    pretend(monkeypatch, 4)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(UserError, match="8 processes needs a GPU, but PyTorch sees 4"):
        devices.pick_device("auto")


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_a_card_without_bfloat16_is_named(cpl, job, monkeypatch, dtype):
    pretend(monkeypatch, 1, name="Tesla V100", capability=(7, 0))
    assert "Tesla V100 has no bfloat16: pass --dtype float32" in cpl.fails("train", **job, dtype=dtype)
    assert devices.pick_dtype("float32", torch.device("cuda")) == torch.float32


@pytest.mark.parametrize(
    ("name", "peak"), [("NVIDIA A100 80GB PCIe", 312), ("NVIDIA H100 PCIe", 756), ("NVIDIA RTX A1000", None)]
)
def test_a_cards_peak_is_known_by_its_name(monkeypatch, name, peak):
    pretend(monkeypatch, 1, name=name)
    assert devices.peak_tflops(torch.device("cuda"), torch.bfloat16) == peak
    assert devices.peak_tflops(torch.device("cuda"), torch.float32) is None


def two_nodes(job, prelude):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}", "--no-python"]
    code = f"{prelude}\nimport sys\nfrom cplcore.cli import main\nsys.exit(main())"
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": ROOT}
    launcher, command = (
        [sys.executable, "-m", "torch.distributed.run"],
        [sys.executable, "-c", code, "train", *flags(job)],
    )
    return [subprocess.Popen([*launcher, *meeting, f"--node-rank={n}", *command], **output) for n in range(2)]


@pytest.mark.slow
def test_a_node_whose_name_leads_to_loopback_is_named_with_the_fix(job):
    prelude = """
import os, socket
look_up = socket.getaddrinfo
socket.gethostname = lambda: "node" + os.environ["RANK"]
socket.getaddrinfo = lambda name, *a, **k: look_up("127.0.1.1" if name.startswith("node") else name, *a, **k)
"""
    printed = "".join(finish(node, None) for node in two_nodes(job, prelude))
    assert printed.count("error: other nodes cannot reach node0, node1") == 1 and "GLOO_SOCKET_IFNAME" in printed
    for node in two_nodes(job, prelude + "os.environ['GLOO_SOCKET_IFNAME'] = 'lo'"):
        finish(node)


SLOW_FIRST_RANK = "import os, time; time.sleep(8 * (os.environ['RANK'] == '0'))"
ONE_RANK_FAILS = """
import os, time
from cplcore.runtime.errors import UserError
from cplcore.training.trainer import Trainer
if os.environ["RANK"] == "1":
    def fail(*_, **__):
        time.sleep(2)
        raise {}("only rank 1's")
    Trainer.launch = fail
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "prelude", "message"),
    [
        ({"epochs": "many"}, None, "error: "),
        ({"max_length": 5}, None, "error: "),
        ({"epochs": "many"}, SLOW_FIRST_RANK, "error: "),
        ({}, ONE_RANK_FAILS.format("UserError"), "error: only rank 1's"),
        ({}, ONE_RANK_FAILS.format("KeyError"), 'KeyError: "only rank 1\'s"'),
    ],
    ids=["a flag", "the data", "with rank 0 late", "one rank's", "a bug"],
)
def test_an_error_is_printed_once(job, change, prelude, message):
    printed = finish(start("train", ranks=3, prelude=prelude, **job | change, device="cpu"), None)
    assert sum(line.lstrip().startswith(message) for line in printed.splitlines()) == 1, printed
    assert "Connection" not in printed
