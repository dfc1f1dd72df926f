"""Reranking and MBR decoding, in `translate` and `eval`."""

import json
import weakref
from statistics import fmean

import pytest
from sacrebleu import corpus_chrf, sentence_chrf

from cplcore import Model, UserError, evaluate, sample, translate
from cplcore.corpus.corpus import Segment, place_in_documents
from cplcore.decoding.generator import Generator, Translation
from cplcore.evaluation.reranking import consensus_sample, rerank
from cplcore.evaluation.results import Evaluation
from cplcore.metrics.custom import FunctionMetric
from cplcore.model.checkpoint import Checkpoint
from cplcore.model.likelihood import answer_logprobs
from cplcore.prompts.tokens import Turn
from cplcore.runtime.journal import Journal
from cplcore.runtime.text import one_line
from tests.support.commands import write_jsonl
from tests.support.evaluation import LANGUAGES, LIMIT, demo_rows, lines_of, prompts_of, scores_in
from tests.support.oracle import Oracle
from tests.support.threaded_ranks import on_ranks
from tests.support.tiny_models import DEMO
from tests.support.translators import Seq2SeqOracle

# ---- Reranking ----


ESTIMATOR = """
def longer(sources, outputs, references):
    assert not any(references)
    return [len(output) / 100 for output in outputs]

longer.needs_reference = False
"""


@pytest.fixture
def settings(tiny, tmp_path):
    (tmp_path / "quality.py").write_text(ESTIMATOR)
    options = {"model": tiny(), "data": DEMO["test"], "max_new_tokens": LIMIT, **LANGUAGES}
    return options | {"qe_metric": f"{tmp_path}/quality.py:longer"}


def test_each_reranking_keeps_the_output_that_its_judge_prefers(cpl, settings, tmp_path):
    printed = cpl("eval", **settings, rerank="prob,qe,oracle", resamples=100, out=tmp_path).out
    rows, oracle, scores = demo_rows(), Oracle(settings["model"]), scores_in(tmp_path)
    texts, prompts = {name: lines_of(tmp_path / f"{name}.txt") for name in ("sent", "ctx")}, prompts_of(rows)
    cut_off = {name: output.cut_off for name, output in Evaluation.read(tmp_path).outputs.items()}

    def probability(condition, n):
        each = oracle.logprobs(prompts[condition][n], texts[condition][n])
        return each[: len(each) - cut_off[condition][n]].sum().item()

    judges = {
        "prob": lambda condition, n: (not cut_off[condition][n], probability(condition, n)),
        "qe": lambda condition, n: (not cut_off[condition][n], len(texts[condition][n])),
        "oracle": lambda condition, n: sentence_chrf(texts[condition][n], [rows[n]["ref"]]).score,
    }
    for name, judge in judges.items():
        expected = [texts["ctx" if judge("ctx", n) > judge("sent", n) else "sent"][n] for n in range(len(rows))]
        assert lines_of(tmp_path / f"{name}.txt") == expected
        assert expected not in texts.values()
        assert scores["counts"][name]["taken from ctx"] == sum(map(str.__ne__, expected, texts["sent"]))
        chrf = corpus_chrf(expected, [[row["ref"] for row in rows]]).score
        assert scores["systems"][name]["chrf"]["score"] == pytest.approx(chrf)
        if name != "oracle":
            cpl("translate", **settings, rerank=name, out=tmp_path / "translated.txt")
            assert lines_of(tmp_path / "translated.txt") == expected

    gains = [judges["oracle"]("ctx", n) - judges["oracle"]("sent", n) for n in range(len(rows))]
    bins = scores["bins"]["ctx"]["segments"]
    assert (bins["clearly better"], bins["clearly worse"]) == (sum(g >= 1 for g in gains), sum(g <= -1 for g in gains))
    assert "Reranking" in printed


def test_translate_reranks_without_seeing_the_references(cpl, settings, tmp_path):
    rows = demo_rows()[:6]
    sources = write_jsonl(tmp_path / "sources.jsonl", [{"doc": r["doc"], "src": r["src"]} for r in rows])
    for name, data in (("with", write_jsonl(tmp_path / "test.jsonl", rows)), ("without", sources)):
        cpl("translate", **settings | {"data": data}, target_before=2, rerank="prob", out=tmp_path / name)
    assert lines_of(tmp_path / "with") == lines_of(tmp_path / "without")


def test_an_empty_output_or_a_copy_loses_and_a_tie_goes_to_sent():
    sentences = place_in_documents([Segment("d", "source", None)] * 4)
    texts = {"sent": ["", "good", "good", ""], "ctx": ["good", "source", "fine", "source"]}
    outputs = {condition: [Translation(text, False) for text in texts[condition]] for condition in texts}
    kept = rerank(sentences, outputs, [[9, 0, 1, 0], [0, 9, 1, 9]])
    assert [output.text for output in kept] == ["good", "good", "good", "source"]


