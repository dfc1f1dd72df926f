"""`cpl translate`."""

from contextlib import ExitStack
from pathlib import Path

from cplcore.cli.job import join_ranks, lock_folder, open_model, require_no_input, require_same_inputs
from cplcore.cli.options import TranslateOptions
from cplcore.corpus.settings import CorpusFiles
from cplcore.evaluation.settings import TranslateSettings
from cplcore.evaluation.translating import journal_folder, translate
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import remove_ours


def _hold_journal(folder: Path, held: ExitStack) -> None:
    held.callback(lock_folder(folder).release)
    held.callback(remove_ours, folder, ".lock")  # and the folder, unless a journal is left to resume from


def run(options: TranslateOptions) -> None:
    if options.out.is_dir():
        raise UserError(f"--out {options.out} must be a file, but is a folder")
    require_no_input(options.out, options)
    with join_ranks(options.device) as ranks, ExitStack() as held:
        model = open_model(options, ranks)
        corpus = model.corpus_of(options.part(CorpusFiles), {})
        require_same_inputs(options, ranks)
        ranks.on_main(lambda: _hold_journal(journal_folder(options.out), held))
        translate(model, corpus, out=options.out, **options.given(TranslateSettings))
