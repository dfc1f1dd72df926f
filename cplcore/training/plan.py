"""Planning a run: the defaults of its settings, and the steps that follow from its data."""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from cplcore.defaults import GRPO_BATCH_SIZE, paper_batch_size, training_defaults
from cplcore.method import LOSSES
from cplcore.model.lora import LoraSpec, adaptable, short_name
from cplcore.model.model import Model
from cplcore.runtime.errors import UserError, did_you_mean, flag, log
from cplcore.settings import TrainSettings
from cplcore.training.data import TrainingData, load_groups, mix_groups
from cplcore.training.examples import Group, count_examples
from cplcore.training.rollouts import Rollouts, expected_groups
from cplcore.training.schedule import Plan, steps_per_epoch

_LONGEST_SENTENCES = 64  # in GRPO, the largest group of samples is looked for among these


def with_run_defaults(settings: TrainSettings, model: Model) -> TrainSettings:
    """Fill in the defaults that depend on the objective or the model, and refuse what conflicts with the model."""
    if rate := model.config.attention_dropout:  # not refused, since Hunyuan-MT is published with one
        log.warning("%s has attention_dropout %s; it is trained without", model.checkpoint.name, rate)
    if settings.dropout and not model.config.has_dropout:
        raise UserError(f"--dropout is for encoder-decoders, and {model.checkpoint.name} is none; see --lora-dropout")
    if model.is_quantized and not settings.lora_rank:
        raise UserError("--quantize nf4 freezes the weights that --lora-rank 0 would train; give --quantize none")
    changes: dict[str, Any] = {
        "lora_targets": _resolve_lora_targets(settings.lora_targets, model),
        "max_length": min(settings.max_length, model.config.max_positions),
    }
    if not (settings.epochs or settings.max_steps):
        changes["epochs"] = 2 if settings.on_pairs else 1
    if settings.is_online:
        changes["batch_size"] = settings.batch_size or GRPO_BATCH_SIZE
    if settings.warmup is None and not settings.warmup_steps:
        changes["warmup"] = 0.1 if settings.on_pairs else 0.03
    settings = settings.model_copy(update=changes).with_defaults({"nll": LOSSES[settings.loss].default_nll})
    if adapter := model.adapter:
        if frozen := adapter.saved.whole:
            log.info("the adapter's %d whole weights, such as %s, are kept as they are", len(frozen), min(frozen))
        fixed = {"lora_rank": adapter.spec.rank, "lora_alpha": float(adapter.spec.alpha)}
        dropout = 0.0 if settings.is_online else float(adapter.spec.dropout)
        settings = settings.with_defaults(fixed | {"lora_dropout": dropout})
        for name, value in fixed.items():
            if (given := getattr(settings, name)) != value:
                raise UserError(f"{flag(name)} is {given:g}, but the adapter {adapter.name} has {value:g}")
        targets = sorted(set(map(short_name, adapter.spec.targets or _resolve_lora_targets(["all-linear"], model))))
        if settings.lora_targets not in ([], targets):
            given = ",".join(settings.lora_targets)
            raise UserError(f"--lora-targets is {given}, but the adapter {adapter.name} has {','.join(targets)}")
    return settings


def _resolve_lora_targets(names: list[str], model: Model) -> list[str]:
    known = list(dict.fromkeys(map(short_name, adaptable(model.checkpoint.empty_network())))) if names else []
    for name in names:
        if name not in (*known, "all-linear"):
            choices = f"{', '.join(known)} or all-linear"
            raise UserError(f"--lora-targets takes {choices}, not {name!r}{did_you_mean(name, known)}")
    return sorted(known) if "all-linear" in names else names


def lora_spec(model: Model, settings: TrainSettings) -> LoraSpec:
    new = LoraSpec(settings.lora_rank, settings.lora_alpha, targets=frozenset(settings.lora_targets) or None)
    return replace(model.adapter.spec if model.adapter else new, dropout=settings.lora_dropout)


def make_plan(
    model: Model,
    sources: Sequence[TrainingData],
    held_out: TrainingData | None,
    settings: TrainSettings,
    rollouts: Rollouts | None = None,
) -> Plan:
    """Read and tokenise the data, choose the defaults that depend on its size, and count the steps."""
    load = partial(load_groups, prompter=model.prompter, ranks=model.ranks, languages=model.settings.languages)
    first_batch_size = {"batch_size": settings.batch_size or paper_batch_size(settings.on_pairs)}
    if rollouts:
        groups, dropped = mix_groups(list(map(rollouts.read, rollouts.corpora)), rollouts.corpora, settings)
    else:
        groups, dropped = load(sources, settings.model_copy(update=first_batch_size))
    defaults = _defaults_for_data(model, settings, groups)
    settings = settings.model_copy(update=first_batch_size | defaults)
    assert settings.batch_size
    if "batch_size" in defaults and max(len(group.examples) for group in groups) > settings.batch_size:
        groups, dropped = load(sources, settings)  # again, to split the sentences that exceed the smaller batch
    validation: list[Group] = []
    if held_out is not None:
        unmixed = settings.model_copy(update={"mix": [], "mix_temperature": None})
        validation, _ = load([held_out], unmixed, flag="--valid-data")
    by_epochs = settings.epochs and settings.epochs * steps_per_epoch(groups, settings.batch_size)
    steps = min(limit for limit in (by_epochs, settings.max_steps) if limit)
    warmup = settings.warmup_steps / steps if settings.warmup_steps else settings.warmup or 0.0
    return Plan(groups, validation, settings.batch_size, steps, warmup, dropped, defaults)


def _defaults_for_data(model: Model, settings: TrainSettings, groups: list[Group]) -> dict[str, Any]:
    given = {name for name in settings.model_fields_set if getattr(settings, name)}
    if "preset" in given:
        return {}
    is_decoder, width = model.config.follows_instructions, model.checkpoint.empty_network().head.shape[1]
    with_lora = bool(settings.lora_rank)
    defaults = training_defaults(settings.on_pairs, len(groups), count_examples(groups), is_decoder, width, with_lora)
    return {name: value for name, value in defaults.items() if name not in given}


def needed_tokens(plan: Plan, settings: TrainSettings) -> int:
    """Return the tokens that a pass must have room for: --micro-batch-tokens, or the largest sentence's examples."""
    groups = plan.groups + plan.validation
    if settings.is_online:
        groups = expected_groups(heapq.nlargest(_LONGEST_SENTENCES, groups, attrgetter("tokens")), settings.samples)
    return max(settings.micro_batch_tokens or 0, *(group.tokens for group in groups))
