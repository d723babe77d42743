"""Takes a call's arguments, or its result, apart into tensors and a hashable outline."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from sooner.transforms.folding.axes import Unfoldable

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)


def flatten(value: Any, tensors: list[Tensor], takes_any: bool = False) -> Hashable:
    """Appends the tensors in `value`, each once, and returns all else about it."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return None, value
    if isinstance(value, Tensor):
        for index, earlier in enumerate(tensors):
            if earlier is value:
                return Tensor, index
        tensors.append(value)
        return Tensor, len(tensors) - 1
    if kind is dict:
        return dict, tuple(
            [(key, flatten(item, tensors, takes_any)) for key, item in value.items()]
        )
    if isinstance(value, tuple) or kind is list:
        return kind, tuple([flatten(item, tensors, takes_any) for item in value])
    if takes_any:
        return None, value
    raise Unfoldable(f"it takes or returns a {kind.__name__}, which may keep activations")


def unflatten(outline: Any, tensors: list[Tensor] | tuple[Tensor, ...]) -> Any:
    kind, content = outline
    if kind is None:
        return content
    if kind is Tensor:
        return tensors[content]
    if kind is dict:
        return {key: unflatten(item, tensors) for key, item in content}
    items = [unflatten(item, tensors) for item in content]
    return kind(*items) if hasattr(kind, "_fields") else kind(items)
