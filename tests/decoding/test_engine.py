from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpl_kernels.layers import can_pack
from cplcore.corpus.corpus import place_in_documents
from cplcore.corpus.formats.segment import Segment
from cplcore.decoding.cache import KeyValueCache, bytes_per_row
from cplcore.decoding.engine import CPU_PACE
from cplcore.decoding.outputs import Request
from cplcore.decoding.sampler import Sampling
from cplcore.runtime.errors import UserError
from tests.support.decoding import IN_MEMORY, LIKE_A_GPU, ROWS, SENTENCES, generate, make_generator
from tests.support.oracle import Oracle, write_peft_adapter
from tests.support.tiny_models import DEMO, SMOLLM, write_tiny_model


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
    assert_greedy_matches(generator, Oracle(tiny(family), adapter), SENTENCES[:5], 24)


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


@pytest.fixture(scope="module")
def engine(tiny):
    engine = make_generator(tiny(), Sampling(0.9)).engine()
    engine.stop_ids = range(0, 500, 7)  # so that outputs end at many lengths
    return engine


requests = st.builds(
    Request,
    st.lists(st.integers(0, 2), min_size=1, max_size=40).map(lambda tokens: np.array(tokens, np.int32)),
    st.integers(1, 12),
    st.lists(st.none() | st.integers(0, 99), min_size=1, max_size=4),
)


def with_cache_of(rows, engine, pace=CPU_PACE):
    engine.cache_bytes, engine.pace = rows * bytes_per_row(engine.model.config, torch.float32), pace
    return engine


@settings(max_examples=25)
@given(st.lists(requests, min_size=1, max_size=8), st.integers(1, 400), st.sampled_from([CPU_PACE, LIKE_A_GPU]))
def test_an_output_does_not_depend_on_its_batch_the_cache_or_the_pace(engine, batch, rows, pace):
    with_cache_of(999, engine)
    alone = [[generate(engine, [request._replace(seeds=[seed])])[0][0] for seed in request.seeds] for request in batch]
    assert generate(with_cache_of(rows, engine, pace), batch) == alone


def test_a_prompt_may_have_more_samples_than_a_batch_has_lanes(engine):
    batch = [Request(np.arange(size, dtype=np.int32), 5, range(11)) for size in (1, 4)]
    assert generate(with_cache_of(999, engine, LIKE_A_GPU), batch) == generate(with_cache_of(999, engine), batch)


def test_no_unwritten_row_is_read_and_every_row_comes_back(engine, monkeypatch):
    batch = [Request(np.arange(size, dtype=np.int32), 9, [size, None]) for size in range(1, 12)]
    expected, caches, create = generate(with_cache_of(999, engine), batch), [], KeyValueCache.__init__

    def poisoned(cache, *arguments):
        create(cache, *arguments)
        caches.append(cache)
        for layer in cache.states.layers:
            layer.fill_(torch.nan)

    monkeypatch.setattr(KeyValueCache, "__init__", poisoned)
    assert generate(with_cache_of(90, engine, LIKE_A_GPU), batch) == expected
    assert [sorted(cache.take(cache.free)) for cache in caches] == [list(range(1, 91))]


def passes_over(batch, engine):
    passes = []
    with engine.model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0]))):
        return [output for own in generate(engine, batch) for output in own], passes


def test_prompts_are_read_once_and_finished_outputs_make_room(engine):
    batch = [
        Request(np.arange(first, first + 30, dtype=np.int32), 20, range(4 * first, 4 * first + 4)) for first in range(9)
    ]
    outputs, passes = passes_over(batch, with_cache_of(3 * (29 + 4 * 20), engine))
    assert sum(passes) == 9 * 29 + sum(len(output.tokens) + (not output.cut_off) for output in outputs)
    assert passes[0] == 3 * 29 and 29 in passes  # the cache holds three prompts, and a later one entered alone
    assert max(size for size in passes if size < 29) == 12


def test_a_start_that_prompts_share_is_computed_once_wherever_they_stand(engine):
    batch = [Request(np.array([n % 2] * 40 + [n, n, 0], np.int32), 1, [None]) for n in range(2, 10)]
    _, passes = passes_over(batch, with_cache_of(999, engine, CPU_PACE._replace(prefill_rows=52)))
    assert passes == [40 + 4 * 2] * 2 + [8]


