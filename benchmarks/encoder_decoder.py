"""Time an encoder-decoder's CPL step beside transformers + peft, and its sampling beside `generate`."""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks import generation, harness
from benchmarks.training import peers, workload
from benchmarks.training.ours import LORA, make_trainer, our_step
from cplcore.model.backends import Workload, choose_kernels
from cplcore.model.checkpoint import Checkpoint
from cplcore.model.lora import initialise_lora, inject_lora
from cplcore.model.model import open_checkpoint
from cplcore.model.packing import Completion, packed_tokens
from cplcore.runtime.devices import pick_dtype
from cplcore.runtime.ranks import Ranks
from cplcore.seq2seq.tokenizer import two_sides
from cplcore.settings import PromptSettings, TrainSettings
from cplcore.training.data import as_training_data, load_groups
from cplcore.training.examples import Group, count_examples

SAMPLES = 8
# T5s with random weights, which need no download. transformers' default sizes are those of t5-small.
SHAPES: dict[str, dict[str, Any]] = {
    "random-t5-small": {},
    "tiny": {"vocab_size": 200, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2},
}


def _groups(source: Checkpoint, pairs: Path | None) -> list[Group]:
    if pairs:
        prompter = source.prompter(PromptSettings.checked({}), source.tokenizer(False))
        return load_groups([as_training_data(pairs)], TrainSettings.checked({"objective": "cpl"}), prompter)[0]
    groups = []
    for group in workload.built_in(500, source.config.vocab_size):
        framed = [Completion(np.array([-len(p), *p, 0], np.int32), answer) for p, answer in group.completions]
        groups.append(replace(group, completions=framed, tokens=packed_tokens(framed)))
    return groups


def _padded(rows: list[Any], padding: int, device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(row).long() for row in rows], True, padding).to(device)


def _sources(completions: list[Completion], device: torch.device) -> dict[str, Tensor]:
    ids = _padded([two_sides(prompt)[0] for prompt, _ in completions], -1, device)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


def pairwise_step(twin: Any, groups: list[Group], batch_size: int) -> Callable[[], float]:
    """Both sides of each pair as padded rows of one batch."""

    def collate(pairs: list[peers.Pair]) -> tuple[dict[str, Tensor], Tensor]:
        sides = [pair[side] for side in (0, 1) for pair in pairs]
        return _sources(sides, twin.device), _padded([answer for _, answer in sides], -100, twin.device)

    def loss(batch: tuple[dict[str, Tensor], Tensor]) -> Tensor:
        sources, targets = batch
        starts = twin.prepare_decoder_input_ids_from_labels(targets)
        return peers.cpo_loss(twin(**sources, decoder_input_ids=starts, use_cache=False).logits, targets)

    return peers.stepper(twin, groups, batch_size, collate, loss)


def sampling(twin: Any, work: list[Completion], batch_size: int) -> Callable[[], None]:
    """A batch lasts as long as its longest output."""
    how = {"do_sample": True, "temperature": generation.TEMPERATURE, "top_k": 0, "num_return_sequences": SAMPLES}

    def run() -> None:
        for some in (work[start : start + batch_size] for start in range(0, len(work), batch_size)):
            longest = max(len(answer) for _, answer in some)
            if twin.generate(**_sources(some, twin.device), max_new_tokens=longest, **how).shape[1] != 1 + longest:
                raise SystemExit("transformers stopped early")

    return run


def side_by_side(
    ours: Callable[[], Any], theirs_at: Callable[[int], Callable[[], Any]], arguments: Any, device: torch.device
) -> dict[str, Any]:
    ours(), theirs_at(arguments.peer_batch_sizes[0])()  # the warm-ups
    tried = harness.seconds_by_batch_size(lambda n: harness.seconds(theirs_at(n), device), arguments.peer_batch_sizes)
    best = min(tried, key=tried.__getitem__)
    seconds = harness.time_side_by_side({"ours": ours, "transformers": theirs_at(best)}, device, arguments.repeats)
    ratio = statistics.median(seconds["transformers"]) / statistics.median(seconds["ours"])
    return {"batch_size": best, "seconds_by_batch_size": tried, "seconds": seconds, "ours_is_faster_by": ratio}


