"""The packed loss and its gradients, against transformers and peft one sequence at a time."""

import pytest
import torch

from cplcore.api import join_ranks
from cplcore.cli.options import TrainOptions
from cplcore.model.adapter import peft_tensors
from cplcore.model.model import Model
from cplcore.model.tensors import full_tensor
from cplcore.runtime.ranks import Ranks
from cplcore.settings import ModelSettings, TrainSettings
from cplcore.training.plan import with_run_defaults
from cplcore.training.run import build_trainer
from tests.support.commands import finish, read_jsonl, shared, start, write_jsonl
from tests.support.library import groups_of
from tests.support.oracle import Oracle, example_pairs, write_peft_adapter
from tests.support.tiny_models import DEMO, SMOLLM
from tests.support.triton_on_a_cpu import INTERPRETED, ON_A_CPU

PAIRS = example_pairs(4)
PLACES = [
    ("torch", "cpu"),
    pytest.param("triton", "cpu", marks=ON_A_CPU),
    *(pytest.param(backend, "cuda", marks=pytest.mark.gpu) for backend in ("torch", "triton")),
]


def first_step(folder, adapter, ranks, data, reference=None, **options):
    """`reference` is the adapter that DPO is to compare with."""
    verb = TrainOptions.checked({"model": str(folder), "data": data, "out": "unused"} | options)
    model, settings = Model(adapter=adapter, ranks=ranks, **verb.given(ModelSettings)), verb.part(TrainSettings)
    settings, groups = with_run_defaults(settings, model), groups_of(model.tokenizer, data, **options)
    model.check_kernels(not settings.lora_rank, settings.label_smoothing)
    trainer = build_trainer(model, settings)
    if reference:
        trainer.reference = first_step(folder, reference, ranks, data, **options)[0].logprobs(groups)
    return trainer, trainer.prepare(groups)


def assert_step_matches(model, tmp_path, expected_loss, device="cpu", tolerance=2e-5, pairs=PAIRS, rank=8, **settings):
    adapter = write_peft_adapter(model, tmp_path / "adapter", r=rank)
    data = write_jsonl(tmp_path / "pairs.jsonl", pairs)
    usual = {"objective": "cpl", "data": data, "dtype": "float32", "max_grad_norm": 1e9}
    trainer, step = first_step(model, adapter, Ranks(device), **usual | settings)
    figures = trainer.finish(trainer.launch(step, lr=0.0))

    oracle = Oracle(model, adapter, torch.float64)
    loss = expected_loss(oracle)
    loss.backward()
    expected = {n.replace(".default", ""): w.grad for n, w in oracle.model.named_parameters() if w.requires_grad}
    for weight in trainer.parallel.parameters:
        weight.data = weight.grad  # to read the gradients under PEFT's names
    ours = dict(peft_tensors(trainer.packed_pass.network))
    assert figures["loss"] == pytest.approx(loss.item(), rel=tolerance / 10)
    assert ours.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (ours[name].cpu() - gradient).norm() < tolerance * gradient.norm(), name
    return figures, oracle


@pytest.mark.parametrize(("backend", "device"), PLACES)
@pytest.mark.parametrize(
    ("family", "preset", "rank"), [("llama", "paper", 8), ("qwen2", "released", 4), ("qwen3", "paper", 8)]
)
def test_loss_and_every_gradient(tiny, tmp_path, family, preset, rank, backend, device):
    """At rank 4, the MLP's low-rank terms do not go through the SwiGLU kernel."""
    options = {"preset": preset, "rank": rank, "backend": backend, "activation_checkpointing": family == "llama"}
    assert_step_matches(tiny(family), tmp_path, lambda oracle: oracle.step_loss(PAIRS, preset), device, **options)


def of_kinds(*kinds):
    return [pair for pair in PAIRS if pair["kind"] in kinds]


VARIATIONS = {
    "one sentence a micro-batch": ({"micro_batch_tokens": 1}, PAIRS, {}),
    "checkpointing": ({"activation_checkpointing": True}, PAIRS, {}),
    "single pairs": ({"shuffle": "pairs"}, PAIRS, {}),
    "runs": ({"shuffle": "runs"}, PAIRS, {}),
    "summed nll": ({"nll": "sum", "beta": 0.03}, PAIRS, {"nll": "sum", "beta": 0.03}),
    "no nll": ({"nll": "none"}, PAIRS, {"nll": "none"}),
    "weights": ({"weight_ctx": 0.5, "weight_cross_best": 3}, PAIRS, {"weights": {"ctx": 0.5, "cross-best": 3}}),
    "a kind switched off": (
        {"weight_cross_worst": 0, "preset": "released"},
        of_kinds("sent", "ctx", "cross-best"),
        {"preset": "released"},
    ),
    "cpo": ({"objective": "cpo"}, of_kinds("sent", "ctx"), {}),
    "cpo under one condition": ({"objective": "cpo", "condition": "ctx"}, of_kinds("ctx"), {}),
}


