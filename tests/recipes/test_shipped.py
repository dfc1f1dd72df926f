"""Each shipped recipe, on tiny models, and the published scores that go with it."""

import gzip
import json
import re
from statistics import fmean

import pytest

from cplcore.recipes.recipe_file import SHIPPED, read_recipe_file
from cplcore.recipes.report import published_scores
from cplcore.recipes.stages import read_stages
from tests.support.commands import QUICK_STAGES, read_jsonl, stages_run, write_jsonl
from tests.support.evaluation import Page, scores_in
from tests.support.local_server import judge_server as server  # noqa: F401
from tests.support.local_server import serving
from tests.support.metrics import write_simcse, write_tiny_nllb
from tests.support.tiny_comet import write_tiny_comet
from tests.support.tiny_models import DEMO

ROWS = [row for path in DEMO.values() for row in read_jsonl(path)]

# Table 2's row "Sent-Level" for Qwen3-4B.
PUBLISHED = {"en-de": 82.51, "en-es": 84.91, "en-fr": 83.13, "en-it": 86.94, "en-nl": 82.71, "en-ru": 83.12}


def system_scores(out):
    return scores_in(out)["systems"]


@pytest.fixture
def corpus_url(tmp_path, monkeypatch):
    """Serve the demo's documents in News Commentary's form. Yield the URL, and the paths that were requested."""
    blocks = {row["doc"]: "" for row in ROWS}
    for row in ROWS:
        blocks[row["doc"]] += f"{row['src']}\t{row['ref']}\n"
    body = gzip.compress("\t\n".join(blocks.values()).encode())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(lambda _: (200, {}, body)) as (address, requests):
        yield f"{address}/news-commentary-v18.{{languages}}.tsv.gz", requests


def quick_changes(tiny, url):
    split = ["split.sft_sentences=8", "split.preference_docs=2", "split.test_docs=2"]
    return [f"model={tiny()}", "tgt_lang=fr", f"files.corpus={url}", *QUICK_STAGES, *split]


def test_a_recipe_asks_for_the_users_files(cpl, tmp_path):
    assert "--set files.target_text=PATH" in cpl.fails("run", "low-resource", out=tmp_path)
    assert "did you mean 'cpl-paper'" in cpl.fails("run", "cpl_paper", out=tmp_path)


def test_the_paragraph_recipe_on_a_corpus_that_is_downloaded_once(cpl, tiny, tmp_path, corpus_url):
    url, requests = corpus_url
    cpl("run", "paragraphs", set=quick_changes(tiny, url), out=tmp_path / "out", dry_run=True)
    assert not requests and not (tmp_path / "out").exists()
    cpl("run", "paragraphs", set=quick_changes(tiny, url), out=tmp_path / "out")
    cpl("run", "paragraphs", set=quick_changes(tiny, url), out=tmp_path / "again", only="split")
    assert requests == ["/news-commentary-v18.en-fr.tsv.gz"] and len(system_scores(tmp_path / "out")) == 6
    prompt = read_jsonl(tmp_path / "out/sample/candidates.jsonl")[2]["prompts"]["ctx"]
    assert prompt.startswith(
        f"[English]:{ROWS[9]['src']}\nGiven the provided context, translate the following English paragraph"
    )


def test_the_fast_recipe_keeps_its_window_through_every_stage(cpl, tiny, tmp_path, corpus_url):
    out = tmp_path / "out"
    changes = [*quick_changes(tiny, corpus_url[0]), "max_steps=1", "metric=chrf", 'metrics=["chrf"]']
    cpl("run", "cpl-fast", set=changes, out=out)
    assert len(system_scores(out)) == 4 and not scores_in(out).get("published")
    stages = ("sft", "cpl", "sample", "eval-sft", "eval-cpl")
    settings = [json.loads((out / stage / "run.json").read_text())["settings"] for stage in stages]
    assert [used["context_stride"] for used in settings] == [256] * 5
    assert [used["shuffle"] for used in settings[:2]] == ["runs"] * 2


