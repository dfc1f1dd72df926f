"""Compare a Triton kernel with its PyTorch reference, at the caller's sizes, before trusting a GPU and its compiler.

Each operation's `reference.py` has a `check_*` function that says what to compare. A check's inputs are the same on
every machine, bit for bit, so the tests on a CPU show how much of its tolerance it needs. A GPU first runs each check
on a `large` input, to time its tile sizes. Those results are not compared.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

FLOAT32_TOLERANCE = 1e-4
Run = Callable[..., Sequence[Tensor]]  # takes a backend's module and the inputs, and returns the results


class Comparison(NamedTuple):
    name: str
    run: Run
    inputs: Sequence[Tensor]  # the reference gets these in float64
    error: Callable[[Tensor, Tensor], Tensor]  # returns a result's errors, as fractions of the tolerance

    def worst_error(self, actual: Sequence[Tensor], reference: ModuleType) -> float:
        expected = self.run(reference, *(tensor.double() for tensor in self.inputs))
        errors = [self.error(got, wanted).max() for got, wanted in zip(actual, expected, strict=True)]
        return float(torch.stack(errors).max())


Check = Callable[..., Iterator[Comparison]]  # takes the device, `large` and the kernel's variant


def require_agreement(
    check: Check, triton_kernels: ModuleType, reference: ModuleType, device: torch.device, *variant: Hashable
) -> None:
    # Leave the caller's modes: a check may run in the middle of inference, or of a checkpointed layer.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        if _is_timed(device):
            for comparison in check(device, True, *variant):
                comparison.run(triton_kernels, *comparison.inputs)
        for comparison in check(device, False, *variant):
            actual = comparison.run(triton_kernels, *comparison.inputs)
            if not comparison.worst_error(actual, reference) <= 1:
                raise RuntimeError(
                    f"cpl_kernels failed its self-check on {device}: Triton and PyTorch disagree on the "
                    f'{comparison.name} in {actual[0].dtype}. Pass backend="torch", and please report your '
                    "GPU and Triton version."
                )


def _is_timed(device: torch.device) -> bool:
    return device.type == "cuda"


def random_tensors(
    shapes: Sequence[Sequence[int]], device: torch.device, dtype: torch.dtype, seed: int = 0
) -> list[Tensor]:
    """Return random numbers of variance 1, and leave the caller's random state alone.

    They are uniform and drawn on the host: a GPU has another generator, and `randn` rounds by the processor.
    """
    generator = torch.Generator("cpu").manual_seed(seed)
    drawn = (torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes)
    return [uniform.sub_(0.5).mul_(12**0.5).to(dtype).to(device) for uniform in drawn]


def compare_vectors(name: str, run: Run, inputs: list[Tensor], min_tolerance: float = FLOAT32_TOLERANCE) -> Comparison:
    """Compare with the reference in float64, vector by vector, so that one wrong tile shows."""
    error = partial(_vector_errors, eps=torch.finfo(inputs[0].dtype).eps, min_tolerance=min_tolerance)
    return Comparison(name, run, inputs, error)


def _vector_errors(got: Tensor, exact: Tensor, eps: float, min_tolerance: float) -> Tensor:
    widening = max(1, 8 / exact.shape[-1] ** 0.5)  # in a short vector, the errors do not average out
    tolerance, norms = max(min_tolerance, widening * 4 * eps), exact.norm(dim=-1)
    # A vector that nearly cancels may be off by as much as an average one.
    return (got - exact).norm(dim=-1) / (tolerance * (norms + norms.mean().clamp_min(1e-2)))


def compare_entries(name: str, run: Run, atol: float) -> Comparison:
    """Compare with the reference in the same dtype, entry by entry. `run` brings its inputs with it."""
    return Comparison(name, run, (), partial(_entry_errors, atol=atol))


def _entry_errors(got: Tensor, wanted: Tensor, atol: float) -> Tensor:
    rtol = max(FLOAT32_TOLERANCE, 3 * torch.finfo(wanted.dtype).eps)
    return (got.float() - wanted.float()).abs() / (atol + rtol * wanted.float().abs())
