"""`cpl rounds`."""

from tabulate import tabulate

from cplcore.cli.job import LockedFolder, join_ranks, open_model
from cplcore.cli.options import RoundsOptions
from cplcore.corpus.reading import read_corpora
from cplcore.training.rounds import train_rounds
from cplcore.training.settings import RoundSettings


def run(options: RoundsOptions) -> None:
    assert options.valid_corpus
    with join_ranks(options.device) as ranks:
        out, model = LockedFolder(options, "rounds", ranks), open_model(options, ranks)
        corpus, held_out = (
            read_corpora(options.corpora(), model.prompting.languages),
            options.held_out(options.valid_corpus),
        )
        metrics = {"metric": options.metric, "valid_metric": options.valid_metric}
        results = train_rounds(model, corpus, held_out, out=out, **metrics, **options.given(RoundSettings))
        if ranks.is_main:
            rows = [{name: value for name, value in own.items() if "/" not in name} for own in results]
            print(tabulate([row | {"kept": "kept" * row["kept"]} for row in rows], "keys", floatfmt=".2f"))
