"""`cpl sample`. Selecting from stored scores imports no PyTorch."""

from typing import Any

from cplcore.cli.job import LockedFolder, join_ranks, open_model
from cplcore.cli.options import SampleOptions
from cplcore.corpus.reading import read_corpora
from cplcore.preference.guards import PairLengths
from cplcore.preference.records import FROM_MODEL
from cplcore.preference.selecting import ALL_DIRECTIONS, listed_counts, select
from cplcore.preference.settings import SampleSettings, SelectSettings


def _print_counts(counts: dict[str, Any], lengths: PairLengths) -> None:
    print(f"{counts['pairs'].total()} pairs from {counts['sentences']} sentences: {listed_counts(counts['pairs'])}")
    if {*counts["chosen_origins"], *counts["rejected_origins"]} != {FROM_MODEL}:
        print(f"chosen from: {listed_counts(counts['chosen_origins'])}")
        print(f"rejected from: {listed_counts(counts['rejected_origins'])}")
    print(lengths)
    print(f"removed candidates: {listed_counts(counts['removed_candidates'])}")
    print(f"dropped pairs: {listed_counts(counts['dropped_pairs'])}")
    if counts["candidates"].total():
        print(f"candidates at a length limit: {listed_counts(counts['candidates'])}")


def run(options: SampleOptions) -> None:
    filters = options.given(SelectSettings) | (ALL_DIRECTIONS if options.both_directions else {})
    with join_ranks(options.device) as ranks, LockedFolder(options, "sample", ranks) as out:
        if options.candidates:
            metric = options.metric if "metric" in options.model_fields_set else None
            select(options.candidates, metric=metric, consensus=options.consensus, out=out, **filters)
        else:
            from cplcore.preference.candidates import sample

            model = open_model(options, ranks)
            corpus = read_corpora(options.corpora(), model.prompting.languages)
            candidates = sample(model, corpus, metric=options.metric, out=out, **options.given(SampleSettings))
            select(candidates, out=out, **filters)
        if ranks.is_main:
            _print_counts(out.recorded["counts"], PairLengths(**out.recorded["lengths"]))
