"""The folder that a run writes. Nothing in it that CPL did not write is replaced, moved or deleted.

Two files say what is ours. run.json holds the run's settings, and stands for the outputs of training and of an export.
The ledger, `.written`, holds the hash and name of every other output, so a file that a user has edited is the user's.
"""

import platform
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import cplcore
from cplcore import legacy
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import StrPath, backup_name, file_digest, naming_write_errors, write_json, write_lines
from cplcore.runtime.journal import JOURNAL_FOLDER, Journal
from cplcore.runtime.progress import stopwatch
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.text import optional_json_object, read_json_object

if TYPE_CHECKING:
    from filelock import BaseFileLock

FORMAT_VERSION = 1
RECORD_FILE, LEDGER_FILE, LOCK_FILE = "run.json", ".written", ".lock"
REPORT_FILES = "scores.json", "report.html", "table.md", "table.tex", "table.csv"
EVAL_FILES = *REPORT_FILES, "details.json"
TRAINING_OUTPUTS = "adapter", "model", "best", "checkpoints", "metrics.jsonl", "tensorboard", "profile"
_MODEL_FILES = "*.json", "*.safetensors", "*.jinja", "merges.txt", "*.model", "pytorch_model*.bin"
_LIBRARIES = "torch", "triton", "tokenizers", "safetensors", "sacrebleu", "unbabel-comet"


