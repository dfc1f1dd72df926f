"""Consensus scores against sacrebleu and unbabel-comet on every pair of output and pseudo-reference."""

from statistics import fmean

import pytest
from sacrebleu import sentence_bleu, sentence_chrf

from benchmarks import consensus as benchmark
from cplcore.corpus.corpus import with_references
from cplcore.metrics import comet, consensus
from cplcore.metrics.consensus import Consensus
from cplcore.metrics.loading import load_metric
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricSettings
from tests.metrics.test_comet import predict
from tests.support.metrics import SENTENCES, metric_of
from tests.support.tiny_comet import write_tiny_comet

# With a duplicate, repeated n-grams, a text shorter than an n-gram, and an empty one.
TEXTS = [[s.ref[4:], s.ref[:-9], s.ref[4:], f"{s.ref} {s.ref[:20]}", s.ref[n], ""] for n, s in enumerate(SENTENCES)]
PAIRS = [
    [(sentence, text, other) for m, other in enumerate(texts) if m != n and other.strip()]
    for sentence, texts in zip(SENTENCES, TEXTS, strict=True)
    for n, text in enumerate(texts)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_comet(tmp_path_factory.mktemp("comet"))


def scores_of(metric, sentences=SENTENCES):
    owners = [sentence for sentence, texts in zip(sentences, TEXTS, strict=True) for _ in texts]
    return Consensus(metric).score_candidates(owners, [text for texts in TEXTS for text in texts])


@pytest.mark.parametrize(
    ("name", "oracle"),
    [("bleu", sentence_bleu), ("chrf", sentence_chrf), ("chrf++", lambda *pair: sentence_chrf(*pair, word_order=2))],
)
def test_ngram_metrics_equal_sacrebleu(name, oracle, monkeypatch):
    monkeypatch.setattr(consensus, "_PAIRS_AT_ONCE", 30)
    metric = load_metric(name, MetricSettings(bleu_tokenizer="13a"), Ranks("cpu"))
    expected = [fmean(oracle(text, [other]).score / 100 for _, text, other in own) for own in PAIRS]
    assert scores_of(metric)[name] == pytest.approx(expected, abs=1e-12)


def test_comet_equals_predict_and_embeds_each_text_once(folder, monkeypatch):
    monkeypatch.setattr(comet, "_WINDOW", 7)  # so that a sentence's pairs lie in several
    metric, encoded = metric_of("comet", folder), []
    hook = metric.model.model.encoder.register_forward_pre_hook(lambda _, inputs: encoded.append(len(inputs[0])))
    ours = scores_of(metric)["comet"]
    hook.remove()
    assert sum(encoded) == len({text for texts in TEXTS for text in texts}) + len(SENTENCES)
    theirs = iter(predict(folder, [{"src": s.src, "mt": mt, "ref": ref} for own in PAIRS for s, mt, ref in own]))
    assert ours == pytest.approx([fmean(next(theirs) for _ in own) for own in PAIRS], abs=1e-5)
    assert ours[0] == ours[2] and max(ours) - min(ours) > 1e-2


def test_d_comet_takes_no_context_from_the_references(folder):
    metric = metric_of("comet-mean", folder)
    scores = scores_of(metric)
    assert scores == scores_of(metric, with_references(SENTENCES, [None] * len(SENTENCES)))
    assert scores["d-comet"][-6:] != pytest.approx(scores["comet"][-6:], abs=1e-4)


def test_only_the_over_long_candidate_is_counted(folder):
    scores = Consensus(metric_of("comet", folder)).score_candidates(SENTENCES[:1] * 3, ["a", "le " * 600, "b"])
    assert scores["over-long"] == [0, 1, 0]


def test_the_benchmark_compares_like_with_like(folder):
    work = SENTENCES[:1], [[f"{SENTENCES[0].ref} {n}" for n in range(benchmark.CANDIDATES)]]
    assert benchmark.with_comet(folder, work, Ranks("cpu"), 1)["texts_encoded"] == {"once": 18, "mbr": 17}
    assert benchmark.with_ngrams("bleu", work, Ranks("cpu"), 1)["largest_difference"] < 1e-12
