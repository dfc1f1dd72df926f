"""--wandb, offline: what W&B would send is read back from the files that it keeps."""

import json
import sys

import pytest

from cplcore import Model, UserError, train
from cplcore.runtime.run_folder import RunFolder
from cplcore.training.logs import wandb_run
from tests.support.commands import read_jsonl
from tests.support.library import interrupted
from tests.support.threaded_ranks import on_ranks


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    import wandb

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for kind in ("CONFIG", "CACHE", "DATA"):
            patch.setenv(f"WANDB_{kind}_DIR", str(tmp_path_factory.mktemp("wandb")))
        yield
        wandb.teardown()


def records(out, kind):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record
    from wandb.sdk.internal.datastore import DataStore

    wandb.teardown()  # its process writes the files, and has done so once it has ended
    for path in sorted(out.glob("wandb/offline-run-*/*.wandb")):
        store = DataStore()
        store.open_for_scan(str(path))
        yield from (
            getattr(own, kind) for own in map(Record.FromString, iter(store.scan_data, None)) if own.HasField(kind)
        )
        store.close()


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_resumed_run_goes_on_as_the_same_run_with_the_same_figures(cpl, job, tmp_path):
    job, out = job | {"max_steps": 4, "out": tmp_path / "out"}, tmp_path / "out"
    options = {name: value for name, value in job.items() if name not in ("model", "device")}
    for project in ("mt", None):  # a part that is not logged does not lose the id
        with interrupted("train"), pytest.raises(KeyboardInterrupt):
            train(Model(job["model"], device="cpu"), **options, wandb=project)
    cpl("train", **job, wandb="mt")

    runs, run_id = list(records(out, "run")), json.loads((out / "run.json").read_text())["wandb_run"]
    assert [(run.run_id, run.project) for run in runs] == [(run_id, "mt")] * 2
    assert runs[0].display_name.endswith("/out") and values(runs[0].config.update)["lr"] == job["lr"]
    rows = [values(row.item) for row in records(out, "history")]
    logged = [{"step": row["_step"]} | {name: value for name, value in row.items() if name[0] != "_"} for row in rows]
    assert logged == [line for line in read_jsonl(out / "metrics.jsonl") if line["step"] != 2] and len(logged) == 3
    assert [end.exit_code for end in records(out, "exit")] == [1, 0]


def started_on_two_ranks(out, project):
    def work(ranks):
        folder = RunFolder(out, "train", ranks)
        folder.record({}, wandb_run="one")
        with wandb_run(project, folder) as run:
            return run is not None

    return on_ranks(2, work)


def test_only_rank_0_logs_and_all_hear_of_its_failure(tmp_path):
    assert started_on_two_ranks(tmp_path, "mt") == [True, False] and len(list(records(tmp_path, "run"))) == 1
    for error in started_on_two_ranks(tmp_path, "team/mt"):
        assert isinstance(error, UserError) and str(error).startswith("--wandb: Invalid project name")


def test_without_the_extra(cpl, job, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "needs the extra `wandb`" in cpl.fails("train", **job, wandb="mt", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
