"""Plain PyTorch formulas, which the tests run in float64, and ways to compare the kernels with them."""

import os
import random
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from cpl_kernels._common import backends
from tests.support.triton_on_a_cpu import IS_INTERPRETED

ROOT = Path(__file__).resolve().parents[2]
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def pairwise(first, second):
    """Return cases of `(dtype, *first[i], *second[j])` in which every two values meet, if each list has three."""
    return [(FLOATS[(i + j) % 3], *a, *b) for i, a in enumerate(first) for j, b in enumerate(second)]


class Where(NamedTuple):
    """The backend and the device that a test runs on."""

    backend: str
    device: str

    def randn(self, *shape, seed=0, dtype=torch.float32):
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(self.device, dtype)

    def randint(self, high, *shape, seed=0):
        return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed)).to(self.device)

    def tensor(self, values):
        return torch.tensor(values, device=self.device)

    def rounding(self, dtype):
        """Return the largest relative error of one store. Triton's interpreter truncates to bfloat16."""
        truncates = IS_INTERPRETED and self == ("triton", "cpu") and dtype == torch.bfloat16
        return torch.finfo(dtype).eps * (1 if truncates else 0.5)


def plain_gather(logits, targets, temperature=1.0, label_smoothing=0.0):
    scaled = logits.to(torch.promote_types(logits.dtype, torch.float32)).reshape(-1, logits.shape[-1]) / temperature
    losses = F.cross_entropy(scaled, targets.reshape(-1).long(), reduction="none", label_smoothing=label_smoothing)
    return -losses.view(targets.shape)


def plain_linear(hidden, weight, targets, bias=None, softcap=None, **options):
    logits = F.linear(hidden, weight, bias)
    return plain_gather(softcap * torch.tanh(logits / softcap) if softcap else logits, targets, **options)


def plain_preference(
    logprobs, chosen, rejected, beta=0.1, weights=1.0, margin=0.0, label_smoothing=0.0, reference=None
):
    rewards = logprobs if reference is None else logprobs - reference
    z = beta * (rewards[chosen] - rewards[rejected]) - margin
    return weights * F.binary_cross_entropy_with_logits(z, torch.full_like(z, 1 - label_smoothing), reduction="none")


def branching_sequences(count, longest, seed):
    """Each sequence branches off an earlier one anywhere, so ancestors lie scattered over many tiles."""
    rng, sequences = random.Random(seed), [[]]
    for _ in range(count):
        stem = rng.choice(sequences)
        sequences.append(stem[: rng.randint(0, len(stem))] + rng.choices(range(99), k=rng.randint(1, longest)))
    return sequences


def run(function, inputs, grad_output, dtype=None):
    """Return the function's value, then its gradient by each input. The inputs are cast to `dtype`, if given."""
    leaves = [tensor.detach().to(dtype or tensor.dtype).requires_grad_() for tensor in inputs]
    value = function(*leaves)
    return value.detach(), *torch.autograd.grad(value, leaves, grad_output.to(value.dtype))


def misaligned(tensor):
    """Return a copy that starts one number past an aligned address."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def error(actual, exact):
    assert actual.shape == exact.shape
    return float((actual.double() - exact).norm() / exact.norm())


def assert_close(actual, exact, tolerance=1e-5):
    """Compare the results of `run`, relative to each tensor's largest entry."""
    for got, wanted in zip(actual, exact, strict=True):
        largest = float(wanted.nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
        torch.testing.assert_close(got.double(), wanted.double(), rtol=0, atol=tolerance * largest + 1e-6 * tolerance)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def forget_checks():
    backends._checked_triton.cache_clear()
    backends._triton_or_fallback.cache_clear()


def python(*arguments, cwd=ROOT, **variables):
    """Run a fresh Python without Triton's interpreter, and return what it printed."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
