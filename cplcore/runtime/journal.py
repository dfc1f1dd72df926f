"""Resumable work on many items: spread over the ranks, stored as each is done, and returned in input order."""

import json
import secrets
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, cycle
from pathlib import Path
from typing import Any

from cplcore.runtime.errors import progress_log
from cplcore.runtime.files import digest, naming_write_errors, remove_ours
from cplcore.runtime.progress import progress_bar
from cplcore.runtime.ranks import Ranks

JOURNAL_FOLDER = ".journal"
_FILE_PATTERN = "[0-9a-f]" * 16 + ".jsonl"


def equal_cost_shards(items: Sequence[int], costs: Sequence[float], count: int) -> list[list[int]]:
    """Cut the items into `count` contiguous shards of about equal cost. Every cost must be above 0."""
    shards: list[list[int]] = [[] for _ in range(count)]
    total = sum(costs)
    for item, cost, end in zip(items, costs, accumulate(costs), strict=True):
        shards[int((end - cost / 2) / total * count)].append(item)  # the shard that holds the item's middle
    return shards


class Journal:
    """Results stored by key. A key is a hash of all that the result depends on, so a stale one is never found.

    Without a folder, nothing is stored. `shown` says whether there is a progress bar.
    """

    def __init__(self, folder: Path | None, ranks: Ranks, shown: bool = True) -> None:
        self.folder, self.ranks, self.shown = folder, ranks, shown and ranks.is_main
        # A new file for each process, so that nothing is appended to a torn line.
        self._file = folder and folder / f"{secrets.token_hex(8)}.jsonl"

    def _keep(self, key: str, result: Any) -> None:
        if path := self._file:
            with naming_write_errors(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("a", encoding="utf-8") as file:
                    file.write(json.dumps([key, result]) + "\n")

    def _stored_results(self, keys: Sequence[str], former_keys: Iterable[str]) -> dict[str, Any]:
        paths = list(self.folder.glob(_FILE_PATTERN)) if self.folder else []
        if not paths:
            return {}
        results, current_key = {}, dict(zip(former_keys, cycle(keys), strict=False)) | {key: key for key in keys}
        for path in paths:
            with path.open("rb") as file:
                for line in file:
                    try:
                        key, result = json.loads(line)
                    except (ValueError, TypeError):  # torn by a kill; the item is done again
                        continue
                    if key in current_key:
                        results[current_key[key]] = result
        return results

    def map(
        self,
        keys: Sequence[str],
        work: Callable[[list[int]], Iterable[tuple[int, Any]]],
        description: str,
        unit: str,
        former_keys: Iterable[str] = (),
        costs: Callable[[list[int]], Sequence[float]] | None = None,
    ) -> list[Any]:
        """Return each key's result on every rank. `work` takes item numbers, and yields (number, result) in any order.

        `former_keys` has the same items' keys in one earlier release after another. With `costs`, a function of the
        pending items, each rank takes one contiguous shard of equal cost. Without it, the ranks take the items in turn.
        """
        self.ranks.require_same([(f"the model or the texts ({description})", digest(list(keys)))])
        results = self.ranks.on_main(lambda: self._stored_results(keys, former_keys))
        if results:
            progress_log.info("%s: %d of %d were already done", description, len(results), len(set(keys)))
        pending = list({key: number for number, key in enumerate(keys) if key not in results}.values())
        shard, new_results = pending[self.ranks.rank :: self.ranks.size], {}
        if costs and self.ranks.size > 1:
            shard = equal_cost_shards(pending, costs(pending), self.ranks.size)[self.ranks.rank]
        if shard:
            label = description if self.ranks.size == 1 else f"{description} (rank 0 of {self.ranks.size})"
            with progress_bar(label, len(shard), unit, shown=self.shown) as bar, self.ranks.leaving_on_error():
                for number, result in work(shard):
                    self._keep(keys[number], result)
                    new_results[keys[number]] = result
                    bar.update()
        for part in self.ranks.gather(new_results):
            results |= part
        return [results[key] for key in keys]

    def discard(self) -> None:
        """Delete the stored results, once they are in their final files."""
        if folder := self.folder:
            self.ranks.on_main(lambda: remove_ours(folder, _FILE_PATTERN))
