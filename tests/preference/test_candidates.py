"""`cpl sample` from corpus to pairs: stored scores, resuming, ranks, and what is reported before sampling."""

import gc
import json
import shutil
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from filelock import FileLock
from sacrebleu import sentence_chrf

from cplcore.decoding.generator import Generator
from cplcore.metrics.comet import CometModel
from cplcore.model.decoder import Decoder
from tests.support.commands import finish, kill_after_results, read_jsonl, start, write_jsonl
from tests.support.preference import LOOSE_FILTERS, PREFERENCE_ROWS, candidate_values, write_candidates
from tests.support.tiny_comet import write_tiny_comet
from tests.support.tiny_models import DEMO

USER_METRIC = """
import os, pathlib, signal

HERE = pathlib.Path(__file__).parent

def score(sources, outputs, references):
    with (HERE / "calls").open("a") as calls:
        calls.write(f"{len(outputs)}\\n")
    if (HERE / "trap").exists() and len((HERE / "calls").read_text().split()) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return [sum(map(ord, s + 2 * o + 3 * r)) % 101 / 100 for s, o, r in zip(sources, outputs, references)]
"""


@pytest.fixture(scope="module")
def comet(tmp_path_factory):
    return f"comet={write_tiny_comet(tmp_path_factory.mktemp('comet'))}"


@pytest.fixture
def settings(tiny, tmp_path):
    data = write_jsonl(tmp_path / "corpus.jsonl", PREFERENCE_ROWS)
    return {"model": tiny(), "data": data, "src_lang": "en", "tgt_lang": "fr", "max_new_tokens": 5, **LOOSE_FILTERS}


@pytest.fixture
def user_metric(tmp_path):
    (tmp_path / "metrics.py").write_text(USER_METRIC)
    return f"{tmp_path}/metrics.py:score"


@pytest.fixture
def sampled(cpl, settings, comet, tmp_path):
    cpl("sample", **settings, metric_models=comet, out=tmp_path / "out")
    return tmp_path / "out/candidates.jsonl"


@pytest.fixture
def no_sampling(monkeypatch):
    monkeypatch.setattr(Generator, "run", lambda *_: pytest.fail("sampling started"))


def test_the_default_metric_is_the_mean_and_every_score_is_kept_in_input_order(sampled):
    lines = read_jsonl(sampled)
    assert [{key: line[key] for key in PREFERENCE_ROWS[0]} for line in lines] == PREFERENCE_ROWS
    assert candidate_values(sampled, "condition") == ["sent", "sent", "ctx", "ctx"] * len(PREFERENCE_ROWS)
    plain, in_context = candidate_values(sampled, "comet"), candidate_values(sampled, "d-comet")
    assert plain[:4] == in_context[:4] and plain[4:8] != in_context[4:8]
    assert candidate_values(sampled, "score") == [(a + b) / 2 for a, b in zip(plain, in_context, strict=True)]
    assert not (sampled.parent / ".journal").exists()


def test_the_released_preset_draws_18_and_sets_its_context(cpl, settings, comet, tmp_path):
    cpl("sample", **settings, metric_models=comet, preset="released", out=tmp_path)
    line = read_jsonl(tmp_path / "candidates.jsonl")[0]
    assert len(line["candidates"]) == 18 and line["scored_with"]["d-comet"]["context"] == "released"


def test_the_two_models_take_turns_where_both_do_not_fit(cpl, settings, comet, tmp_path, monkeypatch):
    def on_the_device(model_class):
        return {id(x) for x in gc.get_objects() if type(x) is model_class and not getattr(x, "is_offloaded", False)}

    gc.collect()
    earlier, seen = on_the_device(Decoder) | on_the_device(CometModel), []
    for owner, method, other in ((CometModel, "_regress", Decoder), (Generator, "as_finished", CometModel)):
        original = getattr(owner, method)

        def spy(*arguments, original=original, other=other):
            seen.append((other, on_the_device(other) - earlier))
            return original(*arguments)

        monkeypatch.setattr(owner, method, spy)
    monkeypatch.setattr("cplcore.model.checkpoint.has_room", lambda *_: False)
    cpl("sample", **settings, metric_models=comet, out=tmp_path)
    assert seen[:3] == [(Decoder, set()), (CometModel, set()), (Decoder, set())]


