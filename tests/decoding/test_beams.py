"""Beam search, against that of transformers."""

import json
from functools import partial

import numpy as np
import pytest
import torch

from cplcore import Model, Translator, UserError, evaluate, translate
from cplcore.decoding.scheduler import CPU_LIMITS, Decoded, Request
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from tests.support.commands import write_jsonl
from tests.support.decoding import (
    LIKE_A_GPU,
    ROWS,
    SENTENCES,
    RecordedGraph,
    free_slots_of,
    generate,
    make_generator,
    size_cache,
)
from tests.support.evaluation import lines_of, scores_in
from tests.support.oracle import Oracle, write_peft_adapter
from tests.support.threaded_ranks import on_ranks
from tests.support.tiny_models import DEMO, SMOLLM, write_tiny_model
from tests.support.triton_on_a_cpu import INTERPRETED

OPTIONS = {"src_lang": "en", "tgt_lang": "fr", "device": "cpu"}


def transformers_search(oracle, request, stops, **options):
    ids = torch.tensor([list(request.prompt)]).long()
    options |= {"num_beams": len(request.seeds), "max_new_tokens": request.limit, "eos_token_id": list(stops)}
    output = oracle.model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)
    *tokens, last = output[0, ids.shape[1] :].tolist()
    return [Decoded(tokens, False) if last in stops else Decoded([*tokens, last], True)]


def as_line(text):
    return " ".join(part.strip() for part in text.splitlines() if part.strip())


def random_requests(count, beams):
    rng = np.random.default_rng(beams)
    return [
        Request(rng.integers(1, 400, 1 + 2 * number, np.int32), 1 + 5 * number % 16, [None] * beams)
        for number in range(count)
    ]


def beam_engine(folder, stops, **options):
    generator = make_generator(folder, **options)
    generator.beams = 2
    engine = generator.engine()
    engine.stop_ids = stops
    return engine


@pytest.mark.parametrize(
    ("family", "beams", "stops", "has_adapter", "count"),
    [
        ("qwen3", 4, range(0, 500, 6), False, 16),
        ("llama", 2, range(0, 500, 9), True, 10),
        ("gemma2", 3, range(0, 500, 6), True, 10),  # a window and soft caps
        ("cohere2", 9, range(0, 500, 12), False, 10),  # scaled logits, and more beams than the small batch holds
    ],
)
def test_many_prompts_in_a_small_cache_equal_transformers(
    tmp_path, poisoned_batches, family, beams, stops, has_adapter, count
):
    folder = write_tiny_model(tmp_path / "model", family, tie_word_embeddings=False)  # a tied Gemma repeats one token
    adapter = str(write_peft_adapter(folder, tmp_path / "adapter")) if has_adapter else None
    oracle, requests = Oracle(folder, adapter), random_requests(count, beams)
    expected = [transformers_search(oracle, request, stops) for request in requests]
    assert len({len(output.tokens) for (output,) in expected if not output.cut_off}) > 2
    assert any(output.cut_off for (output,) in expected)
    engine, slots = beam_engine(folder, stops, adapter=adapter), 3 * (2 * count - 2 + 16 * beams)
    for limits in (CPU_LIMITS, LIKE_A_GPU):
        assert generate(size_cache(engine, slots, limits), requests) == expected
    assert list(map(free_slots_of, poisoned_batches)) == [list(range(1, slots + 1))] * 2


def test_the_search_stops_when_that_of_transformers_does(tiny):
    """The rule can end a search whose best output is still to come. Up to then, no prompt is read twice."""
    stops, oracle = range(0, 500, 4), Oracle(tiny())
    engine, stopped_early = beam_engine(tiny(), stops), False
    for request in random_requests(10, 3):
        request, ours, theirs = request._replace(limit=30), [], []
        with engine.model.register_forward_pre_hook(lambda _, inputs, ours=ours: ours.append(len(inputs[0]))):
            (outputs,) = generate(engine, [request])
        with oracle.model.register_forward_pre_hook(lambda *_, theirs=theirs: theirs.append(3)):
            assert outputs == transformers_search(oracle, request, stops)
        assert sum(ours) == len(request.prompt) - 1 + sum(theirs)
        stopped_early = stopped_early or outputs != transformers_search(oracle, request, stops, early_stopping="never")
    assert stopped_early


