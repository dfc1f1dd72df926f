from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cplcore.corpus.corpus import place_in_documents
from cplcore.corpus.formats.segment import Segment
from cplcore.decoding.cache import bytes_per_position
from cplcore.decoding.engine import Request
from cplcore.decoding.generator import Generator
from cplcore.decoding.sampler import Sampler, Sampling, draw
from cplcore.decoding.settings import DecodeSettings
from cplcore.model.model import Model
from cplcore.runtime.errors import UserError
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from tests.commands import read_jsonl
from tests.oracle import Oracle, write_peft_adapter
from tests.tiny_models import DEMO, SMOLLM, write_tiny_model

CPU = torch.device("cpu")
ROWS = read_jsonl(DEMO["test"])
SENTENCES = place_in_documents(Segment(row["doc"], row["src"], row["ref"]) for row in ROWS)
IN_MEMORY = Journal(None, Ranks("cpu"))


def make_generator(model, sampling=None, on=CPU, **options):
    decoding = {name: options.pop(name) for name in DecodeSettings.model_fields if name in options}
    loaded = Model(model, src_lang="en", tgt_lang="fr", device=on.type, **options)
    return Generator(loaded, DecodeSettings(**decoding), sampling)


def generate(engine, requests):
    outputs = dict(engine.generate(requests))
    return [outputs[number] for number in range(len(requests))]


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


@settings(max_examples=25)
@given(st.lists(requests, min_size=1, max_size=8), st.integers(1, 400))
def test_an_output_does_not_depend_on_its_batch_or_the_cache(engine, batch, positions):
    engine.cache_bytes = positions * bytes_per_position(engine.model.config, torch.float32)
    alone = [[generate(engine, [request._replace(seeds=[seed])])[0][0] for seed in request.seeds] for request in batch]
    assert generate(engine, batch) == alone


def test_prompts_are_read_once_and_finished_outputs_make_room(engine):
    batch = [
        Request(np.arange(first, first + 30, dtype=np.int32), 20, range(4 * first, 4 * first + 4)) for first in range(9)
    ]
    engine.cache_bytes = 3 * batch[0].positions * bytes_per_position(engine.model.config, torch.float32)
    passes = []
    with engine.model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0]))):
        outputs = [output for own in generate(engine, batch) for output in own]
    assert sum(passes) == 9 * 30 + sum(len(output.tokens) - output.cut_off for output in outputs)
    assert passes[0] == 3 * 30 and 30 in passes  # the budget holds three prompts, and a later one entered alone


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


def test_the_extremes_of_the_random_numbers_draw_only_possible_tokens():
    logits = torch.full((2, 11), -torch.inf).index_fill_(1, torch.tensor([4, 7]), 0)
    uniforms = torch.tensor([[0.0] * 2, [np.nextafter(1, 0)] * 2], dtype=torch.float64)
    assert draw(logits, uniforms, Sampling()).tolist() == [4, 7]


def test_an_id_without_a_token_is_never_produced(tmp_path):
    generator = make_generator(write_tiny_model(tmp_path, "qwen3", spare_rows=2000), Sampling(5.0))
    (outputs,) = generate(generator.engine(), [Request(np.arange(5, dtype=np.int32), 50, [None, 1, 2])])
    assert {token for output in outputs for token in output.tokens} <= set(generator.tokenizer.known_ids)
    with_a_gap = Sampler(torch.tensor([[0.0], [9.0], [1.0]]), np.array([0, 2]), Sampling())
    assert with_a_gap(torch.ones(2, 1), [None, np.array([0.5, 0.5])]) == [2, 2]


def test_logits_that_are_not_finite_are_an_error():
    with pytest.raises(UserError, match="not finite"):
        Sampler(torch.ones(3, 1), np.arange(3), Sampling())(torch.tensor([[1.0], [torch.nan]]), [None, np.zeros(2)])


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
    assert [generator.task(sentence, "ctx").limit for sentence in (short, long)] == [33, 52]
    assert [output.cut_off for output in generator.translate([short, long], "sent", IN_MEMORY)] == [True, True]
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
    ours = generator.translate(sentences, "ctx", IN_MEMORY)
    assert [output.text.split() for output in ours] == [text.split() for text in expected]
    assert [segment.ref for segment in sentences[0].document] == [row["ref"] for row in ROWS[:4]]
    assert f"[French]:{ROWS[0]['ref']}\n{ROWS[1]['ref']}\n" in generator.prompter.prompt(sentences[2], "ctx")
