"""MBR decoding in `translate` and `eval`."""

import json
from statistics import fmean

import pytest
from sacrebleu import sentence_chrf

import cplcore
from cplcore.decoding.generator import Generator, Translation
from cplcore.evaluation.mbr import consensus_sample
from cplcore.runtime.text import one_line
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.threaded_ranks import on_ranks
from tests.support.tiny_models import DEMO

ROWS = read_jsonl(DEMO["test"])[2:6]
LANGUAGES = {"src_lang": "en", "tgt_lang": "fr"}
MBR = {"mbr": 5, "mbr_seed": 3, "mbr_temperature": 0.9, "max_new_tokens": 6}


def own_chrf(sources, outputs, references):
    return [sentence_chrf(output, [other]).score for output, other in zip(outputs, references, strict=True)]


@pytest.fixture(scope="module")
def model(tiny):
    return cplcore.Model(tiny(), **LANGUAGES)


@pytest.fixture(scope="module")
def expected(model):
    """From the samples that `sample` draws with the same seed."""
    kept = {"sent": [], "ctx": []}
    for line in cplcore.sample(model, ROWS, metric="chrf", samples=5, seed=3, temperature=0.9, max_new_tokens=6):
        for condition, own in kept.items():
            samples = [c for c in line.candidates if c.condition == condition and c.text]
            merits = [
                (not c.cut_off, fmean(sentence_chrf(c.text, [other.text]).score for other in samples if other is not c))
                for c in samples
            ]
            own.append(one_line(samples[merits.index(max(merits))].text))
    return kept


def test_commands_and_functions_keep_the_consensus_sample(cpl, tiny, model, expected, tmp_path):
    options = {"model": tiny(), "data": write_jsonl(tmp_path / "test.jsonl", ROWS), **LANGUAGES, **MBR}
    cpl("translate", **options, out=tmp_path / "out.txt")
    assert (tmp_path / "out.txt").read_text().split("\n")[:-1] == expected["ctx"]
    cpl("eval", **options, resamples=100, out=tmp_path / "cli")
    cplcore.evaluate(model, ROWS, **MBR, mbr_metric=own_chrf, resamples=100, out=tmp_path / "python")
    for folder in (tmp_path / "cli", tmp_path / "python"):
        assert {name: (folder / f"{name}.txt").read_text().split("\n")[:-1] for name in expected} == expected
        assert json.loads((folder / "run.json").read_text())["settings"]["mbr"] == 5
    assert cplcore.translate(model, ROWS, **MBR | {"mbr_seed": 4}) != expected["ctx"]


def test_two_ranks_equal_one(tiny, expected):
    def translate(ranks):
        return cplcore.translate(cplcore.Model(tiny(), ranks=ranks, **LANGUAGES), ROWS, **MBR)

    assert on_ranks(2, translate) == [expected["ctx"]] * 2


def test_a_run_that_stopped_while_scoring_draws_nothing_again(model, expected, tmp_path, monkeypatch):
    def fails_after_the_trial(sources, outputs, references):
        return [1 / (len(outputs) == 1)]

    with pytest.raises(cplcore.UserError, match="ZeroDivisionError"):
        cplcore.translate(model, ROWS, **MBR, mbr_metric=fails_after_the_trial, out=tmp_path / "out.txt")
    monkeypatch.setattr(Generator, "engine", lambda _: pytest.fail("decoded again"))
    assert cplcore.translate(model, ROWS, **MBR, out=tmp_path / "out.txt") == expected["ctx"]


def test_target_context_is_the_kept_sample(tiny, monkeypatch):
    model, prompts, run = cplcore.Model(tiny(), target_before=1, **LANGUAGES), [], Generator._run
    monkeypatch.setattr(Generator, "_run", lambda *given: prompts.append(given[1][0].prompt) or run(*given))
    first, _ = cplcore.translate(model, ROWS[:2], **MBR)
    assert first and f"[French]:{first}\n" in prompts[1]


@pytest.mark.parametrize(
    ("texts", "kept"),
    [
        (["", "Oslo", "cut", "worse", "whole"], "worse"),
        (["", "Oslo", "cut"], "cut"),
        (["", "Oslo"], "Oslo"),
        (["Oslo", "Oslo", "whole"], "Oslo"),
    ],
)
def test_what_is_no_translation_loses_whatever_its_score(texts, kept):
    samples = [Translation(text, text == "cut") for text in texts]
    assert consensus_sample("Oslo", samples, [-place for place in range(len(texts))]).text == kept


def test_contradictions_and_faulty_metrics_are_refused_before_decoding(cpl, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Generator, "engine", lambda _: pytest.fail("decoding started"))
    (own := tmp_path / "own.py").write_text("def qe(*_): pass\nqe.needs_reference = False\ndef bad(*_): 1 / 0")
    files = {"data": write_jsonl(tmp_path / "test.jsonl", ROWS), "out": tmp_path / "out"}
    for message, options in {
        "--mbr-metric goes with --mbr": {"mbr_metric": "bleu"},
        "--mbr: ": {"mbr": 1},
        "reads no reference": {"mbr": 2, "mbr_metric": f"{own}:qe"},
        "own.py:3: ZeroDivisionError": {"mbr": 2, "mbr_metric": f"{own}:bad"},
    }.items():
        assert message in cpl.fails("translate", model=tiny(), **files, **LANGUAGES, **options)
    assert "--mbr decodes" in cpl.fails("eval", **files, hyp=own, mbr=2)