@pytest.mark.parametrize("variation", VARIATIONS)
def test_variations(tiny, tmp_path, variation):
    settings, pairs, expected = VARIATIONS[variation]
    figures, _ = assert_step_matches(tiny(), tmp_path, lambda oracle: oracle.step_loss(pairs, **expected), **settings)
    assert figures["pairs"] == len(pairs)


def test_the_figures_of_each_kind(tiny, tmp_path):
    figures, oracle = assert_step_matches(tiny(), tmp_path, lambda oracle: oracle.step_loss(PAIRS))
    for kind, terms in oracle.pair_terms(PAIRS).items():
        expected = [*terms.mean(0).tolist(), (terms[:, 2] > 0).float().mean().item(), len(terms)]
        ours = [figures[f"{kind}/{name}"] for name in ("loss", "nll", "margin", "accuracy", "pairs")]
        assert ours == pytest.approx(expected, abs=1e-4)


def test_sft_is_the_mean_over_the_steps_answer_tokens(tiny, tmp_path):
    first, second = read_jsonl(DEMO["sft"])[:2]
    sent = (
        "Translate the text enclosed in triple quotes from English into French without any explanation.\n"
        'English: """{}"""'
    )
    ctx = "[English]:{}\nGiven the provided context, translate the following English sentence to French.\n[English]:{}"
    examples = [(sent.format(row["src"]), row["ref"]) for row in (first, second)]
    examples += [(ctx.format("", first["src"]), first["ref"]), (ctx.format(first["src"], second["src"]), second["ref"])]
    assert_step_matches(
        tiny(),
        tmp_path,
        lambda oracle: -torch.cat([oracle.logprobs(*example) for example in examples]).mean(),
        objective="sft",
        data=write_jsonl(tmp_path / "corpus.jsonl", [first, second]),
        src_lang="en",
        tgt_lang="fr",
        micro_batch_tokens=1,
    )


@pytest.mark.parametrize(
    ("family", "backend"),
    [("llama", "torch"), ("qwen2", "torch"), ("qwen3", "torch"), pytest.param("qwen3", "triton", marks=INTERPRETED)],
)
def test_every_gradient_of_full_fine_tuning(tiny, tmp_path, family, backend):
    data = write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    settings = {"lora_rank": 0, "max_grad_norm": 1e9, "micro_batch_tokens": 1, "backend": backend}
    oracle = Oracle(tiny(family), dtype=torch.float64)
    oracle.step_loss(PAIRS).backward()
    with join_ranks("cpu", sharded=True) as ranks:
        trainer, step = first_step(tiny(family), None, ranks, data, objective="cpl", **settings)
        trainer.launch(step, lr=0.0)
        for weight, parts in trainer.packed_pass.network.checkpoint_layout():
            expected = torch.cat([oracle.model.get_parameter(name).grad for name in parts])
            assert (full_tensor(weight.grad) - expected).norm() < 2e-5 * expected.norm(), parts


@pytest.mark.parametrize(("backend", "device"), PLACES)
def test_bfloat16_is_right_to_its_precision(tiny, tmp_path, backend, device):
    tolerance = 0.3 if (backend, device) == ("triton", "cpu") else 0.1  # the interpreter truncates, and never rounds up
    settings = {"dtype": "bfloat16", "backend": backend}
    assert_step_matches(tiny(), tmp_path, lambda oracle: oracle.step_loss(PAIRS), device, tolerance, **settings)


@pytest.mark.parametrize(("backend", "device"), PLACES[1::2])
@pytest.mark.slow
def test_the_fused_layers_under_checkpointing_and_in_several_passes(tiny, tmp_path, backend, device):
    settings = {"backend": backend, "activation_checkpointing": True, "micro_batch_tokens": 300}
    assert_step_matches(tiny(), tmp_path, lambda oracle: oracle.step_loss(PAIRS), device, **settings)


def test_products_through_onednn_give_the_same_step(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("cpl_kernels._common.matmul.prefers_onednn", torch.backends.mkldnn.is_available)
    assert_step_matches(tiny("qwen2"), tmp_path, lambda oracle: oracle.step_loss(PAIRS))


@pytest.mark.parametrize(("preset", "loss"), [("paper", 15.66802), ("released", 3.92926)])
def test_the_right_answers_on_a_real_model(cpl, tmp_path, preset, loss):
    data = write_jsonl(tmp_path / "pairs.jsonl", read_jsonl(shared("cpl-wmt22/pairs.jsonl"))[:8])
    cpl("train", objective="cpl", model=SMOLLM, data=data, preset=preset, max_steps=1, dtype="float32", out=tmp_path)
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["loss"] == pytest.approx(loss, abs=1e-4)


def test_the_backend_flag_alone_starts_the_interpreter(tiny, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", PAIRS[:2])
    options = {"objective": "cpl", "backend": "triton", "device": "cpu", "max_steps": 1}
    assert "interpreter" in finish(start("train", model=tiny(), data=data, out=tmp_path, **options))
    expected = Oracle(tiny()).step_loss(PAIRS[:2]).item()
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["loss"] == pytest.approx(expected, rel=1e-5)
