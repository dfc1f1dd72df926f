"""Whether a stage is finished, by the contents of all that it was made from."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from cplcore import legacy
from cplcore.cli.download import is_url
from cplcore.metrics.loading import metric_version
from cplcore.recipes.hub_commits import commits_of, has_moved
from cplcore.recipes.recipe import Stage
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import backup_name, digest, file_digest, write_json
from cplcore.runtime.run_folder import LEDGER_FILE, RECORD_FILE, our_names
from cplcore.runtime.text import read_json_object
from cplcore.settings import EXECUTION_SETTINGS

_MOST_HASHED_BYTES = 2**30  # a larger file, such as a model's weights, is known by its size and time


def _contents(path: Path) -> Any:
    if path.is_dir():
        return [(file.name, _contents(file)) for file in sorted(path.iterdir()) if file.is_file()]
    status = path.stat()
    return file_digest(path) if status.st_size <= _MOST_HASHED_BYTES else (status.st_size, status.st_mtime_ns)


def _read_on_the_side(stage: Stage) -> str:
    """A hash of what the stage reads without an option that names it as a file: metrics, and ContraPro's context."""
    options, read = stage.options(), list[Any]()
    for name in stage.metrics:
        read += metric_version(name, options.metric_settings(name, with_defaults=False)).values()
    for path in getattr(options, "contrastive", []):
        read += map(_contents, sorted(path.parent.glob(f"{path.stem}.context.*")))
    return digest(read)


class StageState:
    """To be made once the stages that this one needs have run."""

    def __init__(self, stage: Stage) -> None:
        def described(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(described, value))
            if value not in stage.inputs or is_url(value):
                return value
            if not Path(value).exists():
                raise UserError(f"stage {stage.label} needs {value}, which no earlier stage wrote")
            return _contents(Path(value))

        values = {key: described(value) for key, value in stage.values.items() if key not in EXECUTION_SETTINGS}
        self.folder, made_from = stage.folder, digest([stage.command, values])
        self.record = {"made_from": made_from, "read_on_the_side": _read_on_the_side(stage)}
        self.inputs = [Path(value).resolve() for value in stage.inputs if not is_url(value)]
        self.path = stage.folder.parent / ".stages" / f"{stage.name}.json"
        self._stage = stage

    @cached_property
    def _commits(self) -> dict[str, str]:
        return commits_of(self._stage)

    def _stored(self) -> dict[str, Any]:
        return read_json_object(self.path) if self.path.is_file() else {}

    @cached_property
    def _moved(self) -> list[str]:
        stored = self._stored().get("commits", {})
        return [name for name, then in stored.items() if has_moved(name, then, self._commits.get(name, then))]

    def _fits(self, stored: dict[str, Any]) -> bool:
        if "made_from" in stored and all(stored.get(key, value) == value for key, value in self.record.items()):
            return True
        former = legacy.former_stage_values(self._stage.values, stored)
        return former is not None and StageState(replace(self._stage, values=former))._fits(stored)

    def status(self) -> Literal["new", "started", "finished", "changed"]:
        if not self.folder.exists():
            return "new"
        record = self._stored()
        if not self._fits(record) or self._moved:
            return "changed"
        is_whole = "outputs" in record and all((self.folder / name).exists() for name in record["outputs"])
        return "finished" if is_whole else "started"

    def _set_earlier_output_aside(self) -> None:
        """A user's own files in the stage's folder stay where they are."""
        ours = [self.folder / name for name in sorted(our_names(self.folder))]
        if read := [path for path in self.inputs if any(path.is_relative_to(own.resolve()) for own in ours)]:
            raise UserError(f"{read[0]} is an input of the stage that writes there; move it, or choose another --out")
        if ours:
            (aside := backup_name(self.folder)).mkdir()
            # The records go last, so that a kill in between leaves the rest still known for ours.
            for path in sorted(ours, key=lambda path: path.name in (RECORD_FILE, LEDGER_FILE)):
                path.rename(aside / path.name)
            cause = f"{self._moved[0]} changed on the hub" if self._moved else "its options or inputs changed"
            log.info("%s; the earlier output is now in %s", cause, aside)

    def begin(self) -> None:
        if self.status() == "changed":
            self._set_earlier_output_aside()
        write_json(self.path, self.record | {"commits": self._commits})

    def complete_record(self) -> None:
        """Add what earlier releases did not record to a finished stage's, so that later changes of it are seen."""
        record = self._stored()
        if (whole := record | self.record | {"commits": record.get("commits", {}) | self._commits}) != record:
            write_json(self.path, whole)

    def finish(self) -> None:
        outputs = [name for name in our_names(self.folder) if name[0] != "." and name != "checkpoints"]
        write_json(self.path, self._stored() | {"outputs": sorted(outputs)})
