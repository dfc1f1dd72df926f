"""The folder that a piece of work writes, and its run.json. Nothing in it that we did not write is replaced."""

import platform
from collections.abc import Callable, Collection
from functools import cached_property, partial
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from cplcore import __version__
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import (
    LEDGER_FILE,
    enter_in_ledger,
    ledger_names,
    naming_write_errors,
    require_ours,
    write_json,
)
from cplcore.runtime.journal import JOURNAL_FOLDER, Journal
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.settings import StrPath
from cplcore.runtime.text import optional_json_object, read_json_object

FORMAT_VERSION = 1
RECORD_FILE = "run.json"
REPORT_FILES = ("scores.json", "report.html", "table.md", "table.tex", "table.csv")
EVAL_FILES = (*REPORT_FILES, "details.json")
# Training writes run.json first, and that makes these its own.
TRAINING_OUTPUTS = ("adapter", "model", "best", "checkpoints", "metrics.jsonl", "tensorboard", "profile")
_LIBRARIES = ("torch", "triton", "tokenizers", "safetensors", "sacrebleu", "unbabel-comet")


def read_run_record(folder: Path, command: str) -> dict[str, Any] | None:
    """The record of an earlier run of `command` in `folder`. Another command's folder is refused."""
    path = folder / RECORD_FILE
    if not path.is_file():
        return None
    record = read_json_object(path)
    if "format_version" not in record:
        raise UserError(f"{path} was not written by CPL; move it, or choose another --out")
    if record.get("format_version") != FORMAT_VERSION:
        raise UserError(f"{path}: unknown format {record.get('format_version')!r}; it may come from a newer CPL")
    if record.get("command") != command:
        raise UserError(f"{folder} holds the output of `cpl {record.get('command')}`; choose another --out")
    return record


def write_run_record(folder: Path, command: str, contents: dict[str, Any]) -> None:
    versions = {"cpl": __version__, "python": platform.python_version()}
    versions |= {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
    record = {"format_version": FORMAT_VERSION, "command": command, "versions": versions}
    write_json(folder / RECORD_FILE, record | contents, guarded=False)


def names_by_record(folder: Path) -> Collection[str]:
    """What run.json vouches for. Format 1 has no ledger, and training and exports need none."""
    if not (folder / RECORD_FILE).is_file():
        return REPORT_FILES if _recipe_wrote_report(folder) else ()
    record = read_json_object(folder / RECORD_FILE)
    settings: dict[str, Any] = record.get("settings", {})
    match record.get("command"):
        case "train":
            return TRAINING_OUTPUTS
        case "export":
            return record.get("files", ())
        case _ if (folder / LEDGER_FILE).exists():
            return ()
        case "corpus":
            return "sft.jsonl", "preference.jsonl", "test.jsonl"
        case "sample":
            brought = Path(settings.get("candidates") or ".").parent == Path(settings.get("out", "."))
            scored_here = settings.get("metric") != "score" and not brought
            wrote_candidates = settings.get("model") or "sampled_with" in record or scored_here
            return ("pairs.jsonl", "candidates.jsonl") if wrote_candidates else ("pairs.jsonl",)
        case "eval" if settings.get("model") and (folder / "details.json").is_file():
            return *EVAL_FILES, *(
                f"{name}.txt" for name in read_json_object(folder / "details.json").get("outputs", ())
            )
        case "eval":
            return EVAL_FILES
    return ()


def _recipe_wrote_report(folder: Path) -> bool:
    """In format 1, which wrote all of a report's files at once."""
    is_format_1 = (folder / ".stages").is_dir() and not (folder / LEDGER_FILE).exists()
    return is_format_1 and all((folder / name).is_file() for name in REPORT_FILES)


def our_names(folder: Path) -> set[str]:
    """The entries of `folder` that our records list, whether or not they were edited since."""
    has_record = "format_version" in optional_json_object(folder / RECORD_FILE)
    bookkeeping = {LEDGER_FILE, JOURNAL_FOLDER, ".lock", *[RECORD_FILE] * has_record}
    listed = {*ledger_names(folder), *names_by_record(folder), *bookkeeping}
    return {path.name for path in folder.iterdir() if path.name in listed}


class OutFolder:
    """For a `with` block, which may be entered again. Without a path, nothing is written."""

    def __init__(self, path: StrPath | None, command: str, ranks: Ranks) -> None:
        self.path, self.command, self.ranks = None if path is None else Path(path), command, ranks
        self.recorded: dict[str, Any] = {"settings": {}}
        self.earlier: dict[str, Any] = {}
        if command != "run":  # which writes no record of its own
            self.earlier = self.on_main(partial(read_run_record, command=command)) or {}
        self._depth = 0

    @classmethod
    def of(cls, out: "Out", command: str, ranks: Ranks) -> "OutFolder":
        return out if isinstance(out, OutFolder) else cls(out, command, ranks)

    def __enter__(self) -> Self:
        self._depth += 1
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._depth -= 1
        if not (self._depth or error) and "journal" in vars(self):
            self.journal.discard()

    @cached_property
    def journal(self) -> Journal:
        return Journal(self.path and self.path / JOURNAL_FOLDER, self.ranks)

    def on_main(self, work: Callable[[Path], Any]) -> Any:
        """Have rank 0 do `work` with the folder, if there is one."""
        return self.path and self.ranks.on_main(partial(work, self.path))

    def record(self, settings: dict[str, Any], **details: Any) -> None:
        """Add to run.json."""
        self.recorded |= {"settings": self.recorded["settings"] | settings, **details}
        self.on_main(lambda folder: write_run_record(folder, self.command, self.recorded))

    def _require_no_input(self, target: Path) -> None:
        """Only the command line knows all that a job reads."""

    def _hold(self, folder: Path) -> None:
        """The command line also takes a lock."""
        with naming_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)

    def _claim(self, names: Collection[str], extended: Path | None, folder: Path) -> None:
        vouched = set(names_by_record(folder))
        # An interrupted run of format 1 left outputs but no record of them. Writing them again shows if they are equal.
        is_resumed = self.command != "train" and any(folder.glob(f"{JOURNAL_FOLDER}/*.jsonl"))
        for path in (folder / name for name in names):
            if extended and path.name in vouched | ledger_names(folder) and path.is_file() and path.samefile(extended):
                vouched.add(path.name)
                continue
            self._require_no_input(path)
            if not (is_resumed or path.name in vouched):
                require_ours(path)
        self._hold(folder)
        if self.command != "train":
            for path in filter(Path.is_file, (folder / name for name in sorted(vouched))):
                enter_in_ledger(path, path)
            (folder / LEDGER_FILE).touch()

    def claim(self, names: Collection[str], extended: Path | None = None) -> None:
        """Check, before any work, that writing `names` loses nothing.

        `extended` is an input that may be among them, because it is written again with all that it holds.
        """
        self.on_main(partial(self._claim, names, extended))


Out = StrPath | OutFolder | None
