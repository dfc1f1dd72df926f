"""Running the product as a user does, and reading what it wrote."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cplcore.cli import main
from cplcore.runtime.errors import flag

ROOT = Path(__file__).parents[2]
# For a recipe's --set. A random model writes noise, so the filters must let noise through.
QUICK_STAGES = ["max_steps=3", "max_new_tokens=6", "min_words=0", "min_score=-9", "min_margin=0", "max_margin=9"]
QUICK_STAGES += ["resamples=100", "device=cpu"]


def shared(name):
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"needs the public data in ../shared/data/{name}")
    return path


def flags(options):
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif value is not None:
            words += [flag(name), *map(str, value if isinstance(value, list) else [value])]
    return words


class InProcess:
    """The `cpl` fixture: runs a command in this process, and returns what it printed."""

    def __init__(self, capsys):
        self.capsys = capsys

    def _run(self, words, options):
        self.capsys.readouterr()
        return main([*map(str, words), *flags(options)]), self.capsys.readouterr()

    def __call__(self, *words, **options):
        status, printed = self._run(words, options)
        assert status == 0, printed.err
        return printed

    def fails(self, *words, **options):
        status, printed = self._run(words, options)
        last = printed.err.splitlines()[-1] if printed.err else ""
        assert status == 2 and last.startswith("error: ") and "Traceback" not in printed.err, printed.err
        return last


def start(verb, ranks=1, prelude=None, torchrun=False, **options):
    """Start a real process, under torchrun for several ranks. `prelude` is Python that runs before the command."""
    torchrun = torchrun or ranks > 1
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    script = [f"{verb}.py"] if (ROOT / f"{verb}.py").exists() else ["-m", "cplcore", *verb.split()]
    if prelude:
        code = f"{prelude}\nimport sys\nfrom cplcore.cli import main\nsys.exit(main())"
        script = [*(["--no-python", sys.executable] if torchrun else []), "-c", code, *verb.split()]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.Popen(
        [sys.executable, *(launcher if torchrun else []), *script, *flags(options)],
        cwd=ROOT,
        env=environment | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def kill_after_results(count):
    """Return a prelude for `start`: the process dies as soon as its journal holds that many results."""
    return f"""
import itertools, os, signal
from cplcore.runtime.journal import Journal
keep, kept = Journal._keep, itertools.count(1)
def keep_then_die(*arguments):
    keep(*arguments)
    if next(kept) == {count}:
        os.kill(os.getpid(), signal.SIGKILL)
Journal._keep = keep_then_die
"""


def finish(process, status=0):
    """Wait for the process, and return what it printed. `status=None` stands for any failure."""
    try:
        printed = process.communicate(timeout=600)[0]
    finally:
        process.terminate()
    assert process.returncode != 0 if status is None else process.returncode == status, printed
    return printed


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def stages_run(printed):
    """Return the stages that `cpl run` did not skip."""
    return re.findall(r"^\[\d+/\d+\] (\S+): its log is", printed.err, re.M)


def write_two_candidates(path):
    texts = [("un deux trois", 0.9), ("un", 0.5)]
    candidates = [{"condition": "sent", "text": text, "score": score} for text, score in texts]
    row = {"doc": "", "index": 0, "src": "one two three", "ref": "un deux trois", "prompts": {"sent": "Translate"}}
    return write_jsonl(path, [row | {"candidates": candidates}])
