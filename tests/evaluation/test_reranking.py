import weakref

import pytest
import sacrebleu

from cplcore import Model
from cplcore.corpus.corpus import place_in_documents
from cplcore.corpus.formats.segment import Segment
from cplcore.decoding.generator import Translation
from cplcore.evaluation.comparison import rerank
from cplcore.evaluation.results import Evaluation
from cplcore.metrics.custom import FunctionMetric
from cplcore.model.checkpoint import Checkpoint
from cplcore.model.likelihood import answer_logprobs
from cplcore.prompts.tokens import Turn
from cplcore.runtime.journal import Journal
from tests.support.commands import write_jsonl
from tests.support.evaluation import LANGUAGES, LIMIT, demo_rows, lines_of, prompts_of, scores_in
from tests.support.oracle import Oracle
from tests.support.tiny_models import DEMO
from tests.support.translators import TwoSidedOracle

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
    printed = cpl("eval", **settings, rerank="prob,qe,oracle", out=tmp_path).out
    rows, oracle, scores = demo_rows(), Oracle(settings["model"]), scores_in(tmp_path)
    texts, prompts = {name: lines_of(tmp_path / f"{name}.txt") for name in ("sent", "ctx")}, prompts_of(rows)
    cut_off = {name: own.cut_off for name, own in Evaluation.read(tmp_path).outputs.items()}

    def probability(condition, n):
        each = oracle.logprobs(prompts[condition][n], texts[condition][n])
        return each[: len(each) - cut_off[condition][n]].sum().item()

    judges = {
        "prob": lambda condition, n: (not cut_off[condition][n], probability(condition, n)),
        "qe": lambda condition, n: (not cut_off[condition][n], len(texts[condition][n])),
        "oracle": lambda condition, n: sacrebleu.sentence_chrf(texts[condition][n], [rows[n]["ref"]]).score,
    }
    for name, judge in judges.items():
        expected = [texts["ctx" if judge("ctx", n) > judge("sent", n) else "sent"][n] for n in range(len(rows))]
        assert lines_of(tmp_path / f"{name}.txt") == expected
        assert expected not in texts.values()
        assert scores["counts"][name]["taken from ctx"] == sum(map(str.__ne__, expected, texts["sent"]))
        chrf = sacrebleu.corpus_chrf(expected, [[row["ref"] for row in rows]]).score
        assert scores["systems"][name]["chrf"]["score"] == pytest.approx(chrf)
        if name != "oracle":
            cpl("translate", **settings, rerank=name, out=tmp_path / "translated.txt")
            assert lines_of(tmp_path / "translated.txt") == expected

    gains = [judges["oracle"]("ctx", n) - judges["oracle"]("sent", n) for n in range(len(rows))]
    bins = scores["bins"]["ctx"]["segments"]
    assert (bins["clearly better"], bins["clearly worse"]) == (sum(g >= 1 for g in gains), sum(g <= -1 for g in gains))
    assert "Reranking" in printed


def test_translate_reranks_without_sight_of_the_references(cpl, settings, tmp_path):
    sources = write_jsonl(tmp_path / "sources.jsonl", [{"doc": r["doc"], "src": r["src"]} for r in demo_rows()])
    for name, data in (("with", DEMO["test"]), ("without", sources)):
        cpl("translate", **settings | {"data": data}, target_before=2, rerank="prob", out=tmp_path / name)
    assert lines_of(tmp_path / "with") == lines_of(tmp_path / "without")


def test_an_empty_output_or_a_copy_loses_and_a_tie_goes_to_sent():
    sentences = place_in_documents([Segment("d", "source", None)] * 4)
    texts = [["", "good", "good", ""], ["good", "source", "fine", "source"]]
    outputs = [[Translation(text, False) for text in own] for own in texts]
    assert rerank(sentences, outputs, [[9, 0, 1, 0], [0, 9, 1, 9]]) == [True, False, False, True]


