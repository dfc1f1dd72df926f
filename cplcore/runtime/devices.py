"""The device of this process: picking it, what it can do, and how much of it is used."""

import gc
import os
import re
import resource
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cpl_kernels.attention import send
from cplcore.runtime.errors import UserError, log

# Dense bfloat16, from NVIDIA's data sheets. The first name that matches counts.
_PEAK_TFLOPS = {"A100": 312, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989}
# What a metric's activations need beside its weights.
_WORKING_BYTES = {"cuda": 4 * 2**30, "cpu": 2**30}
_DRIVER_FILE = Path("/dev/nvidiactl")
_PICK_A_BUILD = (
    "install the build of torch for the CUDA version that nvidia-smi shows, or an earlier one "
    "(https://pytorch.org/get-started/locally/)"
)


def pick_device(choice: str) -> torch.device:
    if choice not in ("auto", "cuda"):
        return torch.device(choice)
    # The count comes from the driver's management library, which answers even where CUDA cannot start.
    count = torch.cuda.device_count()
    if count and not torch.cuda.is_available():
        raise UserError(
            f"this machine has GPUs, but torch {torch.__version__} cannot start CUDA {torch.version.cuda} on them, "
            f"most likely because the driver is too old. Update the driver, or {_PICK_A_BUILD}; or pass --device cpu"
        )
    if not torch.version.cuda and not count and _DRIVER_FILE.exists():
        log.warning("torch %s is built without CUDA; to use this machine's GPUs, %s", torch.__version__, _PICK_A_BUILD)
    if choice == "auto" and not count:
        return torch.device("cpu")
    if not count:
        raise UserError(f"a GPU is needed, but torch {torch.__version__} sees none")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if (needed := max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))) > count:
        raise UserError(f"each of this node's {needed} processes needs a GPU, but PyTorch sees {count}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def pick_dtype(choice: str, device: torch.device) -> torch.dtype:
    on_gpu = device.type == "cuda"
    default = torch.bfloat16 if on_gpu else torch.float32
    dtype = default if choice == "auto" else getattr(torch, choice)
    # A dry run may plan for a GPU that is not here.
    if on_gpu and dtype == torch.bfloat16 and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0):
        raise UserError(
            f"the {torch.cuda.get_device_name()} has no bfloat16: pass --dtype float32, or float16 outside training"
        )
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_device(values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Copy values to the device without making the host wait."""
    return send(torch.as_tensor(np.asarray(values), dtype=dtype), device)


class DeviceEvent:
    """The moment when the device finishes the work that is queued now. The host can wait for just that work."""

    def __init__(self, device: torch.device) -> None:
        self._seconds = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "DeviceEvent") -> float:
        """Return the time between two events that have both passed."""
        if self._event and earlier._event:
            return earlier._event.elapsed_time(self._event) / 1000
        return self._seconds - earlier._seconds


def peak_tflops(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    card = torch.cuda.get_device_name(device)
    return next((peak for name, peak in _PEAK_TFLOPS.items() if re.search(rf"{name}\b", card)), None)


def peak_memory_bytes(device: torch.device) -> int:
    """Return the most memory that this process has held: in tensors on a GPU, or resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with suppress(OSError):  # only Linux can
        Path("/proc/self/clear_refs").write_text("5")


def usable_gpu_bytes(device: torch.device) -> int:
    """Return the free memory plus what PyTorch has reserved, whether or not tensors fill it."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def free_bytes(device: torch.device) -> int:
    """Return the memory that new tensors can use, or 0 where the system does not tell."""
    if device.type == "cuda":
        return usable_gpu_bytes(device) - torch.cuda.memory_allocated(device)
    info = Path("/proc/meminfo")
    found = re.search(r"MemAvailable: *(\d+)", info.read_text()) if info.exists() else None
    return 1024 * int(found[1]) if found else 0


def has_room(device: torch.device, weight_bytes: float) -> bool:
    return weight_bytes + _WORKING_BYTES[device.type] <= free_bytes(device)


def free_memory(device: torch.device) -> None:
    """Release the memory of dropped models. The next one may size its batches by what is free."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
