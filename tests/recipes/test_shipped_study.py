"""The shipped recipes for the context study's Tables 5 to 7, on tiny models."""

import json

import pytest

from cplcore.recipes.recipe_file import read_recipe_file
from cplcore.recipes.stages import read_stages
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.evaluation import scores_in
from tests.support.tiny_models import DEMO

TINY_STUDY = ["width=64", "layers=1", "vocab_size=400", "max_steps=2", "batch_size=4", "max_new_tokens=3", "lr=1.0"]
TINY_STUDY += ["beams=2", "resamples=100", "device=cpu", 'metrics=["bleu","chrf"]']


@pytest.fixture
def corpus(tmp_path):
    rows = [{"doc": row["doc"], "src": row["ref"], "ref": row["src"]} for row in read_jsonl(DEMO["test"])[2:6]]
    return write_jsonl(tmp_path / "corpus.jsonl", rows)


def files(path, *more):
    return [f"files.{name}={path}" for name in ("train", "valid", "test", *more)]


def test_table_5_has_the_studys_settings_for_every_window_architecture_and_seed(corpus, tmp_path):
    stages = read_stages(read_recipe_file("study-bwb", files(corpus)), tmp_path, [])
    assert [sum(stage.command == command for stage in stages) for command in ("init", "train", "eval")] == [6, 24, 24]
    named = {stage.name: stage.options() for stage in stages}
    run, start = named["train-MEGA-2-2-seed3"], named["init-MEGA-seed3"]
    assert (start.architecture, start.vocab_size, start.seed, run.seed) == ("mega", 32_000, 3, 3)
    assert (run.source_before, run.target_before, run.source_after, run.condition) == (1, 1, 0, "ctx")
    assert (run.dropout, run.adam_beta2, run.warmup_steps, run.valid_metric) == (0.3, 0.98, 4000, "bleu")
    assert named["eval-MEGA-2-2-seed3"].model == str(tmp_path / "train-MEGA-2-2-seed3/best")


@pytest.mark.slow
def test_table_5(cpl, corpus, tmp_path):
    cpl("run", "study-bwb", set=[*TINY_STUDY, *files(corpus)], out=tmp_path / "out")
    found = scores_in(tmp_path / "out")
    assert len(found["systems"]) == 8 and all(row["chrf"]["runs"] == 3 for row in found["systems"].values())
    assert any(row["chrf"]["sd"] > 0 for row in found["systems"].values())
    assert found["published"]["MEGA 2-2"]["ctx"]["bleu"] == 20.34


@pytest.mark.slow
def test_table_6(cpl, corpus, tmp_path):
    for languages in ("en-fr", "de-en"):
        write_jsonl(tmp_path / f"{languages}.jsonl", read_jsonl(corpus))
    changes = [*TINY_STUDY, *files(tmp_path / "{languages}.jsonl"), "each_direction=fr-en,de-en", "each.seed=1"]
    changes.append("each.architecture=MEGA")
    assert "31.21" in cpl("run", "study-iwslt", set=changes, out=tmp_path / "out").out
    by_direction = scores_in(tmp_path / "out")["directions"]
    assert list(by_direction) == ["fr-en", "de-en"] and len(by_direction["de-en"]) == 2


@pytest.mark.slow
def test_table_7(cpl, translator, corpus, tmp_path):
    changes = [*TINY_STUDY, *files(corpus, "sentences", "sentences_valid"), f"mbart.model={translator('mbart')}"]
    changes += ["sentences.max_steps=2", "sentences.batch_size=4", "each.seed=1,2"]
    cpl("run", "study-para2para", set=changes, out=(out := tmp_path / "out"))
    assert list(scores_in(out)["systems"]) == [
        f"{name} (sent)" for name in ("None", "Transformer-big", "LightConv-big", "mBART25")
    ]
    settings = json.loads((out / "paragraphs-LightConv-big-seed2/run.json").read_text())["settings"]
    assert settings["model"] == str(out / "sentences-LightConv-big/best")
