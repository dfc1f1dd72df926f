"""Planning a run: the defaults of its settings, the steps that follow from its data, and what --dry-run prints."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from tabulate import tabulate

from cplcore.defaults import GRPO_BATCH_SIZE, paper_batch_size, training_defaults
from cplcore.method import LOSSES
from cplcore.model.backends import planned_kernels
from cplcore.model.costs import MAX_MICRO_BATCH_TOKENS, default_budget, footprint
from cplcore.model.lora import LoraSpec, adaptable, inject_lora, short_name
from cplcore.model.model import Model
from cplcore.model.packing import packed_tokens, unpacked_tokens
from cplcore.runtime.devices import dtype_name, pick_device, pick_dtype
from cplcore.runtime.errors import UserError, did_you_mean, flag, log
from cplcore.settings import KernelSettings, TrainSettings
from cplcore.training.data import TrainingData, load_groups, mix_groups
from cplcore.training.examples import Group, count_examples
from cplcore.training.rollouts import Rollouts, expected_groups
from cplcore.training.schedule import Plan, endless_steps, passes_by_rank, steps_per_epoch


def with_run_defaults(settings: TrainSettings, model: Model) -> TrainSettings:
    """Fill in the defaults that depend on the objective or the model, and refuse what conflicts with the model."""
    if rate := model.config.attention_dropout:  # not refused, since Hunyuan-MT is published with one
        log.warning("%s has attention_dropout %s; it is trained without", model.checkpoint.name, rate)
    if settings.dropout and not model.config.has_dropout:
        raise UserError(f"--dropout is for encoder-decoders, and {model.checkpoint.name} is none; see --lora-dropout")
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


# ---- --dry-run ----

_MAX_SIMULATED_STEPS = 1000  # a longer run is judged by these


def describe_plan(
    plan: Plan, model: Model, running: KernelSettings, world_sizes: list[int] | None, settings: TrainSettings
) -> str:
    """Return a table of tokens and memory. No weight is read, and the device that `running` names need not be here."""
    device = torch.device("cuda") if running.device == "cuda" else pick_device(running.device)
    has_device = device.type == "cpu" or torch.cuda.is_available()
    network, dtype = model.checkpoint.empty_network(), pick_dtype(running.dtype, device)
    network.kernels = planned_kernels(running.backend, device, bool(running.compile))
    network.activation_checkpointing = settings.activation_checkpointing
    inject_lora(network, lora_spec(model, settings) if settings.lora_rank else None)

    simulated = min(plan.steps, _MAX_SIMULATED_STEPS)
    steps = list(islice(endless_steps(plan.groups, plan.batch_size, settings.seed), simulated))
    if settings.is_online:
        steps = [expected_groups(step, settings.samples) for step in steps]
    scale, about = plan.steps / simulated, "about " if plan.steps > simulated else ""
    unpacked = sum(
        unpacked_tokens(group.completions[index] for example in group.examples for index in example.indices)
        for group in chain.from_iterable(steps)
    )
    columns, groups = [], list(chain(*steps)) if settings.is_online else plan.groups
    for ranks in world_sizes or ([1, 2, 4, 8] if device.type == "cuda" else [1]):
        memory = footprint(network, dtype, device, ranks, settings.lora_dropout)
        budget = settings.micro_batch_tokens or (
            default_budget(memory, device) if has_device else MAX_MICRO_BATCH_TOKENS
        )
        batches = (batch for step in steps for share in passes_by_rank(step, ranks, budget) for batch in share)
        passes = [packed_tokens(chain.from_iterable(group.completions for group in batch)) for batch in batches]
        sizes = {
            "weights": memory.weights,
            "gradients and optimizer": memory.state,
            "working space": memory.working,
            "the largest pass": max(passes) * memory.bytes_per_token,
            "a rank in all": memory.at(max(passes)),
            "the same at a sentence a pass": memory.at(max(group.tokens for group in groups)),
        }
        column = {
            "Ranks": str(ranks),
            "Packed tokens": f"{about}{round(sum(passes) * scale):,}",
            "Saved by sharing": f"{1 - sum(passes) / unpacked:.0%} ({unpacked / sum(passes):.2f}x)",
            "Tokens in the largest pass": f"{max(passes):,}",
        }
        columns.append(column | {f"GB, {name}": f"{size / 1e9:.2f}" for name, size in sizes.items()})

    header, *rows = ([name, *(column[name] for column in columns)] for name in columns[0])
    lines = [
        f"{plan.steps:,} steps over {count_examples(plan.groups):,} {settings.noun}, {plan.batch_size:,} a step.",
        f"With each sequence on its own, they would feed the model {about}{round(unpacked * scale):,} tokens.",
        "",
        tabulate(rows, header, disable_numparse=True, colalign=["left", *["right"] * len(columns)]),
        "",
        f"Memory is an estimate, for {dtype_name(dtype)} on a {'GPU' if device.type == 'cuda' else 'CPU'}.",
    ]
    if settings.is_online:
        lines.append(
            "Outputs count as long as the references, or else the sources. The KV cache and the metric are extra."
        )
    if not (has_device or settings.micro_batch_tokens):
        lines.append("On a GPU with less, the passes shrink to fit, as far as the last row.")
    elif device.type == "cpu" and running.device == "auto":
        lines.append("Add --device cuda to plan for GPUs.")
    return "\n".join(lines)
