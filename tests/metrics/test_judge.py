"""The LLM judge, against a local server."""

import json
import logging
import math

import pytest

from cplcore.corpus.corpus import Segment, place_in_documents
from cplcore.metrics.judge import read_score
from cplcore.runtime.errors import UserError
from tests.support.commands import write_jsonl
from tests.support.evaluation import scores_in, write_text
from tests.support.local_server import JUDGE_KEY, last_message
from tests.support.metrics import SENTENCES, make_metric, score


def judge(name, server, model="judge-1"):
    metric = make_metric(name, model, judge_url=server.url, src_lang="en", tgt_lang="fr")
    server.requests.clear()
    return metric


def single_sentences(count):
    return place_in_documents(Segment(None, f"source {'x' * n}", None) for n in range(count))


def test_only_one_number_on_the_scale_is_a_score():
    usable = {"85": 85, " **72.5**.": 72.5, "Score (0-100): 0": 0, "90/100": 90, "<think>1 or 2</think>7 out of 100": 7}
    assert {reply: read_score(reply, 0, 100) for reply in usable} == usable
    assert {read_score(reply, 0, 100) for reply in ("", "good", "101", "-5", "80-90", "8/10", "2 errors: 60")} == {None}


def test_fluency_is_the_mean_over_documents_and_unusable_replies_are_counted(server):
    metric = judge("fluency", server)
    rows = metric.statistics(SENTENCES, ["5", "a", "b", "c", "2", "d"])
    assert metric.aggregate(rows.sum(0)) == 3.5 and [metric.aggregate(row) for row in rows] == [5, 5, 5, 5, 2, 2]
    assert sorted(map(last_message, server.requests)) == ["2\nd", "5\na\nb\nc"]
    request = server.requests[0]
    assert "in French" in request["messages"][0]["content"] and request["temperature"] == 0
    assert (request["path"], request["model"], request["key"]) == (
        "/v1/chat/completions",
        "judge-1",
        f"Bearer {JUDGE_KEY}",
    )

    sums = metric.statistics(single_sentences(4), ["4", "6", "no idea", ""]).sum(0)
    assert metric.aggregate(sums) == 2.5 and metric.counts(sums) == {"unusable replies": 2}
    assert math.isnan(score(metric, single_sentences(1), ["no idea"]))


def test_gemba_esa_asks_for_spans_and_then_for_a_score_given_them(server):
    templates = pytest.importorskip("gemba.gemba_esa")
    metric, output = judge("gemba-esa", server), "{source_seg} {0} ```"
    server.answer = lambda request: 'Minor:\nstyle/awkward - "{x}"' if len(request["messages"]) > 1 else "83"
    assert score(metric, SENTENCES[:1], [output]) == 83
    spans, rating = server.requests
    assert spans["messages"][:-1] == templates.TEMPLATE_GEMBA_ESA_ERROR_SPANS[:-1] and len(spans["messages"]) == 8
    shown = f"English source:\n```{SENTENCES[0].src}```\nFrench translation:\n```{output}```"
    assert last_message(spans).startswith(shown) and shown in last_message(rating)
    assert '```Minor:\nstyle/awkward - "{x}"```' in last_message(rating)
    # The prompts of github.com/MicrosoftTranslator/GEMBA.
    assert metric.signature.endswith("prompt:0faa9932")

    server.answer = lambda _: None
    assert metric.counts(metric.statistics(SENTENCES[:1], ["autre"])[0]) == {"unusable replies": 1}
    assert len(server.requests) == 2 + 5


def test_replies_are_cached_by_model_and_text_also_through_a_failure(server):
    metric = judge("fluency", server)
    server.answer = lambda request: (503, {}) if last_message(request) == "1" else last_message(request)
    with pytest.raises(UserError, match="503"):
        metric.statistics(single_sentences(4), ["3", "3", "none", "1"])
    assert sorted(map(last_message, server.requests)) == ["1"] * 5 + ["3", "none"]
    server.answer = last_message
    for model, requests in (("judge-1", 2), ("judge-1", 1), ("judge-2", 3)):
        assert score(judge("fluency", server, model), single_sentences(4), ["3", "3", "none", "1"]) == pytest.approx(
            7 / 3
        )
        assert len(server.requests) == requests


def test_passing_faults_are_retried_and_a_fixed_temperature_is_accepted(server):
    metric = judge("fluency", server)
    answers = iter([(429, {}), (500, {}), (400, {"error": {"message": "'temperature' does not support 0"}}), "4"])
    server.answer = lambda _: next(answers)
    assert score(metric, single_sentences(1), ["texte"]) == 4 and "temperature" not in server.requests[-1]


@pytest.mark.parametrize(
    "answer",
    [
        (400, {"error": {"code": "content_filter"}}),
        (200, {"error": {"code": "content_filter"}}),
        (200, {"choices": [{"message": {"content": None, "refusal": "No."}, "finish_reason": "stop"}]}),
        (200, {"choices": [{"message": {"content": "1"}, "finish_reason": "length"}]}),
    ],
)
def test_a_refused_text_and_a_cut_off_reply_are_unusable(server, answer):
    metric = judge("fluency", server)
    server.answer = lambda _: answer
    assert metric.statistics(single_sentences(1), ["texte"]).tolist() == [[0, 0, 1]] and len(server.requests) == 1


BUSY = {"message": "Too many requests", "code": 429}
ERRORS_UNDER_200 = [
    {"error": BUSY},
    {"error": "Too many requests"},
    {"id": "x" * 400, "choices": [{"message": {"content": "1"}, "error": BUSY}]},
    {"choices": [{"message": {"content": "Too many requests"}, "finish_reason": "error"}]},
]