@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_the_recipe_of_rounds_with_another_loss(cpl, tiny, tmp_path, corpus_url, ranks):
    out, changes = (
        tmp_path / "out",
        [*quick_changes(tiny, corpus_url[0]), "max_steps=1", "metric=chrf", 'metrics=["chrf"]'],
    )
    changes += ["split.validation_docs=1", "rounds.valid_metric=chrf", "rounds=2", "loss=simpo"]
    cpl("run", "cpl-rounds", set=changes, out=out, ranks=ranks)
    assert ("rank 0 of 2" in (out / "rounds.log").read_text()) == bool(ranks)
    assert json.loads((out / "rounds/round-2/train/run.json").read_text())["settings"]["loss"] == "simpo"
    page = (out / "report.html").read_text()
    assert len(system_scores(out)) == 4 and "Validation of rounds" in page and "rounds 2: log-probability" in page
    assert cpl("run", "cpl-rounds", set=changes, out=out).err.count("already finished") == 5
    # Training ignores this, so it is not done again.
    assert (
        "sft: already finished" in cpl("run", "cpl-rounds", set=[*changes, "length_ratio=2"], out=out, only="sft").err
    )


@pytest.mark.slow
def test_the_low_resource_recipe(cpl, tiny, tmp_path):
    files = {"target_text": "ref", "source_text": "src"} | {
        f"{p}_{s}": s for p in ("train", "valid", "test") for s in ("src", "ref")
    }
    for name, side in files.items():
        (tmp_path / name).write_text("".join(row[side] + "\n" for row in ROWS[:14]))
    changes = [f"files.{name}={tmp_path / name}" for name in files] + ["sample.min_words=0", "sample.min_score=-9"]
    out = tmp_path / "out"
    cpl("run", "low-resource", set=[f"model={tiny('llama')}", *QUICK_STAGES, *changes], out=out)
    assert [list(metrics) for metrics in system_scores(out).values()] == [["chrf++", "bleu"]] * 3
    assert read_jsonl(out / "lm/metrics.jsonl")[0]["examples"] == 14 + 6
    assert read_jsonl(out / "sample/pairs.jsonl")[0]["chosen_prompt"].startswith(
        "Instruction: Translate the following English sentence into Bhojpuri.\nInput: "
    )
    assert (out / "cpo/model/model.safetensors").is_file()


@pytest.mark.slow
def test_the_context_study(cpl, tiny, tmp_path, corpus_url):
    out, comet = tmp_path / "out", write_tiny_comet(tmp_path / "comet")
    cpl("run", "context-study", set=[*quick_changes(tiny, corpus_url[0]), f"metric_models=comet={comet}"], out=out)
    assert len(system_scores(out)) == 2 + 3 * 4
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


# ---- The CPL paper ----


@pytest.mark.parametrize(
    ("model", "language", "file", "expected"),
    [
        ("Qwen/Qwen3-4B", "fr", "en-fr", {"sent": {"comet": 85.84}, "ctx": {"comet": 85.82}}),
        ("meta-llama/Meta-Llama-3-8B-Instruct", "German", "de-en", {"sent": {"comet": 87.09}, "ctx": {"comet": 87.19}}),
        ("Qwen/Qwen3-8B", "ces", "cs-en", None),
        ("Qwen/Qwen3-14B", "ru", "en-ru", None),
    ],
)
def test_the_papers_corpus_and_scores_follow_the_model_and_direction(tmp_path, model, language, file, expected):
    recipe = read_recipe_file("cpl-paper", [f"model={model}", f"tgt_lang={language}"])
    stages = read_stages(recipe, tmp_path, [])
    assert stages[0].values["data"].endswith(f"/news-commentary-v18.{file}.tsv.gz")
    published = published_scores(recipe, [stage.system for stage in stages])
    assert published.get("CPL") == expected and len(published) == (11 if expected else 0)


