"""What the tests of the optional metrics share."""

import pytest
import torch

from cplcore.corpus.corpus import place_in_documents
from cplcore.corpus.formats.segment import Segment
from cplcore.metrics import model_slot
from cplcore.metrics.loading import load_metric
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricSettings
from tests.support.commands import read_jsonl
from tests.support.tiny_models import DEMO

ROWS = read_jsonl(DEMO["test"])[:6]
SENTENCES = place_in_documents(Segment("ab"[n // 4], row["src"], row["ref"]) for n, row in enumerate(ROWS))
OUTPUTS = [row["ref"][3 * n :] for n, row in enumerate(ROWS)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def metric_of(name, model, device="cpu", **options):
    return load_metric(name, MetricSettings(metric_models=[f"{model_slot(name)}={model}"], **options), Ranks(device))


def score(metric, sentences, outputs):
    return metric.aggregate(metric.statistics(sentences, outputs).sum(0))


def randomised(model, deviation=0.3):
    """Weights large enough that a wrong mask, bias or norm shows in the result."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_(float("norm" in name.lower() and name.endswith("weight")), deviation, generator=generator)
    return model.eval()
