"""From a recipe to its stages: copies for seeds, variants and directions, and the report over them."""

import csv
import json
import shutil
from statistics import mean, stdev

import pytest
import sacrebleu

from cplcore.recipes.recipe_file import read_recipe_file
from cplcore.recipes.stages import read_all_stages, read_stages
from cplcore.runtime.errors import UserError
from tests.promises.write_release_files import COMMANDS
from tests.support.commands import QUICK_STAGES, ROOT, read_jsonl, stages_run, write_jsonl
from tests.support.evaluation import Page, lines_of, scores_in
from tests.support.tiny_models import DEMO

STUDY = """
[each]
seed = [1, 2, 3]
[each.architecture]
Qwen = {model = "qwen3"}
"Old Qwen" = {model = "qwen2"}
[each.window]
1-1 = {condition = "sent"}
2-2 = {source_before = 1, target_before = 1, condition = "ctx", lr = 0.02}

[common]
src_lang = "en"
tgt_lang = "fr"
data = "text.jsonl"
objective = "sft"
lora_rank = 0
batch_size = 2
max_steps = 1
max_new_tokens = 6
metrics = ["chrf"]
device = "cpu"

[stages.start]
command = "train"
each = ["seed", "architecture"]

[stages.train]
command = "train"
each = ["window", "seed"]
model = "@start/model"
lr = 0.01

[stages.eval]
command = "eval"
each = ["window"]
system = "{architecture} {window}"
model = "@train/model"
"""
CONTROLS = """
extends = "demo"
[each]
seed = [1, 2]
[each.kind]
CPL = {}
CPO = {objective = "cpo"}
DPO = {loss = "dpo"}
[stages.cpl]
each = ["kind", "seed"]
lr = 0.02
batch_size = 2
[stages.eval-cpl]
system = "{kind}"
"""


@pytest.fixture
def test_set(tmp_path):
    return write_jsonl(tmp_path / "text.jsonl", read_jsonl(DEMO["test"])[2:6])


@pytest.fixture
def read(tmp_path, test_set):
    def stages(text, *changes, only=()):
        (path := tmp_path / "my.toml").write_text(text)
        found = read_all_stages(read_recipe_file(str(path), list(changes)), tmp_path / "out", list(only))
        return {stage.label: stage for stage in found}

    return stages


def rows_of(out):
    return list(csv.DictReader(lines_of(out / "table.csv")))


def test_only_takes_the_stages_that_are_needed(tmp_path):
    stages = read_stages(read_recipe_file("cpl-paper", []), tmp_path, ["eval-by-bleu"])
    assert [stage.name for stage in stages] == ["split", "sft", "sample", "select-bleu", "by-bleu", "eval-by-bleu"]


def test_a_copy_reads_the_matching_copy_and_gets_only_the_options_of_the_axes_that_it_names(read, tmp_path):
    stages = read(STUDY)
    assert len(stages) == 6 + 12 + 12
    names = "start-Old_Qwen-seed3", "train-Old_Qwen-2-2-seed3", "eval-Old_Qwen-2-2-seed3"
    assert list(read(STUDY, only=names[2:])) == list(names)
    start, train, evaluation = (stages[name].values for name in names)
    assert (start["model"], start["seed"]) == ("qwen2", 3) and "source_before" not in start
    assert (train["model"], train["seed"], train["lr"]) == (str(tmp_path / "out" / names[0] / "model"), 3, 0.02)
    assert (evaluation["model"], evaluation["condition"]) == (str(tmp_path / "out" / names[1] / "model"), "ctx")
    assert stages["train-Qwen-1-1-seed1"].values["lr"] == 0.01 and "lr" not in evaluation
    assert "seed" not in read(STUDY, "train.each=window")[names[1]].values
    assert len(read(STUDY, only=["train"])) == 18
    one_start = read(STUDY, "train.model=@start-Qwen-seed1/model", "eval.system=all")
    assert one_start["train-2-2-seed3"].needs == {"start-Qwen-seed1"}


def test_set_changes_all_copies_an_axis_or_a_variant(read):
    assert {stage.values["lr"] for name, stage in read(STUDY, "train.lr=0.5").items() if "train" in name} == {0.5}
    stages = read(STUDY, "each.seed=7", "each.architecture=Qwen", "each.window=2-2,1-1", "each.window.2-2.lr=0.3")
    assert [stage.system for stage in stages.values() if stage.command == "eval"] == ["Qwen 2-2", "Qwen 1-1"]
    assert stages["train-Qwen-2-2-seed7"].values["lr"] == 0.3


def test_set_alone_makes_a_grid(read):
    stages = read('extends = "demo"', "each.lr=1e-3,3e-3", "cpl.each=lr")
    assert [stages[f"cpl-lr{lr}"].values["lr"] for lr in (0.001, 0.003)] == [0.001, 0.003]
    assert [stage.system for stage in stages.values() if stage.command == "eval"][2:] == ["CPL lr0.001", "CPL lr0.003"]


