"""A learning-rate schedule that is fitted to the budget, for loops that have none."""

from typing import Any

from torch.optim import Adam, Optimizer

from sooner.errors import ConfigError, real_number
from sooner.methods.fewer_steps.base import RuleBased
from sooner.methods.fewer_steps.own_schedule import has_scheduler
from sooner.optim.optimizers import innermost, override, runs_line_search
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Update
from sooner.runtime.method import Stage
from sooner.settings import (
    PositiveShare,
    Share,
)

# Rates stay above this share, so that a loop that runs past its budget still learns.
_FLOOR = 0.02
# Muon's large steps need a long decay. Without them, one would only slow the run down.
_DECAY_WHEN_PRETRAINED = 0.2
_HAS_OWN = "the loop has a schedule of its own"


class Schedule(RuleBased):
    """Warms up over the share `warm_up` of the run, holds, and decays linearly over `decay`.

    It scales the rates for the length of each `step()`; the optimizer's groups keep yours.
    With `use="auto"` it has a shape of its own, and the loop's first change of a rate ends it.
    """

    name = "schedule"
    stage = Stage.SCHEDULE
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
        super().set_up()
        self.watches_forward, self._shape = self.is_automatic, (self.warm_up, self.decay)
        optimizer, reason = self.context.optimizer, self.reason_against_length()
        if runs_line_search(optimizer) or any(g.get("lr") is None for g in optimizer.param_groups):
            reason = "the optimizer finds its own rate"
        self.stay_out(reason)
        if not (reason or self.is_automatic):
            self._report_shape()

    def plan(self, dry_run: DryRun, trace: Trace) -> str | None:
        if self._own_schedule.has_shown or has_scheduler(self.context.optimizer):
            return _HAS_OWN
        model, decay = self._survey.architecture, self.decay
        if self.context.is_pretrained:
            is_adam = isinstance(innermost(self.context.optimizer), Adam)
            if not (model.is_convolutional and model.has_norms and is_adam):
                return "in fine-tuning it has shown a gain only beside norm tuning"
            decay = _DECAY_WHEN_PRETRAINED
        self._shape = self.arguments.get("warm_up", 0.0), self.arguments.get("decay", decay)
        self._report_shape()
        return None

    def _report_shape(self) -> None:
        warm_up, decay = self._shape
        start = f"warm-up over {warm_up:.0%} of the run" if warm_up else "no warm-up"
        self.report_applied(f"{start}, linear decay over the last {decay:.0%}")

    def factor(self, progress: float) -> float:
        warm_up, decay = self._shape
        rising = _FLOOR + progress / warm_up if warm_up else 1.0
        return float(max(_FLOOR, min(1.0, rising, (1 - progress) / decay)))

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        super().before_update(update, optimizer)
        if self.applied and self.is_automatic and self._own_schedule.has_shown:
            self.stand_aside(_HAS_OWN)
        if self.applied and (factor := self.factor(self.context.budget.progress)) < 1:
            for group in optimizer.param_groups:
                override(update.scope, group, lr=group["lr"] * factor)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        # Earlier releases saved only this.
        self._own_schedule.has_shown |= bool(state.get("gave_way"))
