"""Which build of torch `make` takes. Stand-ins play nvidia-smi and the installers."""

import os
import shutil
import subprocess
from itertools import pairwise

import pytest

from tests.support.commands import ROOT

PYTHON = """#!/bin/sh
echo "$@" >> calls
if [ "$2" = venv ]; then mkdir -p "$3/bin" && cp "$0" "$3/bin/python" && cp "$0" "$3/bin/uv"; fi
"""


@pytest.fixture
def make(tmp_path):
    """Returns the builds that one call of `make` asked for."""
    for name in ("Makefile", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "requirements", tmp_path / "requirements")

    def make(*arguments, nvidia_smi="exit 127"):
        for name, text in {"python3": PYTHON, "nvidia-smi": f"#!/bin/sh\n{nvidia_smi}\n", "calls": ""}.items():
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        subprocess.run(["make", *arguments], cwd=tmp_path, env=environment, check=True, capture_output=True)
        words = (tmp_path / "calls").read_text().split()
        return [build for flag, build in pairwise(words) if flag == "--torch-backend"]

    return make


@pytest.mark.parametrize(
    ("nvidia_smi", "builds"),
    [
        ("echo 535.183.01; echo 535.183.01", ["cu126"] * 2),
        ("echo 580.65.06", []),
        ("echo NVIDIA-SMI has failed; exit 9", []),
        ("exit 127", []),
    ],
)
def test_an_old_driver_gets_the_build_for_cuda_12_in_both_environments(make, tmp_path, nvidia_smi, builds):
    assert make("dev", "peers", nvidia_smi=nvidia_smi) == builds
    assert "--editable" in (tmp_path / "calls").read_text()


def test_a_named_build_replaces_the_installed_one_and_then_stays(make, tmp_path):
    assert make("install") == []
    for build in ("cu126", "cu130", "cu126"):
        assert make("install", f"TORCH_BACKEND={build}") == [build]
    for nvidia_smi in ("echo 535.183.01", "exit 127"):  # on a compute node, then on a login node
        make("install", nvidia_smi=nvidia_smi)
        assert not (tmp_path / "calls").read_text()
