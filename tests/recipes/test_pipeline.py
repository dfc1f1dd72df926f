"""`cpl run` as a whole: its checks, what it shows and logs, and how it resumes."""

import signal

import pytest

from cplcore.recipes.workers import StageLog
from tests.support.commands import finish, start
from tests.support.evaluation import scores_in
from tests.support.training import assert_equal_to_rounding, assert_identical, signal_during


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            "[stages.cpl]\nbatch_sise = 4",
            "my.toml: [stages.cpl]: unknown key 'batch_sise' (did you mean 'batch_size'?)",
        ),
        ("[common]\ntemprature = 1", "my.toml: [common]: unknown key 'temprature'"),
        ("modle = 'x'", "my.toml: unknown key 'modle'"),
        ("[stages.cpl]\nlr = '1e-4'", "[stages.cpl]: 'lr': Input should be a valid number"),
        ("[stages.cpl]\nepochs = 1.5", "'epochs': Input should be a valid integer"),
        ("[stages.cpl]\nadapter = '@sfft/adapter'", "no earlier stage is named 'sfft' (did you mean 'sft'?)"),
        ("[stages.cpll]\nlr = 1", "'command' must be one of"),
        ("[stages.eval-cpl]\ndata = 'absent.jsonl'", "[stages.eval-cpl]: 'data': no such file"),
        ("[stages.eval-cpl]\ndata = 'my.toml'\nref = 'short.txt'", "stage eval-cpl: "),
        ("[stages.eval-cpl]\nmetrics = ['chrff']", "stage eval-cpl: unknown metric 'chrff'"),
        ("[stages.eval-cpl]\nmodel = './absent'", "stage eval-cpl: ./absent: no such folder"),
        ("[stages.eval-cpl]\nsystem = 'SFT'", "two eval stages have the system name 'SFT'"),
        ("[common]\ntgt_lang = 'Frenchhh'", "unknown language"),
        ("[files]\ncorpsu = 'short.txt'", "no stage uses the file 'corpsu'"),
        ("[common\n", "my.toml: not valid TOML"),
    ],
)
def test_a_mistake_is_named_before_any_stage_starts(cpl, tiny, tmp_path, lines, message):
    (tmp_path / "my.toml").write_text(f'extends = "demo"\n{lines}\n')
    (tmp_path / "short.txt").write_text("one line\n")
    assert message in cpl.fails("run", tmp_path / "my.toml", set=f"model={tiny()}", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_stage_shows_its_progress_and_keeps_the_rest_in_its_log(cpl, demo, ranks):
    printed = cpl("run", "demo", **demo, only="sample", ranks=ranks)
    shown = [line.rpartition("\r")[2].partition("%")[0] for line in printed.err.split("\n")[:-1]]
    logs = [demo["out"] / f"{name}.log" for name in ("sft", "sample")]
    rank_note = " (rank 0 of 2)" * bool(ranks)
    assert shown == [
        *(f"[1/2] sft: its log is {logs[0]}", "train: 100"),
        *(f"[2/2] sample: its log is {logs[1]}", f"sample{rank_note}: 100", f"score (chrf){rank_note}: 100"),
        f"1 warning in {logs[1]}",
    ]
    training, sampling = (path.read_bytes().decode() for path in logs)
    assert "finished after step 3" in training and training.count("train:") == 1 and "\r" not in training
    assert "hit the length cap" in sampling and "pairs from 16 sentences" in sampling and "pairs" not in printed.out


def test_a_log_is_there_before_its_first_line_and_keeps_an_earlier_runs(tmp_path):
    log = StageLog(tmp_path / "en-de/sft.log")
    assert log.path.read_text() == ""
    log.write("step 1\n")
    assert StageLog(log.path).path.read_text() == "step 1\n"


@pytest.mark.slow
def test_a_killed_run_resumes_and_two_ranks_agree(cpl, demo, tmp_path):
    out, whole = demo["out"], tmp_path / "whole"
    finish(start("run demo", **demo | {"out": whole}))
    finish(start("run demo", prelude=signal_during(5, "SIGKILL"), **demo), -signal.SIGKILL)
    printed = finish(start("run demo", **demo))
    assert printed.count("already finished") == 2 and "resuming after step 1" in printed
    assert_identical(out / "cpl", whole / "cpl")
    assert scores_in(out)["systems"] == scores_in(whole)["systems"]

    cpl("run", "demo", **demo | {"out": tmp_path / "two"}, ranks=2, only="eval-sft")
    assert_equal_to_rounding(tmp_path / "two/sft", whole / "sft")
    assert (tmp_path / "two/eval-sft/ctx.txt").read_text() == (whole / "eval-sft/ctx.txt").read_text()