def test_an_output_that_was_cut_off_loses_to_one_that_ended_unless_that_is_empty():
    sentences = place_in_documents([Segment("d", "source", None)] * 3)
    half, whole = Translation("go", True), Translation("good", False)
    outputs = {"sent": [half, whole, half], "ctx": [whole, half, Translation("", False)]}
    assert rerank(sentences, outputs, [[9, 0, 0], [0, 9, 9]]) == [whole, whole, half]


@pytest.mark.parametrize("cut_off", [False, True])
def test_only_an_output_that_ended_is_scored_with_its_end(translator, cut_off):
    model, oracle = Model(translator("t5"), device="cpu"), Seq2SeqOracle(translator("t5"), "t5")
    turns = Turn("user", "The door."), Turn("user", "It is red.")
    completions = [("It is red.", "Elle est rouge"), (turns, "Elle est")]
    found = answer_logprobs(model, Journal(None, model.ranks), completions, "test", cut_off)
    each = oracle.logprobs("It is red.", "Elle est rouge"), oracle.logprobs("The door.</s>It is red.", "Elle est")
    assert found == pytest.approx([terms[: len(terms) - cut_off].sum().item() for terms in each], abs=1e-3)


def test_an_encoder_decoders_outputs_are_reranked(cpl, translator, tmp_path):
    options = {"model": translator("t5"), "data": DEMO["test"], "max_new_tokens": 3, "rerank": "prob", **LANGUAGES}
    cpl("eval", **options, resamples=100, out=tmp_path)
    cpl("translate", **options, out=tmp_path / "translated.txt")
    kept, sent, ctx = (lines_of(tmp_path / f"{name}.txt") for name in ("prob", "sent", "ctx"))
    assert sent != ctx and all(text in both for text, *both in zip(kept, sent, ctx, strict=True))
    assert lines_of(tmp_path / "translated.txt") == kept


@pytest.mark.parametrize("verb", ["eval", "translate"])
def test_what_reranking_refuses(cpl, settings, tmp_path, verb):
    options = settings | {"rerank": "qe", "out": tmp_path / "out"}
    assert "needs references" in cpl.fails(verb, **options | {"qe_metric": "chrf"})
    assert "--condition" in cpl.fails(verb, **options, condition="ctx")
    no_documents = write_jsonl(tmp_path / "c.jsonl", [{"src": "a", "ref": "b"}])
    assert "no documents" in cpl.fails(verb, **options | {"data": no_documents})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("verb", ["eval", "translate"])
def test_the_model_is_freed_before_a_metric_scores(cpl, settings, tmp_path, monkeypatch, verb):
    load, users_code, heads, alive = Checkpoint.new_network, FunctionMetric._users_code, [], []

    def watched_load(*arguments):
        model = load(*arguments)
        heads.append(weakref.ref(model.head))
        return model

    def watched_users_code(*arguments):
        alive.extend(head() is not None for head in heads)
        return users_code(*arguments)

    monkeypatch.setattr(Checkpoint, "new_network", watched_load)
    monkeypatch.setattr(FunctionMetric, "_users_code", watched_users_code)
    cpl(verb, **settings | {"max_new_tokens": 2}, rerank="qe", out=tmp_path / "out")
    assert len(heads) == 1 and alive and not any(alive)


@pytest.mark.slow
def test_comet_leads_and_cometkiwi_reranks_as_in_their_library(cpl, settings, tmp_path):
    library = pytest.importorskip("comet")
    from tests.support.tiny_comet import write_tiny_comet

    comet, kiwi = write_tiny_comet(tmp_path / "comet"), write_tiny_comet(tmp_path / "kiwi", "kiwi")
    options = settings | {"qe_metric": None, "metric_models": f"comet={comet},cometkiwi={kiwi}", "out": tmp_path}
    cpl("eval", **options, metrics="chrf,comet,d-comet", rerank="qe,oracle")
    texts = {name: lines_of(tmp_path / f"{name}.txt") for name in ("sent", "ctx")}
    for name, folder, keys in (("qe", kiwi, ["src"]), ("oracle", comet, ["src", "ref"])):
        judge, rows = library.load_from_checkpoint(folder / "checkpoints/model.ckpt"), demo_rows()
        samples = [
            [{key: row[key] for key in keys} | {"mt": mt} for row, mt in zip(rows, outputs, strict=True)]
            for outputs in texts.values()
        ]
        sent, ctx = (judge.predict(batch, gpus=0, progress_bar=False).scores for batch in samples)
        expected = [texts["ctx" if ctx[n] > sent[n] else "sent"][n] for n in range(len(sent))]
        assert lines_of(tmp_path / f"{name}.txt") == expected and expected not in texts.values()
    scores = scores_in(tmp_path)
    assert scores["systems"]["oracle"]["comet"]["score"] == pytest.approx(
        100 * sum(map(max, sent, ctx)) / len(sent), abs=1e-3
    )
    assert scores["bins"]["ctx"]["metric"] == "comet" and list(scores["systems"]["qe"]) == ["chrf", "comet", "d-comet"]


