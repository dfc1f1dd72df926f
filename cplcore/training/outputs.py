"""A run's folder: whether it holds this very run, and the trained weights that go into it and on to the model."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cplcore.model.adapter import Adapter, copy_adapter
from cplcore.model.decoder import Decoder
from cplcore.model.model import Model
from cplcore.model.saving import write_model
from cplcore.model.source import ModelSource, Notes
from cplcore.prompts.settings import RECORDED_PROMPTING
from cplcore.runtime.devices import dtype_name
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.out_folder import TRAINING_OUTPUTS, OutFolder, read_run_record
from cplcore.runtime.settings import EXECUTION_SETTINGS, flag
from cplcore.training.groups import count_terms
from cplcore.training.losses.base import PairLoss, describe_loss
from cplcore.training.plan import Plan, lora_spec
from cplcore.training.settings import TrainSettings

# These may be moved or renamed between the parts of a run: it is their contents that are compared.
_COMPARED_BY_CONTENTS = {"model", "adapter"}


def finished_result(out: Path) -> Path | None:
    return next((out / name for name in ("adapter", "model") if (out / name).is_dir()), None)


def earlier_run(out: Path) -> dict[str, Any] | None:
    """Its record, if it has saved any weights. Without those, nothing can be mixed up."""
    has_saved = finished_result(out) or (out / "best").is_dir() or any(out.glob("checkpoints/step-*"))
    return read_run_record(out, "train") if has_saved else None


def plan_to_resume(plan_with: Callable[[bool], Plan], folder: OutFolder) -> Plan:
    """Format 1 read and tokenised some data wrongly. A run that began so must end so, or it would mix the two."""
    if earlier := folder.on_main(earlier_run):
        for as_in_format_1 in (False, True):
            with suppress(UserError):
                plan = plan_with(as_in_format_1)
                if plan.fingerprints.items() <= earlier["inputs"].items():
                    if as_in_format_1:
                        log.warning("this run keeps the tokens that it began with; a new --out gets corrected ones")
                    return plan
    return plan_with(False)  # for another run's folder, to be refused with the cause


def _require_same_run(out: Path | None, run: dict[str, Any], earlier: dict[str, Any]) -> None:
    way_out = "repeat that command to resume it, or choose another --out"
    then = {name: field.default for name, field in TrainSettings.model_fields.items()} | earlier["settings"]
    for name, value in run["settings"].items():
        if name not in EXECUTION_SETTINGS | _COMPARED_BY_CONTENTS and then.get(name) != value:
            raise UserError(f"{out} holds a run with {flag(name)} {then.get(name)}, not {value}; {way_out}")
    for name, value in run["inputs"].items():
        if earlier["inputs"].get(name, value) != value:  # format 1 has no `identity`
            what = "--model (its config, weights, tokenizer or template)" if name == "identity" else flag(name)
            raise UserError(f"{out} holds a run with other contents of {what}; {way_out}")


def claim_for_run(
    folder: OutFolder, model: Model, plan: Plan, settings: TrainSettings, own_loss: PairLoss | None
) -> dict[str, Any]:
    """Refuses ranks that differ, and another run's folder. Returns what run.json is to say of this run."""
    inputs = model.fingerprints | plan.fingerprints | {"identity": model.identity}
    model.ranks.require_same([("--model" if name == "identity" else flag(name), own) for name, own in inputs.items()])
    described = settings.model_dump(mode="json") | model.described | {"dtype": dtype_name(model.residence.dtype)}
    if own_loss:
        described["loss"] = describe_loss(own_loss, model.ranks.device)
    counts = {"examples": count_terms(plan.groups), "dropped_too_long": plan.dropped, "steps": plan.steps}
    run = {"settings": described, "inputs": inputs, "counts": counts}
    folder.claim(TRAINING_OUTPUTS)
    folder.earlier = folder.on_main(earlier_run) or {}  # again, now that nothing else writes
    if folder.earlier:
        _require_same_run(folder.path, run, folder.earlier)
    return run


class Result:
    def __init__(self, model: Model, decoder: Decoder, settings: TrainSettings, wrote_prompts: bool) -> None:
        self.model, self.decoder, self.settings = model, decoder, settings
        prompting = model.prompting.model_dump(mode="json", include=RECORDED_PROMPTING, exclude_unset=not wrote_prompts)
        if not wrote_prompts:  # it only framed them, so the record stands, and the user's settings fill its gaps
            prompting |= {name: own for name, own in model.recorded_prompting.items() if name != "chat_template"}
        self.notes = Notes(prompting, model.source.weights.fingerprint if settings.lora_rank else None)

    def _adapter(self) -> Adapter:
        source, spec = self.model.source, lora_spec(self.model, self.settings)
        return copy_adapter(self.decoder, spec, source.name, source.revision, self.notes)

    def save(self, path: Path) -> None:
        ranks = self.model.ranks
        with ranks.atomic_folder(path, keep_others=True) as folder:
            if self.settings.lora_rank:
                ranks.on_main(lambda: self._adapter().write(folder))
            else:
                write_model(folder, self.decoder, self.model.tokenizer, torch.float32, ranks)
                ranks.on_main(lambda: self.notes.write(folder))

    def hand_over(self, out: Path | None) -> None:
        if out:
            self.save(out / ("adapter" if self.settings.lora_rank else "model"))
        if self.settings.lora_rank:
            self.model.use_adapter(replace(self._adapter(), name=str(out / "adapter")) if out else self._adapter())
        elif out:
            adopt_result(self.model, out / "model")


def adopt_result(model: Model, folder: Path) -> None:
    """A full fine-tune's shards meet only on disk, so its model goes on from there."""
    if folder.name == "model":
        model.residence.unload()
        model.residence.source = ModelSource(str(folder))
    model.use_adapter(folder if folder.name == "adapter" else None)