def test_every_published_score_has_its_row_and_each_mean_adds_up(tmp_path):
    systems = {stage.system for stage in read_stages(read_recipe_file("cpl-paper", []), tmp_path, [])}
    for line in (SHIPPED / "cpl-paper.published.csv").read_text().splitlines()[1:]:
        _, system, _, _, *directions, mean = line.split(",")
        assert system in systems
        assert not directions[0] or sum(map(float, directions)) / 6 == pytest.approx(float(mean), abs=0.011)


def test_a_published_mean_is_over_the_same_directions_or_says_otherwise():
    published = published_scores(read_recipe_file("cpl-paper", []), ["CPL"], ["en-de", "en-ru"])
    assert published["CPL"]["ctx"] == {"comet": pytest.approx((87.23 + 87.75) / 2)}
    assert published["CPL, mean of all directions"]["qe"]["comet"] == 88.42
    published = published_scores(read_recipe_file("cpl-paper", []), ["CPL"], list(PUBLISHED))
    assert list(published) == ["CPL"]
    assert (published["CPL"]["ctx"]["comet"], published["CPL"]["qe"]["comet"]) == (88.06, 88.42)


def test_the_paper_ends_with_its_table_2(cpl, tiny, tmp_path):
    for number, direction in enumerate(PUBLISHED):
        rows = [row | {"src": f"{number} {row['src']}"} for row in ROWS if ROWS.index(row) % 4 < 2]
        write_jsonl(tmp_path / f"{'-'.join(sorted(direction.split('-')))}.jsonl", rows)
    (tmp_path / "Qwen3-4B").symlink_to(tiny())
    changes = [
        f"model={tmp_path}/Qwen3-4B",
        f"files.corpus={tmp_path}/{{languages}}.jsonl",
        *QUICK_STAGES,
        "metrics=comet",
    ]
    changes += [f"metric_models=comet={write_tiny_comet(tmp_path / 'comet')}", "max_new_tokens=2"]
    changes += ["split.sft_sentences=0", "split.preference_docs=0", "split.test_docs=2"]
    options = {"only": "eval-base-sent", "out": (out := tmp_path / "out")}
    assert stages_run(cpl("run", "cpl-paper", set=[*changes, "tgt_lang=de"], **options)) == ["split", "eval-base-sent"]
    printed = cpl("run", "cpl-paper", set=changes, **options)
    assert stages_run(printed) == [f"{d}/{stage}" for d in list(PUBLISHED)[1:] for stage in ("split", "eval-base-sent")]

    scores = scores_in(out)
    ours = [scores["directions"][direction]["Sent-Level (sent)"]["comet"] for direction in PUBLISHED]
    for direction, result in zip(PUBLISHED, ours, strict=True):
        stage = json.loads((out / direction.replace("en-de", "") / "eval-base-sent/scores.json").read_text())
        assert stage["directions"] == {direction: {"sent": {"comet": result}}}
    means = [*(result["score"] for result in ours), scores["systems"]["Sent-Level (sent)"]["comet"]["score"]]
    assert means[-1] == pytest.approx(fmean(means[:-1])) and len(set(means)) == 7

    header, _, measured, published = printed.out.rpartition("By direction: comet\n")[2].splitlines()[:4]
    assert header.split() == ["system", "output", *PUBLISHED, "mean"]
    assert re.findall(r"(\S+) ±", measured) == [f"{mean:.2f}" for mean in means]
    assert published.split() == ["Sent-Level", "(published)", "sent", *map(str, PUBLISHED.values()), "83.89"]
    assert {"Sent-Level (published)", "86.94", "83.89"} <= set(Page(out / "report.html").texts)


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
    (tmp_path / "Qwen3-8B").symlink_to(tiny())  # the name that the published scores go by
    changes = [*quick_changes(tiny, corpus_url[0]), f"model={tmp_path / 'Qwen3-8B'}", f"judge_url={server.url}"]
    changes.append("metric_models=" + ",".join(f"{name}={model}" for name, model in models.items()))
    out = tmp_path / "out"
    assert "87.99" in cpl("run", "cpl-paper", set=changes, out=out).out
    assert len({name.rpartition(" (")[0] for name in system_scores(out)}) == 11 + 3 + 2
    assert {f"CPL ({output})" for output in ("sent", "ctx", "prob", "qe", "oracle")} <= system_scores(out).keys()
    published = scores_in(out)["published"]
    assert published["CPL"]["ctx"] == {"comet": 86.63}
    assert published["CPL, mean of all directions"]["ctx"].keys() == {"bleu", "comet", "coherence", "alti", "fluency"}

    def kinds(stage):
        return {key.split("/")[0] for key in read_jsonl(out / stage / "metrics.jsonl")[0] if "/" in key}

    assert kinds("cpl") == {"sent", "ctx", "cross-best", "cross-worst"} == kinds("no-intra") | kinds("no-cross")
    assert (kinds("cpo-ctx"), kinds("no-cross")) == ({"ctx"}, {"sent", "ctx"}) and "sent" not in kinds("no-intra")
    assert all(kinds("cpl") - kinds(f"no-{kind}") == {kind} for kind in ("cross-best", "cross-worst"))
    examples = [read_jsonl(out / stage / "metrics.jsonl")[0]["examples"] for stage in ("sft-ctx", "sft", "sft-plus")]
    assert examples == [8, 16, 32]

    printed = cpl("run", "cpl-paper-fluency", set=changes, out=out)
    assert stages_run(printed) == ["eval-base-ctx", "eval-sft", "eval-cpl"]
    assert system_scores(out)["CPL (ctx)"]["fluency"]["score"] == 4


