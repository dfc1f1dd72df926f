"""Finding a model's files: a local folder as it is, or a download from the Hugging Face hub."""

import glob
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError
from tqdm.auto import tqdm

from cplcore.runtime.errors import UserError
from cplcore.runtime.progress import bar_stream

# All that is needed of a model before its weights.
SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "*.spm"]


def local_folder(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """Return the folder `name`, or download the files that match `patterns` from `org/repo` or `org/repo/folder`."""
    if Path(name).is_dir():
        return Path(name)
    parts = Path(name).parts
    repository, subfolder = "/".join(parts[:2]), Path(*parts[2:])
    is_mistyped_path = subfolder.parts and (Path(parts[0]).exists() or ".." in parts)
    if Path(name).exists() or name.startswith((".", "/", "~")) or is_mistyped_path:
        raise UserError(f"{name}: no such folder")
    allowed = [str(Path(glob.escape(str(subfolder)), pattern)) for pattern in patterns]
    try:
        with redirect_stderr(bar_stream()):
            root = snapshot_download(repository, revision=revision, allow_patterns=allowed, tqdm_class=_DownloadBar)
    except Exception as error:  # its type depends on the HTTP library of the hub's release
        message = _explain_failure(error, repository, revision)
        raise UserError(f"{name}: {message}" if subfolder.parts else message) from None
    if subfolder.parts and not (root / subfolder).is_dir():
        raise UserError(f"{name}: no such folder, here or in the hub's {repository}")
    return root / subfolder


def commit_of(name: str, folder: Path) -> str:
    """Return the commit that `local_folder` downloaded `name` from. The hub's cache names a snapshot by it."""
    return folder.parts[-1 - len(Path(name).parts[2:])]


def download_more(name: str, folder: Path, files: list[str]) -> None:
    """Add files to a folder from `local_folder`. They come from the same commit, even if its branch has moved."""
    local_folder(name, list(map(glob.escape, files)), commit_of(name, folder))


class _DownloadBar(tqdm):
    """A progress bar that shows only while bytes arrive. The hub opens its bars even with nothing to download."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("name", None)
        kwargs.update(disable=kwargs.get("unit") != "B", delay=1)
        super().__init__(*args, **kwargs)

    def display(self, *args: Any, **kwargs: Any) -> Any:
        return self.n and super().display(*args, **kwargs)


def _explain_failure(error: Exception, name: str, revision: str | None) -> str:
    login = "log in with `hf auth login`, or set HF_TOKEN"
    causes = error, error.__cause__  # a refused file comes wrapped in an error about the cache
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return f"{name} is gated: accept its terms on its hub page, then {login}"
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        return f"{name} has no revision {revision!r} on the hub"
    if any(isinstance(cause, RepositoryNotFoundError) for cause in causes):
        return f"{name} is not a folder, and the hub has no such model; if it is private, {login}"
    for cause in causes:
        if isinstance(cause, HfHubHTTPError) and cause.response is not None:
            answer = f"the hub answered {cause.response.status_code} for {name}"
            if cause.server_message:
                answer += f" ({cause.server_message})"
            if cause.response.status_code not in (401, 403):
                return answer
            return (
                f"{answer}: access is denied. Unless a proxy blocks the hub, it needs a token that is valid and may "
                f"read it (a fine-grained one must be allowed to read gated repositories); {login}"
            )
    if constants.HF_HUB_OFFLINE:
        pinned = f" at revision {revision}" if revision else ""
        return f"{name} is not a folder, nor in the hub's cache{pinned}, and HF_HUB_OFFLINE forbids a download"
    first_line = str(error).strip().partition("\n")[0]
    return f"{name} is not a folder, and the hub did not provide it: {first_line}"
