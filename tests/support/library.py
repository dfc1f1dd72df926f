"""Reaching the library's parts, below the command line."""

import signal
from itertools import count
from unittest.mock import patch

from cplcore import Model
from cplcore.cli.options import TrainOptions
from cplcore.prompts.wording import Prompter
from cplcore.runtime.journal import Journal
from cplcore.settings import CorpusFiles, PromptSettings, TrainSettings
from cplcore.training.data import load_groups
from cplcore.training.trainer import Trainer


def decoder_of(folder, adapter=None, dtype="float32"):
    return Model(folder, adapter, dtype=dtype, device="cpu").training_network()


def groups_of(tokenizer, data, **options):
    verb = TrainOptions.checked({"objective": "cpl", "model": "unused", "data": data, "out": "unused"} | options)
    sources, prompter = [CorpusFiles(data=path) for path in verb.data], Prompter(verb.part(PromptSettings), tokenizer)
    return load_groups(sources, verb.part(TrainSettings), prompter)[0]


def interrupted(verb):
    """For a `with` block: training is stopped after its first step, and other work at its third result."""
    launch, keep, results = Trainer.launch, Journal._keep, count(1)

    def keep_then_stop(*arguments):
        keep(*arguments)
        if next(results) == 3:
            raise KeyboardInterrupt

    if verb == "train":
        return patch.object(
            Trainer, "launch", lambda *arguments: signal.raise_signal(signal.SIGTERM) or launch(*arguments)
        )
    return patch.object(Journal, "_keep", keep_then_stop)
