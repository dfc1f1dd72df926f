"""`cpl init`."""

from typing import Any

from cplcore.cli.job import join_ranks, require_no_input
from cplcore.cli.options import InitOptions
from cplcore.corpus.reading import read_corpora
from cplcore.seq2seq.scratch import write_untrained
from cplcore.model.whole_folder import replacing_whole
from cplcore.runtime.errors import log
from cplcore.runtime.stopwatch import stopwatch


def _init(options: InitOptions) -> None:
    require_no_input(options.out, options)
    sentences = read_corpora(options.corpora(), {}).complete_sentences()
    stopwatch.count_all_as_loading()
    record: dict[str, Any] = {"settings": options.model_dump(mode="json")}
    with replacing_whole(options.out, "init", record) as folder:
        counts = write_untrained(folder, sentences, options)
        record |= {"counts": counts, "seconds": stopwatch.seconds()}
    sizes = "{parameters:,} parameters and {pieces:,} pieces".format(**counts)
    log.info("%s holds an untrained %s of %s; train it with --lora-rank 0", options.out, options.architecture, sizes)


def run(options: InitOptions) -> None:
    with join_ranks("cpu") as ranks:
        ranks.on_main(lambda: _init(options))
