"""Products on a CPU through oneDNN."""

import pytest
import torch
import torch.nn.functional as F

from cpl_kernels import linear_logprobs
from cpl_kernels._common import matmul
from tests.kernels.helpers import Where, assert_close, plain_linear, run


@pytest.fixture
def onednn(monkeypatch):
    """Act as a processor that prefers oneDNN. The returned list gains an entry for each product."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of PyTorch has no oneDNN")
    calls, product = [], torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    monkeypatch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", lambda *arguments: calls.append(1) or product(*arguments)
    )
    return calls


@pytest.mark.parametrize("rows", [0, 1, 37])
def test_products_through_onednn(onednn, rows):
    cpu = Where("torch", "cpu")
    inputs, grad_output = [cpu.randn(rows, 24), cpu.randn(40, 24, seed=1), cpu.randn(40, seed=2)], cpu.randn(rows, 40)
    assert_close(run(matmul.linear, inputs, grad_output), run(F.linear, inputs, grad_output, torch.float64))
    assert len(onednn) == (3 if rows else 0)


def test_the_head_through_onednn(onednn):
    cpu = Where("torch", "cpu")
    inputs, targets = [cpu.randn(5, 16), cpu.randn(16, 37, seed=1), cpu.randn(74, seed=2)], cpu.randint(37, 5)

    def strided(head):
        return lambda hidden, weight, bias: head(hidden[:, ::2], weight[::2].T, targets, bias=bias[::2])

    exact = run(strided(plain_linear), inputs, cpu.randn(5), torch.float64)
    assert_close(run(strided(linear_logprobs), inputs, cpu.randn(5)), exact)
    assert len(onednn) == 3


@pytest.mark.parametrize(
    ("vendor", "capability", "expected"),
    [("AuthenticAMD", "AVX512", True), ("AuthenticAMD", "AVX2", False), ("GenuineIntel", "AVX512", False)],
)
def test_the_processor_alone_picks_the_library(monkeypatch, tmp_path, vendor, capability, expected):
    (tmp_path / "cpuinfo").write_text(f"vendor_id\t: {vendor}\n")
    monkeypatch.setattr(matmul, "Path", lambda _: tmp_path / "cpuinfo")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert matmul.prefers_onednn.__wrapped__() == (expected and torch.backends.mkl.is_available())
