"""TRL's unchanged trainers take the same steps with `share_prompts` as without, on fewer tokens."""

import copy

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from trl.experimental import cpo

from benchmarks import shared_prompts
from cpl_kernels import share_prompts
from examples.trl_cpo import FusedCPOTrainer
from tests.kernels.helpers import error
from tests.kernels.tiny_model import byte_tokenizer, tiny_llama
from tests.support.benchmarks import run_benchmark

pytestmark = pytest.mark.peers
PROMPTS = ["English: Good morning to all of you.\nGerman:", "Translate this line, please: Thank you.\n"]
CHOSEN, REJECTED = [" Guten Morgen", " Danke"], [" Gute Nacht", " Nein"]
PAIRS = {"prompt": PROMPTS, "chosen": CHOSEN, "rejected": REJECTED}
UNPAIRED = {
    "prompt": [prompt for prompt in PROMPTS for _ in range(2)],
    "completion": [text for pair in zip(CHOSEN, REJECTED, strict=True) for text in pair],
    "label": [True, False] * 2,
}
ONLINE = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 5, "beta": 0.1}
TRAINERS = {
    "dpo": (trl.DPOTrainer, trl.DPOConfig, PAIRS, {}),
    "dpo-precomputed": (trl.DPOTrainer, trl.DPOConfig, PAIRS, {"precompute_ref_log_probs": True}),
    "cpo": (cpo.CPOTrainer, cpo.CPOConfig, PAIRS, {"remove_unused_columns": False}),
    "cpo-fused": (FusedCPOTrainer, cpo.CPOConfig, PAIRS, {"remove_unused_columns": False}),
    "kto": (trl.KTOTrainer, trl.KTOConfig, UNPAIRED, {"per_device_train_batch_size": 4}),
    "grpo": (trl.GRPOTrainer, trl.GRPOConfig, {"prompt": PROMPTS}, ONLINE),
    "rloo": (trl.RLOOTrainer, trl.RLOOConfig, {"prompt": PROMPTS}, ONLINE),
}


def reward(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


def train(name, base, folder, shares, lora=False, reference=False):
    """Take three steps of SGD. Return the losses, the change of the weights, and the tokens of the largest pass."""
    trainer_class, config_class, rows, options = TRAINERS[name]
    model, sizes = type(tiny_llama()).from_pretrained(base), []
    extra = {"reward_funcs": reward} if "num_generations" in options else {}
    if lora:
        extra["peft_config"] = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    if reference:
        extra["ref_model"] = copy.deepcopy(model)
    for changed in filter(None, [model, extra.get("ref_model")]):
        # Sampling runs without gradients, and the same way on both sides.
        changed.model.norm.register_forward_pre_hook(
            lambda _, inputs: (
                sizes.append(inputs[0].shape[:-1].numel()) if reference or inputs[0].requires_grad else None
            )
        )
        if shares:
            share_prompts(changed)
    steps = {"max_steps": 3, "learning_rate": 0.1, "optim": "sgd", "logging_steps": 1, "disable_tqdm": True}
    config = config_class(str(folder), bf16=False, use_cpu=True, report_to=[], save_strategy="no", **steps | options)
    torch.manual_seed(0)
    dataset = Dataset.from_dict(rows)
    trainer = trainer_class(model=model, args=config, train_dataset=dataset, processing_class=byte_tokenizer(), **extra)
    trained = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    before = torch.cat([weight.detach().flatten() for weight in trained])
    trainer.train()
    change = torch.cat([weight.detach().flatten() for weight in trained]) - before
    return [line["loss"] for line in trainer.state.log_history if "loss" in line], change, max(sizes)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"lora": lora}) for name in TRAINERS for lora in (False, True)),
        *((name, {"reference": True}) for name in ("dpo", "kto")),
    ],
    ids=str,
)
def test_the_same_steps_on_fewer_tokens(name, options, tmp_path):
    tiny_llama().save_pretrained(tmp_path / "base")
    shared, plain = (train(name, tmp_path / "base", tmp_path / "out", shares, **options) for shares in (True, False))
    assert shared[0] == pytest.approx(plain[0], rel=1e-3, abs=1e-5)
    assert plain[1].norm() > 1e-3 and error(shared[1], plain[1].double()) < 1e-3
    assert shared[2] < 0.65 * plain[2]


def test_the_benchmark_gives_equal_losses(tmp_path):
    result = run_benchmark(shared_prompts, "--model tiny --batch-size 2 --peer-batch-sizes 2 --repeats 1", tmp_path)
    assert len(result["jobs"]) == 3
    for job in result["jobs"].values():
        assert job["with"]["losses"] == pytest.approx(job["without"]["losses"], abs=1e-4)
