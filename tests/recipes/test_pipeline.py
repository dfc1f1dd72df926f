"""`cpl run`: its checks, what it redoes, and every shipped recipe on a tiny model."""

import gzip
import json
import re
import signal
import time
from contextlib import suppress

import psutil
import pytest

from cplcore.recipes.background import published_figures
from cplcore.recipes.recipe import read_stages
from cplcore.recipes.recipe_file import SHIPPED, read_recipe_file
from cplcore.recipes.stage_log import StageLog
from tests.metrics.test_alti import write_tiny_nllb
from tests.metrics.test_coherence import write_simcse
from tests.metrics.test_judge import server  # noqa: F401
from tests.support.commands import finish, read_jsonl, start, write_jsonl
from tests.support.local_server import serving
from tests.support.tiny_comet import write_tiny_comet
from tests.support.tiny_models import DEMO
from tests.support.training import assert_equal_to_rounding, assert_identical, signal_during

# A random model writes noise, so the filters must let noise through.
SHRUNK = ["max_steps=3", "max_new_tokens=6", "min_words=0", "min_score=-9", "min_margin=0", "max_margin=9"]
SHRUNK += ["resamples=100", "device=cpu"]
ROWS = [row for path in DEMO.values() for row in read_jsonl(path)]


@pytest.fixture
def demo(tiny, tmp_path):
    """The demo's options for `cpl run`, shrunk, with a test set that may be edited."""
    test = write_jsonl(tmp_path / "test.jsonl", read_jsonl(DEMO["test"])[2:6])
    changes = [f"model={tiny()}", *SHRUNK, "sample.min_words=0", "sample.min_score=-9", "save_every=1"]
    return {"set": changes + [f"eval-{name}.data={test}" for name in ("base", "sft", "cpl")], "out": tmp_path / "out"}


def stages_run(printed):
    return re.findall(r"^\[\d+/\d+\] (\S+): its log is", printed.err, re.M)


def scores(out):
    return json.loads((out / "scores.json").read_text())["systems"]


def test_stages_run_once_and_again_only_when_their_inputs_change(cpl, demo, tmp_path):
    out, first = demo["out"], cpl("run", "demo", **demo)
    assert stages_run(first) == ["sft", "sample", "cpl", "eval-base", "eval-sft", "eval-cpl"]
    assert list(scores(out)) == [f"{system} ({side})" for system in ("base", "SFT", "CPL") for side in ("sent", "ctx")]
    assert "not the paper's quality" in first.out and "chrf ctx" in first.out and (out / "report.html").is_file()

    assert stages_run(cpl("run", "demo", **demo)) == []
    demo["set"] += ["micro_batch_tokens=500", "cpl.beta=0.5"]
    plan = cpl("run", "demo", **demo, dry_run=True).out
    assert [line.split()[2] for line in plan.splitlines()[2:8]] == ["finished"] * 2 + ["changed"] + ["finished"] * 2 + [
        "waiting"
    ]
    assert stages_run(cpl("run", "demo", **demo)) == ["cpl", "eval-cpl"]
    assert (out / "cpl.old1/adapter").is_dir()

    write_jsonl(out / "sample/pairs.jsonl", read_jsonl(out / "sample/pairs.jsonl")[1:])
    (out / "eval-base/scores.json").unlink()
    assert stages_run(cpl("run", "demo", **demo)) == ["cpl", "eval-base", "eval-cpl"]
    assert stages_run(cpl("run", "demo", **demo | {"out": out.rename(tmp_path / "moved")})) == []


