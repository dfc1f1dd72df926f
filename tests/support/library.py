"""Helpers that call the library's inner parts, below the command line."""

import signal
from itertools import count
from unittest.mock import patch

import torch

from cplcore import Model
from cplcore.cli.options import TrainOptions
from cplcore.model.network import PackedPass
from cplcore.model.packing import Completion, PackedBatch
from cplcore.prompts.prompter import Prompter
from cplcore.runtime.journal import Journal
from cplcore.settings import CorpusFiles, PromptSettings, TrainSettings
from cplcore.training.data import load_groups
from cplcore.training.trainer import Trainer
from tests.support.oracle import Oracle, example_pairs


def decoder_of(folder, adapter=None, dtype="float32"):
    return Model(folder, adapter, dtype=dtype, device="cpu").training_network()


def assert_logprobs_match(folder, adapter=None, sentences=3, oracle=None, **options):
    """Compare each token's log-probability from the packed pass with transformers'."""
    model, oracle = Model(folder, adapter, device="cpu", **options), oracle or Oracle(folder, adapter)
    texts = [(p[f"{side}_prompt"], p[side]) for p in example_pairs(sentences) for side in ("chosen", "rejected")]
    prompts, answers = zip(*texts, strict=True)
    completions = list(
        map(Completion, model.tokenizer.encode_prompts(prompts), model.tokenizer.encode_answers(answers))
    )
    with torch.no_grad():
        ours = PackedPass(model.training_network())(PackedBatch(completions, model.ranks.device))
        theirs = {text: oracle.logprobs(*text) for text in set(texts)}
        for row, expected in zip(ours, map(theirs.get, texts), strict=True):
            torch.testing.assert_close(row[: len(expected)].double(), expected, atol=1e-4, rtol=0)
            assert not row[len(expected) :].any()


def groups_of(tokenizer, data, **options):
    """Return the groups that `cpl train` would load from `data`."""
    command = TrainOptions.checked({"objective": "cpl", "model": "unused", "data": data, "out": "unused"} | options)
    sources = [CorpusFiles(data=path) for path in command.data]
    prompter = Prompter(command.part(PromptSettings), tokenizer)
    return load_groups(sources, command.part(TrainSettings), prompter)[0]


def interrupted(verb):
    """Return a patch that stops training after its first step, or another command at its third result."""
    launch, keep, results = Trainer.launch, Journal._keep, count(1)

    def keep_then_stop(*arguments):
        keep(*arguments)
        if next(results) == 3:
            raise KeyboardInterrupt

    def signal_then_launch(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return launch(*arguments)

    if verb == "train":
        return patch.object(Trainer, "launch", signal_then_launch)
    return patch.object(Journal, "_keep", keep_then_stop)
