"""Views, writes, and what happens to an operator that has no rule."""

from typing import Any

import torch
from torch import Tensor

from sooner._torch_private import without_torch_dispatch, written_arguments
from sooner.transforms.deferred.layout import Form
from sooner.transforms.deferred.shapes import infer
from sooner.transforms.deferred.tensor import (
    OPERATORS,
    Deferred,
    made_real,
    map_arguments,
    unpack,
)

aten = torch.ops.aten


def _unpacked(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    written = [args[i] if i < len(args) else kwargs.get(n) for i, n in written_arguments(operator)]
    # Collectives and custom operators do not always declare what they change.
    is_trusted = operator.namespace == "aten" and not operator.is_view
    map_arguments(made_real, written if is_trusted else (args, kwargs))
    return operator(*map_arguments(unpack, args), **map_arguments(unpack, kwargs))


OPERATORS.otherwise = _unpacked


@OPERATORS.of("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
@OPERATORS.where(lambda operator: operator.is_view and operator.namespace == "aten")
def _view(operator: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if operator is aten.detach.default and type(tensor) is Deferred:  # autograd's commonest
        return Deferred(tensor.memory, *tensor.form, tensor.device)
    forms = infer(operator, (tensor, *args), kwargs)
    if forms is None or not isinstance(tensor, Deferred):
        return NotImplemented
    each = [forms] if isinstance(forms, Form) else forms
    if tensor.is_complex() or operator is aten._neg_view.default:
        return NotImplemented
    if any(form.dtype != tensor.dtype for form in each):
        return NotImplemented
    views = [Deferred(tensor.memory, *form, tensor.device) for form in each]
    return views[0] if isinstance(forms, Form) else views


@OPERATORS.where(lambda operator: torch.Tag.inplace_view in operator.tags)
def _reshape_in_place(operator: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(tensor, Deferred):
        return operator(tensor, *map_arguments(made_real, args), **kwargs)
    if operator.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_):
        raise RuntimeError(
            f"{operator} needs a tensor with memory of its own, and sooner's method dead_rows "
            'has left this one without. Pass config={"dead_rows": {"use": False}} to sooner.boost.'
        )
    with without_torch_dispatch():
        operator(tensor, *args, **kwargs)
    tensor.form = Form.of(tensor)
    return tensor


@OPERATORS.of(
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "is_same_size"),
)
def _needs_no_values(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    def blank(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Deferred):
            return tensor
        shape, strides = tensor.shape, tensor.stride()
        return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)

    return operator(*map_arguments(blank, args), **kwargs)
