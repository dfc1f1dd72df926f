"""`cpl train`."""

import os

from cplcore.cli.job import LockedFolder, join_ranks, open_model
from cplcore.cli.options import TrainOptions
from cplcore.corpus.settings import CorpusFiles
from cplcore.model.settings import KernelSettings, ModelSettings
from cplcore.runtime.errors import Interrupted
from cplcore.runtime.ranks import Ranks
from cplcore.training.forecast import forecast
from cplcore.training.loop import train
from cplcore.training.plan import make_plan, with_run_defaults
from cplcore.training.resuming import finished_result
from cplcore.training.settings import TrainAndTranslateSettings, TrainSettings


def _dry_run(options: TrainOptions, sources: list[CorpusFiles], held_out: CorpusFiles | None) -> None:
    """Reads the data and the model's small files, and writes nothing."""
    model = open_model(options.part(ModelSettings, device="cpu", backend="torch"), Ranks("cpu"))
    settings = with_run_defaults(options.part(TrainSettings), model)
    world_sizes = [int(os.environ["WORLD_SIZE"])] if "WORLD_SIZE" in os.environ else None
    plan = make_plan(model, sources, held_out, settings)
    print(forecast(plan, model, options.part(KernelSettings), world_sizes, settings))


def run(options: TrainOptions) -> None:
    sources, valid_corpus = options.corpora(), options.valid_corpus and options.held_out(options.valid_corpus)
    held_out = options.held_out(options.valid_data, is_corpus=not valid_corpus) if options.valid_data else None
    if options.dry_run:
        return _dry_run(options, sources, held_out) if os.environ.get("RANK", "0") == "0" else None
    with join_ranks(options.device, sharded=not options.lora_rank) as ranks:
        out, model = LockedFolder(options, "train", ranks), open_model(options, ranks)
        try:
            train(
                model,
                *sources,
                valid_data=held_out,
                valid_corpus=valid_corpus,
                out=out,
                **options.given(TrainAndTranslateSettings),
            )
        except Interrupted:
            if not out.on_main(finished_result):  # else the command has done all that it was asked
                raise
