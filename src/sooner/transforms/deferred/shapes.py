"""The shapes, strides and types of an operator's results, found without running it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sooner.transforms.deferred.layout import Form
from sooner.transforms.deferred.tensor import Deferred


class _Number(NamedTuple):
    """As keys, 1, 1.0 and True are equal, but they promote differently."""

    kind: type
    value: Any


def _key(value: Any) -> Any:
    if (kind := type(value)) is Deferred:
        return value.form
    if kind is int:
        return value
    if isinstance(value, Tensor):
        return Form.of(value)
    if isinstance(value, tuple | list):
        return tuple(map(_key, value))
    return _Number(kind, value) if isinstance(value, bool | float | complex) else value


def _on_meta(key: Any) -> Any:
    if isinstance(key, Form):
        return torch.empty(1 << 48, dtype=key.dtype, device="meta").as_strided(*key.geometry)
    if isinstance(key, _Number):
        return key.value
    if isinstance(key, tuple):
        return list(map(_on_meta, key))
    return torch.device("meta") if isinstance(key, torch.device) else key


@lru_cache(maxsize=16384)
def _infer(operator: Any, args: Any, kwargs: Any) -> Form | list[Form] | None:
    try:
        result = operator(*_on_meta(args), **dict(_on_meta(kwargs)))
    except Exception:  # the real operator then runs, and raises the error that the user knows
        return None
    form: Form | list[Form] = _key(result) if isinstance(result, Tensor) else list(_key(result))
    return form


def infer(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Form | list[Form] | None:
    """None if the operator fails, or needs values."""
    return _infer(operator, _key(args), _key(tuple(kwargs.items())) if kwargs else ())
