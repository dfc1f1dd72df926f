"""Does CPL learn? Train the paper's systems from scratch on a generated language, and test them on held-out documents.

    OMP_NUM_THREADS=1 python -m benchmarks.learning.controlled

The runs go into a folder beside --out.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from tabulate import tabulate
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from tokenizers.trainers import WordLevelTrainer

from benchmarks.learning.language import GENDERS, Language
from benchmarks.support import harness, models, workload
from cplcore import Model
from cplcore.cli.options import RunOptions
from cplcore.evaluation.results import Evaluation
from cplcore.method import CONDITIONS, KINDS
from cplcore.prompts.prompter import WORDINGS
from cplcore.recipes import pipeline
from cplcore.recipes.recipe_file import read_recipe_file
from cplcore.recipes.stages import Stage, read_stages
from cplcore.runtime.files import json_line, write_json, write_lines
from cplcore.runtime.text import read_json_object
from cplcore.settings import TrainSettings
from cplcore.training.run import build_trainer

RECIPE = str(Path(__file__).with_suffix(".toml"))
DOCUMENTS = {"sft": 1200, "preference": 300, "test": 150}
SHAPE = models.SHAPES["tiny"] | {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "rope_theta": 1e3}
CHANCE = 100 / GENDERS

Systems = dict[str, dict[str, Any]]  # each system's results for one seed


def write_untrained_model(folder: Path, language: Language, seed: int) -> None:
    """Write a random model whose tokenizer has a token for each word."""
    tokenizer = Tokenizer(WordLevel(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = WordLevelTrainer(special_tokens=["<unk>", "<|endoftext|>"], show_progress=False)
    tokenizer.train_from_iterator(
        [*language.spellings(), WORDINGS["paper"].sent, WORDINGS["paper"].ctx, "\n", "English French sentence"], trainer
    )
    models.write_random_model(folder, SHAPE | {"vocab_size": tokenizer.get_vocab_size()}, seed)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|endoftext|>"})


def pair_accuracy(stage: Stage, pairs: Path) -> dict[str, float]:
    """Return the percentage of pairs whose chosen answer the stage's model finds likelier: overall, and by kind."""
    model = Model(stage.values["model"], stage.values.get("adapter"), device="cpu")
    groups = workload.tokenize_pairs(pairs, model.prompter)
    metrics = build_trainer(model, TrainSettings.checked({"objective": "cpl"})).validate(groups)
    by_kind = {str(kind): 100 * metrics[f"{kind}/accuracy"] for kind in KINDS if f"{kind}/accuracy" in metrics}
    return {"pairs": metrics["pairs"], "all": 100 * metrics["accuracy"], **by_kind}


def write_pairs_without_guesses(pairs: Path, out: Path, language: Language) -> None:
    """Leave out the sent pairs that differ just in the pronoun. Nothing in their prompt says which side is right."""

    def is_guess(pair: dict[str, Any]) -> bool:
        return pair["kind"] == "sent" and language.equal_but_for_pronouns(pair["chosen"], pair["rejected"])

    write_lines(out, (json_line(pair) for pair in harness.read_jsonl(pairs) if not is_guess(pair)))


def run_seed(seed: int, error_rate: float, folder: Path, only: list[str], changes: list[str]) -> Systems:
    """Run the recipe and test its systems. The seed picks the language, its texts, the weights and the samples."""
    language = Language(seed)
    for split, count in DOCUMENTS.items():
        rows = language.documents(split, count, error_rate if split == "sft" else 0)
        write_lines(folder / f"{split}.jsonl", map(json_line, rows))
    write_untrained_model(folder / "untrained", language, seed)
    files = [f"files.{split}={folder / split}.jsonl" for split in DOCUMENTS]
    settings = [f"model={folder / 'untrained'}", f"seed={seed}", *files, *changes]
    with redirect_stdout(sys.stderr):
        pipeline.run(RunOptions.model_validate({"recipe": RECIPE, "out": folder, "set": settings, "only": only}))

    held_out, no_guesses = folder / "held-out/pairs.jsonl", folder / "no-guesses.jsonl"
    write_pairs_without_guesses(held_out, no_guesses, language)
    systems: Systems = {}
    scores = read_json_object(folder / "scores.json")["systems"]
    for stage in read_stages(read_recipe_file(RECIPE, settings), folder, only):
        if stage.command == "eval":
            evaluation, results = Evaluation.read(stage.folder), systems.setdefault(stage.system, {})
            for condition, output in evaluation.outputs.items():
                pronouns = language.pronoun_accuracy(output.texts, [ref or "" for ref in evaluation.references])
                chrf = scores[f"{stage.system} ({condition})"]["chrf"]
                results[condition] = {"pronouns": pronouns, "chrf": chrf["score"], "chrf_against": chrf["against"]}
            if "condition" not in stage.values:  # the pairs need both
                results["pair_accuracy"] = pair_accuracy(stage, held_out)
                results["without_guesses"] = pair_accuracy(stage, no_guesses)
    return systems


def failed_checks(systems: Systems) -> Iterator[str]:
    """Say where one seed's systems do not behave as the task demands."""
    for name, results in systems.items():
        if "ctx" in results and results["ctx"]["pronouns"] < 90:
            yield f"{name} gets under 90% of the pronouns in context"
        if "sent" in results and abs(results["sent"]["pronouns"] - CHANCE) > 10:
            yield f"{name} is over 10 points from chance on the pronouns without context"
    if systems["CPL"]["pair_accuracy"]["all"] <= systems["joint SFT"]["pair_accuracy"]["all"]:
        yield "CPL does not raise the held-out pair accuracy"


def table(by_seed: list[Systems]) -> str:
    columns = {f"pronouns, {condition}": (condition, "pronouns") for condition in map(str, CONDITIONS)}
    columns |= {f"chrF, {condition}": (condition, "chrf") for condition in CONDITIONS}
    columns |= {"pair accuracy": ("pair_accuracy", "all"), "without guesses": ("without_guesses", "all")}

    def cell(name: str, part: str, metric: str) -> str:
        return " / ".join(f"{systems[name][part][metric]:.1f}" for systems in by_seed if part in systems[name])

    rows = [[name, *(cell(name, *column) for column in columns.values())] for name in by_seed[0]]
    return tabulate(rows, ["system", *columns], "github", disable_numparse=True)


def main() -> None:
    parser = harness.make_parser(__doc__, "runs/benchmarks/controlled.json")
    add = parser.add_argument
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--error-rate", type=float, default=0.6, help="how often the SFT corpus takes a false friend (%(default)s)")
    add("--only", nargs="+", default=[], metavar="STAGE", help="the eval stages to run, beside joint SFT's and CPL's")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="change the recipe, as with `cpl run`")
    arguments = parser.parse_args()

    started = time.process_time()
    only = ["eval-sft", "eval-cpl", "held-out", *arguments.only] if arguments.only else []  # the checks need these
    seeds = {
        seed: run_seed(seed, arguments.error_rate, arguments.out.with_suffix("") / str(seed), only, arguments.set)
        for seed in arguments.seeds
    }
    failed = [f"seed {seed}: {check}" for seed, systems in seeds.items() for check in failed_checks(systems)]
    result = {"error_rate": arguments.error_rate, "changes": arguments.set, "failed_checks": failed, "seeds": seeds}
    harness.write_result(arguments.out, harness.describe_machine(harness.CPU) | result)
    print(table(list(seeds.values())), *failed, sep="\n")
    print(f"{time.process_time() - started:.0f} s of processor time")


if __name__ == "__main__":
    main()
