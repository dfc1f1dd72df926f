"""Bad input gets one line that names its cause, before anything is written."""

import json
import re

import pytest

from cplcore.cli.options import VERBS
from tests.promises.write_release_files import flags as flags_of_verbs
from tests.runtime.test_own_files import write_candidates
from tests.support.commands import finish, start, write_jsonl
from tests.support.oracle import example_pairs
from tests.support.tiny_models import DEMO


@pytest.fixture
def job(tiny, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", example_pairs(1))
    return {"objective": "cpl", "model": tiny(), "data": data, "out": tmp_path / "out", "max_steps": 1}


def test_a_real_process_prints_one_line(job, tmp_path):
    printed = finish(start("train", **job | {"data": tmp_path / "absent.jsonl"}), 2)
    assert len(printed.splitlines()) == 1 and printed.startswith(f"error: {tmp_path / 'absent.jsonl'}: ")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"doc": "d", "index": ', "JSON"),
        (json.dumps({k: v for k, v in example_pairs(1)[0].items() if k != "rejected"}), "rejected"),
        (json.dumps(example_pairs(1)[0] | {"kind": "crossed"}), "kind"),
        (json.dumps(example_pairs(1)[0] | {"chosen": None}), "chosen"),
    ],
)
def test_a_malformed_line_is_named(cpl, job, line, cause):
    job["data"].write_text(job["data"].read_text() + line + "\n")
    error = cpl.fails("train", **job)
    assert f"{job['data']}:5: " in error and cause in error and not job["out"].exists()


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
def test_bad_options(cpl, job, changes, message):
    assert message in cpl.fails("train", **job | changes) and not job["out"].exists()


def test_an_output_folder_that_cannot_be_made(cpl, job):
    assert "cannot write" in cpl.fails("train", **job | {"out": job["data"] / "inside a file"})


def test_flags_win_over_a_config_file_which_wins_over_the_preset(cpl, job, tmp_path):
    config = tmp_path / "train.toml"
    config.write_text('preset = "released"\nlr = 0.5\nlora-rank = 2\nprompts = "paper"\n')
    cpl("train", **job, config=config, lr=0.25)
    settings = json.loads((job["out"] / "run.json").read_text())["settings"]
    assert settings.items() >= {"lr": 0.25, "lora_rank": 2, "step_loss": "pairs", "prompts": "paper"}.items()
    config.write_text("lora_rnak = 2\n")
    assert "train.toml: unknown key 'lora_rnak' (did you mean 'lora_rank'?)" in cpl.fails("train", **job, config=config)


@pytest.mark.parametrize("verb", VERBS)
def test_help_names_every_option_and_torchrun_accepts_them(cpl, capsys, verb):
    from torch.distributed.run import parse_args

    with pytest.raises(SystemExit):
        cpl(verb, "--help")
    printed = capsys.readouterr().out
    flags = [f"--{n.replace('_', '-')}" for n in VERBS[verb].options.model_fields if n != VERBS[verb].positional]
    assert all(flag in printed for flag in flags)
    assert parse_args(["train.py", *flags]).training_script_args == flags


@pytest.mark.parametrize("verb", VERBS)
def test_help_begins_with_what_most_runs_need_and_shows_all_choices(cpl, capsys, verb):
    with pytest.raises(SystemExit):
        cpl(verb, "--help")
    printed = capsys.readouterr().out
    _, first, *_ = re.split(r"\n\n(?=[A-Z][^\n.]+:\n)", printed)
    assert first.startswith("Most runs need:") and "--out" in first and len(re.findall(r"^  \S", first, re.M)) <= 7
    for name, own in flags_of_verbs()[verb].items():
        assert not own["choices"] or f"{name} {{{','.join(own['choices'])}}}" in printed


def test_help_and_work_on_files_alone_import_no_torch(tmp_path):
    (text := tmp_path / "text.txt").write_text("un deux\n")
    candidates, loose = write_candidates(tmp_path / "c.jsonl"), {"min_words": 0, "max_margin": 1}
    without = "import sys; sys.modules['torch'] = None"
    assert "translate" in finish(start("--help", prelude=without))
    finish(start("eval", prelude=without, hyp=text, ref=text, tgt_lang="fr", out=tmp_path / "scores"))
    finish(start("sample", prelude=without, candidates=candidates, out=tmp_path / "pairs", **loose))
