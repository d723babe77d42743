"""One call of a block, and its repetition on all rows."""

import weakref
from typing import Any

from torch import Tensor

from sooner.transforms.folding import cache as caches
from sooner.transforms.folding.outline import flatten, unflatten
from sooner.transforms.folding.partial import computed_values
from sooner.transforms.module_state import State


class Call:
    """Its tensors and its outline, which has None in place of a cache of keys and values."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        self.cache: Any = None
        self.cache_place: int | str = ""
        for place, value in (*enumerate(args), *kwargs.items()):
            if value is not None and not isinstance(value, Tensor) and caches.is_cache(value):
                self.cache, self.cache_place = value, place
                args, kwargs = _replaced(args, kwargs, place, None)
                break
        self.given: list[Tensor] = []
        self.outline = flatten((tuple(args), kwargs), self.given)
        self.tensors = list(map(computed_values, self.given))


def _replaced(args: Any, kwargs: Any, place: int | str, value: Any) -> tuple[Any, Any]:
    if isinstance(place, str):
        return args, kwargs | {place: value}
    return (*args[:place], value, *args[place + 1 :]), kwargs


class Repeat:
    """The plain call, with the block and its weights as they were."""

    def __init__(self, state: State, call: Call) -> None:
        self._state, self._outline, self._count = state, call.outline, len(call.given)
        self._cache = None if call.cache is None else weakref.ref(call.cache)
        self._cache_place = call.cache_place

    def __call__(self, operands: list[Tensor]) -> list[Tensor]:
        weights = dict(zip(map(id, self._state.weights), operands[self._count :], strict=True))
        args, kwargs = unflatten(self._outline, operands)
        cache, self._cache = self._cache and self._cache(), None
        if cache is not None:
            caches.release(cache)
            args, kwargs = _replaced(args, kwargs, self._cache_place, cache)
        outputs: list[Tensor] = []
        block = self._state.private_copy(lambda weight: weights[id(weight)])
        flatten(block.forward(*args, **kwargs), outputs, takes_any=True)
        return outputs
