"""Comparing two training runs with each other, and one step with transformers and peft."""

from itertools import count

import pytest
import torch
from safetensors.torch import load_file

from cplcore.cli.options import TrainOptions
from cplcore.model.adapter import peft_tensors
from cplcore.model.model import Model
from cplcore.model.saved_weights import peft_token_rows
from cplcore.runtime.ranks import Ranks
from cplcore.settings import ModelSettings, TrainSettings
from cplcore.training.plan import with_run_defaults
from cplcore.training.run import build_trainer
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.library import groups_of
from tests.support.oracle import Oracle, example_pairs, write_peft_adapter
from tests.support.triton_on_a_cpu import ON_A_CPU

# These metrics follow from the speed, or from how a step was cut into passes.
_MACHINE_DEPENDENT = ("tokens", "teraflops", "mfu", "peak_memory_gb")


def weights(out):
    (path,) = [*out.glob("adapter/*.safetensors"), *out.glob("model/*.safetensors")]
    return load_file(path)


def read_metrics(out):
    return [
        {k: v for k, v in line.items() if not (k.startswith(_MACHINE_DEPENDENT) or k.endswith("_seconds"))}
        for line in read_jsonl(out / "metrics.jsonl")
    ]


def assert_identical(out, expected):
    assert read_metrics(out) == read_metrics(expected)
    torch.testing.assert_close(weights(out), weights(expected), atol=0, rtol=0)


def assert_equal_to_rounding(out, expected):
    """Compare the metrics that `expected` has. An earlier release may have written it, with fewer."""
    for line, expected_line in zip(read_metrics(out), read_metrics(expected), strict=True):
        assert {name: line[name] for name in expected_line} == pytest.approx(expected_line, rel=2e-4, abs=2e-5)
    # A step moves a weight by about the learning rate, 3e-3.
    torch.testing.assert_close(weights(out), weights(expected), atol=1e-4, rtol=0)


def signal_during(step, name, rank=0):
    """Return a prelude for `start`, by which that rank sends itself the signal at the start of its `step`-th step."""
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


# Each (backend, device) on which a step can run.
PLACES = [
    ("torch", "cpu"),
    pytest.param("triton", "cpu", marks=ON_A_CPU),
    *(pytest.param(backend, "cuda", marks=pytest.mark.gpu) for backend in ("torch", "triton")),
]


def trainer_and_step(folder, adapter, ranks, data, reference=None, **options):
    """Return a trainer, and all the data as one step. `reference` is the adapter that DPO compares with."""
    command = TrainOptions.checked({"model": str(folder), "data": data, "out": "unused"} | options)
    model, settings = Model(adapter=adapter, ranks=ranks, **command.given(ModelSettings)), command.part(TrainSettings)
    settings, groups = with_run_defaults(settings, model), groups_of(model.tokenizer, data, **options)
    model.check_kernels(not settings.lora_rank, settings.label_smoothing)
    trainer = build_trainer(model, settings)
    if reference:
        trainer.reference = trainer_and_step(folder, reference, ranks, data, **options)[0].logprobs(groups)
    return trainer, trainer.prepare(groups)


def assert_step_matches(model, tmp_path, expected_loss, device="cpu", tolerance=2e-5, pairs=None, rank=8, **settings):
    """Compare a LoRA step with `expected_loss(oracle)` and its gradients. Return the step's metrics and the oracle."""
    adapter = write_peft_adapter(model, tmp_path / "adapter", r=rank)
    data = write_jsonl(tmp_path / "pairs.jsonl", pairs or example_pairs(4))
    defaults = {"objective": "cpl", "data": data, "dtype": "float32", "max_grad_norm": 1e9}
    trainer, step = trainer_and_step(model, adapter, Ranks(device), **defaults | settings)
    metrics = trainer.finish(trainer.launch(step, lr=0.0))
    oracle = Oracle(model, adapter, torch.float64)
    assert_loss_and_gradients_match(trainer, metrics, oracle, expected_loss(oracle), tolerance)
    return metrics, oracle


def assert_loss_and_gradients_match(trainer, metrics, oracle, loss, tolerance=2e-5):
    loss.backward()
    expected = {n.replace(".default", ""): w.grad for n, w in oracle.model.named_parameters() if w.requires_grad}
    for weight in trainer.parallel.parameters:
        weight.data = weight.grad  # to read the gradients under PEFT's names
    ours = dict(peft_tensors(trainer.network))
    for rows in trainer.network.token_rows.values():
        rows.start, rows.scale = 0, 1 / rows.scale  # so that its values are the rows' gradient
    ours |= peft_token_rows(trainer.network)[1]
    assert metrics["loss"] == pytest.approx(loss.item(), rel=tolerance / 10)
    assert ours.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (ours[name].cpu() - gradient).norm() < tolerance * gradient.norm(), name


def scripted_metric(*scores):
    """Return a metric that gives these scores, one for each validation of one condition."""
    turns = count()

    def planned(sources, outputs, references):
        return [scores[next(turns)]] * len(outputs)

    return planned


def short_job(model, folder):
    """Return the options of a CPL run of 8 steps, on 25 pairs of 10 sentences."""
    data = write_jsonl(folder / "pairs.jsonl", example_pairs(10)[:25])
    return {"objective": "cpl", "model": model, "data": data, "batch_size": 8, "lr": 0.003, "device": "cpu"}
