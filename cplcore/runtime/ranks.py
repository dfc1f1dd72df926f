"""The processes of one job: how they join, and what they exchange.

A process that is alone imports PyTorch only once its device is asked for.
"""

import ipaddress
import json
import os
import shutil
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from cplcore.runtime.errors import UserError
from cplcore.runtime.files import begin_folder, commit_folder, naming_write_errors, partial_name

if TYPE_CHECKING:
    import torch

_T = TypeVar("_T")
_Item = TypeVar("_Item")
# How long a collective on tensors waits for a rank that has stopped answering.
STEP_TIMEOUT = timedelta(minutes=10)
# Between phases of work, one rank may be hours behind. Over gloo, a dead peer still fails at once.
CPU_GROUP_TIMEOUT = timedelta(days=1)


@dataclass
class Ranks:
    """This process's place in the job. Every rank must make the same calls, in the same order."""

    device_choice: str = "auto"
    rank: int = 0
    size: int = 1
    cpu_group: "torch.distributed.ProcessGroup | None" = None  # over gloo

    @cached_property
    def device(self) -> "torch.device":
        from cplcore.runtime.devices import pick_device

        return pick_device(self.device_choice)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: _T) -> list[_T]:
        """Return every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        if not self.cpu_group:
            raise UserError("the ranks have parted: one has failed, or their `with join_ranks()` has ended")
        from torch.distributed import all_gather_object

        values: list[Any] = [None] * self.size
        all_gather_object(values, value, group=self.cpu_group)
        return values

    def _gather_outcomes(self, work: Callable[[], _T]) -> list[_T]:
        """Return every rank's result of `work`, or raise the first error on all, so that none is left waiting."""
        outcome: Any
        try:
            outcome = work()
        except (UserError, OSError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def on_main(self, work: Callable[[], _T]) -> _T:
        """Do `work` on rank 0 alone. All ranks get its result."""
        return cast(_T, self._gather_outcomes(work if self.is_main else lambda: None)[0])

    def map_shards(self, items: Sequence[_Item], work: Callable[[Sequence[_Item]], list[_T]]) -> list[_T]:
        """Return `work(items)` on every rank, though each computes just one shard. All must give the same items."""
        shard = items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]
        return [result for results in self._gather_outcomes(lambda: work(shard)) for result in results]

    @contextmanager
    def leaving_on_error(self) -> Iterator[None]:
        """Leave the group on an error. The others do not know of it, so our next collective would not match theirs."""
        try:
            yield
        except BaseException:
            if self.size > 1:
                self.cpu_group = None
            raise

    def require_joined(self) -> None:
        """Refuse to write from torchrun's processes that have not joined: each would take itself for the only one."""
        if self.size == 1 and os.environ.get("RANK", "0") != "0":
            raise UserError("under torchrun, a call that writes files needs `ranks` from join_ranks()")

    def require_same(self, hashes: Sequence[tuple[str, str | None]]) -> None:
        """Compare the ranks' (name, hash) of each input. Ranks that went on with different ones would hang."""
        first, *others = self.gather(list(hashes))
        for rank, other in enumerate(others, 1):
            if differing := sorted({name for name, _ in set(first) ^ set(other)}):
                raise UserError(
                    f"ranks 0 and {rank} read different contents for {', '.join(differing)}; give all one copy"
                )

    def all_reduce_sum(self, tensor: "torch.Tensor") -> None:
        from torch.distributed import all_reduce

        if self.cpu_group:
            all_reduce(tensor)

    @contextmanager
    def atomic_folder(self, path: Path, keep_others: bool = False) -> Iterator[Path]:
        """Yield a folder to fill, which gets the name `path` only once it is whole and on disk.

        With `keep_others`, the new folder also gets the files in `path` that it does not replace.
        """
        self.on_main(lambda: begin_folder(path))
        try:
            with naming_write_errors(path):
                yield partial_name(path)
            self.on_main(lambda: commit_folder(path, keep_others))
        finally:
            if self.is_main:
                shutil.rmtree(partial_name(path), ignore_errors=True)


# ---- Joining the process group ----

_group_numbers = count()  # torchrun's store outlives a group, and keeps its addresses
_shared_ranks = ContextVar[Ranks | None]("shared_ranks", default=None)


def open_ranks(device: str, sharded: bool = False) -> AbstractContextManager[Ranks]:
    """Join the processes that torchrun started, if any. `sharded` makes a process group even for one, for FSDP."""
    if (shared := _shared_ranks.get()) and shared.cpu_group:
        return nullcontext(replace(shared, device_choice=device))
    launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    return _process_group(Ranks(device), launched) if launched or sharded else nullcontext(Ranks(device))


@contextmanager
def sharing_ranks(device: str) -> Iterator[Ranks]:
    """Let all commands that run inside the block share one process group."""
    with open_ranks(device) as ranks:
        token = _shared_ranks.set(ranks)
        try:
            yield ranks
        finally:
            _shared_ranks.reset(token)


@contextmanager
def _process_group(alone: Ranks, launched: bool) -> Iterator[Ranks]:
    import torch.distributed as dist

    backend = "nccl" if alone.device.type == "cuda" else "gloo"
    store, rank, size = next(dist.rendezvous("env://", timeout=STEP_TIMEOUT)) if launched else (dist.HashStore(), 0, 1)
    store = dist.PrefixStore(f"cpl/{next(_group_numbers)}", store)
    _require_reachable_nodes(store, rank, size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=STEP_TIMEOUT)
    ranks = Ranks(alone.device_choice, rank, size, dist.new_group(backend="gloo", timeout=CPU_GROUP_TIMEOUT))
    ended_well = False
    try:
        yield ranks
        ranks.gather(None)
        ended_well = True
    finally:
        ranks.cpu_group = None
        if ended_well or size == 1:  # after an error, the shutdown would wait for ranks that may never come
            dist.destroy_process_group()


def _require_reachable_nodes(store: "torch.distributed.Store", rank: int, size: int) -> None:
    """Check the nodes through the store, because gloo would fail to connect, or hang, without naming the cause."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", 0)) == size:
        return
    store.set(f"node/{rank}", json.dumps([socket.gethostname(), _gloo_listens_on_loopback()]))
    nodes = dict(json.loads(store.get(f"node/{other}")) for other in range(size))
    if len(nodes) > 1 and (hidden := [name for name, on_loopback in nodes.items() if on_loopback]):
        raise UserError(
            f"other nodes cannot reach {', '.join(hidden)}: the host name leads to a loopback address there, or to "
            "none. Set GLOO_SOCKET_IFNAME on each node to the interface between them, such as eth0 (see `ip link`)"
        )


def _gloo_listens_on_loopback() -> bool:
    # Without an interface, gloo takes the host name's address, or the loopback one if the name has none.
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return False
    try:
        address = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0]
    except OSError:
        return True
    return ipaddress.ip_address(address).is_loopback
