"""Looks through a dataset for what a worker's copy of it would get wrong."""

import collections
import contextlib
import dis
import functools
import inspect
import itertools
import logging
import random
import re
import sys
import types
import zlib
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from sooner._torch_private import version_of

_ATOMS = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    slice,
    re.Pattern,
    np.generic,
    PurePath,
)
_IGNORED = (logging.Logger, types.BuiltinFunctionType, property, torch.dtype, torch.device)
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
# Of a long container this many items are opened, and of a large array this many bytes are read.
_OPENED_ITEMS, _READ_BYTES, _DEEPEST = 32, 2**22, 12


class Inspection:
    """Follows attributes, containers, closures, and the globals that the user's own code reads."""

    def __init__(self, **roots: Any) -> None:
        # For each place, something that changes when what is there does.
        self.state: dict[str, Any] = {}
        # The first thing found that no other process can use.
        self.hazard: str | None = None
        self._seen: dict[int, Any] = {}
        for name, root in roots.items():
            self._visit(name, root, 0)
        self._seen.clear()

    def change_since(self, earlier: "Inspection") -> str | None:
        """The innermost place that differs."""
        differing = self.state.items() ^ earlier.state.items()
        return max((place for place, _ in differing), key=lambda p: (len(p), p), default=None)

    def _visit(self, place: str, value: Any, depth: int) -> None:
        if issubclass(type(value), _ATOMS):
            self.state[place] = value if value == value else "nan"
        elif id(value) not in self._seen and depth < _DEEPEST and not isinstance(value, _IGNORED):
            self._seen[id(value)] = value
            self.state[place] = self._summary(place, value)
            for name, child in _children(place, value):
                self._visit(name, child, depth + 1)

    def _summary(self, place: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.device.type != "cpu" or value.requires_grad:
                kind = "is trained" if value.requires_grad else f"is on {value.device}"
                self.hazard = self.hazard or f"{place} {kind}"
            return id(value), version_of(value)
        if isinstance(value, np.ndarray):
            return value.shape, _checksum(value)
        if isinstance(value, dict):
            return _digest(value), _digest(value.values())
        if isinstance(value, _CONTAINERS):
            return _digest(value)
        if isinstance(value, torch.Generator):
            return value.get_state().numpy().tobytes()
        if isinstance(value, np.random.Generator):
            return str(value.bit_generator.state)
        if isinstance(value, np.random.RandomState):
            return hash(tuple(np.asarray(part).tobytes() for part in value.get_state()))
        if type(value) is random.Random:
            return hash(value.getstate())
        if isinstance(value, functools._lru_cache_wrapper):
            return value.cache_info().currsize
        if _is_handle(value):
            self.hazard = self.hazard or f"{place} is an open {type(value).__name__}"
        return type(value)


def _is_handle(value: Any) -> bool:
    """Files, connections, locks and generators say so by refusing to be pickled."""
    is_code = inspect.isroutine(value) or isinstance(value, type | types.ModuleType)
    if is_code or getattr(value, "closed", None) is True:
        return False
    if type(value).__module__ in ("mmap", "weakref") or type(value).__module__.startswith(
        "pyarrow"
    ):
        return False  # mapped memory has no position that processes share
    try:
        value.__reduce_ex__(4)
    except Exception:
        return True
    return False


def _digest(items: Iterable[Any]) -> int:
    with contextlib.suppress(TypeError):
        return hash(tuple(items))
    return hash(tuple(map(id, items)))


def _checksum(array: np.ndarray) -> int:
    if isinstance(array, np.memmap) or not array.ndim:
        return id(array)
    rows = array[:: 1 + array.nbytes // _READ_BYTES]
    return zlib.crc32(rows.tobytes()) if rows.nbytes <= 2 * _READ_BYTES else id(array)


def _children(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        some = itertools.islice(value.items(), _OPENED_ITEMS)
        yield from ((f"{place}[{key!r:.30}]", child) for key, child in some)
    elif isinstance(value, _CONTAINERS):
        some = enumerate(itertools.islice(value, _OPENED_ITEMS))  # type: ignore[assignment]
        yield from ((f"{place}[{index}]", child) for index, child in some)
    if type(value) in (dict, *_CONTAINERS):  # a subclass may have attributes too
        return
    if isinstance(value, types.MethodType):
        yield from ((place + ".__self__", value.__self__), (place + "()", value.__func__))
    elif isinstance(value, functools.partial):
        yield from (
            (f"{place}.{name}", getattr(value, name)) for name in ("func", "args", "keywords")
        )
    elif isinstance(value, types.FunctionType):
        yield from _read_by(place, value)
    elif isinstance(value, type):
        for kind in (kind for kind in value.__mro__ if _is_users(kind.__module__)):
            for name, member in vars(kind).items():
                is_method = isinstance(member, types.FunctionType) and name != "__init__"
                if is_method or not name.startswith(("__", "_abc")):
                    yield f"{kind.__name__}.{name}", getattr(member, "__func__", member)
    elif not isinstance(value, types.ModuleType | np.ndarray | torch.Tensor):
        slots = _slots(type(value))  # type: ignore[arg-type]
        own = {name: getattr(value, name, None) for name in slots}
        own |= getattr(value, "__dict__", {})
        yield from ((f"{place}.{name}", child) for name, child in own.items())
        yield f"{place}.__class__", type(value)


@functools.cache
def _slots(kind: type) -> list[str]:
    members = inspect.getmembers_static(kind, inspect.ismemberdescriptor)
    return [name for name, _ in members] if hasattr(kind, "__slots__") else []


def _read_by(place: str, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    if not _is_users(function.__module__):
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            yield f"{name} (in {function.__name__})", cell.cell_contents
    yield f"{place}.__defaults__", function.__defaults__
    for name in _global_names(function.__code__):
        found = function.__globals__.get(name)
        yield f"{function.__module__}.{name}", found
        if isinstance(found, types.ModuleType) and _is_users(found.__name__):
            used = vars(found).keys() & function.__code__.co_names
            yield from ((f"{found.__name__}.{key}", vars(found)[key]) for key in sorted(used))


@functools.cache
def _global_names(code: types.CodeType) -> list[str]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL")]
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*dict.fromkeys([*names, *(name for nested in inner for name in _global_names(nested))])]


def _is_users(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    is_standard = (module or "").partition(".")[0] in sys.stdlib_module_names
    return not is_standard and "-packages" not in file
