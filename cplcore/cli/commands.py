"""What each command does with its validated options: join the ranks, open the model and --out, and call the work.

The work is imported inside the functions, so that scoring files and selecting pairs do not wait for PyTorch.
"""

import json
import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cplcore.cli.options import (
    CorpusOptions,
    EvalOptions,
    ExportOptions,
    InitOptions,
    RoundsOptions,
    SampleOptions,
    TrainOptions,
    TranslateOptions,
    input_files,
)
from cplcore.runtime.cache import make_room
from cplcore.runtime.errors import Interrupted, log
from cplcore.runtime.files import file_digest, remove_ours
from cplcore.runtime.progress import stopwatch
from cplcore.runtime.ranks import Ranks, open_ranks
from cplcore.runtime.run_folder import LOCK_FILE, RunFolder, lock_folder, require_not_an_input
from cplcore.settings import (
    CorpusFiles,
    EvaluateSettings,
    ModelSettings,
    RoundSettings,
    SampleSettings,
    ScoreSettings,
    SelectSettings,
    Settings,
    TrainAndTranslateSettings,
    TrainSettings,
    TranslateSettings,
)

if TYPE_CHECKING:
    from cplcore.model.model import Model


def open_folder(options: Any, command: str, ranks: Ranks) -> RunFolder:
    """Return the command's --out, which will record all its options."""
    folder = RunFolder(options.out, command, ranks, input_files(options))
    folder.record["settings"] = options.model_dump(mode="json")
    _require_same_inputs(options, ranks)
    stopwatch.count_all_as_loading()
    return folder


def _require_same_inputs(options: Settings, ranks: Ranks) -> None:
    if ranks.size > 1:
        ranks.require_same([(name, file_digest(path)) for path, name in input_files(options).items() if path.is_file()])


def _open_model(options: Settings, ranks: Ranks, **changes: Any) -> "Model":
    from cplcore.model.model import Model

    model = Model(options.part(ModelSettings, **changes), ranks=ranks, keep_loaded=False)
    stopwatch.count_all_as_loading()
    return model


def train(options: TrainOptions) -> None:
    from cplcore.training.dry_run import describe_plan
    from cplcore.training.plan import make_plan, with_run_defaults
    from cplcore.training.rollouts import Rollouts
    from cplcore.training.run import finished_result, run_training

    sources, valid_corpus = options.corpora(), options.valid_corpus and options.held_out(options.valid_corpus)
    valid_data = options.held_out(options.valid_data, is_corpus=not valid_corpus) if options.valid_data else None
    if options.dry_run:  # reads the data and the model's small files, and writes nothing
        if os.environ.get("RANK", "0") == "0":
            model = _open_model(options, Ranks("cpu"), device="cpu", backend="torch")
            settings = with_run_defaults(options.part(TrainSettings), model)
            world_sizes = [int(os.environ["WORLD_SIZE"])] if "WORLD_SIZE" in os.environ else None
            given = options.part(TrainAndTranslateSettings)
            with model.with_new_tokens(settings.add_tokens, settings.add_language):
                rollouts = Rollouts(model, sources, options.metric, given) if options.is_online else None
                plan = make_plan(model, sources, valid_data, settings, rollouts)
                print(describe_plan(plan, model, options, world_sizes, settings, options.gpu_memory))
        return
    with open_ranks(options.device, sharded=not options.lora_rank) as ranks:
        folder, model = open_folder(options, "train", ranks), _open_model(options, ranks)
        try:
            with folder:
                given = options.part(TrainAndTranslateSettings)
                run_training(model, sources, given, folder, valid_data, valid_corpus, options.valid_metric)
        except Interrupted:
            if not folder.on_main(finished_result):  # else the command has done all that it was asked
                raise


def sample(options: SampleOptions) -> None:
    from cplcore.corpus.reading import read_corpora
    from cplcore.preference.selection import ALL_DIRECTIONS, describe_selection, select_pairs

    filters = options.part(SelectSettings, **(ALL_DIRECTIONS if options.both_directions else {}))
    with open_ranks(options.device) as ranks, open_folder(options, "sample", ranks) as folder:
        if options.candidates:
            metric = options.metric if "metric" in options.model_fields_set else None
            select_pairs(options.candidates, filters, folder, metric, options.consensus)
        else:
            from cplcore.preference.candidates import sample_candidates

            model, settings = _open_model(options, ranks), options.part(SampleSettings)
            corpus = model.read_corpus(read_corpora(options.corpora(), model.prompting.languages), settings)
            select_pairs(sample_candidates(model, corpus, options.metric, settings, folder), filters, folder)
        if ranks.is_main:
            print(*describe_selection(folder.record), sep="\n")


