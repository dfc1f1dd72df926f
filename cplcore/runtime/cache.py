"""What a process keeps loaded from one stage of a recipe to the next, and what it unloads when memory is short."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

_T = TypeVar("_T")
_slots = ContextVar[dict[str, tuple[object, Any]]]("slots")


@contextmanager
def caching() -> Iterator[None]:
    """Keep what `cached` loads until the block ends."""
    token = _slots.set({})
    try:
        yield
    finally:
        _slots.reset(token)


def cached(slot: str, key: object, load: Callable[[], _T], unload: Callable[[_T], None] | None = None) -> _T:
    """Return `load()`. Inside `caching`, each slot keeps its last result for as long as the key stays equal."""
    slots = _slots.get({})
    if slot not in slots or slots[slot][0] != key:
        if unload and slot in slots:
            unload(slots[slot][1])
        slots.pop(slot, None)  # first, so that the two are never in memory together
        slots[slot] = key, load()
    return slots[slot][1]


class Evictable(Protocol):
    def evict_unless_fits(self, needed_bytes: float) -> None:
        """Free this object's device memory, unless that many more bytes fit beside it."""


evictable = WeakKeyDictionary[Evictable, None]()  # used as an ordered set


def make_room(needed_bytes: float) -> None:
    """Free device memory for other weights. The newest holder goes first: a KV cache before the model it serves."""
    for holder in reversed(list(evictable)):
        holder.evict_unless_fits(needed_bytes)
