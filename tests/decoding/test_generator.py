"""From sentences to text: over several ranks, with length caps, with target context, and in too small a cache."""

from collections import Counter

import torch

from cplcore import Model, translate
from cplcore.corpus.corpus import Segment, place_in_documents
from cplcore.decoding.engine import Engine, bytes_per_slot
from cplcore.model.network import KVCache
from cplcore.prompts.chat import ChatTokenizer
from cplcore.runtime.errors import UserError, log
from tests.support.decoding import IN_MEMORY, ROWS, SENTENCES, make_generator
from tests.support.oracle import Oracle
from tests.support.threaded_ranks import on_ranks
from tests.support.tiny_models import DEMO

OPTIONS = {"src_lang": "en", "tgt_lang": "fr", "device": "cpu"}


def test_each_prompt_is_tokenised_once_and_the_number_of_ranks_changes_nothing(tiny, monkeypatch):
    alone = translate(Model(tiny(), **OPTIONS), ROWS, max_new_tokens=5)
    tokenised, loads, encode, original = Counter(), [], ChatTokenizer.encode_prompts, Engine.generate
    monkeypatch.setattr(
        ChatTokenizer, "encode_prompts", lambda self, prompts: tokenised.update(prompts) or encode(self, prompts)
    )

    def counting_generate(engine, requests, keep_open):
        loads.append(len(requests))
        return original(engine, requests, keep_open)

    monkeypatch.setattr(Engine, "generate", counting_generate)
    models = [Model(tiny(), **OPTIONS) for _ in range(3)]
    for model in models:
        model.inference_network()

    def work(ranks):
        model = models[ranks.rank]
        model.ranks = ranks
        return translate(model, ROWS, max_new_tokens=5)

    assert on_ranks(3, work) == [alone] * 3
    assert [count for prompt, count in tokenised.items() if prompt != "a"] == [1] * len(ROWS)
    assert len(loads) == 3 and sum(loads) == len(ROWS)


def test_ranks_with_different_contexts_are_refused(tiny):
    def work(ranks):
        rows = [ROWS[0] | {"src": "Hi" + "!" * ranks.rank}, *ROWS[1:]]
        return translate(Model(tiny(), ranks=ranks, **OPTIONS), rows)

    assert all(isinstance(error, UserError) and "different contents" in str(error) for error in on_ranks(2, work))


def test_the_cap_follows_the_source_and_is_counted(tiny, caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    generator = make_generator(tiny(), length_ratio=0.5)
    short, long = place_in_documents([Segment("d", "@@", None), Segment("d", "@" * 40, None)])
    assert [task.request.limit for task in generator.tasks([(short, "ctx", (1,)), (long, "ctx", (1,))])] == [33, 52]
    outputs = generator.translate([short, long], ["sent"], IN_MEMORY)["sent"]
    assert [output.cut_off for output in outputs] == [True, True]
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
    job["cache_gb"] = (lengths[-3] + 3.5) * bytes_per_slot(generator.model.config, torch.float32) / 2**30
    create = KVCache.__init__

    def little_memory(cache, model, slots):
        create(cache, model, slots if slots <= lengths[-1] else 2**40)

    with monkeypatch.context() as patch:
        patch.setattr(KVCache, "__init__", little_memory)
        assert "out of memory: lower --cache-gb" in cpl.fails("translate", **job, out=tmp_path / "tight.txt")
    printed = cpl("translate", **job, out=tmp_path / "tight.txt").err
    assert "10 of 12 were already done" in printed and printed.count("too long for the cache") == 1
    assert (tmp_path / "tight.txt").read_text() == (tmp_path / "roomy.txt").read_text()
