"""Tensors inside the containers that models take and return.

PyTorch's pytree takes apart tuples, lists and whatever a library has registered with it. It sees
dataclasses and most mappings as leaves, so those are opened here.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from sooner._torch_private import pytree_children

# What a container holds, and the function that makes one like it from other contents.
Opened = tuple[list[Any], Callable[[list[Any]], Any]]
_SCALARS = (type(None), bool, int, float, str)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to each tensor. Containers keep their class.

    A container in which nothing changes is returned itself, and none is ever modified.
    """
    if isinstance(value, Tensor):
        return function(value)
    if (opened := _open(value)) is None:
        return value
    children, rebuild = opened
    mapped = [map_tensors(function, child) for child in children]
    is_same = all(new is old for new, old in zip(mapped, children, strict=True))
    return value if is_same else rebuild(mapped)


def leaves(value: Any) -> list[Any]:
    """Everything in `value` that is not a container, in a fixed order."""
    if isinstance(value, Tensor) or (opened := _open(value)) is None:
        return [value]
    return [leaf for child in opened[0] for leaf in leaves(child)]


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def is_value(leaf: Any) -> bool:
    """False for an object that may hold tensors of its own."""
    return isinstance(leaf, Tensor | int | float | str | None)


def _open(value: Any) -> Opened | None:
    if type(value) in _SCALARS:
        return None
    if type(value) in (tuple, list):
        return list(value), type(value)
    if isinstance(value, Mapping):
        items = dict(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    elif isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        return list(value), type(value)  # also subclasses, which the pytree does not know
    else:
        return pytree_children(value)
    return list(items.values()), functools.partial(_with_items, value, items)


def _with_items(container: Any, items: dict[Any, Any], values: list[Any]) -> Any:
    new = dict(zip(items, values, strict=True))
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return new
    rebuilt = copy.copy(container)
    for key in (key for key in new if new[key] is not items[key]):
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = new[key]
        else:
            object.__setattr__(rebuilt, key, new[key])  # also right for a frozen dataclass
    return rebuilt
