"""`cpl train`."""

import os

from cplcore.cli.job import LockedFolder, join_ranks, open_model
from cplcore.cli.options import TrainOptions
from cplcore.corpus.settings import CorpusFiles
from cplcore.model.settings import KernelSettings, ModelSettings
from cplcore.runtime.ranks import Ranks
from cplcore.training.forecast import forecast
from cplcore.training.loop import train
from cplcore.training.plan import make_plan, settle
from cplcore.training.settings import TrainSettings


def _dry_run(options: TrainOptions, sources: list[CorpusFiles], held_out: CorpusFiles | None) -> None:
    """Reads the data and the model's small files, and writes nothing."""
    model = open_model(options.part(ModelSettings, device="cpu", backend="torch"), Ranks("cpu"))
    settings = settle(options.part(TrainSettings), model)
    world_sizes = [int(os.environ["WORLD_SIZE"])] if "WORLD_SIZE" in os.environ else None
    plan = make_plan(model, sources, held_out, settings)
    print(forecast(plan, model, options.part(KernelSettings), world_sizes, settings))


def run(options: TrainOptions) -> None:
    sources, held_out = [options.part(CorpusFiles, data=path) for path in options.data], None
    if options.valid_data:
        held_out = options.part(CorpusFiles, data=options.valid_data, ref=options.valid_ref, docs=options.valid_docs)
    if options.dry_run:
        return _dry_run(options, sources, held_out) if os.environ.get("RANK", "0") == "0" else None
    with join_ranks(options.device, sharded=not options.lora_rank) as ranks:
        out = LockedFolder(options, "train", ranks)
        train(open_model(options, ranks), *sources, valid_data=held_out, out=out, **options.given(TrainSettings))
