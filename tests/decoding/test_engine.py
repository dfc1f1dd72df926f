"""Greedy decoding and sampling, against transformers."""

from collections import Counter

import numpy as np
import pytest
import torch

from cpl_kernels.layers import can_pack
from cplcore.decoding.sampler import Sampling
from cplcore.decoding.scheduler import Request
from cplcore.runtime.errors import UserError
from tests.support.decoding import SENTENCES, generate, make_generator
from tests.support.oracle import Oracle, write_peft_adapter
from tests.support.tiny_models import SMOLLM, write_tiny_model


def assert_greedy_matches(generator, oracle, sentences, limit):
    prompts = [
        generator.prompter.prompt(sentence, condition) for sentence in sentences for condition in ("sent", "ctx")
    ]
    requests = [Request(tokens, limit, [None]) for tokens in generator.tokenizer.encode_prompts(prompts)]
    ours = [output for (output,) in generate(generator.engine(), requests)]
    assert [output.tokens for output in ours] == [oracle.greedy(prompt, limit) for prompt in prompts]
    assert [output.cut_off for output in ours] == [len(output.tokens) == limit for output in ours]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_greedy_equals_transformers_with_an_adapter_and_a_small_cache(tiny, tmp_path, family):
    adapter = write_peft_adapter(tiny(family), tmp_path)
    generator = make_generator(tiny(family), adapter=str(adapter), cache_gb=3e-4)
    assert_greedy_matches(generator, Oracle(tiny(family), adapter), SENTENCES[:3], 24)


@pytest.mark.slow
def test_greedy_equals_transformers_on_a_real_model():
    assert_greedy_matches(make_generator(SMOLLM), Oracle(SMOLLM), SENTENCES[1:2], 24)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_compiled_decoding_equals_transformers(tiny, device):
    torch.compiler.reset()
    generator = make_generator(tiny(), on=torch.device(device), compile=True, dtype="float32", cache_gb=3e-4)
    assert_greedy_matches(generator, Oracle(tiny()), SENTENCES[:4], 12)


@pytest.mark.gpu
def test_a_gpu_draws_the_cpus_samples(tiny):
    requests = [Request(np.arange(size, dtype=np.int32), 8, [size, size + 100, None]) for size in range(3, 30)]
    cpu, cuda = (
        make_generator(tiny(), on=torch.device(name), dtype="float32", compile=False) for name in ("cpu", "cuda")
    )
    same = [a == b for a, b in zip(generate(cpu.engine(), requests), generate(cuda.engine(), requests), strict=True)]
    assert sum(same) >= len(requests) - 1  # rounding may move one draw


@pytest.mark.parametrize("sampling", [Sampling(0.7), Sampling(1.3, top_k=20, top_p=0.8)], ids=str)
def test_sampled_frequencies_match_the_models_distribution(tiny, sampling):
    from scipy.stats import chisquare
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    prompt, oracle = np.arange(5, dtype=np.int32), Oracle(tiny())

    def distribution(tokens):
        scores = TemperatureLogitsWarper(sampling.temperature)(None, oracle.model(torch.tensor([tokens])).logits[:, -1])
        scores = TopPLogitsWarper(sampling.top_p or 1.0)(None, TopKLogitsWarper(sampling.top_k or 9999)(None, scores))
        return scores[0].detach().double().softmax(0).numpy()

    def assert_fits(tokens, probabilities):
        counts, expected = np.bincount(tokens, minlength=len(probabilities)), probabilities * len(tokens)
        assert not counts[probabilities == 0].any()
        bins = np.where(
            expected >= 5, np.arange(len(expected)), expected.argmin() if expected.min() else expected.argmax()
        )
        counts, expected = np.bincount(bins, counts), np.bincount(bins, expected)
        assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3

    engine = make_generator(tiny(), sampling).engine()
    engine.stop_ids = ()
    requests = [Request(prompt, 2, range(start, start + 50)) for start in range(0, 20_000, 50)]
    samples = [output.tokens for outputs in generate(engine, requests) for output in outputs]
    assert_fits([first for first, _ in samples], distribution(prompt.tolist()))
    ((commonest, _),) = Counter(first for first, _ in samples).most_common(1)
    assert_fits([second for first, second in samples if first == commonest], distribution([*prompt, commonest]))


def test_an_id_without_a_token_is_never_produced(tmp_path):
    generator = make_generator(write_tiny_model(tmp_path, "qwen3", spare_rows=2000), Sampling(5.0))
    (outputs,) = generate(generator.engine(), [Request(np.arange(5, dtype=np.int32), 50, [None, 1, 2])])
    assert {token for output in outputs for token in output.tokens} <= set(generator.tokenizer.known_ids)


def test_logits_that_are_not_finite_are_an_error(tiny):
    engine = make_generator(tiny("llama")).engine()
    engine.model.head[7] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        generate(engine, [Request(np.arange(3, dtype=np.int32), 2, [None])])


def test_the_end_of_turn_token_stops_decoding_though_it_is_not_eos(tiny):
    generator = make_generator(tiny("llama"))
    request = Request(np.arange(9, dtype=np.int32), 10, [None])
    tokens = generate(generator.engine(), [request])[0][0].tokens
    head = generator.engine().model.head
    head[generator.tokenizer.end_of_turn] = 1.01 * head[tokens[3]]
    assert generate(generator.engine(), [request]) == [[(tokens[: tokens.index(tokens[3])], False)]]


@pytest.mark.parametrize(("dtype", "merged"), [("float32", True), ("bfloat16", False)])
def test_the_adapter_is_merged_only_in_float32(tiny, tmp_path, dtype, merged):
    generator = make_generator(tiny(), adapter=str(write_peft_adapter(tiny(), tmp_path)), dtype=dtype)
    assert (generator.engine().model.layers[0].qkv.lora is None) == merged


def test_packed_weights_are_dropped_so_that_a_change_shows(tiny):
    engine, seen = make_generator(tiny("llama")).engine(), []
    requests, projection = [Request(np.arange(9, dtype=np.int32), 6, [None] * 3)], engine.model.layers[0].down
    with projection.register_forward_pre_hook(lambda module, _: seen.append(module.packed is not None)):
        before = generate(engine, requests)
    assert set(seen) == {can_pack(projection.weight)} and projection.packed is None
    projection.weight.mul_(-9)
    assert generate(engine, requests) != before