@pytest.mark.parametrize(
    "sampling", [Sampling(0.7), Sampling(1.3, top_k=5), Sampling(0.7, top_p=0.6), Sampling(1.0, 20, 0.8)], ids=str
)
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
    batch = [Request(prompt, 2, range(start, start + 50)) for start in range(0, 20_000, 50)]
    samples = [output.tokens for own in generate(engine, batch) for output in own]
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


def test_the_cap_follows_the_source_and_is_counted(tiny, caplog, monkeypatch):
    from cplcore.runtime.errors import log

    monkeypatch.setattr(log, "handlers", [caplog.handler])
    generator = make_generator(tiny(), length_ratio=0.5)
    short, long = place_in_documents([Segment("d", "@@", None), Segment("d", "@" * 40, None)])
    assert [task.request.limit for task in generator.tasks([(short, "ctx", (1,)), (long, "ctx", (1,))])] == [33, 52]
    assert [output.cut_off for output in generator.translate([short, long], ["sent"], IN_MEMORY)["sent"]] == [
        True,
        True,
    ]
    assert "2 of 2 outputs hit the length cap" in caplog.text


def test_with_target_context_batched_decoding_equals_one_sentence_at_a_time(tiny):
    generator = make_generator(tiny(), source_before=1, target_before=2, source_after=1, max_new_tokens=6)
    sentences, oracle, expected = SENTENCES[:7], Oracle(tiny()), []
    for sentence in sentences:
        sources = ["", *(segment.src for segment in sentence.document), ""]
        earlier = [text for text in expected[len(expected) - min(2, sentence.index) :] if text]
        prompt = (
            f"[English]:{sources[sentence.index]}\n[French]:{chr(10).join(earlier)}\n"
            f"[English, what follows]:{sources[sentence.index + 2]}\n"
            f"Given the provided context, translate the following English sentence to French.\n[English]:{sentence.src}"
        )
        expected.append(" ".join(filter(None, map(str.strip, oracle.greedy_text(prompt, 6).splitlines()))))
    ours = generator.translate(sentences, ["sent", "ctx"], IN_MEMORY)["ctx"]
    assert [output.text.split() for output in ours] == [text.split() for text in expected]
    assert [segment.ref for segment in sentences[0].document] == [row["ref"] for row in ROWS[:4]]
    assert f"[French]:{ROWS[0]['ref']}\n{ROWS[1]['ref']}\n" in generator.prompter.prompt(sentences[2], "ctx")


def test_a_prompt_too_long_for_the_cache_comes_last_and_names_the_option(cpl, tiny, tmp_path, monkeypatch):
    job = {"model": tiny(), "data": DEMO["test"], "src_lang": "en", "tgt_lang": "fr", "max_new_tokens": 4}
    cpl("translate", **job, out=tmp_path / "roomy.txt")
    generator = make_generator(tiny())
    lengths = sorted(len(task.request.prompt) for task in generator.tasks([(s, "ctx", (1,)) for s in SENTENCES]))
    job["cache_gb"] = (lengths[-3] + 3.5) * bytes_per_row(generator.model.config, torch.float32) / 2**30
    create = KeyValueCache.__init__

    def little_memory(cache, model, rows):
        create(cache, model, rows if rows < lengths[-1] else 2**40)

    with monkeypatch.context() as patch:
        patch.setattr(KeyValueCache, "__init__", little_memory)
        assert "out of memory: lower --cache-gb" in cpl.fails("translate", **job, out=tmp_path / "tight.txt")
    printed = cpl("translate", **job, out=tmp_path / "tight.txt").err
    assert "10 of 12 were already done" in printed and printed.count("too long for the cache") == 1
    assert (tmp_path / "tight.txt").read_text() == (tmp_path / "roomy.txt").read_text()


def test_packed_weights_are_dropped_so_that_a_change_shows(tiny):
    engine, seen = make_generator(tiny("llama")).engine(), []
    batch, projection = [Request(np.arange(9, dtype=np.int32), 6, [None] * 3)], engine.model.layers[0].down
    with projection.register_forward_pre_hook(lambda module, _: seen.append(module.packed is not None)):
        before = generate(engine, batch)
    assert set(seen) == {can_pack(projection.weight)} and projection.packed is None
    projection.weight.mul_(-9)
    assert generate(engine, batch) != before
