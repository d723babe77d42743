"""Lets a run hold an optimizer without keeping it alive, so that it sees when one is dropped."""

import weakref

from torch.optim import Optimizer

_originals: "weakref.WeakKeyDictionary[Optimizer, weakref.ref[Optimizer]]" = (
    weakref.WeakKeyDictionary()
)


def alias_of(optimizer: Optimizer) -> Optimizer:
    """A second object with the very same attributes. The optimizer itself if there can be none."""
    kinds = type(optimizer).__mro__
    is_plain = not any(vars(kind).get("__slots__") or "__del__" in vars(kind) for kind in kinds)
    if not is_plain or type(optimizer).__new__ is not object.__new__:
        return optimizer
    alias = object.__new__(type(optimizer))
    object.__setattr__(alias, "__dict__", vars(optimizer))
    _originals[alias] = weakref.ref(optimizer)
    return alias


def reference_to_original(optimizer: Optimizer) -> "weakref.ref[Optimizer] | None":
    """None unless it is an alias."""
    return _originals.get(optimizer)
