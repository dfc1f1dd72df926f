"""JSONL, JSON arrays, Parquet and rows in memory: objects with named keys, or Hugging Face's `translation` rows."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from cplcore.corpus.columns import (
    BESIDE_TEXTS,
    ROWS_SEARCHED,
    Columns,
    ColumnValues,
    Row,
    cell_text,
    document_column,
    find_columns,
    find_output_columns,
    no_source,
    rows_to_segments,
)
from cplcore.corpus.corpus import Segment
from cplcore.runtime.errors import UserError, require_extra
from cplcore.runtime.text import (
    PARQUET,
    InMemory,
    binary_format,
    check_unpacked_size,
    first_characters,
    naming_damage,
    parse_json,
    read_json_lines,
    read_text,
    unpacked_limit,
)
from cplcore.settings import CorpusFiles

_PARQUET_BATCH_ROWS = 1024
_MIN_VALUE_BYTES = 16  # so that a long run of nulls or of one number counts towards the limit too


def read_objects(path: Path | InMemory) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row as a dict, after the words that name it in messages."""
    if isinstance(path, InMemory):
        rows = path.rows()
    elif binary_format(path) == PARQUET:
        rows = ((f"{path}: row {number}", row) for number, row in enumerate(_read_parquet(path), 1))
    elif path.is_file() and first_characters(path).startswith("["):
        rows = ((f"{path}: item {number}", row) for number, row in enumerate(parse_json(read_text(path), path), 1))
    else:
        rows = read_json_lines(path)
    for where, row in rows:
        if not isinstance(row, dict):
            raise UserError(f"{where}: expected a JSON object")
        yield where, row


def read_json_corpus(path: Path | InMemory, files: CorpusFiles) -> Iterator[Segment]:
    def rows() -> Iterator[Row]:
        objects = ((where, _flatten(row, files, where)) for where, row in read_objects(path))
        head, columns = list(islice(objects, ROWS_SEARCHED)), Columns([])
        for where, row in chain(head, objects):
            if list(row) != columns.names:
                values = [ColumnValues(other.get(key) for _, other in head) or ColumnValues([row[key]]) for key in row]
                columns = find_columns(list(row), values, files, where)
            if columns.src is None and row and row.get("translation", "") is not None:  # else an empty row
                raise no_source(columns.names, files, where)
            yield where, columns, list(row.values())

    return rows_to_segments(path, rows(), files)


def _flatten(row: dict[str, Any], files: CorpusFiles, where: str) -> dict[str, Any]:
    """Turn the languages of {"translation": {"de": ..., "en": ...}} into columns."""
    texts = row.get("translation")
    if not isinstance(texts, dict):
        return row
    outer, unmarked = [key for key in row if key != "translation"], set(files.column_names)
    if (doc := document_column(outer, where)) is not None:
        unmarked.add(outer[doc])
    return texts | {key if key in unmarked else key + BESIDE_TEXTS: row[key] for key in outer}


def read_json_outputs(path: Path, files: CorpusFiles) -> Iterator[Segment]:
    """Yield a system's outputs, each as a segment's `ref`."""

    def rows() -> Iterator[Row]:
        columns = None
        for where, row in read_objects(path):
            if not columns or list(row) != columns.names:
                columns = find_output_columns(list(row), where)
            assert columns.ref is not None
            key = columns.names[columns.ref]
            yield where, columns, list((row | {key: cell_text(row[key], key, where) or ""}).values())

    return rows_to_segments(path, rows(), files)


# ---- Parquet, through the optional pyarrow ----


def _read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    require_extra(path, "parquet", "pyarrow")
    from pyarrow import DictionaryArray, schema, struct
    from pyarrow.parquet import ParquetFile

    with path.open("rb") as raw, naming_damage(path, "Parquet file"):
        file = ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        check_unpacked_size(path, max(_MIN_VALUE_BYTES * values, sum(group.total_byte_size for group in groups)))
        # A repeated text is stored once, so each row may be as large as its whole group is on paper.
        safe_rows = unpacked_limit(path) // max([1, *(group.total_byte_size for group in groups)])
        batches = partial(file.iter_batches, min(safe_rows, _PARQUET_BATCH_ROWS), use_threads=False)
        size = 0
        for batch in batches():
            for column in batch.columns:
                size += (column.dictionary_decode() if isinstance(column, DictionaryArray) else column).nbytes
            check_unpacked_size(path, size)
        readable = schema(list(_in_microseconds(struct(file.schema_arrow))))
        for batch in batches():
            yield from batch.cast(readable, safe=False).to_pylist(maps_as_pydicts="strict")


def _in_microseconds(arrow_type: Any) -> Any:
    """Return the type without nanoseconds, which pyarrow converts to Python only where pandas is installed."""
    import pyarrow as pa

    def convert(field: Any) -> Any:
        return field.with_type(_in_microseconds(field.type))

    match arrow_type:
        case pa.TimestampType(unit="ns"):
            return pa.timestamp("us", arrow_type.tz)
        case pa.DurationType(unit="ns"):
            return pa.duration("us")
        case pa.Time64Type():
            return pa.time64("us")
        case pa.StructType():
            return pa.struct(map(convert, arrow_type))
        case pa.MapType():
            return pa.map_(arrow_type.key_field, convert(arrow_type.item_field))
        case pa.ListType() | pa.LargeListType() | pa.FixedSizeListType():
            return pa.large_list(convert(arrow_type.value_field))
    return arrow_type
