"""A recipe that runs for each of several directions."""

import json
import re
import shutil
from statistics import fmean

import pytest

from cplcore.recipes.background import published_figures
from cplcore.recipes.directions import read_all_stages
from cplcore.recipes.recipe_file import read_recipe_file
from cplcore.runtime.errors import UserError
from tests.evaluation.test_report import Page
from tests.promises.write_release_files import COMMANDS
from tests.recipes.test_pipeline import ROWS, SHRUNK, stages_run
from tests.support.commands import ROOT, write_jsonl
from tests.support.tiny_comet import write_tiny_comet

# Table 2's row "Sent-Level" for Qwen3-4B.
PUBLISHED = {"en-de": 82.51, "en-es": 84.91, "en-fr": 83.13, "en-it": 86.94, "en-nl": 82.71, "en-ru": 83.12}


def test_the_paper_ends_with_its_table_2(cpl, tiny, tmp_path):
    for number, direction in enumerate(PUBLISHED):
        rows = [row | {"src": f"{number} {row['src']}"} for row in ROWS if ROWS.index(row) % 4 < 2]
        write_jsonl(tmp_path / f"{'-'.join(sorted(direction.split('-')))}.jsonl", rows)
    (tmp_path / "Qwen3-4B").symlink_to(tiny())
    changes = [f"model={tmp_path}/Qwen3-4B", f"files.corpus={tmp_path}/{{languages}}.jsonl", *SHRUNK, "metrics=comet"]
    changes += [f"metric_models=comet={write_tiny_comet(tmp_path / 'comet')}", "max_new_tokens=2"]
    changes += ["split.sft_sentences=0", "split.preference_docs=0", "split.test_docs=2"]
    options = {"only": "eval-base-sent", "out": (out := tmp_path / "out")}
    assert stages_run(cpl("run", "cpl-paper", set=[*changes, "tgt_lang=de"], **options)) == ["split", "eval-base-sent"]
    printed = cpl("run", "cpl-paper", set=changes, **options)
    assert stages_run(printed) == [f"{d}/{stage}" for d in list(PUBLISHED)[1:] for stage in ("split", "eval-base-sent")]

    scores = json.loads((out / "scores.json").read_text())
    ours = [scores["directions"][direction]["Sent-Level (sent)"]["comet"] for direction in PUBLISHED]
    for direction, own in zip(PUBLISHED, ours, strict=True):
        stage = json.loads((out / direction.replace("en-de", "") / "eval-base-sent/scores.json").read_text())
        assert stage["directions"] == {direction: {"sent": {"comet": own}}}
    figures = [*(own["score"] for own in ours), scores["systems"]["Sent-Level (sent)"]["comet"]["score"]]
    assert figures[-1] == pytest.approx(fmean(figures[:-1])) and len(set(figures)) == 7

    header, _, measured, published = printed.out.rpartition("By direction: comet\n")[2].splitlines()[:4]
    assert header.split() == ["system", "output", *PUBLISHED, "mean"]
    assert re.findall(r"(\S+) ±", measured) == [f"{figure:.2f}" for figure in figures]
    assert published.split() == ["Sent-Level", "(published)", "sent", *map(str, PUBLISHED.values()), "83.89"]
    assert {"Sent-Level (published)", "86.94", "83.89"} <= set(Page(out / "report.html").texts)


def test_a_folder_of_the_release_gains_a_direction(cpl, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/promises/0bf7843", tmp_path / "files"))
    before = json.loads((path := tmp_path / "files/recipe/scores.json").read_text())["systems"]
    cpl(*COMMANDS["recipe"].split(), out="recipe")
    assert json.loads(path.read_text())["directions"] == {"en-fr": before}
    printed = cpl(*COMMANDS["recipe"].split(), set="each_direction=en-fr,en-de", only="eval-base", out="recipe")
    directions = json.loads(path.read_text())["directions"]
    assert stages_run(printed) == ["en-de/eval-base"] and list(directions) == ["en-fr", "en-de"]
    assert directions["en-fr"]["base (ctx)"]["chrf"]["score"] == before["base (ctx)"]["chrf"]["score"]


def folders(recipe, changes, out):
    return [stage.label for stage in read_all_stages(read_recipe_file(str(recipe), changes), out, ["split"])]


def test_a_language_or_a_corpus_of_the_users_means_one_direction(tmp_path):
    assert folders("cpl-paper", ["model=other"], tmp_path) == ["split", *(f"{d}/split" for d in list(PUBLISHED)[1:])]
    (mine := tmp_path / "mine.toml").write_text('extends = "cpl-paper"')
    assert folders(mine, [], tmp_path) == ["split"]
    for change in ("tgt_lang=fr", f"files.corpus={mine}", f"eval-cpl.data={mine}", "each_direction="):
        assert folders("cpl-paper", [change], tmp_path) == ["split"]
    assert folders("cpl-fast", ["tgt_lang=French", "each_direction=en-de,en-fr"], tmp_path) == ["en-de/split", "split"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["each_direction=en-de,french"], "'french' is not two languages"),
        (["each_direction=[1]"], "1 is not two languages"),
        (["each_direction=en-de,eng-deu"], "names a direction twice"),
        (["each_direction=en-de,en-en"], "the same language"),
        (["each_direction=en-de,en-fr", "sft.tgt_lang=de"], "a stage has no languages of its own"),
    ],
)
def test_bad_directions(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        folders("cpl-fast", changes, tmp_path)


def test_a_published_mean_is_over_the_same_directions_or_says_otherwise():
    figures = published_figures(read_recipe_file("cpl-paper", []), ["CPL"], ["en-de", "en-ru"])
    assert figures["CPL"]["ctx"] == {"comet": pytest.approx((87.23 + 87.75) / 2)}
    assert figures["CPL, mean of all directions"]["qe"]["comet"] == 88.42
    figures = published_figures(read_recipe_file("cpl-paper", []), ["CPL"], list(PUBLISHED))
    assert list(figures) == ["CPL"] and (figures["CPL"]["ctx"]["comet"], figures["CPL"]["qe"]["comet"]) == (
        88.06,
        88.42,
    )
