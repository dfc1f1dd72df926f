"""What --dry-run prints: a run's tokens and memory, and whether it fits a GPU. No weight is read."""

import sys
from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from tabulate import tabulate

from cplcore.model.backends import planned_kernels
from cplcore.model.costs import USABLE_SHARE, Footprint, fit_passes, footprint, gpu_capacity
from cplcore.model.lora import inject_lora
from cplcore.model.model import Model
from cplcore.model.packing import packed_tokens, unpacked_tokens
from cplcore.runtime.devices import dtype_name, pick_device, pick_dtype
from cplcore.runtime.errors import flag
from cplcore.settings import KernelSettings, TrainSettings
from cplcore.training.examples import count_examples
from cplcore.training.plan import lora_spec, needed_tokens
from cplcore.training.rollouts import expected_groups
from cplcore.training.schedule import Plan, endless_steps, passes_by_rank

_GPU = torch.device("cuda")
_FEWEST_TOKENS = 256  # that a pass of any use has
_MAX_SIMULATED_STEPS = 1000  # a longer run is judged by these


def _capacity_of(gigabytes: float) -> int:
    return int(USABLE_SHARE * gigabytes * 1e9)


def _estimate(
    model: Model, running: KernelSettings, settings: TrainSettings, device: torch.device, quantized: bool
) -> Callable[[int, int | None, int], tuple[Footprint, int, bool]]:
    """Return `fit_passes` as a function of the ranks, the capacity and the tokens, with its choice of checkpointing."""
    network, dtype = model.empty_network(quantized), pick_dtype(running.dtype, device)
    network.kernels = planned_kernels(running.backend, device, bool(running.compile))
    inject_lora(network, lora_spec(model, settings) if settings.lora_rank else None)

    def estimate(ranks: int, capacity: int | None, tokens: int) -> tuple[Footprint, int, bool]:
        network.activation_checkpointing = settings.activation_checkpointing
        memory = partial(footprint, network, dtype, device, ranks, settings.lora_dropout)
        return *fit_passes(network, memory, capacity, tokens), network.activation_checkpointing

    return estimate


def _describe_fit(
    plan: Plan, model: Model, running: KernelSettings, world_sizes: list[int], settings: TrainSettings, gigabytes: float
) -> str:
    """Say whether the run fits a GPU, or else try options, from those that cost least."""
    capacity, changes = _capacity_of(gigabytes), dict[str, Any]()
    attempts = [changes]
    if settings.micro_batch_tokens:
        attempts.append(changes := changes | {"micro_batch_tokens": None})
    if not settings.lora_rank:
        attempts.append(changes := changes | {"lora_rank": TrainSettings.model_fields["lora_rank"].default})
    if model.config.can_quantize and not (model.is_quantized or running.compile):
        attempts.append(changes | {"quantize": "nf4"})

    verdict = f"It does not fit a GPU of {gigabytes:g} GB"
    for attempt in attempts:
        changed, quantized = settings.model_copy(update=attempt), model.is_quantized or "quantize" in attempt
        estimate, tokens = _estimate(model, running, changed, _GPU, quantized), needed_tokens(plan, changed)
        options = " and ".join(
            f"{flag(name)} {value}" if value else f"the default {flag(name)}" for name, value in attempt.items()
        )
        for ranks in world_sizes:
            memory, _, checkpointing = estimate(ranks, capacity, tokens)
            if memory.at(tokens) <= capacity:
                how = f" on {ranks} ranks or more" if ranks > world_sizes[0] else ""
                if checkpointing and not settings.activation_checkpointing:
                    how += ", with activation checkpointing, which it takes by itself"
                return (
                    f"{verdict}. With {options} it fits{how}."
                    if attempt
                    else f"It fits a GPU of {gigabytes:g} GB{how}."
                )
    even = f", even with {options}" if options else ""
    if memory.at(_FEWEST_TOKENS) > capacity:
        return f"{verdict}{even}: that needs {memory.at(tokens) / USABLE_SHARE / 1e9:.1f} GB. Choose a smaller model."
    return (
        f"{verdict}{even}: a pass has room for {memory.tokens_within(capacity):,} tokens, and the largest sentence has "
        f"{tokens:,} with its examples. Lower --max-length or --context-tokens."
    )


def describe_plan(
    plan: Plan,
    model: Model,
    running: KernelSettings,
    world_sizes: list[int] | None,
    settings: TrainSettings,
    gpu_memory: float | None = None,
) -> str:
    """Return a table of tokens and memory. The device that `running` or `gpu_memory` names need not be here."""
    device = _GPU if running.device == "cuda" or gpu_memory else pick_device(running.device)
    is_unknown = device.type == "cuda" and not (gpu_memory or torch.cuda.is_available())
    capacity = _capacity_of(gpu_memory) if gpu_memory else sys.maxsize if is_unknown else gpu_capacity(device)
    world_sizes = world_sizes or ([1, 2, 4, 8] if device.type == "cuda" else [1])
    estimate, dtype = _estimate(model, running, settings, device, model.is_quantized), pick_dtype(running.dtype, device)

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
    tokens = needed_tokens(plan, settings)
    for ranks in world_sizes:
        memory, budget, checkpointing = estimate(ranks, capacity, tokens)
        budget = settings.micro_batch_tokens or budget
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
            "Activation checkpointing": "yes" if checkpointing else "no",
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
    if gpu_memory:
        lines.append(_describe_fit(plan, model, running, world_sizes, settings, gpu_memory))
    elif is_unknown:
        lines.append("On a GPU with less, the passes shrink to fit. Add --gpu-memory GB to plan for one.")
    elif device.type == "cpu" and running.device == "auto":
        lines.append("Add --gpu-memory GB to plan for GPUs.")
    return "\n".join(lines)
