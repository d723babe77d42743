"""Fits a ViT's position table to smaller images."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sooner.functional.resizing import shrink_positions

Size = tuple[int, int]

_ADDITIONS = (Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__, Tensor.__radd__, torch.add)


class FittedPositions(TorchFunctionMode):
    """Shrinks a position table at the moment it is added to fewer patches than it has."""

    def __init__(self, grid: Size, smaller: Size) -> None:
        super().__init__()
        self._grid, self._smaller = grid, smaller

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _ADDITIONS and len(args) == 2:
            args = (self._fitted(args[0], args[1]), self._fitted(args[1], args[0]))
        return func(*args, **(kwargs or {}))

    def _fitted(self, table: Any, tokens: Any) -> Any:
        if not all(isinstance(value, Tensor) and value.dim() >= 2 for value in (table, tokens)):
            return table
        surplus = math.prod(self._grid) - math.prod(self._smaller)
        if surplus and table.shape[-2] - tokens.shape[-2] == surplus:
            return shrink_positions(table, self._grid, self._smaller)
        return table
