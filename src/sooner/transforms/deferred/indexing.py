"""Operators that pick rows or features, and their gradients."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sooner.transforms.deferred.layout import Form
from sooner.transforms.deferred.rows import from_indices, from_mask, to_mask
from sooner.transforms.deferred.rowwise import Grid
from sooner.transforms.deferred.shapes import infer
from sooner.transforms.deferred.tensor import (
    OPERATORS,
    Deferred,
    is_sparse,
    map_arguments,
    placement_of,
    unpack,
)

aten = torch.ops.aten


@OPERATORS.of(aten.gather.default)
def _gather(operator: Any, tensor: Tensor, dim: int, index: Tensor, **kwargs: Any) -> Any:
    """As of each label's log-probability."""
    form = infer(operator, (tensor, dim, index), kwargs)
    if not isinstance(form, Form) or is_sparse(tensor) or not tensor.ndim == index.ndim > 0:
        return NotImplemented
    grid = Grid.find([tensor], form, [dim])
    if grid is None or not grid.spans(tensor):
        return NotImplemented
    return grid.later(functools.partial(operator, **kwargs), (tensor, dim, index), [form])[0]


@OPERATORS.of(aten.index.Tensor, aten.index_select.default, aten.gather.default)
def _pick(operator: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """The same operator, on the rows' numbers, tells which rows it picks."""
    placement = placement_of(tensor)
    if placement is None:
        return NotImplemented
    assert isinstance(tensor, Deferred)
    args, shape = map_arguments(unpack, args), list(tensor.shape)
    if operator is aten.index.Tensor:
        is_mask = (torch.bool, torch.uint8)
        indexed = sum(i.ndim if i is not None and i.dtype in is_mask else 1 for i in args[0])
        for dim in set(range(indexed, len(shape))) - set(placement.row_dims):
            shape[dim] = 1
    numbers = torch.arange(tensor.memory.node.count, device=tensor.device)
    picked = operator(numbers.as_strided(shape, placement.row_strides, placement.row_offset), *args)
    return operator(unpack(tensor, from_indices(picked.flatten().cpu().numpy())), *args, **kwargs)


@OPERATORS.of("slice_backward", "select_backward")
def _into_zeros(operator: Any, gradient: Tensor, shape: Any, dim: int, /, *where: int) -> Any:
    """The gradient of a slice stays sparse, which matters where logits are shifted."""
    placement, form = placement_of(gradient), infer(operator, (gradient, shape, dim, *where), {})
    if not (is_sparse(gradient) and placement and placement.row_dims and isinstance(form, Form)):
        return NotImplemented
    assert isinstance(gradient, Deferred)
    dim, is_slice = dim % len(shape), operator is aten.slice_backward.default
    source = Grid(gradient.shape, placement.row_dims, gradient)
    dims = tuple(d + (not is_slice and d >= dim) for d in source.dims)
    grid, rows = Grid(shape, dims, gradient), source.support(gradient)
    (packed,) = source.read([gradient], rows)
    if dim in dims:
        mask, index = np.zeros(grid.sizes, bool), (slice(None),) * dims.index(dim)
        mask[(*index, slice(*where))] = to_mask(rows, source.count).reshape(source.sizes)
        return grid.sparse(packed, from_mask(mask), form)
    sizes = list(packed.shape)
    sizes[dim : dim + is_slice] = [shape[dim]]
    return grid.sparse(operator(packed, sizes, dim, *where), rows, form)
