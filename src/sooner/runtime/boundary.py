"""Keeps the runtime's events out of a user's `torch.compile`, and the model's forward in it."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from sooner._versions import is_exporting
from sooner.runtime.events import Call
from sooner.runtime.interception import Around

_WHY_NOT_COMPILED = (
    "sooner freezes layers and picks precision around each forward pass, which cannot be part of "
    "one graph. Use torch.compile without fullgraph=True, or let sooner compile the model."
)


class Pass(Protocol):
    call: Call

    def retry(self, error: Exception) -> bool:
        """Whether `call` has been made ready for another attempt."""

    def finish(self) -> Any: ...


# Gets the arguments, and whether the caller is compiled. None leaves the pass as it is.
Begin = Callable[[tuple[Any, ...], dict[str, Any], bool], Pass | None]


def _invoke(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The frame at which compilation takes over again."""
    return function(*args, **kwargs)


def _retry(running: Pass, error: Exception) -> bool:
    return running.retry(error)


def _finish(running: Pass) -> Any:
    return running.finish()


def _close(running: Pass) -> None:
    running.call.scope.close()


def eager_events(begin: Begin, is_idle: Callable[[], bool], idle: Around) -> Around:
    """A wrapper that runs the pass that `begin` sets up, or hands it to `idle`."""
    eager_begin, retry, finish, close = (
        torch.compiler.disable(function, reason=_WHY_NOT_COMPILED)
        for function in (lambda *fields: begin(*fields), _retry, _finish, _close)
    )

    def watch(forward: Callable[..., Any], args: Any, kwargs: Any, is_compiled: bool) -> Any:
        if (running := eager_begin(args, kwargs, is_compiled)) is None:
            return _invoke(forward, args, kwargs)
        try:
            while True:
                call = running.call
                try:
                    call.output = _invoke(call.function, call.args, call.kwargs)
                except Exception as error:
                    if not retry(running, error):
                        raise
                else:
                    return finish(running)
        finally:
            close(running)

    eager_watch = torch.compiler.disable(watch, recursive=False, reason=_WHY_NOT_COMPILED)

    def around(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_exporting():
            return forward(*args, **kwargs)
        is_compiled = torch.compiler.is_compiling()
        if not is_compiled and is_idle():
            return idle(forward, args, kwargs)
        return eager_watch(forward, args, kwargs, is_compiled)

    return around
