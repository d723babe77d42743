"""Finds the `DataLoader` that a loop is going through."""

import functools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from sooner._torch_private import has_own_iterator, kept_iterator, watch_iterators

# Each iterator's loader, the newest last.
_iterators: "weakref.WeakKeyDictionary[Any, Callable[[], Any]]" = weakref.WeakKeyDictionary()
_is_noting = False


def is_noting() -> bool:
    return _is_noting


def note_iterators() -> None:
    global _is_noting
    begin, _is_noting = DataLoader.__iter__, True

    @functools.wraps(begin)
    def noting(loader: DataLoader[Any]) -> Any:
        iterator = begin(loader)
        # A persistent loader holds its iterator, so the entry would keep both alive.
        _iterators.pop(iterator, None)
        _iterators[iterator] = reference_to(loader)
        return iterator

    DataLoader.__iter__ = noting  # type: ignore[method-assign]


def inner_loader(loader: Any) -> Any:
    """The one `DataLoader` inside a wrapper such as Accelerate's, or else `loader`."""
    inner = [x for x in getattr(loader, "__dict__", {}).values() if isinstance(x, DataLoader)]
    return inner[0] if len(inner) == 1 else loader


def reference_to(loader: Any) -> Callable[[], Any]:
    """Weak for persistent workers: the collector would end them late, and wait 5 s for each."""
    inner = inner_loader(loader)
    is_persistent = isinstance(inner, DataLoader) and inner.persistent_workers
    return weakref.ref(loader) if is_persistent else lambda: loader


def newest_iterator() -> tuple[DataLoader[Any], Any] | None:
    """With its loader. In a training pass, that is where the batch came from."""
    return next(((loader(), found) for found, loader in reversed(list(_iterators.items()))), None)


class Follower:
    """Knows the iterator that is going through one loader, which torch does not."""

    def __init__(self, loader: Any) -> None:
        loader = inner_loader(loader)
        self._loader = reference_to(loader)
        self._is_known = isinstance(loader, DataLoader) and not has_own_iterator(loader)
        made: deque[weakref.ref[Any]] = deque(maxlen=1)
        self._made = made
        if self._is_known:
            undo = watch_iterators(loader, lambda iterator: made.append(weakref.ref(iterator)))
            weakref.finalize(self, undo)

    def iterator(self) -> Any:
        if not self._is_known or (own := self._loader()) is None:
            return None
        loader, newest = newest_iterator() or (None, None)
        if loader is own:
            return newest
        return self._made[0]() if self._made else kept_iterator(own)
