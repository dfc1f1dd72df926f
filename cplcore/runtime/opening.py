"""Users' files, opened: plain or compressed, and never unpacked past a stated limit."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TextIO, cast

from xopen import xopen

from cplcore.runtime.errors import UserError

MAX_LINE = 2**24  # characters in a line, a table cell or an XML element
# A compressed file may unpack to the larger of these. Real text shrinks about threefold.
MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO = 2**28, 100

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


def _by_signature(head: bytes) -> str | None:
    return next((kind for signature, kind in _SIGNATURES.items() if re.match(signature, head, re.S)), None)


def binary_kind(path: Path) -> str | None:
    """What a file is, if its first bytes say that it is not text. A pipe is left unread."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return _by_signature(file.read(512))


def refuse_lfs_pointers(paths: Iterable[Path]) -> None:
    for path in paths:
        if binary_kind(path) == _LFS_POINTER:
            raise UserError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its clone")


def unpacked_limit(path: Path) -> int:
    return max(MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO * path.stat().st_size)


def check_unpacked_size(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES and size > (limit := unpacked_limit(path)):
        raise UserError(f"{path}: unpacks to more than the limit of {limit:,} bytes; save it as uncompressed text")


@contextmanager
def naming_damage(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own, with no common base
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"{path}: a damaged or incomplete {kind}: {cause}") from None


@contextmanager
def _open_unpacked(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        # With no name, xopen goes by content: browsers unpack a download, and keep its name.
        cast(io.FileIO, file.raw).name = ""
        with naming_damage(path, "compressed file"), xopen(file, "rb", threads=0) as stream:
            yield stream


@cache
def _check_whole(path: Path, _size: int, _modified: int) -> None:
    """Unpacking is far quicker than parsing, so a bomb or a cut-off download is found before any row is read."""
    with _open_unpacked(path) as stream:
        while stream.read(2**20):
            check_unpacked_size(path, stream.tell())


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    with _open_unpacked(path) as stream:
        if path.is_file() and not isinstance(getattr(stream, "raw", None), io.FileIO):
            _check_whole(path, path.stat().st_size, path.stat().st_mtime_ns)
        head = stream.peek(512)
        if kind := _by_signature(head):
            raise UserError(f"{path} is {kind}, not text")
        with io.TextIOWrapper(stream, json.detect_encoding(head), newline="\n") as text:
            yield text
