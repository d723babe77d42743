"""Turns a signal into a request to stop, which the job honours once its state is safe to save."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGTERM", "SIGINT", "SIGHUP") if hasattr(signal, n)]
# For the present step or validation to end by itself. After that it is cut short.
_GRACE_SECONDS, _RETRY_SECONDS = 3.0, 0.05


def has_usual_handler(number: int) -> bool:
    return signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)


def exit_for(number: int) -> BaseException:
    """What ends the script as the signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


class StopRequest:
    def __init__(self) -> None:
        # The signal's number, or 0.
        self.number, self._since = 0, 0.0
        # Whether the exception for it has been raised.
        self.is_honoured = False
        self._may_interrupt: Callable[[], bool] | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._since if self.number else 0.0

    def honour(self, number: int = 0) -> BaseException:
        """`number` is another rank's signal, for a rank that has had none."""
        self.is_honoured = True
        return exit_for(self.number or number or signal.SIGTERM)

    @contextlib.contextmanager
    def listening(
        self, numbers: list[Any], may_interrupt: Callable[[], bool] | None = None
    ) -> Iterator[None]:
        """While `may_interrupt()`, code that outlasts the grace period gets the exception."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self.number, self.is_honoured, self._may_interrupt = 0, False, may_interrupt
        # The user's own handlers stay, and so does nohup's. SIGTERM is always the job's.
        taken = [n for n in numbers if n == signal.SIGTERM or has_usual_handler(n)]
        earlier = {number: signal.signal(number, self._note) for number in taken}
        try:
            yield
        finally:
            self._may_interrupt = None
            for number, handler in earlier.items():
                signal.signal(number, handler)
            if may_interrupt and self.number and not self.is_honoured:
                # The loop was left first. No exception gets out of a generator that is closed.
                threading.Timer(_RETRY_SECONDS, os.kill, (os.getpid(), self.number)).start()

    def _note(self, number: int, frame: Any) -> None:
        if not self.number:
            self.number, self._since = number, time.monotonic()
            if self._may_interrupt is not None and hasattr(signal, "pthread_kill"):
                threading.Thread(target=self._insist, daemon=True).start()
        elif self._is_overdue() and self._may_interrupt is not None and self._may_interrupt():
            raise self.honour()

    def _is_overdue(self) -> bool:
        return self.seconds >= _GRACE_SECONDS and not self.is_honoured

    def _insist(self) -> None:
        """A handler runs only when a signal comes, and this one also wakes a sleeping thread."""
        main, since = threading.main_thread().ident or 0, self._since
        while self._may_interrupt is not None and self._since == since and not self.is_honoured:
            if self._is_overdue():
                signal.pthread_kill(main, self.number)
            time.sleep(_RETRY_SECONDS)
