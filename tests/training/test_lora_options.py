"""--lora-dropout and --lora-targets, against peft in float64."""

import json
from itertools import combinations

import pytest
import torch
from safetensors.torch import load_file

from cpl_kernels.layers.lora import draw_masks
from cplcore import Model, train
from cplcore.model.lora import lora_dropout, lora_modules
from cplcore.runtime.ranks import Ranks
from tests.support.commands import write_jsonl
from tests.support.library import assert_logprobs_match, decoder_of, interrupted
from tests.support.oracle import Oracle, example_pairs, write_peft_adapter
from tests.support.training import assert_identical, assert_loss_and_gradients_match, trainer_and_step, weights
from tests.support.triton_on_a_cpu import INTERPRETED

PAIRS, DROPOUT = example_pairs(2), 0.3


def launch_with_masks(trainer, step):
    """Run the step. Return its metrics, and for each of its passes each target's mask [rows, inputs]."""
    model, passes = trainer.network, []

    def note(_, inputs):
        passes.append({})
        tokens, scored = len(inputs[0].tree.tokens), len(inputs[0].rows)
        for lora in lora_modules(model):
            is_scored = lora in lora_modules(model.layers[-1]) and lora is not model.layers[-1].qkv.lora
            x = lora.a.new_empty(scored if is_scored else tokens, lora.a.shape[1])
            passes[-1] |= zip(lora.slices, draw_masks(x, len(lora.slices), *lora.dropout).cpu(), strict=True)

    with trainer.packed_pass.register_forward_pre_hook(note):
        return trainer.finish(trainer.launch(step, lr=0.0)), passes


