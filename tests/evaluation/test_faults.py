"""Outputs that are empty, copied, of the wrong length or in another Unicode form. The texts are model-written."""

from unicodedata import normalize

import pytest
import sacrebleu

from cplcore import read_corpus
from cplcore.corpus.corpus import Segment, place_in_documents
from cplcore.evaluation.faults import length_ratio, translation_fault
from cplcore.metrics.surface import SurfaceMetric
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricSettings
from tests.support.evaluation import scores_in, write_text

TEXTS = ["Le café a fermé très tôt.", "パンが好きです。", "밥을 먹어요", "No accents here."]


def test_empty_and_copied_outputs_are_counted(cpl, files, tmp_path):
    texts, paths = files
    hyp = write_text(tmp_path / "lazy", ["", " ", texts["src"][2], *texts["hyp"][3:]])
    cpl("eval", hyp=hyp, ref=paths["ref"], data=paths["src"], tgt_lang="fr", resamples=100, out=tmp_path)
    assert scores_in(tmp_path)["counts"] == {"lazy": {"empty": 2, "copied": 1}}


@pytest.mark.parametrize(
    ("texts", "rows", "expected"),
    [
        (["Guten Tag , Welt !"], [("Hello", "Guten Tag, Welt!")], 1),
        (["我们散步了很久。"], [("We walked.", "我们散步。")], 8 / 5),
        ([normalize("NFD", "été 한국")], [("x", "été 한국")], 1),
        (["ab", "", "not counted"], [("x", "abc"), ("y", "de"), ("z", None)], 2 / 5),
        (["abc", "def"], [("ab", None), ("cd", None)], 6 / 4),
    ],
)
def test_the_length_ratio(texts, rows, expected):
    assert length_ratio(texts, read_corpus([{"src": src, "ref": ref} for src, ref in rows])) == expected


@pytest.mark.parametrize("forms", [("NFD", "NFC"), ("NFC", "NFD"), ("NFD", "NFD"), ("NFC", "NFC")])
def test_another_unicode_form_is_scored_as_by_sacrebleu_with_a_warning(cpl, tmp_path, forms):
    outputs, references = ([normalize(form, text) for text in TEXTS] for form in forms)
    hyp, ref = write_text(tmp_path / "hyp", outputs), write_text(tmp_path / "ref", references)
    printed = cpl("eval", hyp=hyp, ref=ref, tgt_lang="fr", resamples=100, out=tmp_path / "out").err
    found = scores_in(tmp_path / "out")["systems"]["hyp"]["chrf"]["score"]
    assert found == pytest.approx(sacrebleu.corpus_chrf(outputs, [references]).score)
    assert printed.count("hyp: 3 of 4 outputs have letters in another Unicode form") == (forms[0] != forms[1])


def test_the_unicode_form_affects_neither_a_candidates_rank_nor_what_is_a_copy():
    sentences = place_in_documents([Segment(None, "source", normalize("NFD", TEXTS[0]))])
    assert SurfaceMetric("chrf", MetricSettings(), Ranks()).score_candidates(sentences, TEXTS[:1]) == {"chrf": [1]}
    assert translation_fault(TEXTS[0], normalize("NFD", TEXTS[0]), None) == "copied"
