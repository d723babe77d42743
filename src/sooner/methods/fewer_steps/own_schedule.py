"""Notices that a loop sets its own learning rates."""

from typing import Any

from torch.optim import Optimizer

from sooner.optim.learning_rates import learning_rate_of


class OwnSchedule:
    def __init__(self) -> None:
        self._last_rates: list[float] | None = None
        self._watched = 0
        # Whether a scheduler or the loop's own code has had a say, at any time.
        self.has_shown = False
        # Whether it did from the start. Such a loop has most likely fitted its rates to its end.
        self.is_planned = False

    def watch(self, optimizer: Optimizer) -> None:
        """Before each update."""
        if self.has_shown:
            return
        groups = [group for group in optimizer.param_groups if group.get("lr") is not None]
        rates = [learning_rate_of(group) for group in groups]
        last = self._last_rates or rates
        self.has_shown = has_scheduler(optimizer) or rates[: len(last)] != last
        self.is_planned = self.has_shown and self._watched < 2
        self._last_rates, self._watched = rates, self._watched + 1

    def state_dict(self) -> dict[str, Any]:
        return {name.removeprefix("_"): value for name, value in vars(self).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_rates, self._watched = state.get("last_rates"), state.get("watched", 0)
        self.has_shown = state.get("has_shown", False)
        self.is_planned = state.get("is_planned", False)


def has_scheduler(optimizer: Optimizer) -> bool:
    return any("initial_lr" in group for group in optimizer.param_groups)
