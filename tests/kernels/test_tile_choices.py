"""The compiled kernels' self-checks at real models' sizes, with each tile size that a GPU may choose."""

import pytest
import torch

from benchmarks import families
from benchmarks.support import models
from cpl_kernels._common import self_check, tuning
from cplcore.model.backends import Workload, choose_kernels
from cplcore.runtime.ranks import Ranks
from tests.kernels.helpers import forget_checks
from tests.support.triton_on_a_cpu import SIMULATED

MAX_CHOICES = 3
# Between them, they reach every table of tile sizes.
MODELS = {
    "Qwen3-8B": (models.SHAPES["Qwen3-8B"], torch.bfloat16),
    "Gemma 2 2B": (families.MODELS["Gemma 2 2B"], torch.bfloat16),
    "tiny": (models.SHAPES["tiny"], torch.float32),
}


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=SIMULATED), pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", MODELS)
def test_every_choice_passes_with_half_its_tolerance_to_spare(monkeypatch, name, device):
    (shape, dtype), errors, worst_error = MODELS[name], {}, self_check.Comparison.worst_error

    def record_error(comparison, *arguments):
        error = worst_error(comparison, *arguments)
        errors[comparison.name] = max(error, errors.get(comparison.name, 0))
        return error

    def choose(name, choices, run):
        assert len(choices) <= MAX_CHOICES
        return choices[number % len(choices)]

    monkeypatch.setattr(self_check.Comparison, "worst_error", record_error)
    monkeypatch.setattr(tuning, "_can_time", lambda tensor: True)
    monkeypatch.setattr(tuning, "_identity", lambda kernel, device: "")
    monkeypatch.setattr(tuning, "_fastest", choose)
    for number in range(MAX_CHOICES):  # noqa: B007
        monkeypatch.setattr(tuning, "_chosen", {})
        forget_checks()
        choose_kernels("triton", Workload(models.shape_config(shape), dtype, quantized=True), Ranks(device))
    forget_checks()
    assert len(errors) == 11 and max(errors.values()) <= 0.5, errors
