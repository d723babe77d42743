"""Copies of frozen weights, which are made again only after a write.

Any write to a weight's memory, also through `.data`, takes torch's copy-on-write mark away.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from sooner._torch_private import is_unchanged, mark_unchanged


class Casts:
    """Weights get 16-bit copies for as long as this is open. A copy is never written to."""

    def __init__(self, weights: list[Tensor]) -> None:
        self._weights = weights
        _OWNERS.update(dict.fromkeys(map(id, weights), self))

    def close(self) -> None:
        for weight in self._weights:
            _OWNERS.pop(id(weight), None)
            _COPIES.pop(weight.untyped_storage(), None)


_OWNERS: weakref.WeakValueDictionary[int, Casts] = weakref.WeakValueDictionary()
# By a weight's memory, which a copy does not outlive: what was cast, and the copy.
_COPIES: weakref.WeakKeyDictionary[Any, tuple[Any, Tensor]] = weakref.WeakKeyDictionary()


def is_frozen(weight: Any) -> bool:
    return (
        type(weight) is nn.Parameter and weight.dtype == torch.float32 and not weight.requires_grad
    )


def _shows_writes(memory: Any) -> bool:
    """NumPy, a file or another process may write unseen."""
    return bool(memory.resizable()) and not (memory.is_shared() and memory.device.type == "cpu")


def cast_of(weight: Tensor, dtype: torch.dtype) -> Tensor | None:
    """None for a weight that gets no copy."""
    if weight.requires_grad or id(weight) not in _OWNERS or not is_frozen(weight):
        return None
    memory = weight.untyped_storage()
    view = weight.shape, weight.stride(), weight.storage_offset(), dtype
    known, copy = _COPIES.get(memory, (None, None))
    if known == view and is_unchanged(weight):
        return copy
    if not _shows_writes(memory):
        return None
    with torch.inference_mode(False):
        copy = weight.to(dtype)
    mark_unchanged(weight)
    _COPIES[memory] = view, copy
    return copy


def copy_on_write(weight: Tensor) -> Tensor | None:
    """A copy that takes no memory until a write. None if the weight cannot have one."""
    if weight.requires_grad or type(weight) not in (Tensor, nn.Parameter) or weight.is_sparse:
        return None
    if not is_unchanged(weight):
        if not _shows_writes(memory := weight.untyped_storage()):
            return None
        _COPIES.pop(memory, None)  # the new mark would vouch for an old cast
    try:
        return mark_unchanged(weight)
    except RuntimeError:  # its allocator does not allow it
        return None
