"""Comparing what two training runs left behind."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.commands import read_jsonl

# What follows from the speed, or from how a step was cut into passes.
_OF_THE_MACHINE = ("tokens", "teraflops", "mfu", "peak_memory_gb")


def weights(out):
    (path,) = [*out.glob("adapter/*.safetensors"), *out.glob("model/*.safetensors")]
    return load_file(path)


def figures(out):
    return [
        {k: v for k, v in line.items() if not k.startswith(_OF_THE_MACHINE)}
        for line in read_jsonl(out / "metrics.jsonl")
    ]


def assert_identical(out, expected):
    assert figures(out) == figures(expected)
    torch.testing.assert_close(weights(out), weights(expected), atol=0, rtol=0)


def assert_equal_to_rounding(out, expected):
    """In the figures of `expected`, which may be the release's, and so have fewer."""
    for line, expected_line in zip(figures(out), figures(expected), strict=True):
        assert {name: line[name] for name in expected_line} == pytest.approx(expected_line, rel=2e-4, abs=2e-5)
    # A step moves a weight by about the learning rate, 3e-3.
    torch.testing.assert_close(weights(out), weights(expected), atol=1e-4, rtol=0)


def signal_during(step, name, rank=0):
    """A prelude for `start`: that rank sends itself the signal at the start of its `step`-th step."""
    return f"""
import itertools, os, signal
from cplcore.training.trainer import Trainer
launch, steps = Trainer.launch, itertools.count(1)
def signalled(*arguments, **options):
    if next(steps) == {step} and os.environ.get("RANK", "0") == "{rank}":
        os.kill(os.getpid(), signal.{name})
    return launch(*arguments, **options)
Trainer.launch = signalled
"""
