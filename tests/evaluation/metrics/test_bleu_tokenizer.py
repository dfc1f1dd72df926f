"""sacrebleu's SentencePiece tokenizers, with a small model in the place of the download."""

import io

import pytest
import sentencepiece

from cplcore.evaluation.metrics.surface import SurfaceMetric
from cplcore.evaluation.settings import MetricSettings
from cplcore.prompts.vocabulary import load_vocabulary
from cplcore.runtime.errors import UserError
from cplcore.runtime.ranks import Ranks
from tests.evaluation.metrics.tiny_comet import TEXTS


def test_a_half_downloaded_model_is_named(tmp_path, monkeypatch):
    model = io.BytesIO()
    sizes = {"vocab_size": 300, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS), model_writer=model, **sizes)
    whole, path = model.getvalue(), tmp_path / "models/flores200sacrebleuspm"
    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_spm.SACREBLEU_DIR", str(tmp_path))
    path.parent.mkdir()
    path.write_bytes(whole)
    assert "tok:flores200" in SurfaceMetric("bleu", MetricSettings(bleu_tokenizer="flores200"), Ranks()).signature
    for size in (0, *range(1000, 1030), len(whole) // 2):  # one of these ends between two pieces
        path.write_bytes(whole[:size])
        with pytest.raises(UserError, match=r"flores200sacrebleuspm: .* half downloaded; delete it"):
            SurfaceMetric("bleu", MetricSettings(bleu_tokenizer="flores200"), Ranks())
        (tmp_path / "tokenizer.model").write_bytes(whole[:size])
        with pytest.raises(UserError, match="cut off"):
            load_vocabulary(tmp_path, {})
