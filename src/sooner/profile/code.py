"""What a module's code mentions, also in the branches that no pass has taken yet."""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Iterator

from torch import nn


def is_torchs_own(module: nn.Module) -> bool:
    """Whether it runs the `forward` of one of torch's layers."""
    return _is_from_torch(type(module).forward)


def names_in(module: nn.Module) -> frozenset[str]:
    """The attributes and globals that its `forward`, and what that calls, refer to."""
    return _read(_class_of(module))[0]


def sets_attributes(module: nn.Module) -> bool:
    """Whether its `forward`, or a method that it calls, assigns to an attribute of `self`."""
    return _read(_class_of(module))[1]


def _class_of(module: nn.Module) -> type:
    return type(module)


def _is_from_torch(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").partition(".")[0] == "torch"


@functools.lru_cache(maxsize=512)
def _read(kind: type) -> tuple[frozenset[str], bool]:
    names: set[str] = set()
    assigns, seen = False, set()
    pending = [inspect.getattr_static(kind, "forward", None)]
    while pending:
        function = pending.pop()
        function = inspect.unwrap(function) if isinstance(function, types.FunctionType) else None
        if not isinstance(function, types.FunctionType) or function in seen:
            continue
        seen.add(function)
        for code in () if _is_from_torch(function) else _nested(function.__code__):
            names.update(code.co_names)
            assigns |= _assigns_to_self(code)
            pending += [inspect.getattr_static(kind, name, None) for name in code.co_names]
            pending += [function.__globals__.get(name) for name in code.co_names]
    return frozenset(names), assigns


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _assigns_to_self(code: types.CodeType) -> bool:
    if dis.opmap["STORE_ATTR"] not in code.co_code[::2]:
        return False
    for load, store in itertools.pairwise(dis.get_instructions(code)):
        # From Python 3.13 on, one instruction may load two names.
        loaded = load.argval[-1:] if isinstance(load.argval, tuple) else (load.argval,)
        if store.opname == "STORE_ATTR" and loaded == ("self",):
            return True
    return False
