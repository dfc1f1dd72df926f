"""Every code block of the manual runs, in a folder where tiny models and corpora have the names that it uses.

Only t5-small is the real one.
"""

import argparse
import gzip
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from cplcore.cli import main
from tests.manual.pages import PAGES, blocks, commands
from tests.support.commands import ROOT, read_jsonl, write_jsonl
from tests.support.evaluation import write_text
from tests.support.local_server import judge_server as server  # noqa: F401
from tests.support.metrics import write_simcse, write_tiny_nllb
from tests.support.tiny_comet import write_tiny_comet
from tests.support.tiny_models import DEMO, SMOLLM

pytestmark = pytest.mark.slow

# Added to each verb's command, so that it takes seconds, and a random model's noise passes the filters.
SHRUNK = {
    "train": "--max-steps 1",
    "sample": "--max-new-tokens 6 --min-words 0 --min-score=-9",
    "rounds": "--max-steps 1 --max-new-tokens 6 --min-words 0 --min-score=-9",
    "eval": "--max-new-tokens 6",
    "translate": "--max-new-tokens 6",
    "corpus": "--sft-sentences 8 --preference-docs 2 --test-docs 2",
    "init": "--width 64 --layers 1 --vocab-size 400",
    "run": "--dry-run",  # tests/recipes runs the stages
}
PAPERS_LANGUAGES = ["eng_Latn", "deu_Latn", "spa_Latn", "fra_Latn", "ita_Latn", "nld_Latn", "rus_Cyrl"]
# Slurm's part, for examples/slurm.sh: a job of one node.
SLURM = {"srun": 'exec "$@"', "scontrol": "echo 127.0.0.1"}
SLURM_JOB = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "node", "SLURM_JOB_NUM_NODES": "1", "SLURM_GPUS_ON_NODE": "2"}


def write_corpora(folder):
    rows = [row for path in DEMO.values() for row in read_jsonl(path)]
    documents = [[row for row in rows if row["doc"] == name] for name in dict.fromkeys(row["doc"] for row in rows)]

    def text(line, documents):
        return "\n".join("".join(line.format(**row) + "\n" for row in document) for document in documents)

    (folder / "corpus.en").write_text(text("{src}", documents))
    (folder / "corpus.de").write_text(text("{ref}", documents))
    (folder / "corpus.fr").write_text(text("{ref} !", documents))
    shutil.copy(DEMO["test"], folder / "held-out.jsonl")
    (folder / "runs/demo/split").mkdir(parents=True)
    for name in ("sft", "preference"):
        write_jsonl(folder / f"runs/demo/split/{name}.jsonl", rows[:4])
    (folder / "book.en").write_text(text("{src}", documents[:2]))
    (folder / "news-commentary-v18.de-en.tsv.gz").write_bytes(gzip.compress(text("{ref}\t{src}", documents).encode()))
    for name, key in {"test.en": "src", "test.de": "ref", "test.docs": "doc", "old.de": "src", "new.de": "ref"}.items():
        write_text(folder / name, [row[key] for row in rows])
    back = [row | {"src": row["ref"], "ref": row["src"], "lp": "de-en"} for row in rows]
    write_jsonl(folder / "chat.jsonl", [back[n] if n % 2 else row | {"lp": "en-de"} for n, row in enumerate(rows)])
    write_text(folder / "chat.txt", [row["ref"] for row in rows])
    for name in ("train", "dev"):
        write_jsonl(folder / f"{name}.jsonl", rows)
    for name in ("short", "dev-you"):
        write_jsonl(folder / f"{name}.jsonl", rows[:1])
    for name in ("training", "development"):
        write_text(folder / f"{name}.en", ["Hello."])
        write_text(folder / f"{name}.bho", ["नमस्ते।"])
    write_text(folder / "you.en", ["How are you?"])
    write_text(folder / "terms.csv", ["English,German", "house,Haus"])
    for suffix, separator in {"csv": ",", "tsv": "\t"}.items():
        edits = [("source", "mt", "post-edit"), ("Thank you.", "Danke Sie.", "Danke.")]
        write_text(folder / f"post-edits.{suffix}", map(separator.join, edits))
    sources, targets = ["A lamp.", "It is on."], {"correct": ["Une lampe.", "Elle"], "incorrect": ["Une lampe.", "Il"]}
    (folder / "anaphora.json").write_text(json.dumps({"1": {"src": sources, "trg": [targets]}}))
    (folder / "lexical-choice.json").write_text(json.dumps({"1": {"examples": [{"src": sources, "trg": targets}]}}))


def shrunk(verb, arguments):
    only_prints = verb == "corpus" and "--out" not in arguments
    return [*arguments, *SHRUNK.get(verb, "").split() * (not only_prints)]


def run_program(*words, **environment):
    paths = [Path("bin").absolute(), Path(sys.executable).parent, os.environ["PATH"]]
    environment |= {"PATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(list(map(str, words)), env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def check_benchmark_flags(module, arguments):
    """They take minutes. The tests in tests/benchmarks/ run them small."""
    parse, is_package = argparse.ArgumentParser.parse_args, (ROOT / module.replace(".", "/")).is_dir()

    def parse_and_stop(parser):
        parse(parser, arguments)
        raise SystemExit(0)

    with patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop), pytest.raises(SystemExit) as stop:
        import_module(f"{module}.__main__" if is_package else module).main()
    assert stop.value.code == 0


