"""The metrics that depend on the languages, on chats that change direction from turn to turn."""

import pytest
import sacrebleu

from cplcore import Model, read_corpus, sample, score, select
from cplcore.metrics.alti import AltiMetric
from cplcore.metrics.comet_model import CometModel
from cplcore.runtime.errors import UserError
from tests.evaluation.test_directions import CHAT, OUTPUTS
from tests.metrics.test_alti import write_tiny_nllb
from tests.metrics.test_coherence import write_simcse
from tests.metrics.test_discourse import pipeline  # noqa: F401
from tests.metrics.test_judge import server  # noqa: F401
from tests.support.commands import read_jsonl
from tests.support.metrics import ROWS, metric_of
from tests.support.tiny_comet import write_tiny_comet

FORTH = [row | {"doc": "chat", "src_lang": "en", "tgt_lang": "fr"} for row in ROWS]
BACK = [row | {"src": row["ref"], "ref": row["src"], "src_lang": "fr", "tgt_lang": "en"} for row in FORTH]
TURNS = [(FORTH, BACK)[n % 2][n] for n in range(len(ROWS))]
TEXTS = [row["ref"][2 * n :] for n, row in enumerate(TURNS)]


def figures(metric, texts, rows, **options):
    directions = score(texts, rows, metrics=metric, resamples=100, **options).scores["directions"]
    return {name: own["output"][metric] for name, own in directions.items()}


def spy(monkeypatch, kind, method):
    calls, original = [], getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *given: calls.append(given[1:]) or original(*given))
    return calls


@pytest.mark.parametrize(("metric", "write"), [("alti", write_tiny_nllb), ("coherence", write_simcse)])
def test_each_direction_gets_what_its_turns_get_alone(metric, write, tmp_path, monkeypatch):
    loads, options = spy(monkeypatch, AltiMetric, "load"), {"metric_models": f"{metric}={write(tmp_path)}"}
    mix = figures(metric, TEXTS, TURNS, **options)
    assert len(loads) == (metric == "alti")
    assert mix == figures(metric, TEXTS[::2], TURNS[::2], **options) | figures(
        metric, TEXTS[1::2], TURNS[1::2], **options
    )


def test_comet_scores_the_mix_at_once_and_keeps_each_context_in_one_language(tmp_path, monkeypatch):
    folder = write_tiny_comet(tmp_path)
    metric = metric_of("d-comet", folder)
    forth, back = (metric.statistics(read_corpus(own), TEXTS)[:, 0] for own in (FORTH, BACK))
    calls = spy(monkeypatch, CometModel, "score")
    mix = figures("d-comet", TEXTS, TURNS, metric_models=f"comet={folder}")
    assert [len(triples) for triples, *_ in calls] == [len(TURNS)]
    expected = [100 * forth[::2].mean(), 100 * back[1::2].mean()]
    assert [own["score"] for own in mix.values()] == pytest.approx(expected, abs=1e-4)


def test_the_judge_reads_each_sides_turns_in_their_language(server):  # noqa: F811
    server.answer = lambda request: "5" if "French" in request["messages"][0]["content"] else "2"
    mix = figures("fluency", TEXTS, TURNS, judge_url=server.url, metric_models="judge=any")
    assert {name: own["score"] for name, own in mix.items()} == pytest.approx({"en-fr": 5, "fr-en": 2})
    assert [own["messages"][-1]["content"] for own in server.requests[1:]] == ["\n".join(TEXTS[n::2]) for n in (0, 1)]


def test_a_metric_for_english_leaves_the_other_direction_and_the_mean_open(pipeline):  # noqa: F811
    texts = ["Qiao ran.", "Qiao a couru.", "Qiao slept."]
    rows = [row | {"ref": text} for row, text in zip(TURNS[1:], texts, strict=False)]
    # Enough French for a chunk of work that holds nothing else.
    rows = [FORTH[0] | {"doc": "first"}] * 300 + rows
    report = score(["x"] * 300 + texts, rows, metrics="entity-consistency", metric_models=f"spacy={pipeline}")
    french, english, mean = (
        own["output"]["entity-consistency"] for own in (*report.scores["directions"].values(), report.scores["systems"])
    )
    assert (french["score"], english["score"], mean["score"]) == (None, 100, None)
    assert "into English alone" in french["not_scored"] and "does not apply to en-fr" in " ".join(str(report).split())
    with pytest.raises(UserError, match=r"en-fr: .* into English alone"):
        score(texts[:2], [FORTH[0], FORTH[1] | {"tgt_lang": "de"}], metrics="blonde")


def test_a_function_gets_the_languages_if_it_asks():
    def into_french(sources, outputs, references, src_lang, tgt_lang):
        return [(src_lang, tgt_lang) == ("en", "fr")] * len(outputs)

    into_french.needs_languages = True
    rows = [row | {"tgt_lang": "French"} if row["tgt_lang"] == "fr" else row for row in TURNS]
    directions = score(TEXTS, rows, metrics=into_french, resamples=100).scores["directions"]
    assert [own["output"]["into_french"]["score"] for own in directions.values()] == [100, 0]


def bleu_of(text, row):
    return sacrebleu.sentence_bleu(text, [row["ref"]], tokenize="13a" if row["tgt_lang"] == "en" else "zh").score / 100


def test_stored_candidates_are_ranked_by_their_own_languages_bleu(tmp_path):
    rows = [
        row
        | {"index": n, "prompts": {"sent": "p"}}
        | {"candidates": [{"condition": "sent", "text": own[n], "score": 0} for own in OUTPUTS.values()]}
        for n, row in enumerate(CHAT[:6])
    ]
    select(rows, metric="bleu", min_words=0, min_score=-1, max_margin=1, out=tmp_path)
    for row in read_jsonl(tmp_path / "candidates.jsonl"):
        assert all(own["score"] == pytest.approx(bleu_of(own["text"], row)) for own in row["candidates"])


def test_so_are_sampled_ones(tiny, monkeypatch):
    text = CHAT[0]["ref"][:20] + CHAT[1]["ref"][:8]  # a random model's own would score 0 under any tokenizer
    monkeypatch.setattr("cplcore.prompts.chat.ChatTokenizer.decode", lambda *_: text)
    records = sample(Model(tiny(), device="cpu"), CHAT[:2], metric="bleu", max_new_tokens=1)
    expected = [bleu_of(text, row) for row in CHAT[:2]]
    assert all(expected) and [record.candidates[0].score for record in records] == pytest.approx(expected)
