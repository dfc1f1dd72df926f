"""From users' files and objects to a corpus: one of them, or several as a mix."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from cplcore.corpus.bad_sources import with_bad_sources_emptied
from cplcore.corpus.corpus import Corpus, Data, Sentence, no_references, place_in_documents, with_distinct_ids
from cplcore.corpus.directions import against_its_name, direction_by_name, with_reverses, with_versions_apart
from cplcore.corpus.formats import FORMATS, SGML, TEXT, TMX, XML, Format
from cplcore.corpus.formats.json_rows import read_json_corpus
from cplcore.corpus.formats.rows import DirectionFilter
from cplcore.corpus.formats.segment import Segment
from cplcore.corpus.kinds import file_kind
from cplcore.corpus.languages import require_language, same_language
from cplcore.runtime.errors import UserError, log, without_log
from cplcore.runtime.files import StrPath
from cplcore.runtime.text import InMemory
from cplcore.settings import CorpusFiles, Direction


def _check_options(path: Path, kind: str, files: CorpusFiles) -> None:
    if not FORMATS.get(kind, Format()).reader:
        raise UserError(f"{path} is {kind}, which is not read as a corpus; save its texts one a line, or as a table")
    if kind in (XML, SGML) and files.ref and (other := file_kind(files.ref)) not in (XML, SGML):
        raise UserError(f"{path} is {kind}, so --ref must be too; {files.ref} is {other}")
    if kind != TEXT and (files.docs or (files.ref and kind not in (XML, SGML))):
        raise UserError(f"{path} is {kind}, but {'--docs' if files.docs else '--ref'} goes with a plain source file")
    if files.columns and (files.ref or files.docs or kind in (XML, SGML, TMX)):
        raise UserError(f"{path} is {kind}, which has no columns; leave out --columns")


def read_segments(files: CorpusFiles) -> Iterator[Segment]:
    """The corpus row by row, without holding it in memory."""
    path = files.data
    assert path
    for file in filter(None, (path, files.ref, files.docs)):
        if file.exists() and not (file.is_file() or file.is_dir()):
            raise UserError(f"{file} is a pipe or a device, but must be read more than once; save it to a file")
    for language in files.languages.values():
        require_language(language)
    _check_options(path, kind := file_kind(path), files)
    reader = resolve_name(f"cplcore.corpus.formats.{FORMATS[kind].reader}")
    return with_distinct_ids(with_versions_apart(with_bad_sources_emptied(reader(path, files), path)))


def directed_segments(files: CorpusFiles) -> Iterator[Segment]:
    """Each with its direction: from its row or its columns, else from the options, else from the files' names."""
    by_name = None
    for segment in read_segments(files):
        if not all(direction := segment.direction.or_else(files.direction)):
            if by_name is None:
                by_name = direction_by_name(files, direction)
                if any(by_name):
                    log.info("%s: taking %s from the file names", files.data, " and ".join(by_name.languages.values()))
            direction = direction.or_else(by_name)
        yield segment._replace(direction=direction)


def apart(parts: Sequence[Iterable[Segment]]) -> list[Iterator[Segment]]:
    """With ids that no two parts share. Beside documents, a segment that has none is one of its own."""
    streams = [iter(part) for part in parts]
    if len(streams) == 1:
        return streams
    firsts = [list(islice(stream, 1)) for stream in streams]
    has_documents = any(row.doc is not None for first in firsts for row in first)

    def renamed(number: int, rows: Iterable[Segment]) -> Iterator[Segment]:
        for place, row in enumerate(rows, 1):
            yield row._replace(doc=f"{number}:{row.doc or place}" if has_documents else None, line=None)

    return [renamed(number, chain(*own)) for number, own in enumerate(zip(firsts, streams, strict=True), 1)]


def _first_row_as_it_stands(files: CorpusFiles) -> Segment | None:
    """None where it takes languages to tell which texts are meant."""
    with without_log(), suppress(UserError):
        if files.data and file_kind(files.data) not in (XML, TMX):
            return next(read_segments(files.without_languages()), None)
    return None


def require_rightly_labelled(corpora: Sequence[CorpusFiles]) -> None:
    """Among several corpora, languages that suit the first could mislabel the next."""
    first_reading: dict[object, Direction] = {}
    for files in corpora if len(corpora) > 1 else ():
        is_read_twice = first_reading.setdefault((files.data, files.ref), files.direction) != files.direction
        problem = against_its_name(files)
        row = _first_row_as_it_stands(files) if is_read_twice or problem else None
        if is_read_twice and row and all(row.direction):
            raise UserError(f"the rows of {files.data} name their own directions; leave out --directions")
        if is_read_twice and row:
            raise UserError(
                f"--directions would give the same texts of {files.data} two directions; for a corpus and its "
                "reverse, give its own and --both-directions"
            )
        if problem and not (row and all(row.direction)):
            raise UserError(problem)


