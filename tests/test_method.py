"""A step's loss and every gradient, against transformers and peft in float64, one sequence at a time."""

import pytest
import torch
import torch.nn.functional as F

from cplcore.api import join_ranks
from cplcore.method import KINDS
from cplcore.model.tensors import full_tensor
from cplcore.runtime.ranks import Ranks
from tests.support.commands import finish, read_jsonl, shared, start, write_jsonl
from tests.support.oracle import Oracle, example_pairs, write_peft_adapter
from tests.support.tiny_models import DEMO, SMOLLM
from tests.support.training import PLACES, assert_step_matches, short_job, trainer_and_step
from tests.support.triton_on_a_cpu import INTERPRETED

PAIRS = example_pairs(4)
FEW_PAIRS = example_pairs(2)  # all four kinds, in unequal numbers. Triton's interpreter is slow


@pytest.mark.parametrize(("backend", "device"), PLACES)
@pytest.mark.parametrize(
    ("family", "preset", "rank"), [("llama", "paper", 8), ("qwen2", "released", 4), ("qwen3", "paper", 8)]
)
def test_loss_and_every_gradient(tiny, tmp_path, family, preset, rank, backend, device):
    """At rank 4, the MLP's low-rank terms do not go through the SwiGLU kernel."""
    options = {"preset": preset, "rank": rank, "backend": backend, "activation_checkpointing": family == "llama"}
    pairs = FEW_PAIRS if (backend, device) == ("triton", "cpu") and family != "qwen3" else PAIRS
    assert_step_matches(tiny(family), tmp_path, lambda o: o.step_loss(pairs, preset), device, pairs=pairs, **options)


def pairs_with_kinds(*kinds):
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
        pairs_with_kinds("sent", "ctx", "cross-best"),
        {"preset": "released"},
    ),
    "cross pairs under one prompt": (
        {"cross_prompt": "chosen"},
        [pair | {"rejected_prompt": pair["chosen_prompt"]} for pair in PAIRS],
        {},
    ),
    "cpo": ({"objective": "cpo"}, pairs_with_kinds("sent", "ctx"), {}),
    "cpo under one condition": ({"objective": "cpo", "condition": "ctx"}, pairs_with_kinds("ctx"), {}),
}


@pytest.mark.parametrize("variation", VARIATIONS)
def test_the_options_of_the_loss(tiny, tmp_path, variation):
    settings, pairs, expected = VARIATIONS[variation]
    metrics, _ = assert_step_matches(tiny(), tmp_path, lambda oracle: oracle.step_loss(pairs, **expected), **settings)
    assert metrics["pairs"] == len(pairs)


def test_the_metrics_of_each_kind(tiny, tmp_path):
    metrics, oracle = assert_step_matches(tiny(), tmp_path, lambda oracle: oracle.step_loss(PAIRS))
    for kind, rows in oracle.pair_terms(PAIRS).items():
        expected = [*rows.mean(0).tolist(), (rows[:, 2] > 0).float().mean().item(), len(rows)]
        ours = [metrics[f"{kind}/{name}"] for name in ("loss", "nll", "margin", "accuracy", "pairs")]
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


