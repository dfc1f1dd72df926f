"""What goes wrong on a first run on a cluster is named early: drivers, cards, addresses and copies of the data."""

import socket
import subprocess
import sys

import pytest
import torch

from cplcore.runtime import devices
from cplcore.runtime.errors import UserError
from tests.support.commands import ROOT, finish, flags, read_jsonl, start, write_jsonl
from tests.support.tiny_models import DEMO


def fake_gpus(monkeypatch, gpus, works=True, name="NVIDIA A100-SXM4-80GB", capability=(8, 0)):
    answers = {"device_count": gpus, "is_available": works and gpus > 0, "set_device": None}
    for function, answer in (answers | {"get_device_name": name, "get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)


@pytest.mark.parametrize("command", ["train", "sample", "eval", "translate"])
def test_a_driver_that_is_too_old_is_an_error_not_a_run_on_the_cpu(cpl, job, monkeypatch, command):
    fake_gpus(monkeypatch, 8, works=False)
    options = job if command == "train" else {"model": job["model"], "data": DEMO["test"], "out": job["out"]}
    message = cpl.fails(command, **options)
    assert "driver is too old" in message and "nvidia-smi" in message and "--device cpu" in message
    assert not job["out"].exists() and devices.pick_device("cpu").type == "cpu"


def test_a_build_without_cuda_beside_a_gpu_is_pointed_out(cpl, job, monkeypatch):
    fake_gpus(monkeypatch, 0)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(devices, "_DRIVER_FILE", job["data"])
    assert "built without CUDA" in cpl("train", **job).err


def test_more_processes_than_gpus_is_every_ranks_error(monkeypatch):
    fake_gpus(monkeypatch, 4)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(UserError, match="8 processes needs a GPU, but PyTorch sees 4"):
        devices.pick_device("auto")


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_a_card_without_bfloat16_is_named(cpl, job, monkeypatch, dtype):
    fake_gpus(monkeypatch, 1, name="Tesla V100", capability=(7, 0))
    assert "Tesla V100 has no bfloat16: pass --dtype float32" in cpl.fails("train", **job, dtype=dtype)
    assert devices.pick_dtype("float32", torch.device("cuda")) == torch.float32


@pytest.mark.parametrize(
    ("name", "peak"), [("NVIDIA A100 80GB PCIe", 312), ("NVIDIA H100 PCIe", 756), ("NVIDIA RTX A1000", None)]
)
def test_a_cards_peak_is_known_by_its_name(monkeypatch, name, peak):
    fake_gpus(monkeypatch, 1, name=name)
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


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "eval", "translate"])
def test_ranks_that_read_different_copies_are_refused(tiny, tmp_path, command):
    rows = read_jsonl(DEMO["sft"])[:4]
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        write_jsonl(tmp_path / f"{rank}/corpus.jsonl", [*rows[:3], rows[3] | {"ref": "oui" * (1 + rank)}])
    prelude = f"import os, cplcore; os.chdir('{tmp_path}/' + os.environ['RANK'])"
    options = {"objective": "sft"} if command == "train" else {}
    job = {
        "model": tiny(),
        "data": "corpus.jsonl",
        "src_lang": "en",
        "tgt_lang": "fr",
        **options,
        "out": tmp_path / "out",
    }
    printed = finish(start(command, ranks=2, prelude=prelude, **job), None)
    assert printed.count("error: ranks 0 and 1 read different contents for --data") == 1 and not job["out"].exists()