@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_stage_shows_its_progress_and_keeps_the_rest_in_its_log(cpl, demo, ranks):
    printed = cpl("run", "demo", **demo, only="sample", ranks=ranks)
    shown = [line.rpartition("\r")[2].partition("%")[0] for line in printed.err.split("\n")[:-1]]
    logs = [demo["out"] / f"{name}.log" for name in ("sft", "sample")]
    of_ranks = " (rank 0 of 2)" * bool(ranks)
    assert shown == [
        *(f"[1/2] sft: its log is {logs[0]}", "train: 100"),
        *(f"[2/2] sample: its log is {logs[1]}", f"sample{of_ranks}: 100", f"score (chrf){of_ranks}: 100"),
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


def test_only_takes_the_stages_that_are_needed(tmp_path):
    stages = read_stages(read_recipe_file("cpl-paper", []), tmp_path, ["eval-by-bleu"])
    assert [stage.name for stage in stages] == ["split", "sft", "sample", "select-bleu", "by-bleu", "eval-by-bleu"]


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


def test_a_recipe_asks_for_the_users_files(cpl, tmp_path):
    assert "--set files.target_text=PATH" in cpl.fails("run", "low-resource", out=tmp_path)
    assert "did you mean 'cpl-paper'" in cpl.fails("run", "cpl_paper", out=tmp_path)


@pytest.mark.parametrize(
    ("model", "language", "file", "expected"),
    [
        ("Qwen/Qwen3-4B", "fr", "en-fr", {"sent": {"comet": 85.84}, "ctx": {"comet": 85.82}}),
        ("meta-llama/Meta-Llama-3-8B-Instruct", "German", "de-en", {"sent": {"comet": 87.09}, "ctx": {"comet": 87.19}}),
        ("Qwen/Qwen3-8B", "ces", "cs-en", None),
        ("Qwen/Qwen3-14B", "ru", "en-ru", None),
    ],
)
def test_the_papers_corpus_and_figures_follow_the_model_and_direction(tmp_path, model, language, file, expected):
    recipe = read_recipe_file("cpl-paper", [f"model={model}", f"tgt_lang={language}"])
    stages = read_stages(recipe, tmp_path, [])
    assert stages[0].values["data"].endswith(f"/news-commentary-v18.{file}.tsv.gz")
    figures = published_figures(recipe, [stage.system for stage in stages])
    assert figures.get("CPL") == expected and len(figures) == (11 if expected else 0)


def test_every_published_figure_has_its_row_and_each_mean_adds_up(tmp_path):
    systems = {stage.system for stage in read_stages(read_recipe_file("cpl-paper", []), tmp_path, [])}
    for line in (SHIPPED / "cpl-paper.published.csv").read_text().splitlines()[1:]:
        _, system, _, _, *directions, mean = line.split(",")
        assert system in systems
        assert not directions[0] or sum(map(float, directions)) / 6 == pytest.approx(float(mean), abs=0.011)


@pytest.mark.slow
def test_a_killed_run_resumes_and_two_ranks_agree(cpl, demo, tmp_path):
    out, whole = demo["out"], tmp_path / "whole"
    finish(start("run demo", **demo | {"out": whole}))
    finish(start("run demo", prelude=signal_during(5, "SIGKILL"), **demo), -signal.SIGKILL)
    printed = finish(start("run demo", **demo))
    assert printed.count("already finished") == 2 and "resuming after step 1" in printed
    assert_identical(out / "cpl", whole / "cpl")
    assert scores(out) == scores(whole)

    cpl("run", "demo", **demo | {"out": tmp_path / "two"}, ranks=2, only="eval-sft")
    assert_equal_to_rounding(tmp_path / "two/sft", whole / "sft")
    assert (tmp_path / "two/eval-sft/ctx.txt").read_text() == (whole / "eval-sft/ctx.txt").read_text()


@pytest.mark.slow
def test_a_stage_on_two_ranks_fails_without_a_traceback(demo):
    demo["set"] += ["sft.max_length=5"]
    printed = finish(start("run demo --ranks=2", **demo, only="sft"), 2)
    assert "longer than --max-length 5" in printed and "stage sft failed" in printed and "Traceback" not in printed
    assert "longer than --max-length 5" in (demo["out"] / "sft.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "victim", "number"),
    [
        ("training", "run", signal.SIGKILL),
        ("starting", "run", signal.SIGKILL),
        ("training", "launcher", signal.SIGKILL),
        ("training", "run", signal.SIGTERM),
    ],
)
def test_no_process_of_a_stage_outlives_the_run(demo, moment, victim, number):
    demo["set"] += ["sft.max_steps=100000", "sft.epochs=100000"]
    process = start("run demo --ranks=2", **demo, only="sft")
    run = psutil.Process(process.pid)

    def launchers():
        with suppress(psutil.Error):
            return [child for child in run.children() if "cplcore.recipes.launcher" in child.cmdline()]

    while not (any(demo["out"].glob("sft/checkpoints/step-*")) if moment == "training" else launchers()):
        assert process.poll() is None
        time.sleep(0.01)
    stage = run.children(recursive=True)
    assert len(stage) >= (3 if moment == "training" else 1)
    (run if victim == "run" else launchers()[0]).send_signal(number)
    finish(process, None)

    def is_alive(member):
        with suppress(psutil.NoSuchProcess):
            return member.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 60
    while any(map(is_alive, stage)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    log = demo["out"] / "sft.log"
    assert (log.exists() and "stopped and saved after step" in log.read_text()) == (number == signal.SIGTERM)


@pytest.fixture
def corpus_url(tmp_path, monkeypatch):
    """Our example documents in News Commentary's form, on a local server. Yields the URL and the paths asked for."""
    blocks = {row["doc"]: "" for row in ROWS}
    for row in ROWS:
        blocks[row["doc"]] += f"{row['src']}\t{row['ref']}\n"
    body = gzip.compress("\t\n".join(blocks.values()).encode())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(lambda _: (200, {}, body)) as (address, requests):
        yield f"{address}/news-commentary-v18.{{languages}}.tsv.gz", requests


def shrunk(tiny, url):
    split = ["split.sft_sentences=8", "split.preference_docs=2", "split.test_docs=2"]
    return [f"model={tiny()}", "tgt_lang=fr", f"files.corpus={url}", *SHRUNK, *split]


def test_the_paragraph_recipe_on_a_corpus_that_is_downloaded_once(cpl, tiny, tmp_path, corpus_url):
    url, requests = corpus_url
    cpl("run", "paragraphs", set=shrunk(tiny, url), out=tmp_path / "out", dry_run=True)
    assert not requests and not (tmp_path / "out").exists()
    cpl("run", "paragraphs", set=shrunk(tiny, url), out=tmp_path / "out")
    cpl("run", "paragraphs", set=shrunk(tiny, url), out=tmp_path / "again", only="split")
    assert requests == ["/news-commentary-v18.en-fr.tsv.gz"] and len(scores(tmp_path / "out")) == 6
    prompt = read_jsonl(tmp_path / "out/sample/candidates.jsonl")[2]["prompts"]["ctx"]
    assert prompt.startswith(
        f"[English]:{ROWS[9]['src']}\nGiven the provided context, translate the following English paragraph"
    )


def test_the_fast_recipe_keeps_its_window_through_every_stage(cpl, tiny, tmp_path, corpus_url):
    out = tmp_path / "out"
    changes = [*shrunk(tiny, corpus_url[0]), "max_steps=1", "metric=chrf", 'metrics=["chrf"]']
    cpl("run", "cpl-fast", set=changes, out=out)
    assert len(scores(out)) == 4 and not json.loads((out / "scores.json").read_text()).get("published")
    stages = ("sft", "cpl", "sample", "eval-sft", "eval-cpl")
    settings = [json.loads((out / stage / "run.json").read_text())["settings"] for stage in stages]
    assert [own["context_stride"] for own in settings] == [256] * 5
    assert [own["shuffle"] for own in settings[:2]] == ["runs"] * 2


@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_the_recipe_of_rounds_with_another_loss(cpl, tiny, tmp_path, corpus_url, ranks):
    out, changes = tmp_path / "out", [*shrunk(tiny, corpus_url[0]), "max_steps=1", "metric=chrf", 'metrics=["chrf"]']
    changes += ["split.validation_docs=1", "rounds.valid_metric=chrf", "rounds=2", "loss=simpo"]
    cpl("run", "cpl-rounds", set=changes, out=out, ranks=ranks)
    assert ("rank 0 of 2" in (out / "rounds.log").read_text()) == bool(ranks)
    assert json.loads((out / "rounds/round-2/train/run.json").read_text())["settings"]["loss"] == "simpo"
    page = (out / "report.html").read_text()
    assert len(scores(out)) == 4 and "Validation of rounds" in page and "rounds 2: log-probability" in page
    assert cpl("run", "cpl-rounds", set=changes, out=out).err.count("already finished") == 5
    # Training ignores this, so it is not done again.
    assert (
        "sft: already finished" in cpl("run", "cpl-rounds", set=[*changes, "length_ratio=2"], out=out, only="sft").err
    )


@pytest.mark.slow
def test_the_quickstart_makes_a_real_model_better_on_sentences_that_it_has_not_seen(cpl, tmp_path):
    cpl("run", "quickstart", out=tmp_path)
    assert not any(json.loads((tmp_path / "split/run.json").read_text())["leaks"].values())
    differences = json.loads((tmp_path / "scores.json").read_text())["differences"]
    gains = [own["metrics"]["chrf"] for name, own in differences.items() if "base" not in name]
    assert len(gains) == 4 and all(own["verdict"] == "better" and own["difference"] > 25 for own in gains)


@pytest.mark.slow
def test_the_low_resource_recipe(cpl, tiny, tmp_path):
    files = {"target_text": "ref", "source_text": "src"} | {
        f"{p}_{s}": s for p in ("train", "valid", "test") for s in ("src", "ref")
    }
    for name, side in files.items():
        (tmp_path / name).write_text("".join(row[side] + "\n" for row in ROWS[:14]))
    changes = [f"files.{name}={tmp_path / name}" for name in files] + ["sample.min_words=0", "sample.min_score=-9"]
    out = tmp_path / "out"
    cpl("run", "low-resource", set=[f"model={tiny('llama')}", *SHRUNK, *changes], out=out)
    assert [list(own) for own in scores(out).values()] == [["chrf++", "bleu"]] * 3
    assert read_jsonl(out / "lm/metrics.jsonl")[0]["examples"] == 14 + 6
    assert read_jsonl(out / "sample/pairs.jsonl")[0]["chosen_prompt"].startswith(
        "Instruction: Translate the following English sentence into Bhojpuri.\nInput: "
    )
    assert (out / "cpo/model/model.safetensors").is_file()


@pytest.mark.slow
def test_the_context_study(cpl, tiny, tmp_path, corpus_url):
    out, comet = tmp_path / "out", write_tiny_comet(tmp_path / "comet")
    cpl("run", "context-study", set=[*shrunk(tiny, corpus_url[0]), f"metric_models=comet={comet}"], out=out)
    assert len(scores(out)) == 2 + 3 * 4
    before, now, after = ROWS[8:11]
    contexts = {
        "1-2": f"[English]:\n[French]:{before['ref']}",
        "2-2": f"[English]:{before['src']}\n[French]:{before['ref']}",
        "3-1": f"[English]:{before['src']}\n[English, what follows]:{after['src']}",
    }
    for layout, context in contexts.items():
        prompt = read_jsonl(out / f"sample-{layout}/candidates.jsonl")[1]["prompts"]["ctx"]
        assert prompt.startswith(f"{context}\nGiven") and prompt.endswith(now["src"])
        sft, decoded = (
            json.loads((out / f"{s}-{layout}/run.json").read_text())["settings"] for s in ("sft", "eval-cpl")
        )
        assert all(sft[key] == decoded[key] for key in ("source_before", "target_before", "source_after"))


@pytest.mark.slow
def test_the_cpl_papers_tables(cpl, tiny, tmp_path, corpus_url, server):  # noqa: F811
    server.answer = lambda _: "4"
    models = {
        "comet": write_tiny_comet(tmp_path / "comet"),
        "cometkiwi": write_tiny_comet(tmp_path / "kiwi", "kiwi"),
        "coherence": write_simcse(tmp_path / "simcse"),
        "alti": write_tiny_nllb(tmp_path / "nllb"),
        "judge": "any",
    }
    (tmp_path / "Qwen3-8B").symlink_to(tiny())  # the name that the published figures go by
    changes = [*shrunk(tiny, corpus_url[0]), f"model={tmp_path / 'Qwen3-8B'}", f"judge_url={server.url}"]
    changes.append("metric_models=" + ",".join(f"{name}={model}" for name, model in models.items()))
    out = tmp_path / "out"
    assert "87.99" in cpl("run", "cpl-paper", set=changes, out=out).out
    assert len({name.rpartition(" (")[0] for name in scores(out)}) == 11 + 3 + 2
    assert {f"CPL ({output})" for output in ("sent", "ctx", "prob", "qe", "oracle")} <= scores(out).keys()
    published = json.loads((out / "scores.json").read_text())["published"]
    assert published["CPL"]["ctx"] == {"comet": 86.63}
    assert published["CPL, mean of all directions"]["ctx"].keys() == {"bleu", "comet", "coherence", "alti", "fluency"}

    def kinds(stage):
        return {key.split("/")[0] for key in read_jsonl(out / stage / "metrics.jsonl")[0] if "/" in key}

    assert kinds("cpl") == {"sent", "ctx", "cross-best", "cross-worst"} == kinds("no-intra") | kinds("no-cross")
    assert (kinds("cpo-ctx"), kinds("no-cross")) == ({"ctx"}, {"sent", "ctx"}) and "sent" not in kinds("no-intra")
    assert [kinds("cpl") - kinds(f"no-{kind}") for kind in ("cross-best", "cross-worst")] == [
        {"cross-best"},
        {"cross-worst"},
    ]
    assert [read_jsonl(out / stage / "metrics.jsonl")[0]["examples"] for stage in ("sft-ctx", "sft", "sft-plus")] == [
        8,
        16,
        32,
    ]

    assert stages_run(cpl("run", "cpl-paper-fluency", set=changes, out=out)) == [
        "eval-base-ctx",
        "eval-sft",
        "eval-cpl",
    ]
    assert scores(out)["CPL (ctx)"]["fluency"]["score"] == 4
