"""Beam search, against that of transformers."""

import json
from functools import partial

import numpy as np
import pytest
import torch

from cplcore import Model, Translator, UserError, evaluate, translate
from cplcore.decoding.cache import KeyValueCache, bytes_per_row
from cplcore.decoding.engine import CPU_PACE
from cplcore.decoding.outputs import Decoded, Request
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from tests.decoding.test_graphs import Recording
from tests.decoding.test_translate import flat
from tests.support.commands import write_jsonl
from tests.support.decoding import LIKE_A_GPU, ROWS, SENTENCES, generate, make_generator
from tests.support.evaluation import lines_of, scores_in
from tests.support.oracle import Oracle, write_peft_adapter
from tests.support.threaded_ranks import on_ranks
from tests.support.tiny_models import DEMO, SMOLLM, write_tiny_model
from tests.support.triton_on_a_cpu import INTERPRETED

OPTIONS = {"src_lang": "en", "tgt_lang": "fr", "device": "cpu"}


def searched(oracle, request, stops, **how):
    ids = torch.tensor([list(request.prompt)]).long()
    how |= {"num_beams": len(request.seeds), "max_new_tokens": request.limit, "eos_token_id": list(stops)}
    output = oracle.model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **how)
    *tokens, last = output[0, ids.shape[1] :].tolist()
    return [Decoded(tokens, False) if last in stops else Decoded([*tokens, last], True)]


def random_requests(count, beams):
    chance = np.random.default_rng(beams)
    return [
        Request(chance.integers(1, 400, 1 + 2 * number, np.int32), 1 + 5 * number % 16, [None] * beams)
        for number in range(count)
    ]


def beam_engine(folder, stops, **options):
    generator = make_generator(folder, **options)
    generator.beams = 2
    engine = generator.engine()
    engine.stop_ids = stops
    return engine


@pytest.mark.parametrize(
    ("family", "beams", "stops", "has_adapter"),
    [
        ("qwen3", 4, range(0, 500, 6), False),
        ("llama", 2, range(0, 500, 9), True),
        ("gemma2", 3, range(0, 500, 6), True),  # a window and soft caps
        ("cohere2", 9, range(0, 500, 12), False),  # scaled logits, and more beams than the small batch has lanes
    ],
)
def test_many_prompts_in_a_small_cache_equal_transformers(tmp_path, monkeypatch, family, beams, stops, has_adapter):
    folder = write_tiny_model(tmp_path / "model", family, tie_word_embeddings=False)  # a tied Gemma repeats one token
    adapter = str(write_peft_adapter(folder, tmp_path / "adapter")) if has_adapter else None
    oracle, batch = Oracle(folder, adapter), random_requests(16, beams)
    expected = [searched(oracle, request, stops) for request in batch]
    assert len({len(own.tokens) for (own,) in expected if not own.cut_off}) > 2
    assert any(own.cut_off for (own,) in expected)
    caches, create = [], KeyValueCache.__init__

    def poisoned(cache, *arguments):
        create(cache, *arguments)
        caches.append(cache)
        for layer in cache.states.layers:
            layer.fill_(torch.nan)

    monkeypatch.setattr(KeyValueCache, "__init__", poisoned)
    engine, rows = beam_engine(folder, stops, adapter=adapter), 3 * (30 + 16 * beams)
    engine.cache_bytes = rows * bytes_per_row(engine.model.config, torch.float32)
    for engine.pace in (CPU_PACE, LIKE_A_GPU):
        assert generate(engine, batch) == expected
    assert [sorted(cache.take(cache.free)) for cache in caches] == [list(range(1, rows + 1))] * 2


def test_the_search_stops_when_that_of_transformers_does(tiny):
    """The rule can end a search whose best output is still to come. Up to then, no prompt is read twice."""
    stops, oracle = range(0, 500, 4), Oracle(tiny())
    engine, changed = beam_engine(tiny(), stops), 0
    for request in random_requests(10, 3):
        request, ours, theirs = request._replace(limit=30), [], []
        with engine.model.register_forward_pre_hook(lambda _, inputs, ours=ours: ours.append(len(inputs[0]))):
            (outputs,) = generate(engine, [request])
        with oracle.model.register_forward_pre_hook(lambda *_, theirs=theirs: theirs.append(3)):
            assert outputs == searched(oracle, request, stops)
        assert sum(ours) == len(request.prompt) - 1 + sum(theirs)
        changed += outputs != searched(oracle, request, stops, early_stopping="never")
    assert changed


def test_ids_without_a_token_are_never_chosen_but_count_in_the_softmax(tmp_path):
    folder, stops, batch = write_tiny_model(tmp_path, "qwen2", spare_rows=300), range(0, 500, 6), random_requests(8, 3)
    oracle = Oracle(folder)
    spare = list(range(len(oracle.tokenizer), oracle.model.config.vocab_size))
    expected = [searched(oracle, request, stops, suppress_tokens=spare) for request in batch]
    assert generate(beam_engine(folder, stops), batch) == expected


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=INTERPRETED), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_replayed_triton_steps_equal_transformers(tiny, device):
    stops, oracle = range(0, 500, 30), Oracle(tiny())
    batch = [request._replace(limit=7) for request in random_requests(2, 2)]
    engine = beam_engine(tiny(), stops, on=torch.device(device), backend="triton", dtype="float32")
    capture, graphs = engine.capture or Recording, []
    engine.pace, engine.capture = LIKE_A_GPU, lambda *arguments: graphs.append(capture(*arguments)) or graphs[-1]
    assert generate(engine, batch) == [searched(oracle, request, stops) for request in batch]
    assert graphs and (device == "cuda" or graphs[0].replays > 1)


