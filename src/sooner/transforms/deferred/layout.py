"""Where rows lie in a tensor's memory, and in any view of it."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

Dims = tuple[int, ...]


class Geometry(NamedTuple):
    shape: Dims
    strides: Dims
    offset: int = 0

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @classmethod
    def dense(cls, shape: Sequence[int], order: Sequence[int] | None = None) -> Self:
        """`order` lists the dimensions from the outermost in memory to the innermost."""
        strides, step = [0] * len(shape), 1
        for dim in reversed(range(len(shape)) if order is None else order):
            strides[dim], step = step, step * shape[dim]
        return cls(tuple(shape), tuple(strides))

    def by_stride(self, dims: Sequence[int]) -> Dims:
        return tuple(sorted(dims, key=lambda dim: -self.strides[dim]))

    @property
    def order(self) -> Dims:
        return self.by_stride(range(len(self.shape)))


class Form(NamedTuple):
    geometry: Geometry
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(Geometry.of(tensor), tensor.dtype)


class Layout(NamedTuple):
    """Dense memory, seen as a matrix: `row_dims` number the rows, and the rest are features."""

    geometry: Geometry
    row_dims: Dims

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.geometry.shape[dim] for dim in self.row_dims)

    @property
    def width(self) -> int:
        return math.prod(self.geometry.shape) // self.count

    def to_matrix(self, tensor: Tensor) -> Tensor:
        """`tensor` may have any number of rows, in any of the row dimensions."""
        order, width = _matrix_order(self)
        return tensor.permute(order).reshape(-1, width).contiguous()

    def to_memory(self, matrix: Tensor) -> Tensor:
        """The inverse for all rows, flat. It may share memory with `matrix`."""
        order, _ = _matrix_order(self)
        tensor = matrix.view([self.geometry.shape[dim] for dim in order])
        return tensor.permute([order.index(dim) for dim in self.geometry.order]).reshape(-1)


@lru_cache(maxsize=4096)
def _matrix_order(layout: Layout) -> tuple[Dims, int]:
    features = (dim for dim in layout.geometry.order if dim not in layout.row_dims)
    return (*layout.row_dims, *features), layout.width


class Placement(NamedTuple):
    """A view in terms of the matrix. Each dimension steps through rows, features or neither."""

    row_strides: Dims
    feature_strides: Dims
    row_offset: int
    feature_offset: int

    @property
    def row_dims(self) -> Dims:
        return tuple(dim for dim, stride in enumerate(self.row_strides) if stride)


class _Run(NamedTuple):
    """Neighbouring dimensions of one kind. One step along it is `unit` rows or features."""

    stride: int
    size: int
    is_row: bool
    unit: int


def _runs(layout: Layout) -> list[_Run]:
    (shape, strides, _), (order, width) = layout.geometry, _matrix_order(layout)
    units = Geometry.dense(shape, order).strides
    runs: list[_Run] = []
    for dim in reversed(layout.geometry.order):
        is_row = dim in layout.row_dims
        run = _Run(strides[dim], shape[dim], is_row, units[dim] // width if is_row else units[dim])
        if runs and runs[-1].is_row == is_row and runs[-1].unit * runs[-1].size == run.unit:
            runs[-1] = runs[-1]._replace(size=runs[-1].size * run.size)
        elif run.size > 1:
            runs.append(run)
    return runs


@lru_cache(maxsize=4096)
def place(layout: Layout, view: Geometry) -> Placement | None:
    """None if a dimension of the view runs across both rows and features."""
    runs = _runs(layout)
    reach = {run: view.offset // run.stride % run.size for run in runs}
    offsets = [sum(reach[r] * r.unit for r in runs if r.is_row == kind) for kind in (False, True)]
    strides = [[0] * len(view.shape), [0] * len(view.shape)]
    for dim, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if size == 0:
            return None
        if size == 1 or stride == 0:
            continue
        run = next((run for run in runs if run.stride <= stride < run.stride * run.size), None)
        if run is None or stride % run.stride:
            return None
        reach[run] += (size - 1) * (stride // run.stride)
        if reach[run] >= run.size:
            return None
        strides[run.is_row][dim] = stride // run.stride * run.unit
    return Placement(tuple(strides[True]), tuple(strides[False]), offsets[True], offsets[False])
