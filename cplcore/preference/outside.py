"""Candidates that the model did not write: the reference, and other systems' outputs."""

from collections.abc import Iterable, Mapping, Sequence

from cplcore.corpus.corpus import Corpus, Sentence
from cplcore.evaluation.hypotheses import aligned_outputs, system_names
from cplcore.preference.records import FROM_MODEL, FROM_REFERENCE
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import StrPath
from cplcore.settings import SampleSettings

Systems = Mapping[str, StrPath | Iterable[str]]


def outside_candidates(
    corpus: Corpus, sentences: Sequence[Sentence], settings: SampleSettings, named: Systems | None
) -> list[dict[str, str]]:
    """For each of `sentences`, which are some of the corpus's, a text by its origin. `named` stands for the files."""
    columns: dict[str, Sequence[str | None]] = {}
    if settings.add_reference:
        corpus.require_references()
        columns[FROM_REFERENCE] = [sentence.ref if (sentence.ref or "").strip() else None for sentence in corpus]
    files: Systems = dict(zip(system_names(settings.add_outputs), settings.add_outputs, strict=True))
    for name, given in (named or files).items():
        if name in (FROM_MODEL, FROM_REFERENCE):
            raise UserError(f"--add-outputs: the name {name!r} stands for the {name}'s own candidates; rename it")
        columns[name] = aligned_outputs(name, given, corpus)
    places = {id(sentence): place for place, sentence in enumerate(corpus)}
    return [
        {name: text.strip() for name, column in columns.items() if (text := column[places[id(sentence)]]) is not None}
        for sentence in sentences
    ]
