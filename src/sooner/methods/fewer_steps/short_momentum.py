"""Less momentum for a short fine-tuning run, whose gradients go stale within a few updates."""

from torch.optim import Adam, Optimizer

from sooner.methods.fewer_steps.base import RuleBased
from sooner.optim.optimizers import innermost, override
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Update
from sooner.runtime.method import Stage

# The average of the gradients spans at most this share of the run.
_LONGEST_MEMORY = 0.02
_LEAST_BETA = 0.5


class ShortMomentum(RuleBased):
    """Lowers Adam's first beta in runs of under 500 updates. The optimizer's groups keep yours."""

    name = "short_momentum"
    stage = Stage.SCHEDULE

    def set_up(self) -> None:
        super().set_up()
        optimizer, steps = innermost(self.context.optimizer), self.context.budget.total_steps
        self.watches_forward = False
        if not isinstance(optimizer, Adam):
            kind = type(optimizer).__name__
            return self.stand_aside(f"it works inside Adam and AdamW, not {kind}")
        if steps is None:
            return self.stand_aside("without total_steps the run's length is unknown")
        self._beta = max(_LEAST_BETA, round(1 - 1 / (_LONGEST_MEMORY * steps), 3))
        if all(group["betas"][0] <= self._beta for group in optimizer.param_groups):
            return self.stand_aside(f"your momentum suits a run of {steps:,} updates")
        self.watches_forward = True

    def plan(self, dry_run: DryRun, trace: Trace) -> str | None:
        if self.is_automatic and not self.context.is_pretrained:
            return "the weights are fresh"
        self.report_applied(f"Adam's first beta is at most {self._beta:.2f}")
        return None

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        super().before_update(update, optimizer)
        for group in optimizer.param_groups if self.applied else ():
            first, second = group["betas"]
            if first > self._beta:
                # A tensor stays a tensor.
                override(update.scope, group, betas=(first * 0 + self._beta, second))
