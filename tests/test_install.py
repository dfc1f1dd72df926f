"""The package as a user installs it: in a new environment, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.commands import ROOT, read_jsonl
from tests.support.tiny_models import DEMO

pytestmark = pytest.mark.slow


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    environment["OMP_NUM_THREADS"] = "1"
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, without what git ignores, as one commit."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "All", cwd=folder)
    return folder


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_installed_package_does_the_main_job(repository, tiny, tmp_path, route):
    venv.create(tmp_path / "env", symlinks=True)
    python, work = tmp_path / "env/bin/python", tmp_path / "work"
    work.mkdir()
    site_packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=work).strip())
    # Lends PyTorch and the rest. Such a folder's own .pth files are not run, so the editable install stays out.
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    target = f"git+{repository.as_uri()}"
    if route == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, repository, cwd=work)
        (target,) = tmp_path.glob("cpl-*.whl")
    run(python, "-m", "pip", "install", *offline, "--ignore-installed", target, cwd=work)

    probe = "import cplcore, cpl_kernels; print(cplcore.__path__[0], cpl_kernels.__path__[0], sep='\\n')"
    assert run(python, "-c", probe, cwd=work).splitlines() == [
        str(site_packages / "cplcore"),
        str(site_packages / "cpl_kernels"),
    ]
    for source in (repository / "cplcore", repository / "kernels/cpl_kernels"):
        missing = [p for p in source.rglob("*") if not (site_packages / p.relative_to(source.parent)).exists()]
        assert not missing

    changes = [
        f"model={tiny(terse=True)}",
        "max_steps=1",
        "max_new_tokens=6",
        "sample.min_words=0",
        "sample.min_score=-1",
    ]
    run(python.with_name("cpl"), "run", "demo", "--set", *changes, "--out", "demo", cwd=work)
    assert json.loads((work / "demo/eval-cpl/scores.json").read_text())["systems"]

    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    options = [
        "--objective",
        "sft",
        "--model",
        tiny(terse=True),
        "--data",
        DEMO["sft"],
        "--src-lang",
        "en",
        "--tgt-lang",
        "fr",
    ]
    run(python, *launch, "-m", "cplcore", "train", *options, "--batch-size=8", "--max-steps=1", "--out=two", cwd=work)
    one, two = (read_jsonl(work / name / "metrics.jsonl")[0]["loss"] for name in ("demo/sft", "two"))
    assert two == pytest.approx(one, rel=1e-5)