def test_the_known_losses_of_a_real_model(cpl, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", read_jsonl(shared("cpl-wmt22/pairs.jsonl"))[:8])
    cpl("train", objective="cpl", model=SMOLLM, data=data, preset="paper", max_steps=1, dtype="float32", out=tmp_path)
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["loss"] == pytest.approx(15.66802, abs=1e-4)
    trainer, step = trainer_and_step(SMOLLM, None, Ranks("cpu"), data, objective="cpl", preset="released")
    assert trainer.validate(step.groups)["loss"] == pytest.approx(3.92926, abs=1e-4)


# ---- The baselines, SimPO and DPO ----


def pair_logprobs(oracle, pair):
    return [oracle.logprobs(pair[f"{side}_prompt"], pair[side]) for side in ("chosen", "rejected")]


def assert_pair_loss_matches(model, tmp_path, pair_loss, device, **options):
    """The step's loss must be the sum of each kind's mean of `pair_loss(oracle, pair)`."""

    def step_loss(oracle):
        by_kind = [[pair_loss(oracle, pair) for pair in FEW_PAIRS if pair["kind"] == kind] for kind in KINDS]
        return sum(torch.stack(losses).mean() for losses in by_kind)

    return assert_step_matches(model, tmp_path, step_loss, device, pairs=FEW_PAIRS, **options)


@pytest.mark.parametrize(("backend", "device"), PLACES)
def test_simpo_and_its_gradients(tiny, tmp_path, backend, device):
    def pair_loss(oracle, pair):
        chosen, rejected = pair_logprobs(oracle, pair)
        return -F.logsigmoid(2 * (chosen.mean() - rejected.mean()) - 0.7)

    options = {"loss": "simpo", "beta": 2, "target_margin": 0.7, "backend": backend}
    metrics, oracle = assert_pair_loss_matches(tiny(), tmp_path, pair_loss, device, **options)
    both = [pair_logprobs(oracle, pair) for pair in FEW_PAIRS]
    expected = [[2 * (a.mean() - b.mean()).item(), a.sum().item(), b.sum().item()] for a, b in both]
    ours = [metrics[name] for name in ("margin", "chosen_logprob", "rejected_logprob")]
    assert ours == pytest.approx(torch.tensor(expected).mean(0).tolist(), rel=1e-4)


@pytest.mark.parametrize(("backend", "device"), PLACES)
def test_dpo_and_its_gradients(tiny, tmp_path, backend, device):
    """The reference is another adapter than the one whose gradients are taken, so that the margins are not 0."""
    first = write_peft_adapter(tiny(), tmp_path / "first", size=0.2)
    reference = Oracle(tiny(), first, torch.float64)

    def pair_loss(oracle, pair):
        chosen, rejected = pair_logprobs(oracle, pair)
        before = [logprobs.sum().item() for logprobs in pair_logprobs(reference, pair)]
        return -F.logsigmoid(0.1 * (chosen.sum() - before[0] - rejected.sum() + before[1])) - chosen.mean()

    options = {"loss": "dpo", "nll": "mean", "backend": backend, "micro_batch_tokens": 1, "reference": first}
    assert_pair_loss_matches(tiny(), tmp_path, pair_loss, device, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"objective": "sft", "loss": "dpo"}, "compares pairs"), ({"target_margin": 1}, "goes with --loss simpo")],
)
def test_options_that_would_be_ignored_are_refused(cpl, tiny, tmp_path, options, cause):
    assert cause in cpl.fails("train", **short_job(tiny(), tmp_path) | options, out=tmp_path / "out")


# ---- The same step, computed in other ways ----


@pytest.mark.parametrize(
    ("family", "backend"),
    [("llama", "torch"), ("qwen2", "torch"), ("qwen3", "torch"), pytest.param("qwen3", "triton", marks=INTERPRETED)],
)
def test_every_gradient_of_full_fine_tuning(tiny, tmp_path, family, backend):
    data = write_jsonl(tmp_path / "pairs.jsonl", FEW_PAIRS)
    settings = {"lora_rank": 0, "max_grad_norm": 1e9, "micro_batch_tokens": 1, "backend": backend}
    oracle = Oracle(tiny(family), dtype=torch.float64)
    oracle.step_loss(FEW_PAIRS).backward()
    with join_ranks("cpu", sharded=True) as ranks:
        trainer, step = trainer_and_step(tiny(family), None, ranks, data, objective="cpl", **settings)
        trainer.launch(step, lr=0.0)
        for weight, parts in trainer.network.checkpoint_layout():
            expected = torch.cat([oracle.model.get_parameter(name).grad for name in parts])
            assert (full_tensor(weight.grad) - expected).norm() < 2e-5 * expected.norm(), parts


@pytest.mark.parametrize(("backend", "device"), PLACES)
def test_bfloat16_is_right_to_its_precision(tiny, tmp_path, backend, device):
    is_interpreted = (backend, device) == ("triton", "cpu")  # the interpreter truncates, and never rounds up
    tolerance, pairs = (0.3, FEW_PAIRS) if is_interpreted else (0.1, PAIRS)
    settings = {"dtype": "bfloat16", "backend": backend}
    assert_step_matches(tiny(), tmp_path, lambda oracle: oracle.step_loss(pairs), device, tolerance, pairs, **settings)


@pytest.mark.parametrize(("backend", "device"), PLACES[1::2])
@pytest.mark.slow
def test_the_fused_layers_under_checkpointing_and_in_several_passes(tiny, tmp_path, backend, device):
    settings = {"backend": backend, "activation_checkpointing": True, "micro_batch_tokens": 300}
    assert_step_matches(tiny(), tmp_path, lambda oracle: oracle.step_loss(PAIRS), device, **settings)


def test_products_through_onednn_give_the_same_step(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("cpl_kernels._common.matmul.prefers_onednn", torch.backends.mkldnn.is_available)
    assert_step_matches(tiny("qwen2"), tmp_path, lambda oracle: oracle.step_loss(PAIRS))


@pytest.mark.slow
def test_the_backend_flag_alone_starts_the_interpreter(tiny, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", PAIRS[:2])
    options = {"objective": "cpl", "backend": "triton", "device": "cpu", "max_steps": 1}
    assert "interpreter" in finish(start("train", model=tiny(), data=data, out=tmp_path, **options))
    expected = Oracle(tiny()).step_loss(PAIRS[:2]).item()
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["loss"] == pytest.approx(expected, rel=1e-5)
