import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl.experimental.cpo import CPOConfig, CPOTrainer

from examples.trl_cpo import FusedCPOTrainer
from tests.kernels.helpers import assert_close
from tests.kernels.tiny_model import byte_tokenizer, tiny_llama

pytestmark = pytest.mark.peers
PAIRS = {
    "prompt": ["Good morning:", "Thank you very much:", "Yes:"],
    "chosen": [" Guten Morgen", " Vielen Dank", " Ja"],
    "rejected": [" Gute Nacht", " Danke dir sehr viel", " Nein"],
}


def make_trainer(kind, folder, peft_config=None, **options):
    options = {"bf16": False, "use_cpu": True, "report_to": [], "save_strategy": "no", "max_length": 64} | options
    return kind(
        model=tiny_llama(),
        args=CPOConfig(output_dir=str(folder), remove_unused_columns=False, **options),
        train_dataset=Dataset.from_dict(PAIRS),
        processing_class=byte_tokenizer(),
        peft_config=peft_config,
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"label_smoothing": 0.1, "cpo_alpha": 0.5},
        {"loss_type": "simpo", "beta": 2.0, "cpo_alpha": 0.0},
        {"peft_config": LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)},
    ],
    ids=["cpo", "smoothed", "simpo", "lora"],
)
def test_loss_and_gradients_equal_trls(tmp_path, options):
    results = []
    for kind in (FusedCPOTrainer, CPOTrainer):
        trainer = make_trainer(kind, tmp_path, **options)
        loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
        trained = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        results.append([loss.detach(), *torch.autograd.grad(loss, trained)])
    assert_close(*results, 1e-4)


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 1e-2)])
def test_training_follows_trls(tmp_path, bf16, tolerance):
    options = {"max_steps": 3, "learning_rate": 1e-2, "logging_steps": 1, "bf16": bf16}
    histories = []
    for kind in (FusedCPOTrainer, CPOTrainer):
        trainer = make_trainer(kind, tmp_path, **options)
        trainer.train()
        histories.append([line["loss"] for line in trainer.state.log_history if "loss" in line])
    ours, theirs = histories
    assert ours[-1] < 0.9 * ours[0]
    assert ours == pytest.approx(theirs, rel=tolerance)


@pytest.mark.parametrize("options", [{"loss_type": "ipo"}, {"peft_config": LoraConfig(target_modules=["lm_head"])}])
def test_what_it_would_get_wrong_is_refused(tmp_path, options):
    with pytest.raises(ValueError, match="FusedCPOTrainer"):
        make_trainer(FusedCPOTrainer, tmp_path, **options)
