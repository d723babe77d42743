"""The 16-bit copies of frozen weights, for whichever transform runs their products."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from sooner._torch_private import is_unchanged, mark_unchanged


class Casts:
    """Weights get copies for as long as this is open. A copy is never written to."""

    def __init__(self, weights: list[Tensor]) -> None:
        # By a weight's memory, which a copy does not outlive: what was cast, and the copy.
        self.copies: weakref.WeakKeyDictionary[Any, tuple[Any, Tensor]]
        self.copies, self._weights = weakref.WeakKeyDictionary(), weights
        _OWNERS.update(dict.fromkeys(map(id, weights), self))

    def close(self) -> None:
        for weight in self._weights:
            _OWNERS.pop(id(weight), None)
        self.copies.clear()


_OWNERS: weakref.WeakValueDictionary[int, Casts] = weakref.WeakValueDictionary()


def is_frozen(weight: Any) -> bool:
    return (
        type(weight) is nn.Parameter and weight.dtype == torch.float32 and not weight.requires_grad
    )


def cast_of(weight: Tensor, dtype: torch.dtype | None = None) -> Tensor | None:
    """None for a weight that gets no copy. Without `dtype`, only a copy that exists already.

    Any write to the weight's memory, also through `.data`, takes its mark away.
    """
    if weight.requires_grad or (owner := _OWNERS.get(id(weight))) is None or not is_frozen(weight):
        return None
    memory, view = (
        weight.untyped_storage(),
        (weight.shape, weight.stride(), weight.storage_offset()),
    )
    known, copy = owner.copies.get(memory, (None, None))
    if copy is not None and known == view and dtype in (None, copy.dtype) and is_unchanged(weight):
        return copy
    # NumPy, a file or another process may write unseen.
    if dtype is None or not memory.resizable() or (memory.is_shared() and weight.is_cpu):
        return None
    with torch.inference_mode(False):
        copy = weight.to(dtype)
    mark_unchanged(weight)
    owner.copies[memory] = view, copy
    return copy