def test_the_host_reads_the_device_once_a_burst(tiny, monkeypatch):
    engine = beam_engine(tiny(), ())
    cache, (request,) = KeyValueCache(engine.model, 99), random_requests(1, 3)
    batch, lanes = engine._new_batch(cache, 8, 3), engine._new_lanes(0, request, cache)
    for name, value in vars(batch).items():
        if isinstance(value, torch.Tensor):
            setattr(batch, name, value.to("meta"))  # whose values cannot be read
    batch.device = torch.device("meta")
    batch.load([lanes], 5)
    assert batch.outcome(3).is_meta
    batch.advance()


def test_logits_that_are_not_finite_are_an_error(tiny):
    engine = beam_engine(tiny(), ())
    engine.sampler.head = engine.sampler.head.detach().index_fill(0, torch.tensor(9), torch.nan)
    with pytest.raises(UserError, match="not finite"):
        generate(engine, random_requests(2, 2))


@pytest.mark.slow
def test_a_real_model_equals_transformers():
    oracle, source = Oracle(SMOLLM), ROWS[1]["src"]
    prompt = oracle.prompt_ids(make_generator(SMOLLM).prompter.prompt(SENTENCES[1], "sent"))
    ((tokens, _),) = searched(oracle, Request(prompt, 24, [None] * 4), [oracle.end_of_turn])
    translator = Translator(SMOLLM, **OPTIONS, max_new_tokens=24, beams=4)
    assert translator.translate([source], condition="sent") == [flat(oracle.tokenizer.decode(tokens))]


def test_the_commands_and_the_translator_equal_transformers(cpl, tiny, tmp_path):
    folder, rows = tiny(terse=True), ROWS[:5]
    oracle, prompter, options = Oracle(folder), make_generator(folder).prompter, OPTIONS | {"max_new_tokens": 5}
    stops = [*json.loads((folder / "generation_config.json").read_text())["eos_token_id"], oracle.end_of_turn]
    job = {"model": folder, "data": write_jsonl(tmp_path / "rows.jsonl", rows), "beams": 3, **options}
    cpl("eval", **job, out=tmp_path / "eval")
    texts = {}
    for condition in ("sent", "ctx"):
        prompts = [oracle.prompt_ids(prompter.prompt(sentence, condition)) for sentence in SENTENCES[:5]]
        outputs = [searched(oracle, Request(prompt, 5, [None] * 3), stops)[0] for prompt in prompts]
        texts[condition] = [flat(oracle.tokenizer.decode(own.tokens, skip_special_tokens=True)) for own in outputs]
        assert lines_of(tmp_path / f"eval/{condition}.txt") == texts[condition]
        counts = scores_in(tmp_path / "eval")["counts"][condition]
        assert counts.get("cut off", 0) == sum(own.cut_off for own in outputs)
    cpl("translate", **job, rerank="prob", out=tmp_path / "out")
    assert all(kept in both for kept, *both in zip(lines_of(tmp_path / "out"), *texts.values(), strict=True))
    sources, translator = [row["src"] for row in rows], Translator(folder, **options, beams=3)
    assert translator.translate(sources, condition="sent") == texts["sent"]
    assert Translator(folder, **options).translate(sources, condition="sent") != texts["sent"]
    prose = translator.translate(["\n\n".join(sources)], condition="sent", split_sentences=True)
    assert prose == ["\n\n".join(text or source for text, source in zip(texts["sent"], sources, strict=True))]


def test_ranks_change_nothing_with_a_target_context(tiny):
    models = [Model(tiny(), **OPTIONS, target_before=1) for _ in range(2)]
    run = partial(translate, corpus=[row | {"doc": str(n % 3)} for n, row in enumerate(ROWS[:3] * 2)], max_new_tokens=4)
    greedy, alone = run(models[0]), run(models[1], beams=2)  # which also loads both

    def work(ranks):
        models[ranks.rank].ranks = ranks
        return run(models[ranks.rank], beams=2)

    assert on_ranks(2, work) == [alone] * 2 and alone != greedy


def test_a_journal_keeps_each_number_of_beams_apart(tiny, tmp_path):
    generator, outputs = make_generator(tiny(), max_new_tokens=6), {}
    for generator.beams in (1, 2, 5):
        outputs[generator.beams] = generator.translate(SENTENCES[:4], ["sent"], Journal(tmp_path, Ranks("cpu")))
    assert outputs[1] != outputs[2] != outputs[5]
    generator.engine = None  # nothing is left to decode
    for generator.beams, expected in outputs.items():
        assert generator.translate(SENTENCES[:4], ["sent"], Journal(tmp_path, Ranks("cpu"))) == expected


def test_options_that_contradict_beams_are_refused(cpl, tiny, tmp_path):
    job = {"model": tiny(), "data": DEMO["test"], "out": tmp_path / "out", **OPTIONS}
    assert "--beams" in cpl.fails("translate", **job, beams=0)
    assert "--mbr chooses among samples" in cpl.fails("translate", **job, beams=2, mbr=4)
    assert "--beams decodes with a model" in cpl.fails("eval", hyp="a", ref="b", beams=2, out=job["out"])
    with pytest.raises(UserError, match="--mbr chooses among samples"):
        evaluate(Model(tiny(), **OPTIONS), ROWS, beams=2, mbr=4)
    assert not job["out"].exists()
