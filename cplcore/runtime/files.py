"""Hashing files, and writing them so that a kill or a full disk never leaves half of one under its final name.

The standard library has no atomic write, and none of our dependencies syncs before it renames, or replaces a folder.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from cplcore.runtime.errors import UserError

StrPath = str | os.PathLike[str]
_LARGE_FILE_BYTES = 2**28
_large_file_digests: dict[tuple[int, ...], str] = {}


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cpl", name)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_name(path: Path) -> Path:
    """Return where `path` is built before it is renamed into place."""
    return path.with_name(f".{path.name}.partial")


def backup_name(path: Path) -> Path:
    """Return the first free name among `path`.old1, .old2 and so on."""
    names = (path.with_name(f"{path.name}.old{number}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


@contextmanager
def naming_write_errors(path: Path) -> Iterator[None]:
    """Report a failed write() or fsync() with the file's name, which Python's error lacks."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from None


def _keep_mode(old: Path, new: Path) -> None:
    # Only if they differ: some file systems have one mode for all files, and refuse to set it.
    if old.exists() and old.stat().st_mode != new.stat().st_mode:
        shutil.copymode(old, new)


@contextmanager
def atomic_file(path: Path, before_replacing: Callable[[Path, Path], None] | None = None) -> Iterator[Path]:
    """Yield a name to write to, which then becomes `path`. `before_replacing` gets both, and may refuse."""
    partial = partial_name(path)
    with naming_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if path.exists():
                partial.touch(0o600)  # private until it has the mode of what it replaces
            yield partial
            _keep_mode(path, partial)
            sync(partial)
            if before_replacing:
                before_replacing(path, partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def begin_folder(path: Path) -> None:
    """Make an empty `partial_name(path)` to fill; `commit_folder` then puts it in place."""
    shutil.rmtree(partial_name(path), ignore_errors=True)
    with naming_write_errors(path):
        partial_name(path).mkdir(0o700 if path.exists() else 0o777, parents=True)


def commit_folder(path: Path, keep_others: bool) -> None:
    partial, replaced = partial_name(path), path.with_name(f".{path.name}.replaced")
    with naming_write_errors(path):
        if keep_others and path.is_dir():
            for other in path.iterdir():
                if not (partial / other.name).exists():
                    copy = shutil.copytree if other.is_dir() else shutil.copy2
                    copy(other, partial / other.name)
        for file in [*partial.iterdir(), partial]:
            _keep_mode(path / file.relative_to(partial), file)
            sync(file)
        if path.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            path.rename(replaced)
        partial.rename(path)
        sync(path.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def remove_ours(folder: Path, *patterns: str) -> None:
    """Delete the files that match, and then the folder, unless it holds other files."""
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        path.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def write_lines(path: Path, lines: Iterable[str], before_replacing: Callable[[Path, Path], None] | None = None) -> None:
    with atomic_file(path, before_replacing) as partial, partial.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(line + "\n" for line in lines)


def json_line(value: Any) -> str:
    """Return JSON that is one line, also for readers that break lines at Unicode's other separators."""
    text = json.dumps(value, ensure_ascii=False)
    return text.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029").replace("\x85", "\\u0085")


def json_document(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2)


def write_json(path: Path, value: Any) -> None:
    write_lines(path, [json_document(value)])


def digest(value: Any) -> str:
    """Return a short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def file_stamp(path: Path) -> tuple[int, ...]:
    """Return numbers that change whenever the file does, but for two writes within one tick of the clock."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_digest(path: Path) -> str:
    """Return a file's SHA-256. A large file, such as a metric's weights, is read once and not by every stage."""
    if (stamp := file_stamp(path)) in _large_file_digests:
        return _large_file_digests[stamp]
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    if path.stat().st_size >= _LARGE_FILE_BYTES:
        _large_file_digests[stamp] = sha256
    return sha256
