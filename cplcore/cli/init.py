"""`cpl init`."""

from cplcore.cli.job import join_ranks, require_replaceable
from cplcore.cli.options import InitOptions
from cplcore.corpus.reading import read_corpora
from cplcore.model.encoder_decoder.scratch import write_untrained
from cplcore.runtime.errors import log
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.run_record import write_run_record
from cplcore.runtime.stopwatch import stopwatch


def _init(options: InitOptions) -> None:
    require_replaceable(options, "init")
    sentences = read_corpora(options.corpora(), {}).complete_sentences()
    stopwatch.count_all_as_loading()
    with Ranks("cpu").atomic_folder(options.out.resolve()) as folder:
        counts = write_untrained(folder, sentences, options)
        details = {"files": sorted(path.name for path in folder.iterdir()), "counts": counts}
        settings = options.model_dump(mode="json")
        write_run_record(folder, "init", {"settings": settings, **details, "seconds": stopwatch.seconds()})
    sizes = "{parameters:,} parameters and {pieces:,} pieces".format(**counts)
    log.info("%s holds an untrained %s of %s; train it with --lora-rank 0", options.out, options.architecture, sizes)


def run(options: InitOptions) -> None:
    with join_ranks("cpu") as ranks:
        ranks.on_main(lambda: _init(options))
