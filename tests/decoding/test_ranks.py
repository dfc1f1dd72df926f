"""Decoding over several ranks."""

from collections import Counter

from cplcore import Model, translate
from cplcore.decoding.engine import Engine
from cplcore.prompts.chat import ChatTokenizer
from cplcore.runtime.errors import UserError
from tests.support.decoding import ROWS
from tests.support.threaded_ranks import on_ranks

OPTIONS = {"src_lang": "en", "tgt_lang": "fr", "device": "cpu"}


def test_each_prompt_is_tokenised_once_and_the_number_of_ranks_changes_nothing(tiny, monkeypatch):
    alone = translate(Model(tiny(), **OPTIONS), ROWS, max_new_tokens=5)
    tokenised, loads, encode, generate = Counter(), [], ChatTokenizer.encode_prompts, Engine.generate
    monkeypatch.setattr(ChatTokenizer, "encode_prompts", lambda self, own: tokenised.update(own) or encode(self, own))
    monkeypatch.setattr(Engine, "generate", lambda self, own: loads.append(len(own)) or generate(self, own))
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
