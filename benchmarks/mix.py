"""What does a mix of directions cost? Compare it with the same sentences, all labelled with one direction.

python -m benchmarks.mix --data src.eng --ref ref.deu ref.spa --docs ids
"""

import argparse
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

from tabulate import tabulate

import cplcore
from benchmarks.support import harness, models
from benchmarks.window import prefill_tokens, sft_tokens
from cplcore.corpus.corpus import Corpus
from cplcore.method import CONDITIONS
from cplcore.settings import TrainSettings
from cplcore.training.data import load_groups


def corpora(arguments: argparse.Namespace) -> dict[str, Corpus]:
    """Return the two corpora. Each document has one target language, so that neither corpus repeats a prompt."""
    by_language = [cplcore.read_corpus(arguments.data, ref=ref, docs=arguments.docs) for ref in arguments.ref]
    first = by_language[0]
    documents = dict.fromkeys(sentence.doc for sentence in first)
    corpus_of = dict(zip(documents, cycle(by_language), strict=False))
    mix = first.with_sentences(corpus_of[sentence.doc][number] for number, sentence in enumerate(first))
    relabelled = mix.with_sentences(replace(sentence, direction=mix[0].direction) for sentence in mix)
    return {"mix": mix, "one direction": relabelled}


def measure(arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    model, both = cplcore.Model(arguments.model), corpora(arguments)
    prompter, device = model.prompter, model.ranks.device
    results: dict[str, dict[str, Any]] = {}
    for name, corpus in both.items():
        prompts = [prompter.prompt(sentence, condition) for sentence in corpus for condition in CONDITIONS]
        results[name] = sft_tokens([corpus], prompter, "sentences", batch_size=256, world_sizes=[1, 8], budget=4096)
        results[name]["prefill"] = prefill_tokens(model.tokenizer.encode_prompts(prompts), budget=4096)

    def train(corpus: Corpus) -> None:
        spaced = corpus[:: max(1, len(corpus) // arguments.sentences)][: arguments.sentences]
        cplcore.train(model, spaced, objective="sft", max_steps=1)

    def tokenise(corpus: Corpus) -> None:
        load_groups([corpus], TrainSettings.checked({"objective": "sft"}), prompter)

    train(both["mix"][:1])  # the warm-up
    for label, work in {"seconds to tokenise all": tokenise, "seconds for a step": train}.items():
        runs = {name: partial(work, corpus) for name, corpus in both.items()}
        for name, seconds in harness.time_side_by_side(runs, device, arguments.repeats).items():
            results[name][label] = round(median(seconds), 2)
    return results


def main() -> None:
    parser = harness.make_parser(__doc__, "runs/benchmarks/mix.json")
    add = parser.add_argument
    add("--data", type=Path, required=True, help="a source file, named after its language")
    add("--ref", type=Path, nargs="+", required=True, help="its translations, each named after its language")
    add("--docs", type=Path, help="its document ids")
    add("--model", default=models.SMALL_REAL_MODEL)
    add("--sentences", type=int, default=6, help="in the timed step")
    add("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    results = measure(arguments)
    mix, one = results.values()
    print(tabulate([(key, mix[key], one[key], mix[key] / one[key]) for key in mix], ["", *results, "ratio"]))
    harness.write_result(arguments.out, harness.describe_machine(harness.default_device()) | results)


if __name__ == "__main__":
    main()
