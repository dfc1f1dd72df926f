"""A trace of a few steps, and the operators that took their time."""

from collections.abc import Generator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from cplcore.runtime.errors import log
from cplcore.runtime.files import naming_write_errors, write_lines

_WARM_UP_STEPS, _RECORDED_STEPS = 2, 3


def profiler_for(device: torch.device) -> profile:
    return profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")])


def top_operators(recorded: profile, device: torch.device) -> str:
    order = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    return recorded.key_averages().table(sort_by=order, row_limit=25)


def profiled(steps: range, folder: Path | None, device: torch.device) -> Generator[int, None, None]:
    """Yields `steps`, and with a `folder` records what the caller does during a few. To stop early, close this."""
    first = max(0, min(_WARM_UP_STEPS, len(steps) - _RECORDED_STEPS)) if folder else len(steps)
    yield from steps[:first]
    if folder and (chosen := steps[first : first + _RECORDED_STEPS]):
        recorded, step = profiler_for(device), chosen[0]
        try:
            with recorded:
                for step in chosen:
                    yield step
        finally:
            title = f"Steps {chosen[0]} to {step} on rank 0"
            write_lines(folder / "operators.txt", [title, top_operators(recorded, device)])
            with naming_write_errors(folder / "trace.json"):
                recorded.export_chrome_trace(str(folder / "trace.json"))
            log.info("the profile of steps %d to %d is in %s", chosen[0], step, folder)
    yield from steps[first + _RECORDED_STEPS :]