def run_command(words):
    match words:
        case ["cpl", verb, *arguments]:
            assert main([verb, *shrunk(verb, arguments)]) == 0
        case ["python", "train.py" | "sample.py" | "eval.py" as script, *arguments]:
            run_program("python", ROOT / script, *shrunk(Path(script).stem, arguments))
        case _ if "-m" in words and (module := words[words.index("-m") + 1]).startswith("benchmarks."):
            check_benchmark_flags(module, words[words.index(module) + 1 :])
        case ["torchrun", "--nproc-per-node", "8", *program]:
            verb = program[2] if program[0] == "-m" else Path(program[0]).stem
            program[0] = program[0] if program[0] == "-m" else ROOT / program[0]
            run_program(
                "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", *shrunk(verb, program)
            )
        case ["sbatch", script, verb, *arguments]:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                job = SLURM_JOB | {"MASTER_PORT": str(probe.getsockname()[1]), "PET_LOCAL_ADDR": "127.0.0.1"}
            run_program("bash", ROOT / script, verb, *shrunk(verb, arguments), **job)
        case ["make", *targets]:
            run_program("make", "--dry-run", "--directory", ROOT, *targets)
        case ["pip", "install", "-e", extra]:
            assert (
                extra.strip(".[]")
                in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            )
        case ["source", ".venv/bin/activate"] | ["export", "CPL_JUDGE_KEY=..."]:
            pass
        case _:
            pytest.fail(f"no way to test {words}")


def a_trainers_tensors():
    """The names that the kernels' page takes for given."""
    torch.manual_seed(0)
    hidden, head, labels = torch.randn(4, 5, 8), torch.nn.Linear(8, 11), torch.randint(11, (4, 5))
    chosen, rejected, sums = torch.tensor([0, 1]), torch.tensor([2, 3]), torch.randn(4)
    names = {"hidden": hidden, "head": head, "weight": head.weight, "logits": head(hidden), "chosen": chosen}
    names |= dict.fromkeys("qkv", torch.randn(5, 2, 8))
    return names | {"rejected": rejected, "labels": labels, "targets": labels, "logprobs": sums, "reference_sums": sums}


def follow(page, judge_url=""):
    names = a_trainers_tensors() if page == "docs/kernels.md" else {}
    for language, written in blocks(page):
        text = written.replace("http://localhost:8000/v1", judge_url)
        if named := re.match(r"# (\w+\.(py|toml))\n", text):
            Path(named[1]).write_text(text)
        elif language == "python":
            exec(text, names)
        else:
            assert language == "sh", f"{page}: no way to test a block of {language}"
            for line in re.findall(r"^LC_ALL=.*", text, re.M):  # a pipeline of the system's own tools
                run_program("bash", "-c", line)
            for words in commands(re.sub(r"(?m)^LC_ALL=.*", "", text)):
                run_command(words)


@pytest.fixture
def workplace(tiny, tmp_path, monkeypatch):
    folder = tmp_path / "work"
    for name in ("Qwen/Qwen3-8B", "Qwen/Qwen3-4B", SMOLLM):
        shutil.copytree(tiny(terse=True), folder / name)
    write_tiny_comet(folder / "Unbabel/wmt22-comet-da")
    write_tiny_comet(folder / "Unbabel/wmt22-cometkiwi-da", "kiwi")
    write_simcse(folder / "princeton-nlp/sup-simcse-roberta-base")
    write_tiny_nllb(folder / "facebook/nllb-200-distilled-600M", PAPERS_LANGUAGES)
    (folder / "bin").mkdir()
    for name in ("benchmarks", "examples"):
        (folder / name).symlink_to(ROOT / name)
    write_corpora(folder)
    for name, script in SLURM.items():
        write_text(folder / "bin" / name, ["#!/bin/sh", script]).chmod(0o755)
    monkeypatch.chdir(folder)


# One test, because the pages build on the README's files.
def test_the_manual_from_first_page_to_last(workplace, server):  # noqa: F811
    follow("README.md")
    assert len(Path("book.de").read_text().splitlines()) == len(Path("book.en").read_text().splitlines())
    assert json.loads(Path("runs/eval/scores.json").read_text())["systems"]["ctx"].keys() == {"comet", "bleu"}
    server.answer = lambda _: "4"
    for page in PAGES[1:]:
        if page != "docs/serving.md":  # tests/peers runs that, since it needs other programs
            follow(page, server.url)
    assert json.loads(Path("runs/judged/scores.json").read_text())["systems"]["ctx.txt"]["fluency"]["score"] == 4
    losses = [read_jsonl(Path("runs", name, "metrics.jsonl"))[0]["loss"] for name in ("cpl", "one-node", "two-nodes")]
    assert losses == pytest.approx([losses[0]] * 3)
