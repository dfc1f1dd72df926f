"""`cpl translate`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cplcore.cli.job import join_ranks, lock_folder, open_model, require_no_input, require_same_inputs
from cplcore.cli.options import TranslateOptions
from cplcore.corpus.corpus import as_corpus
from cplcore.corpus.settings import CorpusFiles
from cplcore.decoding.settings import DecodeSettings
from cplcore.decoding.translating import journal_beside, translate
from cplcore.evaluation.reranking import translate_reranked
from cplcore.evaluation.settings import QualitySettings
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import remove_ours
from cplcore.runtime.ranks import Ranks


@contextmanager
def _holding_journal(out: Path, ranks: Ranks) -> Iterator[None]:
    folder = journal_beside(out, ranks).folder
    assert folder
    with ExitStack() as held:

        def lock() -> None:
            held.callback(lock_folder(folder).release)
            held.callback(remove_ours, folder, ".lock")  # and the folder, unless a journal is left to resume from

        ranks.on_main(lock)
        yield


def run(options: TranslateOptions) -> None:
    if options.out.is_dir():
        raise UserError(f"--out {options.out} must be a file, but is a folder")
    require_no_input(options.out, options)
    with join_ranks(options.device) as ranks:
        model, decoding = open_model(options, ranks), options.part(DecodeSettings)
        corpus = as_corpus(options.part(CorpusFiles), model.prompting.languages)
        require_same_inputs(options, ranks)
        with _holding_journal(options.out, ranks):
            if options.rerank:
                translate_reranked(model, corpus, options.rerank, decoding, options.part(QualitySettings), options.out)
            else:
                translate(model, corpus, out=options.out, **options.given(DecodeSettings))
