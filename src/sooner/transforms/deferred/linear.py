"""`F.linear` as one step of autograd. Its views and products, taken singly, cost far more time."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sooner._torch_private import without_autocast, without_torch_function
from sooner.transforms.deferred.blocks import accumulated
from sooner.transforms.deferred.layout import Form, Geometry
from sooner.transforms.deferred.rowwise import Grid, is_ordinary
from sooner.transforms.deferred.tensor import FUNCTIONS, Deferred, is_sparse


def _flat(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _on_packed(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(_flat(rows), weight, bias).view(*rows.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grid: Grid, form: Form, input: Tensor, weight: Tensor, bias: Any) -> Any:
        of_input, of_weight = ctx.needs_input_grad[2:4]
        ctx.save_for_backward(input if of_weight else None, weight if of_input else None)
        ctx.dims, ctx.shape = grid.dims, input.shape
        work = weight.numel() * math.prod(input.shape[:-1]) // grid.count
        args = (input, weight, None if bias is None else bias.detach())
        with torch.enable_grad():  # as in the caller, which tells the ledger that weights stay
            return grid.later(_on_packed, args, [form], fixed=[1], work=work)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        input, weight = ctx.saved_tensors
        with without_torch_function(), without_autocast():
            if is_sparse(gradient) and not torch.is_grad_enabled():
                return None, None, *_on_support(ctx, gradient, input, weight)
            flat = _flat(gradient)
            return (
                *(None, None),
                None if weight is None else flat.mm(weight).view(ctx.shape),
                None if input is None else flat.t().mm(_flat(input)),
                flat.sum(0) if ctx.needs_input_grad[4] else None,
            )


def _on_support(ctx: Any, gradient: Any, input: Any, weight: Any) -> tuple[Any, Any, Any]:
    grid = Grid(gradient.shape, ctx.dims, gradient)
    rows, parts, dtype = grid.support(gradient), [], gradient.dtype
    of_weight = of_bias = None
    for packed, *inputs in grid.read_gradient([gradient, input][: 1 + (input is not None)], rows):
        flat = _flat(packed)
        if weight is not None:
            parts.append(flat.mm(weight).view(*packed.shape[:-1], -1))
        if inputs:
            of_weight = accumulated(of_weight, flat.t().mm(_flat(inputs[0])))
        if ctx.needs_input_grad[4]:
            of_bias = accumulated(of_bias, flat.sum(0))
    of_input = None
    if parts:
        joined = torch.cat(parts, ctx.dims[0]) if parts[1:] else parts[0]
        of_input = grid.sparse(joined, rows, Form(Geometry.dense(ctx.shape), dtype))
    return of_input, of_weight, of_bias  # autograd casts the sums back


@FUNCTIONS.of(F.linear)
def _linear(function: Any, input: Any, weight: Any, bias: Any = None, **options: Any) -> Any:
    if options or type(input) is not Deferred or is_sparse(input) or not torch.is_grad_enabled():
        return NotImplemented
    with without_torch_function():
        tensors, device = [input, weight, bias][: 2 + (bias is not None)], input.device
        if any(
            type(t) is Deferred or not is_ordinary(t) or t.device != device for t in tensors[1:]
        ):
            return NotImplemented
        fits = input.ndim > 1 and weight.ndim == 2 and weight.shape[1] == input.shape[-1]
        if not (fits and weight.numel() and (bias is None or bias.shape == weight.shape[:1])):
            return NotImplemented
        if not all(t.is_floating_point() for t in tensors):
            return NotImplemented
        if torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
            tensors = [t if t.dtype == torch.float64 else t.to(dtype) for t in tensors]
        form = Form(Geometry.dense((*input.shape[:-1], weight.shape[0])), tensors[0].dtype)
        grid = Grid.find(tensors[:1], form, [-1])
        if grid is None or any(t.dtype != form.dtype for t in tensors):
            return NotImplemented
        return _Linear.apply(grid, form, *[*tensors, None][:3])  # type: ignore[no-untyped-call]
