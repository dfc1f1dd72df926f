import pytest
import torch

from cplcore.decoding.batch import Batch


@pytest.fixture
def poisoned_batches(monkeypatch):
    """The batches made during the test. Each one's cache starts as NaN, so that reading an unwritten slot shows."""
    batches, create = [], Batch.__init__

    def create_poisoned(batch, *arguments):
        create(batch, *arguments)
        batches.append(batch)
        for layer in batch.cache.layers:
            layer.fill_(torch.nan)

    monkeypatch.setattr(Batch, "__init__", create_poisoned)
    return batches
