"""Writes the files that the promises' tests open, in a checkout of a release:

    python tests/promises/write_release_files.py NEW_FOLDER

The result is committed under the release's name, and never written again. Its texts are the demo's, model-written.
"""

import inspect
import itertools
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

RELEASES = "0bf7843", "dca7f56"
LANGUAGES = "--src-lang en --tgt-lang fr --context-tokens 16"
STEPS = "--batch-size 4 --max-steps 3 --lr 0.003 --device cpu"
DECODING = "--model model --adapter sft/adapter --data corpus.jsonl --max-new-tokens 20 --device cpu"
LOOSE = "--metric chrf --min-words 0 --min-score=-1 --min-margin 0 --max-margin 1"
# Each of these runs to its end into NAME, and is interrupted in NAME-half.
COMMANDS = {
    "sft": f"train --objective sft --model model --data corpus.jsonl --lora-rank 2 {LANGUAGES} {STEPS}",
    "full": f"train --objective sft --model model --data corpus.jsonl --lora-rank 0 {LANGUAGES} {STEPS}",
    "sample": f"sample {DECODING} {LOOSE}",
    "cpl": f"train --objective cpl --model model --adapter sft/adapter --data sample/pairs.jsonl {STEPS}",
    "eval": f"eval {DECODING} --resamples 100",
    "translated.txt": f"translate {DECODING}",
    "recipe": "run recipe.toml",
    "dpo": f"train --objective cpl --loss dpo --model model --adapter sft/adapter --data sample/pairs.jsonl {STEPS}",
    "canary": f"train --objective sft --model model --data canary.jsonl --lora-rank 2 {LANGUAGES} {STEPS}",
    "on-defaults": "train --objective sft --model t5 --data corpus.jsonl --lora-rank 2 --src-lang en --tgt-lang fr "
    "--epochs 3 --device cpu",
    "rounds": f"rounds {DECODING} {LOOSE} --valid-corpus corpus.jsonl --rounds 1 --max-steps 3",
}
RECIPE = """extends = "demo"
[common]
model = "model"
device = "cpu"
max_steps = 1
max_new_tokens = 20
lora_rank = 2
resamples = 100
[stages.sft]
data = "corpus.jsonl"
[stages.sample]
data = "corpus.jsonl"
min_words = 0
min_score = -1.0
[stages.eval-base]
data = "corpus.jsonl"
[stages.eval-sft]
data = "corpus.jsonl"
[stages.eval-cpl]
data = "corpus.jsonl"
"""


def signatures():
    """Return each public function's, class's and method's arguments, as (name, kind, default)."""
    import cpl_kernels
    import cplcore

    found = {}
    for package in (cplcore, cpl_kernels):
        for name in package.__all__:
            thing = getattr(package, name)
            methods = {f".{k}": v for k, v in vars(thing).items() if k[0] != "_" and inspect.isfunction(v)}
            for suffix, function in ({"": thing.__init__ if inspect.isclass(thing) else thing} | methods).items():
                arguments = inspect.signature(function).parameters.values()
                found[f"{package.__name__}.{name}{suffix}"] = [
                    [a.name, a.kind.name, repr(a.default)] for a in arguments
                ]
    return found


def flags():
    """Return each command's flags, as its parser has them."""
    from cplcore.cli import main

    parsers = []
    with (
        patch("argparse.ArgumentParser.parse_args", lambda parser, _: parsers.append(parser) or sys.exit()),
        suppress(SystemExit),
    ):
        main([])
    (verbs,) = (action.choices for action in parsers[0]._actions if action.dest == "verb")
    return {
        verb: {
            flag: {"values": action.nargs, "choices": list(action.choices or ())}
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        }
        for verb, parser in verbs.items()
    }


def write_models():
    from tests.support.tiny_models import DEMO, write_tiny_model
    from tests.support.translators import write_translator

    Path("corpus.jsonl").write_text("".join(DEMO["sft"].read_text().splitlines(keepends=True)[:4]))
    write_tiny_model(Path("model"), "qwen3", hidden_size=16, intermediate_size=16, head_dim=4)
    # With a fifth of the tokens as stop tokens, a random model's outputs end by themselves.
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": list(range(100))}))
    rows = [json.loads(line) for line in Path("corpus.jsonl").read_text().splitlines()]
    canary = rows[0] | dict.fromkeys(("src", "ref"), "CANARY GUID 0123")
    Path("canary.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [canary, *rows]))
    write_translator(Path("t5"), "t5", d_model=16, d_kv=4, d_ff=16, num_layers=1, num_decoder_layers=1)
    Path("t5/spiece.model").unlink()  # this and the normalizer hold a large table of Unicode
    tokenizer = Path("t5/tokenizer.json")
    tokenizer.write_text(json.dumps(json.loads(tokenizer.read_text()) | {"normalizer": None}))


def interrupted(verb):
    """Training is stopped after its first step, and the others at their third result."""
    from cplcore.runtime.journal import Journal
    from cplcore.training.trainer import Trainer

    launch, keep, results = Trainer.launch, Journal._keep, itertools.count(1)

    def signalled(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return launch(*arguments)

    def keep_then_stop(*arguments):
        keep(*arguments)
        if next(results) == 3:
            raise KeyboardInterrupt

    return (
        patch.object(Trainer, "launch", signalled)
        if verb in ("train", "rounds")
        else patch.object(Journal, "_keep", keep_then_stop)
    )


def write_all(folder):
    from cplcore.cli import main

    folder.mkdir()
    os.chdir(folder)
    Path("interface.json").write_text(json.dumps({"signatures": signatures(), "flags": flags()}, indent=0))
    Path("recipe.toml").write_text(RECIPE)
    write_models()
    for name, command in COMMANDS.items():
        assert main([*command.split(), "--out", name]) == 0
        with interrupted(command.split()[0]):
            assert main([*command.split(), "--out", f"{name}-half"]) > 128
    # This one has written its translations, and fails in its metric.
    with patch("cplcore.evaluation.scoring.Scorecard.score_all", side_effect=KeyboardInterrupt):
        assert main([*COMMANDS["eval"].split(), "--out", "eval-unscored"]) > 128
    assert main(["export", "--model", "model", "--adapter", "sft/adapter", "--out", "export"]) == 0
    split = "--sft-sentences 1 --preference-docs 0 --test-docs 0 --out split"
    assert main(["corpus", "corpus.jsonl", *split.split()]) == 0


if __name__ == "__main__":
    sys.path[:0] = [os.getcwd(), os.path.join(os.getcwd(), "kernels")]
    with patch("cplcore.evaluation.report.Report._render_page", return_value="Left out for its size."):
        write_all(Path(sys.argv[1]))
