"""Whether a folder holds this very run, begun or finished."""

from collections.abc import Callable, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

from cplcore.model.model import Model
from cplcore.prompts.settings import PromptSettings
from cplcore.runtime.devices import dtype_name
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.out_folder import OutFolder
from cplcore.runtime.run_record import TRAINING_OUTPUTS, read_run_record
from cplcore.runtime.settings import EXECUTION_SETTINGS, flag
from cplcore.training.groups import count_terms
from cplcore.training.losses.base import PairLoss, describe_loss
from cplcore.training.plan import Plan
from cplcore.training.settings import TrainSettings

# These may be moved or renamed between the parts of a run: it is their contents that are compared.
_COMPARED_BY_CONTENTS = {"model", "adapter"}
_BEHIND_INPUT = {
    "identity": "--model (its config, weights, tokenizer or template)",
    "valid_corpus": "--valid-corpus (or of the settings that translate and score it)",
}


def finished_result(out: Path) -> Path | None:
    return next((out / name for name in ("adapter", "model") if (out / name).is_dir()), None)


def earlier_run(out: Path) -> dict[str, Any] | None:
    """Its record, if it has saved any weights. Without those, nothing can be mixed up."""
    has_saved = finished_result(out) or (out / "best").is_dir() or any(out.glob("checkpoints/step-*"))
    return read_run_record(out, "train") if has_saved else None


def with_dropout_as_begun(settings: TrainSettings, folder: OutFolder) -> TrainSettings:
    """Release 1 trained an adapter further without its dropout. A run that began so ends so."""
    earlier = settings.lora_dropout and folder.on_main(earlier_run)
    if earlier and not earlier["settings"].get("lora_dropout"):
        log.warning("this run began without the adapter's dropout, and goes on so; a new --out gets it")
        return settings.model_copy(update={"lora_dropout": 0.0})
    return settings


def plan_to_resume(plan_with: Callable[[bool], Plan], folder: OutFolder) -> Plan:
    """Release 1 read and tokenised some data wrongly. A run that began so must end so, or it would mix the two."""
    if earlier := folder.on_main(earlier_run):
        for as_in_release_1 in (False, True):
            with suppress(UserError):
                plan = plan_with(as_in_release_1)
                if plan.fingerprints.items() <= earlier["inputs"].items():
                    if as_in_release_1:
                        log.warning("this run keeps the tokens that it began with; a new --out gets corrected ones")
                    return plan
    return plan_with(False)  # for another run's folder, to be refused with the cause


def with_length_as_begun(settings: TrainSettings, model: Model, folder: OutFolder) -> TrainSettings:
    """Release 1 lowered --max-length to a model's sliding window."""
    earlier, window = folder.on_main(earlier_run), model.source.config.sliding_window
    if earlier and window and earlier["settings"].get("max_length") == window < settings.max_length:
        return settings.model_copy(update={"max_length": window})
    return settings


def require_same_run(out: Path, run: dict[str, Any], earlier: dict[str, Any], free: Set[str] = frozenset()) -> None:
    """But for the settings that are `free` to change."""
    way_out = "repeat that command to resume it, or choose another --out"
    # A setting that came after the run began has a default that does what was done then.
    fields = TrainSettings.model_fields | PromptSettings.model_fields
    then = {name: field.default for name, field in fields.items()} | earlier["settings"]
    for name, value in run["settings"].items():
        if name not in EXECUTION_SETTINGS | _COMPARED_BY_CONTENTS | free and then.get(name) != value:
            raise UserError(f"{out} holds a run with {flag(name)} {then.get(name)}, not {value}; {way_out}")
    for name, value in run["inputs"].items():
        if earlier["inputs"].get(name, value) != value:  # release 1 has no `identity`
            what = _BEHIND_INPUT.get(name, flag(name))
            raise UserError(f"{out} holds a run with other contents of {what}; {way_out}")


def claim_for_run(
    folder: OutFolder, model: Model, plan: Plan, settings: TrainSettings, own_loss: PairLoss | None
) -> dict[str, Any]:
    """Refuses ranks that differ, and another run's folder. Returns what run.json is to say of this run."""
    inputs = model.fingerprints | plan.fingerprints | {"identity": model.identity}
    if plan.translated:
        inputs["valid_corpus"] = plan.translated.fingerprint
    model.ranks.require_same([("--model" if name == "identity" else flag(name), own) for name, own in inputs.items()])
    described = settings.model_dump(mode="json") | model.described | {"dtype": dtype_name(model.loaded.dtype)}
    if own_loss:
        described["loss"] = describe_loss(own_loss, model.ranks.device)
    counts = {"examples": count_terms(plan.groups), "dropped_too_long": plan.dropped, "steps": plan.steps}
    run = {"settings": described, "inputs": inputs, "counts": counts}
    folder.claim(TRAINING_OUTPUTS)
    folder.earlier = folder.on_main(earlier_run) or {}  # again, now that nothing else writes
    if folder.path and folder.earlier:
        start = Path(model.adapter.name if model.adapter else model.source.name)
        if start == finished_result(folder.path):
            raise UserError(f"the model already has the result of {folder.path}; to go on, choose another --out")
        require_same_run(folder.path, run, folder.earlier)
    return run
