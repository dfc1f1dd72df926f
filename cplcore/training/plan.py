"""A run's settings with every default filled in, and the steps that follow from them and the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from cplcore.model.lora import LoraSpec
from cplcore.model.model import Model
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.settings import flag
from cplcore.training.examples import TrainingData, load_groups
from cplcore.training.groups import Group, fingerprint
from cplcore.training.schedule import steps_per_epoch
from cplcore.training.settings import TrainSettings


@dataclass(frozen=True)
class Plan:
    groups: list[Group]
    validation: list[Group]
    batch_size: int
    steps: int
    warmup: float
    dropped: int = 0  # examples that were too long

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {"data": fingerprint(self.groups), "valid_data": fingerprint(self.validation)}


def with_run_defaults(settings: TrainSettings, model: Model) -> TrainSettings:
    """With the defaults that depend on the objective or the model."""
    if rate := model.source.config.attention_dropout:  # not refused, since Hunyuan-MT is published with one
        log.warning("%s has attention_dropout %s; it is trained without", model.source.name, rate)
    batch_size, warmup, epochs = (128, 0.1, 2) if settings.on_pairs else (256, 0.03, 1)
    usual = {"batch_size": batch_size, "warmup": warmup, "epochs": None if settings.max_steps else epochs}
    if adapter := model.adapter:
        own = {"lora_rank": adapter.spec.rank, "lora_alpha": float(adapter.spec.alpha)}
        settings = settings.with_defaults(own)
        for name, value in own.items():
            if (given := getattr(settings, name)) != value:
                raise UserError(f"{flag(name)} is {given:g}, but the adapter {adapter.name} has {value:g}")
        if dropout := adapter.config.get("lora_dropout"):
            log.warning("%s has lora_dropout %s; it is trained further without dropout", adapter.name, dropout)
    unset = {name: value for name, value in usual.items() if getattr(settings, name) is None}
    max_length = min(settings.max_length, model.source.config.max_positions)
    return settings.model_copy(update=unset | {"max_length": max_length})


def lora_spec(model: Model, settings: TrainSettings) -> LoraSpec:
    return model.adapter.spec if model.adapter else LoraSpec(settings.lora_rank, settings.lora_alpha)


def make_plan(
    model: Model,
    sources: Sequence[TrainingData],
    held_out: TrainingData | None,
    settings: TrainSettings,
    as_in_release_1: bool = False,
) -> Plan:
    assert settings.batch_size and settings.warmup is not None
    groups, dropped = load_groups(sources, settings, model.prompter, as_in_release_1, model.ranks)
    validation: list[Group] = []
    if held_out is not None:
        unmixed = settings.model_copy(update={"mix": []})
        validation, _ = load_groups([held_out], unmixed, model.prompter, as_in_release_1, model.ranks, "--valid-data")
    by_epochs = settings.epochs and settings.epochs * steps_per_epoch(groups, settings.batch_size)
    steps = min(limit for limit in (by_epochs, settings.max_steps) if limit)
    return Plan(groups, validation, settings.batch_size, steps, settings.warmup, dropped)
