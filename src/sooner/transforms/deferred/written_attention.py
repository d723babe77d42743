"""Attention that a model spells out: a product, masks, a softmax and another product.

A query's scores read every key. So at the softmax, where the masks are known, the scores are
built again from a product that leaves out the keys whose weights will be zero.
"""

import weakref
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sooner._torch_private import version_of, without_torch_function
from sooner.transforms.deferred.boundary import unpacked
from sooner.transforms.deferred.functions import as_usual, dropout
from sooner.transforms.deferred.layout import Form, Geometry
from sooner.transforms.deferred.mixing import mix, pack, pad
from sooner.transforms.deferred.rows import Rows
from sooner.transforms.deferred.rowwise import is_ordinary
from sooner.transforms.deferred.tensor import (
    FUNCTIONS,
    Deferred,
    map_arguments,
    placement_of,
)
from sooner.transforms.deferred.visibility import Visibility, is_visible


@dataclass(frozen=True)
class _Product:
    """Of queries with transposed keys, or of weights with values. Hidden rows count as zeros."""

    visibility: Visibility
    is_transposed: bool

    def keys(self, queries: Rows) -> Rows:
        return self.visibility.keys(queries)

    def __call__(self, queries: Rows, bias: Tensor | None, *packed: Tensor) -> Tensor:
        batch, length, key_length = self.visibility.sizes
        right = pad(packed[1], self.keys(queries), batch, key_length)
        left = pad(packed[0], queries, batch, length)
        return pack(left @ (right.mT if self.is_transposed else right), queries)

    def of(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        shape = (*left.shape[:3], right.shape[2 if self.is_transposed else 3])
        return mix(self, Form(Geometry.dense(shape), dtype), (left, right))


@dataclass(frozen=True)
class _Scores:
    query: Tensor
    key: Tensor
    dtype: torch.dtype
    # Each is a function, its arguments with None for the scores, and its keyword arguments.
    steps: tuple[Any, ...]
    # Of every tensor above, as they were when used.
    versions: tuple[tuple[Tensor, int], ...]

    def then(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        versions = tuple((arg, version_of(arg)) for arg in args if isinstance(arg, Tensor))
        steps = (*self.steps, (function, args, kwargs))
        return replace(self, steps=steps, versions=self.versions + versions)

    def replay(self, scores: Tensor) -> Tensor:
        for function, args, kwargs in self.steps:
            scores = as_usual(function, *(scores if a is None else a for a in args), **kwargs)
        return scores


def _note(tensor: Any, meaning: _Scores | Visibility) -> Any:
    """`Visibility` marks the weights that come out of the softmax."""
    if isinstance(tensor, Deferred):
        vars(tensor)["attention"] = (weakref.ref(tensor.memory.values), meaning)
    return tensor


def _meaning(tensor: Any) -> _Scores | Visibility | None:
    """None after a change in place that was not noted."""
    if not isinstance(tensor, Deferred) or "attention" not in vars(tensor):
        return None
    values, meaning = vars(tensor)["attention"]
    return meaning if values() is tensor.memory.values else None


def _has_rows(tensor: Any, dim: int) -> bool:
    placement = placement_of(tensor)
    return placement is not None and dim in placement.row_dims and tensor.ndim in (3, 4)


@FUNCTIONS.of(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm)
def _product(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 2 or kwargs or not all(isinstance(arg, Tensor) for arg in args):
        return NotImplemented
    (left, right), meaning = args, _meaning(args[0])
    with without_torch_function():
        if not (_has_rows(left, left.ndim - 2) and is_ordinary(right) and right.numel()):
            return NotImplemented
        if (*left.shape[:-2], left.shape[-1]) != right.shape[:-1]:
            return NotImplemented
        if not isinstance(meaning, Visibility) and not _has_rows(right, right.ndim - 1):
            return NotImplemented
        with torch.no_grad():
            dtype = function(*(t.new_zeros((1,) * t.ndim) for t in args)).dtype
        first, second = (t.unsqueeze(1) if t.ndim == 3 else t for t in args)
        if isinstance(meaning, Visibility):
            return _like(left, _Product(meaning, False).of(first, second, dtype))
        sizes = (first.shape[0], first.shape[2], second.shape[3])
        everything = Visibility.of(None, False, sizes, left, left.memory.ledger)
        scores = _like(left, _Product(everything, True).of(first, second.mT, dtype))
        versions = tuple((tensor, version_of(tensor)) for tensor in args)
        return _note(scores, _Scores(first, second.mT, dtype, (), versions))


def _like(tensor: Tensor, with_heads: Tensor) -> Tensor:
    return with_heads.squeeze(1) if tensor.ndim == 3 else with_heads


_CASTS = {Tensor.to, Tensor.float, Tensor.type, Tensor.type_as, Tensor.contiguous}
_SUMS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__}
_FILLS = {torch.masked_fill, Tensor.masked_fill, Tensor.masked_fill_, torch.where}
_SCALINGS = {torch.mul, Tensor.mul, Tensor.mul_, Tensor.__mul__, Tensor.__rmul__, Tensor.__imul__}
_SCALINGS |= {torch.div, Tensor.div, Tensor.div_, Tensor.__truediv__, Tensor.__itruediv__}
_CAPS = {torch.tanh, Tensor.tanh}
_EITHER_WAY = {torch.add, Tensor.add, Tensor.__add__, torch.where}


@FUNCTIONS.of(*_CASTS)
def _cast(function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if (meaning := _meaning(tensor)) is None:
        return NotImplemented
    result = as_usual(function, tensor, *args, **kwargs)
    if not isinstance(result, Deferred) or not result.is_floating_point():
        return result
    if isinstance(meaning, _Scores):
        meaning = meaning.then(Tensor.to, (None, result.dtype), {})
    return _note(result, meaning)


@FUNCTIONS.of(*_SUMS, *_FILLS, *_SCALINGS, *_CAPS)
def _step(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Follows the scores through steps that scale or cap them all alike, or mask them."""
    tensor = next((arg for arg in args if isinstance(_meaning(arg), _Scores)), None)
    scores = _meaning(tensor)
    if (
        tensor is None
        or not isinstance(scores, _Scores)
        or any(map(torch.is_tensor, kwargs.values()))
    ):
        return NotImplemented
    if tensor is not args[0] and function not in _EITHER_WAY:
        return NotImplemented
    others = [arg for arg in args if isinstance(arg, Tensor) and arg is not tensor and arg.ndim]
    if function not in _SUMS and any(other.dtype != torch.bool for other in others):
        return NotImplemented
    rest = tuple(None if arg is tensor else map_arguments(unpacked, arg) for arg in args)
    result = as_usual(function, *(tensor if arg is None else arg for arg in rest), **kwargs)
    if result.shape != tensor.shape:
        return result
    return _note(result, scores.then(function, rest, kwargs))


@FUNCTIONS.of(F.softmax, torch.softmax, Tensor.softmax)
def _softmax(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    tensor, dim = args[0] if args else None, args[1] if len(args) > 1 else kwargs.get("dim")
    scores = _meaning(tensor)
    if not isinstance(scores, _Scores) or not isinstance(tensor, Deferred):
        return NotImplemented
    if dim not in (-1, tensor.ndim - 1) or any(version_of(t) != v for t, v in scores.versions):
        return NotImplemented
    with without_torch_function():
        with torch.no_grad():
            zeros = torch.zeros(tensor.shape, dtype=scores.dtype, device=tensor.device)
            bias = unpacked(scores.replay(zeros))
            is_finite = bool(bias.amax(-1).isfinite().all())
        if not is_finite:  # a query that sees no key gives NaN, which must spread as it would
            return function(unpacked(tensor), *args[1:], **kwargs)
        bias = bias.unsqueeze(1) if bias.ndim == 3 else bias
        sizes = (bias.shape[0], *bias.shape[2:])
        visibility = Visibility.of(
            is_visible(bias).any(1, True), False, sizes, bias, tensor.memory.ledger
        )
        product = _like(
            tensor, _Product(visibility, True).of(scores.query, scores.key, scores.dtype)
        )
        return _note(function(scores.replay(product.clone()), *args[1:], **kwargs), visibility)


@FUNCTIONS.of(F.dropout)
def _dropout(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    meaning = _meaning(args[0])
    result = dropout(*args, **kwargs)
    if result is NotImplemented:
        result = as_usual(function, *args, **kwargs)
    return _note(result, meaning) if isinstance(meaning, Visibility) else result