def rounds(options: RoundsOptions) -> None:
    from tabulate import tabulate

    from cplcore.corpus.reading import read_corpora
    from cplcore.training.rounds import run_rounds

    assert options.valid_corpus
    with open_ranks(options.device) as ranks, open_folder(options, "rounds", ranks) as folder:
        model, settings = _open_model(options, ranks), options.part(RoundSettings)
        corpus = read_corpora(options.corpora(), model.prompting.languages)
        valid_corpus = options.held_out(options.valid_corpus)
        results = run_rounds(model, corpus, valid_corpus, options.metric, options.valid_metric, settings, folder)
        if ranks.is_main:
            rows = [{name: value for name, value in result.items() if "/" not in name} for result in results]
            print(tabulate([row | {"kept": "kept" if row["kept"] else ""} for row in rows], "keys", floatfmt=".2f"))


def evaluate(options: EvalOptions) -> None:
    from cplcore.evaluation.hypotheses import name_systems, read_test_set
    from cplcore.evaluation.scoring import score_systems

    corpora, more_references = options.corpora(), options.further_references
    with open_ranks(options.device) as ranks:
        with open_folder(options, "eval", ranks) as folder:
            if options.hyp:
                systems, baseline = name_systems(options.hyp, options.baseline)
                files = [path for path in systems.values() if not path.is_dir()]
                has_corpus = options.data or options.ref or files
                corpus = read_test_set(corpora, {}, more_references, files) if has_corpus else None
                metrics = options.metrics if "metrics" in options.model_fields_set else None
                report = score_systems(systems, corpus, metrics, baseline, options.part(ScoreSettings), folder)
            else:
                from cplcore.evaluation.evaluate import evaluate_model

                model = _open_model(options, ranks)
                languages = model.prompting.languages
                corpus = read_test_set(corpora, languages, more_references, []) if options.data else None
                report = evaluate_model(model, corpus, options.metrics, options.part(EvaluateSettings), folder)
        if ranks.is_main:
            print(report)


def translate(options: TranslateOptions) -> None:
    from cplcore.translation import journal_folder, require_writable, translate_to_file

    def lock_journal() -> None:
        if folder := journal_folder(options.out):
            cleanup.callback(lock_folder(folder).release)
            cleanup.callback(remove_ours, folder, LOCK_FILE)  # and the folder, unless a journal is left to resume from

    require_writable(options.out)
    require_not_an_input(options.out, input_files(options))
    with open_ranks(options.device) as ranks, ExitStack() as cleanup:
        model = _open_model(options, ranks)
        corpus = model.read_corpus(options.part(CorpusFiles))
        _require_same_inputs(options, ranks)
        ranks.on_main(lock_journal)
        translate_to_file(model, corpus, options.part(TranslateSettings), options.out)


def export(options: ExportOptions) -> None:
    from cplcore.model.export import export_model

    def work() -> None:
        make_room(math.inf)  # in a recipe, an earlier stage's copy of the model may still be on the host
        model = _open_model(options, Ranks("cpu"), device="cpu", dtype="float32")
        export_model(model, options.out, options.dtype, input_files(options))

    with open_ranks("cpu") as ranks:
        ranks.on_main(work)


def init(options: InitOptions) -> None:
    from cplcore.corpus.reading import read_corpora
    from cplcore.seq2seq.scratch import write_untrained

    def work() -> None:
        require_not_an_input(options.out, input_files(options))
        sentences = read_corpora(options.corpora(), {}).complete_sentences()
        folder = open_folder(options, "init", Ranks("cpu"))
        with folder.replacing_all() as new_folder:
            counts = folder.record["counts"] = write_untrained(new_folder, sentences, options)
        model = "{} of {parameters:,} parameters and {pieces:,} pieces".format(options.architecture, **counts)
        log.info("%s holds an untrained %s; train it with --lora-rank 0", options.out, model)

    with open_ranks("cpu") as ranks:
        ranks.on_main(work)


def corpus(options: CorpusOptions) -> None:
    from cplcore.cli.download import fetch, is_url
    from cplcore.corpus.split import print_corpus, write_split

    paths = [fetch(name) if is_url(name) else Path(name) for name in options.data]
    corpora = options.model_copy(update={"data": paths}).corpora()
    if not options.out:
        return print_corpus(corpora, options.both_directions, options.stats)
    with open_folder(options, "corpus", Ranks()) as folder:
        write_split(corpora, options.split_sizes, folder)
    if options.stats:
        print(json.dumps(folder.record["counts"], indent=2))


# `cpl run` is not here, because it calls these.
COMMANDS: dict[str, Callable[[Any], None]] = {
    "train": train,
    "sample": sample,
    "rounds": rounds,
    "eval": evaluate,
    "translate": translate,
    "corpus": corpus,
    "init": init,
    "export": export,
}
