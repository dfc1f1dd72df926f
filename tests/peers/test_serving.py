"""The commands of docs/serving.md, on exports of the real t5-small and SmolLM2 with an adapter merged."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from sacrebleu import corpus_chrf

import cplcore
from benchmarks import serving
from tests.manual.pages import blocks, commands
from tests.support.benchmarks import run_benchmark
from tests.support.commands import read_jsonl
from tests.support.tiny_models import DEMO, SMOLLM
from tests.support.translators import T5_SMALL

pytestmark = pytest.mark.peers
LLAMA_CPP = Path(sys.prefix, "llama.cpp")  # `make llama-cpp` puts it there
CONVERT_T5, USE_CTRANSLATE2, USE_LLAMA_CPP = (text for _, text in blocks("docs/serving.md"))
ROWS = read_jsonl(DEMO["test"])[:6]


def run(words):
    paths = os.pathsep.join(map(str, [Path(sys.executable).parent, LLAMA_CPP / "bin", os.environ["PATH"]]))
    done = subprocess.run(
        words, env=os.environ | {"PATH": paths}, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def trained_and_exported(name, out):
    """Return the model, and its translations of `ROWS`."""
    model = cplcore.Model(name, src_lang="en", tgt_lang="fr", device="cpu")
    cplcore.train(model, ROWS[:2], objective="sft", condition="sent", max_steps=1, lr=1e-3, warmup=0)
    cplcore.export(model, out)
    return model, cplcore.translate(model, ROWS, condition="sent")


def test_ctranslate2_gives_our_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, ours = trained_and_exported(T5_SMALL, "runs/t5-merged")
    for words in commands(CONVERT_T5):
        run(words)
    exec(USE_CTRANSLATE2, names := {})
    prompts = [model.prompter.prompt(sentence, "sent") for sentence in model.read_corpus(ROWS)]
    assert names["translate_with"]("runs/t5-ct2", prompts) == ours
    assert corpus_chrf(names["translate_with"]("runs/t5-ct2-int8", prompts), [ours]).score > 80


def test_llama_cpp_gives_our_outputs(tmp_path, monkeypatch):
    if not (LLAMA_CPP / "bin/llama-completion").exists():
        pytest.skip("needs llama.cpp, which `make llama-cpp` installs with micromamba")
    monkeypatch.chdir(tmp_path)
    Path("llama.cpp").symlink_to(LLAMA_CPP)
    model, ours = trained_and_exported(SMOLLM, "runs/merged")
    *conversions, complete = commands(USE_LLAMA_CPP)
    for words in conversions:
        run(words)
    outputs = {"f32": [], "q8": []}
    for row in ROWS[:3]:
        Path("prompt.txt").write_text(cplcore.build_prompt(model, row["src"])[0]["content"])
        for precision, texts in outputs.items():
            printed = run([*(word.replace("q8", precision) for word in complete), "--n-predict", "64"])
            texts.append(" ".join(printed.partition("[end of text]")[0].strip().splitlines()))
    assert outputs["f32"] == ours[:3]
    assert corpus_chrf(outputs["q8"], [ours[:3]]).score > 50


def test_the_benchmark_runs(tmp_path):
    result = run_benchmark(serving, "--sentences 3 --single 1 --peer-batch-sizes 2 --repeats 1", tmp_path)
    assert result["one call"]["CTranslate2, float32"]["outputs_equal_to_ours"] == 3
