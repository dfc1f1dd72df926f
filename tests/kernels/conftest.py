"""Each test that takes `where` runs on both backends, on the CPU and on a GPU."""

from unittest.mock import patch

import pytest

from tests.kernels.helpers import Where
from tests.support.triton_on_a_cpu import ON_A_CPU


@pytest.fixture(
    scope="session",
    params=[
        Where("torch", "cpu"),
        pytest.param(Where("triton", "cpu"), marks=ON_A_CPU),
        pytest.param(Where("torch", "cuda"), marks=pytest.mark.gpu),
        pytest.param(Where("triton", "cuda"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def where(request):
    return request.param


@pytest.fixture(autouse=True)
def default_tiles(monkeypatch):
    """Timing would compile each of these tests' many shapes several times. One test goes through every tile size."""
    from cpl_kernels._common import self_check, tuning
    from cpl_kernels.attention import triton_kernels

    # The tests get a GPU's tiles in the interpreter too. The self-checks before them keep its large, quicker ones.
    large_tiles = patch.object(triton_kernels, "_INTERPRETER_TILES", triton_kernels._INTERPRETER_TILES)
    monkeypatch.setattr(self_check, "require_agreement", large_tiles(self_check.require_agreement))
    monkeypatch.setattr(triton_kernels, "_INTERPRETER_TILES", None)
    monkeypatch.setattr(tuning, "_can_time", lambda tensor: False)


@pytest.fixture(params=[pytest.param("cpu", marks=ON_A_CPU), pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_device(request):
    return request.param
