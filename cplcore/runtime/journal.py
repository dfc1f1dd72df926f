"""Long work on many items: spread over the ranks, kept on disk as it is done, and returned in input order."""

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
_OWN_FILES = "[0-9a-f]" * 16 + ".jsonl"


def equal_stretches(items: Sequence[int], costs: Sequence[float], count: int) -> list[list[int]]:
    """Each item goes to the stretch that holds its middle. Costs are above 0."""
    stretches: list[list[int]] = [[] for _ in range(count)]
    total = sum(costs)
    for item, cost, end in zip(items, costs, accumulate(costs), strict=True):
        stretches[int((end - cost / 2) / total * count)].append(item)
    return stretches


class Journal:
    """An item's key is a hash of all that its result depends on, so a stale result is never found."""

    def __init__(self, folder: Path | None, ranks: Ranks, shown: bool = True) -> None:
        """Without a folder, nothing is kept."""
        self.folder, self.ranks, self.shown = folder, ranks, shown and ranks.is_main
        self.is_used = False
        # A new file for each process, so that nothing is appended to a torn line.
        self._own_file = folder and folder / f"{secrets.token_hex(8)}.jsonl"

    def _keep(self, key: str, result: Any) -> None:
        if path := self._own_file:
            with naming_write_errors(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("a", encoding="utf-8") as file:
                    file.write(json.dumps([key, result]) + "\n")

    def _finished(self, keys: Sequence[str], former_keys: Iterable[str]) -> dict[str, Any]:
        results, paths = {}, list(self.folder.glob(_OWN_FILES) if self.folder else ())
        wanted = dict(zip(former_keys, cycle(keys), strict=False)) | {key: key for key in keys} if paths else {}
        for path in paths:
            with path.open("rb") as file:
                for line in file:
                    try:
                        key, result = json.loads(line)
                    except (ValueError, TypeError):  # torn by a kill; the item is done again
                        continue
                    if key in wanted:
                        results[wanted[key]] = result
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
        """A result for each key, on every rank. `work` takes item numbers and yields (number, result) in any order.

        `former_keys` has the same items' keys in one earlier release after another. `costs` gives the open items':
        each rank then takes one stretch of them, of equal cost. Without it, the ranks take the items in turn.
        """
        self.is_used = True
        self.ranks.require_same([(f"the model or the texts ({description})", digest(list(keys)))])
        results = self.ranks.on_main(lambda: self._finished(keys, former_keys))
        if results:
            progress_log.info("%s: %d of %d were already done", description, len(results), len(set(keys)))
        open_items = list({key: number for number, key in enumerate(keys) if key not in results}.values())
        own_items, own_results = open_items[self.ranks.rank :: self.ranks.size], {}
        if costs and self.ranks.size > 1:
            own_items = equal_stretches(open_items, costs(open_items), self.ranks.size)[self.ranks.rank]
        if own_items:
            label = description if self.ranks.size == 1 else f"{description} (rank 0 of {self.ranks.size})"
            with progress_bar(label, len(own_items), unit, shown=self.shown) as bar, self.ranks.leaving_on_error():
                for number, result in work(own_items):
                    self._keep(keys[number], result)
                    own_results[keys[number]] = result
                    bar.update()
        for part in self.ranks.gather(own_results):
            results |= part
        return [results[key] for key in keys]

    def discard(self) -> None:
        """Once the results stand in their final files."""
        if folder := self.folder:
            self.ranks.on_main(lambda: remove_ours(folder, _OWN_FILES))
