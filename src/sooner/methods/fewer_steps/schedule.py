"""A learning-rate schedule that is fitted to the budget, for loops that have none."""

from typing import Any

from torch.optim import Optimizer

from sooner.errors import ConfigError, real_number
from sooner.methods.fewer_steps.base import RuleBased
from sooner.optim.learning_rates import learning_rate_of
from sooner.optim.optimizers import override, runs_line_search
from sooner.runtime.events import Update
from sooner.runtime.method import Stage
from sooner.settings import (
    PositiveShare,
    Share,
)

# Rates stay above this share, so that a loop that runs past its budget still learns.
_FLOOR = 0.02


class Schedule(RuleBased):
    """Warms up over the share `warm_up` of the run, holds, and decays linearly over `decay`.

    It scales the rates for the length of each `step()`; the optimizer's groups keep yours.
    With `use="auto"` it gives way to any schedule of the loop's own.
    """

    name = "schedule"
    stage = Stage.SCHEDULE
    watches_forward = False
    follows_budget = True

    def __init__(
        self, warm_up: Share = 0.05, decay: PositiveShare = 0.7, *, use: Any = True
    ) -> None:
        super().__init__(use)
        self.warm_up = real_number("warm_up", warm_up, zero_allowed=True)
        self.decay = real_number("decay", decay)
        if self.warm_up + self.decay > 1:
            raise ConfigError(
                f"The schedule's warm_up and decay are shares of one run, but {warm_up!r} and "
                f"{decay!r} add up to more than 1."
            )

    def set_up(self) -> None:
        self.context.budget.require(self.name)
        self._first_rates: list[float] | None = None
        self._gave_way = False
        groups = self.context.optimizer.param_groups
        if runs_line_search(self.context.optimizer) or any(g.get("lr") is None for g in groups):
            return self.stand_aside("the optimizer finds its own rate")
        self.report_applied(
            f"warm-up over {self.warm_up:.0%} of the run, linear decay over the last "
            f"{self.decay:.0%}"
        )
        self._watch_for_own_schedule()

    def factor(self, progress: float) -> float:
        rising = _FLOOR + progress / self.warm_up if self.warm_up else 1.0
        return max(_FLOOR, min(1.0, rising, (1 - progress) / self.decay))

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        if not self.applied:
            return
        rates = [learning_rate_of(group) for group in optimizer.param_groups]
        self._first_rates = self._first_rates or rates
        self._watch_for_own_schedule()
        if not self.applied:
            return
        factor = self.factor(self.context.budget.progress)
        for index, (group, rate) in enumerate(zip(optimizer.param_groups, rates, strict=True)):
            if self.is_automatic and index < len(self._first_rates):
                # A drop of the loop's own that comes late is not applied on top of this decay.
                rate = min(rate, factor * self._first_rates[index])
            else:
                rate *= factor
            override(update.scope, group, lr=group["lr"] * 0 + rate)  # a tensor stays a tensor

    def _watch_for_own_schedule(self) -> None:
        if not self.is_automatic:
            return
        groups = self.context.optimizer.param_groups
        changed = any(
            learning_rate_of(g) != r for g, r in zip(groups, self._first_rates or (), strict=False)
        )
        is_decaying = self.context.budget.progress > 1 - self.decay
        has_scheduler = any("initial_lr" in group for group in groups)
        self._gave_way |= has_scheduler or (changed and not is_decaying)
        if self._gave_way:
            self.stand_aside("the loop has a schedule of its own")

    def state_dict(self) -> dict[str, Any]:
        return {"first_rates": self._first_rates, "gave_way": self._gave_way}

    def check_state(self, state: dict[str, Any]) -> None:
        if not {"first_rates", "gave_way"} <= state.keys():
            raise KeyError(self.name)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.set_up()
        self._first_rates, self._gave_way = state["first_rates"], state["gave_way"]
        self._watch_for_own_schedule()
