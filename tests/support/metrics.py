"""Sentences to score, and small random models for the metrics that need one."""

import pytest
import torch

from benchmarks.support.comet import unigram_tokenizer, write_encoder
from cplcore.corpus.corpus import Segment, place_in_documents
from cplcore.metrics import metric_model_key
from cplcore.metrics.loading import load_metric
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricSettings
from tests.support.commands import read_jsonl
from tests.support.tiny_comet import TEXTS
from tests.support.tiny_models import DEMO

ROWS = read_jsonl(DEMO["test"])[:6]
SENTENCES = place_in_documents(Segment("ab"[n // 4], row["src"], row["ref"]) for n, row in enumerate(ROWS))
OUTPUTS = [row["ref"][3 * n :] for n, row in enumerate(ROWS)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_metric(name, model, device="cpu", **options):
    settings = MetricSettings(metric_models=[f"{metric_model_key(name)}={model}"], **options)
    return load_metric(name, settings, Ranks(device))


def score(metric, sentences, outputs):
    return metric.aggregate(metric.statistics(sentences, outputs).sum(0))


def randomised(model, deviation=0.3):
    """Give the model weights so large that a wrong mask, bias or norm shows in the result."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_(float("norm" in name.lower() and name.endswith("weight")), deviation, generator=generator)
    return model.eval()


NLLB_LANGUAGES = [
    *("eng_Latn", "fra_Latn", "arb_Arab", "arb_Latn", "ary_Arab", "zho_Hans", "zho_Hant", "yue_Hant"),
    *("kor_Hang", "swh_Latn", "nob_Latn", "nno_Latn", "bho_Deva", "lvs_Latn", "ltg_Latn"),
]


def write_tiny_nllb(folder, languages=NLLB_LANGUAGES):
    from transformers import M2M100Config, M2M100ForConditionalGeneration, PreTrainedTokenizerFast

    core = unigram_tokenizer(TEXTS)
    core.add_special_tokens(languages)
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    shape = {"layers": 3, "attention_heads": 2, "ffn_dim": 24}
    shape = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in shape.items()}
    config = M2M100Config(core.get_vocab_size(), max_position_embeddings=64, d_model=16, **shape)
    randomised(M2M100ForConditionalGeneration(config)).save_pretrained(folder)
    return folder


def write_simcse(folder, **settings):
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.from_pretrained(write_encoder(folder, TEXTS, hidden=16, layers=2, heads=2))
    randomised(AutoModel.from_config(config, **settings)).save_pretrained(folder)
    return folder
