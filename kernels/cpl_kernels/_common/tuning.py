"""Launch a kernel with the tile sizes that are fastest on this kind of GPU, timed once and kept on disk.

Tile sizes decide the order of sums, so all ranks and resumed runs must make one choice. `triton.autotune` cannot
promise that, even with `cache_results`: ranks that time at once may each keep a different winner, and the last one
overwrites the file.

Here the first choice to be written stands for all. It does not depend on the number of rows. It is made at the first
launch, to which the self-check gives a typical size.
"""

import hashlib
import inspect
import math
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import triton
import triton.testing
from torch import Tensor

Tiles = dict[str, int]  # constants of the kernel, and `num_warps` or `num_stages`
_chosen: dict[tuple[Any, ...], Tiles] = {}


def jit(*vectorised: str) -> Callable[[Callable[..., None]], Any]:
    """Like `triton.jit`, but with one binary for all sizes and addresses: the one that the self-check has run.

    Triton compiles anew for an integer that is 1 or a multiple of 16, and for a pointer that is a multiple of 16. Here
    it looks only at the `vectorised` pointers, which the caller passes through `aligned`.
    """

    def decorate(function: Callable[..., None]) -> Any:
        names = [name for name in inspect.signature(function).parameters if not name.isupper()]
        return triton.jit(function, do_not_specialize=[name for name in names if name not in vectorised])

    return decorate


def aligned(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy of it, that is contiguous and starts at a multiple of 16 bytes."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def launch(
    kernel: Any, choices: Sequence[Tiles], programs: Callable[[Tiles], int], *arguments: Any, **constants: Any
) -> None:
    """Run `kernel` on the first argument's device. Timing repeats the launch, so it must not change its inputs."""

    def run(tiles: Tiles) -> None:
        kernel[(programs(tiles),)](*arguments, **constants, **tiles)

    first: Tensor = arguments[0]
    variant = first.dtype, *(argument is None for argument in arguments), *constants.items()
    key = kernel, first.device, variant
    with torch.cuda.device_of(first):
        if len(choices) > 1 and key not in _chosen and _can_time(first):
            _chosen[key] = _fastest(f"{_identity(kernel, first.device)} {variant}", choices, run)
        run(_chosen.get(key, choices[0]))


def _can_time(tensor: Tensor) -> bool:
    return tensor.is_cuda and not torch.cuda.is_current_stream_capturing()


def _identity(kernel: Any, device: torch.device) -> str:
    return f"{kernel.cache_key} {triton.__version__} {torch.cuda.get_device_name(device)}"


def _milliseconds(run: Callable[[], None]) -> float:
    return triton.testing.do_bench(run, warmup=5, rep=20, return_mode="median")


def _fastest(name: str, choices: Sequence[Tiles], run: Callable[[Tiles], None]) -> Tiles:
    def cost(number: int) -> float:
        try:
            return _milliseconds(lambda: run(choices[number]))
        except triton.OutOfResources:  # a card with less shared memory than an A100
            return math.inf

    # The choice is stored as a symlink's target: making one is atomic, and fails for all but the first process.
    record = Path(triton.knobs.cache.dir, "cpl-tiles", hashlib.sha256(f"{name} {choices}".encode()).hexdigest())
    if not record.is_symlink():
        best = min(range(len(choices)), key=cost)
        try:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.symlink_to(str(best))
        except OSError as error:
            if not record.is_symlink():
                warnings.warn(f"cpl_kernels cannot keep its tile sizes, so each run times them: {error}", stacklevel=1)
                return choices[best]
    return choices[int(os.readlink(record))]
