"""The base of methods that change the result, and that level "fast" chooses by rules."""

from typing import Any, ClassVar

from torch.optim import Optimizer

from sooner.errors import ConfigError
from sooner.graph.trace import Trace
from sooner.optim.learning_rates import PeakLearningRate
from sooner.optim.optimizers import innermost
from sooner.runtime.dry_run import DryRun
from sooner.runtime.method import AUTO, Method
from sooner.settings import (
    Auto,
)

UNPROVEN_WHEN_PRETRAINED = "the weights are pretrained, and it has shown no gain in fine-tuning"


class RuleBased(Method):
    """With `use="auto"` it acts only where it is known to pay. With True, wherever it can."""

    levels: ClassVar[tuple[str, ...]] = ("fast",)
    gives_way_to = ("dim_reduce",)
    watches_forward = True

    @classmethod
    def use_type(cls) -> Any:
        return bool | Auto

    def __init__(self, use: Any = True) -> None:
        if use is not True and use != AUTO:
            raise ConfigError(
                f'{self.name} cannot use {use!r}. Pass True or "auto", or leave the method out.'
            )
        self.use = use

    def plan(self, dry_run: DryRun, trace: Trace) -> str | None:
        """Get ready and call `report_applied`, or return the reason for standing aside."""
        raise NotImplementedError

    def prepare(self, dry_run: DryRun) -> None:
        reason = dry_run.failure if dry_run.trace is None else self.plan(dry_run, dry_run.trace)
        if reason := self.context.any_reason(reason):
            self.stand_aside(reason)


class InsideOptimizer(RuleBased):
    """Works within the optimizers that it knows, and follows the peak of their schedule."""

    def enter_optimizer(self, kinds: tuple[type[Optimizer], ...], names: str) -> None:
        """At set-up. With any other optimizer it stands aside for good."""
        self._optimizer = innermost(self.context.optimizer)
        self.watches_forward = isinstance(self._optimizer, kinds)
        if self.watches_forward:
            self._peak = PeakLearningRate(self._optimizer)
        else:
            self.stand_aside(f"it works inside {names}, not {type(self._optimizer).__name__}")

    def state_dict(self) -> dict[str, Any]:
        return {"peak": self._peak.state_dict()} if self.watches_forward else {}

    def check_state(self, state: dict[str, Any]) -> None:
        if self.watches_forward:
            PeakLearningRate(self._optimizer).load_state_dict(state["peak"])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.watches_forward:
            self._peak.load_state_dict(state["peak"])
