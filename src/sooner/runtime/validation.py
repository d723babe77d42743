"""Times the stretches between two updates in which the loop evaluates its model."""

import math
from collections import deque
from time import perf_counter

_KEPT_STRETCHES = 2048


class Validation:
    """It sees only when each pass begins, so that the loading of its batches counts too."""

    def __init__(self) -> None:
        self.is_open = False
        self._closed_seconds = 0.0
        # Of the newest stretches: when each began, and how long it took.
        self.stretches: deque[tuple[float, float]] = deque(maxlen=_KEPT_STRETCHES)
        self._first = self._last = self._gap = 0.0

    def note_pass(self) -> None:
        now = perf_counter()
        if self.is_open:
            self._gap = now - self._last
        else:
            self.is_open, self._first, self._gap = True, now, math.inf
        self._last = now

    def close(self) -> None:
        """At the next training pass. The last pass is taken to be no longer than the one before."""
        seconds = min(perf_counter(), self._last + self._gap) - self._first
        self.stretches.append((self._first, seconds))
        self.is_open, self._closed_seconds = False, self._closed_seconds + seconds

    @property
    def open_seconds(self) -> float:
        """Of the stretch since the last training pass."""
        return self._last - self._first if self.is_open else 0.0

    @property
    def seconds(self) -> float:
        return self._closed_seconds + self.open_seconds
