"""metrics.jsonl, --profile, TensorBoard and W&B."""

import json
import sys

import pytest

from cplcore import Model, UserError, train
from cplcore.runtime.run_folder import RunFolder
from cplcore.training.logs import wandb_run
from tests.support.commands import finish, read_jsonl, start
from tests.support.library import interrupted
from tests.support.threaded_ranks import on_ranks
from tests.support.training import assert_identical, read_metrics


def test_each_step_logs_its_memory_and_where_the_peak_is_known_its_mfu(cpl, job, tmp_path):
    cpl("train", **job, max_steps=2, out=tmp_path / "unknown")
    assert not any("mfu" in line for line in read_jsonl(tmp_path / "unknown/metrics.jsonl"))
    cpl("train", **job, max_steps=2, peak_tflops=0.5, out=tmp_path / "known")
    for line in read_jsonl(tmp_path / "known/metrics.jsonl"):
        assert line["mfu"] == pytest.approx(line["teraflops"] * line["tokens_per_second"] / line["tokens"] / 0.5)
        assert 1e4 < line["teraflops"] * 1e12 / line["tokens"] < 1e6 and 0.2 < line["peak_memory_gb"] < 20


@pytest.mark.slow
def test_the_memory_is_that_of_the_fullest_rank(job, tmp_path):
    prelude = "import os\nfrom cplcore.runtime import devices\n"
    prelude += "devices.peak_memory_bytes = lambda _: 3e9 + 4e9 * int(os.environ['RANK'])"
    finish(start("train", ranks=2, prelude=prelude, **job, max_steps=1, out=tmp_path))
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["peak_memory_gb"] == pytest.approx(7)


@pytest.mark.parametrize(
    ("settings", "first", "last"),
    [
        ({}, 3, 5),
        ({"max_steps": 1}, 1, 1),
        ({"max_steps": 4}, 2, 4),
        ({"patience": 1, "valid_every": 2, "lr": 1e-30}, 3, 4),
    ],
    ids=["a whole run", "one step", "four steps", "stopped early"],
)
def test_a_profile_covers_the_runs_real_steps_and_changes_nothing(cpl, job, tmp_path, settings, first, last):
    job = job | settings | {"valid_data": job["data"]}
    cpl("train", **job, out=tmp_path / "plain")
    assert "profile" in cpl("train", **job, profile=True, out=tmp_path / "run").err
    assert_identical(tmp_path / "run", tmp_path / "plain")
    table = (tmp_path / "run/profile/operators.txt").read_text()
    assert table.startswith(f"Steps {first} to {last} ") and "cpl_kernels::tree_attention" in table
    events = json.loads((tmp_path / "run/profile/trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "Optimizer.step#AdamW.step" for event in events) == last - first + 1
    assert not (tmp_path / "plain/profile").exists()


def test_tensorboard_gets_the_same_metrics(cpl, job, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cpl("train", **job, max_steps=2, tensorboard=True, out=tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in read_metrics(tmp_path)])


# ---- --wandb, offline: what W&B would send is read back from the files that it keeps ----


@pytest.fixture(scope="module")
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
        for record in map(Record.FromString, iter(store.scan_data, None)):
            if record.HasField(kind):
                yield getattr(record, kind)
        store.close()


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_resumed_run_goes_on_as_the_same_run_with_the_same_metrics(cpl, job, tmp_path, offline):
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
        folder.save_record(wandb_run="one")
        with wandb_run(project, folder) as run:
            return run is not None

    return on_ranks(2, work)


def test_only_rank_0_logs_and_all_hear_of_its_failure(tmp_path, offline):
    assert started_on_two_ranks(tmp_path, "mt") == [True, False] and len(list(records(tmp_path, "run"))) == 1
    for error in started_on_two_ranks(tmp_path, "team/mt"):
        assert isinstance(error, UserError) and str(error).startswith("--wandb: Invalid project name")


def test_wandb_without_its_extra_is_refused(cpl, job, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "needs the extra `wandb`" in cpl.fails("train", **job, wandb="mt", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
