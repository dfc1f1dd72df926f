"""The processes of one job. One that is alone imports PyTorch only once its device is asked for."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from cplcore.runtime.errors import UserError
from cplcore.runtime.files import begin_folder, commit_folder, naming_write_errors, partial_name

if TYPE_CHECKING:
    import torch

_T = TypeVar("_T")
_Item = TypeVar("_Item")


@dataclass
class Ranks:
    device_choice: str = "auto"
    rank: int = 0
    size: int = 1
    meetings: "torch.distributed.ProcessGroup | None" = None  # over gloo, where one rank may be hours behind

    @cached_property
    def device(self) -> "torch.device":
        from cplcore.runtime.devices import pick_device

        return pick_device(self.device_choice)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        if not self.meetings:
            raise UserError("the ranks have parted: one has failed, or their `with join_ranks()` has ended")
        from torch.distributed import all_gather_object

        values: list[Any] = [None] * self.size
        all_gather_object(values, value, group=self.meetings)
        return values

    def _from_each(self, work: Callable[[], _T]) -> list[_T]:
        """All ranks get every result, or the first error, so that none is left waiting."""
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
        return cast(_T, self._from_each(work if self.is_main else lambda: None)[0])

    def share_out(self, items: Sequence[_Item], work: Callable[[Sequence[_Item]], list[_T]]) -> list[_T]:
        """`work(items)` on every rank, of which each does just one stretch. All must bring the same items."""
        own = items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]
        return [result for results in self._from_each(lambda: work(own)) for result in results]

    @contextmanager
    def each_on_its_own(self) -> Iterator[None]:
        """The others know nothing of an error in here, so this rank's next meeting would be mistaken for another."""
        try:
            yield
        except BaseException:
            if self.size > 1:
                self.meetings = None
            raise

    def require_joined(self) -> None:
        """Before writing: torchrun's processes would race if each took itself for the only one."""
        if self.size == 1 and os.environ.get("RANK", "0") != "0":
            raise UserError("under torchrun, a call that writes files needs `ranks` from join_ranks()")

    def require_same(self, named: Sequence[tuple[str, str | None]]) -> None:
        """Each is what a rank has read, and a hash of it. Ranks that go on with different ones hang, or mix them."""
        first, *others = self.gather(list(named))
        for rank, own in enumerate(others, 1):
            if differing := sorted({name for name, _ in set(first) ^ set(own)}):
                raise UserError(
                    f"ranks 0 and {rank} read different contents for {', '.join(differing)}; give all one copy"
                )

    def sum_(self, tensor: "torch.Tensor") -> None:
        from torch.distributed import all_reduce

        if self.meetings:
            all_reduce(tensor)

    @contextmanager
    def atomic_folder(self, path: Path, keep_others: bool = False) -> Iterator[Path]:
        """A folder to fill, which gets the name `path` only once it is whole and on disk.

        With `keep_others`, it takes over what a user has put beside the same files of ours in `path`.
        """
        self.on_main(lambda: begin_folder(path))
        try:
            with naming_write_errors(path):
                yield partial_name(path)
            self.on_main(lambda: commit_folder(path, keep_others))
        finally:
            if self.is_main:
                shutil.rmtree(partial_name(path), ignore_errors=True)
