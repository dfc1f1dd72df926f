"""How many tokens do the strided window and --shuffle runs save? Count them beside the paper's window.

python -m benchmarks.window --data dev.en test.en --ref dev.de test.de
"""

import argparse
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.decode_counts import count_work
from benchmarks.support import harness, workload
from cpl_kernels.attention import count_rows
from cplcore import read_corpus
from cplcore.corpus.corpus import Corpus, Sentence
from cplcore.decoding.scheduler import GPU_LIMITS, Request
from cplcore.method import CONDITIONS, Condition
from cplcore.model.packing import packed_tokens
from cplcore.prompts.prompter import Prompter
from cplcore.prompts.tokens import Tokens
from cplcore.settings import PromptSettings, TrainSettings
from cplcore.training.data import load_groups
from cplcore.training.examples import Group
from cplcore.training.schedule import endless_steps, passes_by_rank, steps_per_epoch


def _tokens(batches: list[list[Group]]) -> int:
    return sum(packed_tokens(completion for group in batch for completion in group.completions) for batch in batches)


def sft_tokens(
    corpora: list[Corpus], prompter: Prompter, shuffle: str, batch_size: int, world_sizes: Sequence[int], budget: int
) -> dict[str, int]:
    """Count the packed tokens of an epoch under both conditions, in the trainer's steps and micro-batches."""
    groups, _ = load_groups(corpora, TrainSettings.checked({"objective": "sft", "shuffle": shuffle}), prompter)
    steps = list(islice(endless_steps(groups, batch_size, 0), steps_per_epoch(groups, batch_size)))
    counts = {}
    for ranks in world_sizes:
        loads = [[_tokens(batches) for batches in passes_by_rank(step, ranks, budget)] for step in steps]
        counts[f"SFT, ranks: {ranks}"] = sum(map(sum, loads))
        if ranks > 1:  # a step waits for its busiest rank
            counts[f"SFT, the fullest of {ranks} ranks, times {ranks}"] = ranks * sum(map(max, loads))
    return counts


def prefill_tokens(prompts: list[Tokens], budget: int) -> int:
    """Count the packed tokens of the decoding engine's prefill passes."""
    requests = [Request(prompt, 1, [None]) for prompt in prompts]
    return count_work(requests, batch_limits=GPU_LIMITS._replace(max_prefill_tokens=budget))["prefill"]


def _prompts(sentences: list[Sentence], prompter: Prompter, condition: Condition) -> list[Tokens]:
    return prompter.tokenizer.encode_prompts([prompter.prompt(sentence, condition) for sentence in sentences])


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    languages = {"src_lang": arguments.src_lang, "tgt_lang": arguments.tgt_lang}
    corpora = [read_corpus(data, ref=ref, **languages) for data, ref in zip(arguments.data, arguments.ref, strict=True)]
    sentences = [sentence for corpus in corpora for sentence in corpus.complete_sentences()]
    tokenizer, budget = workload.load_tokenizer(arguments.tokenizer), arguments.micro_batch_tokens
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
    floor = count_rows(prompt[:-1] for condition in CONDITIONS for prompt in _prompts(sentences, unmoved, condition))
    return {
        "data": [path.name for path in arguments.data],
        "tokenizer": Path(arguments.tokenizer).name,
        **{name: getattr(arguments, name) for name in ("context_stride", "batch_size", "micro_batch_tokens")},
        "sentences": len(sentences),
        "documents": len({sentence.document for sentence in sentences}),
        "tokens": tokens,
        "of_the_papers": {row: count / tokens["paper"][row] for row, count in tokens["strides and runs"].items()},
        "least_prefill_of_the_papers": floor / tokens["paper"]["prefill"],
    }


def main() -> None:
    parser = harness.make_parser(__doc__, "runs/benchmarks/window.json")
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
    arguments = parser.parse_args()
    if len(arguments.data) != len(arguments.ref):
        parser.error("--ref needs one file for each of --data")
    result = measure(arguments)
    harness.write_result(arguments.out, result)
    rows = [
        [row, *(counts[row] / result["sentences"] for counts in result["tokens"].values()), ratio]
        for row, ratio in result["of_the_papers"].items()
    ]
    print(tabulate(rows, ["tokens a sentence", *result["tokens"], "ratio"], floatfmt=["", ".0f", ".0f", ".0f", ".3f"]))
    print(f"the least prefill that any stride could give: {result['least_prefill_of_the_papers']:.3f}")


if __name__ == "__main__":
    main()
