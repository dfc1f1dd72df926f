"""Files named by URL, downloaded once."""

import re
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from filelock import FileLock

from cplcore import __version__
from cplcore.errors import UserError
from cplcore.files import cache_folder, digest, naming_write_errors, partial_name, sync
from cplcore.progress import progress_bar

TIMEOUT_SECONDS = 60


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def _cached_path(url: str) -> Path:
    """It keeps the URL's file name, which tells a corpus's format and languages."""
    name = re.sub(r"[^\w.-]", "_", unquote(urlsplit(url).path.rpartition("/")[2]), flags=re.ASCII)[-120:].lstrip(".")
    return cache_folder("downloads") / digest(url) / (name or "download")


def _save(response: HTTPResponse, path: Path) -> None:
    expected, partial = response.length, partial_name(path)
    try:
        with partial.open("wb") as file, progress_bar(path.name, expected or 0, "B") as bar:
            bar.unit_scale = True
            while chunk := response.read(2**16):
                if not file.tell() and re.match(rb"\s*<(!doctype )?html", chunk, re.I):
                    raise ValueError("the server sent a web page, not the file")
                file.write(chunk)
                bar.update(len(chunk))
            if expected is not None and file.tell() != expected:
                raise ValueError(f"the connection closed after {file.tell():,} of {expected:,} bytes")
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def fetch(url: str) -> Path:
    """The local copy of an http(s) URL. Only a whole download enters the cache."""
    if not is_url(url):
        raise UserError(f"{url}: only http and https URLs are downloaded")
    try:
        path = _cached_path(url)
        if path.is_file():
            return path
        with naming_write_errors(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / ".lock"):
            if not path.is_file():  # another process may have held the lock to download it
                request = Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers={"User-Agent": f"cpl/{__version__}"})
                with urlopen(request, timeout=TIMEOUT_SECONDS) as response:
                    _save(response, path)
    except (OSError, ValueError, HTTPException) as error:
        raise UserError(f"cannot download {url}: {error}") from None
    return path