class RunFolder:
    """A run's output folder, for a `with` block. Every rank makes the same calls, and rank 0 writes.

    Without a path, nothing is written. A command gives the `inputs` that its flags name, each with its flag. Its
    folder then overwrites none of them, is locked against other jobs, and records how long the command took.
    """

    def __init__(
        self, path: StrPath | None, command: str, ranks: Ranks, inputs: Mapping[Path, str] | None = None
    ) -> None:
        self.path = None if path is None else Path(path)
        self.command, self.ranks, self.inputs = command, ranks, inputs
        self.record: dict[str, Any] = {"settings": {}}  # what run.json is to say
        self.previous: dict[str, Any] = {}  # what it said before this run
        if command != "run":  # a recipe's folder has no run.json
            self.previous = self.on_main(partial(read_run_record, command=command)) or {}
        self.is_recorded = False
        self._journal: Journal | None = None
        self._lock: BaseFileLock | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if not error and self._journal:
                self._journal.discard()
            if not error and self.is_recorded and self.inputs is not None:
                self.save_record(seconds=stopwatch.seconds())
        finally:
            if self._lock:
                self._lock.release()

    @property
    def journal(self) -> Journal:
        """The folder's journal. It is deleted when a run that asked for it ends well; other runs leave it alone."""
        self._journal = self._journal or Journal(self.path and self.path / JOURNAL_FOLDER, self.ranks)
        return self._journal

    def on_main(self, work: Callable[[Path], Any]) -> Any:
        """Have rank 0 call `work` with the folder's path, if there is one. All ranks get the result."""
        return self.path and self.ranks.on_main(partial(work, self.path))

    def claim(self, names: Collection[str], rewritten_input: Path | None = None) -> None:
        """Check, before any work, that writing the files `names` loses nothing, and make the folder.

        A `rewritten_input` may be among them, because it is written again with all that it holds.
        """
        self.on_main(partial(self._claim, names, rewritten_input))

    def _claim(self, names: Collection[str], rewritten_input: Path | None, folder: Path) -> None:
        ours = set(_recorded_outputs(folder))
        has_ledger = self.command != "train"
        # Such files are compared with their replacements when they are written.
        is_checked_later = has_ledger and legacy.may_hold_unrecorded_outputs(folder)
        for name in names:
            path = folder / name
            was_written = name in ours | _ledger_names(folder) and path.is_file()
            if rewritten_input and was_written and path.samefile(rewritten_input):
                ours.add(name)
                continue
            require_not_an_input(path, self.inputs or {})
            if not (is_checked_later or name in ours):
                _require_ours(path)
        if self.inputs is not None:
            self._lock = self._lock or lock_folder(folder)
        with naming_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
        if has_ledger:
            for path in filter(Path.is_file, (folder / name for name in sorted(ours))):
                _add_to_ledger(path, path)
            (folder / LEDGER_FILE).touch()

    def write(self, files: Iterable[tuple[str, Iterable[str]]]) -> None:
        """Write each (name, lines), and enter it in the ledger. Only rank 0 iterates over `files`."""

        def write_all(folder: Path) -> None:
            for name, lines in files:
                write_lines(folder / name, lines, before_replacing=_check_and_add_to_ledger)

        self.on_main(write_all)

    def remove(self, name: str) -> None:
        def remove_if_ours(folder: Path) -> None:
            _require_ours(folder / name)
            (folder / name).unlink(missing_ok=True)

        self.on_main(remove_if_ours)

    def save_record(self, settings: dict[str, Any] | None = None, **details: Any) -> None:
        """Add settings and other entries to the record, and write run.json."""
        self.record |= {"settings": self.record["settings"] | (settings or {}), **details}
        self.is_recorded = True
        self.on_main(self._write_record)

    def _write_record(self, folder: Path) -> None:
        versions = {"cpl": cplcore.__version__, "python": platform.python_version()}
        versions |= {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
        header = {"format_version": FORMAT_VERSION, "command": self.command, "versions": versions}
        write_json(folder / RECORD_FILE, header | self.record)

    @contextmanager
    def replacing_all(self) -> Iterator[Path]:
        """Yield a new folder to fill, on one rank, which then replaces this one. Edited files are moved aside."""
        assert self.path
        self._require_only_ours(self.path)
        with self.ranks.atomic_folder(out := self.path.resolve()) as new_folder:
            yield new_folder
            hashes = {path.name: file_digest(path) for path in sorted(new_folder.iterdir())}
            self.record |= {"files": list(hashes), "hashes": hashes}
            if self.inputs is not None:
                self.record["seconds"] = stopwatch.seconds()
            self._write_record(new_folder)
            self._require_only_ours(out)  # again, since the work took time
            self._move_edited_aside(out, hashes)

    def _require_only_ours(self, folder: Path) -> None:
        self.previous = read_run_record(folder, self.command) or {}
        if folder.exists() and (others := sorted({path.name for path in folder.iterdir()} - our_names(folder))):
            raise UserError(f"{folder} already holds {others[0]}; choose an empty or new --out")

    def _move_edited_aside(self, folder: Path, new_hashes: dict[str, str]) -> None:
        old_hashes = self.previous.get("hashes", {})
        paths = [folder / name for name in legacy.export_files_to_compare(self.previous)]
        paths = [path for path in paths if path.is_file() and path.parent == folder]
        edited = [
            path for path in paths if file_digest(path) not in (old_hashes.get(path.name), new_hashes.get(path.name))
        ]
        if edited:
            (aside := backup_name(folder)).mkdir()
            for path in edited:
                path.rename(aside / path.name)
            names = ", ".join(path.name for path in edited)
            log.info("%s: the earlier %s may hold edits, and is now in %s", folder, names, aside)


def lock_folder(folder: Path) -> "BaseFileLock":
    """Make the folder, and lock it against other jobs. The system frees a dead process's lock."""
    from filelock import FileLock, Timeout  # `cpl --help` need not wait for it

    with naming_write_errors(folder):
        try:
            return FileLock(folder / LOCK_FILE, timeout=0).acquire().lock
        except Timeout:
            raise UserError(f"another run is still using {folder}; wait, or choose another --out") from None


def require_not_an_input(target: Path, inputs: Mapping[Path, str]) -> None:
    """Refuse to write a file or folder that is an input, holds one, or belongs to a model that is one."""
    if not target.exists():
        return
    is_model_file = any(map(target.match, _MODEL_FILES)) and target.name not in EVAL_FILES
    for path, flag_name in inputs.items():
        holds_it = target.resolve() in path.resolve().parents
        if path.samefile(target) or holds_it or (is_model_file and path.samefile(target.parent)):
            raise UserError(f"this would overwrite {target}, which is read for {flag_name}; choose another --out")


# ---- run.json ----


def read_run_record(folder: Path, command: str) -> dict[str, Any] | None:
    """Return the record of an earlier run of `command` in `folder`. Another command's folder is refused."""
    path = folder / RECORD_FILE
    if not path.is_file():
        return None
    record = read_json_object(path)
    if "format_version" not in record:
        raise UserError(f"{path} was not written by CPL; move it, or choose another --out")
    if record["format_version"] != FORMAT_VERSION:
        raise UserError(f"{path}: unknown format {record['format_version']!r}; it may come from a newer CPL")
    if record.get("command") != command:
        raise UserError(f"{folder} holds the output of `cpl {record.get('command')}`; choose another --out")
    return record


def _recorded_outputs(folder: Path) -> Collection[str]:
    """Return the outputs that run.json stands for, which need no line in the ledger."""
    record = optional_json_object(folder / RECORD_FILE)
    if record.get("command") == "train":
        return TRAINING_OUTPUTS
    if record.get("command") in ("export", "rounds", "init"):
        return record.get("files", ())
    return () if (folder / LEDGER_FILE).exists() else legacy.outputs_without_ledger(folder, record)


def our_names(folder: Path) -> set[str]:
    """Return the entries of `folder` that CPL wrote, whether or not they were edited since."""
    listed = {*_ledger_names(folder), *_recorded_outputs(folder), LEDGER_FILE, JOURNAL_FOLDER, LOCK_FILE}
    if "format_version" in optional_json_object(folder / RECORD_FILE):
        listed.add(RECORD_FILE)
    return {path.name for path in folder.iterdir() if path.name in listed}


# ---- The ledger ----


def _ledger_lines(folder: Path) -> list[str]:
    path = folder / LEDGER_FILE
    return path.read_text(encoding="utf-8").splitlines() if path.is_file() else []


def _ledger_names(folder: Path) -> set[str]:
    return {line.partition(" ")[2] for line in _ledger_lines(folder)}


def _add_to_ledger(path: Path, contents: Path) -> None:
    """Record that `path` has, or is about to get, the bytes of the file `contents`."""
    with (path.parent / LEDGER_FILE).open("a", encoding="utf-8") as file:
        file.write(f"\n{file_digest(contents)} {path.name}")  # the break comes first, to end a line that a kill tore


def _require_ours(path: Path, replacement: Path | None = None) -> None:
    """Refuse to replace or delete a user's file. To replace a file by its equal loses nothing, whoever wrote it."""
    if not (path.exists() or path.is_symlink()):
        return
    if path.is_file() and not path.is_symlink():
        found = file_digest(path)
        if f"{found} {path.name}" in _ledger_lines(path.parent) or (replacement and found == file_digest(replacement)):
            return
    how = "has been changed since CPL wrote it" if path.name in _ledger_names(path.parent) else "was not written by CPL"
    raise UserError(f"this would overwrite {path}, which {how}; move it, or choose another --out")


def _check_and_add_to_ledger(path: Path, replacement: Path) -> None:
    _require_ours(path, replacement)
    _add_to_ledger(path, replacement)
