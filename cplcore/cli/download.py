"""Downloading a file once, into the cache.

`urlretrieve` has no time limit, and pooch would keep a login page in place of the file.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from filelock import FileLock

from cplcore import __version__
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import atomic_file, cache_folder, digest
from cplcore.runtime.progress import progress_bar

_TIMEOUT_SECONDS = 60


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def fetch(url: str) -> Path:
    """Return the local copy of an http(s) URL. Only a whole download enters the cache."""
    with _naming_failures(url):
        if not (path := _cached_path(url)).is_file():
            with FileLock(path.parent / ".lock"):
                if not path.is_file():  # another process may have held the lock to download it
                    with atomic_file(path) as partial, partial.open("wb") as file, _naming_failures(url):
                        _download(url, file, path.name)
    return path


def _cached_path(url: str) -> Path:
    """Return a path that keeps the URL's file name, which tells a corpus's format and languages."""
    name = re.sub(r"[^\w.-]", "_", unquote(urlsplit(url).path.rpartition("/")[2]), flags=re.ASCII)[-120:].lstrip(".")
    return cache_folder("downloads") / digest(url) / (name or "download")


def _download(url: str, file: BinaryIO, label: str) -> None:
    request = Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers={"User-Agent": f"cpl/{__version__}"})
    with urlopen(request, timeout=_TIMEOUT_SECONDS) as response, progress_bar(label, response.length or 0, "B") as bar:
        expected, bar.unit_scale = response.length, True
        while chunk := response.read(2**16):
            if not file.tell() and re.match(rb"\s*<(!doctype )?html", chunk, re.I):
                raise ValueError("the server sent a web page, not the file")
            bar.update(file.write(chunk))
    if expected is not None and file.tell() != expected:
        raise ValueError(f"the connection closed after {file.tell():,} of {expected:,} bytes")


@contextmanager
def _naming_failures(url: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, HTTPException) as error:
        raise UserError(f"cannot download {url}: {error}") from None
