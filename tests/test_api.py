"""The whole method from Python: on one loaded model, in memory or on files, and with a user's own pieces."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import cplcore
from cplcore import Model, UserError
from cplcore.model.checkpoint import Checkpoint
from cplcore.training.trainer import Trainer
from tests.support.commands import ROOT, read_jsonl, write_jsonl
from tests.support.library import interrupted
from tests.support.oracle import Oracle, example_pairs, write_peft_adapter
from tests.support.tiny_models import DEMO
from tests.support.training import assert_identical, read_metrics, weights

LANGUAGES = {"src_lang": "en", "tgt_lang": "fr"}
STEPS = {"batch_size": 8, "max_steps": 2, "lr": 0.003}
LOOSE = {"min_words": 0, "min_score": -1, "max_margin": 1}
SHORT = {"max_new_tokens": 8}
ROWS = {split: read_jsonl(path)[:8] for split, path in DEMO.items()}


@pytest.fixture
def model(tiny):
    return Model(tiny(terse=True), device="cpu", **LANGUAGES)


def test_one_load_in_memory_gives_the_bits_of_the_commands(cpl, tiny, model, tmp_path, monkeypatch):
    files = {split: write_jsonl(tmp_path / f"{split}.jsonl", rows) for split, rows in ROWS.items()}
    base, first, second = {"model": tiny(terse=True), "device": "cpu"}, tmp_path / "sft", tmp_path / "cpl"
    cpl("train", objective="sft", **base, **LANGUAGES, **STEPS, data=files["sft"], out=first)
    base["adapter"] = first / "adapter"
    cpl("sample", **base, **SHORT, **LOOSE, metric="chrf", data=files["preference"], out=tmp_path / "sample")
    cpl("train", objective="cpl", **base, **STEPS, data=tmp_path / "sample/pairs.jsonl", out=second)
    cpl("eval", **base | {"adapter": second / "adapter"}, **SHORT, data=files["test"], out=tmp_path / "eval")

    loads, load = [], Checkpoint.new_network
    monkeypatch.setattr(Checkpoint, "new_network", lambda *arguments: loads.append(1) or load(*arguments))
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    cplcore.train(model, ROWS["sft"], objective="sft", **STEPS)
    pairs = cplcore.select(cplcore.sample(model, ROWS["preference"], metric="chrf", **SHORT), **LOOSE)
    steps = cplcore.train(model, pairs, objective="cpl", **STEPS)
    texts = {name: cplcore.translate(model, ROWS["test"], condition=name, **SHORT) for name in ("sent", "ctx")}
    scores = cplcore.score(texts, ROWS["test"], tgt_lang="fr").scores["systems"]
    report = cplcore.evaluate(model, ROWS["test"], **SHORT)
    assert loads == [1] and not any(empty.iterdir())

    model.save(tmp_path / "saved")
    for path in (second / "adapter").iterdir():
        assert (tmp_path / "saved" / path.name).read_bytes() == path.read_bytes()
    assert [step["loss"] for step in steps] == [line["loss"] for line in read_metrics(second)]
    assert texts["ctx"] == (tmp_path / "eval/ctx.txt").read_text().splitlines() != texts["sent"]
    assert report.scores == json.loads((tmp_path / "eval/scores.json").read_text()) and "chrf ctx" in str(report)
    assert scores["ctx"]["chrf"]["score"] == report.scores["systems"]["ctx"]["chrf"]["score"]


def test_work_on_files_resumes_and_the_commands_take_it_up(cpl, tiny, model, tmp_path):
    corpus, out = write_jsonl(tmp_path / "corpus.jsonl", ROWS["sft"]), tmp_path / "sft"
    command = {"objective": "sft", "model": tiny(terse=True), "data": corpus, "device": "cpu", **LANGUAGES, **STEPS}
    cpl("train", **command, out=tmp_path / "whole")
    with interrupted("train"), pytest.raises(KeyboardInterrupt):
        cplcore.train(model, corpus, objective="sft", out=out, **STEPS)
    assert model.adapter is None and "resuming after step 1" in cpl("train", **command, out=out).err
    assert_identical(out, tmp_path / "whole")
    assert cplcore.train(model, corpus, objective="sft", out=out, **STEPS) == []  # finished, so it is taken as it is

    candidates = cplcore.sample(model, str(corpus), metric="chrf", out=tmp_path / "sample", **SHORT)
    pairs = cplcore.select(candidates, out=tmp_path / "sample", **LOOSE)
    assert len(candidates) == 8 and len(pairs) == len(read_jsonl(tmp_path / "sample/pairs.jsonl")) > 0
    assert json.loads((tmp_path / "sample/run.json").read_text())["sampled_with"]["adapter"] == str(out / "adapter")
    cplcore.train(model, pairs, objective="cpl", out=tmp_path / "cpl", **STEPS)
    again = {"adapter": out / "adapter", "objective": "cpl", "data": tmp_path / "sample/pairs.jsonl"}
    assert "already finished" in cpl("train", **command | again, out=tmp_path / "cpl").err

    texts = cplcore.translate(model, corpus, out=tmp_path / "out.txt", **SHORT)
    by_file = cplcore.score(tmp_path / "out.txt", corpus, metrics="chrf", out=tmp_path / "scores")
    assert by_file.scores == cplcore.score(texts, corpus, metrics=["chrf"]).scores
    assert (tmp_path / "scores/report.html").is_file() and not list(tmp_path.rglob("*journal"))


def test_a_result_on_disk_never_changes_in_silence(model, tmp_path):
    cplcore.train(model, ROWS["sft"], objective="sft", out=tmp_path / "sft", **STEPS)
    with pytest.raises(UserError, match="already has the result"):
        cplcore.train(model, ROWS["sft"], objective="sft", out=tmp_path / "sft", **STEPS)
    candidates = cplcore.sample(model, ROWS["preference"], metric="chrf", out=tmp_path / "out", **SHORT)
    first = cplcore.select(candidates, out=tmp_path / "out", **LOOSE)
    assert candidates[1].src == ROWS["preference"][1]["src"]
    cplcore.select(candidates, out=tmp_path / "out", **LOOSE, cross_losers="below")
    for use in (len, lambda pairs: cplcore.train(model, pairs, objective="cpl")):
        with pytest.raises(UserError, match="has changed since"):
            use(first)


def test_a_part_of_a_corpus_keeps_its_languages_and_gets_only_its_own_lines(model, tmp_path):
    (source := tmp_path / "book.en").write_text("One cat.\nTwo dogs.\n\nThree birds.\n")
    corpus = cplcore.read_corpus(source, ref=source, tgt_lang="fr")
    texts = cplcore.translate(model, corpus[:2], out=tmp_path / "part.fr", **SHORT)
    assert (tmp_path / "part.fr").read_text() == "".join(text + "\n" for text in texts)
    assert "tok:13a" in cplcore.score(iter(texts), corpus[:2]).scores["systems"]["output"]["bleu"]["signature"]


def test_a_signal_in_the_last_step_stops_a_script_but_fails_no_command(cpl, tiny, model, tmp_path, monkeypatch):
    launch, pairs = Trainer.launch, write_jsonl(tmp_path / "pairs.jsonl", example_pairs(1))
    monkeypatch.setattr(Trainer, "launch", lambda *a, **k: signal.raise_signal(signal.SIGTERM) or launch(*a, **k))
    with pytest.raises(KeyboardInterrupt):
        cplcore.train(model, pairs, objective="cpl", max_steps=1, out=tmp_path / "script")
    cpl(
        "train",
        objective="cpl",
        model=tiny(terse=True),
        data=pairs,
        max_steps=1,
        device="cpu",
        out=tmp_path / "command",
    )
    assert_identical(tmp_path / "script", tmp_path / "command")


def test_adapters_come_and_go_and_leave_the_base_weights_their_bits(tiny, model, tmp_path):
    adapters = [write_peft_adapter(tiny(terse=True), tmp_path / str(size), size=size) for size in (0.05, 0.2)]
    base = {name: weight.clone() for name, weight in model.training_network().named_parameters()}
    outputs = []
    for adapter in (adapters[0], adapters[1], None, adapters[0]):
        model.use_adapter(adapter)
        outputs.append(cplcore.translate(model, ROWS["test"], **SHORT))
        fresh = Model(tiny(terse=True), adapter, device="cpu", **LANGUAGES)
        assert outputs[-1] == cplcore.translate(fresh, ROWS["test"], **SHORT)
    assert len(set(map(tuple, outputs))) == 3
    model.use_adapter(None)
    torch.testing.assert_close(dict(model.training_network().named_parameters()), base, atol=0, rtol=0)


@pytest.mark.parametrize(("dtype", "backend"), [("bfloat16", "torch"), ("float32", "triton")])
def test_decoding_leaves_nothing_behind_that_training_meets(tiny, tmp_path, dtype, backend):
    adapter, results = write_peft_adapter(tiny(), tmp_path), []
    for decodes_first in (True, False):
        model = Model(tiny(), adapter, dtype=dtype, backend=backend, **LANGUAGES)
        with torch.inference_mode() if decodes_first else nullcontext():  # as a careful caller might
            if decodes_first:
                cplcore.translate(model, ["Hello."], max_new_tokens=2)
            cplcore.train(model, [{"prompt": "a", "chosen": "b", "rejected": "c"}], objective="cpo", epochs=1)
        results.append(model.adapter.tensors)
    torch.testing.assert_close(*results, atol=0, rtol=0)
    start = load_file(tmp_path / "adapter_model.safetensors")
    assert not any(torch.equal(tensor, start[name]) for name, tensor in results[0].items())


def test_a_model_goes_on_from_its_full_fine_tune(tiny, tmp_path):
    with cplcore.join_ranks("cpu", sharded=True) as ranks:
        model = Model(tiny(), ranks=ranks, **LANGUAGES)
        before = cplcore.translate(model, ROWS["test"], **SHORT)
        cplcore.train(model, ROWS["sft"], objective="sft", lora_rank=0, out=tmp_path, **STEPS)
        after = cplcore.translate(model, ROWS["test"], **SHORT)
    assert before != after == cplcore.translate(Model(tmp_path / "model", device="cpu"), ROWS["test"], **SHORT)


def simpo(pairs):
    gap = pairs.chosen / pairs.chosen_length - pairs.rejected / pairs.rejected_length
    return -F.logsigmoid(pairs.beta * gap - 0.5) + 0.25 * pairs.nll


def test_a_users_loss_has_float64s_value_and_gradient(tiny, tmp_path):
    adapter, pairs = write_peft_adapter(tiny(), tmp_path / "adapter"), example_pairs(3)
    settings = {"objective": "cpl", "max_steps": 1, "step_loss": "pairs", "beta": 2.0, "micro_batch_tokens": 1}
    (step,) = cplcore.train(Model(tiny(), adapter, device="cpu"), pairs, loss=simpo, **settings)

    oracle, losses = Oracle(tiny(), adapter, torch.float64), []
    for pair in pairs:
        chosen, rejected = (
            oracle.logprobs(pair[f"{side}_prompt"], pair[side]).mean() for side in ("chosen", "rejected")
        )
        losses.append(-F.logsigmoid(2 * (chosen - rejected) - 0.5) - 0.25 * chosen)
    (loss := torch.stack(losses).mean()).backward()
    gradient = torch.cat([weight.grad.flatten() for weight in oracle.model.parameters() if weight.requires_grad])
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), gradient.norm().item()), rel=2e-5)


def test_a_run_does_not_resume_under_another_loss(tiny, tmp_path):
    def run(weight):
        options = {"objective": "cpl", "out": tmp_path, "loss": lambda pairs: weight * simpo(pairs), **STEPS}
        return cplcore.train(Model(tiny(), device="cpu"), example_pairs(3), **options)

    assert len(run(1)) == 2 and run(1) == []
    with pytest.raises(UserError, match="holds a run with --loss <lambda>"):
        run(2)


def shortness(sources, outputs, references):
    return [1 / (1 + len(output)) for output in outputs]


def test_a_users_metric_ranks_and_reports(model):
    candidates = cplcore.sample(model, ROWS["preference"], metric=shortness, samples=4, **SHORT)
    assert all(c.score == 1 / (1 + len(c.text)) for sentence in candidates for c in sentence.candidates)
    pairs = cplcore.select(candidates, **LOOSE)
    assert pairs and all(len(pair.chosen) < len(pair.rejected) for pair in pairs)
    longer = cplcore.select(candidates, metric=lambda _, outputs, __: [len(text) / 99 for text in outputs], **LOOSE)
    assert longer and all(len(pair.chosen) > len(pair.rejected) for pair in longer)
    assert cplcore.select(candidates, **LOOSE) == pairs  # the candidates are as they were

    report = cplcore.score(["a", "abc"], [{"src": "x", "ref": "a"}] * 2, metrics=[shortness, "chrf"])
    assert report.scores["systems"]["output"]["shortness"]["score"] == pytest.approx(37.5)


def test_every_kind_of_data_may_be_in_memory(tiny, tmp_path):
    chats = [
        {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "!"}]} for n in range(3)
    ]
    trl = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(3)]
    (lines := tmp_path / "lines.txt").write_text("one two\nthree\n")
    cases = [("lm", ["one two", "three"], lines), ("sft", chats, None), ("cpo", trl, None)]
    for objective, items, path in cases:
        for name, data in {"memory": iter(items), "file": path or write_jsonl(tmp_path / "rows.jsonl", items)}.items():
            cplcore.train(Model(tiny(), device="cpu"), data, objective=objective, out=tmp_path / objective / name)
        torch.testing.assert_close(
            *(weights(tmp_path / objective / name) for name in ("memory", "file")), atol=0, rtol=0
        )
    first, second = cplcore.read_corpus(["A lamp.", "It is on."])
    assert [segment.src for segment in second.preceding()] == [first.src]


def test_training_with_checkpoints_works_in_a_thread(model, tmp_path):
    thread = threading.Thread(target=lambda: cplcore.train(model, ROWS["sft"], objective="sft", out=tmp_path, **STEPS))
    thread.start()
    thread.join()
    assert len(read_metrics(tmp_path)) == 2


def chrf(sources, outputs, references):
    return [0] * len(outputs)


PAIRS, MINE = example_pairs(1), "metrics.jsonl"
MISTAKES = {
    "did you mean 'lora_rank'": lambda m, _: cplcore.train(m, PAIRS, objective="cpl", lora_rnak=2),
    "--objective is required": lambda m, _: cplcore.train(m, PAIRS),
    "give `out`": lambda m, _: cplcore.train(m, PAIRS, objective="cpl", lora_rank=0),
    "sharded=True": lambda m, out: cplcore.train(m, PAIRS, objective="cpl", lora_rank=0, out=out / "new"),
    "one value for each pair": lambda m, _: cplcore.train(m, PAIRS, objective="cpl", loss=lambda p: p.chosen.mean()),
    "goes with the objectives": lambda m, _: cplcore.train(m, ROWS["sft"], objective="sft", loss=simpo),
    "item 2: the key 'rejected' is missing": lambda m, _: cplcore.train(
        m, [PAIRS[0], {"chosen": "a"}], objective="cpl"
    ),
    "not written by CPL": lambda m, out: cplcore.train(m, PAIRS, objective="cpl", out=out),
    "item 1: no column or key is named": lambda *_: cplcore.read_corpus([{"text": "a"}]),
    "the corpus is empty": lambda m, _: cplcore.translate(m, []),
    "the corpus was read from": lambda m, out: cplcore.translate(
        m, cplcore.read_corpus(out / MINE)[:2], out=out / MINE
    ),
    "is a folder": lambda m, out: cplcore.translate(m, ["a"], out=out),
    "not a dict or table of columns": lambda m, _: cplcore.translate(m, {"src": ["a"], "ref": ["b"]}),
    "a list of file names": lambda m, out: cplcore.train(m, [str(out / MINE)], objective="lm"),
    "was read with tgt_lang de": lambda m, _: cplcore.translate(m, cplcore.read_corpus(["a"], tgt_lang="de")),
    "must be a string": lambda *_: cplcore.score([1], ROWS["test"][:1], metrics="chrf"),
    "the name of one of our metrics": lambda *_: cplcore.score(["a"], ROWS["test"][:1], metrics=chrf),
    "has 1 translations, but": lambda *_: cplcore.score(["a"], ROWS["test"], metrics="chrf"),
    "no adapter to save": lambda m, out: m.save(out / "new"),
    "neither empty nor an adapter": lambda m, out: cplcore.train(m, PAIRS, objective="cpl") and m.save(out),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_loses_nothing(model, tmp_path, message):
    mine = write_jsonl(tmp_path / MINE, ROWS["test"])
    with pytest.raises(UserError, match=message):
        MISTAKES[message](model, tmp_path)
    assert list(tmp_path.iterdir()) == [mine] and read_jsonl(mine) == ROWS["test"]


NEW_FILES = {
    "corpus/arrows.py": """