def test_selecting_by_a_stored_score_needs_no_torch(cpl, sampled, tmp_path):
    forbidden = "import sys; sys.modules['torch'] = sys.modules['comet'] = None"
    cpl("sample", candidates=sampled, metric="chrf", out=tmp_path / "with-chrf", **LOOSE_FILTERS)
    for metric, path in ((None, sampled), ("d-comet", sampled), ("chrf", tmp_path / "with-chrf/candidates.jsonl")):
        key = metric or "score"
        finish(start("sample", prelude=forbidden, candidates=path, metric=metric, out=tmp_path / key, **LOOSE_FILTERS))
        pairs = read_jsonl(tmp_path / key / "pairs.jsonl")
        assert pairs[-1]["chosen_score"] == max(candidate_values(path, key)[-4:])
    assert (tmp_path / "score/pairs.jsonl").read_bytes() == (sampled.parent / "pairs.jsonl").read_bytes()


def test_a_metric_that_is_not_stored_is_computed_and_then_kept(cpl, sampled, settings):
    before = candidate_values(sampled, "comet")
    cpl("sample", candidates=sampled, metric="chrf", out=sampled.parent, **LOOSE_FILTERS)
    expected = [
        sentence_chrf(c["text"], [line["ref"]]).score / 100 for line in read_jsonl(sampled) for c in line["candidates"]
    ]
    assert (
        candidate_values(sampled, "score") == candidate_values(sampled, "chrf") == expected
        and candidate_values(sampled, "comet") == before
    )
    assert "computing" not in cpl("sample", candidates=sampled, metric="chrf", out=sampled.parent, **LOOSE_FILTERS).err
    assert json.loads((sampled.parent / "run.json").read_text())["sampled_with"]["model"] == str(settings["model"])


def test_stored_scores_under_other_settings_are_computed_again(cpl, sampled, settings, comet, tmp_path):
    released = {"metric": "d-comet", "comet_context": "released", "metric_models": comet}
    cpl("sample", **settings, **released, out=tmp_path / "direct")
    cpl("sample", candidates=sampled, **released, out=tmp_path / "again", **LOOSE_FILTERS)
    direct, again = (candidate_values(tmp_path / name / "candidates.jsonl", "score") for name in ("direct", "again"))
    assert again == pytest.approx(direct, abs=1e-6) and again != pytest.approx(
        candidate_values(sampled, "d-comet"), abs=1e-3
    )

    other = f"comet={write_tiny_comet(tmp_path / 'other', seed=1)}"
    cpl("sample", candidates=sampled, metric="comet", metric_models=other, out=tmp_path / "again", **LOOSE_FILTERS)
    assert candidate_values(tmp_path / "again/candidates.jsonl", "comet") != pytest.approx(
        candidate_values(sampled, "comet"), abs=1e-3
    )


def test_scoring_a_file_keeps_its_other_keys_and_other_candidates(cpl, tmp_path):
    given = write_candidates(tmp_path / "given.jsonl", note="mine")
    cpl("sample", candidates=given, metric="chrf", out=tmp_path, **LOOSE_FILTERS)
    written = (tmp_path / "candidates.jsonl").read_text()
    assert written.count('"note": "mine"') == 5 * len(PREFERENCE_ROWS)
    other = write_candidates(tmp_path / "other.jsonl", PREFERENCE_ROWS[:3])
    assert "holds other candidates" in cpl.fails("sample", candidates=other, metric="chrf", out=tmp_path)
    assert (tmp_path / "candidates.jsonl").read_text() == written


def test_d_comet_on_a_file_says_when_its_context_is_not_whole(cpl, comet, tmp_path):
    lines = read_jsonl(write_candidates(tmp_path / "c.jsonl"))
    options = {"candidates": tmp_path / "c.jsonl", "metric": "d-comet", "metric_models": comet, **LOOSE_FILTERS}
    assert "skips rows" not in cpl("sample", **options, out=tmp_path / "whole").err
    write_jsonl(tmp_path / "c.jsonl", lines[:1] + lines[2:])
    assert "skips rows that the file lacks, in 1 places" in cpl("sample", **options, out=tmp_path / "gap").err
    write_jsonl(tmp_path / "c.jsonl", lines[::-1])
    assert "out of order" in cpl.fails("sample", **options, out=tmp_path / "shuffled")


