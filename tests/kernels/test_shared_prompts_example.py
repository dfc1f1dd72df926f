"""examples/shared_prompts.py gives what the same model gives on each sequence alone."""

import copy
from functools import partial

import pytest
import torch

from cpl_kernels import tree_attention
from tests.kernels.helpers import ROOT, assert_close

transformers = pytest.importorskip("transformers")
from examples import shared_prompts  # noqa: E402

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50, "head_dim": 16}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 7},
}
PROMPTS = [[1, 2, 3, 4, 5, 6, 7], [1, 2, 9, 9]]
COMPLETIONS = [(prompt, answer) for prompt in PROMPTS for answer in ([11, 12, 13], [11, 12, 14, 15], [20], [20])]


def one_at_a_time(model, completions):
    sums = []
    for prompt, answer in completions:
        logits = model(torch.tensor([prompt + answer], device=model.device)).logits[0, len(prompt) - 1 : -1]
        sums.append(logits.log_softmax(1)[range(len(answer)), answer].sum())
    return torch.stack(sums)


@pytest.mark.parametrize("family", FAMILIES)
def test_equal_values_and_gradients(where, monkeypatch, family):
    monkeypatch.setattr(shared_prompts, "tree_attention", partial(tree_attention, backend=where.backend))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE, **FAMILIES[family])
    plain = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(where.device)
    shared = copy.deepcopy(plain)
    shared.set_attn_implementation("tree")
    results = []
    for model, score in ((shared, shared_prompts.answer_logprobs), (plain.double(), one_at_a_time)):
        sums = score(model, COMPLETIONS)
        (sums * where.randn(len(sums))).sum().backward()
        results.append([sums.detach(), *(weight.grad for weight in model.parameters())])
    assert_close(*results, 5e-5)


def test_it_is_short_and_runs(tiny, monkeypatch, capsys):
    assert len((ROOT / "examples/shared_prompts.py").read_text().splitlines()) < 60
    monkeypatch.setattr("sys.argv", ["", str(tiny())])
    shared_prompts.main()
    assert capsys.readouterr().out.count("geschlossen") == 2
