"""The processes of one job: alone, or under torchrun over NCCL or gloo."""

import gc
import os
import shutil
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from cplcore.errors import UserError
from cplcore.files import begin_folder, commit_folder, lock_folder, naming_write_errors, partial_name

T = TypeVar("T")

# How long a collective on tensors waits for a rank that has stopped answering.
STEP_TIMEOUT = timedelta(minutes=10)
# Ranks meet over gloo between stages of work, where one may be hours behind. A dead peer fails there at once.
MEETING_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    meetings: dist.ProcessGroup | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.meetings)
        return values

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 alone. All ranks get its result, or its error, so that none is left waiting."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = work()
            except (UserError, OSError) as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def sum_(self, tensor: torch.Tensor) -> None:
        if self.meetings:
            dist.all_reduce(tensor)

    @contextmanager
    def atomic_folder(self, path: Path) -> Iterator[Path]:
        """A folder for rank 0 to fill, which gets the name `path` only once it is whole and on disk."""
        self.on_main(lambda: begin_folder(path))
        try:
            with naming_write_errors(path):
                yield partial_name(path)
            self.on_main(lambda: commit_folder(path))
        finally:
            if self.is_main:
                shutil.rmtree(partial_name(path), ignore_errors=True)

    @contextmanager
    def exclusive(self, folder: Path) -> Iterator[None]:
        """`lock_folder`, by rank 0 for all."""
        with ExitStack() as held:

            def lock() -> None:
                held.enter_context(lock_folder(folder))

            self.on_main(lock)
            yield


@contextmanager
def on_signals(act: Callable[[int], object] | None = None, also: Sequence[int] = ()) -> Iterator[list[int]]:
    """SIGTERM and Ctrl-C end nothing, but call `act` and join the list, for the caller to heed when it is safe."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        if act:
            act(number)

    numbers = signal.SIGTERM, signal.SIGINT, *(n for n in also if signal.getsignal(n) != signal.SIG_IGN)
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def pick_device(choice: str) -> torch.device:
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"this process needs GPU {index}, but PyTorch sees {count} GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def free_memory(device: torch.device) -> None:
    """Hand back what dropped models held, so that the next one, which may size itself by it, finds it free."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def backend_for(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


@contextmanager
def join_ranks(device_choice: str) -> Iterator[Ranks]:
    device = pick_device(device_choice)
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        yield Ranks(device)
        return
    dist.init_process_group(backend_for(device), timeout=STEP_TIMEOUT)
    meetings = dist.new_group(backend="gloo", timeout=MEETING_TIMEOUT)
    yield Ranks(device, dist.get_rank(), dist.get_world_size(), meetings)
    # Not after an error: the shutdown would wait for ranks that may never come.
    dist.barrier(meetings)
    dist.destroy_process_group()
