"""What a deferred tensor does above autograd: dropout, and leaving torch."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sooner._torch_private import without_subclass_torch_function, without_torch_function
from sooner._versions import open_multi_head_attention
from sooner.functional.dropout import draw_seed, keep_mask, keep_rows
from sooner.transforms.deferred.boundary import plain_copy, unpacked
from sooner.transforms.deferred.layout import Form, Geometry, Layout
from sooner.transforms.deferred.record import Node, Recipe
from sooner.transforms.deferred.rows import RowMap, Rows, every, members, take
from sooner.transforms.deferred.rowwise import Grid
from sooner.transforms.deferred.tensor import (
    FUNCTIONS,
    Deferred,
    Memory,
    made_real,
    map_arguments,
)

# These sum over rows for their plain operands, or take them by identity.
_UNGUARDED = {F.linear, F.layer_norm, torch.addmm, Tensor.backward, torch.autograd.grad}


def _with_plain_gradient(tensor: Tensor) -> Tensor:
    """Or a parameter that is added to deferred rows could get a subclass as its `.grad`."""
    if isinstance(tensor, Deferred) or not (tensor.requires_grad and tensor.ndim):
        return tensor
    if tensor.layout != torch.strided or tensor.is_nested:
        return tensor
    alias = tensor.view_as(tensor)
    alias.register_hook(unpacked)
    return alias


def as_usual(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with without_subclass_torch_function():
        if function in _UNGUARDED or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        out = {"out": kwargs.pop("out")} if "out" in kwargs else {}
        guarded, kwargs = map_arguments(_with_plain_gradient, (args, kwargs))
        result = function(*guarded, **kwargs, **out)
        return args[0] if args and result is guarded[0] else result


FUNCTIONS.otherwise = as_usual


@FUNCTIONS.of(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(function: Any, tensor: Tensor, data: Any) -> Any:
    if not isinstance(tensor, Deferred) or not isinstance(data, Tensor):
        return NotImplemented
    with without_torch_function():
        if not isinstance(data, Deferred):
            flat = data.detach().as_strided(
                [data.untyped_storage().nbytes() // data.itemsize], [1], 0
            )
            memory = Memory(Node(1, None), 0, Layout(Geometry.of(flat), ()), tensor.memory.ledger)
            memory.real = flat
            data = Deferred(memory, Geometry.of(data), data.dtype, data.device)
        function(tensor, data)
        tensor.memory, tensor.form = data.memory, data.form
        return None


@FUNCTIONS.of(torch.autograd.backward)
@FUNCTIONS.where(lambda function: getattr(function, "__name__", "") in ("__get__", "__set__"))
def _untouched(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with without_subclass_torch_function():
        return function(*args, **kwargs)


@FUNCTIONS.of(F.multi_head_attention_forward)
def _multi_head_attention(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return open_multi_head_attention(*args, **kwargs)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not (training and isinstance(p, float) and 0 < p < 1):
        return NotImplemented
    with without_torch_function():
        if not input.is_floating_point():
            return NotImplemented
        keep = _deferred_mask(input, p)
        kept = input.mul_(keep) if inplace else input * keep
        return kept if keep.is_floating_point() else kept.mul_(1 / (1 - p))


def _deferred_mask(tensor: Tensor, p: float) -> Tensor:
    """It follows from a seed, so a row gets the same mask whenever it is computed.

    As in torch, it holds the scaled floats on a CPU, and bytes on a GPU.
    """
    assert isinstance(tensor, Deferred)
    shape, seed, device, dtype = tuple(tensor.shape), draw_seed(), tensor.device, tensor.dtype
    geometry = Geometry.dense(shape)
    grid = Grid.find([tensor], Form(geometry, torch.uint8))
    if grid is None:
        return keep_mask(shape, p, seed, device)
    layout, count = Layout(geometry, grid.dims), grid.count

    def draw(rows: Rows) -> list[Tensor]:
        if device.type == "cpu":
            return [keep_rows(members(rows), layout.width, p, seed).to(dtype).div_(1 - p)]
        whole = keep_mask((count, layout.width), p, seed, device)
        return [take(whole, every(count), RowMap.identity(count), rows)]

    kind = dtype if device.type == "cpu" else torch.uint8
    return grid.tensor(Node(count, Recipe((), draw)), 0, layout, kind)


@FUNCTIONS.of(Tensor.tolist, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__deepcopy__)
@FUNCTIONS.of(Tensor.__repr__, Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__)
def _as_plain(function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Printed, copied and pickled, it is a plain tensor."""
    with without_torch_function():
        if function is Tensor.__deepcopy__ and not tensor.is_leaf:
            return Tensor.__deepcopy__(tensor, *args)  # which raises
        plain = plain_copy(tensor).requires_grad_(tensor.requires_grad)
        if function is Tensor.__deepcopy__:
            plain.grad = copy.deepcopy(tensor.grad, *args)
            return plain
        if function is Tensor.__repr__ and tensor.grad_fn is not None:
            return f"{repr(plain.detach())[:-1]}, grad_fn=<{type(tensor.grad_fn).__name__}>)"
        return function(plain, *args, **kwargs)


@FUNCTIONS.of(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr)
@FUNCTIONS.of(Tensor.untyped_storage, Tensor.storage, Tensor.apply_, Tensor.is_shared)
@FUNCTIONS.of(Tensor.share_memory_)
def _needs_memory(function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    with without_torch_function(), torch.autocast(tensor.device.type, enabled=False):
        alias = made_real(tensor).detach().requires_grad_(tensor.requires_grad)
        result = function(alias, *args, **kwargs)
    return tensor if result is alias else result
