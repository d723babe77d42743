"""Matrix products, and their gradients."""

import functools
from typing import Any

import torch
from torch import Tensor

from sooner._torch_private import is_in_backward_formula
from sooner.transforms.deferred.blocks import total
from sooner.transforms.deferred.elementwise import is_gradient
from sooner.transforms.deferred.layout import Form
from sooner.transforms.deferred.rowwise import Grid, is_ordinary
from sooner.transforms.deferred.shapes import infer
from sooner.transforms.deferred.tensor import (
    OPERATORS,
    Deferred,
    is_sparse,
    placement_of,
    unpack,
)

aten = torch.ops.aten


def _has_rows_in(tensor: Tensor, dim: int) -> bool:
    placement = placement_of(tensor)
    return placement is not None and placement.row_dims == (dim,)


@OPERATORS.of(aten.mm.default, aten.addmm.default)
def _product(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    form, (left, right) = infer(operator, args, kwargs), args[-2:]
    if not isinstance(form, Form) or 0 in form.geometry.shape or not all(map(is_ordinary, args)):
        return NotImplemented
    if any(arg.dtype != form.dtype or arg.device != left.device for arg in args):
        return NotImplemented
    is_backward = len(args) == 2 and is_in_backward_formula()
    if is_backward and (result := _gradient(left, right, form)) is not NotImplemented:
        return result
    if not _has_rows_in(left, 0) or is_sparse(left):
        return NotImplemented
    grid = Grid(form.geometry.shape, (0,), left)
    run = functools.partial(operator, **kwargs)
    return grid.later(run, args, [form], fixed=[len(args) - 1], work=right.numel())[0]


def _gradient(left: Tensor, right: Tensor, form: Form) -> Any:
    for dim, factor in enumerate((left, right)):
        if isinstance(factor, Deferred) and is_sparse(factor) and _has_rows_in(factor, dim):
            grid = Grid(factor.shape, (dim,), factor)
            rows = grid.support(factor)
            other = unpack(left if dim else right)
            blocks = grid.read_gradient([factor], rows)
            parts = [other.mm(own) if dim else own.mm(other) for (own,) in blocks]
            return grid.sparse(torch.cat(parts, dim) if parts[1:] else parts[0], rows, form)
    # A weight's gradient sums over rows, and those without a gradient add nothing.
    factors = (left.t(), right)
    like = next((f for f in factors if isinstance(f, Deferred) and _has_rows_in(f, 0)), None)
    if like is None:
        return NotImplemented
    grid = Grid(like.shape, (0,), like)
    for factor in sorted(factors, key=is_sparse, reverse=True):
        if is_gradient(factor, grid):
            blocks = grid.read_gradient(factors, grid.support(factor))
            return total(first.t().mm(second) for first, second in blocks)
    return NotImplemented
