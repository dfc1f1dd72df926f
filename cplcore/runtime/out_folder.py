"""The folder that a piece of work writes. Nothing in it that we did not write is replaced, moved or deleted."""

from collections.abc import Callable, Collection
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from cplcore.runtime.files import naming_write_errors
from cplcore.runtime.journal import JOURNAL_FOLDER, Journal
from cplcore.runtime.ledger import LEDGER_FILE, enter_in_ledger, ledger_names, require_ours
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.run_record import names_by_record, read_run_record, write_run_record
from cplcore.runtime.settings import StrPath


class OutFolder:
    """For a `with` block, which may be entered again. Without a path, nothing is written."""

    def __init__(self, path: StrPath | None, command: str, ranks: Ranks) -> None:
        self.path, self.command, self.ranks = None if path is None else Path(path), command, ranks
        self.recorded: dict[str, Any] = {"settings": {}}
        self.earlier: dict[str, Any] = {}
        if command != "run":  # which writes no record of its own
            self.earlier = self.on_main(partial(read_run_record, command=command)) or {}
        self.has_recorded, self._depth = False, 0

    @classmethod
    def of(cls, out: "Out", command: str, ranks: Ranks) -> "OutFolder":
        if isinstance(out, OutFolder):
            return out
        if out is not None:
            ranks.require_joined()
        return cls(out, command, ranks)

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
        self.has_recorded = True
        self.on_main(lambda folder: write_run_record(folder, self.command, self.recorded))

    def _require_no_input(self, target: Path) -> None:
        """Only the command line knows all that a job reads."""

    def _hold(self, folder: Path) -> None:
        """The command line also takes a lock."""
        with naming_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)

    def _claim(self, names: Collection[str], extended: Path | None, folder: Path) -> None:
        vouched = set(names_by_record(folder))
        # An interrupted run of release 1 left outputs with no record. Writing them again shows if they are equal.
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
