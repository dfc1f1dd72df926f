"""The list, in an output folder, of the files that we wrote there. Nothing else in it is replaced or deleted.

A line holds a file's hash and name. So a file that a user has edited, or put in the place of ours, is the user's.
"""

import hashlib
from pathlib import Path

from cplcore.runtime.errors import UserError

LEDGER_FILE = ".written"
_LARGE_BYTES = 2**28
_large_digests: dict[tuple[int, ...], str] = {}


def file_stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever the file does, but for two writes within one tick of the file system's clock."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_digest(path: Path) -> str:
    """A file as large as a metric's weights is read once, and not by every stage."""
    if (stamp := file_stamp(path)) in _large_digests:
        return _large_digests[stamp]
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if path.stat().st_size >= _LARGE_BYTES:
        _large_digests[stamp] = found
    return found


def _ledger_lines(folder: Path) -> list[str]:
    path = folder / LEDGER_FILE
    return path.read_text(encoding="utf-8").splitlines() if path.is_file() else []


def ledger_names(folder: Path) -> set[str]:
    return {line.partition(" ")[2] for line in _ledger_lines(folder)}


def enter_in_ledger(path: Path, contents: Path) -> None:
    """Record that `path` has, or is about to get, the contents of that file."""
    with (path.parent / LEDGER_FILE).open("a", encoding="utf-8") as file:
        file.write(f"\n{file_digest(contents)} {path.name}")  # the break comes first, to end a line that a kill tore


def require_ours(path: Path, replacement: Path | None = None) -> None:
    """Before `path` is replaced or deleted. To replace a file by its equal loses nothing, whoever wrote it."""
    if not (path.exists() or path.is_symlink()):
        return
    if path.is_file() and not path.is_symlink():
        found = file_digest(path)
        if f"{found} {path.name}" in _ledger_lines(path.parent) or (replacement and found == file_digest(replacement)):
            return
    how = "has been changed since CPL wrote it" if path.name in ledger_names(path.parent) else "was not written by CPL"
    raise UserError(f"this would overwrite {path}, which {how}; move it, or choose another --out")
