"""When `cpl run` skips a stage and when it runs it again. The hub's client talks to a local stand-in."""

import hashlib
import json
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi, hf_hub_url
from safetensors.torch import load, save

from cplcore.recipes.stage_state import hub_commits
from cplcore.recipes.stages import Stage
from tests.support.commands import read_jsonl, stages_run, write_jsonl
from tests.support.evaluation import scores_in
from tests.support.local_server import serving

FIRST, NEW_CARD, NEW_WEIGHTS = (letter * 40 for letter in "abc")


def test_stages_run_once_and_again_only_when_their_inputs_change(cpl, demo, tmp_path):
    out, first = demo["out"], cpl("run", "demo", **demo)
    assert stages_run(first) == ["sft", "sample", "cpl", "eval-base", "eval-sft", "eval-cpl"]
    assert list(scores_in(out)["systems"]) == [
        f"{system} ({side})" for system in ("base", "SFT", "CPL") for side in ("sent", "ctx")
    ]
    assert "not the paper's quality" in first.out and "chrf ctx" in first.out and (out / "report.html").is_file()

    assert stages_run(cpl("run", "demo", **demo)) == []
    demo["set"] += ["micro_batch_tokens=500", "cpl.beta=0.5"]
    plan = cpl("run", "demo", **demo, dry_run=True).out
    statuses = [line.split()[2] for line in plan.splitlines()[2:8]]
    assert statuses == ["finished", "finished", "changed", "finished", "finished", "waiting"]
    assert stages_run(cpl("run", "demo", **demo)) == ["cpl", "eval-cpl"]
    assert (out / "cpl.old1/adapter").is_dir()

    write_jsonl(out / "sample/pairs.jsonl", read_jsonl(out / "sample/pairs.jsonl")[1:])
    (out / "eval-base/scores.json").unlink()
    assert stages_run(cpl("run", "demo", **demo)) == ["cpl", "eval-base", "eval-cpl"]
    assert stages_run(cpl("run", "demo", **demo | {"out": out.rename(tmp_path / "moved")})) == []


@pytest.mark.slow
def test_a_stage_is_redone_when_its_metrics_file_is_edited(cpl, tmp_path):
    (text := tmp_path / "text.txt").write_text("un\ndeux\n")
    recipe, metric, out = tmp_path / "recipe.toml", tmp_path / "mine.py", tmp_path / "out"
    recipe.write_text(f'[stages.score]\ncommand = "eval"\nhyp = "{text}"\nref = "{text}"\nmetrics = "{metric}:score"\n')
    code = "def score(sources, outputs, references):\n    return [{}] * len(outputs)\n"
    for value in (0.25, 0.5):
        metric.write_text(code.format(value))
        assert stages_run(cpl("run", recipe, out=out)) == ["score"]
        assert f"{100 * value:.2f}" in (out / "table.md").read_text()
        assert "already finished" in cpl("run", recipe, out=out).err

    # Release 1 recorded nothing of the metric. Its stage stays finished, and is watched from then on.
    record = json.loads((path := out / ".stages/score.json").read_text())
    path.write_text(json.dumps({key: record[key] for key in ("made_from", "outputs")}))
    assert "already finished" in cpl("run", recipe, out=out).err
    metric.write_text(code.format(0.75))
    assert cpl("run", recipe, out=out, dry_run=True).out.splitlines()[2].split() == ["score", "eval", "changed"]


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in tiny().iterdir()}
    weights = {"model.safetensors": save({key: -tensor for key, tensor in load(files["model.safetensors"]).items()})}
    trees = {FIRST: files, NEW_CARD: files | {"README.md": b"A card"}, NEW_WEIGHTS: files | weights}
    state = SimpleNamespace(main=FIRST, is_up=True)

    def answer(path):
        words = path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        _, _, action, revision, name, *_ = [*words, "revision", "main", ""]
        commit = revision if revision in trees else state.main
        ids = {file: hashlib.sha1(contents).hexdigest() for file, contents in trees[commit].items()}
        if not state.is_up:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if action == "resolve":
            return 200, {"X-Repo-Commit": commit, "ETag": f'"{ids[name]}"'}, trees[commit][name]
        tree = [{"type": "file", "path": file, "size": len(trees[commit][file]), "oid": ids[file]} for file in ids]
        info = {"id": "lab/model", "sha": commit, "siblings": [{"rfilename": file} for file in ids]}
        return 200, {}, json.dumps(tree if action == "tree" else info).encode()

    with serving(answer) as (address, _):
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert hf_hub_url("lab/model", "config.json").startswith(address) and HfApi().endpoint == address
        yield state


@pytest.fixture
def run(cpl, tmp_path):
    write_jsonl(tmp_path / "test.jsonl", [{"src": "One.", "ref": "Un."}])
    options = 'model = "lab/model"\ndata = "test.jsonl"\nsrc_lang = "en"\ntgt_lang = "fr"\nmax_new_tokens = 2'
    (tmp_path / "recipe.toml").write_text(f'[stages.base]\ncommand = "eval"\n{options}\n')
    return lambda **more: cpl("run", tmp_path / "recipe.toml", **more, out=tmp_path / "out").err


def test_a_stage_is_redone_for_new_weights_but_not_for_a_new_card(hub, run, tmp_path, monkeypatch):
    run()
    hub.main = NEW_CARD
    assert "already finished" in run()
    hub.main = NEW_WEIGHTS
    assert "lab/model changed on the hub" in run() and (tmp_path / "out/base.old1/sent.txt").is_file()
    assert "already finished" in run()
    hub.is_up = False
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "another machine"))
    assert "already finished" in run()


def test_a_pinned_model_stays(hub, run):
    run(set=f"base.revision={FIRST}")
    hub.main = NEW_WEIGHTS
    assert "already finished" in run(set=f"base.revision={FIRST}")


def test_an_earlier_releases_stage_stays_finished_and_is_watched_from_then_on(hub, run, tmp_path):
    run()
    path = tmp_path / "out/.stages/base.json"
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "commits"}))
    assert "already finished" in run()
    hub.main = NEW_WEIGHTS
    assert "changed on the hub" in run()


def test_an_adapter_and_a_metrics_model_are_watched_too(hub, tiny, tmp_path):
    values = {"model": str(tiny()), "adapter": "lab/adapter", "data": ["test.jsonl"]}
    values |= {"metrics": ["chrf", "comet", "blonde"], "metric_models": ["comet=lab/comet"]}
    assert hub_commits(Stage("base", "eval", tmp_path, "", False, values)) == {"lab/adapter": FIRST, "lab/comet": FIRST}
