"""The whole method on Triton's kernels gives what it gives on PyTorch's."""

import json

import pytest
from sacrebleu import corpus_chrf

import cplcore
from tests.support.commands import finish, read_jsonl, shared, start, write_jsonl
from tests.support.oracle import example_pairs
from tests.support.tiny_models import DEMO, SMOLLM
from tests.support.training import assert_equal_to_rounding, assert_identical, read_metrics, signal_during
from tests.support.triton_on_a_cpu import INTERPRETED, ON_A_CPU, SIMULATED, SIMULATED_SM


def news(count=9):
    names = "DOCUMENT_IDS.tsv", "newstest2019-src.eng.txt", "newstest2019-ref.fra.txt"
    columns = (shared(f"ntrex/{name}").read_text().splitlines()[:count] for name in names)
    return [{"doc": doc, "src": src, "ref": ref} for doc, src, ref in zip(*columns, strict=True)]


def real_model():
    from huggingface_hub import try_to_load_from_cache

    if not try_to_load_from_cache(SMOLLM, "model.safetensors"):
        pytest.skip(f"needs `hf download {SMOLLM}`")
    return SMOLLM


@pytest.mark.parametrize(
    ("device", "corpus", "model"),
    [
        pytest.param("cpu", "NTREX", "tiny", marks=[pytest.mark.slow, *ON_A_CPU]),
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
        out, options = tmp_path / backend, common | {"backend": backend}
        cpl("train", objective="sft", data=sft, **options, **languages, **steps, out=out / "sft")
        options["adapter"] = out / "sft/adapter"
        cpl("sample", data=preference, **options, **loose, out=out / "sample")
        cpl("train", objective="cpl", data=out / "sample/pairs.jsonl", **options, **steps, out=out / "cpl")
        options |= {"adapter": out / "cpl/adapter", "data": test, "max_new_tokens": 6}
        cpl("eval", **options, rerank="prob", out=out / "eval")
        cpl("translate", **options, out=out / "translated.txt")
        for stage in ("sft", "sample", "cpl", "eval"):
            assert set(json.loads((out / stage / "run.json").read_text())["kernels"].values()) == {backend}
    for stage in ("sft", "cpl"):
        assert_equal_to_rounding(tmp_path / "triton" / stage, tmp_path / "torch" / stage)
    for name in ("sample/pairs.jsonl", "eval/sent.txt", "eval/ctx.txt", "eval/prob.txt", "translated.txt"):
        assert (tmp_path / "triton" / name).read_text() == (tmp_path / "torch" / name).read_text() != "", name


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=SIMULATED), pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_bfloat16_an_epoch_and_decoding_follow_float32_and_compile_nothing(cpl, tiny, tmp_path, monkeypatch, device):
    """The steps have odd and even numbers of pairs."""
    import triton

    data, compiled = write_jsonl(tmp_path / "pairs.jsonl", example_pairs(5)[:15]), []
    job = {
        "objective": "cpl",
        "model": tiny(),
        "data": data,
        "batch_size": 5,
        "epochs": 1,
        "lr": 0.003,
        "device": device,
    }
    bfloat16 = {"dtype": "bfloat16", "backend": "triton"}
    cplcore.Model(tiny(), device=device, **bfloat16).check_kernels()
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **about: compiled.append(about["repr"]))
    for loss in ("cpo", "dpo", "simpo"):
        cpl("train", **job, **bfloat16, loss=loss, out=tmp_path / loss)
        cpl("train", **job, dtype="float32", backend="torch", loss=loss, out=tmp_path / f"{loss}-exact")
        lines, exact = read_metrics(tmp_path / loss), read_metrics(tmp_path / f"{loss}-exact")
        assert {line["pairs"] % 2 for line in lines} == {0, 1}
        for name, tolerance in (("loss", 2**-7), ("grad_norm", 2**-5)):
            assert [line[name] for line in lines] == pytest.approx([line[name] for line in exact], rel=tolerance)

    rows, texts = read_jsonl(DEMO["test"])[:3], []
    for options in (bfloat16, {"dtype": "float32", "backend": "torch"}):
        model = cplcore.Model(tiny(), tmp_path / "cpo/adapter", src_lang="en", tgt_lang="fr", device=device, **options)
        drawn = [
            cplcore.sample(model, rows, metric="chrf", greedy=True, max_new_tokens=2, **truncation)
            for truncation in ({}, {"top_p": 0.5}, {"top_k": 9, "top_p": 0.9})
        ]
        texts.append([candidate.text for lines in drawn for line in lines for candidate in line.candidates])
    assert sum(map(str.__eq__, *texts)) > 0.7 * len(texts[0])  # rounding moves some draws
    assert not compiled


