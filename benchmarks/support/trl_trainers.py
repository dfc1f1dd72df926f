"""TRL's own DPO and GRPO trainers, run on our tokens. The time that they take to set up is left out."""

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from benchmarks.support.steps import BETA, CompletionPair, unused_tokenizer
from cplcore.prompts.tokens import Tokens


class TrlRun(NamedTuple):
    seconds: float
    lines: list[dict[str, float]]  # each step's metrics

    @property
    def losses(self) -> list[float]:
        return [line["loss"] for line in self.lines]


def _options(model: Any, batch_size: int, step_size: int) -> dict[str, Any]:
    """Return the options for one quiet epoch at a learning rate of 0, without activation checkpointing."""
    return {
        "num_train_epochs": 1,
        "learning_rate": 0.0,
        "lr_scheduler_type": "constant",
        "bf16": model.dtype == torch.bfloat16,
        "use_cpu": model.device.type == "cpu",
        "gradient_checkpointing": False,
        "per_device_train_batch_size": batch_size,
        "gradient_accumulation_steps": math.ceil(step_size / batch_size),
    } | {"report_to": [], "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}


def _train(trainer: Any, earlier_seconds: float = 0.0) -> TrlRun:
    from transformers import PrinterCallback

    trainer.remove_callback(PrinterCallback)
    started = time.perf_counter()
    trainer.train()
    seconds = earlier_seconds + time.perf_counter() - started
    return TrlRun(seconds, [line for line in trainer.state.log_history if "loss" in line])


def run_dpo(model: Any, pairs: list[CompletionPair], batch_size: int, step_size: int, **options: Any) -> TrlRun:
    """Train on `batch_size` pairs a pass, and `step_size` pairs an update."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    class OnOurTokens(DPOTrainer):
        reference_seconds = 0.0

        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

        def _precompute_ref_logps(self, *arguments: Any) -> Any:
            started, dataset = time.perf_counter(), super()._precompute_ref_logps(*arguments)
            self.reference_seconds += time.perf_counter() - started
            return dataset

    rows = [
        {"prompt_ids": good.prompt.tolist(), "chosen_ids": good.answer.tolist(), "rejected_ids": bad.answer.tolist()}
        for good, bad in pairs
    ]
    with tempfile.TemporaryDirectory() as folder:
        config = DPOConfig(folder, max_length=None, beta=BETA, **_options(model, batch_size, step_size) | options)
        dataset = Dataset.from_list(rows)
        trainer = OnOurTokens(model, args=config, train_dataset=dataset, processing_class=unused_tokenizer())
        return _train(trainer, trainer.reference_seconds)


def run_grpo(
    model: Any,
    prompts: Sequence[Tokens],
    answers: Sequence[Sequence[Tokens]] | None,
    reward: Callable[[int, list[int]], float],
    batch_size: int,
    step_size: int,
    **options: Any,
) -> TrlRun:
    """Train on `batch_size` samples a pass, and `step_size` samples an update.

    Each prompt's `answers` take the place of its samples. With None, TRL generates them. `reward` takes a prompt's
    index and a sample's tokens.
    """
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    class OnOurTokens(GRPOTrainer):
        def _tokenize_prompts(self, numbers: list[str]) -> tuple[list[list[int]], None]:
            self.numbers = list(map(int, numbers))
            return [prompts[number].tolist() for number in self.numbers], None

        def _generate_single_turn(self, *arguments: Any) -> Any:
            if answers is None:
                return super()._generate_single_turn(*arguments)
            size = self.num_generations
            return [answers[number][row % size].tolist() for row, number in enumerate(self.numbers)], None, None

    def rewards(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        return list(map(reward, map(int, prompts), completion_ids))

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(folder, **_options(model, batch_size, step_size) | options)
        dataset = Dataset.from_dict({"prompt": list(map(str, range(len(prompts))))})
        return _train(OnOurTokens(model, rewards, config, dataset, processing_class=unused_tokenizer()))
