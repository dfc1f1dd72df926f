"""What a run would do and need, worked out from its plan and the model's shape."""

from itertools import islice

import torch
from tabulate import tabulate

from cplcore.model.backends import planned_kernels
from cplcore.model.lora import inject_lora
from cplcore.model.model import Model
from cplcore.model.network import empty_network
from cplcore.model.packing import packed_tokens, unpacked_tokens
from cplcore.model.settings import KernelSettings
from cplcore.runtime.devices import dtype_name, pick_device, pick_dtype
from cplcore.training.costs import MOST_TOKENS, default_budget, footprint
from cplcore.training.groups import Group, count_terms
from cplcore.training.plan import Plan, lora_spec
from cplcore.training.schedule import endless_steps, passes_by_rank
from cplcore.training.settings import TrainSettings

_MOST_STEPS = 1000  # a longer run is judged by these


def _passes(steps: list[list[Group]], ranks: int, budget: int) -> list[int]:
    """The packed tokens of every forward pass."""
    return [
        packed_tokens(completion for group in batch for completion in group.completions)
        for groups in steps
        for own in passes_by_rank(groups, ranks, budget)
        for batch in own
    ]


def forecast(
    plan: Plan, model: Model, running: KernelSettings, world_sizes: list[int] | None, settings: TrainSettings
) -> str:
    """No weight is read, and the device that `running` names need not be here."""
    device = torch.device("cuda") if running.device == "cuda" else pick_device(running.device)
    network, dtype = empty_network(model.source.config), pick_dtype(running.dtype, device)
    network.kernels = planned_kernels(running.backend, device, bool(running.compile))
    network.activation_checkpointing = settings.activation_checkpointing
    inject_lora(network, lora_spec(model, settings) if settings.lora_rank else None)
    steps = list(islice(endless_steps(plan.groups, plan.batch_size, settings.seed), min(plan.steps, _MOST_STEPS)))
    scale, about = plan.steps / len(steps), "about " * (plan.steps > len(steps))
    alone = sum(unpacked_tokens(g.completions[i] for term in g.terms for i in term.sides) for s in steps for g in s)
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
        f"{plan.steps:,} steps over {count_terms(plan.groups):,} {settings.noun}, {plan.batch_size:,} a step.",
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
