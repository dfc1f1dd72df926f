"""What every benchmark shares: its arguments, timing, peak memory and the result file."""

import argparse
import ctypes
import gc
import importlib.metadata
import json
import platform
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import torch

CPU = torch.device("cpu")


def make_parser(description: str | None, out: str) -> argparse.ArgumentParser:
    """Return a parser that shows `description` as it is written, and has `--out` with that default."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=out, help="the result (%(default)s)")
    return parser


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def seconds(run: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Return the mean wall time of `calls` calls in a row, including the work that they leave queued on a GPU."""
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    _synchronize(device)
    return (time.perf_counter() - start) / calls


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_side_by_side(
    runs: Mapping[str, Callable[[], object]], device: torch.device, repeats: int, calls: int = 1
) -> dict[str, list[float]]:
    """Time warmed-up runs in turns, so that a machine that slows down slows them all alike."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(repeats):
        for name, run in runs.items():
            samples[name].append(seconds(run, device, calls))
    return samples


def speedup(samples: Mapping[str, list[float]], system: str, over: str) -> float:
    """Return how many times faster `system` is than `over`, by their median seconds."""
    return median(samples[over]) / median(samples[system])


def search_batch_size(seconds_at: Callable[[int], float], sizes: Iterable[int]) -> dict[str, Any]:
    """Return a peer's fastest `batch_size`, and its `seconds_by_batch_size`.

    The search ends at the first size that runs out of memory, or at the second in a row that is slower than the best.
    """
    tried: dict[int, float] = {}
    with suppress(torch.OutOfMemoryError):
        for size in sizes:
            tried[size] = seconds_at(size)
            if min(list(tried.values())[-2:]) > min(tried.values()):
                break
    return {"batch_size": min(tried, key=tried.__getitem__), "seconds_by_batch_size": tried}


def peak_extra_bytes(run: Callable[[], object], device: torch.device) -> int | None:
    """Return how far memory rises during `run`: allocated bytes on a GPU, resident bytes on a CPU.

    On a CPU this needs Linux with glibc, and returns None elsewhere.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    if platform.libc_ver()[0] != "glibc":
        return None
    ctypes.CDLL(None).malloc_trim(0)  # or `run` would reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _process_bytes("VmRSS")
    run()
    return _process_bytes("VmHWM") - before


def _process_bytes(field: str) -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def describe_machine(device: torch.device, packages: Iterable[str] = ()) -> dict[str, Any]:
    """Return the hardware, and the versions of torch, triton and `packages` (None for one that is not installed)."""
    hardware: dict[str, Any] = {"cpu": _cpu_name(), "threads": torch.get_num_threads(), "system": platform.system()}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware |= {"gpu": gpu.name, "gpu_bytes": gpu.total_memory, "gpus": torch.cuda.device_count()}
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "cuda": torch.version.cuda}
    return {"hardware": hardware, "versions": versions | {name: _version(name) for name in ("triton", *packages)}}


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def write_result(path: Path, result: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]
