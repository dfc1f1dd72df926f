"""The real hub client against a local stand-in for the hub."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub.utils import filter_repo_objects

from cplcore import Model, UserError
from tests.support.commands import ROOT
from tests.support.local_server import serving

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
# The client reads its settings when it is imported, so it runs in a process of its own.
CLIENT = """
import json, sys
from cplcore.runtime.errors import UserError
from cplcore.model.hub import SMALL_FILES, local_folder
for name, revision in json.loads(sys.argv[1]):
    try:
        print((local_folder(name, SMALL_FILES, revision) / "config.json").read_text())
    except UserError as error:
        print(error)
"""


def hub(path):
    words = path.partition("?")[0].strip("/").split("/")
    is_api = words[0] == "api"
    _, name, action, revision, *_ = [*words[2 * is_api :], "revision", "main"]
    commit = COMMITS.get(revision, revision)
    if name == "absent":
        return 404, {"X-Error-Code": "RepoNotFound"}, b""
    if name == "unlisted" or (name == "withheld" and not is_api):
        return 403, {"X-Error-Message": "not for this token"}, b""
    if name == "broken":
        return 500, {}, b""
    if commit not in COMMITS.values():
        return 404, {"X-Error-Code": "RevisionNotFound"}, b""
    if is_api:
        info = {"id": f"lab/{name}", "sha": commit, "siblings": [{"rfilename": "config.json"}]}
        tree = [{"type": "file", "path": "config.json", "size": 40, "oid": commit}]
        return 200, {}, json.dumps(tree if action == "tree" else info).encode()
    if name == "gated":  # the hub lists a gated model's files, but refuses each
        return 401, {"X-Error-Code": "GatedRepo"}, b""
    return 200, {"X-Repo-Commit": commit, "ETag": f'"{commit}"'}, commit.encode()


@pytest.fixture
def download(tmp_path):
    with serving(hub) as (address, requested_paths):

        def run(*requests, **settings):
            requested_paths.clear()
            environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
            environment |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), **settings}
            command = [sys.executable, "-c", CLIENT, json.dumps(requests)]
            done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stdout.splitlines(), list(requested_paths)

        yield run


def test_a_pinned_revision_is_downloaded_and_then_serves_offline(download):
    assert download(("lab/open", "v1"), ("lab/open", None))[0] == [COMMITS["v1"], COMMITS["main"]]
    (cached, other), requested_paths = download(("lab/open", "v1"), ("lab/open", "v2"), HF_HUB_OFFLINE="1")
    assert cached == COMMITS["v1"] and not requested_paths
    assert "at revision v2" in other and "HF_HUB_OFFLINE" in other


def test_each_refusal_says_what_to_do(download):
    names = "gated", "absent", "unlisted", "withheld", "broken"
    messages, _ = download(*((f"lab/{name}", None) for name in names), ("lab/open", "v9"))
    gated, absent, unlisted, withheld, broken, revision = messages
    assert "lab/gated is gated: accept its terms" in gated and "HF_TOKEN" in gated
    assert "no such model" in absent
    assert "no revision 'v9'" in revision
    for message in (unlisted, withheld):
        assert "answered 403" in message and "not for this token" in message and "HF_TOKEN" in message
    assert "answered 500" in broken and "connection" not in unlisted + withheld + broken


@pytest.mark.parametrize("inner", ["", "/runs/checkpoint-500"])
def test_the_shards_that_the_index_names_come_from_the_commit_of_the_config(tiny, tmp_path, monkeypatch, inner):
    published = shutil.copytree(tiny("llama"), f"{tmp_path}/published{inner}")
    for path in Path(published).glob("model-*"):
        path.rename(path.with_name(f"pytorch_{path.name}"))
    index = Path(published, "model.safetensors.index.json")
    index.write_text(index.read_text().replace('"model-', '"pytorch_model-'))
    Path(published, "consolidated.safetensors").touch()
    root, snapshot, revisions = tmp_path / "published", tmp_path / COMMITS["main"], []

    def snapshot_download(repository, revision, allow_patterns, **_):
        revisions.append((repository, revision))
        names = [str(path.relative_to(root)) for path in root.rglob("*.*")]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / name, snapshot / name)
        return str(snapshot)

    monkeypatch.setattr("cplcore.model.hub.snapshot_download", snapshot_download)
    assert Model(f"lab/open{inner}").journal_key == Model(tiny("llama")).journal_key
    assert revisions == [("lab/open", None), ("lab/open", COMMITS["main"])]
    assert not list(snapshot.rglob("consolidated*"))
    with pytest.raises(UserError, match="lab/open/checkpoint-9: no such folder"):
        Model("lab/open/checkpoint-9")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="no such folder"):
        Model("published/mistyped/model")
    assert len(revisions) == 3, "a mistyped path is not sent to the hub"