# ---- CPL beside its controls, on dialogues ----


SYSTEMS = ["CPL", "more SFT", "NLL alone", "CPO", "DPO", "strided CPL"]


@pytest.fixture
def dialogue_files(tmp_path):
    train, test = write_jsonl(tmp_path / "train.jsonl", ROWS), write_jsonl(tmp_path / "test.jsonl", ROWS[:4])
    return [f"files.train={train}", f"files.test={test}"]


@pytest.mark.parametrize(("recipe", "size"), [("dialogues", (32, 64)), ("dialogues-llm", (10, 16))])
def test_every_system_gets_the_same_steps_and_three_seeds(dialogue_files, tmp_path, recipe, size):
    stages = read_stages(read_recipe_file(recipe, dialogue_files), tmp_path, [])
    runs = [stage.options() for stage in stages if stage.command == "train" and "adapter" in stage.values]
    assert [run.seed for run in runs] == [1, 2, 3] * len(SYSTEMS)
    assert {(run.max_steps, run.batch_size) for run in runs} == {size}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["dialogues", "dialogues-llm"])
def test_each_control_lacks_what_its_name_says(cpl, tiny, dialogue_files, tmp_path, recipe):
    changes = [*QUICK_STAGES, *dialogue_files, f"model={tiny()}", "each.seed=1,2"]
    changes += ["split.sft_sentences=8", "split.preference_docs=2", "split.validation_docs=1"]
    changes += [f"{name}.max_steps=1" for name in ("cpl", "more-sft", "nll", "cpo", "dpo", "cpl-strided")]
    cpl("run", recipe, set=changes, out=(out := tmp_path / "out"))
    scores = scores_in(out)
    rows = [f"{name} ({condition})" for name in ("base", "joint SFT", *SYSTEMS) for condition in ("sent", "ctx")]
    assert list(scores["systems"]) == rows and scores["systems"]["CPL (ctx)"]["bleu"]["runs"] == 2
    assert "margin" in scores["pairs"]["CPL (ctx)"]["more SFT (ctx)"]["chrf"]
    step = {name: read_jsonl(out / f"{name}-seed1/metrics.jsonl")[0] for name in ("cpl", "nll", "cpo", "dpo")}
    assert "cross-best/accuracy" in step["cpl"] and "cross-best/accuracy" not in step["cpo"]
    assert abs(step["nll"]["margin"]) < 1e-6 < abs(step["cpl"]["margin"])
    # Before its first update the model is its own reference.
    assert step["dpo"]["margin"] == pytest.approx(0, abs=1e-5)
