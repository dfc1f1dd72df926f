"""`make gpu-check` itself, on a CPU."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.gpu_check import PARTS, Part
from tests.support.commands import ROOT

CPU = torch.device("cpu")
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


def python_part(code, is_benchmark=False):
    return Part("", f'-c "{code}"', is_benchmark)


@pytest.mark.slow
def test_the_other_parts_run_after_a_failure_or_a_time_limit(tmp_path, capsys):
    out = tmp_path / "check.json"
    parts = {
        "failing": python_part(
            "import os; print(os.environ['HF_HUB_OFFLINE'], os.getenv('TRITON_INTERPRET')); exit(3)"
        ),
        "hanging": python_part("import signal; print('so far'); signal.pause()"),
        # What it finds in the result file was written before it began.
        "reading": python_part(f"import shutil, sys; shutil.copy('{out}', sys.argv[2])", is_benchmark=True),
    }
    assert not gpu_check.run_parts(parts, 4, CPU, out)
    assert gpu_check.run_parts({"later": python_part("pass")}, 60, CPU, out)
    records = json.loads(out.read_text())["parts"]
    assert [record["verdict"] for record in records.values()] == ["FAILED", "OUT OF TIME", "rehearsed", "rehearsed"]
    assert (records["failing"]["output"], records["hanging"]["output"]) == ("1 None\n", "so far\n")
    assert list(records["reading"]["result"]["parts"]) == ["failing", "hanging"]
    assert "attention: not run" in capsys.readouterr().out


def test_a_worker_outside_the_process_group_is_ended_with_its_part():
    code = "import subprocess; print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)"
    status = Path("/proc", gpu_check.run_python(["-c", code], 60)["output"].strip(), "cmdline")
    for _ in range(100):
        if not (status.exists() and status.read_bytes()):
            return
        time.sleep(0.1)
    pytest.fail("the worker lives on")


def test_every_file_of_gpu_tests_is_in_a_part():
    chosen = [word for part in PARTS.values() for word in part.command.split() if word.startswith("tests/")]
    for path in ROOT.glob("tests/**/test_*.py"):
        name = str(path.relative_to(ROOT))
        needs_gpu = "mark.gpu" in (text := path.read_text()) or "PLACES" in text
        assert path == Path(__file__) or not needs_gpu or name.startswith(tuple(chosen)), name


@without_gpu
def test_without_a_gpu_it_says_so():
    done = subprocess.run(
        ["make", "gpu-check", "PARTS=layers", f"PYTHON={sys.executable}"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode and "error: a GPU is needed" in done.stderr


@without_gpu
@pytest.mark.slow
def test_every_part_in_rehearsal(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--out", tmp_path / "check.json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    records = json.loads((tmp_path / "check.json").read_text())["parts"]
    assert list(records) == list(PARTS)
    assert all(" skipped" in records[name]["output"] for name in PARTS if not PARTS[name].is_benchmark)

    attention, ranks, generation = (records[f"time-{name}"]["result"] for name in ("attention", "ranks", "generation"))
    errors = [row["largest_error"] for name, row in attention["contenders"].items() if name != "flex_attention"]
    assert len(errors) == 4 and max(errors) < 1e-5
    assert "scaling" in ranks and len(ranks["systems"]["ours"]["packed_tokens_by_rank"]) == 2
    assert generation["8 samples"].keys() >= {"ours", "transformers"} <= generation["greedy"].keys()

    pipeline = records["time-pipeline"]["result"]
    paper, strided = (pipeline["windows"][name] for name in ("paper", "strided"))
    assert list(paper["seconds"]) == ["SFT", "sampling", "scoring", "CPL", "evaluation", "all stages"]
    assert paper["work"]["pairs"] == strided["work"]["pairs"] == round(16_506 * 0.002) and pipeline["ranks"] == 2
    assert paper["work"]["tokens a sample"] == pytest.approx(48, rel=0.2)
    assert strided["work"]["SFT tokens"] < paper["work"]["SFT tokens"]
