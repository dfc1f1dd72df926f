"""Consensus scores against sacrebleu and unbabel-comet on every pair of output and pseudo-reference."""

from statistics import fmean

import pytest
from sacrebleu import sentence_bleu, sentence_chrf

from benchmarks import consensus as benchmark
from cplcore.corpus.corpus import with_references
from cplcore.metrics import comet, ranking
from cplcore.metrics.loading import load_metric
from cplcore.metrics.ranking import Consensus
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricSettings
from tests.support.metrics import SENTENCES, make_metric
from tests.support.tiny_comet import predict

# With a duplicate, repeated n-grams, a text shorter than an n-gram, and an empty one.
TEXTS = [[s.ref[4:], s.ref[:-9], s.ref[4:], f"{s.ref} {s.ref[:20]}", s.ref[n], ""] for n, s in enumerate(SENTENCES)]
PAIRS = [
    [(sentence, text, other) for m, other in enumerate(texts) if m != n and other.strip()]
    for sentence, texts in zip(SENTENCES, TEXTS, strict=True)
    for n, text in enumerate(texts)
]


@pytest.fixture
def folder(checkpoint):
    return checkpoint("regression")


def consensus_scores(metric, sentences=SENTENCES):
    repeated = [sentence for sentence, texts in zip(sentences, TEXTS, strict=True) for _ in texts]
    return Consensus(metric).score_candidates(repeated, [text for texts in TEXTS for text in texts])


@pytest.mark.parametrize(
    ("name", "oracle"),
    [("bleu", sentence_bleu), ("chrf", sentence_chrf), ("chrf++", lambda *pair: sentence_chrf(*pair, word_order=2))],
)
def test_ngram_metrics_equal_sacrebleu(name, oracle, monkeypatch):
    monkeypatch.setattr(ranking, "_PAIRS_AT_ONCE", 30)
    metric = load_metric(name, MetricSettings(bleu_tokenizer="13a"), Ranks("cpu"))
    expected = [fmean(oracle(text, [other]).score / 100 for _, text, other in pairs) for pairs in PAIRS]
    assert consensus_scores(metric)[name] == pytest.approx(expected, abs=1e-12)


def test_comet_equals_predict_and_embeds_each_text_once(folder, monkeypatch):
    monkeypatch.setattr(comet, "_OUTPUTS_AT_ONCE", 7)  # so that a sentence's pairs span several chunks
    metric, encoded = make_metric("comet", folder), []
    hook = metric.model.model.encoder.register_forward_pre_hook(lambda _, inputs: encoded.append(len(inputs[0])))
    ours = consensus_scores(metric)["comet"]
    hook.remove()
    assert sum(encoded) == len({text for texts in TEXTS for text in texts}) + len(SENTENCES)
    theirs = iter(predict(folder, [{"src": s.src, "mt": mt, "ref": ref} for pairs in PAIRS for s, mt, ref in pairs]))
    assert ours == pytest.approx([fmean(next(theirs) for _ in pairs) for pairs in PAIRS], abs=1e-5)
    assert ours[0] == ours[2] and max(ours) - min(ours) > 1e-2


def test_d_comet_takes_no_context_from_the_references(folder):
    metric = make_metric("comet-mean", folder)
    scores = consensus_scores(metric)
    assert scores == consensus_scores(metric, with_references(SENTENCES, [None] * len(SENTENCES)))
    assert scores["d-comet"][-6:] != pytest.approx(scores["comet"][-6:], abs=1e-4)


def test_only_the_over_long_candidate_is_counted(folder):
    scores = Consensus(make_metric("comet", folder)).score_candidates(SENTENCES[:1] * 3, ["a", "le " * 600, "b"])
    assert scores["over-long"] == [0, 1, 0]


def test_the_benchmark_compares_like_with_like(folder):
    work = SENTENCES[:1], [[f"{SENTENCES[0].ref} {n}" for n in range(benchmark.CANDIDATES)]]
    assert benchmark.with_comet(folder, work, Ranks("cpu"), 1)["texts_encoded"] == {"once": 18, "mbr": 17}
    assert benchmark.with_ngrams("bleu", work, Ranks("cpu"), 1)["largest_difference"] < 1e-12
