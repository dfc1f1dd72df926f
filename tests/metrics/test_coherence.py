"""Coherence against cosines worked out one sentence at a time."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from benchmarks.comet_checkpoint import write_encoder
from cplcore.runtime.errors import UserError
from tests.support.metrics import DEVICES, OUTPUTS, SENTENCES, metric_of, randomised, score
from tests.support.tiny_comet import TEXTS


def write_simcse(folder, **settings):
    config = AutoConfig.from_pretrained(write_encoder(folder, TEXTS, hidden=16, layers=2, heads=2))
    randomised(AutoModel.from_config(config, **settings)).save_pretrained(folder)
    return folder


def by_hand(folder, pool):
    model, tokenizer = AutoModel.from_pretrained(folder).double(), AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        vectors = [pool(model(**tokenizer(text, return_tensors="pt"))).numpy() for text in OUTPUTS]
    units = [vector / np.linalg.norm(vector) for vector in vectors]
    return 100 * np.mean([units[n - 1] @ units[n] for n in (1, 2, 3, 5)])  # 4 opens the second document


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "pool"),
    [("sup-simcse", lambda out: out.pooler_output[0]), ("unsup-simcse", lambda out: out.last_hidden_state[0, 0])],
)
def test_simcse_is_pooled_as_its_authors_do(tmp_path, name, pool, device):
    folder = write_simcse(tmp_path / name)
    metric = metric_of("coherence", folder, device)
    assert metric.signature and "model" not in vars(metric)
    assert score(metric, SENTENCES, OUTPUTS) == pytest.approx(by_hand(folder, pool), abs=1e-4)
    metric.release()
    assert "model" not in vars(metric)


@pytest.mark.slow
def test_a_real_sentence_encoder_is_pooled_its_own_way():
    metric = metric_of("coherence", "sentence-transformers/all-MiniLM-L6-v2")
    ours = score(metric, SENTENCES, OUTPUTS)
    assert ours == pytest.approx(by_hand(metric.folder, lambda out: out.last_hidden_state[0].mean(0)), abs=1e-3)


def test_empty_and_over_long_outputs_are_counted(tmp_path):
    metric = metric_of("coherence", write_simcse(tmp_path))
    rows = metric.statistics(SENTENCES, ["", "", " le" * 511, " le" * 510, "a", "a"])
    assert metric.counts(rows.sum(0)) == {"pairs with an empty side": 2, "over-long": 1}
    assert [metric.aggregate(row) for row in rows] == pytest.approx([np.nan, 0, 0, 100, np.nan, 100], nan_ok=True)


def test_documents_are_needed(cpl, tmp_path):
    (text := tmp_path / "text.fr").write_text("Un.\nDeux.\n")
    options = {"metrics": "coherence", "metric_models": f"coherence={write_simcse(tmp_path / 'model')}"}
    assert "give --docs" in cpl.fails("eval", hyp=text, ref=text, **options, out=tmp_path / "out")


def test_a_checkpoint_without_the_pooling_layer_is_refused(tmp_path):
    with pytest.raises(UserError, match="lacks the weight pooler"):
        score(metric_of("coherence", write_simcse(tmp_path, add_pooling_layer=False)), SENTENCES, OUTPUTS)
