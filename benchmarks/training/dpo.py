"""Time an epoch of DPO, reference pass included, beside TRL's DPOTrainer on the same tokens and weights."""

import argparse
import math
import statistics
import tempfile
import time
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from benchmarks import harness, models
from benchmarks.training import peers, workload
from benchmarks.training.ours import LORA, make_trainer
from cplcore.model.backends import planned_kernels
from cplcore.model.decoder import Decoder
from cplcore.model.lora import initialise_lora, inject_lora
from cplcore.runtime.devices import pick_dtype
from cplcore.runtime.ranks import Ranks
from cplcore.training.checkpoints import reference_logprobs
from cplcore.training.examples import Group, count_examples
from cplcore.training.schedule import Plan, endless_steps, steps_per_epoch


def our_epoch(model: Decoder, groups: list[Group], step_size: int) -> float:
    """Its seconds, at a learning rate of 0."""
    trainer = make_trainer(model, Ranks(model.head.device.type), None, loss="dpo", nll="none")
    plan = Plan(groups, [], step_size, steps_per_epoch(groups, step_size), 0.0)

    def epoch() -> None:
        trainer.reference = reference_logprobs(trainer, plan, "", None)
        for step in map(trainer.prepare, islice(endless_steps(groups, step_size, 0), plan.steps)):
            trainer.finish(trainer.launch(step, lr=0.0))

    return harness.seconds(epoch, trainer.device)


def run_trl(
    twin: Any, groups: list[Group], batch_size: int, step_size: int, **options: Any
) -> tuple[float, list[float]]:
    """TRL's own training run. Returns its seconds, without those of setting the trainer up, and each step's loss."""
    from datasets import Dataset
    from transformers import PrinterCallback
    from trl import DPOConfig, DPOTrainer

    seconds = 0.0

    def timed(work: Any, *arguments: Any) -> Any:
        nonlocal seconds
        started, result = time.perf_counter(), work(*arguments)
        seconds += time.perf_counter() - started
        return result

    class OnOurTokens(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

        def _precompute_ref_logps(self, *arguments: Any) -> Any:
            return timed(super()._precompute_ref_logps, *arguments)

    rows = [
        {
            "prompt_ids": chosen.prompt.tolist(),
            "chosen_ids": chosen.answer.tolist(),
            "rejected_ids": rejected.answer.tolist(),
        }
        for chosen, rejected in peers.pairs_of(groups)
    ]
    usual = {"num_train_epochs": 1, "learning_rate": 0.0, "lr_scheduler_type": "constant", "beta": peers.BETA}
    usual |= {"bf16": twin.dtype == torch.bfloat16, "use_cpu": twin.device.type == "cpu", "max_length": None}
    usual |= {
        "per_device_train_batch_size": batch_size,
        "gradient_accumulation_steps": math.ceil(step_size / batch_size),
    }
    quiet = {"report_to": [], "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        config = DPOConfig(folder, gradient_checkpointing=False, **usual | quiet | options)
        trainer = OnOurTokens(
            twin, args=config, train_dataset=Dataset.from_list(rows), processing_class=peers.unused_tokenizer()
        )
        trainer.remove_callback(PrinterCallback)
        timed(trainer.train)
    return seconds, [line["loss"] for line in trainer.state.log_history if "loss" in line]


def main() -> None:
    device = harness.default_device()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=models.default_model(device), help=f"one of {', '.join(models.SHAPES)}, or a checkpoint")
    workload.add_arguments(parser)
    add("--steps", type=int, default=1, help="in the epoch")
    add("--peer-batch-sizes", type=int, nargs="+", default=[1, 2, 4])
    add("--repeats", type=int, default=2)
    add("--out", type=Path, default="runs/benchmarks/dpo.json")
    arguments = parser.parse_args()

    model, raw_config = models.build_model(arguments.model, device, pick_dtype("auto", device))
    model.kernels = planned_kernels("auto", device, compiled=False)
    inject_lora(model, LORA)
    initialise_lora(model, seed=0)
    # TRL cannot express a cross pair.
    everything = workload.intra_pairs(workload.from_arguments(arguments, arguments.model, model.config.vocab_size))
    groups = workload.typical_slice(everything, arguments.batch_size * arguments.steps)

    def trl_epoch(batch_size: int, precomputes: bool, some: list[Group] = groups) -> float:
        twin = peers.peft_twin(model, raw_config, LORA.rank, LORA.alpha)
        return run_trl(twin, some, batch_size, arguments.batch_size, precompute_ref_log_probs=precomputes)[0]

    our_epoch(model, groups[:1], 1)  # the warm-ups
    trl_epoch(1, False, groups[:1])
    tried = {choice: trl_epoch(*choice) for choice in product(arguments.peer_batch_sizes, (False, True))}
    best = min(tried, key=tried.__getitem__)
    runs = {"ours": partial(our_epoch, model, groups, arguments.batch_size), "TRL": partial(trl_epoch, *best)}
    turns = [{name: run() for name, run in runs.items()} for _ in range(arguments.repeats)]
    medians = {name: statistics.median(turn[name] for turn in turns) for name in runs}
    result = {"model": arguments.model, "pairs": count_examples(groups), "seconds": turns}
    result |= {
        "trl_tried": [{"batch_size": size, "precomputed": flag, "seconds": own} for (size, flag), own in tried.items()]
    }
    result["ours_is_faster_by"] = medians["TRL"] / medians["ours"]
    harness.write_json(arguments.out, harness.describe_machine(device, ["transformers", "peft", "trl"]) | result)
    print(f"{result['pairs']} pairs. TRL is best with {best[0]} a batch, {'' if best[1] else 'not '}precomputed")
    print(
        tabulate([(name, own, own / medians["ours"]) for name, own in medians.items()], ["", "seconds", "times ours"])
    )


if __name__ == "__main__":
    main()
