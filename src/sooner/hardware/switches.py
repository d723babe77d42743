"""Settings of the whole process that several runs, in several threads, may hold at once."""

import atexit
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from sooner._versions import cpu_matmul_is_default, onednn_matmuls


class Switch:
    """Enters a context for its first holder, and leaves it after the last.

    Were each holder to save and restore the setting, two threads could leave it on for ever.
    """

    def __init__(self, context: Callable[[], AbstractContextManager[Any]]) -> None:
        self._context, self._lock = context, threading.RLock()
        self._holders = 0
        self._entered: AbstractContextManager[Any] | None = None
        atexit.register(self._leave)  # later, what undoes it may be gone

    @property
    def is_held(self) -> bool:
        return self._holders > 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                (context := self._context()).__enter__()
                self._entered = context
            self._holders += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._leave()

    def _leave(self) -> None:
        context, self._entered = self._entered, None
        if context is not None:
            context.__exit__(None, None, None)


ONEDNN = Switch(onednn_matmuls)


def user_has_set_precision() -> bool:
    """Of float32 matrix products on a CPU."""
    return not ONEDNN.is_held and not cpu_matmul_is_default()
