"""Fills a cache of keys and values only if it is read, since training hardly ever does.

Folded blocks would put folded keys into it. So they get none, and the cache keeps their calls.
"""

import functools
from collections.abc import Callable
from typing import Any

_PENDING = "_sooner_pending"


def is_cache(value: Any) -> bool:
    """By the protocol of Hugging Face's caches."""
    kind = type(value)
    return hasattr(kind, "get_seq_length") and hasattr(kind, "update")


def is_put_off(cache: Any) -> bool:
    return _PENDING in object.__getattribute__(cache, "__dict__")


def put_off(cache: Any, fill: Callable[[], None]) -> None:
    """`fill` runs before anything gets at an attribute of the cache."""
    if not is_put_off(cache):
        vars(cache)[_PENDING] = fill
        kind: Any = type(cache)
        cache.__class__ = _waiting(kind)


def release(cache: Any) -> Callable[[], None] | None:
    """Makes it an ordinary cache again, and returns what was to fill it."""
    if not is_put_off(cache):
        return None
    object.__setattr__(cache, "__class__", type(cache).__base__)
    fill: Callable[[], None] = vars(cache).pop(_PENDING)
    return fill


@functools.cache
def _waiting(kind: type) -> type:
    def get(self: Any, name: str) -> Any:
        if name == "__class__":
            return kind
        if not hasattr(kind, name) and name not in object.__getattribute__(self, "__dict__"):
            raise AttributeError(name)  # as when a library asks whether it is a named tuple
        if fill := release(self):
            fill()
        return getattr(self, name)

    return type(kind.__name__, (kind,), {"__getattribute__": get, "__slots__": ()})
