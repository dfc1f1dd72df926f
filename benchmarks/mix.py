"""What a mix of directions costs, beside the same sentences all labelled with one of them."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from tabulate import tabulate

import cplcore
from benchmarks import harness
from benchmarks.window import prefill_tokens, sft_tokens
from cplcore.corpus.corpus import Corpus
from cplcore.method import CONDITIONS
from cplcore.settings import TrainSettings
from cplcore.training.data import load_groups


def corpora(arguments: argparse.Namespace) -> dict[str, Corpus]:
    """The documents take the references in turn: with all of them, one direction would only repeat its prompts."""
    parts = [cplcore.read_corpus(arguments.data, ref=ref, docs=arguments.docs) for ref in arguments.ref]
    turn = {doc: number % len(parts) for number, doc in enumerate(dict.fromkeys(own.doc for own in parts[0]))}
    mix = parts[0].with_sentences(parts[turn[own.doc]][number] for number, own in enumerate(parts[0]))
    return {"mix": mix, "one direction": mix.with_sentences(replace(own, direction=mix[0].direction) for own in mix)}


def measure(arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    model, both = cplcore.Model(arguments.model), corpora(arguments)
    prompter, device = model.prompter, model.ranks.device
    results: dict[str, dict[str, Any]] = {}
    for name, corpus in both.items():
        prompts = model.tokenizer.encode_prompts([prompter.prompt(own, key) for own in corpus for key in CONDITIONS])
        results[name] = sft_tokens([corpus], prompter, "sentences", 256, [1, 8], 4096)
        results[name]["prefill"] = prefill_tokens(prompts, 4096)

    def train(corpus: Corpus) -> None:
        some = corpus[:: max(1, len(corpus) // arguments.sentences)][: arguments.sentences]
        cplcore.train(model, some, objective="sft", max_steps=1)

    def tokenise(corpus: Corpus) -> None:
        load_groups([corpus], TrainSettings.checked({"objective": "sft"}), prompter)

    train(both["mix"][:1])
    for label, work in {"seconds to tokenise all": tokenise, "seconds for a step": train}.items():
        runs = {name: partial(work, corpus) for name, corpus in both.items()}
        for name, seconds in harness.time_side_by_side(runs, device, arguments.repeats).items():
            results[name][label] = round(median(seconds), 2)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="a source file, named after its language")
    add("--ref", type=Path, nargs="+", required=True, help="its translations, each named after its language")
    add("--docs", type=Path, help="its document ids")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--sentences", type=int, default=6, help="in the timed step")
    add("--repeats", type=int, default=3)
    add("--out", type=Path, default="runs/benchmarks/mix.json")
    arguments = parser.parse_args()
    mix, one = (results := measure(arguments)).values()
    print(tabulate([(key, mix[key], one[key], mix[key] / one[key]) for key in mix], ["", *results, "ratio"]))
    harness.write_json(arguments.out, harness.describe_machine(harness.default_device()) | results)


if __name__ == "__main__":
    main()
