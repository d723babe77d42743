"""Operators that work along a dimension: norms, softmax, sums and the loss."""

import functools
from typing import Any

import torch
from torch import Tensor

from sooner._torch_private import is_in_backward_formula
from sooner.transforms.deferred.blocks import is_untouched, split, total
from sooner.transforms.deferred.elementwise import is_gradient
from sooner.transforms.deferred.layout import Dims, Form, Geometry
from sooner.transforms.deferred.rows import Rows
from sooner.transforms.deferred.rowwise import Grid
from sooner.transforms.deferred.shapes import infer
from sooner.transforms.deferred.tensor import OPERATORS, is_sparse, map_arguments, unpack

aten = torch.ops.aten
# Among the values of a loss's `reduction`.
_SUM = 2

# The place of each one's argument `dim`, and its default. None stands for all dimensions.
_ALONG = {
    **dict.fromkeys(
        (
            *(aten.sum.dim_IntList, aten.mean.dim, aten.var.correction, aten.std.correction),
            *(aten.amax.default, aten.amin.default, aten.max.dim, aten.min.dim),
            *(aten.argmax.default, aten.argmin.default, aten.logsumexp.default),
            *(aten._softmax.default, aten._log_softmax.default, aten.flip.default),
        ),
        (1, None),
    ),
    aten.linalg_vector_norm.default: (2, None),
    aten.topk.default: (2, -1),
}


def _dense_form(tensor: Tensor) -> Form:
    return Form(Geometry.dense(tensor.shape), tensor.dtype)


def _grid_across(tensors: Any, dims: Any) -> Grid | None:
    """For an operator that mixes the dimensions `dims` of the first tensor."""
    return Grid.find(tensors, _dense_form(tensors[0]), dims) if tensors[0].ndim else None


def _after(grid: Grid, reduced: Any, form: Form) -> Dims:
    """Where the row dimensions stand in the result."""
    if len(form.geometry.shape) == len(grid.shape):
        return grid.dims
    return tuple(dim - sum(r % len(grid.shape) < dim for r in reduced) for dim in grid.dims)