# ---- MBR ----


ROWS = demo_rows()[2:6]
MBR = {"mbr": 5, "mbr_seed": 3, "mbr_temperature": 0.9, "max_new_tokens": 6}


def custom_chrf(sources, outputs, references):
    return [sentence_chrf(output, [other]).score for output, other in zip(outputs, references, strict=True)]


@pytest.fixture(scope="module")
def model(tiny):
    return Model(tiny(), **LANGUAGES)


@pytest.fixture(scope="module")
def expected(model):
    """The consensus of the samples that `sample` draws with the same seed."""
    kept = {"sent": [], "ctx": []}
    for line in sample(model, ROWS, metric="chrf", samples=5, seed=3, temperature=0.9, max_new_tokens=6):
        for condition, texts in kept.items():
            samples = [c for c in line.candidates if c.condition == condition and c.text]
            merits = [
                (not c.cut_off, fmean(sentence_chrf(c.text, [other.text]).score for other in samples if other is not c))
                for c in samples
            ]
            texts.append(one_line(samples[merits.index(max(merits))].text))
    return kept


def test_commands_and_functions_keep_the_consensus_sample(cpl, tiny, model, expected, tmp_path):
    options = {"model": tiny(), "data": write_jsonl(tmp_path / "test.jsonl", ROWS), **LANGUAGES, **MBR}
    cpl("translate", **options, out=tmp_path / "out.txt")
    assert lines_of(tmp_path / "out.txt") == expected["ctx"]
    cpl("eval", **options, resamples=100, out=tmp_path / "cli")
    evaluate(model, ROWS, **MBR, mbr_metric=custom_chrf, resamples=100, out=tmp_path / "python")
    for folder in (tmp_path / "cli", tmp_path / "python"):
        assert {name: lines_of(folder / f"{name}.txt") for name in expected} == expected
        assert json.loads((folder / "run.json").read_text())["settings"]["mbr"] == 5
    assert translate(model, ROWS, **MBR | {"mbr_seed": 4}) != expected["ctx"]


def test_mbr_on_two_ranks_equals_one(tiny, expected):
    def run(ranks):
        return translate(Model(tiny(), ranks=ranks, **LANGUAGES), ROWS, **MBR)

    assert on_ranks(2, run) == [expected["ctx"]] * 2


def test_a_run_that_stopped_while_scoring_draws_nothing_again(model, expected, tmp_path, monkeypatch):
    def fails_after_the_trial(sources, outputs, references):
        return [1 / (len(outputs) == 1)]

    with pytest.raises(UserError, match="ZeroDivisionError"):
        translate(model, ROWS, **MBR, mbr_metric=fails_after_the_trial, out=tmp_path / "out.txt")
    monkeypatch.setattr(Generator, "engine", lambda _: pytest.fail("decoded again"))
    assert translate(model, ROWS, **MBR, out=tmp_path / "out.txt") == expected["ctx"]


def test_target_context_is_the_kept_sample(tiny, monkeypatch):
    model, prompts, run = Model(tiny(), target_before=1, **LANGUAGES), [], Generator.decode
    monkeypatch.setattr(Generator, "decode", lambda *given: prompts.append(given[1][0].prompt) or run(*given))
    first, _ = translate(model, ROWS[:2], **MBR)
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
    assert consensus_sample("Oslo", samples, [-index for index in range(len(texts))]).text == kept


def test_contradictions_and_faulty_metrics_are_refused_before_decoding(cpl, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Generator, "engine", lambda _: pytest.fail("decoding started"))
    (script := tmp_path / "metric.py").write_text("def qe(*_): pass\nqe.needs_reference = False\ndef bad(*_): 1 / 0")
    files = {"data": write_jsonl(tmp_path / "test.jsonl", ROWS), "out": tmp_path / "out"}
    for message, options in {
        "--mbr-metric goes with --mbr": {"mbr_metric": "bleu"},
        "--mbr: ": {"mbr": 1},
        "reads no reference": {"mbr": 2, "mbr_metric": f"{script}:qe"},
        "metric.py:3: ZeroDivisionError": {"mbr": 2, "mbr_metric": f"{script}:bad"},
    }.items():
        assert message in cpl.fails("translate", model=tiny(), **files, **LANGUAGES, **options)
    assert "--mbr decodes" in cpl.fails("eval", **files, hyp=script, mbr=2)
