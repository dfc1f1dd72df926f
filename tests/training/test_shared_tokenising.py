"""The ranks tokenise the data once between them."""

from collections import Counter
from unittest.mock import patch

import pytest

from cplcore.api import read_corpus
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.wording import Prompter
from cplcore.runtime.ranks import Ranks
from cplcore.settings import PromptSettings, TrainSettings
from cplcore.training.data import as_training_data, load_groups
from cplcore.training.examples import fingerprint
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.oracle import example_pairs
from tests.support.threaded_ranks import on_ranks
from tests.support.tiny_models import DEMO

ROWS = read_jsonl(DEMO["sft"])
DATA = {"sft": ROWS, "cpl": example_pairs(7), "lm": [row["src"] for row in ROWS]}


@pytest.fixture
def tokenizer(tiny):
    return ChatTokenizer(tiny())


def load(tokenizer, objective, data, ranks, flag="--data", **prompting):
    prompter = Prompter(PromptSettings(src_lang="en", tgt_lang="fr", context_tokens=20, **prompting), tokenizer)
    settings = TrainSettings.checked({"objective": objective, "max_length": 140})
    groups, dropped = load_groups([as_training_data(data)], settings, prompter, ranks=ranks, flag=flag)
    return fingerprint(groups), [(group.name, group.tokens) for group in groups], dropped


@pytest.mark.parametrize(
    ("objective", "prompting"),
    [("sft", {"prompts": "alpaca"}), ("sft", {"context_stride": 30}), ("cpl", {}), ("lm", {})],
)
def test_three_ranks_get_one_ranks_groups_and_tokenise_no_text_more_often(tokenizer, objective, prompting):
    def outcome(size):
        with patch.object(tokenizer, "encode_texts", wraps=tokenizer.encode_texts) as encode:
            loaded = on_ranks(size, lambda ranks: load(tokenizer, objective, DATA[objective], ranks, **prompting))
        texts = (text for call in encode.call_args_list for text in call.args[0])
        return loaded, Counter(text for text in texts if text != tokenizer._before_answer)

    (alone, texts), (shared, shared_texts) = outcome(1), outcome(3)
    assert shared == alone * 3 and len(alone[0][1]) > 3
    assert shared_texts == texts != Counter()


def test_the_ranks_share_the_cutting_of_contexts(tokenizer):
    with patch.object(tokenizer, "tail", wraps=tokenizer.tail) as tail:
        load(tokenizer, "sft", ROWS, Ranks())
        alone = len(tail.call_args_list)
        on_ranks(3, lambda ranks: load(tokenizer, "sft", ROWS, ranks))
    assert len(tail.call_args_list) == 2 * alone > 0


@pytest.mark.parametrize(
    ("objective", "first", "second"),
    [
        ("sft", ROWS, [ROWS[0] | {"ref": "Non."}, *ROWS[1:]]),
        ("sft", read_corpus(ROWS)[1:], read_corpus([ROWS[0] | {"src": "Only context."}, *ROWS[1:]])[1:]),
        ("cpl", DATA["cpl"], [DATA["cpl"][0] | {"rejected": "Non."}, *DATA["cpl"][1:]]),
        ("lm", DATA["lm"], DATA["lm"][:-1]),
    ],
)
def test_ranks_with_different_data_are_refused(tokenizer, objective, first, second):
    errors = on_ranks(2, lambda ranks: load(tokenizer, objective, (first, second)[ranks.rank], ranks, "--valid-data"))
    assert all("ranks 0 and 1 read different contents for --valid-data" in str(error) for error in errors)


def test_equal_copies_may_lie_in_different_places(tokenizer, tmp_path):
    rows = [{"prompt": row["src"], "completion": row["ref"]} for row in ROWS]
    paths = [write_jsonl(tmp_path / f"{rank}.jsonl", rows) for rank in range(2)]
    first, second = on_ranks(2, lambda ranks: load(tokenizer, "sft", paths[ranks.rank], ranks)[0])
    assert first == second == load(tokenizer, "sft", paths[0], Ranks())[0]