from cplcore.corpus.corpus import Segment
def read_arrows(path, files):
    return (Segment(None, *line.split(" => ")) for line in path.read_text().splitlines())
""",
    "metrics/exact.py": """
from cplcore.metrics.base import RatioMetric
class Exact(RatioMetric):
    def __init__(self, name, settings, ranks):
        self.name = self.signature = name
    def statistics(self, sentences, outputs):
        return self._table([(sentence.ref == output, 1) for sentence, output in zip(sentences, outputs)])
""",
    "model/families/cousin.py": "def cousin_fields(raw): return {'qkv_bias': True}",
}
# For each table: its file, the code to put above it, and its new line.
NEW_ENTRIES = {
    "FORMATS": (
        "corpus/formats.py",
        "from cplcore.corpus.arrows import read_arrows",
        '"arrows": Format(read_arrows, "arrows")',
    ),
    "METRICS": (
        "metrics/__init__.py",
        "def _exact():\n    from cplcore.metrics.exact import Exact\n    return Exact",
        '"exact": MetricSpec(_exact)',
    ),
    "LOSSES": (
        "method.py",
        "def hinge(pairs): return (50 - pairs.chosen + pairs.rejected).relu()",
        '"hinge": Loss(hinge)',
    ),
    "FAMILIES": (
        "model/families/__init__.py",
        "from cplcore.model.families import cousin",
        '"cousin": cousin.cousin_fields',
    ),
}


@pytest.mark.slow
def test_a_format_a_metric_a_loss_and_a_family_each_take_one_line_in_a_table(tiny, tmp_path):
    package = shutil.copytree(ROOT / "cplcore", tmp_path / "cplcore")
    for name, code in NEW_FILES.items():
        (package / name).write_text(code)
    for table, (name, code, line) in NEW_ENTRIES.items():
        text = (package / name).read_text()
        (package / name).write_text(text.replace(f"\n{table} = {{\n", f"\n{code}\n{table} = {{\n{line},\n"))

    config = shutil.copytree(tiny("qwen2"), tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace("qwen2", "cousin").replace("Qwen2", "Cousin"))
    (tmp_path / "test.arrows").write_text("one => un\ntwo => deux\n")
    (tmp_path / "hyp.txt").write_text("un\ntrois\n")
    write_jsonl(tmp_path / "pairs.jsonl", PAIRS[:1])
    for command in (
        "eval --hyp hyp.txt --data test.arrows --metrics exact --out scores",
        "train --objective cpl --loss hinge --model model --data pairs.jsonl --device cpu --out run",
    ):
        subprocess.run([sys.executable, "-m", "cplcore", *command.split()], cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "scores/scores.json").read_text())["systems"]["hyp.txt"]["exact"]["score"] == 50
    oracle, pair = Oracle(tiny("qwen2")), PAIRS[0]
    chosen, rejected = (
        oracle.logprobs(pair[f"{side}_prompt"], pair[side]).sum().item() for side in ("chosen", "rejected")
    )
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(50 - chosen + rejected, rel=1e-4)


ON_TWO_RANKS = """
import os, sys, cplcore, pytest
rows, out = [{"doc": str(n // 300), "src": "a", "ref": "b"} for n in range(600)], sys.argv[1]
def fails_on_rank_1(sources, outputs, references):
    return [1 / (1 - int(os.environ["RANK"]))] * len(outputs)

with cplcore.join_ranks("cpu") as ranks:
    if not ranks.is_main:
        with pytest.raises(cplcore.UserError, match="needs `ranks`"):
            cplcore.score(["b"] * 600, rows, metrics="chrf", out=out)
    cplcore.score(["b"] * 600, rows, metrics="chrf", out=out, ranks=ranks)
with cplcore.join_ranks("cpu") as ranks:
    try:
        cplcore.score(["b"] * 600, rows, metrics=fails_on_rank_1, ranks=ranks)
    except cplcore.UserError:
        cplcore.score(["b"] * 600, rows, metrics="chrf", ranks=ranks)
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.mark.slow
def test_ranks_join_twice_and_never_go_on_out_of_step(tmp_path):
    (script := tmp_path / "script.py").write_text(ON_TWO_RANKS)
    done = subprocess.run(
        [sys.executable, *TORCHRUN, script, tmp_path / "out"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode and "the ranks have parted" in done.stderr and (tmp_path / "out/scores.json").is_file()


@pytest.mark.slow
def test_the_example_alone_and_under_torchrun(tiny, tmp_path):
    for split, rows in ROWS.items():
        write_jsonl(tmp_path / f"{split}.jsonl", rows)
    tables, adapters = [], []
    for name, launcher in {"one": [], "two": TORCHRUN}.items():
        command = [
            sys.executable,
            *launcher,
            ROOT / "examples/whole_method.py",
            tiny(terse=True),
            tmp_path,
            tmp_path / name,
        ]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        tables.append(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=environment).stdout)
        adapters.append(load_file(tmp_path / name / "adapter_model.safetensors"))
    assert tables[0] == tables[1] and "CPL" in tables[0]
    assert all(tensor.abs().max() > 5e-5 for tensor in adapters[0].values())
    for name, tensor in adapters[0].items():  # Adam's first steps magnify the rounding of a gradient that is near 0
        assert (adapters[1][name] - tensor).norm() < 0.02 * tensor.norm(), name
