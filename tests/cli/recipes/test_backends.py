"""The whole method on Triton's kernels gives what it gives on PyTorch's."""

import json

import pytest

from tests.commands import finish, read_jsonl, shared, start, write_jsonl
from tests.oracle import example_pairs
from tests.tiny_models import DEMO, SMOLLM
from tests.training.runs import assert_equal_to_rounding, assert_identical, signal_during
from tests.training.test_objective import INTERPRETED

ON_A_CPU = [pytest.mark.slow, INTERPRETED]


def news():
    names = "DOCUMENT_IDS.tsv", "newstest2019-src.eng.txt", "newstest2019-ref.fra.txt"
    columns = (shared(f"ntrex/{name}").read_text().splitlines()[:9] for name in names)
    return [{"doc": doc, "src": src, "ref": ref} for doc, src, ref in zip(*columns, strict=True)]


def real_model():
    from huggingface_hub import try_to_load_from_cache

    if not try_to_load_from_cache(SMOLLM, "model.safetensors"):
        pytest.skip(f"needs `hf download {SMOLLM}`")
    return SMOLLM


@pytest.mark.parametrize(
    ("device", "corpus", "model"),
    [
        pytest.param("cpu", "NTREX", "tiny", marks=ON_A_CPU),
        pytest.param("cuda", "demo", "tiny", marks=pytest.mark.gpu),
        pytest.param("cuda", "NTREX", "SmolLM2", marks=pytest.mark.gpu),
    ],
)
def test_sft_sampling_cpl_evaluation_and_translation(cpl, tiny, tmp_path, device, corpus, model):
    rows = news() if corpus == "NTREX" else read_jsonl(DEMO["sft"])
    sft, preference, test = (write_jsonl(tmp_path / f"{n}.jsonl", rows[n : n + 3]) for n in (0, 3, 6))
    common = {"model": tiny() if model == "tiny" else real_model(), "device": device, "dtype": "float32"}
    languages = {"src_lang": "en", "tgt_lang": "fr", "context_tokens": 24}
    loose = {"metric": "chrf", "min_words": 0, "min_score": -1, "min_margin": 0, "max_margin": 1, "max_new_tokens": 6}
    steps = {"batch_size": 4, "max_steps": 2, "lr": 3e-3 if model == "tiny" else 1e-5}
    for backend in ("torch", "triton"):
        out, own = tmp_path / backend, common | {"backend": backend}
        cpl("train", objective="sft", data=sft, **own, **languages, **steps, out=out / "sft")
        own["adapter"] = out / "sft/adapter"
        cpl("sample", data=preference, **own, **loose, out=out / "sample")
        cpl("train", objective="cpl", data=out / "sample/pairs.jsonl", **own, **steps, out=out / "cpl")
        own |= {"adapter": out / "cpl/adapter", "data": test, "max_new_tokens": 6}
        cpl("eval", **own, rerank="prob", out=out / "eval")
        cpl("translate", **own, out=out / "translated.txt")
        for stage in ("sft", "sample", "cpl", "eval"):
            assert set(json.loads((out / stage / "run.json").read_text())["kernels"].values()) == {backend}
    for stage in ("sft", "cpl"):
        assert_equal_to_rounding(tmp_path / "triton" / stage, tmp_path / "torch" / stage)
    for name in ("sample/pairs.jsonl", "eval/sent.txt", "eval/ctx.txt", "eval/prob.txt", "translated.txt"):
        assert (tmp_path / "triton" / name).read_text() == (tmp_path / "torch" / name).read_text() != "", name


@pytest.mark.slow
@INTERPRETED
def test_resuming_is_exact_and_the_world_size_does_not_matter(cpl, tiny, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", example_pairs(3))
    job = {"objective": "cpl", "model": tiny(), "data": data, "batch_size": 6, "max_steps": 3, "lr": 0.003}
    job |= {"backend": "triton", "device": "cpu"}
    finish(start("train", **job, out=tmp_path / "whole"))
    finish(start("train", prelude=signal_during(1, "SIGTERM"), **job, out=tmp_path / "resumed"), 143)
    assert "resuming after step 2" in finish(start("train", **job, out=tmp_path / "resumed"))
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    finish(start("train", ranks=2, **job, out=tmp_path / "two"))
    assert_equal_to_rounding(tmp_path / "two", tmp_path / "whole")


@pytest.mark.slow
def test_a_recipe_starts_the_interpreter_for_the_stage_that_wants_it(tiny, tmp_path):
    changes = [f"model={tiny()}", "device=cpu", "max_steps=1", "max_new_tokens=2", "sft.batch_size=2"]
    finish(start("run demo", set=[*changes, "eval-sft.backend=triton"], only="eval-sft", out=tmp_path))
    assert json.loads((tmp_path / "eval-sft/run.json").read_text())["kernels"]["attention"] == "triton"
