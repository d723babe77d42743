"""Which elements of a function's result depend on rows that were left out.

Each rule takes `missing`, which gives a mask on the host for a stand-in and None for any other
value. It returns such a mask for each result, or None where the function has to see every row.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sooner.profile.pytree import map_tensors, tensors_in

Missing = Callable[[Any], Tensor | None]
Rule = Callable[["Call"], Sequence[Tensor] | None]

CASTS = {"to", "float", "double", "half", "bfloat16", "long", "int", "bool", "type", "type_as"}
_ELEMENTWISE = {"contiguous", "clone", "detach", "data", "dropout", "gelu", "silu", "softplus"}
_ELEMENTWISE |= {"radd", "rsub", "truediv", "rtruediv", "rdiv", "rpow", "or", "invert", "square"}
_ELEMENTWISE |= {"log_sigmoid", "leaky_relu", "elu", "mish", "clip", *CASTS}
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "view_as", "reshape_as"}
_MOVES = {"getitem", "transpose", "permute", "movedim", "swapaxes", "t", "T", "mT", "squeeze"}
_MOVES |= {"unsqueeze", "expand", "narrow", "select", "index_select", "masked_select", "gather"}
_MOVES |= {"take_along_dim", "split", "chunk", "unbind", "cat", "stack", "flip", "roll"}
# The place of the argument `dim`, and its default, where None means all.
_ALONG: dict[str, tuple[int, int | None]] = {
    "norm": (2, None),
    "normalize": (2, 1),
    "topk": (2, -1),
}
_ALONG |= dict.fromkeys(("sum", "mean", "amax", "amin", "max", "min", "var", "std"), (1, None))
_ALONG |= dict.fromkeys(("argmax", "argmin", "logsumexp", "softmax", "log_softmax"), (1, None))


class Call:
    def __init__(self, func: Any, arguments: Any, result: Any, missing: Missing) -> None:
        self.func, (self.args, self.kwargs), self.missing = func, arguments, missing
        self.results = tensors_in(result)

    def argument(self, place: int, name: str, default: Any = None) -> Any:
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)

    def first_only(self) -> Tensor | None:
        """The mask of the first argument, if no other has one."""
        others = tensors_in((self.args[1:], self.kwargs))
        is_alone = self.args and all(self.missing(other) is None for other in others)
        return self.missing(self.args[0]) if is_alone else None


@functools.cache
def rule_for(name: str) -> Rule | None:
    for names, rule in (
        (("mul", "rmul", "and", "rand", "logical_and"), _product),
        (("masked_fill",), _masked_fill),
        (("where",), _where),
        (("cross_entropy", "nll_loss"), _labelled),
        (("linear", "layer_norm", "rms_norm", "matmul"), _on_features),
        (_RESHAPES, _reshape),
        (_MOVES, _move),
        (_ALONG, functools.partial(_along, *_ALONG.get(name, (0, None)))),
        (_ELEMENTWISE, _elementwise),
    ):
        if name in names:
            return rule
    operator = (
        None if name.endswith("_") or name == "equal" else getattr(torch.ops.aten, name, None)
    )
    overloads = [getattr(operator, own) for own in getattr(operator, "overloads", list)()]
    return _elementwise if any(torch.Tag.pointwise in own.tags for own in overloads) else None


def _padded(mask: Tensor, ndim: int) -> Tensor:
    return mask.reshape((1,) * (ndim - mask.ndim) + mask.shape)


def _union(masks: Sequence[Tensor | None], like: Tensor) -> list[Tensor]:
    return [
        _padded(functools.reduce(Tensor.logical_or, (m for m in masks if m is not None)), like.ndim)
    ]


def _elementwise(call: Call) -> list[Tensor] | None:
    if len(call.results) != 1:
        return None
    return _union(list(map(call.missing, tensors_in((call.args, call.kwargs)))), call.results[0])


def _only_where(mask: Tensor | None, condition: Tensor) -> Tensor | None:
    if mask is None:
        return None
    ndim = max(mask.ndim, condition.ndim)
    mask, condition = _padded(mask, ndim), _padded(condition, ndim)
    dims = [dim for dim in range(ndim) if mask.shape[dim] == 1 < condition.shape[dim]]
    return mask & (condition.any(dims, True) if dims else condition).cpu()


def _product(call: Call) -> list[Tensor] | None:
    for first, other in (call.args, call.args[::-1]) if len(call.args) == 2 else ():
        if isinstance(other, Tensor) and call.missing(other) is None and not other.requires_grad:
            return _union([_only_where(call.missing(first), other != 0)], call.results[0])
    return _elementwise(call)


def _masked_fill(call: Call) -> list[Tensor] | None:
    if (mask := call.first_only()) is None:
        return _elementwise(call)
    return _union([_only_where(mask, ~call.argument(1, "mask"))], call.results[0])


def _where(call: Call) -> list[Tensor] | None:
    if len(call.args) != 3:
        return None
    condition, chosen, other = call.args
    if call.func is Tensor.where:
        condition, chosen = chosen, condition
    if call.missing(condition) is not None:
        return _elementwise(call)
    sides = ((chosen, condition), (other, ~condition))
    return _union([_only_where(call.missing(side), own) for side, own in sides], call.results[0])


def _labelled(call: Call) -> list[Tensor] | None:
    mask, labels = call.first_only(), call.argument(1, "target")
    if mask is None or mask.ndim < 2 or labels.is_floating_point():
        return None
    mask = _only_where(mask.any(1), labels != call.kwargs.get("ignore_index", -100))
    assert mask is not None
    return [mask if call.results[0].ndim else mask.any()]


def _on_features(call: Call) -> list[Tensor] | None:
    mask, second = call.first_only(), call.argument(1, "normalized_shape")
    if mask is None or mask.ndim != call.results[0].ndim:
        return None
    count = len(second) if isinstance(second, tuple | list) else 1
    return [mask.any(tuple(range(-count, 0)), True)]


def _along(place: int, default: int | None, call: Call) -> list[Tensor] | None:
    mask, dims = call.first_only(), call.argument(place, "dim", default)
    if mask is None or not (type(dims) is int or (isinstance(dims, tuple | list) and dims)):
        return None
    return [mask.any(dims, result.ndim == mask.ndim) for result in call.results]


def _reshape(call: Call) -> list[Tensor] | None:
    mask, source, result = call.missing(call.args[0]), call.args[0], call.results[0]
    if mask is None or result.dtype != source.dtype:
        return None
    if mask.shape[-1:] == (1,) and source.shape[-1:] == result.shape[-1:]:
        return [mask.expand(*source.shape[:-1], 1).reshape(*result.shape[:-1], 1)]
    return [mask.expand(source.shape).reshape(result.shape)]


def _move(call: Call) -> list[Tensor] | None:
    """The function itself is applied to the mask."""
    rest = (call.args[1:], call.kwargs)
    if not call.args or any(call.missing(index) is not None for index in tensors_in(rest)):
        return None

    def spread(tensor: Tensor) -> Tensor:
        mask = call.missing(tensor)
        return (torch.tensor(False, device="cpu") if mask is None else mask).expand(tensor.shape)

    args, kwargs = map_tensors(Tensor.cpu, rest)
    moved = tensors_in(call.func(map_tensors(spread, call.args[0]), *args, **kwargs))
    return [mask[tuple(slice(None if step else 1) for step in mask.stride())] for mask in moved]
