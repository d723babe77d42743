"""Records what a forward pass can change besides weights, so that the pass can be taken back."""

import functools
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sooner.profile.randomness import Generators

_CONTAINERS = (list, dict, set, deque)
_PLAIN_CONTAINERS = {*_CONTAINERS, OrderedDict}
_ATOMS = (Tensor, str, int, float, type(None))
# A model that holds its whole data set in a list must not make each snapshot walk through it.
_DEEPEST, _LONGEST_SEARCHED = 6, 256
_LIBRARIES = {"torch", "sooner", "logging", "threading", "multiprocessing", "concurrent", "queue"}
_LIBRARIES |= {"lightning", "pytorch_lightning", "accelerate", "builtins"}


class Attributes:
    """The attributes of a model's modules, and the containers and objects that they lead to.

    Forward hooks lead on to the lists that they fill, whether in a closure or a global.
    """

    def __init__(self, model: nn.Module) -> None:
        self._saved: list[tuple[Any, Any]] = []
        # Each module has a dozen, for its hooks, so they take the shortest path.
        self._empty: list[Any] = []
        self._seen: set[int] = set()
        modules = list(model.modules())
        self._seen.update(map(id, modules))
        for module in modules:
            self._visit(vars(module), 0)

    def _visit(self, value: Any, depth: int) -> None:
        if id(value) in self._seen or depth > _DEEPEST:
            return
        self._seen.add(id(value))
        if isinstance(value, _CONTAINERS):
            self._saved.append((value, dict(value) if isinstance(value, dict) else list(value)))
        for inner in _inside(value):
            if type(inner) in _PLAIN_CONTAINERS and not inner:
                self._empty.append(inner)
            elif not isinstance(inner, _ATOMS):
                self._visit(inner, depth + 1)

    def _containers(self) -> list[tuple[Any, Any]]:
        """Those that may have changed, each with what it held."""
        filled = {id(live): live for live in self._empty if live}.values()
        return [*self._saved, *((live, {} if isinstance(live, dict) else []) for live in filled)]

    def new_tensors(self) -> Iterator[Tensor]:
        """Those that have been stored in an attribute or a container since the snapshot."""
        for live, saved in self._containers():
            old = set(map(id, saved.values() if isinstance(saved, dict) else saved))
            for value in live.values() if isinstance(live, dict) else live:
                if id(value) not in old:
                    held = value if isinstance(value, tuple | list) else [value]
                    yield from (item for item in held if isinstance(item, Tensor))

    def restore(self) -> None:
        for live, saved in self._containers():
            if not _is_unchanged(live, saved):
                live.clear()
                if isinstance(live, dict):
                    for key, value in saved.items():  # a Counter's `update` would count
                        live[key] = value
                else:
                    (live.update if isinstance(live, set) else live.extend)(saved)


class Snapshot:
    """Attributes, the values of buffers, and the random generators."""

    def __init__(self, model: nn.Module) -> None:
        self._attributes, self._generators = Attributes(model), Generators(model)
        self._random_states = self._generators.states()
        self._values = [(t, t.detach().clone()) for t in model.buffers() if not is_lazy(t)]

    @torch.no_grad()
    def restore(self) -> None:
        self._attributes.restore()
        self._generators.restore(self._random_states)
        for buffer, value in self._values:
            buffer.data.copy_(value)  # unseen by autograd, for which an earlier pass has saved it


def _is_unchanged(live: Any, saved: Any) -> bool:
    if len(live) != len(saved):
        return False
    if isinstance(live, dict):
        return all(map(operator.is_, dict.keys(live), saved)) and all(
            map(operator.is_, dict.values(live), saved.values())
        )
    return all(map(operator.is_, live, saved))


def _inside(value: Any) -> list[Any]:
    if isinstance(value, (*_CONTAINERS, tuple)):
        held = dict.values(value) if isinstance(value, dict) else value
        return list(held) if len(value) <= _LONGEST_SEARCHED else []
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType):
        return [] if _is_from_library(value) else _named_by(value)
    is_opaque = isinstance(value, type | types.ModuleType) or _is_from_library(type(value))
    return [] if is_opaque or not hasattr(value, "__dict__") else [vars(value)]


def _is_from_library(item: Any) -> bool:
    return (item.__module__ or "").partition(".")[0] in _LIBRARIES


def _named_by(function: types.FunctionType) -> list[Any]:
    cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    containers = [value for value in named if isinstance(value, _CONTAINERS)]
    return [*(cell.cell_contents for cell in cells), *containers, function.__defaults__]
