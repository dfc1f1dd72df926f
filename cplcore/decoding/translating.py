"""Greedy translation of whole corpora and of single documents."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cplcore.corpus.corpus import Corpus, Source, as_corpus, place_in_documents
from cplcore.corpus.formats.segment import Segment
from cplcore.corpus.settings import CorpusFiles
from cplcore.decoding.generator import Generator
from cplcore.decoding.settings import DecodeSettings
from cplcore.model.model import Model
from cplcore.model.settings import ModelSettings
from cplcore.prompts.settings import CONDITIONS, Condition
from cplcore.prompts.wording import conditions_for
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import write_lines
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.settings import StrPath
from cplcore.runtime.text import one_line, read_lines


def journal_beside(out: StrPath | None, ranks: Ranks) -> Journal:
    return Journal(Path(out).with_name(f".{Path(out).name}.journal") if out else None, ranks)


def write_translations(out: StrPath, corpus: Corpus, texts: Sequence[str], journal: Journal) -> None:
    """Each on its source's line, so that the blank lines and marks between a text file's documents stay."""

    def lines() -> Sequence[str]:
        if corpus[0].line is None or not corpus.files.data:
            return texts
        by_line = {sentence.line: text for sentence, text in zip(corpus, texts, strict=True)}
        return [by_line.get(line, between.strip()) for line, between in enumerate(read_lines(corpus.files.data), 1)]

    journal.ranks.on_main(lambda: write_lines(Path(out), lines(), guarded=False))
    journal.discard()


def translate(model: Model, corpus: Source, *, out: StrPath | None = None, **options: Any) -> list[str]:
    """A translation of each sentence, in context where there are documents unless `condition` is "sent".

    With `out`, they are also written to that file, and a call that was stopped resumes.
    """
    generator = Generator(model, DecodeSettings.checked(options))
    sentences, journal = as_corpus(corpus, model.prompting.languages), journal_beside(out, model.ranks)
    if generator.settings.condition == "both":
        raise UserError("translate gives one output for a sentence: the condition is sent or ctx")
    if out and Path(out).exists() and sentences.files.data and Path(out).samefile(sentences.files.data):
        raise UserError(f"this would overwrite {out}, which is the source")
    condition = conditions_for(sentences, generator.settings)[-1]
    model.residence.check_kernels()
    texts = [one_line(output.text) for output in generator.translate(sentences, condition, journal)]
    if out:
        write_translations(out, sentences, texts, journal)
    return texts


class _TranslatorSettings(ModelSettings, DecodeSettings, CorpusFiles):
    pass


class Translator:
    """Greedy translation with a model and, if given, an adapter.

    `options` are the model, prompt and length options of `cpl translate`, such as `src_lang` and `dtype`. Languages
    and prompts default to the ones that the adapter was trained with.
    """

    def __init__(self, model: StrPath, adapter: StrPath | None = None, **options: Any) -> None:
        settings = _TranslatorSettings.checked(options)
        loaded = Model(model, adapter, **settings.given(ModelSettings))
        self._generator = Generator(loaded, settings.part(DecodeSettings))
        loaded.residence.check_kernels()

    def translate(self, sentences: Sequence[str], *, condition: Condition = "ctx") -> list[str]:
        """The translations of one document's sentences."""
        return self.translate_documents([sentences], condition=condition)[0]

    def translate_documents(
        self, documents: Sequence[Sequence[str]], *, condition: Condition = "ctx"
    ) -> list[list[str]]:
        """As `translate`, for many documents in shared batches."""
        if any(isinstance(document, str) for document in documents):
            raise TypeError("a document is a list of sentences, not one string")
        if condition not in CONDITIONS:
            raise ValueError(f"condition must be 'sent' or 'ctx', not {condition!r}")
        segments = (Segment(str(number), src, None) for number, document in enumerate(documents) for src in document)
        in_memory = Journal(None, self._generator.model.ranks, shown=False)
        outputs = iter(self._generator.translate(place_in_documents(segments), condition, in_memory))
        return [[one_line(next(outputs).text) for _ in document] for document in documents]
