import pytest
import torch

from cplcore.seq2seq.network import Seq2SeqKVCache


@pytest.fixture
def cached_states(monkeypatch):
    """Record every decoding step's hidden states. KV caches start as NaN, so that reading an unwritten slot shows."""
    states, create, step = [], Seq2SeqKVCache.__init__, Seq2SeqKVCache.step

    def poisoned(cache, *arguments):
        create(cache, *arguments)
        for layer in cache.layers:
            layer.fill_(torch.nan)

    monkeypatch.setattr(Seq2SeqKVCache, "__init__", poisoned)
    monkeypatch.setattr(Seq2SeqKVCache, "step", lambda *arguments: states.append(step(*arguments)) or states[-1])
    return states
