"""Finds out whether a module computes a linear layer plus a scaled product of two thin ones."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sooner._torch_private import without_torch_function
from sooner.profile.operators import name_of
from sooner.profile.pytree import tensors_in
from sooner.transforms.module_state import State

# What a module may ask about a tensor. Its shape is not among them: that differs between calls.
_QUESTIONS = {"dtype", "device", "is_floating_point"}


class Formula(NamedTuple):
    """`linear(x, weight, bias) + scale * linear(linear(dropout(x), down), up)`."""

    weight: Tensor
    bias: Tensor | None
    dropout: nn.Module | None
    down: Tensor
    up: Tensor
    scale: float


class _Term(NamedTuple):
    scale: float
    # In order: dropout modules, and pairs of a weight and a bias.
    maps: tuple[Any, ...]


class _Other(Exception):
    """The module does something else."""


class _Algebra(TorchFunctionMode):
    """Writes each result as a sum of terms, and multiplies nothing."""

    def __init__(self, given: Tensor, weights: dict[Tensor, Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        self.terms, self._weights, self._dtype = {given: [_Term(1.0, ())]}, weights, dtype
        self._given, self._transposed = given, dict[Tensor, Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, terms = name_of(func).removesuffix("_"), kwargs or {}, self.terms
        if name in _QUESTIONS:
            return func(*args, **kwargs)
        first, *others = tensors_in((args, kwargs))
        if first in self._weights and name in ("T", "t", "transpose"):
            result = func(*args, **kwargs)
            if result.shape != first.shape:
                self._transposed[result] = self._weights[first]
            return result
        if first not in terms or (kwargs and name != "to"):
            raise _Other
        if name in ("linear", "matmul"):
            known = self._weights if name == "linear" else self._transposed
            if not known.keys() >= set(others):
                raise _Other
            weight, bias = known[others[0]], known[others[1]] if len(others) > 1 else None
            return self.mapped(
                first, (weight, bias), first.new_zeros(1, len(weight)).to(self._dtype)
            )
        result = func(*args, **kwargs)
        if name == "to" and not others and result.device == first.device:
            is_rounded = result.itemsize < min(first.itemsize, self._dtype.itemsize)
            found = None if is_rounded or not result.is_floating_point() else terms[first]
        elif name in ("mul", "rmul") and not others:
            found = [_Term(term.scale * args[1], term.maps) for term in terms[first]]
        else:
            is_sum = name in ("add", "iadd") and len(others) == 1 and others[0] in terms
            found = terms[first] + terms[others[0]] if is_sum else None
        if found is None or (result is self._given and name != "to"):
            raise _Other
        terms[result] = found
        return result

    def mapped(self, operand: Tensor, map: Any, result: Tensor) -> Tensor:
        (term,) = self.terms[operand]
        if term.scale != 1 and isinstance(map, tuple) and map[1] is not None:
            raise _Other
        self.terms[result] = [_Term(term.scale, (*term.maps, map))]
        return result


def formula_of(state: State, like: Tensor, dtype: torch.dtype) -> Formula | None:
    """For inputs of the width and type of `like`, where products give `dtype`."""
    weights: dict[Tensor, Tensor] = {}

    def blank(weight: Tensor) -> Tensor:
        twin = torch.zeros((), dtype=weight.dtype, device=weight.device).expand(weight.shape)
        weights[twin] = weight
        return twin

    module, given = state.private_copy(blank), like.new_zeros(1, like.shape[-1])
    algebra = _Algebra(given, weights, dtype)
    for name, part in module.named_modules():
        if type(part) is nn.Dropout and not part.inplace:
            dropping: Callable[..., Tensor] = functools.partial(_drop, algebra, state.modules[name])
            vars(part)["forward"] = dropping
    try:
        with torch.no_grad(), algebra:
            result = module.forward(given)
        base, added = sorted(algebra.terms[result], key=lambda term: len(term.maps))
        ((weight, bias),), (*dropout, (down, down_bias), (up, up_bias)) = base.maps, added.maps
    except Exception:  # one of the module's own comes again in the real call
        return None
    is_plain = all(type(part) is nn.Dropout for part in dropout) and len(dropout) < 2
    if not is_plain or base.scale != 1 or result.dtype != dtype:
        return None
    if down_bias is not None or up_bias is not None or weight.ndim != 2:
        return None
    return Formula(weight, bias, next(iter(dropout), None), down, up, added.scale)


def _drop(algebra: _Algebra, module: nn.Module, operand: Tensor) -> Tensor:
    with without_torch_function():
        return algebra.mapped(operand, module, operand.clone())
