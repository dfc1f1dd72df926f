"""Reading users' files as lines, JSON or TOML: plain or compressed, in Unicode or a named encoding, within limits."""

import io
import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, TextIO, TypeVar, cast

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json
from xopen import xopen

from cplcore.runtime.errors import UserError, first_problem

MAX_LINE = 2**24  # characters in a line, a table cell or an XML element
MAX_WHOLE_FILE = 2**29  # characters in a file that cannot be streamed, such as one JSON array
MAX_NESTING = 200  # the JSON parser's limit; XML is held to the same
# A compressed file may unpack to the larger of these. Real text shrinks about threefold.
MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO = 2**28, 100
START_LENGTH = 2**16  # the characters from which a file's format is told

PARQUET, WORKBOOK = "a Parquet file", "an Excel workbook or a zip archive"
_LFS_POINTER = "a Git LFS pointer (run `git lfs pull`)"
_SIGNATURES = {
    rb"PAR1\x15": PARQUET,
    rb"PK\x03\x04": WORKBOOK,
    rb"\xd0\xcf\x11\xe0": "an .xls, .doc or password-protected Office file",
    rb"ARROW1\0|\xff{4}": "an Arrow file",
    rb"%PDF-\d": "a PDF file",
    rb"\{\\rtf": "an RTF file",
    rb".{257}ustar[\0 ].{0,2}\0": "a tar archive",
    rb"version https://git-lfs": _LFS_POINTER,
}
_Model = TypeVar("_Model", bound=BaseModel)


# ---- Binary and compressed files ----


def _format_by_signature(head: bytes) -> str | None:
    return next((name for signature, name in _SIGNATURES.items() if re.match(signature, head, re.S)), None)


def binary_format(path: Path) -> str | None:
    """Return what a file is, if its first bytes say that it is not text. A pipe is left unread."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return _format_by_signature(file.read(512))


def refuse_lfs_pointers(paths: Iterable[Path]) -> None:
    for path in paths:
        if binary_format(path) == _LFS_POINTER:
            raise UserError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its clone")


def unpacked_limit(path: Path) -> int:
    return max(MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO * path.stat().st_size)


def check_unpacked_size(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES and size > (limit := unpacked_limit(path)):
        raise UserError(f"{path}: unpacks to more than the limit of {limit:,} bytes; save it as uncompressed text")


@contextmanager
def naming_damage(path: Path, file_type: str) -> Iterator[None]:
    """Turn a library's error in the block into a `UserError` that names the file."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the libraries' errors have no common base
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"{path}: a damaged or incomplete {file_type}: {cause}") from None


