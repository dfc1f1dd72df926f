import json
import os
from collections import defaultdict

import pytest

from tests.kernels.helpers import ROOT, python

A100_SHARED_BYTES = 163 * 1024
HEAD_KERNELS = {"logprobs_kernel", "logprobs_forward_backward_kernel", "logprobs_backward_kernel"}
PAIR_KERNELS = {"preference_kernel", "preference_backward_kernel"}
ATTENTION_KERNELS = {"attention_kernel", "query_gradient_kernel", "key_gradient_kernel", "decode_kernel"}
UNALIGNED_KERNELS = PAIR_KERNELS | {"block_weights_kernel", "byte_weights_kernel"}
LAYER_KERNELS = {
    "add_norm_kernel",
    "add_norm_backward_kernel",
    "rope_kernel",
    "rope_backward_kernel",
    "swiglu_kernel",
    "dequantize_kernel",
    "add_partial_sums_kernel",
}
OLDEST_TRITON = ROOT / ".venv/triton-3.6"  # `make test-all` puts it there


def with_triton(version):
    """Return the environment variables under which Python finds that release."""
    if version == "3.7":
        return {}
    if not OLDEST_TRITON.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Triton 3.6, which `make test-all` installs")
    return {"PYTHONPATH": os.pathsep.join([str(OLDEST_TRITON), str(ROOT / "kernels")])}


@pytest.mark.slow
@pytest.mark.parametrize(("version", "architecture"), [("3.7", 80), ("3.6", 90)])  # each takes over two minutes
def test_every_configuration_compiles_in_its_self_check_and_fits_the_card(version, architecture):
    epoch = ["--epoch"] if version == "3.7" else []
    report = json.loads(
        python("-m", "tests.kernels.compile_for_gpu", str(architecture), *epoch, **with_triton(version))
    )
    assert report["triton"].startswith(version)
    assert not report["unchecked"]  # for other numbers of rows, or at other addresses
    if epoch:
        assert report["steps"] > 80 and report["binaries_after_the_epoch"] == report["binaries_before_the_epoch"]
    kernels, spills = report["kernels"], defaultdict(list)
    assert {
        kernel["name"] for kernel in kernels
    } == HEAD_KERNELS | UNALIGNED_KERNELS | ATTENTION_KERNELS | LAYER_KERNELS
    for kernel in kernels:
        name, constants = kernel["name"], kernel["constants"]
        assert kernel["shared_bytes"] <= A100_SHARED_BYTES, kernel
        assert kernel["atomics"] == 0, kernel  # their order, and so the rounding, would change from run to run
        if name not in UNALIGNED_KERNELS and constants.get("VOCAB", 16) % 16 == 0:
            assert kernel["wide_loads"] > 0, kernel  # bandwidth depends on 16-byte loads
        if name not in ATTENTION_KERNELS:
            assert kernel["spilled_bytes"] == 0, kernel
        elif kernel["type"] != "*fp32":
            assert kernel["tensor_cores"], kernel
            spills[name, constants["D"], name == "decode_kernel" and constants["QUERIES"]].append(
                kernel["spilled_bytes"]
            )
    # A larger tile may spill a little and still win the timing.
    assert all(min(choices) == 0 and max(choices) <= 256 for choices in spills.values()), spills


@pytest.mark.slow
def test_the_oldest_tritons_interpreter_passes_every_self_check():
    selection = ["tests/kernels/common/test_self_check.py", "-m", "not gpu", "-k", "sound_kernels"]
    assert "12 passed" in python("-m", "pytest", "-q", *selection, **with_triton("3.6"))
