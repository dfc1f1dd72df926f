"""`cpl export`."""

import math

from cplcore.cli.job import inputs_of, join_ranks, require_replaceable
from cplcore.cli.options import ExportOptions
from cplcore.model.export import write_merged
from cplcore.model.model import Model
from cplcore.model.settings import ModelFiles
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.keeping import ask_for_room
from cplcore.runtime.run_record import write_run_record
from cplcore.runtime.stopwatch import stopwatch


def _export(options: ExportOptions) -> None:
    if options.out.exists() and any(map(options.out.samefile, inputs_of(options))):
        raise UserError(f"--out {options.out} is the model or the adapter itself; choose another")
    require_replaceable(options, "export")
    ask_for_room(math.inf)  # in a recipe, an earlier stage's copy of the model may still be on the host
    model = Model(**options.given(ModelFiles), device="cpu", dtype="float32")
    model.loaded.unmerged()  # so that what is wrong with the weights shows before anything is written
    stopwatch.count_all_as_loading()
    with model.ranks.atomic_folder(options.out.resolve()) as folder:
        drift = write_merged(model, folder, options.dtype)
        details = {"files": sorted(path.name for path in folder.iterdir()), "drift": drift and drift._asdict()}
        settings = options.model_dump(mode="json")
        write_run_record(folder, "export", {"settings": settings, **details, "seconds": stopwatch.seconds()})
    if drift:
        log.warning("rounding to %s added %s; --dtype float32 keeps it whole", options.dtype, drift)
    log.info("the merged model is in %s", options.out)


def run(options: ExportOptions) -> None:
    with join_ranks("cpu") as ranks:
        ranks.on_main(lambda: _export(options))