@contextmanager
def _open_unpacked(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        # With no name, xopen goes by content: browsers unpack a download, and keep its name.
        cast(io.FileIO, file.raw).name = ""
        with naming_damage(path, "compressed file"), xopen(file, "rb", threads=0) as stream:
            yield stream


@cache
def _check_compressed(path: Path, _size: int, _modified: int) -> None:
    """Unpack the whole file, which is far quicker than parsing, to find a bomb or a cut-off download before any row."""
    with _open_unpacked(path) as stream:
        while stream.read(2**20):
            check_unpacked_size(path, stream.tell())


# ---- Text ----


@contextmanager
def _open_text(path: Path, encoding: str | None = None, errors: str = "strict") -> Iterator[TextIO]:
    """Open a file as text. `encoding` is that of --encoding, where it applies. A byte-order mark outranks it."""
    with _open_unpacked(path) as stream:
        if path.is_file() and not isinstance(getattr(stream, "raw", None), io.FileIO):
            _check_compressed(path, path.stat().st_size, path.stat().st_mtime_ns)
        head = stream.peek(512)
        if name := _format_by_signature(head):
            raise UserError(f"{path} is {name}, not text")
        detected = json.detect_encoding(head)
        chosen = encoding if encoding and detected == "utf-8" else detected
        with io.TextIOWrapper(stream, chosen, errors, newline="\n") as text:
            yield text


def _encoding_error(path: Path, encoding: str | None, error: UnicodeError, lines_read: int) -> UserError:
    if isinstance(error, UnicodeDecodeError):
        lines_read += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
    option = ", or name its encoding, as in --encoding cp1252 for Excel's Western CSV" if encoding else ""
    return UserError(f"{path}:{lines_read + 1}: not {(encoding or 'utf-8').upper()} text; save it as UTF-8{option}")


def first_characters(path: Path) -> str:
    """Return how the file begins, after any white space. What tells a format is ASCII, so no encoding is needed."""
    with _open_text(path, errors="replace") as file:
        return file.read(START_LENGTH).lstrip()


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield the file's lines without their ends. Only LF and CRLF end a line."""
    number = 0
    with _open_text(path, encoding) as file:
        try:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise UserError(f"{path}:{number}: the line is over the limit of {MAX_LINE:,} characters")
                if "\0" in line:
                    raise UserError(f"{path}:{number}: a NUL byte, so this is not text; save the file as UTF-8")
                if number == 1 and not line.endswith("\n") and "\r" in line.rstrip():
                    raise UserError(f"{path}: its lines end with CR alone; save it with LF or CRLF")
                yield line.rstrip("\r\n")
        except UnicodeError as error:
            raise _encoding_error(path, encoding, error, number) from None


def read_chunks(path: Path, encoding: str | None = None) -> Iterator[str]:
    with _open_text(path, encoding) as file:
        try:
            yield from iter(partial(file.read, 2**18), "")
        except UnicodeError as error:
            # Only a pass by lines knows the line at fault, and it raises the error that names it.
            raise _encoding_error(path, encoding, error, sum(1 for _ in read_lines(path, encoding))) from None


def read_text(path: Path) -> str:
    chunks, size = [], 0
    for chunk in read_chunks(path):
        chunks.append(chunk)
        size += len(chunk)
        if size > MAX_WHOLE_FILE:
            raise UserError(f"{path}: over the limit of {MAX_WHOLE_FILE:,} characters for one JSON value; use JSONL")
    return "".join(chunks).replace("\r\n", "\n")


def one_line(text: str) -> str:
    """Return `text` with every kind of line break turned into a space."""
    return " ".join(part.strip() for part in text.splitlines() if part.strip())


def join_surrogates(text: str, errors: str) -> str:
    """Join the two UTF-16 halves in which Java and Excel write a character such as an emoji."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", errors)


# ---- JSON, TOML and records ----


def parse_json(text: str, where: object) -> Any:
    try:
        return from_json(text.removeprefix("\ufeff"))  # files joined by `cat` keep their byte-order marks
    except ValueError as error:
        cause = f"nested over the limit of {MAX_NESTING} levels" if "recursion limit" in str(error) else error
        raise UserError(f"{where}: not valid JSON: {cause}") from None


def read_json_object(path: Path) -> dict[str, Any]:
    value = parse_json(read_text(path), path)
    if not isinstance(value, dict):
        raise UserError(f"{path}: expected a JSON object")
    return value


def optional_json_object(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each value of a JSONL file, after its `path:line`."""
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            where = f"{path}:{number}"
            yield where, parse_json(line, where)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{path}: not valid TOML: save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path}: not valid TOML: {error}") from None


class Record(BaseModel):
    """A row of a user's file."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


def validated(model: type[_Model], row: Any, where: str) -> _Model:
    try:
        return model.model_validate(row)
    except ValidationError as error:
        raise UserError(f"{where}: {first_problem(error)}") from None


def read_records(path: Path, model: type[_Model]) -> Iterator[_Model]:
    """Yield each line of a JSONL file as an instance of `model`."""
    return (validated(model, row, where) for where, row in read_json_lines(path))


class InMemory(list[Any]):
    """Rows or lines that stand in for a file, in messages too."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        if isinstance(items, Mapping) or hasattr(items, "columns"):  # these would give their columns' names
            raise UserError("give a list of rows, such as `frame.to_dict('records')`, not a dict or table of columns")
        super().__init__(items)

    def __str__(self) -> str:
        return "the data in memory"

    def rows(self) -> Iterator[tuple[str, Any]]:
        for number, item in enumerate(self, 1):
            yield f"{self}: item {number}", item.model_dump(exclude_defaults=True) if isinstance(item, Record) else item
