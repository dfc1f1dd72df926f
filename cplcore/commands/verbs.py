"""The verbs of `cpl`. Each module has a `run(options)`."""

from typing import NamedTuple

from cplcore.options.base import Options
from cplcore.options.corpus import CorpusCommandOptions
from cplcore.options.evaluate import EvalOptions
from cplcore.options.export import ExportOptions
from cplcore.options.run import RunOptions
from cplcore.options.sample import SampleOptions
from cplcore.options.train import TrainOptions
from cplcore.options.translate import TranslateOptions


class Command(NamedTuple):
    options: type[Options]
    positional: str | None  # the option that is given without a flag
    module: str


COMMANDS = {
    "train": Command(TrainOptions, None, "cplcore.commands.train"),
    "sample": Command(SampleOptions, None, "cplcore.commands.sample"),
    "eval": Command(EvalOptions, None, "cplcore.commands.evaluate"),
    "translate": Command(TranslateOptions, None, "cplcore.commands.translate"),
    "corpus": Command(CorpusCommandOptions, "data", "cplcore.commands.corpus"),
    "export": Command(ExportOptions, None, "cplcore.commands.export"),
    "run": Command(RunOptions, "recipe", "cplcore.recipes.pipeline"),
}