@pytest.mark.parametrize("fault", [*((200, body) for body in [*ERRORS_UNDER_200, {"choices": []}]), "", " ", None])
def test_an_error_under_status_200_or_an_empty_reply_is_retried(server, fault):
    metric, answers = judge("fluency", server), iter([fault, fault, "4"])
    server.answer = lambda _: next(answers)
    assert score(metric, single_sentences(1), ["texte"]) == 4


@pytest.mark.parametrize("body", ERRORS_UNDER_200)
def test_a_lasting_error_stops_the_run_with_the_servers_message(server, body):
    server.answer = lambda _: (200, body)
    with pytest.raises(UserError, match="Too many requests"):
        judge("fluency", server)
    assert len(server.requests) == 5


def test_an_empty_reply_that_an_earlier_release_kept_is_asked_for_again(server, tmp_path):
    metric = judge("fluency", server)
    assert score(metric, single_sentences(1), ["3"]) == 3
    with pytest.importorskip("diskcache").Cache(tmp_path / "cache/cpl/judge") as cache:
        for key in list(cache):
            cache[key] = ""
    assert score(metric, single_sentences(1), ["3"]) == 3 and len(server.requests) == 2


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, {"error": {"message": f"wrong key {JUDGE_KEY}"}}), "is CPL_JUDGE_KEY set"),
        ((404, {"error": {"message": "no such model"}}), "no such model"),
        ((200, {"error": {"message": f"wrong key {JUDGE_KEY}", "code": 401}}), "is CPL_JUDGE_KEY set"),
        ((307, {}), "307"),
        ((200, "<html>"), "OpenAI-compatible"),
        ((200, {}), "OpenAI-compatible"),
    ],
)
def test_a_wrong_set_up_fails_at_once(server, answer, message):
    server.answer = lambda _: answer
    with pytest.raises(UserError, match=message) as caught:
        judge("fluency", server)
    assert len(server.requests) == 1 and JUDGE_KEY not in str(caught.value)


def test_the_key_is_in_no_file_or_message_and_no_other_key_is_sent(cpl, server, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    server.answer = lambda _: "4" if len(server.requests) > 1 else f"your key is {JUDGE_KEY}"
    (tmp_path / "system.txt").write_text("un\ndeux\n")
    options = {"hyp": tmp_path / "system.txt", "tgt_lang": "fr", "metrics": "fluency", "out": tmp_path / "out"}
    options["ref"] = options["hyp"]
    assert "needs a judge" in cpl.fails("eval", **options)
    assert JUDGE_KEY not in cpl.fails("eval", **options, judge_url=server.url.replace("//", f"//me:{JUDGE_KEY}@"))
    printed = cpl("eval", **options, judge_url=server.url, metric_models="judge=judge-1")
    assert json.loads((tmp_path / "out/scores.json").read_text())["systems"]["system.txt"]["fluency"]["score"] == 4
    assert JUDGE_KEY not in printed.out + printed.err + caplog.text
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and JUDGE_KEY.encode() in file.read_bytes()]

    monkeypatch.delenv("CPL_JUDGE_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", JUDGE_KEY)
    score(judge("fluency", server), single_sentences(1), ["trois"])
    assert JUDGE_KEY not in server.requests[0]["key"]


@pytest.mark.parametrize("name", ["fluency", "gemba-esa"])
def test_an_invalid_prompt_is_an_unusable_reply_that_is_not_retried(server, name):
    refusal = 400, {"error": {"code": "invalid_prompt", "message": "Invalid prompt: it was flagged"}}
    server.answer = lambda request: refusal if "piège" in last_message(request) else "4"
    for _ in range(2):
        metric = judge(name, server)
        assert metric.statistics(single_sentences(2), ["piège", "texte"]).tolist() == [[0, 0, 1], [4, 1, 0]]
        assert sum("piège" in last_message(request) for request in server.requests) == 1


@pytest.mark.parametrize(("readable_from", "row", "tries"), [(0.2, [70, 1, 0], 3), (2, [0, 0, 1], 11)])
def test_gemba_asks_again_at_higher_temperatures(server, readable_from, row, tries):
    metric = judge("gemba-esa", server)
    server.answer = lambda request: "70" if request["temperature"] >= readable_from else "hard to say"
    for runs in (1, 1 if row[1] else 2):  # a usable reply is kept
        assert metric.statistics(single_sentences(1), ["texte"]).tolist() == [row]
        assert [request["temperature"] for request in server.requests[1:]] == [n / 10 for n in range(tries)] * runs


def test_the_signature_covers_the_address_and_the_languages(server):
    options = {"judge_url": server.url, "src_lang": "en", "tgt_lang": "fr"}
    changes = [{}, {"judge_url": f"{server.url}/other"}, {"src_lang": "de"}, {"tgt_lang": "it"}]
    assert len({make_metric("gemba-esa", "judge-1", **options | change).signature for change in changes}) == 4


@pytest.mark.parametrize("documents", [1, 2])
def test_one_or_two_rated_documents_give_no_significant_difference(cpl, server, tmp_path, documents):
    server.answer = lambda request: last_message(request)[0]
    data = write_jsonl(tmp_path / "test.jsonl", [{"doc": f"d{n * documents // 20}", "src": "x"} for n in range(20)])
    hyp = [write_text(tmp_path / rating, [rating] * 20) for rating in "34"]
    options = {"judge_url": server.url, "metric_models": "judge=judge-1", "src_lang": "en", "tgt_lang": "fr"}
    cpl("eval", hyp=hyp, data=data, metrics="fluency", **options, out=tmp_path / "out")
    found = scores_in(tmp_path / "out")["differences"]["4"]["metrics"]["fluency"]
    assert (found["difference"], found["verdict"]) == (pytest.approx(1), "cannot tell")
