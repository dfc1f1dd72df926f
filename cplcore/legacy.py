"""Everything that only the files of earlier releases need. Each function is called where such a file is loaded.

Release 1 is commit 0bf7843, and release 2 is dca7f56. Both wrote format version 1, with fewer keys than today's.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Set
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cplcore.runtime.errors import log
from cplcore.runtime.files import digest
from cplcore.runtime.text import optional_json_object, read_lines
from cplcore.settings import CorpusFiles

if TYPE_CHECKING:
    from torch import Tensor

    from cplcore.model.model import Model
    from cplcore.runtime.run_folder import RunFolder

# ---- Output folders ----

_REPORT_FILES = "scores.json", "report.html", "table.md", "table.tex", "table.csv"


def outputs_without_ledger(folder: Path, record: dict[str, Any]) -> Collection[str]:
    """Return the files that release 1 wrote into a folder. It kept no ledger, so they follow from run.json."""
    settings = record.get("settings", {})
    match record.get("command"):
        case "corpus":
            return "sft.jsonl", "preference.jsonl", "test.jsonl"
        case "sample":
            candidates_were_here = Path(settings.get("candidates") or ".").parent == Path(settings.get("out", "."))
            scored_here = settings.get("metric") != "score" and not candidates_were_here
            wrote_candidates = settings.get("model") or "sampled_with" in record or scored_here
            return ("pairs.jsonl", "candidates.jsonl") if wrote_candidates else ("pairs.jsonl",)
        case "eval":
            details = optional_json_object(folder / "details.json") if settings.get("model") else {}
            return *_REPORT_FILES, "details.json", *(f"{name}.txt" for name in details.get("outputs", ()))
        case None if (folder / ".stages").is_dir() and all((folder / name).is_file() for name in _REPORT_FILES):
            return _REPORT_FILES  # a recipe's folder, which has no run.json
    return ()


def may_hold_unrecorded_outputs(folder: Path) -> bool:
    """Tell whether a run was interrupted here. Release 1 then left outputs that no record lists."""
    return any(folder.glob(".journal/*.jsonl"))


def export_files_to_compare(record: dict[str, Any]) -> list[str]:
    """Return an export's files that may hold edits. Without recorded hashes, that is all but the weights."""
    return [name for name in record.get("files", ()) if record.get("hashes") or not name.endswith(".safetensors")]


def evaluation_languages(folder: Path) -> tuple[str | None, str | None]:
    """Return the one direction of an evaluation by release 1, which named it only among the settings."""
    settings = optional_json_object(folder / "run.json").get("settings", {})
    return settings.get("src_lang"), settings.get("tgt_lang")


# ---- Journals ----


def former_model_keys(model: Model, for_generation: bool) -> Iterator[str]:
    """Yield the keys by which earlier releases' journals knew this model, where their results are still right."""
    yield model.sampled_key  # release 2
    # Release 1 ignored a tied model's separate head, and left a thinking block open.
    tokenizer, checkpoint = model.tokenizer, model.checkpoint
    had_right_tokens = not (tokenizer.extends_generation_prompt or tokenizer.was_misread)
    if for_generation and had_right_tokens and not model.is_quantized and checkpoint.stored_config == checkpoint.config:
        yield digest([model.fingerprints, model.prompting.chat_template, str(model.dtype)])


# ---- Training runs ----

CHECKPOINT_TENSOR_FILES = "tensors-?????.safetensors"  # in release 1


def take_unsaved_head(tensors: dict[str, Tensor], saved: Set[str]) -> dict[str, Tensor]:
    """Remove the head's tensors if a checkpoint lacks them, and return them under the embedding's names.

    Release 1 trained the embedding as the head whenever config.json tied them. Both go on from there.
    """
    head = {name.replace("untied_head", "embedding"): tensors.pop(name) for name in tensors.keys() - saved}
    if head:
        log.warning("this run began with a tied head; a new --out starts from the model's own lm_head.weight")
    return head