class MaskedOracle(Oracle):
    """peft, with the given masks in place of those that its dropout modules draw."""

    def use(self, step, masks):
        self.packed, self.masks = step.batches[0].packed, masks
        for name in masks:
            dropout = self.model.base_model.model.get_submodule(name).lora_dropout["default"]
            dropout.forward = lambda x, name=name, p=dropout.p: x * self.mask(name) / (1 - p)

    def logprobs_of_ids(self, prompt, answer):
        fed = [self.packed.tree.tokens[path].tolist() for path in self.packed.tree.paths]
        self.number, self.answer = fed.index([*prompt, *answer[:-1]]), len(answer)
        return super().logprobs_of_ids(prompt, answer)

    def mask(self, name):
        path, packed = self.packed.tree.paths[self.number].cpu(), self.masks[name]
        mask = torch.ones(len(path) + 1, packed.shape[1], dtype=torch.bool)
        if len(packed) == len(self.packed.tree.tokens):
            mask[:-1] = packed[path]
        else:  # past the last attention, there is a row for each token that is predicted
            mask[-1 - self.answer : -1] = packed[self.packed.prediction_indices[self.number, : self.answer].cpu()]
        return mask


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        ("all-linear", {"backend": "torch"}),
        (["q_proj", "v_proj", "up_proj"], {"backend": "torch", "activation_checkpointing": True}),
        pytest.param("all-linear", {"backend": "triton", "activation_checkpointing": True}, marks=INTERPRETED),
        pytest.param(r".*\.(0\.mlp\.down|1\.self_attn\.[kv])_proj", {"backend": "triton"}, marks=INTERPRETED),
        pytest.param("all-linear", {"backend": "triton", "device": "cuda"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_gradients_equal_pefts_under_the_same_masks(tiny, tmp_path, targets, options):
    adapter = write_peft_adapter(tiny(), tmp_path / "adapter", target_modules=targets, lora_dropout=DROPOUT)
    data, ranks = write_jsonl(tmp_path / "pairs.jsonl", PAIRS), Ranks(options.get("device", "cpu"))
    defaults = {"objective": "cpl", "dtype": "float32", "max_grad_norm": 1e9, "lora_dropout": DROPOUT}
    trainer, step = trainer_and_step(tiny(), adapter, ranks, data, **defaults | options)
    metrics, (masks,) = launch_with_masks(trainer, step)

    oracle = MaskedOracle(tiny(), adapter, torch.float64)
    oracle.use(step, masks)
    assert_loss_and_gradients_match(trainer, metrics, oracle, oracle.step_loss(PAIRS))


def test_one_compiled_graph_serves_all_masks(tiny, tmp_path):
    model, x = decoder_of(tiny(), write_peft_adapter(tiny(), tmp_path)), torch.randn(5, 32)
    compiled = torch.compile(lambda projection: projection(x, "torch"), fullgraph=True, backend="aot_eager")
    for step, stance in enumerate(["default", "fail_on_recompile"]):
        with lora_dropout(model, DROPOUT, 0, (step,)), torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(model.layers[step].qkv), model.layers[step].qkv(x, "torch"))


def test_masks_drop_their_share_and_are_independent(tiny, tmp_path):
    data, drawn = write_jsonl(tmp_path / "pairs.jsonl", PAIRS), []
    for seed, number, rank in [(0, 1, 0), (0, 2, 0), (1, 1, 0), (0, 1, 1)]:
        options = {"objective": "cpl", "lora_dropout": DROPOUT, "micro_batch_tokens": 1, "seed": seed}
        trainer, step = trainer_and_step(tiny(), None, Ranks("cpu"), data, **options)
        step, trainer.ranks = trainer.prepare(step.groups, number), Ranks("cpu", rank, 2)
        trainer._usage = lambda *_: torch.zeros(3)  # the other rank is not there
        drawn += [mask.flatten()[:1000] for masks in launch_with_masks(trainer, step)[1] for mask in masks.values()]
    assert len(drawn) == 4 * 2 * 14 and torch.stack(drawn).float().mean() == pytest.approx(1 - DROPOUT, abs=0.005)
    agreement = torch.tensor([(a == b).float().mean() for a, b in combinations(drawn, 2)])
    assert (agreement - (DROPOUT**2 + (1 - DROPOUT) ** 2)).abs().max() < 0.08  # five standard deviations


def test_a_run_with_dropout_resumes_to_the_same_bits(cpl, job, tmp_path):
    job |= {"lora_dropout": DROPOUT, "lora_targets": "v_proj,gate_proj", "max_steps": 3, "micro_batch_tokens": 200}
    cpl("train", **job, out=tmp_path / "whole")
    with interrupted("train"), pytest.raises(KeyboardInterrupt):
        train(Model(job["model"], device="cpu"), job["data"], out=tmp_path / "out", **training_options(job))
    assert "--lora-dropout 0.3, not 0.1" in cpl.fails("train", **job | {"lora_dropout": 0.1}, out=tmp_path / "out")
    again = job | {"lora_targets": ["gate_proj", "v_proj"], "activation_checkpointing": True}
    assert "resuming after step 1" in cpl("train", **again, out=tmp_path / "out").err
    assert_identical(tmp_path / "out", tmp_path / "whole")

    adapter = tmp_path / "out/adapter"
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert (config["lora_dropout"], config["target_modules"]) == (DROPOUT, ["gate_proj", "v_proj"])
    from peft import get_peft_model_state_dict

    theirs = get_peft_model_state_dict(Oracle(job["model"], adapter).model)
    torch.testing.assert_close(theirs, load_file(adapter / "adapter_model.safetensors"), atol=0, rtol=0)
    assert len(theirs) == 2 * 2 * 2
    assert_logprobs_match(job["model"], str(adapter))


def training_options(job):
    return {name: value for name, value in job.items() if name not in ("model", "adapter", "data", "device")}


def test_only_training_steps_drop_and_each_draws_new_masks(tiny, tmp_path):
    adapter = write_peft_adapter(tiny(), tmp_path, lora_dropout=DROPOUT)
    options = {"objective": "cpl", "valid_data": PAIRS[:4], "valid_every": 1, "max_steps": 2, "lr": 1e-30}
    exact = pytest.approx(Oracle(tiny(), adapter).step_loss(PAIRS[:4]).item(), rel=1e-5)
    model = Model(tiny(), adapter, device="cpu")
    first, second = train(model, PAIRS[:4], **options)
    assert first["valid/loss"] == second["valid/loss"] == exact != first["loss"]
    assert first["loss"] != pytest.approx(second["loss"], rel=1e-5) and model.adapter.config["lora_dropout"] == DROPOUT
    assert train(model, PAIRS[:4], lora_dropout=0, **options)[0]["loss"] == exact
    assert model.adapter.config["lora_dropout"] == 0


@pytest.mark.parametrize("targets", ["all-linear", ["k_proj", "down_proj"], r".*\.1\.mlp\.(up|down)_proj"], ids=str)
def test_pefts_adapter_with_dropout_trains_on_and_is_exported(cpl, job, tmp_path, targets):
    theirs = write_peft_adapter(job["model"], tmp_path / "theirs", target_modules=targets, lora_dropout=DROPOUT)
    assert_logprobs_match(job["model"], str(theirs))
    cpl("train", **job, adapter=theirs, max_steps=2, out=tmp_path / "run")
    assert weights(tmp_path / "run").keys() == load_file(theirs / "adapter_model.safetensors").keys()
    cpl("export", model=job["model"], adapter=tmp_path / "run/adapter", out=tmp_path / "merged")
    oracles = Oracle(job["model"], tmp_path / "run/adapter"), Oracle(tmp_path / "merged")
    torch.testing.assert_close(*(oracle.logprobs("Hello", "Bonjour") for oracle in oracles), atol=1e-4, rtol=0)


def test_lora_options_that_cannot_work_are_refused(cpl, job, tmp_path):
    def error(**options):
        return cpl.fails("train", **job, **options, out=tmp_path / "out")

    assert "not 'qproj' (did you mean 'q_proj'?)" in error(lora_targets="qproj")
    assert "not 'lm_head'" in error(lora_targets="q_proj,lm_head")
    assert "--lora-dropout: Input should be less than 1" in error(lora_dropout=1)
    assert "trains all weights" in error(lora_rank=0, lora_dropout=DROPOUT)
    adapter = write_peft_adapter(job["model"], tmp_path / "theirs", target_modules=["q_proj", "v_proj"])
    assert "has q_proj,v_proj" in error(adapter=adapter, lora_targets="all-linear")
    assert not (tmp_path / "out").exists()
