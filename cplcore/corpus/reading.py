"""From users' files and objects to a `Corpus`: one of them, or several as a mix."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from cplcore.corpus.corpus import (
    Corpus,
    Data,
    Segment,
    Sentence,
    no_references,
    place_in_documents,
    with_bad_sources_emptied,
    with_distinct_ids,
)
from cplcore.corpus.directions import (
    DirectionFilter,
    conflict_with_names,
    direction_by_name,
    with_reverses,
    with_versions_apart,
)
from cplcore.corpus.formats import TMX, XML, detect_format, read_any_format
from cplcore.corpus.json_rows import read_json_corpus
from cplcore.corpus.languages import require_language, same_language
from cplcore.runtime.errors import UserError, log, without_log
from cplcore.runtime.files import StrPath
from cplcore.runtime.text import InMemory
from cplcore.settings import CorpusFiles, Direction

# ---- Whole corpora ----


def read_source(data: StrPath | Iterable[Any], files: CorpusFiles) -> Corpus:
    """Read one corpus, from a file or from memory, with the options in `files`."""
    if isinstance(data, str | os.PathLike):
        return read_corpora([files.part(CorpusFiles, data=Path(data))], {})
    return _from_memory(InMemory(data), files)


def read_mix(sources: Sequence[StrPath | Iterable[Any]], files: CorpusFiles) -> Corpus:
    """Read several corpora, some of which may have been read already, as one."""
    if files.ref or files.docs:
        raise UserError("`ref` and `docs` go with one source file; read each with its own, and give the results")
    one_way = files.part(CorpusFiles, both_directions=False)
    parts = [
        as_corpus(data, files.languages) if isinstance(data, Corpus) else read_source(data, one_way) for data in sources
    ]
    streams = _with_numbered_ids([_to_segments(part) for part in parts])
    return _build_corpus(chain(*streams), files, [part.name for part in parts])


def read_corpora(corpora: Sequence[CorpusFiles], adapter_languages: dict[str, Any]) -> Corpus:
    """Read the corpora one after another, as one. The adapter's languages count where the user gave none."""
    differing = {key: None for key in Direction._fields if len({getattr(files, key) for files in corpora}) > 1}
    common = corpora[0].model_copy(update=differing).with_adapter_languages(adapter_languages)
    corpora = [files.with_adapter_languages(adapter_languages) for files in corpora]
    return _build_corpus(chain(*stream_corpora(corpora)), common, [files.data for files in corpora])


def as_corpus(data: Data, languages: dict[str, Any], adapter_languages: dict[str, Any] | None = None) -> Corpus:
    """Return `data` as a corpus. Where it has no languages, the user's `languages` count, and then the adapter's."""
    adapter_languages = adapter_languages or {}
    if isinstance(data, Corpus) and data:
        read_with = data.files.given_direction.languages
        for key, language in read_with.items():
            if not same_language(language, languages.get(key, language)):
                raise UserError(f"{data.name} was read with {key} {language}, but here it is {languages[key]}")
        files = CorpusFiles(both_directions=data.files.both_directions, **read_with | languages)
        return (
            _select_direction(data, files.with_adapter_languages(adapter_languages))
            if languages or adapter_languages
            else data
        )
    if isinstance(data, str | os.PathLike):
        data = CorpusFiles(data=Path(data))
    if isinstance(data, CorpusFiles):
        return read_corpora([data.with_defaults(languages)], adapter_languages)
    return _from_memory(InMemory(data), CorpusFiles.checked(languages).with_adapter_languages(adapter_languages))


def _from_memory(items: InMemory, files: CorpusFiles) -> Corpus:
    if files.ref or files.docs:
        raise UserError("`ref` and `docs` name files, and go with a source file")
    if items and all(isinstance(item, Sentence) for item in items):
        corpus = _select_direction(Corpus(items, files), files)
        return _build_corpus(_to_segments(corpus), files) if files.both_directions else corpus
    text_types = str | float | None  # a data frame's column has NaN or None in its empty cells
    rows = InMemory({"doc": "1", "src": item} if isinstance(item, text_types) else item for item in items)
    segments = with_versions_apart(with_bad_sources_emptied(read_json_corpus(rows, files), items))
    return _build_corpus((row._replace(direction=row.direction.or_else(files.direction)) for row in segments), files)


