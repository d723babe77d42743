"""Operators that treat each element alone, and those that join features."""

import functools
import operator as operators
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sooner._torch_private import is_in_backward_formula, written_arguments
from sooner.transforms.deferred.layout import Form, Geometry
from sooner.transforms.deferred.rows import Rows, every
from sooner.transforms.deferred.rowwise import Grid
from sooner.transforms.deferred.shapes import infer
from sooner.transforms.deferred.tensor import OPERATORS, Deferred, is_sparse, unpack

_ACTIVATION_GRADIENTS = {
    f"{name}_backward"
    for name in (
        *("gelu", "silu", "mish", "threshold", "tanh", "sigmoid", "elu", "softplus"),
        *("leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "native_dropout"),
    )
}
# Torch does not tag these as pointwise.
_UNTAGGED = {"_to_copy", "masked_fill", "masked_fill_", "hardswish", *_ACTIVATION_GRADIENTS}
# A row of zeros in the first argument gives one in the result.
_KEEP_ZEROS = {"div", "neg", "clone", "_to_copy", *_ACTIVATION_GRADIENTS}
_PRODUCTS = {"mul", "bitwise_and", "logical_and"}


@functools.cache
def _name(operator: Any) -> str:
    return str(operator.overloadpacket.__name__)


def _is_elementwise(operator: Any) -> bool:
    if operator.namespace != "aten" or torch.Tag.nondeterministic_seeded in operator.tags:
        return False
    is_pointwise = torch.Tag.pointwise in operator.tags or _name(operator) in _UNTAGGED
    return is_pointwise and written_arguments(operator) in ([], [(0, "self")])


def is_gradient(tensor: Any, grid: Grid) -> bool:
    """Whether its rows of zeros can be told without computing anything."""
    if isinstance(tensor, Deferred):
        return is_sparse(tensor)
    return isinstance(tensor, Tensor) and grid.spans(tensor)


def _nonzero_rows(name: str, args: Sequence[Any], grid: Grid) -> Rows | None:
    """In a backward pass: the rows of the result that can be other than zero."""
    if name == "mul":
        factors = [arg for arg in args if is_sparse(arg)] or args
        return next((grid.support(arg) for arg in factors if is_gradient(arg, grid)), None)
    if name == "masked_fill" and _is_zero(args[2]):
        given = grid.support(args[0]) if is_gradient(args[0], grid) else every(grid.count)
        return given & _rows_that_matter(name, args, grid).get(0, -1) or 1
    terms: Sequence[Any] = ()
    if name in _KEEP_ZEROS:
        terms = args[:1]
    elif name in ("add", "sub", "cat"):
        terms = args
    elif name == "where":
        terms = [arg for arg in args[1:] if not _is_zero(arg)]
    if not terms or not all(is_gradient(term, grid) for term in terms):
        return None
    rows: Rows = functools.reduce(operators.or_, map(grid.support, terms))
    return rows or 1


def _is_zero(value: Any) -> bool:
    return bool(unpack(value) == 0) if getattr(value, "ndim", 0) == 0 else False


def _rows_that_matter(name: str, args: Sequence[Any], grid: Grid) -> dict[int, Rows]:
    """A plain mask hides some rows of the other operand."""

    def is_mask(arg: Any) -> bool:
        return not isinstance(arg, Deferred) and is_gradient(arg, grid)

    if name in _PRODUCTS:
        return {1 - index: grid.support(arg) for index, arg in enumerate(args) if is_mask(arg)}
    if name == "masked_fill" and is_mask(args[1]):
        return {0: grid.support(~args[1])}
    if name == "where" and is_mask(args[0]):
        return {1: grid.support(args[0]), 2: grid.support(args[0] == 0)}
    return {}


def _apply(name: str, run: Any, args: Sequence[Any], form: Form, grid: Grid) -> Any:
    if is_in_backward_formula() and (rows := _nonzero_rows(name, args, grid)) is not None:
        if name in _ACTIVATION_GRADIENTS and rows == every(grid.count):
            return NotImplemented
        return grid.gradient(run, args, rows, form)
    if any(map(is_sparse, args)):
        return NotImplemented
    return grid.later(run, args, [form], matters=_rows_that_matter(name, args, grid))[0]


@OPERATORS.where(_is_elementwise)
def _elementwise(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    first, name = args[0], _name(operator)
    is_in_place = name.endswith("_")
    if any(isinstance(value, Tensor) for value in kwargs.values()) or kwargs.get("pin_memory"):
        return NotImplemented
    if name == "_to_copy" and kwargs.get("device") not in (None, first.device):
        return NotImplemented
    if is_in_place and not _fills_its_memory(first):
        return NotImplemented
    form = infer(operator, args, kwargs)
    if not isinstance(form, Form) or (grid := Grid.find(args, form)) is None:
        return NotImplemented
    if any(isinstance(a, Tensor) and a.ndim and a.device != grid.device for a in args):
        return NotImplemented
    if not is_in_place:
        return _apply(name, functools.partial(operator, **kwargs), args, form, grid)

    def on_a_copy(target: Tensor, *others: Any) -> Any:
        return operator(target.clone(), *others, **kwargs)

    if form.geometry != Geometry.of(first):
        return NotImplemented
    if (result := _apply(name[:-1], on_a_copy, args, form, grid)) is NotImplemented:
        return NotImplemented
    first.memory.hold(result.memory.node, 0, result.memory.layout)
    return first


def _fills_its_memory(tensor: Tensor) -> bool:
    if not isinstance(tensor, Deferred) or tensor.memory.real is not None:
        return False
    geometry, layout = Geometry.of(tensor), tensor.memory.layout
    dense = Geometry.dense(geometry.shape, geometry.order)
    return tensor.numel() == layout.count * layout.width and all(
        size == 1 or own == stride
        for size, own, stride in zip(*geometry[:2], dense[1], strict=True)
    )


@OPERATORS.of(torch.ops.aten.cat.default)
def _cat(operator: Any, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    form = infer(operator, (tensors, dim), {})
    parts = [tensor for tensor in tensors if tensor.numel()]  # a cache starts out empty
    mixed = [dim] if len(parts) > 1 else []
    if not isinstance(form, Form) or (grid := Grid.find(parts, form, mixed)) is None:
        return NotImplemented
    if any(part.device != grid.device for part in parts):
        return NotImplemented
    return _apply("cat", lambda *rows: operator(rows, dim).to(form.dtype), parts, form, grid)
