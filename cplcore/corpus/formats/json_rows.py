"""JSONL, one JSON array or Parquet: rows with named keys, or Hugging Face's `translation` rows."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from cplcore.corpus.formats import JSON, TEXT
from cplcore.corpus.formats.columns import (
    BESIDE_TEXTS,
    Columns,
    document_column,
    find_columns,
    find_output_columns,
    no_source,
)
from cplcore.corpus.formats.contents import ROWS_SEARCHED, Contents
from cplcore.corpus.formats.parquet import read_parquet
from cplcore.corpus.formats.rows import Row, cell_text, segments_of
from cplcore.corpus.formats.segment import Segment
from cplcore.corpus.kinds import file_kind, first_characters
from cplcore.runtime.errors import UserError
from cplcore.runtime.text import (
    PARQUET,
    InMemory,
    binary_kind,
    parse_json,
    read_json_lines,
    read_text,
)
from cplcore.settings import CorpusFiles


def read_json_rows(path: Path | InMemory) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSONL file or of one JSON array, or a Parquet file's rows, each with its place for errors."""
    if isinstance(path, InMemory):
        rows = path.rows()
    elif binary_kind(path) == PARQUET:
        rows = ((f"{path}: row {number}", row) for number, row in enumerate(read_parquet(path), 1))
    elif path.is_file() and not first_characters(path).startswith(("[", "{")) and file_kind(path) not in (JSON, TEXT):
        # For those two kinds, the parser's own error says more.
        raise UserError(f"{path} is {file_kind(path)}, where JSON or Parquet is expected")
    elif path.is_file() and first_characters(path).startswith("["):
        rows = ((f"{path}: item {number}", row) for number, row in enumerate(parse_json(read_text(path), path), 1))
    else:
        rows = ((f"{path}:{number}", row) for number, row in read_json_lines(path))
    for where, row in rows:
        if not isinstance(row, dict):
            raise UserError(f"{where}: expected a JSON object")
        yield where, row


def _flat_rows(path: Path | InMemory, files: CorpusFiles) -> Iterator[tuple[str, dict[str, Any]]]:
    for where, row in read_json_rows(path):
        if isinstance(texts := row.get("translation"), dict):
            outer = [key for key in row if key != "translation"]
            doc = document_column(outer, where)
            read = {*files.column_names, *([] if doc is None else [outer[doc]])}
            row = texts | {key if key in read else key + BESIDE_TEXTS: row[key] for key in outer}
        yield where, row


def _corpus_rows(path: Path | InMemory, files: CorpusFiles) -> Iterator[Row]:
    rows, columns = _flat_rows(path, files), Columns([])
    head = list(islice(rows, ROWS_SEARCHED))
    for where, row in chain(head, rows):
        if list(row) != columns.names:
            contents = [Contents(own.get(key) for _, own in head) or Contents([row[key]]) for key in row]
            columns = find_columns(list(row), contents, files, where)
        if columns.src is None and row and row.get("translation", "") is not None:  # else an empty row
            raise no_source(columns.names, files, where)
        yield where, columns, list(row.values())


def read_json_corpus(path: Path | InMemory, files: CorpusFiles) -> Iterator[Segment]:
    return segments_of(path, _corpus_rows(path, files), files)


def _output_rows(path: Path) -> Iterator[Row]:
    columns = None
    for where, row in read_json_rows(path):
        if not columns or list(row) != columns.names:
            columns = find_output_columns(list(row), where)
        assert columns.ref is not None
        key = columns.names[columns.ref]
        yield where, columns, list((row | {key: cell_text(row[key], key, where) or ""}).values())


def read_json_outputs(path: Path, files: CorpusFiles) -> Iterator[Segment]:
    """A system's outputs, each as a segment's `ref`."""
    return segments_of(path, _output_rows(path), files)
