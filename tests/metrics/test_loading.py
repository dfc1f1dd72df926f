"""Metrics loaded for a mix of directions, on chats that change direction from turn to turn."""

import pytest
import sacrebleu

from cplcore import Model, read_corpus, sample, score, select
from cplcore.metrics.comet import CometModel
from cplcore.metrics.transformer_metrics import Alti
from cplcore.runtime.errors import UserError
from tests.support.commands import read_jsonl
from tests.support.local_server import last_message
from tests.support.metrics import ROWS, make_metric

EN_FR = [row | {"doc": "chat", "src_lang": "en", "tgt_lang": "fr"} for row in ROWS]
FR_EN = [row | {"src": row["ref"], "ref": row["src"], "src_lang": "fr", "tgt_lang": "en"} for row in EN_FR]
TURNS = [(EN_FR, FR_EN)[n % 2][n] for n in range(len(ROWS))]
TEXTS = [row["ref"][2 * n :] for n, row in enumerate(TURNS)]


def scores_by_direction(metric, texts, rows, **options):
    directions = score(texts, rows, metrics=metric, resamples=100, **options).scores["directions"]
    return {name: systems["output"][metric] for name, systems in directions.items()}


def spy(monkeypatch, owner, method):
    calls, original = [], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: calls.append(arguments[1:]) or original(*arguments))
    return calls


@pytest.mark.parametrize("metric", ["alti", "coherence"])
def test_each_direction_gets_what_its_turns_get_alone(metric, nllb, simcse, monkeypatch):
    loads, options = spy(monkeypatch, Alti, "load_model"), {"metric_models": f"alti={nllb},coherence={simcse}"}
    mix = scores_by_direction(metric, TEXTS, TURNS, **options)
    assert len(loads) == (metric == "alti")
    en_fr, fr_en = (scores_by_direction(metric, TEXTS[n::2], TURNS[n::2], **options) for n in (0, 1))
    assert mix == en_fr | fr_en


def test_comet_scores_the_mix_at_once_and_keeps_each_context_in_one_language(checkpoint, monkeypatch):
    folder = checkpoint("regression")
    metric = make_metric("d-comet", folder)
    en_fr, fr_en = (metric.statistics(read_corpus(rows), TEXTS)[:, 0] for rows in (EN_FR, FR_EN))
    calls = spy(monkeypatch, CometModel, "score")
    mix = scores_by_direction("d-comet", TEXTS, TURNS, metric_models=f"comet={folder}")
    assert [len(triples) for triples, *_ in calls] == [len(TURNS)]
    expected = [100 * en_fr[::2].mean(), 100 * fr_en[1::2].mean()]
    assert [result["score"] for result in mix.values()] == pytest.approx(expected, abs=1e-4)


def test_the_judge_reads_each_sides_turns_in_their_language(server):
    server.answer = lambda request: "5" if "French" in request["messages"][0]["content"] else "2"
    mix = scores_by_direction("fluency", TEXTS, TURNS, judge_url=server.url, metric_models="judge=any")
    assert {name: result["score"] for name, result in mix.items()} == pytest.approx({"en-fr": 5, "fr-en": 2})
    assert list(map(last_message, server.requests[1:])) == ["\n".join(TEXTS[n::2]) for n in (0, 1)]


def test_a_metric_for_english_scores_neither_the_other_direction_nor_the_mean(pipeline):
    texts = ["Qiao ran.", "Qiao a couru.", "Qiao slept."]
    rows = [row | {"ref": text} for row, text in zip(TURNS[1:], texts, strict=False)]
    # Enough French for a chunk of work that holds nothing else.
    rows = [EN_FR[0] | {"doc": "first"}] * 300 + rows
    report = score(["x"] * 300 + texts, rows, metrics="entity-consistency", metric_models=f"spacy={pipeline}")
    tables = *report.scores["directions"].values(), report.scores["systems"]
    french, english, mean = (systems["output"]["entity-consistency"] for systems in tables)
    assert (french["score"], english["score"], mean["score"]) == (None, 100, None)
    assert "into English alone" in french["not_scored"] and "does not apply to en-fr" in " ".join(str(report).split())
    with pytest.raises(UserError, match=r"en-fr: .* into English alone"):
        score(texts[:2], [EN_FR[0], EN_FR[1] | {"tgt_lang": "de"}], metrics="blonde")


def test_a_function_gets_the_languages_if_it_asks():
    def into_french(sources, outputs, references, src_lang, tgt_lang):
        return [(src_lang, tgt_lang) == ("en", "fr")] * len(outputs)

    into_french.needs_languages = True
    rows = [row | {"tgt_lang": "French"} if row["tgt_lang"] == "fr" else row for row in TURNS]
    directions = score(TEXTS, rows, metrics=into_french, resamples=100).scores["directions"]
    assert [systems["output"]["into_french"]["score"] for systems in directions.values()] == [100, 0]


# BLEU's tokenizer differs between these directions, and the last row spells its language in another way.
CHAT = [
    {"src": "我们昨天在老城区散步了很久。", "ref": ROWS[0]["src"], "src_lang": "zh", "tgt_lang": "en"},
    {"src": ROWS[1]["src"], "ref": "今天的天气比昨天好得多。", "src_lang": "en", "tgt_lang": "zh"},
    {"src": ROWS[2]["src"], "ref": "请把订单号发给我。", "src_lang": "en", "tgt_lang": "Chinese"},
]


def sentence_bleu(text, row):
    return sacrebleu.sentence_bleu(text, [row["ref"]], tokenize="13a" if row["tgt_lang"] == "en" else "zh").score / 100


def test_stored_candidates_are_ranked_by_the_bleu_of_their_language(tmp_path):
    rows = []
    for index, row in enumerate(CHAT):
        candidates = [{"condition": "sent", "text": row["ref"][start:], "score": 0} for start in (index, 5)]
        rows.append(row | {"doc": "chat", "index": index, "prompts": {"sent": "p"}, "candidates": candidates})
    select(rows, metric="bleu", min_words=0, min_score=-1, max_margin=1, out=tmp_path)
    for row in read_jsonl(tmp_path / "candidates.jsonl"):
        for candidate in row["candidates"]:
            assert 0 < candidate["score"] == pytest.approx(sentence_bleu(candidate["text"], row))


def test_sampled_candidates_are_ranked_by_the_bleu_of_their_language(tiny, monkeypatch):
    text = CHAT[0]["ref"][:20] + CHAT[1]["ref"][:8]  # a random model's output would score 0 under any tokenizer
    monkeypatch.setattr("cplcore.prompts.chat.ChatTokenizer.decode", lambda *_: text)
    rows = [row | {"doc": "chat"} for row in CHAT[:2]]
    records = sample(Model(tiny(), device="cpu"), rows, metric="bleu", max_new_tokens=1)
    expected = [sentence_bleu(text, row) for row in rows]
    assert all(expected) and [record.candidates[0].score for record in records] == pytest.approx(expected)