def upgrade_training_record(folder: RunFolder, run: dict[str, Any], model: Model, language_names: Set[str]) -> None:
    """Give `folder.previous` today's values for what its release got wrong, so that the run can still be resumed."""
    data = folder.record["settings"].get("data")
    was_misread = model.tokenizer.was_misread or language_names & {"Dari", "Twi"}  # taken for Persian and Akan
    if _is_from_earlier_release(folder.previous) and was_misread:
        folder.previous = _with_todays_limits(folder.previous, run, data)
        folder.previous["inputs"].pop("identity", None)
    if folder.on_main(_began_in_release_1):
        run["upgraded"] = True  # from here on, the run is held to what it records
        if "upgraded" not in folder.previous:
            folder.previous = _with_todays_limits(folder.previous, run, data)


def accept_reread_data(folder: RunFolder, run: dict[str, Any]) -> None:
    """Let a run go on whose data files are untouched, but which its release read differently than we do."""
    previous = folder.previous
    has_untouched_data = partial(_has_untouched_data, previous["settings"], folder.record["settings"])
    if _is_from_earlier_release(previous) and folder.on_main(has_untouched_data):
        folder.previous = _with_todays_tokens(previous, run)


def _is_from_earlier_release(record: dict[str, Any]) -> bool:
    return "weights" not in record["inputs"]  # neither release hashed all the weights


def _began_in_release_1(out: Path) -> bool:
    """Tell by the first step's metrics, since a later release that resumed the run has rewritten its record."""
    path = out / "metrics.jsonl"
    return path.is_file() and "teraflops" not in next(iter(read_lines(path)), "teraflops")


def _with_todays_tokens(record: dict[str, Any], run: dict[str, Any]) -> dict[str, Any]:
    """Return the record with today's hashes of the tokenized data, and warn if they differ."""
    hashes = {name: value for name, value in run["inputs"].items() if name in ("data", "valid_data", "valid_corpus")}
    if any(record["inputs"].get(name, value) != value for name, value in hashes.items()):
        log.warning("an earlier release began this run, on other tokens; it goes on with today's")
    return record | {"inputs": record["inputs"] | hashes}


def _with_todays_limits(record: dict[str, Any], run: dict[str, Any], data: object) -> dict[str, Any]:
    """Return the record with today's dropout, length limit and tokens.

    The record knows its data only by those tokens, so new ones are trusted where the file names or the counts agree.
    """
    settings = {"lora_dropout": run["settings"]["lora_dropout"]}
    if record["settings"]["max_length"] <= run["settings"]["max_length"]:  # release 1 lowered it to a sliding window
        settings["max_length"] = run["settings"]["max_length"]
    if (data and record["settings"].get("data") == data) or record["counts"] == run["counts"]:
        record = _with_todays_tokens(record, run)
    return record | {"settings": record["settings"] | settings}


def _has_untouched_data(then: dict[str, Any], now: dict[str, Any], out: Path) -> bool:
    """Tell whether two commands name the same data in the same way, and nothing has written to it since the first."""
    names = [name for name in then if name.removeprefix("valid_") in {*CorpusFiles.model_fields, "corpus"}]
    values = [value for name in names for value in (then[name] if isinstance(then[name], list) else [then[name]])]
    changed_at = [os.stat(value).st_ctime_ns for value in values if isinstance(value, str) and os.path.isfile(value)]
    is_same = all(then[name] == now.get(name) for name in names)
    return is_same and bool(changed_at) and max(changed_at) <= (out / "run.json").stat().st_mtime_ns


def former_round_defaults(record: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults that begun rounds must keep. Earlier releases took the paper's values, and float32."""
    settings, defaults = record.get("settings", {}), {}
    if settings and not record.get("chooses_defaults"):
        defaults["preset"] = "paper"
    if settings.get("comet_dtype") == "float32":
        defaults["comet_dtype"] = "float32"
    return defaults


# ---- Recipes ----


def former_stage_values(values: dict[str, Any], stage_record: dict[str, Any]) -> dict[str, Any] | None:
    """Return a stage's options as an earlier release's recipe had them: the paper's values, but without the preset."""
    if "commits" in stage_record or values.get("preset") != "paper":
        return None
    return {name: value for name, value in values.items() if name != "preset"}
