"""The settings that libraries read once at import, so each test needs a new process."""

import os
import subprocess
import sys

import pytest
import torch

from cpl_kernels.layers import can_pack
from tests.support.commands import ROOT

MANY_SHAPES = """
import cplcore, psutil, torch
from cpl_kernels._common.matmul import linear, pack_weight
weights = [pack_weight(torch.ones(size, 128)) for size in (128, 256)]
for rows in range(600, 100, -1):
    for weight in weights:
        linear(torch.ones(rows, 128), weight)
    if rows % 100 == 1:
        print(psutil.Process().memory_info().rss // 2**20)
"""


def run_python(code, **settings):
    ours = "GOMP_SPINCOUNT", "OMP_WAIT_POLICY", "LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
    environment = {name: value for name, value in os.environ.items() if name not in ours} | settings
    return subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True, check=True
    )


@pytest.mark.slow
@pytest.mark.skipif(not can_pack(torch.ones(1)), reason="needs oneDNN on x86")
def test_memory_levels_off_over_many_shapes_and_waiting_threads_soon_sleep():
    done = run_python(MANY_SHAPES, OMP_NUM_THREADS="1", OMP_DISPLAY_ENV="verbose")
    megabytes = list(map(int, done.stdout.split()))
    assert megabytes[-1] - megabytes[0] < 25 and "GOMP_SPINCOUNT = '1000'" in done.stderr


@pytest.mark.parametrize(
    ("variables", "spins"), [({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, "None")]
)
def test_a_users_wait_setting_is_kept(variables, spins):
    assert run_python("import cplcore, os; print(os.getenv('GOMP_SPINCOUNT'))", **variables).stdout.strip() == spins