def test_an_extension_adds_variants_and_one_may_read_another_stage(read, tmp_path):
    (tmp_path / "controls.toml").write_text(CONTROLS)
    text = """
    extends = "controls.toml"
    [files]
    mine = "text.jsonl"
    [each]
    seed = [4]
    kind = {CPO = {beta = 0.3}, custom = {data = "$mine"}}
    """
    stages = read(text)
    assert stages["cpl-CPO-seed4"].values.items() >= {"beta": 0.3, "objective": "cpo"}.items()
    assert (stages["cpl-custom-seed4"].needs, stages["cpl-DPO-seed4"].needs) == ({"sft"}, {"sft", "sample"})
    assert stages["eval-cpl-custom-seed4"].values["data"] == stages["eval-sft"].values["data"]
    assert "cpl-custom-seed4" not in read(text, "each.kind=CPL")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("each.window.2-2.source_befor=1", "takes 'source_befor' .did you mean 'source_before'"),
        ("each.architecture.Qwen.beams=2", "no stage that names 'architecture' takes 'beams'"),
        ("each.window.2-2.seed=1", "'seed' is also set by another axis"),
        ("each.window=3-1", "has no variant '3-1'; it has 1-1, 2-2"),
        ("each.window=", "not empty"),
        ("each.seed=1,1", "a value twice"),
        ("each.seed=one", "each.seed=one: 'seed': Input should be a valid integer"),
        ("each.sed=1", "no stage has 'sed' in its 'each'"),
        ("train.each=windows", "no axis named 'windows' .did you mean 'window'"),
        ("eval.system=the {size}", "not repeated over 'size'"),
        ("eval.model=qwen3 eval.each=seed", "eval has no use for 'seed'"),
        ("each.model=a/b,a:b start.each=model", "the name of its copy 'start-modela_b' is taken"),
        ("each.window.2-2.tgt_lang=de each_direction=en-de,en-fr", "no languages of its own"),
    ],
)
def test_a_mistake_in_an_axis_is_named(read, change, message):
    with pytest.raises(UserError, match=message):
        read(STUDY, *([change] if "{" in change else change.split()))


def test_a_study_gains_seeds_and_reports_their_mean_and_deviation(cpl, tiny, tmp_path, test_set):
    (tmp_path / "qwen3").symlink_to(tiny(terse=False))
    (recipe := tmp_path / "study.toml").write_text(STUDY)
    first = stages_run(cpl("run", recipe, set=["each.architecture=Qwen", "each.seed=1"], out=(out := tmp_path / "out")))
    assert len(first) == 5 and "runs" not in rows_of(out)[0]
    printed = cpl("run", recipe, set="each.architecture=Qwen", out=out)
    assert len(stages_run(printed)) == 10 and not set(first) & set(stages_run(printed))

    rows, scores, references = rows_of(out), scores_in(out), [row["ref"] for row in read_jsonl(test_set)]
    assert [row["system"] for row in rows] == ["Qwen 1-1", "Qwen 2-2"]
    for row, key in zip(rows, ["sent", "ctx"], strict=True):
        folder = row["system"].replace(" ", "-")
        texts = [lines_of(out / f"eval-{folder}-seed{seed}/{key}.txt") for seed in (1, 2, 3)]
        chrf = [sacrebleu.corpus_chrf(outputs, [references]).score for outputs in texts]
        assert [float(row[name]) for name in (f"chrf {key}", f"chrf {key} sd", "runs")] == pytest.approx(
            [mean(chrf), stdev(chrf), 3]
        )
        assert list(scores["systems"][f"{row['system']} ({key})"]["chrf"]["seeds"].values()) == pytest.approx(chrf)
        shown = f"{stdev(chrf):.2f}"
        assert stdev(chrf) > 0 and shown in printed.out.split() and shown in Page(out / "report.html").texts
    assert all("chrf ctx sd" in (out / name).read_text() for name in ("table.md", "table.tex"))


def test_controls_are_set_against_the_baseline_and_each_other(cpl, tiny, tmp_path, test_set):
    (recipe := tmp_path / "controls.toml").write_text(CONTROLS)
    changes = [f"model={tiny()}", *QUICK_STAGES, "sample.min_words=0", "sample.min_score=-9"]
    changes += [f"eval-{name}.data={test_set}" for name in ("base", "sft", "cpl")]
    printed = cpl("run", recipe, set=changes, out=(out := tmp_path / "out"))
    assert len(stages_run(printed)) == 4 + 2 * 6
    runs = {"base": "1", "SFT": "1", "CPL": "2", "CPO": "2", "DPO": "2"}
    assert {row["system"]: row["runs"] for row in rows_of(out)} == runs
    scores = scores_in(out)
    assert scores["differences"]["DPO (ctx)"]["against"] == "SFT (ctx)"

    changes += ["eval-sft.baseline=false", "eval-cpl.baseline=true"]
    assert stages_run(cpl("run", recipe, set=changes, out=out)) == []
    against_first = {"against": "CPL (ctx)", "metrics": scores["pairs"]["DPO (ctx)"]["CPL (ctx)"]}
    assert scores_in(out)["differences"]["DPO (ctx)"] == against_first and against_first["metrics"]["chrf"]["margin"]


def test_seeds_in_each_direction(cpl, tiny, tmp_path, test_set):
    (tmp_path / "qwen3").symlink_to(tiny(terse=False))
    (recipe := tmp_path / "study.toml").write_text(STUDY)
    changes = ["each.seed=1,2", "each.architecture=Qwen", "each.window=2-2", "each_direction=en-fr,en-de"]
    cpl("run", recipe, set=changes, out=(out := tmp_path / "out"))
    french, german = (
        [scores_in(folder / f"eval-Qwen-2-2-seed{seed}")["systems"]["ctx"]["chrf"]["score"] for seed in (1, 2)]
        for folder in (out, out / "en-de")
    )
    expected = {"en-fr": french, "en-de": german, "mean": list(map(mean, zip(french, german, strict=True)))}
    assert {row["direction"]: (float(row["chrf ctx"]), float(row["chrf ctx sd"])) for row in rows_of(out)} == {
        name: pytest.approx((mean(scores), stdev(scores))) for name, scores in expected.items()
    }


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
    others = [f"en-{language}/split" for language in ("es", "fr", "it", "nl", "ru")]
    assert folders("cpl-paper", ["model=other"], tmp_path) == ["split", *others]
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
def test_a_mistake_in_the_directions_is_named(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        folders("cpl-fast", changes, tmp_path)
