"""Sets of rows. They are integers with a bit for each row, so no device is asked about them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Rows = int
Indices = NDArray[np.intp]


def every(count: int) -> Rows:
    return (1 << count) - 1


def from_mask(mask: Tensor | NDArray[np.bool_]) -> Rows:
    array = mask.cpu().numpy() if isinstance(mask, Tensor) else mask
    return int.from_bytes(np.packbits(array.ravel(), bitorder="little").tobytes(), "little")


def to_mask(rows: Rows, count: int) -> NDArray[np.bool_]:
    packed = np.frombuffer(rows.to_bytes(-(-count // 8), "little"), np.uint8)
    return np.unpackbits(packed, count=count, bitorder="little").view(np.bool_)


def from_indices(indices: Indices) -> Rows:
    return from_mask(np.bincount(indices) > 0)


@lru_cache(maxsize=64)
def members(rows: Rows) -> Indices:
    return np.flatnonzero(to_mask(rows, rows.bit_length()))


def as_index(indices: NDArray[Any], device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it may be cached, and serve a pass with gradients
        return torch.as_tensor(indices, device=device)


class RowMap(NamedTuple):
    """For each row of a result, the row of an operand that it reads."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, sizes: Sequence[int], strides: Sequence[int], offset: int) -> Self:
        """Equal maps come out equal, which lets the caches below work."""
        merged: list[tuple[int, int]] = []
        for size, stride in zip(sizes, strides, strict=True):
            if merged and merged[-1][1] == size * stride:
                merged[-1] = (merged[-1][0] * size, stride)
            elif size > 1:
                merged.append((size, stride))
        sizes, strides = zip(*merged or [(1, 1)], strict=True)
        return cls(sizes, strides, offset)

    @classmethod
    def identity(cls, count: int) -> Self:
        return cls((count,), (1,), 0)

    @property
    def is_identity(self) -> bool:
        return self.strides == (1,) and not self.offset

    def sources(self, rows: Rows) -> Indices:
        coordinates = np.unravel_index(members(rows), self.sizes)
        sources: Indices = self.offset + np.array(self.strides) @ np.stack(coordinates)
        return sources


@lru_cache(maxsize=64)
def image(row_map: RowMap, rows: Rows) -> Rows:
    return rows if row_map.is_identity else from_indices(row_map.sources(rows))


@lru_cache(maxsize=64)
def preimage(row_map: RowMap, rows: Rows) -> Rows:
    whole = every(math.prod(row_map.sizes))
    if row_map.is_identity:
        return rows & whole
    return from_mask(np.isin(row_map.sources(whole), members(rows)))


@lru_cache(maxsize=64)
def places(
    stored: Rows, row_map: RowMap, rows: Rows, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Where the sources of `rows` stand among `stored`, and, if not all do, which of them do."""
    sources, have = row_map.sources(rows), members(stored)
    is_stored = np.isin(sources, have)
    found = as_index(np.searchsorted(have, sources[is_stored]), device)
    return found, None if is_stored.all() else as_index(np.flatnonzero(is_stored), device)


def take(matrix: Tensor, stored: Rows, row_map: RowMap, rows: Rows) -> Tensor:
    """The sources of `rows`, from a matrix that has the rows `stored`. The others give zeros."""
    if rows == stored and row_map.is_identity:
        return matrix
    found, targets = places(stored, row_map, rows, matrix.device)
    if targets is None:
        return matrix.index_select(0, found)
    if len(found) < len(matrix) or not row_map.is_identity:
        matrix = matrix.index_select(0, found)
    return matrix.new_zeros(rows.bit_count(), matrix.shape[1]).index_copy_(0, targets, matrix)
