"""The same letters in other code points. The texts are model-written."""

from unicodedata import normalize

import pytest
import sacrebleu

from cplcore.corpus.corpus import place_in_documents
from cplcore.corpus.formats.segment import Segment
from cplcore.evaluation.comparison import defect
from cplcore.metrics.surface import SurfaceMetric
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricSettings
from tests.support.evaluation import scores_in, write_text

TEXTS = ["Le café a fermé très tôt.", "パンが好きです。", "밥을 먹어요", "No accents here."]


@pytest.mark.parametrize("forms", [("NFD", "NFC"), ("NFC", "NFD"), ("NFD", "NFD"), ("NFC", "NFC")])
def test_the_score_is_sacrebleus_and_a_message_names_the_cause(cpl, tmp_path, forms):
    outputs, references = ([normalize(form, text) for text in TEXTS] for form in forms)
    hyp, ref = write_text(tmp_path / "hyp", outputs), write_text(tmp_path / "ref", references)
    printed = cpl("eval", hyp=hyp, ref=ref, tgt_lang="fr", out=tmp_path / "out").err
    found = scores_in(tmp_path / "out")["systems"]["hyp"]["chrf"]["score"]
    assert found == pytest.approx(sacrebleu.corpus_chrf(outputs, [references]).score)
    assert printed.count("hyp: 3 of 4 outputs have letters in another Unicode form") == (forms[0] != forms[1])


def test_the_form_decides_neither_a_candidates_rank_nor_what_is_a_copy():
    sentences = place_in_documents([Segment(None, "source", normalize("NFD", TEXTS[0]))])
    assert SurfaceMetric("chrf", MetricSettings(), Ranks()).score_candidates(sentences, TEXTS[:1]) == {"chrf": [1]}
    assert defect(TEXTS[0], normalize("NFD", TEXTS[0]), None) == "copied"
