"""Whether a stage is finished. Its record in `.stages/` holds hashes of all that it was made from."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import HfApi
from huggingface_hub.hf_api import RepoFile

from cplcore import legacy
from cplcore.cli.download import is_url
from cplcore.metrics import metric_model_key
from cplcore.metrics.loading import metric_version
from cplcore.model.hub import commit_of, local_folder
from cplcore.recipes.stages import Stage
from cplcore.runtime.cache import cached
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import backup_name, digest, file_digest, write_json
from cplcore.runtime.run_folder import LEDGER_FILE, RECORD_FILE, our_names
from cplcore.runtime.text import optional_json_object
from cplcore.settings import EXECUTION_SETTINGS

_MAX_HASHED_BYTES = 2**30  # a larger file, such as a model's weights, is known by its size and time
_NOT_ON_THE_HUB = "spacy", "judge"


class StageState:
    """A stage's record, compared with its present inputs. Make it only once the stages that it needs have run."""

    def __init__(self, stage: Stage) -> None:
        def with_contents(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(with_contents, value))
            if value not in stage.inputs or is_url(value):
                return value
            if not Path(value).exists():
                raise UserError(f"stage {stage.label} needs {value}, which no earlier stage wrote")
            return _fingerprint(Path(value))

        values = {key: with_contents(value) for key, value in stage.values.items() if key not in EXECUTION_SETTINGS}
        self.stage, self.path = stage, stage.folder.parent / ".stages" / f"{stage.name}.json"
        self.hashes = {"made_from": digest([stage.command, values]), "read_on_the_side": _indirect_inputs_hash(stage)}

    def status(self) -> Literal["new", "started", "finished", "changed"]:
        if not self.stage.folder.exists():
            return "new"
        record = optional_json_object(self.path)
        if not self._matches(record) or self._changed_on_hub:
            return "changed"
        is_whole = "outputs" in record and all((self.stage.folder / name).exists() for name in record["outputs"])
        return "finished" if is_whole else "started"

    def begin(self) -> None:
        if self.status() == "changed":
            self._move_earlier_output_aside()
        write_json(self.path, self.hashes | {"commits": self._commits})

    def finish(self) -> None:
        outputs = [name for name in our_names(self.stage.folder) if name[0] != "." and name != "checkpoints"]
        write_json(self.path, optional_json_object(self.path) | {"outputs": sorted(outputs)})

    def complete_record(self) -> None:
        """Add what a finished stage's record lacks, so that later changes of that are seen."""
        record = optional_json_object(self.path)
        if (completed := record | self.hashes | {"commits": record.get("commits", {}) | self._commits}) != record:
            write_json(self.path, completed)

    def _matches(self, record: dict[str, Any]) -> bool:
        if "made_from" in record and all(record.get(key, value) == value for key, value in self.hashes.items()):
            return True
        former = legacy.former_stage_values(self.stage.values, record)
        return former is not None and StageState(replace(self.stage, values=former))._matches(record)

    @cached_property
    def _commits(self) -> dict[str, str]:
        return hub_commits(self.stage)

    @cached_property
    def _changed_on_hub(self) -> list[str]:
        recorded = optional_json_object(self.path).get("commits", {})
        return [name for name, old in recorded.items() if _commits_differ(name, old, self._commits.get(name, old))]

    def _move_earlier_output_aside(self) -> None:
        """Move what CPL wrote to STAGE.old1. A user's files in the stage's folder stay where they are."""
        folder = self.stage.folder
        if not (outputs := [folder / name for name in sorted(our_names(folder))]):
            return
        for path in (Path(name).resolve() for name in self.stage.inputs if not is_url(name)):
            if any(path.is_relative_to(output.resolve()) for output in outputs):
                raise UserError(f"{path} is an input of the stage that writes there; move it, or choose another --out")
        (aside := backup_name(folder)).mkdir()
        # The records go last, so that after a kill in between the other files are still known to be ours.
        for path in sorted(outputs, key=lambda path: path.name in (RECORD_FILE, LEDGER_FILE)):
            path.rename(aside / path.name)
        changed = self._changed_on_hub
        cause = f"{changed[0]} changed on the hub" if changed else "its options or inputs changed"
        log.info("%s; the earlier output is now in %s", cause, aside)


def _fingerprint(path: Path) -> Any:
    if path.is_dir():
        return [(file.name, _fingerprint(file)) for file in sorted(path.iterdir()) if file.is_file()]
    status = path.stat()
    return file_digest(path) if status.st_size <= _MAX_HASHED_BYTES else (status.st_size, status.st_mtime_ns)


def _indirect_inputs_hash(stage: Stage) -> str:
    """Hash what the stage reads though no option names it as a file: its metrics, and ContraPro's context."""
    options, versions = stage.options(), list[Any]()
    for name in stage.metrics:
        versions += metric_version(name, options.metric_settings(name, with_defaults=False)).values()
    for path in getattr(options, "contrastive", []):
        versions += map(_fingerprint, sorted(path.parent.glob(f"{path.stem}.context.*")))
    return digest(versions)


def hub_commits(stage: Stage) -> dict[str, str]:
    """Return the commit behind each hub name of the stage: its model, its adapter and its metrics' models."""

    def look_up(name: str, revision: str | None) -> str:
        return commit_of(name, local_folder(name, ["*config.json", "hparams.yaml"], revision))

    options, commits = stage.options(), {}
    metrics = [name for name in stage.metrics if metric_model_key(name) not in _NOT_ON_THE_HUB]
    revisions = dict.fromkeys(options.metric_settings(name).get("model") for name in metrics)
    revisions |= {stage.values.get("adapter"): None, stage.values.get("model"): stage.values.get("revision")}
    for name, revision in revisions.items():
        if name and not (is_url(name) or Path(name).exists()):
            with suppress(UserError):  # a finished stage does not need a model that cannot be reached
                commits[name] = cached(f"commit of {name}", revision, partial(look_up, name, revision))
    return commits


def _commits_differ(name: str, old: str, new: str) -> bool:
    """Compare all files but the model card, since a new card is no reason to train again."""

    def files(commit: str) -> set[tuple[str, str]]:
        tree = HfApi().list_repo_tree("/".join(Path(name).parts[:2]), revision=commit, recursive=True)
        blobs = [entry for entry in tree if isinstance(entry, RepoFile)]
        return {(blob.path, blob.blob_id) for blob in blobs if not blob.path.endswith(".md")}

    try:
        return old != new and files(old) != files(new)
    except Exception:  # offline, or the old commit is gone. The type depends on the hub's HTTP library
        return True
