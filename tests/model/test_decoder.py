import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cplcore.model.model import Model
from cplcore.model.network import PackedPass
from cplcore.model.packing import Completion, PackedBatch
from cplcore.runtime.errors import UserError
from tests.support.library import decoder_of
from tests.support.oracle import Oracle, example_pairs
from tests.support.tiny_models import FAMILIES, SMOLLM, write_tiny_model

CPU = torch.device("cpu")


def assert_logprobs_match(folder, adapter=None, sentences=3):
    model, oracle = Model(folder, adapter, device="cpu"), Oracle(folder, adapter)
    texts = [(p[f"{side}_prompt"], p[side]) for p in example_pairs(sentences) for side in ("chosen", "rejected")]
    prompts, answers = zip(*texts, strict=True)
    completions = list(
        map(Completion, model.tokenizer.encode_prompts(prompts), model.tokenizer.encode_answers(answers))
    )
    with torch.no_grad():
        ours = PackedPass(model.training_network())(PackedBatch(completions, CPU))
        for row, text in zip(ours, texts, strict=True):
            expected = oracle.logprobs(*text)
            torch.testing.assert_close(row[: len(expected)].double(), expected, atol=1e-4, rtol=0)
            assert not row[len(expected) :].any()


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


def test_the_llama_fixture_is_sharded(tiny):
    assert len(list(tiny("llama").glob("model-*.safetensors"))) > 1


token_runs = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=6).map(lambda run: np.array(run, np.int32))
completion_lists = st.lists(st.builds(Completion, token_runs, token_runs), min_size=1, max_size=10)


@pytest.fixture(scope="module")
def model_and_oracle(tiny):
    return decoder_of(tiny()), Oracle(tiny())


@given(completions=completion_lists, tile_rows=st.sampled_from([3, 96]))
def test_any_pack_scores_as_its_sequences_do_alone(model_and_oracle, completions, tile_rows):
    model, oracle = model_and_oracle
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr("cpl_kernels.attention.reference._CPU_TILE_ROWS", tile_rows)
        ours = PackedPass(model)(PackedBatch(completions, CPU)).sum(1)
        expected = [oracle.logprobs_of_ids(prompt.tolist(), answer.tolist()).sum() for prompt, answer in completions]
    torch.testing.assert_close(ours.double(), torch.stack(expected), atol=1e-4, rtol=0)


def test_only_scored_rows_reach_the_last_mlp_and_the_head(model_and_oracle):
    model, _ = model_and_oracle
    prompt = np.arange(20, dtype=np.int32)
    batch = PackedBatch([Completion(prompt, prompt[:3]), Completion(prompt, prompt[[0, 7]])], CPU)
    seen = []
    with model.layers[-1].down.register_forward_hook(lambda _, inputs, output: seen.append(len(output))):
        PackedPass(model)(batch)
    assert (len(batch.tree.tokens), len(batch.targets), seen) == (22, 4, [4])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "unsupported architecture GPT2LMHeadModel"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "unsupported architecture"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"rope_scaling": {"type": "longrope", "factor": 4}}, "RoPE scaling 'longrope'"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \[48, 32\]"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "no place for the checkpoint's model.layers.1"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(tiny, tmp_path, changes, message):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    with pytest.raises(UserError, match=message):
        decoder_of(folder)


def test_truncated_weights_are_named(tiny, tmp_path):
    weights = shutil.copytree(tiny(), tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(UserError, match=r"model\.safetensors: not a whole"):
        decoder_of(weights.parent)
