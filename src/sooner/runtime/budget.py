"""How far a run has come, in updates or in seconds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

from sooner.errors import ConfigError, warn
from sooner.runtime.epochs import Epochs

# Rank 0's clock is broadcast at this many points of a run, since each makes the ranks wait.
_CLOCK_READINGS = 400


@dataclass(frozen=True)
class Budget:
    """It changes only at an update, and is the same on every rank."""

    total_steps: int | None
    total_seconds: float | None
    updates: int = 0
    seconds: float = 0.0
    # The update and the second from which the pace is measured.
    paced_from: tuple[int, float] | None = None

    @property
    def is_open_ended(self) -> bool:
        return self.total_steps is None and self.total_seconds is None

    def require(self, name: str) -> None:
        if self.is_open_ended:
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
        if self.total_seconds is None or self.paced_from is None:
            return self.total_steps
        updates, seconds = self.paced_from
        if self.seconds <= seconds:
            return self.total_steps
        pace = (self.updates - updates) / (self.seconds - seconds)
        projected = self.updates + pace * max(0, self.total_seconds - self.seconds)
        return min(projected, self.total_steps or projected)


class BudgetKeeper:
    def __init__(
        self, total_steps: int | None, total_seconds: float | None, epochs: Epochs | None = None
    ) -> None:
        self.epochs, total_steps = epochs, epochs.updates if epochs else total_steps
        self.budget, self._warned = Budget(total_steps, total_seconds), False
        self.restart(updates=0, seconds=0.0)

    def restart(self, updates: int, seconds: float) -> None:
        self.budget = replace(self.budget, updates=updates, seconds=seconds, paced_from=None)
        self._origin = perf_counter() - seconds
        self._next_reading = updates + 1

    def fit_to_epochs(self, least_batches_per_update: int = 1) -> None:
        if (epochs := self.epochs) is not None:
            epochs.batches_per_update = max(epochs.batches_per_update, least_batches_per_update)
            self.budget = replace(self.budget, total_steps=epochs.updates)

    def count_update(self, broadcast: Callable[[Any], Any], is_followed: bool) -> None:
        if self.epochs is not None and not self.epochs.is_counted:
            self.epochs.note_update()
            self.fit_to_epochs()
        old = self.budget
        if is_followed and old.progress >= 1 and not self._warned:
            self._warned = True
            by_steps = old.total_steps is not None and old.updates >= old.total_steps
            warn(
                f"the loop runs past {'total_steps' if by_steps else 'total_seconds'}. Training "
                "goes on at full size and with no layer frozen, but it was fitted to end here. "
                "Pass boost the run's real length."
            )
        updates = old.updates + 1
        if old.total_seconds is None or updates < self._next_reading:
            spent = (updates, old.seconds, old.paced_from)
            self.budget = Budget(old.total_steps, old.total_seconds, *spent)
            return
        seconds = broadcast(perf_counter() - self._origin)
        # The first update is slow, so the pace is measured from its end.
        paced_from = old.paced_from or (updates, seconds)
        self.budget = replace(old, updates=updates, seconds=seconds, paced_from=paced_from)
        # Bounded by the updates so far, in case the first ones were unusually quick.
        between = min((self.budget.expected_updates or 0) / _CLOCK_READINGS, updates)
        self._next_reading = updates + max(1, int(between))