@OPERATORS.of(*_ALONG)
def _along(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    place, default = _ALONG[operator]
    dims, forms = args[place] if place < len(args) else default, infer(operator, args, kwargs)
    dims = [dims] if isinstance(dims, int) else dims
    if not dims or forms is None or (grid := _grid_across(args[:1], dims)) is None:
        return NotImplemented
    run = functools.partial(operator, **kwargs)
    each = [forms] if isinstance(forms, Form) else forms
    row_dims = _after(grid, dims, each[0])
    if not is_sparse(args[0]):
        results = grid.later(run, args, each, dims=row_dims)
        return results[0] if isinstance(forms, Form) else tuple(results)
    if operator is not aten.sum.dim_IntList:
        return NotImplemented
    rows = grid.support(args[0])
    return grid.sparse(grid.now(run, args, rows), rows, each[0], row_dims)


@OPERATORS.of(aten.sum.dim_IntList)
def _sum_of_rows(operator: Any, tensor: Tensor, dims: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As for the gradient of a bias."""
    if not (is_sparse(tensor) and dims and (grid := _grid_across([tensor], ()))):
        return NotImplemented
    if not set(grid.dims) <= {dim % tensor.ndim for dim in dims}:
        return NotImplemented
    blocks = grid.read_gradient([tensor], grid.support(tensor))
    return total(operator(packed, dims, *args, **kwargs) for (packed,) in blocks)


@OPERATORS.of(aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
def _softmax_gradient(operator: Any, /, *args: Any) -> Any:
    gradient, output, dim, dtype = args
    grid = _grid_across([gradient, output], [dim])
    if grid is None or not is_gradient(gradient, grid):
        return NotImplemented
    form = Form(_dense_form(output).geometry, dtype)
    return grid.gradient(operator, args, grid.support(gradient), form)


@OPERATORS.of(aten.native_layer_norm.default)
def _layer_norm(operator: Any, /, *args: Any) -> Any:
    forms, grid = infer(operator, args, {}), _grid_across(args[:1], range(-len(args[1]), 0))
    if not isinstance(forms, list) or grid is None or is_sparse(args[0]):
        return NotImplemented
    return tuple(grid.later(operator, args, forms))


@OPERATORS.of(aten.native_layer_norm_backward.default)
def _layer_norm_gradient(operator: Any, /, *args: Any) -> Any:
    gradient, tensor, shape = args[:3]
    grid = _grid_across([tensor, gradient], range(-len(shape), 0))
    if grid is None or not is_gradient(gradient, grid):
        return NotImplemented
    rows = grid.support(gradient)
    packed, *of_parameters = grid.now(operator, args, rows)
    of_input = None if packed is None else grid.sparse(packed, rows, _dense_form(tensor))
    return of_input, *of_parameters


def _labelled(scores: Tensor, target: Tensor, ignored: int) -> tuple[Grid, Tensor, int] | None:
    """The grid, the labels with a dimension for classes, and the rows that have a label."""
    grid = _grid_across([scores], [1]) if scores.ndim > 1 else None
    if grid is None or is_sparse(scores) or target.shape != scores.shape[:1] + scores.shape[2:]:
        return None
    labels = unpack(target).unsqueeze(1)
    return grid, labels, grid.support(labels != ignored)


def _is_wide(scores: Any, rows: Rows) -> bool:
    """Whether it takes several blocks. Their sums would lose too much in 16 bits."""
    if scores.ndim != 2 or scores.itemsize < 4 or scores.memory.real is not None:
        return False
    width = scores.shape[1]
    return is_untouched(scores.memory.node, width) and len(split(rows, width, scores.device)) > 1


@OPERATORS.of(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _loss(
    operator: Any, scores: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int
) -> Any:
    if (found := _labelled(scores, target, ignored)) is None:
        return NotImplemented
    (grid, labels, rows), weight = found, map_arguments(lambda w: unpack(w).clone(), weight)

    def run(scores: Tensor, labels: Tensor) -> Any:
        return operator(scores, labels.squeeze(1), weight, reduction, ignored)

    if reduction and _is_wide(scores, rows):
        blocks = grid.in_blocks((scores, labels), rows, scores.shape[1])
        sums = (operator(own, its.squeeze(1), weight, _SUM, ignored) for own, its in blocks)
        loss, count = torch.stack([torch.stack(pair) for pair in sums]).sum(0)
        return loss.clone() if reduction == _SUM else loss / count, count.clone()
    if reduction:
        return grid.now(run, (scores, labels), rows)
    form = Form(Geometry.dense(target.shape), scores.dtype)
    (losses,) = grid.later(
        lambda *packed: run(*packed)[0],
        (scores, labels),
        [form],
        dims=_after(grid, [1], form),
        matters={0: rows},
    )
    return losses, torch.zeros((), dtype=scores.dtype, device=grid.device)


@OPERATORS.of(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _loss_gradient(
    operator: Any, gradient: Tensor, scores: Tensor, target: Tensor, /, *rest: Any
) -> Any:
    _, reduction, ignored, _ = rest
    if not is_in_backward_formula() or (found := _labelled(scores, target, ignored)) is None:
        return NotImplemented
    (grid, labels, rows), gradient = found, unpack(gradient)
    rest = map_arguments(lambda tensor: unpack(tensor).clone(), rest)

    def run(gradient: Tensor, labels: Tensor) -> Any:
        # Only the shape of the scores is used.
        blank = gradient.new_empty(labels.shape[0], classes, *labels.shape[2:])
        return operator(gradient, blank, labels.squeeze(1), *rest)

    classes, form = scores.shape[1], _dense_form(scores)
    if reduction and _is_wide(scores, rows):
        (waiting,) = grid.later(run, (gradient, labels), [form])
        waiting.memory.node.support = rows
        return waiting
    if not reduction:
        rows = rows & grid.support(gradient.unsqueeze(1)) or 1
        gradient = grid.read([gradient.unsqueeze(1)], rows)[0].squeeze(1)
    return grid.sparse(run(gradient, *grid.read([labels], rows)), rows, form)