def directed_parts(corpora: Sequence[CorpusFiles]) -> list[Iterator[Segment]]:
    require_rightly_labelled(corpora)
    return apart([directed_segments(files) for files in corpora])


def labelled_parts(corpora: Sequence[CorpusFiles]) -> list[Iterator[Segment]]:
    """For `cpl corpus`, which writes directions only where its options do not say it all: in a mix, or as rows did."""
    if len(corpora) > 1 or corpora[0].both_directions:
        return directed_parts(corpora)
    rows = read_segments(files := corpora[0])
    return [
        (row._replace(direction=row.direction.or_else(files.direction)) if any(row.direction) else row for row in rows)
    ]


def _joined(parts: Sequence[Iterable[Segment]], files: CorpusFiles, names: Sequence[object]) -> Corpus:
    segments = chain.from_iterable(parts)
    corpus = Corpus(place_in_documents(with_reverses(segments) if files.both_directions else segments), files)
    if len(names) > 1:
        corpus.name = ", ".join(map(str, names))
    if not corpus:
        raise UserError(f"{corpus.name}: the corpus is empty")
    if files.both_directions and not any(sentence.segment.is_complete for sentence in corpus):
        raise no_references(corpus.name)
    return corpus


def read_corpora(corpora: Sequence[CorpusFiles], usual: dict[str, Any]) -> Corpus:
    """One after another. `usual` are an adapter's languages."""
    differing = {key: None for key in Direction._fields if len({getattr(files, key) for files in corpora}) > 1}
    common, *corpora = (files.with_usual(usual) for files in (corpora[0].model_copy(update=differing), *corpora))
    return _joined(directed_parts(corpora), common, [files.data for files in corpora])


def _in_memory(items: InMemory, files: CorpusFiles) -> Corpus:
    if files.ref or files.docs:
        raise UserError("`ref` and `docs` name files, and go with a source file")
    if items and all(isinstance(item, Sentence) for item in items):
        corpus = _in_direction(Corpus(items, files), files)
        rows: Iterable[Segment] = (sentence.segment._replace(direction=sentence.direction) for sentence in corpus)
        return _joined([rows], files, []) if files.both_directions else corpus
    texts = str | float | None  # a data frame's column has NaN or None in its empty cells
    rows = read_json_corpus(InMemory({"doc": "1", "src": i} if isinstance(i, texts) else i for i in items), files)
    rows = with_versions_apart(with_bad_sources_emptied(rows, items))
    rows = (row._replace(direction=row.direction.or_else(files.direction)) for row in rows)
    return _joined([rows], files, [])


def _in_direction(corpus: Corpus, wanted: CorpusFiles) -> Corpus:
    """The sentences that were read before the languages were known, selected as their rows would have been."""
    directions, kept = DirectionFilter(corpus.name, wanted.asked, wanted.both_directions), []
    for sentence in corpus:
        if (stated := directions.keep(*(language or "" for language in sentence.direction))) is not None:
            kept.append(replace(sentence, direction=stated.or_else(wanted.direction)))
    directions.require_some()
    directions.report()
    return corpus if kept == corpus else corpus.with_sentences(kept)


def as_corpus(data: Data, asked: dict[str, Any], usual: dict[str, Any] | None = None) -> Corpus:
    """The user's languages, and then an adapter's, count where `data` was given none."""
    if isinstance(data, Corpus) and data:
        for key, own in data.files.asked.languages.items():
            if not same_language(own, asked.get(key, own)):
                raise UserError(f"{data.name} was read with {key} {own}, but here it is {asked[key]}")
        files = CorpusFiles(both_directions=data.files.both_directions, **data.files.asked.languages | asked)
        return _in_direction(data, files.with_usual(usual or {})) if asked or usual else data
    if isinstance(data, str | os.PathLike):
        data = CorpusFiles(data=Path(data))
    if isinstance(data, CorpusFiles):
        return read_corpora([data.with_defaults(asked)], usual or {})
    return _in_memory(InMemory(data), CorpusFiles.checked(asked).with_usual(usual or {}))


def read_source(data: StrPath | Iterable[Any], files: CorpusFiles) -> Corpus:
    """Read one corpus, from a file or from memory."""
    if isinstance(data, str | os.PathLike):
        return read_corpora([files.part(CorpusFiles, data=Path(data))], {})
    return _in_memory(InMemory(data), files)


def read_mix(sources: Sequence[StrPath | Iterable[Any]], files: CorpusFiles) -> Corpus:
    """Read several corpora, some of which may have been read already, as one."""
    if files.ref or files.docs:
        raise UserError("`ref` and `docs` go with one source file; read each with its own, and give the results")
    one_way = files.part(CorpusFiles, both_directions=False)
    parts = [
        as_corpus(data, files.languages) if isinstance(data, Corpus) else read_source(data, one_way) for data in sources
    ]
    rows = [[sentence.segment._replace(direction=sentence.direction) for sentence in part] for part in parts]
    return _joined(apart(rows), files, [part.name for part in parts])
