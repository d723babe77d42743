"""Operators in which a query's row reads rows of keys, with their gradients.

Their tensors have the dimensions batch, head, position and feature. Packed, they have row, head
and feature.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from sooner._torch_private import without_torch_function
from sooner.transforms.deferred.boundary import unpacked
from sooner.transforms.deferred.layout import Form, Geometry, Layout
from sooner.transforms.deferred.record import Node, Recipe
from sooner.transforms.deferred.rows import Rows, as_index, every, members
from sooner.transforms.deferred.rowwise import Grid
from sooner.transforms.deferred.tensor import Deferred

_ROW_DIMS, _ROWS_FIRST = (0, 2), (0, 2, 1, 3)


class Kernel(Protocol):
    def keys(self, queries: Rows) -> Rows: ...

    def __call__(self, queries: Rows, bias: Tensor | None, *packed: Tensor) -> Tensor:
        """`bias` is given where its gradient is wanted. The first tensor has the queries' rows."""


def _reads(kernel: Kernel, count: int, queries: Rows) -> list[Rows]:
    return [queries] + [kernel.keys(queries)] * (count - 1)


def pad(packed: Tensor, rows: Rows, batch: int, length: int) -> Tensor:
    whole = packed.new_zeros(batch * length, *packed.shape[1:])
    whole = whole.index_copy(0, as_index(members(rows), packed.device), packed)
    return torch.unflatten(whole, 0, (batch, length)).transpose(1, 2)


def pack(padded: Tensor, rows: Rows) -> Tensor:
    index = as_index(members(rows), padded.device)
    return padded.transpose(1, 2).flatten(0, 1).index_select(0, index)


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, form: Form, bias: Tensor | None, *tensors: Tensor) -> Any:
        ctx.kernel, count, device_type = kernel, len(tensors), tensors[0].device.type
        ctx.save_for_backward(bias, *tensors)
        like = next(tensor for tensor in tensors if isinstance(tensor, Deferred))
        grids = [Grid(tensor.shape, _ROW_DIMS, like) for tensor in tensors]
        layout = Layout(form.geometry, _ROW_DIMS)

        def run(queries: Rows, *packed: Tensor) -> list[Tensor]:
            with torch.autocast(device_type, enabled=False):
                mixed = kernel(queries, None, *(tensor.squeeze(2) for tensor in packed))
            return [layout.to_matrix(mixed.unsqueeze(2))]

        operands = [grid.operand(tensor) for grid, tensor in zip(grids, tensors, strict=True)]
        recipe = Recipe(operands, run, lambda queries: _reads(kernel, count, queries))
        return grids[0].tensor(Node(grids[0].count, recipe), 0, layout, form.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        """It runs the kernel again, on the queries that have a gradient."""
        bias, *tensors = ctx.saved_tensors
        like = next((tensor for tensor in tensors if isinstance(tensor, Deferred)), None)
        with without_torch_function(), torch.autocast(gradient.device.type, enabled=False):
            if torch.is_grad_enabled() or like is None:
                return None, None, *_dense_gradients(ctx, gradient, bias, tensors)
            grids = [Grid(tensor.shape, _ROW_DIMS, like) for tensor in tensors]
            queries = grids[0].support(gradient)
            reads = _reads(ctx.kernel, len(tensors), queries)
            packed = [g.read([t], r)[0] for g, t, r in zip(grids, tensors, reads, strict=True)]
            inputs = [None if bias is None else bias.detach(), *(t.squeeze(2) for t in packed)]
            of_output = grids[0].read([gradient], queries)[0].squeeze(2)
            of_bias, *others = _differentiate(ctx, queries, inputs, of_output)
            results = [of_bias]
            for grid, tensor, rows, own in zip(grids, tensors, reads, others, strict=True):
                if own is not None:
                    form = Form(Geometry.dense(tensor.shape, _ROWS_FIRST), tensor.dtype)
                    own = grid.sparse(own.unsqueeze(2), rows, form)
                    own = own if isinstance(tensor, Deferred) else unpacked(own)
                results.append(own)
            return None, None, *results


def _differentiate(ctx: Any, queries: Rows, inputs: Sequence[Any], gradient: Tensor) -> list[Any]:
    needed = ctx.needs_input_grad[2:]
    leaves = [t.detach().requires_grad_() if n else t for t, n in zip(inputs, needed, strict=True)]
    with torch.enable_grad():
        output = ctx.kernel(queries, *leaves)
    return _gradients(output, leaves, needed, gradient)


def _dense_gradients(ctx: Any, gradient: Tensor, bias: Any, tensors: Sequence[Tensor]) -> list[Any]:
    """These have a history of their own, if the backward pass is to be differentiated."""
    needed, queries = ctx.needs_input_grad[2:], every(gradient.shape[0] * gradient.shape[2])
    with torch.enable_grad():
        inputs: list[Any] = [
            t if t is None else unpacked(t).view(t.shape) for t in (bias, *tensors)
        ]
        reads = _reads(ctx.kernel, len(tensors), queries)
        output = ctx.kernel(queries, inputs[0], *map(pack, inputs[1:], reads))
    return _gradients(output, inputs, needed, pack(unpacked(gradient), queries))


def _gradients(output: Tensor, inputs: Any, needed: Sequence[bool], gradient: Tensor) -> list[Any]:
    wanted = [tensor for tensor, is_needed in zip(inputs, needed, strict=True) if is_needed]
    found = iter(
        torch.autograd.grad(output, wanted, gradient, create_graph=torch.is_grad_enabled())
    )
    return [next(found) if is_needed else None for is_needed in needed]


def mix(
    kernel: Kernel, form: Form, tensors: Sequence[Tensor], bias: Tensor | None = None
) -> Tensor:
    cast = (tensor.to(form.dtype) for tensor in tensors)
    mixed: Tensor = _Mix.apply(kernel, form, bias, *cast)  # type: ignore[no-untyped-call]
    return mixed
