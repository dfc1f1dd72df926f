"""A log file gets a line now and then, and a terminal every redraw. The clock is simulated."""

import sys
from types import SimpleNamespace

import pytest
from tqdm import tqdm

from cplcore.recipes.workers import StageLog
from cplcore.runtime.progress import progress_bar


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("cplcore.runtime.progress.time", clock)
    return clock


def advance(clock, *bars):
    """A redraw of each bar every second, for 100 seconds."""
    for _ in range(100):
        clock.now += 1
        for bar in bars:
            bar.update()
            bar.refresh()
    for bar in bars:
        bar.close()


def starts(text):
    assert "\r" not in text and "\x1b" not in text
    return [" ".join(line.partition("%")[0].split()) for line in text.splitlines()]


def test_a_file_gets_a_line_every_half_minute_and_the_last(clock, capsys):
    advance(clock, progress_bar("train", 100, "step"))
    assert starts(capsys.readouterr().err) == ["train: 30", "train: 60", "train: 90", "train: 100"]


@pytest.mark.parametrize("on_terminal", [False, True])
def test_a_stages_log_gets_a_line_now_and_then_from_several_bars(clock, capsys, tmp_path, monkeypatch, on_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    with StageLog(tmp_path / "log").capturing_output():
        advance(clock, *(tqdm(None, name, 100, position=index) for index, name in enumerate("abc")))
    kept, shown = starts((tmp_path / "log").read_bytes().decode()), capsys.readouterr().err
    assert kept[:3] == ["a: 30", "a: 60", "a: 90"] and set(kept[3:]) == {"a: 100", "b: 100", "c: 100"}
    assert len(kept) < 10 and (shown.count("\r") > 300 if on_terminal else len(starts(shown)) < 10)


def test_a_message_that_follows_a_redraw_gets_its_own_line(tmp_path):
    log = StageLog(tmp_path / "log")
    with log.capturing_output(), progress_bar("train", 100, "step"):
        print("error: out of memory [1]", file=sys.stderr)
    assert log.path.read_text() == "error: out of memory [1]\n" and log.last_error == "out of memory [1]"