def _select_direction(corpus: Corpus, files: CorpusFiles) -> Corpus:
    """Select among sentences that were read before the languages were known, as their rows would have been."""
    directions, kept = DirectionFilter(corpus.name, files.given_direction, files.both_directions), []
    for sentence in corpus:
        if (stated := directions.keep(sentence.src_lang or "", sentence.tgt_lang or "")) is not None:
            kept.append(replace(sentence, direction=stated.or_else(files.direction)))
    directions.require_some()
    directions.report()
    return corpus if kept == corpus else corpus.with_sentences(kept)


def _to_segments(corpus: Corpus) -> Iterator[Segment]:
    return (sentence.segment._replace(direction=sentence.direction) for sentence in corpus)


def _build_corpus(segments: Iterable[Segment], files: CorpusFiles, names: Sequence[object] = ()) -> Corpus:
    corpus = Corpus(place_in_documents(with_reverses(segments) if files.both_directions else segments), files)
    if len(names) > 1:
        corpus.name = ", ".join(map(str, names))
    if not corpus:
        raise UserError(f"{corpus.name}: the corpus is empty")
    if files.both_directions and not any(sentence.segment.is_complete for sentence in corpus):
        raise no_references(corpus.name)
    return corpus


# ---- Streams of segments, which do not hold a corpus in memory ----


def read_segments(files: CorpusFiles) -> Iterator[Segment]:
    """Yield one corpus's segments, with only the languages that the file states and the options do not."""
    assert files.data
    for file in filter(None, (files.data, files.ref, files.docs)):
        if file.exists() and not (file.is_file() or file.is_dir()):
            raise UserError(f"{file} is a pipe or a device, but must be read more than once; save it to a file")
    for language in files.languages.values():
        require_language(language)
    segments = with_bad_sources_emptied(read_any_format(files.data, files), files.data)
    return with_distinct_ids(with_versions_apart(segments))


def stream_corpora(corpora: Sequence[CorpusFiles]) -> list[Iterator[Segment]]:
    """Return each corpus's segments, with their directions, and with document ids that no two corpora share."""
    check_language_labels(corpora)
    return _with_numbered_ids([_read_with_directions(files) for files in corpora])


def _read_with_directions(files: CorpusFiles) -> Iterator[Segment]:
    """A segment's direction comes from its row or its columns, else from the options, else from the file names."""
    by_name = None
    for segment in read_segments(files):
        if not all(direction := segment.direction.or_else(files.direction)):
            if by_name is None:
                by_name = direction_by_name(files, direction)
                if any(by_name):
                    log.info("%s: taking %s from the file names", files.data, " and ".join(by_name.languages.values()))
            direction = direction.or_else(by_name)
        yield segment._replace(direction=direction)


def _with_numbered_ids(streams: list[Iterator[Segment]]) -> list[Iterator[Segment]]:
    """Prefix each document id with its corpus's number. Beside documents, a segment without an id becomes one."""
    if len(streams) == 1:
        return streams
    heads = [list(islice(stream, 1)) for stream in streams]
    has_documents = any(row.doc is not None for head in heads for row in head)

    def renamed(corpus: int, rows: Iterable[Segment]) -> Iterator[Segment]:
        for number, row in enumerate(rows, 1):
            yield row._replace(doc=f"{corpus}:{row.doc or number}" if has_documents else None, line=None)

    return [renamed(index + 1, chain(heads[index], stream)) for index, stream in enumerate(streams)]


def check_language_labels(corpora: Sequence[CorpusFiles]) -> None:
    """Refuse languages that would mislabel one of several corpora, as those that suit the first may."""
    if len(corpora) < 2:
        return
    first_directions: dict[object, Direction] = {}
    for files in corpora:
        is_read_twice = first_directions.setdefault((files.data, files.ref), files.direction) != files.direction
        conflict = conflict_with_names(files)
        row = _first_row_without_languages(files) if is_read_twice or conflict else None
        has_stated_direction = row and all(row.direction)
        if is_read_twice and has_stated_direction:
            raise UserError(f"the rows of {files.data} name their own directions; leave out --directions")
        if is_read_twice and row:
            raise UserError(
                f"--directions would give the same texts of {files.data} two directions; for a corpus and its "
                "reverse, give its own and --both-directions"
            )
        if conflict and not has_stated_direction:
            raise UserError(conflict)


def _first_row_without_languages(files: CorpusFiles) -> Segment | None:
    """Return None if the languages are needed to tell which of the file's texts are meant."""
    with without_log(), suppress(UserError):
        if files.data and detect_format(files.data) not in (XML, TMX):
            return next(read_segments(files.without_languages()), None)
    return None
