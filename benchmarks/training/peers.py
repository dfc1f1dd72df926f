"""The same step in transformers + peft and in TRL: the same tokens, weights, LoRA and optimizer.

Each takes the step's pairs in shuffled order, a batch at a time, and adds up the gradients before one update.
"""

import random
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.models import as_transformers
from cplcore.model.adapter import peft_tensors
from cplcore.model.decoder import Decoder
from cplcore.model.packing import Completion
from cplcore.training.examples import Group

Pair = tuple[Completion, Completion]
BETA = 0.1


def peft_twin(model: Decoder, raw_config: dict[str, Any], rank: int, alpha: float) -> Any:
    from peft import LoraConfig, get_peft_model, set_peft_model_state_dict

    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")  # type: ignore[arg-type]
    twin = get_peft_model(as_transformers(model, raw_config), config)
    set_peft_model_state_dict(twin, dict(peft_tensors(model)))
    return twin.train()


def pairs_of(groups: list[Group]) -> list[Pair]:
    return [(g.completions[term.indices[0]], g.completions[term.indices[1]]) for g in groups for term in g.examples]


def unused_tokenizer() -> Any:
    """TRL's trainers insist on one, though they are given our tokens."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"x": 0}, unk_token="x"))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="x", eos_token="x", bos_token="x")


def _padded(completions: list[Completion], device: torch.device) -> dict[str, Tensor]:
    ids = [torch.tensor([*prompt, *answer]).long() for prompt, answer in completions]
    labels = [torch.tensor([-100] * len(prompt) + answer.tolist()) for prompt, answer in completions]
    return {
        "input_ids": pad_sequence(ids, batch_first=True).to(device),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True).to(device),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100).to(device),
    }


def stepper(
    model: Any,
    groups: list[Group],
    batch_size: int,
    collate: Callable[[list[Pair]], Any],
    loss: Callable[[Any], Tensor],
) -> Callable[[], float]:
    pairs = pairs_of(groups)
    random.Random(0).shuffle(pairs)
    chunks = [pairs[start : start + batch_size] for start in range(0, len(pairs), batch_size)]
    batches = [(collate(chunk), len(chunk) / len(pairs)) for chunk in chunks]
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.0, weight_decay=0.0, fused=True)

    def run() -> float:
        optimizer.zero_grad()
        total = torch.zeros((), device=model.device)
        for batch, share in batches:
            with torch.autocast(model.device.type, torch.bfloat16, enabled=model.dtype == torch.bfloat16):
                part = loss(batch) * share
            part.backward()
            total += part.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    return run


def cpo_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """The first half of the rows are the chosen."""
    tokens = -F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
    (chosen, rejected), lengths = tokens.sum(1).chunk(2), (targets != -100).sum(1).chunk(2)[0]
    return (-F.logsigmoid(BETA * (chosen - rejected)) - chosen / lengths).mean()


def pairwise_step(model: Any, groups: list[Group], batch_size: int) -> Callable[[], float]:
    """The authors' layout: both sides of each pair as padded rows of one batch, with logits for every position."""

    def collate(pairs: list[Pair]) -> dict[str, Tensor]:
        return _padded([pair[side] for side in (0, 1) for pair in pairs], model.device)

    def loss(batch: dict[str, Tensor]) -> Tensor:
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
        return cpo_loss(logits, F.pad(batch["labels"][:, 1:], (0, 1), value=-100))

    return stepper(model, groups, batch_size, collate, loss)


def trl_step(model: Any, groups: list[Group], batch_size: int | None, **options: Any) -> Callable[[], float]:
    """TRL's own loss on our tokens. `batch_size=None` takes its default batch size and checkpointing."""
    from datasets import Dataset, disable_progress_bars
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    disable_progress_bars()
    unused = Dataset.from_dict({"prompt": ["x"], "chosen": [""], "rejected": [""]})
    with tempfile.TemporaryDirectory() as folder:
        defaults = CPOConfig(
            folder,
            bf16=False,
            use_cpu=model.device.type == "cpu",
            report_to=[],
            remove_unused_columns=False,
            **{"beta": BETA} | options,
        )
        checkpointing, defaults.gradient_checkpointing = defaults.gradient_checkpointing and not batch_size, False
        trainer = CPOTrainer(model=model, args=defaults, train_dataset=unused, processing_class=unused_tokenizer())

    def collate(pairs: list[Pair]) -> dict[str, Tensor]:
        sides = {"chosen": [pair[0] for pair in pairs], "rejected": [pair[1] for pair in pairs]}
        return {f"{name}_{k}": v for name, side in sides.items() for k, v in _padded(side, model.device).items()}

    size = batch_size or defaults.per_device_train_batch_size
    step = stepper(model, groups, size, collate, lambda batch: trainer.get_batch_loss_metrics(model, batch)[0])

    def checkpointed() -> float:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        try:
            return step()
        finally:
            model.gradient_checkpointing_disable()
            model.disable_input_require_grads()

    return checkpointed if checkpointing else step
