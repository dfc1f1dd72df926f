"""BLEU's tokenizers. The texts are model-written, and a small SentencePiece model stands for the download."""

import io

import pytest
import sacrebleu
import sentencepiece

from cplcore import score
from cplcore.metrics.surface import SurfaceMetric
from cplcore.prompts.vocabulary import load_vocabulary
from cplcore.runtime.errors import UserError
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricSettings
from tests.support.commands import write_jsonl
from tests.support.evaluation import scores_in
from tests.support.tiny_comet import TEXTS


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


@pytest.mark.parametrize(
    ("language", "reference", "tokenizer"),
    [
        ("th", "ฉันชอบกินข้าวผัด", "char"),
        ("Lao", "ຂ້ອຍມັກກິນເຂົ້າ", "char"),
        ("khm_Khmr", "ខ្ញុំចូលចិត្តបាយ", "char"),
        ("my", "ထမင်းစားချင်တယ်", "char"),
        ("shn", "ၵိၼ်ၶဝ်ႈယဝ်ႉ", "char"),
        ("dz", "བཀྲ་ཤིས་བདེ་ལེགས", "char"),
        ("yue", "我好鍾意食炒飯", "zh"),
        ("zh-TW", "我很喜歡吃炒飯", "zh"),
        ("th-Latn", "chan chop kin khao phat mak", "13a"),
        ("hi", "मुझे तले हुए चावल पसंद हैं", "13a"),
    ],
)
def test_the_tokenizer_fits_the_script(tmp_path, language, reference, tokenizer):
    data = write_jsonl(tmp_path / "test.jsonl", [{"src": "I like rice.", "ref": reference}])
    score([reference[:-1]], data, metrics="bleu", src_lang="en", tgt_lang=language, out=tmp_path)
    reported = scores_in(tmp_path)["systems"]["output"]["bleu"]
    expected = sacrebleu.corpus_bleu([reference[:-1]], [[reference]], tokenize=tokenizer).score
    assert (
        reported["score"] == pytest.approx(expected) and expected > 50 and f"tok:{tokenizer}|" in reported["signature"]
    )