def measure(name: str, arguments: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSeq2SeqLM

    source, dtype, ranks = open_checkpoint(name), pick_dtype("auto", device), Ranks(device.type)
    model, everything = source.new_network(device, dtype), _groups(source, arguments.pairs)
    model.kernels = choose_kernels("auto", Workload(source.config, dtype, False, False, 0.0), ranks).kernels
    twin = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=dtype, dropout_rate=0.0).to(device)
    twin.generation_config.eos_token_id, results = None, {}

    # A sentence's shorter prompt is that of the sent condition.
    by_length = (sorted(group.completions, key=lambda own: len(own.prompt)) for group in everything)
    both = [(own[0], own[-1]) for own in by_length if len(own[0].prompt) < len(own[-1].prompt)]
    spaced = [both[int((number + 0.5) * len(both) / arguments.sentences)] for number in range(arguments.sentences)]
    for condition, prompts in zip(("sent", "ctx"), zip(*spaced, strict=True), strict=True):
        work = sorted(prompts, key=lambda own: len(own.answer))  # to spare transformers padding
        ours = partial(generation.ours, model, work, SAMPLES)
        results[f"{SAMPLES} samples, {condition}"] = side_by_side(
            ours, partial(sampling, twin, work), arguments, device
        )

    inject_lora(model, LORA)
    initialise_lora(model, seed=0)
    config = LoraConfig(r=LORA.rank, lora_alpha=LORA.alpha, target_modules="all-linear", task_type="SEQ_2_SEQ_LM")  # type: ignore[arg-type]
    groups, adapted = workload.typical_slice(everything, arguments.batch_size), get_peft_model(twin, config).train()
    step, theirs_at = our_step(make_trainer(model, ranks, None), groups), partial(pairwise_step, adapted, groups)
    losses = {"ours": step(), "transformers": theirs_at(1)()}
    if abs(losses["ours"] / losses["transformers"] - 1) > (1e-4 if dtype == torch.float32 else 0.05):
        raise SystemExit(f"the two steps have different losses: {losses}")
    results["CPL step"] = side_by_side(step, theirs_at, arguments, device) | {
        "pairs": count_examples(groups),
        "loss": losses,
    }
    return results


def main() -> None:
    device = harness.default_device()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="google-t5/t5-small", help=f"a T5, or one of {', '.join(SHAPES)}")
    add("--pairs", type=Path, help="a pairs file (default: a built-in workload of the same lengths as WMT22's)")
    add("--batch-size", type=int, default=16, help="pairs in the step")
    add("--sentences", type=int, default=128 if device.type == "cuda" else 16, help="to sample for")
    add("--peer-batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    add("--repeats", type=int, default=3)
    add("--out", type=Path, default="runs/benchmarks/encoder-decoder.json")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        if arguments.model in SHAPES:
            from transformers import T5Config, T5ForConditionalGeneration

            config = T5Config(decoder_start_token_id=0, **SHAPES[arguments.model])
            T5ForConditionalGeneration(config).save_pretrained(folder)
        results = measure(folder if arguments.model in SHAPES else arguments.model, arguments, device)
    about = {
        "model": arguments.model,
        "pairs": arguments.pairs and arguments.pairs.name,
        "sentences": arguments.sentences,
    }
    harness.write_json(arguments.out, harness.describe_machine(device, ["transformers", "peft"]) | about | results)
    rows = [
        [name, *map(statistics.median, own["seconds"].values()), own["batch_size"], own["ours_is_faster_by"]]
        for name, own in results.items()
    ]
    print(tabulate(rows, ["", "ours, s", "transformers, s", "its batch size", "ours is faster by"], floatfmt=".3g"))


if __name__ == "__main__":
    main()
