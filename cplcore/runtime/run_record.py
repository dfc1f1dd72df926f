"""run.json: the settings and versions behind an output folder. It tells which of the folder's files are ours."""

import platform
from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from typing import Any

from cplcore import __version__
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import write_json
from cplcore.runtime.journal import JOURNAL_FOLDER
from cplcore.runtime.ledger import LEDGER_FILE, ledger_names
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
    """What run.json vouches for. Release 1 has no ledger, and training and exports need none."""
    if not (folder / RECORD_FILE).is_file():
        return REPORT_FILES if _recipe_wrote_report(folder) else ()
    record = read_json_object(folder / RECORD_FILE)
    settings: dict[str, Any] = record.get("settings", {})
    match record.get("command"):
        case "train":
            return TRAINING_OUTPUTS
        case "export" | "rounds" | "init":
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
            outputs = read_json_object(folder / "details.json").get("outputs", ())
            return *EVAL_FILES, *(f"{name}.txt" for name in outputs)
        case "eval":
            return EVAL_FILES
    return ()


def _recipe_wrote_report(folder: Path) -> bool:
    """In release 1, which wrote all of a report's files at once."""
    is_release_1 = (folder / ".stages").is_dir() and not (folder / LEDGER_FILE).exists()
    return is_release_1 and all((folder / name).is_file() for name in REPORT_FILES)


def our_names(folder: Path) -> set[str]:
    """The entries of `folder` that our records list, whether or not they were edited since."""
    has_record = "format_version" in optional_json_object(folder / RECORD_FILE)
    bookkeeping = {LEDGER_FILE, JOURNAL_FOLDER, ".lock", *[RECORD_FILE] * has_record}
    listed = {*ledger_names(folder), *names_by_record(folder), *bookkeeping}
    return {path.name for path in folder.iterdir() if path.name in listed}
