"""The decoder's packed pass, against transformers one sequence at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cplcore.model.network import PackedPass
from cplcore.model.packing import Completion, PackedBatch
from tests.support.library import assert_logprobs_match, decoder_of
from tests.support.oracle import Oracle
from tests.support.tiny_models import FAMILIES, SMOLLM, write_tiny_model

CPU = torch.device("cpu")


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_equal_transformers(tiny, family):
    assert_logprobs_match(tiny(family))


def test_logprobs_of_a_real_model_equal_transformers():
    assert_logprobs_match(SMOLLM, sentences=1)


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"num_key_value_heads": 4, "rope_scaling": None, "spare_rows": 37},
    ],
    ids=["biases", "linear rope", "plain heads and spare rows"],
)
def test_other_shapes_of_llama(tmp_path, changes):
    assert_logprobs_match(write_tiny_model(tmp_path, "llama", **changes))


token_runs = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=6).map(lambda run: np.array(run, np.int32))
completion_lists = st.lists(st.builds(Completion, token_runs, token_runs), min_size=1, max_size=10)


@pytest.fixture(scope="module")
def network_and_oracle(tiny):
    return decoder_of(tiny()), Oracle(tiny())


@given(completions=completion_lists, tile_rows=st.sampled_from([3, 96]))
def test_any_pack_scores_as_its_sequences_do_alone(network_and_oracle, completions, tile_rows):
    network, oracle = network_and_oracle
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr("cpl_kernels.attention.reference._CPU_TILE_ROWS", tile_rows)
        ours = PackedPass(network)(PackedBatch(completions, CPU)).sum(1)
        expected = [oracle.logprobs_of_ids(prompt.tolist(), answer.tolist()).sum() for prompt, answer in completions]
    torch.testing.assert_close(ours.double(), torch.stack(expected), atol=1e-4, rtol=0)


def test_only_scored_rows_reach_the_last_mlp_and_the_head(network_and_oracle):
    network, _ = network_and_oracle
    prompt = np.arange(20, dtype=np.int32)
    batch = PackedBatch([Completion(prompt, prompt[:3]), Completion(prompt, prompt[[0, 7]])], CPU)
    seen = []
    with network.layers[-1].down.register_forward_hook(lambda _, inputs, output: seen.append(len(output))):
        PackedPass(network)(batch)
    assert (len(batch.tree.tokens), len(batch.targets), seen) == (22, 4, [4])
