"""The base of methods that change the result, and that level "fast" chooses by structure."""

from typing import Any

from torch.optim import Optimizer

from sooner.autotune.probe import Probe
from sooner.autotune.tunable import AUTO
from sooner.errors import ConfigError
from sooner.graph.trace import Trace
from sooner.optim.learning_rates import PeakRate
from sooner.optim.optimizers import innermost
from sooner.runtime.method import Method

UNPROVEN_WHEN_PRETRAINED = "the weights are pretrained, and it has shown no gain in fine-tuning"


class Elective(Method):
    """With `use="auto"` it acts only where it is known to pay. With True, wherever it can."""

    watches_forward = True

    def __init__(self, use: Any = True) -> None:
        if use is not True and use != AUTO:
            raise ConfigError(
                f'{self.name} cannot use {use!r}. Pass True or "auto", or leave the method out.'
            )
        self.use = use

    @property
    def is_automatic(self) -> bool:
        return bool(self.use == AUTO)

    def plan(self, probe: Probe, trace: Trace) -> str | None:
        """Get ready and call `report_applied`, or return the reason for standing aside."""
        raise NotImplementedError

    def prepare(self, probe: Probe) -> None:
        reason = probe.failure if probe.trace is None else self.plan(probe, probe.trace)
        if reason := probe.agree(reason):
            self.stand_aside(reason)

    def stand_aside(self, reason: str) -> None:
        if self.is_automatic:
            self.applied, self.detail = False, reason
        else:
            self.report_skipped(reason)


class InsideOptimizer(Elective):
    """Works within the optimizers that it knows, and follows the peak of their schedule."""

    def enter_optimizer(self, kinds: tuple[type[Optimizer], ...], names: str) -> None:
        """At set-up. With any other optimizer it stands aside for good."""
        self._optimizer = innermost(self.engine.optimizer)
        self.watches_forward = isinstance(self._optimizer, kinds)
        if self.watches_forward:
            self._peak = PeakRate(self._optimizer)
        else:
            self.stand_aside(f"it works inside {names}, not {type(self._optimizer).__name__}")

    def state_dict(self) -> dict[str, Any]:
        return {"peak": self._peak.state_dict()} if self.watches_forward else {}

    def check_state(self, state: dict[str, Any]) -> None:
        if self.watches_forward:
            PeakRate(self._optimizer).load_state_dict(state["peak"])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.watches_forward:
            self._peak.load_state_dict(state["peak"])