# Without the mark `simulated`, so that no target of `make` spends minutes on it.
BY_HAND = pytest.mark.skipif(not SIMULATED_SM, reason="needs the PTX simulator")


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=BY_HAND), pytest.param("cuda", marks=pytest.mark.gpu)])
def test_smollm2_in_bfloat16_follows_float32_through_the_whole_method(cpl, tmp_path, device):
    """Both go on from the adapters and pairs of the Triton run, so that one moved sample does not part them."""
    rows = [row for row in news(400) if 25 < len(row["src"]) < 50]
    sft, preference, test = (write_jsonl(tmp_path / f"{n}.jsonl", rows[n : n + 3]) for n in (0, 3, 6))
    loose = {"metric": "chrf", "min_words": 0, "min_score": -1, "min_margin": 0, "max_margin": 1}
    steps, short, first = {"epochs": 2, "lr": 1e-4}, {"max_new_tokens": 32}, tmp_path / "triton"
    for backend, dtype in (("triton", "bfloat16"), ("torch", "float32")):
        out, model = tmp_path / backend, {"model": real_model(), "device": device, "backend": backend, "dtype": dtype}
        cpl(
            "train",
            objective="sft",
            data=sft,
            **model,
            src_lang="en",
            tgt_lang="fr",
            source_before=1,
            **steps,
            out=out / "sft",
        )
        model["adapter"] = first / "sft/adapter"
        cpl("sample", data=preference, **model, **loose, **short, top_p=0.9, out=out / "sample")
        cpl("train", objective="cpl", data=first / "sample/pairs.jsonl", **model, **steps, out=out / "cpl")
        cpl("eval", data=test, **model | {"adapter": first / "cpl/adapter"}, **short, out=out / "eval")
        for stage in ("sft", "sample", "cpl", "eval"):
            assert set(json.loads((out / stage / "run.json").read_text())["kernels"].values()) == {backend}
    for stage in ("sft", "cpl"):
        bfloat16, exact = (
            [line["loss"] for line in read_metrics(tmp_path / backend / stage)] for backend in ("triton", "torch")
        )
        assert bfloat16 == pytest.approx(exact, rel=0.02) and bfloat16[1] < bfloat16[0]
    bfloat16, exact = (
        "".join((tmp_path / backend / f"eval/{name}.txt").read_text() for name in ("sent", "ctx")).splitlines()
        for backend in ("triton", "torch")
    )
    assert len(bfloat16) == 6 and corpus_chrf(bfloat16, [exact]).score > 60  # a near tie can turn an output


@pytest.mark.slow
@INTERPRETED
def test_resuming_is_exact_and_the_world_size_does_not_matter(cpl, tiny, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", example_pairs(3))
    job = {"objective": "cpl", "model": tiny(), "data": data, "batch_size": 6, "max_steps": 3, "lr": 0.003}
    job |= {"backend": "triton", "device": "cpu"}
    finish(start("train", **job, out=tmp_path / "whole"))
    finish(start("train", prelude=signal_during(2, "SIGTERM"), **job, out=tmp_path / "resumed"), 143)
    assert "resuming after step 2" in finish(start("train", **job, out=tmp_path / "resumed"))
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    finish(start("train", ranks=2, **job, out=tmp_path / "two"))
    assert_equal_to_rounding(tmp_path / "two", tmp_path / "whole")


@pytest.mark.slow
def test_a_recipe_starts_the_interpreter_for_the_stage_that_wants_it(tiny, tmp_path):
    changes = [f"model={tiny()}", "device=cpu", "max_steps=1", "max_new_tokens=2", "sft.batch_size=2"]
    finish(start("run demo", set=[*changes, "eval-sft.backend=triton"], only="eval-sft", out=tmp_path))
    assert json.loads((tmp_path / "eval-sft/run.json").read_text())["kernels"]["attention"] == "triton"