def test_empty_copied_and_over_long_candidates_are_counted_and_the_first_two_never_chosen(cpl, comet, tmp_path):
    lines = read_jsonl(write_candidates(tmp_path / "c.jsonl"))
    for line in lines:
        line["candidates"] += [{"condition": "sent", "text": text, "score": 1} for text in ("", line["src"])]
    lines[0]["candidates"][0]["text"] = "le " * 600
    options = {"candidates": write_jsonl(tmp_path / "c.jsonl", lines), "metric": "comet", "metric_models": comet}
    printed = cpl("sample", **options, out=tmp_path, **LOOSE_FILTERS).out
    assert all(
        count in printed for count in (f"{len(PREFERENCE_ROWS)} empty", f"{len(PREFERENCE_ROWS)} copied", "1 over-long")
    )
    unusable = {"", *(row["src"] for row in PREFERENCE_ROWS)}
    best = {
        max(line["candidates"], key=lambda c: c["score"])["text"] for line in read_jsonl(tmp_path / "candidates.jsonl")
    }
    assert best & unusable and not unusable & {pair["chosen"] for pair in read_jsonl(tmp_path / "pairs.jsonl")}


def test_a_users_function_is_found_from_the_working_folder(cpl, tmp_path, monkeypatch):
    (tmp_path / "my_lengths.py").write_text(
        "def ratio(s, outputs, refs): return [len(o) / len(r) for o, r in zip(outputs, refs)]"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    cpl(
        "sample",
        candidates=write_candidates(tmp_path / "c.jsonl"),
        metric="my_lengths:ratio",
        out="o",
        **LOOSE_FILTERS,
    )
    assert candidate_values(tmp_path / "o/candidates.jsonl", "my_lengths:ratio")[0] == 10 / len(
        PREFERENCE_ROWS[0]["ref"]
    )


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def scores(): pass", "no such function (did you mean 'scores'?)"),
        ("\nimport absent_library", "metrics.py:2: ModuleNotFoundError"),
        ("def score(*_):\n    return 1 / 0", "metrics.py:2: ZeroDivisionError"),
        ("def score(*_): return [1, 1]", "2 scores for 1 outputs"),
        ("def score(*_): return [float('nan')]", "returned nan for sentence"),
        ("def score(*_): return ['good']", "ValueError"),
        ("def score(", "SyntaxError"),
    ],
)
def test_a_faulty_function_is_reported_before_sampling(
    cpl, settings, user_metric, tmp_path, no_sampling, code, message
):
    (tmp_path / "metrics.py").write_text(code)
    assert message in cpl.fails("sample", **settings, metric=user_metric, out=tmp_path / "out")


def test_a_metric_that_cannot_be_had_is_reported_before_sampling(cpl, settings, comet, tmp_path, no_sampling):
    assert "did you mean 'comet'" in cpl.fails("sample", **settings, metric="commet", out=tmp_path)
    assert "cannot rank" in cpl.fails("sample", **settings, metric="fluency", out=tmp_path)
    assert "METRIC=MODEL" in cpl.fails("sample", **settings, metric_models="model", out=tmp_path)
    damaged = shutil.copytree(comet.partition("=")[2], tmp_path / "damaged")
    (damaged / "checkpoints/model.ckpt").write_text("version https://git-lfs.github.com/spec/v1")
    assert "Git LFS pointer" in cpl.fails("sample", **settings, metric_models=f"comet={damaged}", out=tmp_path)


class GatedHub(BaseHTTPRequestHandler):
    def do_GET(self):
        listed = self.path.startswith("/api/models/")
        files = [{"rfilename": "hparams.yaml"}]
        body = json.dumps({"id": "Unbabel/wmt22-comet-da", "sha": "a" * 40, "siblings": files}).encode() * listed
        self.send_response(200 if listed else 401)
        self.send_header("Content-Length", str(len(body)))
        if not listed:
            self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET


@pytest.mark.slow
@pytest.mark.parametrize(("offline", "command"), [("0", "hf auth login"), ("1", "hf download Unbabel/wmt22-comet-da")])
def test_a_gated_model_and_no_network_name_the_command_that_mends_it(settings, tmp_path, monkeypatch, offline, command):
    with HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        printed = finish(start("sample", **settings, out=tmp_path / "out"), 2)
        hub.shutdown()
    assert command in printed.splitlines()[-1] and "Traceback" not in printed
    assert not (tmp_path / "out/.journal").exists()