def test_ids_without_a_token_are_never_chosen_but_count_in_the_softmax(tmp_path):
    folder, stops, requests = (
        write_tiny_model(tmp_path, "qwen2", spare_rows=300),
        range(0, 500, 6),
        random_requests(8, 3),
    )
    oracle = Oracle(folder)
    spare = list(range(len(oracle.tokenizer), oracle.model.config.vocab_size))
    expected = [transformers_search(oracle, request, stops, suppress_tokens=spare) for request in requests]
    assert generate(beam_engine(folder, stops), requests) == expected


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=INTERPRETED), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_replayed_triton_steps_equal_transformers(tiny, device):
    stops, oracle = range(0, 500, 30), Oracle(tiny())
    requests = [request._replace(limit=7) for request in random_requests(2, 2)]
    engine = beam_engine(tiny(), stops, on=torch.device(device), backend="triton", dtype="float32")
    capture, graphs = engine.capture or RecordedGraph, []
    engine.limits, engine.capture = LIKE_A_GPU, lambda *arguments: graphs.append(capture(*arguments)) or graphs[-1]
    assert generate(engine, requests) == [transformers_search(oracle, request, stops) for request in requests]
    assert graphs and (device == "cuda" or graphs[0].replays > 1)


def test_the_host_does_not_read_the_device_between_syncs(tiny):
    engine = beam_engine(tiny(), ())
    batch, (request,) = engine._new_batch(99, 8, 3), random_requests(1, 3)
    group = engine.group_class(0, request, batch.allocator, batch.steps_per_sync)
    for name, value in vars(batch).items():
        if isinstance(value, torch.Tensor):
            setattr(batch, name, value.to("meta"))  # whose values cannot be read
    batch.device = torch.device("meta")
    batch.load([group], 5)
    assert batch.results(3).is_meta
    batch.advance()


def test_logits_that_are_not_finite_are_an_error(tiny):
    engine = beam_engine(tiny(), ())
    engine.model.head[9] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        generate(engine, random_requests(2, 2))


@pytest.mark.slow
def test_a_real_model_equals_transformers():
    oracle, source = Oracle(SMOLLM), ROWS[1]["src"]
    prompt = oracle.prompt_ids(make_generator(SMOLLM).prompter.prompt(SENTENCES[1], "sent"))
    ((tokens, _),) = transformers_search(oracle, Request(prompt, 24, [None] * 4), [oracle.end_of_turn])
    translator = Translator(SMOLLM, **OPTIONS, max_new_tokens=24, beams=4)
    assert translator.translate([source], condition="sent") == [as_line(oracle.tokenizer.decode(tokens))]


def test_the_commands_and_the_translator_equal_transformers(cpl, tiny, tmp_path):
    folder, rows = tiny(terse=True), ROWS[:5]
    oracle, prompter, options = Oracle(folder), make_generator(folder).prompter, OPTIONS | {"max_new_tokens": 5}
    stops = [*json.loads((folder / "generation_config.json").read_text())["eos_token_id"], oracle.end_of_turn]
    job = {"model": folder, "data": write_jsonl(tmp_path / "rows.jsonl", rows), "beams": 3, **options}
    cpl("eval", **job, out=tmp_path / "eval")
    texts = {}
    for condition in ("sent", "ctx"):
        prompts = [oracle.prompt_ids(prompter.prompt(sentence, condition)) for sentence in SENTENCES[:5]]
        outputs = [transformers_search(oracle, Request(prompt, 5, [None] * 3), stops)[0] for prompt in prompts]
        texts[condition] = [
            as_line(oracle.tokenizer.decode(output.tokens, skip_special_tokens=True)) for output in outputs
        ]
        assert lines_of(tmp_path / f"eval/{condition}.txt") == texts[condition]
        counts = scores_in(tmp_path / "eval")["counts"][condition]
        assert counts.get("cut off", 0) == sum(output.cut_off for output in outputs)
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
