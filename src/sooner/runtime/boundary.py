"""Keeps the engine's events out of a user's `torch.compile`, and the model's forward in it."""

from collections.abc import Callable
from typing import Any

import torch

from sooner._versions import is_exporting
from sooner.runtime.interception import Around
from sooner.runtime.method import Call

_WHY_NOT_COMPILED = (
    "sooner freezes layers and picks precision around each forward pass, which cannot be part of "
    "one graph. Use torch.compile without fullgraph=True, or let sooner compile the model."
)


def _invoke(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The frame at which compilation takes over again."""
    return function(*args, **kwargs)


def _close(call: Call) -> None:
    call.scope.close()


def eager_events(begin: Callable[[Call], bool], finish: Callable[[Call], Any]) -> Around:
    """A forward wrapper that calls `begin`, the model and, if `begin` asks for it, `finish`."""
    new_call, eager_begin, eager_finish, close = (
        torch.compiler.disable(function, reason=_WHY_NOT_COMPILED)
        for function in (lambda *fields: Call(*fields), begin, finish, _close)
    )

    def watch(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = new_call(forward, args, kwargs)
        try:
            is_training = eager_begin(call)
            call.output = _invoke(call.function, call.args, call.kwargs)
            return eager_finish(call) if is_training else call.output
        finally:
            close(call)

    eager_watch = torch.compiler.disable(watch, recursive=False, reason=_WHY_NOT_COMPILED)

    def around(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_exporting():
            return forward(*args, **kwargs)
        return eager_watch(forward, args, kwargs)

    return around
