"""A run's settings with every default filled in, and the steps that follow from them and the data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from cplcore.corpus.formats.segment import Direction
from cplcore.model.lora import LoraSpec, short_name
from cplcore.model.model import Model
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.settings import flag
from cplcore.training.examples import TrainingData, load_groups
from cplcore.training.groups import Group, fingerprint
from cplcore.training.schedule import steps_per_epoch
from cplcore.training.settings import LORA_TARGETS, TrainSettings


@dataclass(frozen=True)
class Plan:
    groups: list[Group]
    validation: list[Group]
    batch_size: int
    steps: int
    warmup: float
    dropped: int = 0  # examples that were too long

    @property
    def directions(self) -> set[Direction]:
        """Those that the data names."""
        return {group.direction for group in self.groups if all(group.direction)}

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
        settings = settings.with_defaults(own | {"lora_dropout": float(adapter.spec.dropout)})
        for name, value in own.items():
            if (given := getattr(settings, name)) != value:
                raise UserError(f"{flag(name)} is {given:g}, but the adapter {adapter.name} has {value:g}")
        targets = sorted(set(map(short_name, adapter.spec.targets or LORA_TARGETS)))
        if settings.lora_targets not in ([], targets):
            asked = ",".join(settings.lora_targets)
            raise UserError(f"--lora-targets is {asked}, but the adapter {adapter.name} has {','.join(targets)}")
    unset = {name: value for name, value in usual.items() if getattr(settings, name) is None}
    max_length = min(settings.max_length, model.source.config.max_positions)
    return settings.model_copy(update=unset | {"max_length": max_length})


def lora_spec(model: Model, settings: TrainSettings) -> LoraSpec:
    new = LoraSpec(settings.lora_rank, settings.lora_alpha, targets=frozenset(settings.lora_targets) or None)
    return replace(model.adapter.spec if model.adapter else new, dropout=settings.lora_dropout)


def make_plan(
    model: Model,
    sources: Sequence[TrainingData],
    held_out: TrainingData | None,
    settings: TrainSettings,
    as_in_release_1: bool = False,
) -> Plan:
    assert settings.batch_size and settings.warmup is not None
    load = partial(
        load_groups,
        prompter=model.prompter,
        as_in_release_1=as_in_release_1,
        ranks=model.ranks,
        asked=model.settings.languages,
    )
    groups, dropped = load(sources, settings)
    validation: list[Group] = []
    if held_out is not None:
        unmixed = settings.model_copy(update={"mix": [], "mix_temperature": None})
        validation, _ = load([held_out], unmixed, flag="--valid-data")
    by_epochs = settings.epochs and settings.epochs * steps_per_epoch(groups, settings.batch_size)
    steps = min(limit for limit in (by_epochs, settings.max_steps) if limit)
    return Plan(groups, validation, settings.batch_size, steps, settings.warmup, dropped)
