"""Keeps the runtime's events out of a user's `torch.compile`, and the model's forward in it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from sooner._versions import is_exporting
from sooner.runtime.interception import Around
from sooner.runtime.one_pass import OnePass

_WHY_NOT_COMPILED = (
    "sooner freezes layers and picks precision around each forward pass, which cannot be part of "
    "one graph. Use torch.compile without fullgraph=True, or let sooner compile the model."
)

# Gets the arguments, and whether the caller is compiled. None leaves the pass as it is.
Begin = Callable[[tuple[Any, ...], dict[str, Any], bool], OnePass | None]


def outside_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    wrapped: Callable[..., Any] = torch.compiler.disable(function, reason=_WHY_NOT_COMPILED)
    return wrapped


def _invoke(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The frame at which compilation takes over again."""
    return function(*args, **kwargs)


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _run(
    eagerly: Callable[..., Any],
    begin: Begin,
    forward: Callable[..., Any],
    args: Any,
    kwargs: Any,
    is_compiled: bool,
    error: Exception | None = None,
) -> Any:
    """With `error`, an attempt at this pass has already failed."""
    if (running := eagerly(begin, args, kwargs, is_compiled)) is None:
        return _invoke(forward, args, kwargs)
    try:
        if error is not None and not eagerly(running.retry, error):
            raise error
        while True:
            call = running.call
            try:
                call.output = _invoke(call.function, call.args, call.kwargs)
            except Exception as failure:
                if not eagerly(running.retry, failure):
                    raise
            else:
                return eagerly(running.finish)
    finally:
        del error  # it leads to this frame, and would keep the failed pass's memory
        eagerly(running.call.scope.close)


def run_again(
    begin: Begin, forward: Callable[..., Any], args: Any, kwargs: Any, error: Exception
) -> Any:
    """For a pass that has failed on the direct path."""
    try:
        return _run(_call, begin, forward, args, kwargs, False, error)
    finally:
        del error


@functools.cache
def _uncompiled() -> tuple[Callable[..., Any], Callable[..., Any]]:
    run = torch.compiler.disable(_run, recursive=False, reason=_WHY_NOT_COMPILED)
    return run, outside_compiler(_call)


def eager_events(begin: Begin, is_direct: Callable[[], bool], direct: Around) -> Around:
    """A wrapper that runs the pass that `begin` sets up, or hands it to `direct`."""
    run, eagerly = _uncompiled()

    def around(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_exporting():
            return forward(*args, **kwargs)
        is_compiled = torch.compiler.is_compiling()
        if not is_compiled and is_direct():
            return direct(forward, args, kwargs)
        return run(eagerly, begin, forward, args, kwargs, is_compiled)

    return around
