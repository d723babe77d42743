"""How far a run has come, in updates or in seconds."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from sooner.errors import ConfigError, warn

# Workers agree on the time at this many points of a run, since each agreement makes them wait.
_CLOCK_READINGS = 400


class Budget:
    """`progress` changes only at an update, and is the same on every worker."""

    def __init__(self, total_steps: int | None, total_seconds: float | None) -> None:
        self.total_steps, self.total_seconds = total_steps, total_seconds
        self._warned = False
        self.restart(updates=0, seconds=0.0)

    def restart(self, updates: int, seconds: float) -> None:
        self.updates, self.seconds = updates, seconds
        self._origin = perf_counter() - seconds
        self._next_reading = updates + 1
        self._first_update: tuple[int, float] | None = None

    def require(self, name: str) -> None:
        if self.total_steps is None and self.total_seconds is None:
            raise ConfigError(
                f"{name} must know how long the run is. Pass boost total_steps, the number of "
                "updates that the loop will make, or total_seconds."
            )

    @property
    def progress(self) -> float:
        """The share of the budget that is spent. It passes 1 if the loop goes on."""
        by_steps = self.updates / self.total_steps if self.total_steps else 0.0
        return max(by_steps, self.seconds / self.total_seconds if self.total_seconds else 0.0)

    @property
    def expected_updates(self) -> float | None:
        """The run's length. With a budget in seconds, it is projected from the pace so far."""
        if self.total_seconds is None or self._first_update is None:
            return self.total_steps
        updates, seconds = self._first_update
        if self.seconds <= seconds:
            return self.total_steps
        pace = (self.updates - updates) / (self.seconds - seconds)
        projected = self.updates + pace * max(0, self.total_seconds - self.seconds)
        return min(projected, self.total_steps or projected)

    def count_update(self, agree: Callable[[Any], Any], is_followed: bool) -> None:
        if self.progress >= 1 and is_followed and not self._warned:
            self._warned = True
            by_steps = self.total_steps is not None and self.updates >= self.total_steps
            warn(
                f"the loop runs past {'total_steps' if by_steps else 'total_seconds'}. Training "
                "goes on at full size and with no layer frozen, but it was fitted to end here. "
                "Pass boost the run's real length."
            )
        self.updates += 1
        if self.total_seconds is not None and self.updates >= self._next_reading:
            self.seconds = agree(perf_counter() - self._origin)
            # The first update includes the probe, so the pace is measured from its end.
            self._first_update = self._first_update or (self.updates, self.seconds)
            self._next_reading = self.updates + max(1, int(self._updates_between_readings()))

    def _updates_between_readings(self) -> float:
        # Bounded by the updates so far, in case the first ones were unusually quick.
        return min((self.expected_updates or 0) / _CLOCK_READINGS, self.updates)
