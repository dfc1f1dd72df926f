"""A run's settings with every default filled in, and the steps that follow from them and the data."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from tabulate import tabulate

from cplcore.defaults import paper_batch_size, training_defaults
from cplcore.method import LOSSES
from cplcore.model.backends import planned_kernels
from cplcore.model.costs import MOST_TOKENS, default_budget, footprint
from cplcore.model.lora import LoraSpec, adaptable, inject_lora, short_name
from cplcore.model.model import Model
from cplcore.model.packing import packed_tokens, unpacked_tokens
from cplcore.runtime.devices import dtype_name, pick_device, pick_dtype
from cplcore.runtime.errors import UserError, did_you_mean, flag, log
from cplcore.settings import KernelSettings, TrainSettings
from cplcore.training.data import TrainingData, load_groups
from cplcore.training.examples import Group, count_examples
from cplcore.training.schedule import Plan, endless_steps, passes_by_rank, steps_per_epoch


def _lora_targets(names: list[str], model: Model) -> list[str]:
    known = list(dict.fromkeys(map(short_name, adaptable(model.checkpoint.empty_network())))) if names else []
    for name in names:
        if name not in (*known, "all-linear"):
            takes = f"{', '.join(known)} or all-linear"
            raise UserError(f"--lora-targets takes {takes}, not {name!r}{did_you_mean(name, known)}")
    return sorted(known) if "all-linear" in names else names


def with_run_defaults(settings: TrainSettings, model: Model) -> TrainSettings:
    """With the defaults that depend on the objective or the model."""
    if rate := model.config.attention_dropout:  # not refused, since Hunyuan-MT is published with one
        log.warning("%s has attention_dropout %s; it is trained without", model.checkpoint.name, rate)
    if settings.dropout and not model.config.has_dropout:
        raise UserError(f"--dropout is for encoder-decoders, and {model.checkpoint.name} is none; see --lora-dropout")
    settings = settings.model_copy(update={"lora_targets": _lora_targets(settings.lora_targets, model)})
    warmup, epochs = (0.1, 2) if settings.on_pairs else (0.03, 1)
    usual: dict[str, float | None] = {"epochs": None if settings.max_steps else epochs}
    usual |= {} if settings.warmup_steps else {"warmup": warmup}
    settings = settings.with_defaults({"nll": LOSSES[settings.loss].default_nll})
    if adapter := model.adapter:
        own = {"lora_rank": adapter.spec.rank, "lora_alpha": float(adapter.spec.alpha)}
        settings = settings.with_defaults(own | {"lora_dropout": float(adapter.spec.dropout)})
        for name, value in own.items():
            if (given := getattr(settings, name)) != value:
                raise UserError(f"{flag(name)} is {given:g}, but the adapter {adapter.name} has {value:g}")
        targets = sorted(set(map(short_name, adapter.spec.targets or _lora_targets(["all-linear"], model))))
        if settings.lora_targets not in ([], targets):
            asked = ",".join(settings.lora_targets)
            raise UserError(f"--lora-targets is {asked}, but the adapter {adapter.name} has {','.join(targets)}")
    unset = {name: value for name, value in usual.items() if getattr(settings, name) is None}
    max_length = min(settings.max_length, model.config.max_positions)
    return settings.model_copy(update=unset | {"max_length": max_length})


def lora_spec(model: Model, settings: TrainSettings) -> LoraSpec:
    new = LoraSpec(settings.lora_rank, settings.lora_alpha, targets=frozenset(settings.lora_targets) or None)
    return replace(model.adapter.spec if model.adapter else new, dropout=settings.lora_dropout)


def _chosen(model: Model, settings: TrainSettings, groups: list[Group]) -> dict[str, Any]:
    config, given = model.config, {name for name in settings.model_fields_set if getattr(settings, name)}
    if "preset" in given:
        return {}
    data = settings.on_pairs, len(groups), count_examples(groups)
    width = model.checkpoint.empty_network().head.shape[1]
    suited = training_defaults(*data, config.follows_instructions, width, bool(settings.lora_rank))
    return {name: value for name, value in suited.items() if name not in given}


def make_plan(
    model: Model, sources: Sequence[TrainingData], held_out: TrainingData | None, settings: TrainSettings
) -> Plan:
    load = partial(load_groups, prompter=model.prompter, ranks=model.ranks, asked=model.settings.languages)
    paper = {"batch_size": settings.batch_size or paper_batch_size(settings.on_pairs)}
    groups, dropped = load(sources, settings.model_copy(update=paper))
    chosen = _chosen(model, settings, groups)
    settings = settings.model_copy(update=paper | chosen)
    assert settings.batch_size
    if "batch_size" in chosen and max(len(group.examples) for group in groups) > settings.batch_size:
        groups, dropped = load(sources, settings)  # which splits the sentences that exceed a batch
    validation: list[Group] = []
    if held_out is not None:
        unmixed = settings.model_copy(update={"mix": [], "mix_temperature": None})
        validation, _ = load([held_out], unmixed, flag="--valid-data")
    by_epochs = settings.epochs and settings.epochs * steps_per_epoch(groups, settings.batch_size)
    steps = min(limit for limit in (by_epochs, settings.max_steps) if limit)
    warmup = settings.warmup_steps / steps if settings.warmup_steps else settings.warmup or 0.0
    return Plan(groups, validation, settings.batch_size, steps, warmup, dropped, chosen=chosen)


_MOST_STEPS = 1000  # a longer run is judged by these


def _passes(steps: list[list[Group]], ranks: int, budget: int) -> list[int]:
    """The packed tokens of every forward pass."""
    return [
        packed_tokens(completion for group in batch for completion in group.completions)
        for groups in steps
        for own in passes_by_rank(groups, ranks, budget)
        for batch in own
    ]


def describe_plan(
    plan: Plan, model: Model, running: KernelSettings, world_sizes: list[int] | None, settings: TrainSettings
) -> str:
    """No weight is read, and the device that `running` names need not be here."""
    device = torch.device("cuda") if running.device == "cuda" else pick_device(running.device)
    network, dtype = model.checkpoint.empty_network(), pick_dtype(running.dtype, device)
    network.kernels = planned_kernels(running.backend, device, bool(running.compile))
    network.activation_checkpointing = settings.activation_checkpointing
    inject_lora(network, lora_spec(model, settings) if settings.lora_rank else None)
    steps = list(islice(endless_steps(plan.groups, plan.batch_size, settings.seed), min(plan.steps, _MOST_STEPS)))
    scale, about = plan.steps / len(steps), "about " * (plan.steps > len(steps))
    alone = sum(
        unpacked_tokens(g.completions[i] for term in g.examples for i in term.indices) for s in steps for g in s
    )
    longest, is_here = max(group.tokens for group in plan.groups), device.type == "cpu" or torch.cuda.is_available()
    columns = []
    for ranks in world_sizes or ([1, 2, 4, 8] if device.type == "cuda" else [1]):
        needs = footprint(network, dtype, device, ranks, settings.lora_dropout)
        budget = settings.micro_batch_tokens or (default_budget(needs, device) if is_here else MOST_TOKENS)
        passes = _passes(steps, ranks, budget)
        sizes = {
            "weights": needs.weights,
            "gradients and optimizer": needs.state,
            "working space": needs.working,
            "the largest pass": max(passes) * needs.a_token,
            "a rank in all": needs.at(max(passes)),
            "the same at a sentence a pass": needs.at(longest),
        }
        columns.append(
            {
                "Ranks": str(ranks),
                "Packed tokens": f"{about}{round(sum(passes) * scale):,}",
                "Saved by sharing": f"{1 - sum(passes) / alone:.0%} ({alone / sum(passes):.2f}x)",
                "Tokens in the largest pass": f"{max(passes):,}",
                **{f"GB, {name}": f"{size / 1e9:.2f}" for name, size in sizes.items()},
            }
        )
    table = [[name, *(column[name] for column in columns)] for name in columns[0]]
    lines = [
        f"{plan.steps:,} steps over {count_examples(plan.groups):,} {settings.noun}, {plan.batch_size:,} a step.",
        f"With each sequence on its own, they would feed the model {about}{round(alone * scale):,} tokens.",
        "",
        tabulate(table[1:], table[0], disable_numparse=True, colalign=["left", *["right"] * len(columns)]),
        "",
        f"Memory is an estimate, for {dtype_name(dtype)} on a {'GPU' if device.type == 'cuda' else 'CPU'}.",
    ]
    if not (is_here or settings.micro_batch_tokens):
        lines.append("On a GPU with less, the passes shrink to fit, as far as the last row.")
    elif device.type == "cpu" and running.device == "auto":
        lines.append("Add --device cuda to plan for GPUs.")
    return "\n".join(lines)
