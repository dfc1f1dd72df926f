"""Flags, config files and --help. A value that cannot work is refused at once."""

import json
import re

import pytest

from cplcore.cli.options import SUBCOMMANDS
from cplcore.runtime.errors import flag
from tests.promises.write_release_files import flags as flags_by_command
from tests.support.commands import finish, start, write_two_candidates
from tests.support.tiny_models import DEMO

# None of these files exists.
GIVEN = {
    "train": {"objective": "sft", "model": "./m", "data": "d"},
    **{command: {"model": "./m", "data": "d"} for command in ("sample", "eval", "translate")},
    "corpus": {},
    "run": {},
}
# Any finite value of these means something.
UNBOUNDED = {"max_grad_norm", "min_score", "min_margin", "max_margin", "seed"}


@pytest.mark.parametrize("command", GIVEN)
def test_every_number_has_an_upper_bound(cpl, command):
    words = [command] if GIVEN[command] else [command, "file"]
    for name, field in SUBCOMMANDS[command].options.model_fields.items():
        annotation = str(field.annotation)
        if ("int" in annotation or "float" in annotation) and "Literal" not in annotation and name not in UNBOUNDED:
            error = cpl.fails(*words, **GIVEN[command], **{name: "9" * 20 if "int" in annotation else "1e308"}, out="o")
            assert f"{flag(name)}: Input should be less than" in error


@pytest.mark.parametrize(
    ("command", "change", "message"),
    [
        ("sample", {"temperature": 1e-50}, "--temperature: Input should be greater"),
        ("sample", {"min_margin": 0.5, "preset": "paper"}, "--min-margin 0.5 is above --max-margin 0.1"),
        ("sample", {"min_words": 6, "max_words": 2}, "--min-words 6 is above --max-words 2"),
        ("train", {"valid_ref": "r"}, "go with --valid-data"),
        ("train", {"valid_docs": "r", "valid_data": "v", "objective": "cpl"}, "--objective sft"),
        *(
            (command, {"src_lang": "en", "tgt_lang": "English"}, "same language")
            for command in ("train", "sample", "eval", "translate")
        ),
    ],
)
def test_values_that_cannot_work_are_refused(cpl, command, change, message):
    assert message in cpl.fails(command, **GIVEN[command] | change, out="o")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "./absent"}, "./absent: no such folder"),
        ({"model": None}, "--model is required"),
        ({"lr": "fast"}, "--lr: Input should be a valid number"),
        ({"lr": "nan"}, "--lr: Input should be a finite number"),
        ({"batch_size": 0}, "--batch-size: Input should be greater"),
        ({"objective": "dpo"}, "invalid choice"),
        ({"batch": 4}, "unrecognized arguments: --batch"),
        ({"patience": 2}, "--patience needs --valid-data"),
        ({"objective": "sft", "data": DEMO["sft"]}, "--src-lang and --tgt-lang are required"),
    ],
)
def test_a_bad_option_is_named_and_nothing_is_written(cpl, job, changes, message):
    assert message in cpl.fails("train", **job | changes) and not job["out"].exists()


def test_flags_win_over_a_config_file_which_wins_over_the_preset(cpl, job, tmp_path):
    config = tmp_path / "train.toml"
    config.write_text('preset = "released"\nlr = 0.5\nlora-rank = 2\nprompts = "paper"\n')
    cpl("train", **job, config=config, lr=0.25)
    settings = json.loads((job["out"] / "run.json").read_text())["settings"]
    assert settings.items() >= {"lr": 0.25, "lora_rank": 2, "step_loss": "pairs", "prompts": "paper"}.items()
    config.write_text("lora_rnak = 2\n")
    assert "train.toml: unknown key 'lora_rnak' (did you mean 'lora_rank'?)" in cpl.fails("train", **job, config=config)


@pytest.mark.parametrize("command", SUBCOMMANDS)
def test_help_shows_every_flag_and_choice_with_the_main_ones_first(cpl, capsys, command):
    from torch.distributed.run import parse_args

    with pytest.raises(SystemExit):
        cpl(command, "--help")
    printed = capsys.readouterr().out
    flags = [
        f"--{n.replace('_', '-')}"
        for n in SUBCOMMANDS[command].options.model_fields
        if n != SUBCOMMANDS[command].positional
    ]
    assert all(flag in printed for flag in flags)
    assert parse_args(["train.py", *flags]).training_script_args == flags  # torchrun passes them all on

    _, first, *_ = re.split(r"\n\n(?=[A-Z][^\n.]+:\n)", printed)
    assert first.startswith("Most runs need:") and "--out" in first and len(re.findall(r"^  \S", first, re.M)) <= 7
    for name, action in flags_by_command()[command].items():
        assert not action["choices"] or f"{name} {{{','.join(action['choices'])}}}" in printed


def test_help_and_work_on_files_alone_import_no_torch(tmp_path):
    (text := tmp_path / "text.txt").write_text("un deux\n")
    candidates, loose = write_two_candidates(tmp_path / "c.jsonl"), {"min_words": 0, "max_margin": 1}
    without = "import sys; sys.modules['torch'] = None"
    assert "translate" in finish(start("--help", prelude=without))
    finish(start("eval", prelude=without, hyp=text, ref=text, tgt_lang="fr", out=tmp_path / "scores"))
    finish(start("sample", prelude=without, candidates=candidates, out=tmp_path / "pairs", **loose))