def test_an_output_that_was_cut_off_loses_to_one_that_ended_unless_that_is_none():
    sentences = place_in_documents([Segment("d", "source", None)] * 3)
    half, whole = Translation("go", True), Translation("good", False)
    outputs = [[half, whole, half], [whole, half, Translation("", False)]]
    assert rerank(sentences, outputs, [[9, 0, 0], [0, 9, 9]]) == [True, False, False]


@pytest.mark.parametrize("cut_off", [False, True])
def test_only_an_output_that_ended_is_scored_with_its_end(translator, cut_off):
    model, oracle = Model(translator("t5"), device="cpu"), TwoSidedOracle(translator("t5"), "t5")
    turns = Turn("user", "The door."), Turn("user", "It is red.")
    completions = [("It is red.", "Elle est rouge"), (turns, "Elle est")]
    found = answer_logprobs(model, Journal(None, model.ranks), completions, "test", cut_off)
    each = oracle.logprobs("It is red.", "Elle est rouge"), oracle.logprobs("The door.</s>It is red.", "Elle est")
    assert found == pytest.approx([own[: len(own) - cut_off].sum().item() for own in each], abs=1e-3)


def test_an_encoder_decoders_outputs_are_reranked(cpl, translator, tmp_path):
    options = {"model": translator("t5"), "data": DEMO["test"], "max_new_tokens": 3, "rerank": "prob", **LANGUAGES}
    cpl("eval", **options, out=tmp_path)
    cpl("translate", **options, out=tmp_path / "translated.txt")
    kept, sent, ctx = (lines_of(tmp_path / f"{name}.txt") for name in ("prob", "sent", "ctx"))
    assert sent != ctx and all(own in both for own, *both in zip(kept, sent, ctx, strict=True))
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
    load, users_code, heads, alive = Checkpoint.load, FunctionMetric._users_code, [], []

    def watched_load(*arguments):
        model = load(*arguments)
        heads.append(weakref.ref(model.head))
        return model

    def watched_users_code(*arguments):
        alive.extend(head() is not None for head in heads)
        return users_code(*arguments)

    monkeypatch.setattr(Checkpoint, "load", watched_load)
    monkeypatch.setattr(FunctionMetric, "_users_code", watched_users_code)
    cpl(verb, **settings | {"max_new_tokens": 2}, rerank="qe", out=tmp_path / "out")
    assert len(heads) == 1 and alive and not any(alive)


@pytest.mark.slow
def test_comet_leads_and_cometkiwi_reranks_as_in_their_library(cpl, settings, tmp_path):
    pytest.importorskip("comet")
    from tests.metrics.test_comet import predict
    from tests.support.tiny_comet import write_tiny_comet

    comet, kiwi = write_tiny_comet(tmp_path / "comet"), write_tiny_comet(tmp_path / "kiwi", "kiwi")
    options = settings | {"qe_metric": None, "metric_models": f"comet={comet},cometkiwi={kiwi}", "out": tmp_path}
    cpl("eval", **options, metrics="chrf,comet,d-comet", rerank="qe,oracle")
    texts = {name: lines_of(tmp_path / f"{name}.txt") for name in ("sent", "ctx")}
    for name, folder, keys in (("qe", kiwi, ["src"]), ("oracle", comet, ["src", "ref"])):
        sent, ctx = (
            predict(folder, [{k: row[k] for k in keys} | {"mt": mt} for row, mt in zip(demo_rows(), own, strict=True)])
            for own in texts.values()
        )
        expected = [texts["ctx" if ctx[n] > sent[n] else "sent"][n] for n in range(len(sent))]
        assert lines_of(tmp_path / f"{name}.txt") == expected and expected not in texts.values()
    scores = scores_in(tmp_path)
    assert scores["systems"]["oracle"]["comet"]["score"] == pytest.approx(
        100 * sum(map(max, sent, ctx)) / len(sent), abs=1e-3
    )
    assert scores["bins"]["ctx"]["metric"] == "comet" and list(scores["systems"]["qe"]) == ["chrf", "comet", "d-comet"]