@pytest.mark.slow
@pytest.mark.parametrize("change", ["seed", "temperature", "reference", "context", "recipe", "weights", "function"])
def test_changed_settings_never_reuse_stale_results(cpl, settings, user_metric, tmp_path, change):
    folder = write_tiny_comet(tmp_path / "comet")
    settings |= {"metric": user_metric} if change == "function" else {"metric_models": f"comet={folder}"}
    write_jsonl(settings["data"], PREFERENCE_ROWS[:4])
    # With no pair, the run fails after all its work, and keeps its journal.
    assert "no pair survives" in cpl.fails("sample", **settings | {"min_score": 9}, out=tmp_path / "old")
    assert list((tmp_path / "old/.journal").iterdir())
    stale = candidate_values(tmp_path / "old/candidates.jsonl", "score")

    if change in ("reference", "context"):
        write_jsonl(
            settings["data"],
            [PREFERENCE_ROWS[0] | {"ref": "Autre chose." * (change == "reference")}, *PREFERENCE_ROWS[1:4]],
        )
    elif change == "weights":
        write_tiny_comet(folder, seed=1)
    elif change == "function":
        (tmp_path / "metrics.py").write_text(USER_METRIC.replace("101", "89"))
    else:
        settings |= {"comet_context": "released"} if change == "recipe" else {change: 3}
    for out in ("old", "new"):
        cpl("sample", **settings, out=tmp_path / out)
    reused, fresh = (candidate_values(tmp_path / out / "candidates.jsonl", "score") for out in ("old", "new"))
    assert reused == pytest.approx(fresh, abs=1e-6) and fresh[-8:] != pytest.approx(stale[-8:], abs=1e-4)


def test_a_folder_in_use_is_refused(cpl, tmp_path):
    with FileLock(tmp_path / ".lock"):
        assert "another run" in cpl.fails("sample", candidates=write_candidates(tmp_path / "c"), out=tmp_path)


@pytest.mark.slow
def test_a_run_killed_while_sampling_and_again_while_scoring_redoes_nothing(cpl, settings, user_metric, tmp_path):
    write_jsonl(settings["data"], rows := PREFERENCE_ROWS + read_jsonl(DEMO["test"]))
    settings |= {"metric": user_metric}
    cpl("sample", **settings, out=tmp_path / "whole")
    finish(start("sample", prelude=kill_after_results(10), **settings, out=tmp_path / "out"), -signal.SIGKILL)

    (tmp_path / "calls").unlink()
    (tmp_path / "trap").touch()  # after the trial and one batch
    printed = finish(start("sample", **settings, out=tmp_path / "out"), -signal.SIGKILL)
    assert f"10 of {2 * len(rows)} were already done" in printed
    assert not list((tmp_path / "out").glob("*.jsonl"))

    printed = cpl("sample", **settings, out=tmp_path / "out").err
    assert f"{2 * len(rows)} of {2 * len(rows)} were already done" in printed
    assert (tmp_path / "calls").read_text().split()[3:] == ["1", str(4 * (len(rows) - 16))]
    for name in ("candidates.jsonl", "pairs.jsonl"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@pytest.mark.slow
def test_two_ranks_equal_one(sampled, settings, comet, tmp_path):
    printed = finish(start("sample", ranks=2, **settings, device="cpu", metric_models=comet, out=tmp_path / "two"))
    assert "score (comet-mean) (rank 0 of 2): 100%" in printed and printed.count(" pairs from ") == 1
    shared = tmp_path / "two/candidates.jsonl"
    assert candidate_values(shared, "text") == candidate_values(sampled, "text")
    assert candidate_values(shared, "score") == pytest.approx(candidate_values(sampled, "score"), abs=1e-6)

    finish(start("sample", ranks=2, candidates=shared, metric="comet", out=tmp_path / "two", **LOOSE_FILTERS))
    assert read_jsonl(tmp_path / "two/pairs.jsonl")[-1]["chosen_score"] == max(candidate_values(shared, "comet")[-4:])
