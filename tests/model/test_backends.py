"""Choosing the kernels before the weights are read, and what a user sees when one fails."""

import json
import re

import pytest
import torch

from benchmarks.support import models
from cpl_kernels._common import backends
from cpl_kernels._common.backends import Kernels
from cplcore import Translator
from cplcore.model.backends import Workload, choose_kernels, planned_kernels
from cplcore.runtime.ranks import Ranks
from tests.kernels.helpers import forget_checks
from tests.support.commands import finish, read_jsonl, start, write_jsonl
from tests.support.oracle import example_pairs
from tests.support.tiny_models import DEMO
from tests.support.training import assert_equal_to_rounding
from tests.support.triton_on_a_cpu import INTERPRETED

BREAK_ATTENTION = """
from cpl_kernels.attention import triton_kernels
sound = triton_kernels.backward
triton_kernels.backward = lambda *arguments: (sound(*arguments), arguments[-1].mul_(1.01))
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "dtype"), [("tiny", torch.float32), ("Qwen3-8B", torch.bfloat16)])
def test_every_kernel_is_built_timed_and_passes_its_check(shape, dtype):
    workload = Workload(models.shape_config(models.SHAPES[shape]), dtype)
    assert choose_kernels("auto", workload, Ranks("cuda")) == (Kernels.all_on("triton"), {})


@pytest.fixture
def job(tiny, tmp_path):
    texts = {
        "chosen_prompt": "Hi",
        "rejected_prompt": "Hi",
        "chosen": "la",
        "rejected": "le",
    }  # the interpreter is slow
    data = write_jsonl(tmp_path / "pairs.jsonl", [example_pairs(1)[0] | {"kind": "sent"} | texts])
    return {"objective": "cpl", "model": tiny(), "data": data, "max_steps": 2, "device": "cpu", "out": tmp_path / "out"}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Make `auto` try Triton."""
    from cpl_kernels.attention import triton_kernels

    monkeypatch.setattr(backends, "default_backend", lambda device: "triton")
    monkeypatch.setattr(triton_kernels, "backward", triton_kernels.backward)  # restored afterwards
    forget_checks()
    yield
    forget_checks()


def record(folder):
    return json.loads((folder / "run.json").read_text())


@INTERPRETED
@pytest.mark.parametrize("settings", [{}, {"lora_rank": 0}, {"activation_checkpointing": True}], ids=str)
def test_no_kernel_is_left_to_check_once_training_starts(cpl, job, as_on_a_gpu, monkeypatch, settings):
    checked = []

    def choose(*arguments, **keywords):
        choice = choose_kernels(*arguments, **keywords)
        checked.append(backends._checked_triton.cache_info().misses)
        return choice

    monkeypatch.setattr("cplcore.model.model.choose_kernels", choose)
    cpl("train", **job | settings | {"max_steps": 1})
    assert checked == [backends._checked_triton.cache_info().misses]
    assert record(job["out"])["kernels"] == Kernels.all_on("triton")._asdict() and not record(job["out"])["fallbacks"]


@INTERPRETED
def test_under_auto_a_wrong_kernel_is_replaced_with_a_warning_and_a_record(cpl, job, tmp_path, as_on_a_gpu):
    exec(BREAK_ATTENTION, {})
    assert "using PyTorch's slower form of attention. RuntimeError: cpl_kernels failed" in cpl("train", **job).err
    assert record(job["out"])["kernels"] == Kernels.all_on("triton")._replace(attention="torch")._asdict()
    assert "failed its self-check" in record(job["out"])["fallbacks"]["attention"]
    cpl("train", **job | {"out": tmp_path / "plain"}, backend="torch")
    assert_equal_to_rounding(job["out"], tmp_path / "plain")


@INTERPRETED
def test_under_backend_triton_a_wrong_kernel_is_an_error_before_any_weight_is_read(cpl, job, as_on_a_gpu, monkeypatch):
    exec(BREAK_ATTENTION, {})
    monkeypatch.setattr("cplcore.model.checkpoint.Checkpoint.load_into", pytest.fail)
    corpus = {"model": job["model"], "data": DEMO["test"], "src_lang": "en", "tgt_lang": "fr"}
    commands = {"train": job, "sample": corpus | {"metric": "chrf"}, "eval": corpus, "translate": corpus}
    for command, options in commands.items():
        error = cpl.fails(command, **options | {"out": job["out"].with_name(command)}, backend="triton")
        assert "--backend triton cannot run attention" in error, command


@INTERPRETED
@pytest.mark.parametrize(
    ("missing", "advice"), [("compiler", "needs a C compiler.*set CC"), ("headers", "needs Python.h.*python3-dev")]
)
def test_missing_build_tools_are_named_once(cpl, job, as_on_a_gpu, monkeypatch, tmp_path, missing, advice):
    monkeypatch.setattr("triton.runtime.KernelInterface.__getitem__", lambda *_: open(tmp_path / "cc"))  # noqa: SIM115
    monkeypatch.setenv("CC", "no-such-compiler" if missing == "compiler" else "true")
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    assert re.search(advice, cpl.fails("train", **job, backend="triton"))
    assert len(re.findall(advice, cpl("train", **job).err)) == 1
    assert record(job["out"])["fallbacks"].keys() == set(Kernels._fields) - {"lora"}  # which is not built
    assert len(read_jsonl(job["out"] / "metrics.jsonl")) == 2


@INTERPRETED
@pytest.mark.slow
def test_all_ranks_fall_back_when_one_must(job):
    prelude = f"""
import os
os.environ["TRITON_INTERPRET"] = "1"
from cpl_kernels._common import backends
backends.default_backend = lambda device: "triton"
if os.environ["RANK"] == "1":
    exec({BREAK_ATTENTION!r}, {{}})
"""
    assert finish(start("train", ranks=2, prelude=prelude, **job)).count("slower form of attention") == 1
    assert record(job["out"])["kernels"]["attention"] == "torch"  # though it passed on rank 0


@INTERPRETED
def test_a_kernel_that_crashes_the_device_is_an_error_even_under_auto(cpl, job, as_on_a_gpu, monkeypatch):
    def crash(*_, **__):
        monkeypatch.setattr(torch, "ones", crash)
        raise RuntimeError("CUDA error: an illegal memory access" + " and advice on debugging" * 50)

    monkeypatch.setattr("cpl_kernels.attention.triton_kernels.forward", crash)
    assert re.search("attention kernel crashed.*--backend torch.*illegal memory", cpl.fails("train", **job))


@INTERPRETED
def test_a_translator_may_be_built_in_inference_mode(tiny, as_on_a_gpu):
    with torch.inference_mode():
        options = {"src_lang": "en", "tgt_lang": "fr", "max_new_tokens": 3}
        texts = [Translator(tiny(), backend=name, **options).translate(["Hi."]) for name in ("triton", "torch")]
    assert texts[0] == texts[1]


def test_a_cpu_and_a_compiled_layer_use_pytorch():
    assert planned_kernels("auto", torch.device("cpu"), False) == Kernels.all_on("torch")
    compiled = planned_kernels("auto", torch.device("cuda"), True)
    in_triton = [name for name, backend in compiled._asdict().items() if backend == "triton"]
    assert in_triton == ["attention", "head", "pairs", "decode", "sampler"]
