"""One training step, in CPL, in transformers + peft and in TRL: the same tokens, weights, LoRA and optimizer.

Each `*_step` returns a function that takes the step at a learning rate of 0, and returns its loss.
"""

import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.support.models import as_transformers
from benchmarks.support.workload import single_pairs
from cpl_kernels._common.backends import Kernels
from cplcore.model.adapter import peft_tensors
from cplcore.model.decoder import Decoder
from cplcore.model.lora import LoraSpec, initialise_lora, inject_lora
from cplcore.model.network import Network, PackedPass
from cplcore.model.packing import Completion
from cplcore.runtime.ranks import Ranks
from cplcore.settings import TrainSettings
from cplcore.training.examples import Group
from cplcore.training.parallel import Replicated
from cplcore.training.trainer import Trainer, all_reduce_length

LORA = LoraSpec(rank=16, alpha=32)
BETA = 0.1

StepFunction = Callable[[], float]
CompletionPair = tuple[Completion, Completion]  # chosen, rejected


def add_lora(model: Network) -> None:
    inject_lora(model, LORA)
    initialise_lora(model, seed=0)


def make_trainer(model: Network, ranks: Ranks, micro_batch_tokens: int | None, **options: Any) -> Trainer:
    # One mean over all pairs, which is the loss that the peers compute.
    settings = {"objective": "cpl", "step_loss": "pairs", "micro_batch_tokens": micro_batch_tokens}
    parallel = Replicated(PackedPass(model), ranks, all_reduce_length(ranks.size))
    return Trainer(parallel, model.head.dtype, TrainSettings.checked(settings | options), None)


def our_step(
    trainer: Trainer, groups: list[Group], packed: bool = True, fused: bool = True, compiled: bool = False
) -> StepFunction:
    """Return CPL's step as the training loop runs it: the host packs the next one while the device works."""
    groups = groups if packed else single_pairs(groups)
    with _ablation(trainer.network, packed, fused):
        next_step = trainer.prepare(groups)

    def run() -> float:
        nonlocal next_step
        trainer.network.compiled = compiled
        with _ablation(trainer.network, packed, fused):
            queued = trainer.launch(next_step, lr=0.0)
            next_step = trainer.prepare(groups)
            return trainer.finish(queued)["loss"]

    return run


@contextmanager
def _ablation(model: Network, packed: bool, fused: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if not packed:
            stack.enter_context(patch("cpl_kernels.attention.tree._shared_length", lambda *_: 0))
        if not fused:
            kernels = Kernels.all_on("torch")._replace(attention=model.kernels.attention)
            stack.enter_context(patch.object(model, "kernels", kernels))
            stack.enter_context(patch("cplcore.model.network.linear_logprobs", _eager_head))
            stack.enter_context(patch("cpl_kernels.preference_loss", _eager_preference))
        yield


def _eager_head(hidden: Tensor, weight: Tensor, targets: Tensor, **_: Any) -> Tensor:
    return F.linear(hidden, weight).float().log_softmax(1).gather(1, targets[:, None])[:, 0]


def _eager_preference(logprobs: Tensor, chosen: Tensor, rejected: Tensor, beta: Tensor, **_: Any) -> Tensor:
    return -F.logsigmoid(beta * (logprobs[chosen] - logprobs[rejected]))


def add_peft_lora(base_model: Any, task_type: str) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=LORA.rank, lora_alpha=LORA.alpha, target_modules="all-linear", task_type=task_type)  # type: ignore[arg-type]
    return get_peft_model(base_model, config).train()


def as_peft(model: Decoder, raw_config: dict[str, Any]) -> Any:
    """Return the same model and adapter in transformers + peft."""
    from peft import set_peft_model_state_dict

    peer = add_peft_lora(as_transformers(model, raw_config), "CAUSAL_LM")
    set_peft_model_state_dict(peer, dict(peft_tensors(model)))
    return peer


def completion_pairs(groups: list[Group]) -> list[CompletionPair]:
    return [(g.completions[pair.indices[0]], g.completions[pair.indices[1]]) for g in groups for pair in g.examples]


def unused_tokenizer() -> Any:
    """Return a tokenizer for TRL's trainers, which insist on one though they are given our tokens."""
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


def accumulating_step(
    model: Any,
    groups: list[Group],
    batch_size: int,
    collate: Callable[[list[CompletionPair]], Any],
    loss: Callable[[Any], Tensor],
) -> StepFunction:
    """Return a peer's step. It takes the pairs shuffled, a batch at a time, and sums the gradients for one update."""
    pairs = completion_pairs(groups)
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
    """Return the mean CPO loss of a batch that holds the chosen answers, and then the rejected ones."""
    tokens = -F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
    (chosen, rejected), lengths = tokens.sum(1).chunk(2), (targets != -100).sum(1).chunk(2)[0]
    return (-F.logsigmoid(BETA * (chosen - rejected)) - chosen / lengths).mean()


def pairwise_step(model: Any, groups: list[Group], batch_size: int) -> StepFunction:
    """Return the step of the authors' code: each answer is a padded row, with logits for every position."""

    def collate(pairs: list[CompletionPair]) -> dict[str, Tensor]:
        return _padded([pair[side] for side in (0, 1) for pair in pairs], model.device)

    def loss(batch: dict[str, Tensor]) -> Tensor:
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
        return cpo_loss(logits, F.pad(batch["labels"][:, 1:], (0, 1), value=-100))

    return accumulating_step(model, groups, batch_size, collate, loss)


def trl_step(model: Any, groups: list[Group], batch_size: int | None, **options: Any) -> StepFunction:
    """Return a step with TRL's loss on our tokens. `batch_size=None` takes its default batch size and checkpointing."""
    from datasets import Dataset, disable_progress_bars
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    disable_progress_bars()
    unused = Dataset.from_dict({"prompt": ["x"], "chosen": [""], "rejected": [""]})
    with tempfile.TemporaryDirectory() as folder:
        config = CPOConfig(
            folder,
            bf16=False,
            use_cpu=model.device.type == "cpu",
            report_to=[],
            remove_unused_columns=False,
            **{"beta": BETA} | options,
        )
        checkpointing = config.gradient_checkpointing and not batch_size
        config.gradient_checkpointing = False  # the other steps share the model, so it is on only during this one
        trainer = CPOTrainer(model=model, args=config, train_dataset=unused, processing_class=unused_tokenizer())

    def collate(pairs: list[CompletionPair]) -> dict[str, Tensor]:
        sides = {"chosen": [pair[0] for pair in pairs], "rejected": [pair[1] for pair in pairs]}
        return {f"{name}_{k}": v for name, side in sides.items() for k, v in _padded(side, model.device).items()}

    size = batch_size or config.per_device_train_batch_size
    step = accumulating_step(
        model, groups, size, collate, lambda batch: trainer.get_batch_loss_metrics(model, batch)[0]
    )

    def checkpointed() -> float:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        try:
            return step()
        finally:
            model.gradient_checkpointing_disable()
            model.disable_input_require_grads()

    return checkpointed if checkpointing else step
