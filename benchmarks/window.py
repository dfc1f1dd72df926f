"""The tokens that the strided window and --shuffle runs save, counted beside the paper's window. Nothing is timed."""

import argparse
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.decode_counts import count_work
from benchmarks.harness import write_json
from cpl_kernels.attention import count_rows
from cplcore.api import read_corpus
from cplcore.corpus.corpus import Corpus, Sentence
from cplcore.decoding.engine import GPU_PACE
from cplcore.decoding.outputs import Request
from cplcore.method import CONDITIONS, Condition
from cplcore.model.hub import SMALL_FILES, local_folder
from cplcore.model.packing import packed_tokens
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.tokens import Tokens
from cplcore.prompts.wording import Prompter
from cplcore.settings import PromptSettings, TrainSettings
from cplcore.training.data import load_groups
from cplcore.training.schedule import endless_steps, passes_by_rank, steps_per_epoch

TARGETS = {"SFT": 0.7, "prefill": 0.4}


def sft_tokens(
    corpora: list[Corpus], prompter: Prompter, shuffle: str, batch_size: int, world_sizes: Sequence[int], budget: int
) -> dict[str, int]:
    """An epoch under both conditions, in the trainer's own steps and passes. A step waits for its fullest rank."""
    groups, _ = load_groups(corpora, TrainSettings.checked({"objective": "sft", "shuffle": shuffle}), prompter)
    steps = list(islice(endless_steps(groups, batch_size, 0), steps_per_epoch(groups, batch_size)))
    counts = {}
    for ranks in world_sizes:
        loads = [
            [
                sum(packed_tokens(completion for group in batch for completion in group.completions) for batch in own)
                for own in passes_by_rank(step, ranks, budget)
            ]
            for step in steps
        ]
        counts[f"SFT, ranks: {ranks}"] = sum(map(sum, loads))
        if ranks > 1:
            counts[f"SFT, the fullest of {ranks} ranks, times {ranks}"] = ranks * sum(map(max, loads))
    return counts


def prefill_tokens(prompts: list[Tokens], budget: int) -> int:
    """In the engine's own passes."""
    requests = [Request(prompt, 1, [None]) for prompt in prompts]
    return count_work(requests, pace=GPU_PACE._replace(prefill_rows=budget))["prefill"]


def _prompts(sentences: list[Sentence], prompter: Prompter, condition: Condition) -> list[Tokens]:
    return prompter.tokenizer.encode_prompts([prompter.prompt(sentence, condition) for sentence in sentences])


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    languages = {"src_lang": arguments.src_lang, "tgt_lang": arguments.tgt_lang}
    corpora = [read_corpus(data, ref=ref, **languages) for data, ref in zip(arguments.data, arguments.ref, strict=True)]
    sentences = [sentence for corpus in corpora for sentence in corpus.complete_sentences()]
    tokenizer, budget = ChatTokenizer(local_folder(arguments.tokenizer, SMALL_FILES)), arguments.micro_batch_tokens
    layouts = {
        "paper": (0, "sentences"),
        "strides": (arguments.context_stride, "sentences"),
        "strides and runs": (arguments.context_stride, "runs"),
    }
    tokens = {}
    for name, (stride, shuffle) in layouts.items():
        prompter = Prompter(PromptSettings.checked(languages | {"context_stride": stride}), tokenizer)
        sent, ctx = (_prompts(sentences, prompter, condition) for condition in CONDITIONS)
        tokens[name] = sft_tokens(corpora, prompter, shuffle, arguments.batch_size, arguments.ranks, budget) | {
            "prefill": prefill_tokens(sent + ctx, budget),
            "prefill, ctx alone": prefill_tokens(ctx, budget),
            "prompts, unpacked": sum(map(len, sent + ctx)),
        }
    # No stride does better than a start that never moves, with all prompts in one pass.
    unmoved = Prompter(PromptSettings.checked(languages | {"context_stride": 2**62}), tokenizer)
    floor = count_rows(prompt[:-1] for own in CONDITIONS for prompt in _prompts(sentences, unmoved, own))
    return {
        "data": [path.name for path in arguments.data],
        "tokenizer": Path(arguments.tokenizer).name,
        **{name: getattr(arguments, name) for name in ("context_stride", "batch_size", "micro_batch_tokens")},
        "sentences": len(sentences),
        "documents": len({sentence.document for sentence in sentences}),
        "tokens": tokens,
        "of_the_papers": {row: count / tokens["paper"][row] for row, count in tokens["strides and runs"].items()},
        "least_prefill_of_the_papers": floor / tokens["paper"]["prefill"],
        "targets": TARGETS,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, nargs="+", required=True, help="source files with documents")
    add("--ref", type=Path, nargs="+", required=True, help="a reference file for each")
    add("--src-lang", default="en")
    add("--tgt-lang", default="de")
    add("--tokenizer", default="Qwen/Qwen3-8B", help="a checkpoint; its weights are not read")
    add("--context-stride", type=int, default=256)
    add("--batch-size", type=int, default=256, help="examples a step")
    add("--micro-batch-tokens", type=int, default=4096, help="packed tokens a pass, in SFT and in prefill")
    add("--ranks", type=int, nargs="+", default=[1, 8])
    add("--out", type=Path, default="runs/benchmarks/window.json")
    arguments = parser.parse_args()
    if len(arguments.data) != len(arguments.ref):
        parser.error("--ref needs one file for each of --data")
    write_json(arguments.out, result := measure(arguments))
    rows = [
        [row, *(own[row] / result["sentences"] for own in result["tokens"].values()), ratio]
        for row, ratio in result["of_the_papers"].items()
    ]
    print(tabulate(rows, ["tokens a sentence", *result["tokens"], "ratio"], floatfmt=["", ".0f", ".0f", ".0f", ".3f"]))
    print(f"the least prefill that any stride could give: {result['least_prefill_of_the_papers']:.3f}")
    print("targets: at most", ", ".join(f"{ratio} for {name}" for name, ratio in TARGETS.items()))


if __name__ == "__main__":
    main()
